"""A user's tiles, brought to one size and order of bands, with NaN for no-data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedx_flower.data.dataset import RGB, spread
from fedx_flower.data.decode import MAX_VALUES, Raster, decode
from fedx_flower.data.extras import require
from fedx_flower.data.limits import check_limit
from fedx_flower.data.names import choose
from fedx_flower.data.outliers import find_fill_values
from fedx_flower.data.reading import MaskedPixels
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

LARGEST_DEFAULT_SIDE = 256
_SURVEYED = 64
_FILLS = (-9999, -32768)
"""These, and all beyond 1e30, mean no-data even in a file that does not declare so."""
_choose = lru_cache(choose)


@dataclass(frozen=True)
class Tiles:
    source: Source
    size: tuple[int, int]
    bands: tuple[str, ...]
    pixel_type: str
    stored_bands: int
    nodata: float | None
    stored_size: tuple[int, int] | None = field(default=None, repr=False)
    """Not in the repr, which is the cache's key."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, len(self.bands)

    @property
    def dtype(self) -> str:
        return held_as(self.pixel_type)

    def files(self, name: str) -> list[str]:
        return [name]

    def read(self, name: str) -> MaskedPixels:
        raster = decode(self.source.read(name))
        stored, count = raster.pixels, raster.pixels.shape[2]
        if stored.dtype.name != self.pixel_type:
            raise ValueError(f"its pixels are {stored.dtype}, and the run's are {self.pixel_type}")
        if not raster.bands and (count, self.stored_bands) == (1, 3):
            names: tuple[str, ...] = RGB  # a grey picture among coloured ones
        elif not raster.bands and count != self.stored_bands:
            raise ValueError(f"it has {count} bands, and the run's tiles have {self.stored_bands}")
        else:
            names = _band_names(raster)
        places = [band % count for band in _choose("band", self.bands, names)]
        pixels, fill_value = _mask_nodata(raster, places, self.nodata)
        return MaskedPixels(resized(pixels, self.size).astype(self.dtype, "C"), fill_value)


def held_as(pixel_type: str) -> str:
    """Return the type that a tile is rounded to once it has been resampled."""
    return "float16" if pixel_type == "uint8" else "float32"


def values_of(raster: Raster, places: Sequence[int], nodata: float | None) -> NDArray[np.float32]:
    """Return the bands at `places`, with NaN for no-data."""
    return _mask_nodata(raster, places, nodata).pixels


def _mask_nodata(raster: Raster, band_indices: Sequence[int], nodata: float | None) -> MaskedPixels:
    stored = raster.pixels[..., band_indices]
    with np.errstate(over="ignore"):
        pixels = stored.astype(np.float32)
        if nodata is not None:
            pixels[stored == nodata] = np.nan
    if raster.missing is not None:
        pixels[np.broadcast_to(raster.missing, raster.pixels.shape)[..., band_indices]] = np.nan
    if stored.dtype.itemsize == 1:  # no fill value can be told from 8-bit data
        return MaskedPixels(pixels, np.nan)
    is_fill = (np.abs(pixels) >= 1e30) | np.isin(pixels, _FILLS)
    is_fill |= find_fill_values(np.where(is_fill, np.nan, pixels))
    fill_value = pixels.flat[is_fill.argmax()] if is_fill.any() else np.nan
    pixels[is_fill] = np.nan
    return MaskedPixels(pixels, float(fill_value))


def resized(pixels: NDArray[np.float32], size: tuple[int, int]) -> NDArray[Any]:
    if pixels.shape[:2] == size:
        return pixels
    return np.stack([_resize(plane, size) for plane in np.moveaxis(pixels, 2, 0)], 2)


def survey(
    source: Source,
    names: Sequence[str],
    bands: Sequence[str] | None,
    side: int | None,
    nodata: float | None,
) -> Tiles:
    """Take the usual size, bands and pixel type from a sample of the tiles."""
    sizes, kinds = [], Counter[tuple[tuple[str, ...], str]]()
    first_problem = ""
    for name in (names[place] for place in spread(len(names), _SURVEYED)):
        if name.lower().endswith((".tif", ".tiff")):
            require("tifffile")
        try:
            raster = decode(source.read(name))
        except Exception as error:  # decoders raise all kinds on a damaged file
            first_problem = first_problem or f"{name}: {error}"
        else:
            sizes.append(raster.pixels.shape[:2])
            kinds[_band_names(raster), raster.pixels.dtype.name] += 1
    if not kinds:
        raise FedXError(f"Cannot find or read the tiles in {source.path}, such as {first_problem}")
    ((stored, pixel_type), _), *_ = kinds.most_common()
    usual = median_low(size[0] for size in sizes), median_low(size[1] for size in sizes)
    height, width = (side, side) if side else usual
    shrink = 1 if side else min(1, LARGEST_DEFAULT_SIDE / max(height, width))
    size = max(1, round(height * shrink)), max(1, round(width * shrink))
    chosen = tuple(stored[band] for band in choose("band", bands or stored, stored))
    value_count = size[0] * size[1] * len(chosen)
    check_limit(f"A tile of {source.path} at the size {size}", value_count, MAX_VALUES, "values")
    return Tiles(source, size, chosen, pixel_type, len(stored), nodata, usual)


def default_names(count: int) -> tuple[str, ...]:
    """Return what the bands of a file are called if it does not name them."""
    return RGB if count == 3 else tuple(f"band{n + 1}" for n in range(count))


def _band_names(raster: Raster) -> tuple[str, ...]:
    return raster.bands or default_names(raster.pixels.shape[2])


def _resize(plane: NDArray[np.float32], size: tuple[int, int]) -> NDArray[Any]:
    """Resample bilinearly from the valid pixels alone."""

    def resample(values: NDArray[Any]) -> NDArray[Any]:
        image = Image.fromarray(values.astype(np.float32))
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))

    valid = ~np.isnan(plane)
    if valid.all():
        return resample(plane)
    weight = resample(valid)
    return np.asarray(resample(np.nan_to_num(plane)) / np.where(weight >= 0.5, weight, np.nan))
