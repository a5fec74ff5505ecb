"""From a file's pixels to what training would have given the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import RGB, spread
from fedx_flower.data.decode import Raster, usable_names
from fedx_flower.data.folder.statistics import other_scale
from fedx_flower.data.folder.tiles import default_names, held_as, resized, values_of
from fedx_flower.data.outliers import find_invalid_values
from fedx_flower.errors import FedXError
from fedx_flower.inference.bands import assumed_names, find_bands, matched_bands
from fedx_flower.inference.card import Card

Warn = Callable[[str], None]
SAMPLED = 32
"""Tiles or windows that are looked at before any is labelled."""
_SAMPLED_PIXELS = 1000
_FAR = 10
"""Deviations between a band's mean here and in training."""


@dataclass(frozen=True)
class Inputs:
    """A model's card, and what the user says about the files.

    Args:
        bands: The file's band for each of the model's, by name or by number from 1.
        scale: With `offset`, value x scale + offset is in training's units. Either one vouches
            for the units.
        nodata: In place of the run's own value.
    """

    card: Card
    bands: tuple[str, ...] = ()
    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None

    def __post_init__(self) -> None:
        if self.bands and len(self.bands) != len(self.card.bands):
            raise FedXError(
                f"--bands names {len(self.bands)}, and the model takes {len(self.card.bands)}: "
                f"{', '.join(self.card.bands)}."
            )
        if self.scale == 0 or not all(map(math.isfinite, (self.scale or 1, self.offset or 0))):
            raise FedXError("--scale and --offset must be finite, and --scale cannot be 0.")

    @property
    def _converts(self) -> bool:
        return (self.scale, self.offset) != (None, None)

    def has_a_band_too_many(self, descriptions: Sequence[str | None]) -> bool:
        """Tell whether a file's bands fit the model only without the last, which may be alpha."""

        def fit(some: Sequence[str | None]) -> bool:
            return bool(matched_bands(self.card, usable_names(some), len(some)))

        return not self.bands and not fit(descriptions) and fit(descriptions[:-1])

    def values(self, raster: Raster) -> NDArray[np.float32]:
        """Return the model's bands in training's units, with NaN for no-data."""
        places = find_bands(self.card, raster.bands, raster.pixels.shape[2], self.bands)
        self._check_type(raster.pixels.dtype)
        pixels = values_of(raster, places, self.card.nodata if self.nodata is None else self.nodata)
        if self._converts:
            pixels *= self.scale or 1
            pixels += self.offset or 0
        return pixels

    def fitted(self, values: NDArray[np.float32], pixel_type: np.dtype[Any]) -> NDArray[np.float32]:
        """Return the values of one tile at the model's size, rounded as training rounds them."""
        if self._converts and self.card.is_8_bit:
            values = values.clip(0, 255)
        if values.shape[:2] == self.card.size:
            return values
        rounding = "float32" if self._converts else held_as(pixel_type.name)
        return resized(values, self.card.size).astype(rounding).astype(np.float32)

    def find_invalid_values(self, tile: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Mark the values of a `fitted` tile that training would treat as no-data."""
        is_invalid = find_invalid_values(tile, self.card.mean, self.card.std)
        if self._converts and (is_invalid | np.isnan(tile)).all():
            return np.zeros(tile.shape, bool)  # `scale` and `offset` overrule the unit check
        return is_invalid

    def thinned(self, raster: Raster) -> NDArray[np.float32]:
        """Return some of the pixels that hold data (pixel, band), for `check_units`."""
        values = self.values(raster)
        is_invalid = find_invalid_values(values, self.card.mean, self.card.std)
        if not (is_invalid | np.isnan(values)).all():  # a few outliers do not change the units
            values[is_invalid] = np.nan
        pixels = values[~np.isnan(values).all(2)]
        return pixels[spread(len(pixels), _SAMPLED_PIXELS)]

    def check_units(
        self, parts: Sequence[NDArray[np.float32]], pixel_type: np.dtype[Any], warn: Warn
    ) -> None:
        """Refuse a sample that is plainly in other units than training's, and warn of odd bands."""
        card, sample = self.card, np.concatenate(parts)
        counts = np.isfinite(sample).sum(0)
        if not counts.any() or (pixel_type == np.uint8 and card.is_8_bit and not self._converts):
            return
        levels, problem = other_scale(sample, card.mean, card.std), ""
        # Whole numbers that are low are dark water, not reflectances from 0 to 1.
        if levels and (levels[0] > levels[1] or pixel_type.kind == "f" or self._converts):
            problem = f"the pixel values are about {levels[0]:.4g} and training's {levels[1]:.4g}"
        elif card.is_8_bit and np.sum(sample > 255) > counts.sum() / 10:
            problem = f"the pixel values reach {np.nanmax(sample):.0f} and training's end at 255"
        if problem and not self._converts:
            raise _other_units(problem)
        distances = np.abs(np.nansum(sample, 0) / counts.clip(1) - card.mean) / card.std
        if problem:
            warn(f"Even when converted, {problem}.")
        elif far := [card.bands[b] for b in np.flatnonzero((distances > _FAR) & (counts > 0))]:
            warn(
                f"The values of {', '.join(far)} are far from training's. Unless that is cloud or "
                "snow, check the order of the bands, their units and --nodata."
            )

    def note_order(self, raster: Raster, warn: Warn) -> None:
        """Say so if bands are taken by their place, which nothing can check."""
        count = raster.pixels.shape[2]
        names = () if raster.bands or self.bands else assumed_names(self.card, count)
        if names and names not in (RGB, default_names(count)):
            warn(f"The bands have no names, and are taken as {', '.join(names)}. See --bands.")

    def _check_type(self, pixel_type: np.dtype[Any]) -> None:
        if self._converts:
            return
        if self.card.is_8_bit and pixel_type.kind in "ui" and pixel_type != np.uint8:
            raise _other_units(f"its pixels are {pixel_type}, and training's were uint8")
        tiles, brightest = self.card.tiles, max(self.card.mean)
        if pixel_type == np.uint8 and (tiles.pixel_type != "uint8" if tiles else brightest > 255):
            raise _other_units(f"its pixels are uint8, and training's were near {brightest:.4g}")


def _other_units(problem: str) -> FedXError:
    return FedXError(
        f"{problem}. Convert them to training's units with --scale and --offset (--scale 1 if "
        "they are in them), and name a fill value with --nodata"
    )
