"""Paths as users type them, atomic writes and private permissions."""

import glob
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fedx_flower.errors import FedXError

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700
_DRAFT_SUFFIX = ".part"


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` would raise on a folder such as `~old`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_not_input(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Refuse an `output_path` that is one of `input_paths`, by any link or spelling."""
    if not output_path.exists():
        return
    status = output_path.stat()
    for path in input_paths:
        with suppress(OSError, ValueError):
            if os.path.samestat(status, path.stat()):
                alias = "" if path == output_path else f" ({path})"
                raise FedXError(f"{output_path} is an input{alias}, and is never overwritten.")


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace `path` with `data`. An error or a crash leaves the old file intact.

    The umask applies to `mode`, and other users get no permission that the old file denied them.

    Raises:
        OSError: With `path` as its file name. The draft has been removed.
    """
    draft = path.with_name(f"{_get_draft_prefix(path)}{secrets.token_hex(8)}{_DRAFT_SUFFIX}")
    with attribute_errors_to(path):
        try:
            with open(draft, "xb", opener=partial(os.open, mode=_limit_mode(mode, path))) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise


@contextmanager
def stage_files(directory: Path, names: Sequence[str], mode: int = 0o666) -> Iterator[Path]:
    """Yield a private staging directory, and on success move `names` from it into `directory`.

    A name that was not written is deleted from `directory`. After an error, `directory` is as it
    was. The first name is the main file: it is required, and is replaced last and atomically.
    """
    main_path = directory / names[0]
    with attribute_errors_to(main_path), ExitStack() as rollback:
        for parent in reversed([directory, *directory.parents]):
            if not parent.exists():
                parent.mkdir(exist_ok=True)
                rollback.callback(_remove_if_empty, parent)
        with TemporaryDirectory(_DRAFT_SUFFIX, _get_draft_prefix(main_path), directory) as draft:
            staging, backup = Path(draft, "new"), Path(draft, "old")
            staging.mkdir()
            backup.mkdir()
            yield staging
            for name in names:
                if (staging / name).exists():
                    _sync_file(staging / name, _limit_mode(mode, directory / name))
            _commit_files(staging, backup, directory, names)
        rollback.pop_all()


def write_files(directory: Path, contents: Mapping[str, bytes | None], mode: int = 0o666) -> None:
    """Replace several files as in `stage_files`. A content of None deletes the file."""
    with stage_files(directory, list(contents), mode) as staging:
        for name, data in contents.items():
            if data is not None:
                (staging / name).write_bytes(data)


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Name `path` in an OSError that names a draft or, as a failed `write` does, no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or _DRAFT_SUFFIX not in str(error.filename or _DRAFT_SUFFIX):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def find_drafts(path: Path) -> list[Path]:
    """List the drafts of `path`. If the caller holds its lock, killed writers left them."""
    return list(path.parent.glob(f"{glob.escape(_get_draft_prefix(path))}*part"))


def remove_drafts(path: Path) -> None:
    """Delete what killed `write_atomically` calls left. The caller must hold the lock of `path`."""
    for draft in find_drafts(path):
        with suppress(OSError):
            draft.unlink()


def make_private_directory(path: Path) -> None:
    """Create `path` for its owner only. Its parents and an existing directory keep their modes."""
    path.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)


def restrict_to_owner(path: Path) -> bool:
    """Remove the group's and others' permissions from `path`, and return whether it had any.

    Missing paths, symbolic links, other users' files and read-only file systems are skipped.
    """
    with suppress(OSError):
        status = path.lstat()
        is_owned = os.name == "posix" and status.st_uid == os.geteuid()
        if is_owned and status.st_mode & 0o077 and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & ~0o077)
            return True
    return False


def _get_draft_prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # 50 characters of UTF-8 and the suffix fit in 255 bytes


def _limit_mode(mode: int, replaced_path: Path) -> int:
    return mode & (replaced_path.stat().st_mode | 0o700) if replaced_path.exists() else mode


def _sync_file(path: Path, mode: int) -> None:
    """Some file systems report a full disk only at `fsync`."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    if (current_mode := stat.S_IMODE(path.stat().st_mode)) & ~mode:
        with suppress(PermissionError):  # FAT and some network mounts have fixed modes
            path.chmod(current_mode & mode)


def _commit_files(staging: Path, backup: Path, directory: Path, names: Sequence[str]) -> None:
    with ExitStack() as rollback:
        for name in names[1:]:
            path = directory / name
            if path.is_file() or path.is_symlink():
                path.replace(backup / name)
                rollback.callback((backup / name).replace, path)
            if (staging / name).exists():
                (staging / name).replace(path)
                rollback.callback(path.unlink)
        (staging / names[0]).replace(directory / names[0])
        rollback.pop_all()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
