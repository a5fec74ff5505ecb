"""The bytes of a JPEG, PNG or TIFF file as pixels."""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from fedx_flower.data.extras import require
from fedx_flower.data.limits import MAX_BANDS

MAX_VALUES = 50_000_000
"""Rows x columns x bands of one tile."""


@dataclass(frozen=True)
class Raster:
    pixels: NDArray[Any]
    """Row, column, band, in the file's own type."""
    bands: tuple[str, ...] = ()
    """Their names, if the file states them all."""
    missing: NDArray[np.bool_] | None = None
    """Where the file says that it has no data."""
    before_alpha: tuple[str | None, ...] = ()
    """If the last band is a TIFF's transparency, the descriptions of the others."""


def decode(data: bytes) -> Raster:
    return _tiff(data) if data[:2] in (b"II", b"MM") else _picture(data)


def _picture(data: bytes) -> Raster:
    # `Image.open` would apply Pillow's own size limit first, and warn on stderr.
    try:
        image = (PngImageFile if data.startswith(b"\x89PNG") else JpegImageFile)(io.BytesIO(data))
    except SyntaxError:
        raise ValueError("it is no JPEG, PNG or TIFF image") from None
    _check_size((*image.size, 3 if image.mode == "P" else len(image.getbands())))
    if image.format == "PNG" and data[24] == 16:  # Pillow would keep 8 bits of colour
        pixels = np.atleast_3d(require("imagecodecs").png_decode(data))
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        pixels = np.atleast_3d(np.asarray(image.convert(mode + "A" * image.has_transparency_data)))
    if pixels.shape[2] in (2, 4):
        if np.mean(_is_partly_opaque(pixels[..., -1])) > 0.5:
            raise ValueError("its alpha channel holds data, not transparency. Save it as a TIFF")
        return Raster(pixels[..., :-1], missing=pixels[..., -1:] == 0)
    return Raster(pixels)


def _tiff(data: bytes) -> Raster:
    with require("tifffile").TiffFile(io.BytesIO(data)) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        _check_size((*series.shape, 3) if page.photometric == 3 else series.shape)  # a palette
        _check_size(page.chunks)
        if page.compression != 1:
            require("imagecodecs")
        pixels = _bands_last(series.asarray(), series.axes)
        if pixels.shape[2] > MAX_BANDS:
            raise ValueError(f"it has {pixels.shape[2]:,} bands, and the limit is {MAX_BANDS:,}")
        missing = None
        if (nodata := page.tags.valueof("GDAL_NODATA")) is not None:
            with np.errstate(over="ignore"):
                missing = pixels == float(nodata)
        for mask in tiff.pages:
            if getattr(mask, "is_mask", False) and mask.shape == pixels.shape[:2]:
                missing = (mask.asarray() == 0)[..., None] | (False if missing is None else missing)
        has_alpha = page.extrasamples[-1:] in ((1,), (2,)) and is_transparency(pixels[..., -1])
        if has_alpha and not _is_partly_opaque(pixels[..., -1]).any():  # it may serve as a band
            missing = (pixels[..., -1:] == 0) | (False if missing is None else missing)
        if page.photometric.name == "PALETTE" and pixels.shape[2] == 1:
            pixels = (page.colormap.T[pixels[..., 0]] >> 8).astype(np.uint8)
        names = _descriptions(page.tags.valueof("GDAL_METADATA"), pixels)
        return Raster(pixels, usable_names(names), missing, names[:-1] if has_alpha else ())


def is_transparency(alpha: NDArray[Any]) -> bool:
    """GDAL marks any fourth 8-bit band as alpha, so most of what shows must be wholly opaque."""
    return alpha.dtype.kind == "u" and 2 * _is_partly_opaque(alpha).sum() <= np.count_nonzero(alpha)


def usable_names(descriptions: Iterable[str | None]) -> tuple[str, ...]:
    """Return the bands' names, or none unless each band has its own."""
    found = tuple((text or "").strip() for text in descriptions)
    return found if all(found) and len(set(found)) == len(found) else ()


def _is_partly_opaque(alpha: NDArray[Any]) -> Any:
    return ~np.isin(alpha, (0, 255, 65535))


def _bands_last(pixels: NDArray[Any], axes: str) -> NDArray[Any]:
    if pixels.dtype.kind not in "buif" or pixels.ndim > 3:
        raise ValueError(f"it holds {pixels.dtype} of shape {pixels.shape}, not one image")
    # A plain array is saved as pages along its first axis, even if its bands are last.
    last = axes.endswith("S") or (axes == "QYX" and pixels.shape[2] < min(pixels.shape[:2]))
    return np.atleast_3d(pixels) if last or pixels.ndim == 2 else np.moveaxis(pixels, 0, 2)


def _descriptions(metadata: str | None, pixels: NDArray[Any]) -> tuple[str | None, ...]:
    items = ElementTree.fromstring(metadata or "<none/>").iterfind("Item[@role='description']")
    names = {item.get("sample"): item.text for item in items}
    return tuple(names.get(str(band)) for band in range(pixels.shape[2]))


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"its shape is {shape}, over {MAX_VALUES:,} values. Cut it into tiles")
