"""A user's files, in a folder or an archive, behind one interface."""

import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, NoReturn, Self

from fedx_flower.data.limits import MAX_TABLE_BYTES, MAX_TILE_BYTES, check_limit
from fedx_flower.data.unpacked import UnpackedArchive, extract_tar, extract_zip_member
from fedx_flower.errors import FedXError
from fedx_flower.parsing import check_file_size

_TAR = re.compile(r"\.(tar(\.(gz|bz2|zst))?|tgz)$", re.IGNORECASE)
_STRAY = re.compile(
    r"(^|/)(\.[^/]*|~\$[^/]*|__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found"
    r"|Thumbs\.db|desktop\.ini|unpacked-v\d+(-user\d+)?)(/|$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """It holds no open file, so it can be sent to other processes."""

    path: Path = field(repr=False)
    """As the user gave it."""
    root: Path
    """The folder or zip that is read."""
    zip_stamp: str | None = field(repr=False)
    unpacked_tar: UnpackedArchive | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, path: Path) -> Self:
        if path.is_dir():
            return cls(path, path.resolve(), None)
        if _TAR.search(path.name) and path.exists():
            tar = path.resolve()
            unpacked = UnpackedArchive.create(f"{tar} {_stamp(tar)}", partial(extract_tar, tar))
            return cls(path, unpacked.root, None, unpacked)
        if zipfile.is_zipfile(path):
            return cls(path, path.resolve(), _stamp(path))
        problem = "is no folder, complete zip or tar archive" if path.exists() else "does not exist"
        raise FedXError(f"data.path {path} {problem}.")

    def names(self, closed: str = "(?!)") -> list[str]:
        """List the files, without those that systems leave behind.

        A folder whose name matches the pattern `closed` is listed in place of its content.
        """
        pattern = re.compile(rf"^((?:.*?/)??(?:{closed}))/.*")
        found = self._members() if self.zip_stamp else self._walk(re.compile(closed))
        names = {pattern.sub(r"\1", name) for name in found} if self.zip_stamp else found
        return sorted(name for name in names if not _STRAY.search(name))

    def stamp(self, name: str) -> str:
        """Return a text that changes when the file does."""
        if self.unpacked_tar:
            return ""  # `root` changes with the archive, and `read` verifies the content
        if not self.zip_stamp:
            return _stamp(f"{self.root}/{name}")  # a Path costs more than the look at the file
        member = self._member(name)
        return f"{member.file_size}:{member.CRC}"

    def read(self, name: str, max_bytes: int = MAX_TILE_BYTES) -> bytes:
        """Return a file's content. One over `max_bytes` is refused before it is read."""
        self._ensure_intact(name)
        size = self._get_checked_size(name, max_bytes)
        try:
            with self.open(name) as file:
                return file.read(size)  # with no size, zipfile inflates past the declared one
        except (RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise FedXError(f"Cannot unpack {name} in {self.path}: {error}") from error

    def open(self, name: str) -> IO[bytes]:
        """Open a file to read its header. No size limit or checksum applies."""
        if self.zip_stamp:
            return _open_zip(self.root, self.zip_stamp)[0].open(self._member(name))
        path = f"{self.root}/{name}"
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116  # a pipe would block
            raise OSError(f"{name} is not a regular file")
        return open(path, "rb")  # noqa: PTH123

    def on_disk(self, name: str, max_bytes: int | None = None) -> Path:
        """Return a file's path, for readers that need one. One in a zip is unpacked, once."""
        self._ensure_intact(name)
        if max_bytes is not None:
            self._get_checked_size(name, max_bytes)
        if not self.zip_stamp:
            return self.root / name
        extract = partial(extract_zip_member, self.root, self._member(name))
        unpacked = UnpackedArchive.create(f"{name} {self.stamp(name)}", extract)
        unpacked.ensure_intact(base_name := PurePosixPath(name).name)
        return unpacked.root / base_name

    def companion(
        self, names: list[str], pattern: str, max_bytes: int = MAX_TABLE_BYTES
    ) -> Path | None:
        """Find a file that goes with the images: the topmost among `names`, or beside the path."""
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        if inside := [name for name in names if matches(PurePosixPath(name).name)]:
            return self.on_disk(min(inside, key=lambda name: name.count("/")), max_bytes)
        if beside := next((f for f in sorted(self.path.parent.iterdir()) if matches(f.name)), None):
            check_file_size(beside, max_bytes)
        return beside

    def _get_checked_size(self, name: str, max_bytes: int) -> int:
        size = self._member(name).file_size if self.zip_stamp else (self.root / name).stat().st_size
        check_limit(name, size, max_bytes)
        return size

    def _ensure_intact(self, name: str) -> None:
        if self.unpacked_tar:
            self.unpacked_tar.ensure_intact(name)

    def _members(self) -> dict[str, zipfile.ZipInfo]:
        return _open_zip(self.root, self.zip_stamp)[1]

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members():
            raise FileNotFoundError(f"the archive has no {name}")
        return self._members()[name]

    def _walk(self, closed: re.Pattern[str]) -> Iterator[str]:
        def refuse(error: OSError) -> NoReturn:
            raise FedXError(f"Cannot list {error.filename}: {error.strerror}")

        seen = set()
        for folder, folders, files in os.walk(self.root, onerror=refuse, followlinks=True):
            if (real := Path(folder).resolve()) in seen:  # by a link, which may be a loop
                folders.clear()
                continue
            seen.add(real)
            leaves = set(filter(closed.fullmatch, folders))
            folders[:] = sorted(f for f in folders if f not in leaves and not _STRAY.search(f))
            prefix = Path(folder).relative_to(self.root).as_posix() + "/"
            for name in folders:
                self._ensure_intact(prefix + name)
            yield from ((prefix + name).removeprefix("./") for name in [*files, *leaves])


def _stamp(file: Path | str) -> str:
    status, name = os.stat(file), str(file).rpartition("/")[2]  # noqa: PTH116
    # A chmod changes ctime too, and must not cost a second copy of a whole data set.
    holds_all = name.endswith(".mdb") or _TAR.search(name)
    change_time = 0 if holds_all else status.st_ctime_ns
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{change_time}"


@lru_cache(maxsize=4)
def _open_zip(path: Path, _stamp: str) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise FedXError(f"Cannot read {path}: {error}") from error
    members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
    return archive, {name: member for name, member in members.items() if not name.endswith("/")}
