"""The checkpoint file. docs/formats.md describes it."""

import io
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgpack
import numpy as np
from filelock import FileLock, Timeout

from fedx_flower.errors import FedXError, check_same, check_version
from fedx_flower.files import (
    PRIVATE_FILE_MODE,
    expand_home,
    remove_drafts,
    restrict_to_owner,
    write_atomically,
)
from fedx_flower.wire.frame import body_of, is_intact, seal

MAGIC = b"FXCP"
VERSION = 2
_OPEN_ENDED: "WeakValueDictionary[Path, Checkpoint]" = WeakValueDictionary()
"""This process's checkpoints whose run may have ended unnoticed, as under Flower's older API.

A run that resumes in this process takes over the lock, and the earlier one can no longer save.
"""


class Checkpoint:
    """Where a run's state is kept, and the settings under which it is valid."""

    def __init__(self, path: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self.path = Path(os.path.realpath(expand_home(path)))
        self._lock: FileLock | None = None
        self._settings = _decode(_encode(settings))

    def claim(self, *, resume: bool, will_close: bool) -> dict[str, Any] | None:
        """Lock the file. Return the state to resume from, or None for a new run.

        Args:
            resume: Whether the file may hold a trained round.
            will_close: Whether the caller calls `close`, however the run ends.
        """
        earlier = _OPEN_ENDED.get(self.path) if resume else None
        lock = (earlier and earlier._lock) or FileLock(
            self.path.with_name(f".{self.path.name}.lock"),
            mode=PRIVATE_FILE_MODE,
            blocking=False,
            thread_local=False,
        )
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with lock:
                state = self._load_state(resume=resume)
                lock.acquire()  # the lock is reentrant, so it now outlasts this block
        except Timeout:
            raise FedXError(
                f"The checkpoint {self.path} is in use by another run. Give each run its own path."
            ) from None
        except OSError as error:
            raise FedXError(f"Cannot use {self.path} as the checkpoint file: {error}") from error
        if earlier:
            earlier.close()
        self._lock = lock
        if not will_close:
            _OPEN_ENDED[self.path] = self
        return state

    def close(self) -> None:
        """Release the lock, if this run holds it."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _load_state(self, *, resume: bool) -> dict[str, Any] | None:
        remove_drafts(self.path)
        if not self.path.exists():
            write_atomically(self.path, self._pack(None), PRIVATE_FILE_MODE)  # fails before round 1
            return None
        saved = self._read_file()
        restrict_to_owner(self.path)
        state: dict[str, Any] | None = saved["state"]
        if state is not None and not resume:
            raise FedXError(f"{self.path} holds an earlier run. Pass resume=True, or a new path.")
        if state is not None:
            check_same(saved["settings"], self._settings, self.path)
        return state

    def borrow(self, free: Collection[str]) -> dict[str, Any]:
        """Return another run's state. Its settings may differ in the `free` ones."""
        try:
            saved = self._read_file()
        except OSError as error:
            raise FedXError(f"Cannot read the checkpoint {self.path}: {error}") from error
        restrict_to_owner(self.path)
        check_same(
            saved["settings"] | {k: self._settings[k] for k in free}, self._settings, self.path
        )
        if (state := saved["state"]) is None:
            raise FedXError(f"{self.path} holds no trained round.")
        return dict(state)

    def read_settings(self) -> dict[str, Any]:
        """Return the settings of the run that the file holds, or {} if it holds no round."""
        if not self.path.is_file():
            return {}
        saved = self._read_file()
        return {} if saved["state"] is None else dict(saved["settings"])

    def save(self, state: dict[str, Any]) -> None:
        if self._lock is None:
            raise FedXError(
                f"This run no longer holds the checkpoint {self.path}: it is past num_rounds, or "
                "a later run took the file over."
            )
        write_atomically(self.path, self._pack(state), PRIVATE_FILE_MODE)

    def _pack(self, state: dict[str, Any] | None) -> bytes:
        content = {"settings": self._settings, "state": state}
        return seal(MAGIC, bytes([VERSION]), _encode(content))

    def _read_file(self) -> Any:
        with self.path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise FedXError(f"{self.path} is not a FedX checkpoint, and is left as it is.")
            file.seek(0)
            blob = file.read()
        if not is_intact(blob):
            raise FedXError(f"{self.path} is damaged: its checksum does not match.")
        check_version(blob[len(MAGIC)], self.path, VERSION)
        try:
            content = _decode(body_of(blob, MAGIC))
        except ValueError as error:  # also MessagePack's limit on nesting
            raise FedXError(f"{self.path} is damaged: {error!r}") from error
        if blob[len(MAGIC)] == 1 and content["state"] is not None:
            content["state"]["update_history"] = {"nodes": {}, "previous": []}
        return content


def _encode(content: Any) -> bytes:
    def array(value: np.ndarray[Any, Any] | np.generic) -> msgpack.ExtType:
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        return msgpack.ExtType(0, buffer.getvalue())

    data: bytes = msgpack.packb(content, default=array)
    return data


def _decode(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(
        data, strict_map_key=False, ext_hook=lambda _, npy: np.load(io.BytesIO(npy))
    )
