"""Writing a map's GeoTIFF and sidecar. docs/using-the-model.md describes them."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from fedx_flower.errors import FedXError
from fedx_flower.files import stage_files
from fedx_flower.inference.card import Card
from fedx_flower.inference.legend import colours, sidecar_of, write_categories
from fedx_flower.inference.scene import Scene, gdal

MAP_VERSION = 1
_PROBE_BYTES = 2**20


class MapWriter:
    """Writes strips, and verifies them afterwards: GDAL does not report every failed write."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.dtype, self.nodata = dataset.dtypes[0], int(dataset.nodata)
        self._descriptions, self._has_crs = dataset.descriptions, bool(dataset.crs)
        self._strips: list[tuple[int, Any, int]] = []

    def write_strip(self, band: int, top: int, pixels: NDArray[Any]) -> None:
        window = (top, top + pixels.shape[0]), (0, pixels.shape[1])
        pixels = np.ascontiguousarray(pixels, self.dtype)
        self._dataset.write(pixels, band, window=window)
        self._strips.append((band, window, zlib.crc32(pixels.data)))

    def verify_file(self, path: Path) -> bool:
        """Return whether the closed file at `path` holds what was written."""
        try:
            if sidecar_of(path).exists():
                ElementTree.parse(sidecar_of(path))
            with gdal().open(path) as saved:
                header = saved.descriptions, bool(saved.crs)
                return header == (self._descriptions, self._has_crs) and all(
                    zlib.crc32(saved.read(band, window=window)) == checksum
                    for band, window, checksum in self._strips
                )
        except (gdal().errors.RasterioError, ElementTree.ParseError):
            return False


def list_sidecars(path: Path) -> list[Path]:
    """Return the files from which GDAL takes the legend, overviews and mask of a map."""
    return [sidecar_of(path), *(path.with_name(path.name + end) for end in (".ovr", ".msk"))]


@contextmanager
def create_map(out: Path, scene: Scene, card: Card, window: tuple[int, int]) -> Iterator[MapWriter]:
    """Yield a writer whose map replaces `out` and all of its sidecars, once it is verified."""
    with stage_files(out.parent, [path.name for path in (out, *list_sidecars(out))]) as staging:
        draft = staging / out.name
        try:
            with _open_dataset(draft, scene, card, window) as dataset:
                yield (writer := MapWriter(dataset))
        except gdal().errors.RasterioError:
            _probe_write(draft)
            raise
        if not writer.verify_file(draft):
            _probe_write(draft)
            raise FedXError(f"writing {out} failed, as it does not read back as it was written")
        if not card.multi_label:
            write_categories(draft, card.classes)


def _probe_write(draft: Path) -> None:
    """Append to a failed draft, to raise the OSError, such as ENOSPC, that GDAL does not name."""
    with draft.open("ab") as file:
        file.write(os.urandom(_PROBE_BYTES))
        os.fsync(file.fileno())


@contextmanager
def _open_dataset(path: Path, scene: Scene, card: Card, window: tuple[int, int]) -> Iterator[Any]:
    classes = card.classes
    dtype = "uint8" if card.multi_label or len(classes) <= 255 else "uint16"
    with gdal().open(
        *(path, "w", "GTiff", scene.shape[1], scene.shape[0]),
        count=len(classes) if card.multi_label else 1,
        dtype=dtype,
        nodata=np.iinfo(dtype).max,
        photometric="minisblack" if card.multi_label else "palette",
        # A strip is a row of windows, so each is compressed once.
        blockysize=window[0],
        interleave="band",
        compress="deflate",
        bigtiff="if_safer",
        **scene.place,
    ) as new:
        new.update_tags(FEDX_FORMAT_VERSION=MAP_VERSION, FEDX_WINDOW="{}x{}".format(*window))
        if card.multi_label:
            new.descriptions, new.units = classes, ["%"] * len(classes)
        else:
            new.descriptions = ["class"]
            new.update_tags(**{f"CLASS_{value}": name for value, name in enumerate(classes)})
            new.write_colormap(1, colours(len(classes)))
        yield new
