"""Batches straight from the image cache, normalised and augmented a batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedx_flower.data.dataset import Dataset, Indices


def batches(
    data: Dataset,
    indices: Indices,
    size: int,
    device: torch.device,
    rng: np.random.Generator | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield channels-last batches of about `size`; shuffled and augmented when given `rng`.

    The batches are of even size, so that none is a single image, which BatchNorm cannot train on.
    """
    # As long as a row of pixels, so that the arithmetic runs on long vectors.
    width, indices = data.images.shape[2], data.prepare(indices)
    mean, std = (torch.tensor(values * width, device=device) for values in (data.mean, data.std))
    order = indices if rng is None else rng.permutation(indices)
    for part in np.array_split(order, count_batches(len(order), size)):
        pixels = data.images[part]
        if rng is not None:
            turn_and_flip(pixels, rng)
        images = torch.from_numpy(pixels).to(device).float()
        images.flatten(2).sub_(mean).div_(std)
        if pixels.dtype.kind == "f":
            images.nan_to_num_(0)  # no-data becomes the band's mean
        labels = torch.from_numpy(data.labels[part]).to(device)
        yield images.permute(0, 3, 1, 2), labels.float() if data.multi_label else labels


def count_batches(images: int, size: int) -> int:
    return max(1, min(-(-images // size), images // 2))


def turn_and_flip(images: NDArray[Any], rng: np.random.Generator) -> None:
    """Give each image (row, column, band) one of its eight orientations, or four if oblong."""
    _, height, width, bands = images.shape
    whole_pixels = images.view(f"V{bands * images.itemsize}")[..., 0]
    coins = rng.random((3, len(images))).T < 0.5
    for image, (down, across, turn) in zip(whole_pixels, coins, strict=True):
        flipped = image[:: -1 if down else 1, :: -1 if across else 1]
        image[:] = flipped.T if turn and height == width else flipped
