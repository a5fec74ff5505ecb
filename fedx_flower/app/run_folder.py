"""The files that a run leaves. docs/formats.md describes them."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w
from filelock import FileLock, Timeout

from fedx_flower.app.settings import Settings, load_settings
from fedx_flower.errors import FedXError, check_same
from fedx_flower.files import (
    PRIVATE_FILE_MODE,
    attribute_errors_to,
    expand_home,
    make_private_directory,
    remove_drafts,
    write_atomically,
)
from fedx_flower.parsing import read_json, read_json_lines
from fedx_flower.run_files import (
    CHECKPOINT,
    LOCK,
    MODEL,
    ROUNDS,
    RUN_FILES,
    SETTINGS,
    SUMMARY,
    is_unused_directory,
    restrict_run_directory,
)

if TYPE_CHECKING:
    from fedx_flower.wire.snapshot import Tensors

FORMAT_VERSION = 1
MAX_ROUNDS_BYTES = 2**30
_FREE_TO_CHANGE = ("quorum", "round-timeout")


def check_folder(path: Path, settings: Settings, *, resume: bool) -> None:
    """Refuse a path that holds anything, unless it is the run to resume."""
    if resume and (path / SETTINGS).is_file():
        restrict_run_directory(path)
        saved = load_settings(str(path / SETTINGS), {})
        check_same(_fixed(saved), _fixed(settings), path)
    elif (path / SETTINGS).exists():
        raise FedXError(
            f"{path} already exists, and a run never overwrites. Resume it, or choose a new folder."
        )
    elif path.exists() and not is_unused_directory(path, SETTINGS):
        raise FedXError(f"{path} already exists, and a run never overwrites. Choose a new folder.")


def fresh_name() -> Path:
    return Path("runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2))


def rounds_in(path: Path) -> list[dict[str, Any]]:
    """Read a folder's rounds. What follows the last newline is unfinished, or cut by a crash."""
    file = path / ROUNDS
    rows: list[dict[str, Any]] = []
    for row in read_json_lines(file, MAX_ROUNDS_BYTES) if file.exists() else ():
        if not (isinstance(row, dict) and isinstance(row.get("round"), int)):
            raise FedXError(f"{file} is damaged: line {len(rows) + 1} has no round number.")
        rows.append(row)
    return rows


def read_summary(path: Path) -> dict[str, Any] | None:
    """Return the summary of the run directory `path`, if the run has finished."""
    file = path / SUMMARY
    if not file.exists():
        return None
    if not isinstance(summary := read_json(file), dict):
        raise FedXError(f"{file} is damaged: it is not a JSON object.")
    return summary


@contextmanager
def log_to(path: Path) -> Iterator[None]:
    path.touch(PRIVATE_FILE_MODE)
    logger, handler = logging.getLogger("flwr"), logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


class RunFolder:
    """A new folder, or one to resume. This process holds it from `claim` until `close`.

    Attributes:
        rows: The lines of `rounds.jsonl`.
    """

    def __init__(self, path: Path | None, settings: Settings, *, resume: bool = False) -> None:
        if resume and path is None:
            raise FedXError("To resume, name the run's folder too.")
        path = path or fresh_name()
        self.path = expand_home(path).absolute()
        self.checkpoint = self.path / CHECKPOINT
        self._rounds = self.path / ROUNDS
        self._lock = FileLock(self.path / LOCK, blocking=False, thread_local=False)
        self._settings, self._resume = settings, resume
        self.rows: list[dict[str, Any]] = []

    def claim(self) -> "RunFolder":
        settings, resume = self._settings, self._resume
        try:
            check_folder(self.path, settings, resume=resume)
            make_private_directory(self.path)
            self._lock.acquire()
            check_folder(self.path, settings, resume=resume)
            for name in RUN_FILES:
                remove_drafts(self.path / name)
            self._write_file(SETTINGS, tomli_w.dumps(settings.as_keys()).encode())
        except Timeout:
            raise FedXError(f"{self.path} is in use by a run that is still going.") from None
        except OSError as error:
            raise FedXError(f"Cannot make the run folder: {error}") from error
        self.rows = rounds_in(self.path)
        if self.rows and not self.checkpoint.exists() and self.summary() is None:
            raise FedXError(f"{self.path} has rounds but no checkpoint, so it cannot be resumed.")
        return self

    def close(self) -> None:
        self._lock.release()

    def keep_rounds(self, last: int) -> None:
        """Forget the rounds that the checkpoint lacks."""
        self.rows = [row for row in self.rows if row["round"] <= last]
        if self._rounds.exists():
            self._write_file(ROUNDS, "".join(map(_line, self.rows)).encode())

    def add_round(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self._rounds.touch(PRIVATE_FILE_MODE)
        with attribute_errors_to(self._rounds), self._rounds.open("a") as file:
            file.write(_line(row))

    def save_model(self, tensors: "Tensors", about: dict[str, Any]) -> str:
        """Write the slim model, and return the file's SHA-256."""
        from fedx_flower.inference.model_file import serialize_model

        data = serialize_model(tensors, {"format_version": FORMAT_VERSION, **about})
        self._write_file(MODEL, data)
        return hashlib.sha256(data).hexdigest()

    def save_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2)
        self._write_file(SUMMARY, f"{text}\n".encode())

    def summary(self) -> dict[str, Any] | None:
        """Return the summary, if the run has finished."""
        return read_summary(self.path)

    def _write_file(self, name: str, data: bytes) -> None:
        write_atomically(self.path / name, data, PRIVATE_FILE_MODE)


def _fixed(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.as_keys().items() if key not in _FREE_TO_CHANGE}


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"
