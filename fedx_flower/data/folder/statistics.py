"""The mean and deviation of each band, over the pixels that hold valid data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import Dataset, Indices, main_classes, spread
from fedx_flower.data.outliers import mask_invalid_values, may_be_invalid
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages
from fedx_flower.errors import FedXError

_MEASURED = 1000
_DARKER, _BRIGHTER = 100, 10
"""Open sea is many times darker than the average scene, and snow a few times brighter."""
_MAX_ITERATIONS = 20
_MAX_CONTRAST = 50
"""The ratio of cloud to open sea. A frequent kind of tile beyond it is taken for other units."""
_MAX_PEAK_Z = 20
"""Small bright targets that make up a class, such as ships in radar, must not become outliers."""


def measured(data: Dataset, indices: Indices) -> Dataset:
    """Return the data with the statistics of an even sample of these images, and validated by them.

    The estimate starts from the typical tiles, and takes in each value that is valid under the
    current estimate until it converges. So it includes a heavy tail, but no isolated outlier.
    """
    stored = data.images
    assert isinstance(stored, StoredImages)
    sample = stored.prepare(indices[spread(len(indices), _MEASURED)])
    sums = np.zeros((len(sample), 3, len(data.bands)))
    for position in range(len(sample)):
        sums[position] = _compute_power_sums(stored[sample[[position]]])
    if not (counts := sums[:, 0].sum(0)).all():
        band = data.bands[counts.argmin()]
        raise FedXError(f"The band {band} holds only no-data. Leave it out of data.bands.")
    classes, ranges = main_classes(data.labels[sample]), stored.entries["ranges"][sample]
    peaks = _find_class_peaks(ranges[:, 1], classes)
    mean, std = _compute_statistics(sums * _find_typical_tiles(sums, classes)[:, None], peaks)
    for _ in range(_MAX_ITERATIONS):
        valid_sums = sums.copy()
        for position in np.flatnonzero(may_be_invalid(ranges, mean, std)).tolist():
            (pixels,) = stored[sample[[position]]]
            valid_sums[position] = _compute_power_sums(mask_invalid_values(pixels, mean, std))
        previous, (mean, std) = (mean, std), _compute_statistics(valid_sums, peaks)
        if (mean, std) == previous:
            break
    return replace(data, images=ValidatedImages(stored, mean, std), mean=mean, std=std)


def _compute_power_sums(pixels: NDArray[Any]) -> NDArray[np.float64]:
    """Return each band's count, sum and sum of squares."""
    planes = pixels.reshape(-1, pixels.shape[-1]).T.astype(np.float64, order="C")
    return np.stack([np.isfinite(planes).sum(1), np.nansum(planes, 1), np.nansum(planes**2, 1)])


def _find_class_peaks(maxima: NDArray[np.float32], classes: Indices) -> NDArray[np.float64]:
    """Return each band's highest class median of the tile `maxima` (tile, band), or -inf.

    A class counts if most of its maxima are distinct, which those of a fill value are not.
    """
    peaks = np.full(maxima.shape[1], -np.inf)
    for label in np.unique(classes):
        for band, values in enumerate(maxima[classes == label].T):
            distinct = np.unique(values[~np.isnan(values)])
            if len(distinct) > max(2, len(values) / 2):
                peaks[band] = max(peaks[band], distinct[(len(distinct) - 1) // 2])
    return peaks


def _compute_statistics(
    sums: NDArray[np.float64], peaks: NDArray[np.float64]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation from power sums of shape (tiles, 3, bands).

    The deviation is raised until each band's value in `peaks` has at most `_MAX_PEAK_Z`.
    """
    totals = sums.sum(0)
    mean, square = totals[1:] / totals[0].clip(1)
    std = np.maximum(np.sqrt((square - mean**2).clip(0)), (peaks - mean) / _MAX_PEAK_Z)
    std[std <= 1e-6 * np.abs(mean)] = 1  # a constant band
    mean, std = (tuple(float(f"{value:.6g}") for value in values) for values in (mean, std))
    return mean, std


def _find_typical_tiles(sums: NDArray[np.float64], classes: Indices) -> NDArray[np.bool_]:
    """Return a (tile, band) mask of the tiles that are near the median, or of a frequent kind.

    A kind is frequent if it is the majority of a class, or a tenth of all tiles (3 or more).
    """

    def get_quantile(values: NDArray[Any], quantile: float = 0.5) -> Any:
        return np.nanquantile(values, quantile, method="lower")

    with np.errstate(invalid="ignore"):
        means, squares = (sums[:, 1:] / sums[:, :1]).transpose(1, 2, 0)
    max_distance = _MAX_CONTRAST * np.sqrt(max(map(get_quantile, squares)))
    is_typical = np.zeros(means.shape, bool)
    for band, (mean, square) in enumerate(zip(means, squares, strict=True)):
        variances = (square - mean**2).clip(0)
        distances = np.sqrt(variances + (mean - get_quantile(mean)) ** 2)
        groups = [distances[(classes == label) & ~np.isnan(mean)] for label in np.unique(classes)]
        limits = [median := get_quantile(distances)]
        limits += [get_quantile(group) for group in groups if len(group) > 1]
        # In a band that is mostly constant, such as a binary mask, any contrast is plausible.
        is_plausible = (distances <= max_distance) & (variances > 1e-12 * square)
        plausible = np.sort(distances[is_plausible if median else ~np.isnan(mean)])
        limits += plausible[: -max(2, len(plausible) // 10)][-1:].tolist()
        is_typical[band] = distances <= 2 * max(limits)
    return is_typical.T


def check_units(data: Dataset, indices: Indices) -> None:
    """Refuse images on quite another scale than the data's statistics, such as 0-1 for 0-10,000.

    A minority of such images is no reason to refuse: `ValidatedImages` leaves them out.
    """
    images = data.images
    assert isinstance(images, ValidatedImages)
    sample = images.stored.prepare(indices[spread(len(indices), 32)])
    valid = images.prepare(sample)
    pixels = images[valid]
    tile_levels = (other_scale(tile, data.mean, data.std) for tile in pixels)
    bright_count = sum(here > expected for here, expected in filter(None, tile_levels))
    if levels := other_scale(pixels, data.mean, data.std):
        problem = "This site's pixel values are about {:.0e} and the server's about {:.0e}."
        problem = problem.format(*levels)
    elif 2 * (len(valid) - bright_count) < len(sample):
        example = images.get_warnings(sample)[:1]
        problem = " ".join(["Most of this site's tiles have out-of-range pixel values.", *example])
    else:
        return
    raise FedXError(
        f"{problem} Store them in the same units as the server's, and declare fill values with "
        "data.nodata."
    )


def other_scale(
    sample: NDArray[Any], mean: Sequence[float], std: Sequence[float]
) -> tuple[float, float] | None:
    """Return the sample's usual value and that of the statistics, if they are in other units."""
    here = np.sqrt(np.nanmean(np.square(sample, dtype=np.float64))) if sample.size else 0
    expected = np.sqrt(np.mean(np.square(mean) + np.square(std)))
    is_8_bit = here and expected > 1000 and np.nanmax(sample) <= 255
    if is_8_bit or (here and not 1 / _DARKER < here / expected < _BRIGHTER):
        return here, expected
    return None
