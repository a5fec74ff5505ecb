"""Tiles and heat maps as pictures, with Pillow alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedx_flower.colours import COLOURS

_FOR, _AGAINST = (255, 50, 30), (30, 120, 255)


def tile_picture(pixels: NDArray[Any], bands: Sequence[str]) -> Image.Image:
    """Show a tile (row, column, band) in its files' own units, with its contrast stretched.

    Red, green and blue are found by name. Failing that, the first three bands stand in for them,
    or the first alone is shown in grey. No-data (NaN) is black.
    """
    chosen = pixels[..., _shown(bands)].astype(np.float64)
    known = chosen[np.isfinite(chosen).all(2)]
    lows, highs = np.percentile(known, (1, 99), axis=0) if known.size else np.zeros((2, 3))
    # One gain for all three bands keeps the hues. Most of each band's own floor is haze.
    span = highs.max() - lows.min()
    floors = 0.6 * lows + 0.4 * lows.min() - (span / 10 or 0.5)
    levels = np.nan_to_num((chosen - floors) / (1.15 * span or 1)).clip(0, 1)
    return _picture(255 * levels)


def heat_picture(heat: NDArray[Any], tile: Image.Image) -> Image.Image:
    """Lay a heat map over a pale copy of its tile: red speaks for the class, and blue against.

    The map is scaled to its own strongest values, and the result has the tile's size.
    """
    known = np.nan_to_num(heat.astype(np.float32), posinf=0, neginf=0)
    scaled = Image.fromarray(known / (np.percentile(np.abs(known), 99.5) or 1))
    shares = np.asarray(scaled.resize(tile.size, Image.Resampling.BILINEAR))[..., None].clip(-1, 1)
    tint = 255 + np.abs(shares) ** 2 * (np.where(shares > 0, _FOR, _AGAINST) - 255)
    return _picture(tint * (0.55 + 0.45 * np.asarray(tile.convert("L"))[..., None] / 255))


def _shown(bands: Sequence[str]) -> list[int]:
    names = [band.lower() for band in bands]
    found = [next((i for i, name in enumerate(names) if name in known), -1) for known in COLOURS]
    if min(found) >= 0:
        return found
    return [0, 1, 2] if len(bands) >= 3 else [0, 0, 0]


def _picture(levels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(levels.round().astype(np.uint8))
