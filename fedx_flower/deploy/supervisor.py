"""Keeping a machine's programs running: if one ends or stops answering, all start again."""

import logging
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Self

from filelock import FileLock, Timeout

from fedx_flower.deploy.folders import Folder
from fedx_flower.deploy.permissions import restrict_contents
from fedx_flower.errors import FedXError
from fedx_flower.files import PRIVATE_FILE_MODE

PROBE_SECONDS = 5
SILENCE_SECONDS = 120
LONGEST_PAUSE_SECONDS = 20
_HEALTHY_SECONDS = 30
PORT_FILE = "control.port"
SERVER_DOWN = "The server is not running. Start it with `fedx deploy start`."

log = logging.getLogger("fedx")
Probe = Callable[[], object]
"""Raises `Unreachable` unless the service answers."""


class Unreachable(FedXError):
    """A program does not answer, or has ended."""


class Programs:
    """Child processes, which end with this one even if it is killed outright.

    Args:
        grace: The seconds that they get to end by themselves.
    """

    def __init__(self, folder: Folder, grace: float) -> None:
        self.folder, self._grace = folder, grace
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        # It leads the process group, and kills it when our end of the pipe closes.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + self._grace
        for process in self._running.values() if self._grace else ():
            process.terminate()  # all at once: a runtime waits for its SuperExec to disconnect
        for process in self._running.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        self._guard.communicate()
        for process in self._running.values():
            process.wait()

    def start(self, name: str, *command: object, **defaults: str) -> None:
        """Start a program, with `defaults` for variables that the operator has not set."""
        self._running[name] = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            cwd=self.folder.path,
            env=defaults | os.environ | {"FLWR_HOME": str(self.folder.state("flwr"))},
            process_group=self._guard.pid,
            umask=0o077,
        )

    def await_answer(self, probe: Probe) -> None:
        """Return once the probe passes. Raise if a program ends, or after a long silence."""
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            for name, process in self._running.items():
                if process.poll() is not None:
                    raise Unreachable(f"{name} ended with code {process.returncode}.")
            try:
                probe()
                return
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
            time.sleep(1)


def keep_up(folder: Folder, launch: Callable[[Programs], Probe], grace: float) -> NoReturn:
    """Start the programs with `launch`, and again whenever they fail."""
    pause = 1
    while True:
        began = time.monotonic()
        try:
            with Programs(folder, grace) as programs:
                probe = launch(programs)
                while True:
                    programs.await_answer(probe)
                    folder.state("alive").touch(PRIVATE_FILE_MODE)
                    time.sleep(PROBE_SECONDS)
        except Unreachable as error:
            lasted = time.monotonic() - began > SILENCE_SECONDS
            pause = 1 if lasted else min(2 * pause, LONGEST_PAUSE_SECONDS)
            log.warning("%s Starting again in %s s.", error, pause)
        finally:
            folder.state("alive").unlink(missing_ok=True)
        time.sleep(pause)


def is_healthy(folder: Folder) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - folder.state("alive").stat().st_mtime < _HEALTHY_SECONDS
    return False


def claim(folder: Folder) -> FileLock:
    """Return the held lock of the one service of a folder, and make its files private."""
    lock = FileLock(folder.state("service.lock"), mode=PRIVATE_FILE_MODE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FedXError(f"{folder.path} is already running.") from None
    restrict_contents(folder.path)
    return lock


def control_port(folder: Folder) -> int:
    try:
        return int(folder.state(PORT_FILE).read_text())
    except FileNotFoundError:
        raise Unreachable(SERVER_DOWN) from None
