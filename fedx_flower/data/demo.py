"""Synthetic scenes that look a little like land cover, so that a first run needs no download."""

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import Dataset, seeded_splits

CLASSES = ("water", "forest", "fields", "town", "river", "road")
SCENES_PER_CLASS = 800
SIZE = 32

_WATER, _FOREST, _GRASS = (40, 70, 105), (45, 80, 60), (90, 120, 75)
_SOIL, _CONCRETE = (150, 130, 95), (150, 145, 145)


def load_demo(seed: int) -> Dataset:
    """Draw the scenes, which are the same in every run; `seed` only splits them."""
    rng = np.random.default_rng(0)
    images = np.concatenate([_draw(name, rng) for name in CLASSES])
    labels = np.arange(len(CLASSES)).repeat(SCENES_PER_CLASS)
    description = f"SYNTHETIC demo data: {len(labels):,} generated scenes, no real imagery"
    splits = seeded_splits(labels, seed)
    return Dataset(images, labels, splits, CLASSES, (95.0,) * 3, (45.0,) * 3, description)


def _draw(name: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    def each(low: float, high: float) -> NDArray[np.float64]:
        return rng.uniform(low, high, (SCENES_PER_CLASS, 1, 1, 1))

    row, column = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j][..., None]
    angle = each(0, np.pi)
    along = row * np.cos(angle) + column * np.sin(angle) + each(-0.5, 0.5)
    across = column * np.cos(angle) - row * np.sin(angle) + each(-0.5, 0.5)
    patches = np.sin(along * each(1, 5)) + np.cos(across * each(1, 5)) > each(-1, 1)
    countryside = np.where(patches, _GRASS, _FOREST)
    match name:
        case "water":
            scene = _WATER + 4 * np.sin(along * each(2, 8))
        case "forest":
            scene = countryside
        case "fields":
            scene = np.where(np.sin(along * each(4, 12)) > each(-0.5, 0.5), _SOIL, countryside)
        case "town":
            blocks = np.sin(along * each(8, 16)) * np.sin(across * each(8, 16)) > each(0.1, 0.7)
            scene = np.where(blocks, _CONCRETE, countryside)
        case "river":
            bends = each(0.05, 0.3) * np.sin(along * each(2, 5))
            scene = np.where(abs(across + bends) < each(0.05, 0.2), _WATER, countryside)
        case _:
            scene = np.where(abs(across) < each(0.02, 0.08), _CONCRETE, countryside)
    haze = rng.normal(0, 10, (SCENES_PER_CLASS, 1, 1, 3))
    grain = each(5, 25) * rng.standard_normal(scene.shape, dtype=np.float32)
    pixels: NDArray[np.uint8] = (
        (scene * each(0.7, 1.3) + haze + grain).clip(0, 255).astype(np.uint8)
    )
    return pixels
