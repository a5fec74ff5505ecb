"""Detection of undeclared fill values, saturation and outliers. docs/data.md states the rules.

Arrays have the axes (row, column, band), in the units of `mean` and `std`, with NaN for no-data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistic = Sequence[float] | NDArray[np.float64]

_SATURATION_VALUES = np.array([2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1], np.float32)
_FILL_VALUES = np.array(
    [
        *_SATURATION_VALUES,
        *(-99, -99.9, -99.99, -999, -999.9, -999.99, -9999.9, -8888, -32767, -(2**31)),
        *(sign * (10**digits - 1) for sign in (-1, 1) for digits in range(4, 10)),
        *(sign * 10.0**exponent for sign in (-1, 1) for exponent in range(10, 30)),
    ],
    np.float32,
)
_PIXEL_Z_LIMIT = 100
"""Standard deviations. Specular reflections in single Sentinel-2 pixels stay below it."""
_REGION_Z_LIMIT = 25
_REGION_BRIGHTNESS_LIMIT = 15
"""Multiples of a band's mean. Cloud and snow stay below this limit or `_REGION_Z_LIMIT`."""
_HARMFUL_Z = 10
"""The root mean square z-score from which a tile dominates the variance of a batch."""
_MAX_REFLECTANCE = 1.5
_MIN_DIGITAL_NUMBER_MEAN = 5


def get_band_ranges(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return each band's minimum and maximum, with shape (2, bands). They are NaN without data."""
    planes = pixels.reshape(-1, pixels.shape[-1]).T.astype(np.float32, order="C")
    return np.stack([np.fmin.reduce(planes, 1), np.fmax.reduce(planes, 1)])


def find_fill_values(pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark conventional fill values that are a band's extreme and isolated from its other values.

    This needs no statistics, so it can run before resampling blends a fill into its neighbours.
    """
    mask = np.zeros(pixels.shape, bool)
    ranges = get_band_ranges(pixels)
    for extreme, band in np.argwhere(np.isin(ranges, _FILL_VALUES)):
        value, plane = ranges[extreme, band], pixels[..., band]
        is_fill = plane == value
        others = plane[~is_fill & ~np.isnan(plane)]
        # A positive value alone or beside zeros may be an alpha band or a binary mask.
        if value > 0 and not others.any():
            continue
        min_gap = 0.1 if is_fill.sum() >= min(plane.shape) else 0.5
        if (others / value < 1 - min_gap).all():
            mask[..., band] |= is_fill
    return mask


def find_invalid_values(pixels: NDArray[Any], mean: Statistic, std: Statistic) -> NDArray[np.bool_]:
    """Mark the values of one tile that must be treated as no-data.

    All are marked if the tile is in other units, or if most values of a band are outliers.
    """
    if not may_be_invalid(get_band_ranges(pixels), mean, std):
        return np.zeros(pixels.shape, bool)
    is_fill = find_fill_values(pixels)
    values = np.where(is_fill, np.nan, pixels.astype(np.float64))
    z_scores = np.abs(values - mean) / std
    counts = np.count_nonzero(~np.isnan(values), (0, 1))
    is_outlier = z_scores > _PIXEL_Z_LIMIT
    is_outlier |= np.isin(values, _SATURATION_VALUES) & (z_scores > _HARMFUL_Z)
    for band in np.flatnonzero(np.nansum(z_scores**2, (0, 1)) > counts * _HARMFUL_Z**2).tolist():
        is_outlier[..., band] |= _find_outlier_region(values[..., band], mean, std, band)
    has_fractions = ((values > 0) & (values < 1)).any()
    is_reflectance = has_fractions and _may_be_reflectance(get_band_ranges(values), mean, std)
    if is_reflectance or (2 * is_outlier.sum((0, 1)) > counts).any():
        return np.asarray(~np.isnan(pixels))
    return np.asarray(is_fill | is_outlier)


def mask_invalid_values(
    pixels: NDArray[Any], mean: Statistic, std: Statistic
) -> NDArray[np.float32]:
    """Return one tile as float32, with NaN for the values that `find_invalid_values` marks."""
    return np.where(find_invalid_values(pixels, mean, std), np.nan, pixels.astype(np.float32))


def may_be_invalid(ranges: NDArray[np.float32], mean: Statistic, std: Statistic) -> Any:
    """Return False for each tile whose `ranges` (..., 2, bands) rule out invalid values."""
    is_suspect = (np.abs(ranges - mean) / std > _HARMFUL_Z) | np.isin(ranges, _FILL_VALUES)
    return is_suspect.any((-2, -1)) | _may_be_reflectance(ranges, mean, std)


def _find_outlier_region(
    plane: NDArray[np.float64], mean: Statistic, std: Statistic, band: int
) -> NDArray[np.bool_]:
    """Mark a constant region far from the mean, or any that is too bright or dark for imagery.

    Cloud and snow are as bright in a dark band as in a bright one, but they are never constant.
    """
    is_uniform = np.nanmin(plane) == np.nanmax(plane)  # so no edge shows that it is a fill
    z_limit = _REGION_Z_LIMIT if is_uniform else _HARMFUL_Z
    is_outside = np.abs(plane - mean[band]) > z_limit * std[band]
    if 2 * np.unique(plane[is_outside], return_counts=True)[1].max(initial=0) > is_outside.sum():
        return np.asarray(is_outside)
    distances = _REGION_BRIGHTNESS_LIMIT * np.array([-mean[band], max(mean)])
    below, above = distances.clip(_REGION_Z_LIMIT * std[band], _PIXEL_Z_LIMIT * std[band])
    low, high = mean[band] - below, mean[band] + above
    is_outside = (plane < low) | (plane > high)
    is_near_limit = (plane > (mean[band] + high) / 2) & ~is_outside
    # A tail that thins out towards the limit is part of the scene.
    return np.asarray(is_outside & (is_outside.sum() > is_near_limit.sum()))


def _may_be_reflectance(ranges: NDArray[np.float32], mean: Statistic, std: Statistic) -> Any:
    """Detect a tile scaled from 0 to 1 among digital numbers."""
    magnitude = np.fmax.reduce(np.abs(ranges), (-2, -1))
    # A single band, such as canopy height, and sparse data have valid tiles near zero.
    is_dense = len(mean) > 1 and np.median(np.divide(mean, std)) > 0.5
    return (magnitude <= _MAX_REFLECTANCE) & is_dense & (min(mean) > _MIN_DIGITAL_NUMBER_MEAN)
