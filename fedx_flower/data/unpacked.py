"""Archives unpacked into the cache, with a checksum of each file and directory listing."""

import hashlib
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from fedx_flower.data.cache import cache_entry, lock_entry, require_space
from fedx_flower.data.extras import require
from fedx_flower.data.limits import MAX_TABLE_BYTES, MAX_TILE_BYTES, check_limit
from fedx_flower.errors import FedXError
from fedx_flower.files import PRIVATE_FILE_MODE, write_atomically

_CHECKSUM_FILE = "checksums"
_TABLE_NAME = re.compile(r"\.([ct]sv|txt|parquet)$", re.IGNORECASE)
_IMAGE_OR_JSON_NAME = re.compile(r"\.(jpe?g|png|tiff?|json)$", re.IGNORECASE)


@dataclass(frozen=True)
class UnpackedArchive:
    """It can be sent to other processes, so `extract` must be picklable."""

    entry: Path
    extract: Callable[[Path], object]
    """Fills an empty directory."""

    @classmethod
    def create(cls, identity: str, extract: Callable[[Path], object]) -> Self:
        """Unpack the archive that `identity` describes, unless the cache has it."""
        archive = cls(cache_entry("unpacked", identity), extract)
        archive.ensure_intact("")
        return archive

    @property
    def root(self) -> Path:
        return self.entry.resolve() / "done"

    def ensure_intact(self, name: str) -> None:
        """Unpack again unless the file or directory listing `name` is as it was unpacked."""
        if self._is_intact(name):
            return
        with lock_entry(self.entry):
            _load_checksums.cache_clear()
            if not self._is_intact(name):  # another process may have unpacked it meanwhile
                self._unpack()

    def _is_intact(self, name: str) -> bool:
        try:
            name_hashes, checksums = _load_checksums(self.entry / _CHECKSUM_FILE)
            path = Path(os.path.realpath(self.root / name))
            name_hash = np.uint64(_hash_name(os.path.relpath(path, self.root)))
            row = min(int(name_hashes.searchsorted(name_hash)), len(name_hashes) - 1)
            if name_hashes[row] != name_hash:
                return True  # not from the archive: the directory's listing covers that
            return bool(checksums[row] == _compute_checksum(path))
        except (OSError, ValueError):
            return False

    def _unpack(self) -> None:
        draft = self.entry / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        (self.entry / _CHECKSUM_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)
        try:
            draft.mkdir(0o700)
            self.extract(draft)
            table = _build_checksum_table(draft)
            draft.rename(self.root)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        trailer = zlib.crc32(table).to_bytes(4)
        write_atomically(self.entry / _CHECKSUM_FILE, table + trailer, PRIVATE_FILE_MODE)
        _load_checksums.cache_clear()


def extract_tar(path: Path, output_directory: Path) -> None:
    """Extract a tar archive, which cannot be read out of order."""
    arrow, purpose = require("pyarrow"), f"Unpacking {path.name}"
    try:
        # A compressed archive does not state its size. Sentinel-2 pixels shrink to about half.
        estimated_size = path.stat().st_size * (1 if path.suffix.lower() == ".tar" else 2)
        require_space(output_directory, estimated_size, purpose)
        with arrow.input_stream(path) as file, tarfile.open(fileobj=file, mode="r|*") as tar:
            for member in tqdm(iter(tar.next, None), "Unpacking", unit="file", disable=None):
                if _TABLE_NAME.search(member.name):
                    check_limit(f"{member.name} in {path}", member.size, MAX_TABLE_BYTES)
                if _IMAGE_OR_JSON_NAME.search(member.name):
                    check_limit(f"{member.name} in {path}", member.size, MAX_TILE_BYTES)
                if member.size <= MAX_TILE_BYTES or member.name.endswith(".mdb"):
                    require_space(output_directory, member.size, purpose)
                    tar.extract(member, output_directory, filter="data")
                tar.members.clear()  # type: ignore[attr-defined]  # or it keeps millions
    except (OSError, tarfile.TarError) as error:
        raise FedXError(f"Cannot unpack {path}: {error}") from error


def extract_zip_member(path: Path, member: zipfile.ZipInfo, output_directory: Path) -> None:
    """Extract one member under its base name."""
    require_space(output_directory, member.file_size, f"Unpacking {member.filename}")
    output_path = output_directory / re.split(r"[/\\]", member.filename)[-1]
    try:
        with zipfile.ZipFile(path) as archive, output_path.open("wb") as output:
            shutil.copyfileobj(archive.open(member), output)
    except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise FedXError(f"Cannot unpack {member.filename} in {path}: {error}") from error


def _build_checksum_table(root: Path) -> bytes:
    """Return the sorted hashes of all names under `root`, then their checksums, as uint64."""
    paths = (
        Path(directory, name) for directory, _, names in os.walk(root) for name in ("", *names)
    )
    pairs = (
        (_hash_name(os.path.relpath(path, root)), _compute_checksum(path))
        for path in paths
        if not path.is_symlink()
    )
    table = np.fromiter(pairs, np.dtype((np.uint64, 2)))
    return bytes(table[table[:, 0].argsort()].T.tobytes())


@lru_cache(maxsize=8)
def _load_checksums(path: Path) -> NDArray[np.uint64]:
    content = path.read_bytes()
    if len(content) <= 4 or zlib.crc32(content[:-4]).to_bytes(4) != content[-4:]:
        raise ValueError(f"{path} fails its checksum")
    return np.frombuffer(content[:-4], np.uint64).reshape(2, -1)


def _hash_name(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=8).digest())


def _compute_checksum(path: Path) -> int:
    """Return the CRC-32 of a file's content, or of a directory's sorted names."""
    if path.is_dir():
        return zlib.crc32(os.fsencode("/".join(sorted(child.name for child in path.iterdir()))))
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
