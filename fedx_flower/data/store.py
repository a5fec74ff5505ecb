"""Images decoded once, when first needed, into a file that only grows. See docs/formats.md."""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.cache import cache_entry, lock_entry, open_private, require_space
from fedx_flower.data.dataset import Indices
from fedx_flower.data.outliers import get_band_ranges
from fedx_flower.data.reading import KEY_BYTES, Image, Reader, UnreadableError, key_of, read_all
from fedx_flower.errors import FedXError

_COMMIT_BYTES = 2**28


class StoredImages:
    def __init__(self, reader: Reader, names: Sequence[str]) -> None:
        self.reader, self.names = reader, names
        self.shape = (len(names), *reader.shape)
        self.record_bytes = math.prod(reader.shape) * np.dtype(reader.dtype).itemsize
        self._folder = cache_entry("images", repr(reader))
        self._rows = np.full(len(names), -1)
        fields = [
            ("key", f"V{KEY_BYTES}"),
            ("record_checksum", "u4"),
            ("fill_value", "f4"),
            ("ranges", "f4", (2, reader.shape[-1])),
            ("entry_checksum", "u4"),
        ]
        self.entries = np.zeros(len(names), fields)
        """The index entry of each image that has been prepared."""

    def __getitem__(self, indices: Indices) -> NDArray[Any]:
        self.prepare(indices)
        images = np.empty((len(indices), *self.reader.shape), self.reader.dtype)
        if len(corrupt := self._read_records(indices, images)):
            self._repair_records(corrupt)
            if len(self._read_records(indices, images)):
                raise FedXError(
                    f"The cache {self._folder} fails its checksums even after it is rewritten. "
                    "Set FEDX_CACHE_DIR to another disk."
                )
        return images

    def prepare(self, indices: Indices) -> Indices:
        """Decode what the store lacks of these images. Return those that hold any data."""
        if len(new := np.unique(indices[self._rows[indices] < 0])):
            with self._open_files() as (known, index, records):
                self._look_up(new, known)
                if len(missing := new[self._rows[new] < 0]):
                    self._append(missing, len(known), index, records)
        return np.delete(indices, np.isnan(self.entries["ranges"][indices]).all((1, 2)))

    def _read_records(self, indices: Indices, images: NDArray[Any]) -> Indices:
        """Fill `images`, and return the indices whose records are missing or corrupt."""
        is_intact = np.zeros(len(indices), bool)
        checksums = self.entries["record_checksum"][indices].tolist()
        # Read, not mapped: mapped pages would count as this process's memory.
        with suppress(OSError), (self._folder / "records").open("rb", buffering=0) as records:
            for position, (image, row) in enumerate(zip(images, self._rows[indices], strict=True)):
                records.seek(row * self.record_bytes)
                is_complete = records.readinto(image) == image.nbytes
                is_intact[position] = is_complete and zlib.crc32(image) == checksums[position]
        return np.unique(indices[~is_intact])

    def _repair_records(self, indices: Indices) -> None:
        """Decode these images again. Their new index entries supersede the earlier ones."""
        problem = f"The cache {self._folder} is corrupt, and cannot be restored."
        expected = self.entries["record_checksum"][indices]
        try:
            with self._open_files() as (known, index, records):
                self._append(indices, len(known), index, records)
        except UnreadableError as error:
            raise FedXError(f"{problem} {error.problems[0]}") from None
        if len(changed := indices[self.entries["record_checksum"][indices] != expected]):
            raise FedXError(f"{problem} {self.names[changed[0]]} changed during the run. Rerun it.")

    @contextmanager
    def _open_files(self) -> Iterator[tuple[NDArray[np.void], BinaryIO, BinaryIO]]:
        """Lock the store, and yield its entries, its index file and its records file."""
        with (
            lock_entry(self._folder),
            open(self._folder / "index", "a+b", opener=open_private) as index,
            open(self._folder / "records", "ab", opener=open_private) as records,
        ):
            yield self._recover(index, records), index, records

    def _recover(self, index: BinaryIO, records: BinaryIO) -> NDArray[np.void]:
        """Drop what an interrupted build left unfinished, and return the entries."""
        count = min(index.tell() // self.entries.itemsize, records.tell() // self.record_bytes)
        index.truncate(count * self.entries.itemsize)
        records.truncate(count * self.record_bytes)
        index.seek(0)
        return np.frombuffer(index.read(), self.entries.dtype)

    def _look_up(self, indices: Indices, known: NDArray[np.void]) -> None:
        rows = {key: row for row, key in enumerate(known["key"].tolist())}
        for image in indices if rows else ():
            with suppress(OSError, KeyError):  # reading a missing file will name the problem
                row = rows[key_of(self.reader, self.names[image])]
                if (entry := known[row])["entry_checksum"] == _compute_entry_checksum(entry):
                    self._rows[image], self.entries[image] = row, entry

    def _append(self, indices: Indices, row: int, index: BinaryIO, records: BinaryIO) -> None:
        size = len(indices) * (self.record_bytes + self.entries.itemsize)
        require_space(self._folder, size, f"The cache of {len(indices):,} images")
        written, problems = list[int](), []

        def commit() -> None:
            nonlocal row
            records.flush()
            os.fsync(records.fileno())  # an entry must never reach the disk before its record
            index.write(self.entries[written].tobytes())
            index.flush()
            self._rows[written] = row + np.arange(len(written))
            row += len(written)
            written.clear()

        results = read_all(self.reader, [self.names[image] for image in indices], "Decoding")
        for image, result in zip(indices, results, strict=True):
            if isinstance(result, str):
                problems.append(result)
                continue
            self._write_record(image, result, records)
            written.append(image)
            if len(written) * self.record_bytes >= _COMMIT_BYTES:
                commit()
        commit()
        if problems:
            raise UnreadableError(problems)

    def _write_record(self, index: int, image: Image, records: BinaryIO) -> None:
        record, ranges = image.pixels.tobytes(), get_band_ranges(image.pixels)
        records.write(record)
        self.entries[index] = image.key, zlib.crc32(record), image.fill_value, ranges, 0
        self.entries["entry_checksum"][index] = _compute_entry_checksum(self.entries[index])


def _compute_entry_checksum(entry: np.void) -> int:
    """Return the CRC-32 of all fields before `entry_checksum`."""
    return zlib.crc32(entry.tobytes()[:-4])


def is_blank(pixels: NDArray[Any]) -> bool:
    return pixels.dtype.kind == "f" and bool(np.isnan(pixels).all())
