"""Readers of one BigEarthNet patch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedx_flower.data.bigearthnet.nomenclature import BANDS, CLASSES, SIZE, V1_CLASSES
from fedx_flower.data.decode import decode
from fedx_flower.data.extras import MissingExtraError, require
from fedx_flower.data.limits import MAX_LABEL_JSON_BYTES, MAX_LMDB_VALUE_BYTES, check_limit
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError
from fedx_flower.parsing import parse_json


@dataclass(frozen=True)
class _Patches:
    source: Source
    bands: tuple[str, ...]
    dtype = "uint16"

    @property
    def shape(self) -> tuple[int, ...]:
        return SIZE, SIZE, len(self.bands)

    def _stack(self, planes: list[NDArray[Any]]) -> NDArray[Any]:
        """Bring all bands to 10 m by repeating their pixels."""
        pixels = np.empty(self.shape, self.dtype)
        for place, (band, plane) in enumerate(zip(self.bands, planes, strict=True)):
            side = BANDS[band][0]
            if plane.shape not in ((side, side), (SIZE, SIZE)) or plane.dtype != self.dtype:
                raise ValueError(f"{band} is {plane.dtype} {plane.shape}, not uint16 {side, side}")
            scale = SIZE // len(plane)
            pixels[..., place] = plane.repeat(scale, 0).repeat(scale, 1)
        return pixels


class GeoTiffs(_Patches):
    """A patch is a folder with a file for each band."""

    def files(self, name: str) -> list[str]:
        return [_file_of(name, f"{band}.tif") for band in self.bands]

    def read(self, name: str) -> NDArray[Any]:
        return self._stack([self._plane(file) for file in self.files(name)])

    def _plane(self, file: str) -> NDArray[Any]:
        try:
            return decode(self.source.read(file)).pixels.squeeze()
        except MissingExtraError:
            raise
        except Exception as error:
            raise ValueError(f"{file.rpartition('/')[2]}: {error}") from error


class Database(_Patches):
    """A patch is a safetensors value in an LMDB, as rico-hdl writes it."""

    def files(self, name: str) -> list[str]:
        return ["data.mdb"]

    def read(self, name: str) -> NDArray[Any]:
        with self._transaction() as transaction:
            value = transaction.get(name.encode())
            check_limit("its value in data.mdb", len(value), MAX_LMDB_VALUE_BYTES)
            planes = safetensors.numpy.load(bytes(value))
        if absent := [band for band in self.bands if band not in planes]:
            raise ValueError(f"it has no band {absent[0]}")
        return self._stack([planes[band] for band in self.bands])

    def patches(self) -> list[str]:
        with self._transaction() as transaction:
            keys = map(bytes, transaction.cursor().iternext(values=False))
            return [key.decode(errors="replace") for key in keys if key.startswith(b"S2")]

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        """Open the database anew, so that its mapped pages never pile up."""
        lmdb, file = require("lmdb"), self.source.root / "data.mdb"
        try:
            with lmdb.open(str(file.parent), readonly=True, lock=False, readahead=False) as opened:
                size, whole = file.stat().st_size, opened.info()["last_pgno"] + 1
                if size < (whole := whole * opened.stat()["psize"]):  # reading would crash
                    raise FedXError(f"{file} is PARTIAL: {size:,} of {whole:,} bytes.")
                with opened.begin(buffers=True) as transaction:
                    yield transaction
        except lmdb.Error as error:
            raise FedXError(f"Cannot read {file}: {error}") from error


@dataclass(frozen=True)
class LabelFiles:
    """A v1 patch's label file, as a row of the 19 classes."""

    source: Source
    shape = (len(CLASSES),)
    dtype = "bool"

    def files(self, name: str) -> list[str]:
        return [_file_of(name, "labels_metadata.json")]

    def read(self, name: str) -> NDArray[Any]:
        (file,) = self.files(name)
        content = parse_json(self.source.read(file, MAX_LABEL_JSON_BYTES), file)
        try:
            merged = {V1_CLASSES[label] for label in content["labels"]}
        except (KeyError, TypeError) as error:
            raise ValueError(f"its labels_metadata.json is not v1's: {error!r}") from error
        return np.array([column in merged for column in range(len(CLASSES))])


def _file_of(folder: str, ending: str) -> str:
    return f"{folder}/{folder.rpartition('/')[2]}_{ending}"
