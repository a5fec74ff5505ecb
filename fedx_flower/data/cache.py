"""The folder that holds downloads, unpacked archives and decoded images."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import BaseFileLock, FileLock
from rich.filesize import decimal

from fedx_flower.errors import FedXError
from fedx_flower.files import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    make_private_directory,
    restrict_to_owner,
)

CACHE_VERSION = 3
_ENTRY_PATTERNS = [
    pattern.format("[0-9a-f]" * 32)
    for pattern in ("images-v1/{}.npy", "images-v[0-9]*/{}", "unpacked-v[0-9]*/{}")
] + ["eurosat/EuroSAT.zip", "eurosat/EuroSATallBands.zip"]


def cache_dir() -> Path:
    folder = os.environ.get("FEDX_CACHE_DIR") or platformdirs.user_cache_dir("fedx-flower")
    return Path(folder).absolute()


def cache_entry(kind: str, identity: str) -> Path:
    """Return the folder, made if need be, for what `identity` describes."""
    name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]
    # Users may share FEDX_CACHE_DIR, so each has a private directory in it.
    entry = cache_dir() / f"{kind}-v{CACHE_VERSION}-user{os.geteuid()}" / name
    _create_entry(entry)
    _restrict_existing_entries()
    return entry


def lock_entry(entry: Path) -> BaseFileLock:
    """Return the lock of a cache entry, which is created again if it was deleted."""
    _create_entry(entry)
    return FileLock(entry / "lock", mode=PRIVATE_FILE_MODE)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates files that only their owner can access."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def _restrict_existing_entries() -> None:
    """Revoke other users' access to this user's cache entries of any version."""
    for pattern in _ENTRY_PATTERNS:
        for entry in cache_dir().glob(pattern):
            if restrict_to_owner(entry) and entry.is_dir():
                for path in entry.iterdir():
                    restrict_to_owner(path)


def _create_entry(entry: Path) -> None:
    make_private_directory(entry.parent.parent)
    for directory in entry.parent, entry:
        make_private_directory(directory)
        _require_ownership(directory)
        directory.chmod(PRIVATE_DIRECTORY_MODE)
    for path in entry.iterdir():
        _require_ownership(path)


def _require_ownership(path: Path) -> None:
    with suppress(FileNotFoundError):  # another process of this user renamed or deleted it
        if owners := {path.lstat().st_uid, path.stat().st_uid} - {os.geteuid()}:
            raise FedXError(
                f"The cache path {path} belongs to another user (uid {owners.pop()}), so it is not "
                "trusted. Remove it, or set FEDX_CACHE_DIR to a directory of your own."
            )


def require_space(folder: Path, size: int, purpose: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise FedXError(
            f"{purpose} needs {decimal(size)} of disk space, and {cache_dir()} has "
            f"{decimal(free)} free. Make room, or set FEDX_CACHE_DIR to a larger disk."
        )
