"""Cached images with their invalid values replaced by no-data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import Dataset, Indices
from fedx_flower.data.outliers import find_invalid_values, mask_invalid_values, may_be_invalid
from fedx_flower.data.store import StoredImages

MAX_LISTED_FILES = 20


class ValidatedImages:
    """Validates each image against `mean` and `std`.

    The ranges in the cache index clear almost all images, so only the others are read for it.
    """

    def __init__(self, stored: StoredImages, mean: Sequence[float], std: Sequence[float]) -> None:
        self.stored, self._mean, self._std = stored, mean, std
        self.reader, self.names, self.shape = stored.reader, stored.names, stored.shape
        self._is_validated, self._is_masked, self._is_excluded = np.zeros((3, self.shape[0]), bool)
        self._warnings: dict[int, str] = {}

    def __getitem__(self, indices: Indices) -> NDArray[Any]:
        self.prepare(indices)
        images = self.stored[indices]
        if len(masked := np.flatnonzero(self._is_masked[indices])):
            images = images.astype(np.float32, copy=False)
            for position in masked:
                images[position] = mask_invalid_values(images[position], self._mean, self._std)
        return images

    def prepare(self, indices: Indices) -> Indices:
        """Decode and validate these images, and return those that have valid values."""
        usable = self.stored.prepare(indices)
        if len(new := np.unique(indices[~self._is_validated[indices]])):
            entries = self.stored.entries[new]
            is_suspect = may_be_invalid(entries["ranges"], self._mean, self._std)
            for index in new[is_suspect | ~np.isnan(entries["fill_value"])].tolist():
                self._validate_image(index)
            self._is_validated[new] = True
        return usable[~self._is_excluded[usable]]

    def get_warnings(self, indices: Indices) -> list[str]:
        """Return a line for each of these images that has invalid values."""
        self.prepare(indices)
        return [self._warnings[int(i)] for i in np.intersect1d(indices, list(self._warnings))]

    def _validate_image(self, index: int) -> None:
        (pixels,) = self.stored[np.array([index])]
        is_invalid = find_invalid_values(pixels, self._mean, self._std)
        self._is_masked[index] = is_invalid.any()
        self._is_excluded[index] = (is_invalid | np.isnan(pixels)).all()
        fill_value = self.stored.entries["fill_value"][index]
        if problem := describe_invalid_values(pixels, is_invalid, fill_value):
            self._warnings[index] = f"{self.names[index]} in {self.reader.source.path} {problem}"


def describe_invalid_values(
    pixels: NDArray[Any], is_invalid: NDArray[np.bool_], fill_value: float
) -> str:
    """Return the predicate of a sentence about a tile, or "" if all of its values are valid."""
    causes = [] if np.isnan(fill_value) else [f"the undeclared fill value {fill_value:g}"]
    if len(values := pixels[is_invalid]):
        extremes = " to ".join(dict.fromkeys(f"{v:g}" for v in (values.min(), values.max())))
        causes.append(f"out-of-range pixel values ({len(values):,} of {pixels.size:,}: {extremes})")
    is_excluded = (is_invalid | np.isnan(pixels)).all()
    action = "and is left out" if is_excluded else "treated as no-data"
    return f"has {' and '.join(causes)}, {action}." if causes else ""


def get_value_warnings(data: Dataset, indices: Indices) -> list[str]:
    """Return a line for each of these images that has invalid values."""
    return data.images.get_warnings(indices) if isinstance(data.images, ValidatedImages) else []


def truncate_warnings(warnings: list[str]) -> list[str]:
    if (omitted_count := len(warnings) - MAX_LISTED_FILES) <= 0:
        return warnings
    return [*warnings[:MAX_LISTED_FILES], f"... and {omitted_count:,} more: see `fedx data check`."]
