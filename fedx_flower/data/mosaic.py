"""A multi-label data set made from a single-label one: 2x2 mosaics, labelled with their classes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import SPLITS, Dataset, Indices, split_sizes


@dataclass(frozen=True)
class _Mosaics:
    tiles: Dataset
    members: Indices
    """The four tiles of each mosaic, row by row."""

    @property
    def shape(self) -> tuple[int, ...]:
        _, height, width, bands = self.tiles.images.shape
        return len(self.members), 2 * height, 2 * width, bands

    def __getitem__(self, indices: Indices) -> NDArray[Any]:
        tiles = self.tiles.images[self.members[indices].ravel()]
        grids = tiles.reshape(-1, 2, 2, *tiles.shape[1:])
        return grids.swapaxes(2, 3).reshape(-1, *self.shape[1:])

    def prepare(self, indices: Indices) -> Indices:
        self.tiles.prepare(self.members[indices].ravel())
        return indices


def mosaics(data: Dataset) -> Dataset:
    """Group each split's tiles in fours. The same splits always give the same mosaics."""
    rng = np.random.default_rng(0)
    shuffled = [rng.permutation(data.splits[split]) for split in SPLITS]
    groups = [tiles[: len(tiles) // 4 * 4].reshape(-1, 4) for tiles in shuffled]
    members, sizes = np.concatenate(groups), [len(group) for group in groups]
    numbers = np.split(np.arange(len(members)), np.cumsum(sizes)[:-1])
    splits = dict(zip(SPLITS, numbers, strict=True))
    return replace(
        data,
        images=_Mosaics(data, members),
        labels=np.eye(len(data.classes), dtype=bool)[data.labels[members]].any(1),
        splits=splits,
        description=f"2x2 MOSAICS ({split_sizes(splits)}) of {data.description}",
    )
