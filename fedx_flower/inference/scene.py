"""Reading a scene, a part at a time."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedx_flower.data.decode import Raster, is_transparency, usable_names
from fedx_flower.data.extras import require
from fedx_flower.errors import FedXError
from fedx_flower.inference.legend import sidecar_of
from fedx_flower.inference.paths import TIFF_ENDINGS

_SCENE_SIDES = 4
"""A georeferenced file with this many tiles along a side is a scene."""
_CACHE_BYTES = 384 * 2**20
"""GDAL would take a twentieth of the machine's memory."""
_BLOCK_BYTES = 2**28


def is_scene(path: Path, size: tuple[int, int]) -> bool:
    """Tell a scene from a tile. Only a scene needs GDAL."""
    if path.suffix.lower() not in TIFF_ENDINGS or not path.is_file():
        return path.suffix.lower() in (".vrt", ".jp2")
    tifffile = require("tifffile")
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            sides = max(page.imagelength / size[0], page.imagewidth / size[1])
            beside = sidecar_of(path).exists() or path.with_suffix(".tfw").exists()
            return bool((page.is_geotiff or beside) and sides >= _SCENE_SIDES)
    except Exception:  # reading it as a tile will name the problem
        return False


class Scene:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape: tuple[int, int] = dataset.shape
        self.descriptions: tuple[str | None, ...] = dataset.descriptions
        """Of the bands that are read."""
        types = set(dataset.dtypes)
        if len(types) != 1 or "complex" in dataset.dtypes[0]:
            raise FedXError(f"its bands must all have one integer or float type, not {types}")
        self.pixel_type = np.dtype(*types)
        height, width = dataset.block_shapes[0]
        if math.prod((height, width, self.count, self.pixel_type.itemsize)) > _BLOCK_BYTES:
            raise FedXError(
                f"it is stored in blocks of {height}x{width} pixels, which cannot be read a part "
                "at a time. Rewrite it with `gdal_translate -co TILED=YES`"
            )
        self.has_alpha = dataset.colorinterp[-1].name == "alpha" and is_transparency(self._last())

    @property
    def count(self) -> int:
        return len(self.descriptions)

    @property
    def place(self) -> dict[str, Any]:
        """Return the options that put a new file where this one is. None may be known."""
        dataset = self._dataset
        if dataset.crs or not dataset.transform.is_identity:
            return {"crs": dataset.crs, "transform": dataset.transform}
        points, crs = dataset.gcps
        if points:
            return {"gcps": points, "crs": crs}
        return {"rpcs": dataset.rpcs} if dataset.rpcs else {}

    def list_files(self) -> Iterator[Path]:
        """Yield the scene's file, sidecars and VRT sources, and theirs in turn."""
        rasterio, pending, visited = gdal(), list(self._dataset.files), set()
        while pending:
            path = Path(pending.pop())
            if path.is_file() and (real_path := path.resolve()) not in visited:
                visited.add(real_path)
                yield path
                with suppress(rasterio.errors.RasterioError), rasterio.open(path) as source:
                    pending += source.files

    def drop_alpha(self) -> None:
        """Let the alpha band be a mask, and no longer a band."""
        self.descriptions = self.descriptions[:-1]

    def read(self, top: int, left: int, height: int, width: int) -> Raster:
        """Return these pixels as `decode` would, were they a file."""
        dataset, window = self._dataset, ((top, top + height), (left, left + width))
        planes = dataset.read(window=window)
        missing = np.zeros(planes.shape, bool)
        for plane, gaps, nodata in zip(planes, missing, dataset.nodatavals, strict=True):
            if nodata is not None:
                with np.errstate(over="ignore"):
                    np.equal(plane, nodata, gaps)
        if [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]:
            missing |= dataset.read_masks(1, window=window) == 0
        if self.has_alpha:
            missing |= planes[-1] == 0
        pixels, gaps = (np.moveaxis(array[: self.count], 0, 2) for array in (planes, missing))
        return Raster(pixels, usable_names(self.descriptions), gaps if missing.any() else None)

    def _last(self) -> Any:
        """Return a few rows of the last band, or many if those are empty."""
        read = partial(self._dataset.read, self._dataset.count)
        return few if (few := read(out_shape=(8, 256))).any() else read(out_shape=(2048, 2048))


@contextmanager
def open_scene(path: Path) -> Iterator[Scene]:
    """Hold GDAL's memory down while the scene is open, and put its name to any failure."""
    if not path.is_file():
        raise FedXError(f"{path} is no file.")
    rasterio = gdal()
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            with rasterio.open(path.absolute()) as dataset:
                yield Scene(dataset)
        except (FedXError, rasterio.errors.RasterioError) as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise FedXError(f"Cannot map {path}: {cause}.") from None


def gdal() -> Any:
    return require("rasterio", "maps", "Mapping a scene")
