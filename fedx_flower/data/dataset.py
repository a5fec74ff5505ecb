"""A labelled set of images with its three splits."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedx_flower.errors import FedXError

Indices = NDArray[np.int64]
SPLITS = ("train", "val", "test")
RGB = ("red", "green", "blue")


class TooFewError(FedXError):
    """The data is sound, but too little for the run."""


class LazyImages(Protocol):
    """Images on disk. Indexing reads only those asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: Indices, /) -> NDArray[Any]: ...

    def prepare(self, indices: Indices, /) -> Indices: ...


@dataclass(frozen=True)
class TileFormat:
    """What the files of a user's folder are like."""

    pixel_type: str
    stored_bands: int


@dataclass(frozen=True)
class Dataset:
    images: NDArray[Any] | LazyImages
    """Image, row, column, band. NaN marks no-data."""
    labels: NDArray[Any]
    """A class index for each image; or, if multi-label, a row of booleans."""
    splits: dict[str, Indices]
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    description: str
    """What the user is told about the images and the split."""
    bands: tuple[str, ...] = RGB
    countries: NDArray[np.object_] | None = None
    """Each image's country, if known."""
    details: tuple[str, ...] = ()
    """More lines for `fedx data check`."""
    tiles: TileFormat | None = None
    stored_size: tuple[int, int] | None = None
    """The usual height and width of a folder's files, before any resampling."""

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @cached_property
    def digest(self) -> str:
        """Equal on two machines only if their images have the same names, labels and splits."""
        files = [name.rpartition("/")[2].lower() for name in getattr(self.images, "names", ())]
        countries = [] if self.countries is None else self.countries.tolist()
        state = hashlib.sha256(ascii([files, countries, self.classes, self.bands]).encode())
        for array in self.labels, *self.splits.values():
            state.update(hashlib.sha256(array.tobytes()).digest())
        return state.hexdigest()[:16]

    def prepare(self, indices: Indices) -> Indices:
        """Make these images quick to read, and return those that are not wholly no-data."""
        return indices if isinstance(self.images, np.ndarray) else self.images.prepare(indices)


def main_classes(labels: NDArray[Any]) -> Indices:
    """Return one class for each image: its rarest, or -1 if it has none."""
    if labels.ndim == 1:
        return labels
    by_rarity = np.argsort(labels.sum(0), kind="stable")
    return np.asarray(np.where(labels.any(1), by_rarity[labels[:, by_rarity].argmax(1)], -1))


def seeded_splits(
    labels: NDArray[Any], seed: int, ends: tuple[float, float] = (0.6, 0.8)
) -> dict[str, Indices]:
    """Split each class. `ends` are the shares at which training and validation end."""
    rng, classes = np.random.default_rng(seed), main_classes(labels)
    parts = []
    for label in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == label))
        parts.append(np.split(members, [round(end * len(members)) for end in ends]))
    return {
        split: np.sort(np.concatenate([part[i] for part in parts]))
        for i, split in enumerate(SPLITS)
    }


def spread(count: int, most: int) -> Indices:
    """Return up to `most` places, evenly spaced among `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


def count_of(found: int, expected: int) -> str:
    return f"{found:,}" if found >= expected else f"PARTIAL, {found:,} of {expected:,}"


def split_sizes(splits: dict[str, Indices]) -> str:
    return "{:,} train, {:,} validation, {:,} test".format(*(len(splits[s]) for s in SPLITS))
