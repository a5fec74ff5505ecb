"""The processes and the scratch folder of a simulation, and how to be rid of them."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil


class Leftovers:
    def __init__(self) -> None:
        # Ray's socket paths must be short, which TMPDIR need not be.
        self.scratch = Path(tempfile.mkdtemp(prefix="fedx-", dir="/tmp"))
        self._seen: set[psutil.Process] = set()
        self._environment = dict(os.environ)

    def note_processes(self) -> None:
        """Remember this process's descendants, which may be orphaned later."""
        descendants = psutil.Process().children(recursive=True)
        self._seen.update(process for process in descendants if not _is_own_tracker(process))

    def clear(self) -> None:
        """Clean up after Ray has shut down."""
        self.note_processes()
        _clear(self._seen, self.scratch)

    def clear_and_exit(self, code: int) -> NoReturn:
        """Clean up while Ray may be running, and so from a fresh program in this process.

        Ray's threads would end the process with code 1 on seeing its raylet die.
        """
        self.note_processes()
        pids = [str(process.pid) for process in self._seen if process.is_running()]
        command = [sys.executable, "-P", __file__, str(code), str(self.scratch), *pids]
        os.execve(sys.executable, command, self._environment)


def _is_own_tracker(process: psutil.Process) -> bool:
    """Return whether `process` is this process's multiprocessing or loky resource tracker.

    A tracker exits with its parent. Killed earlier, it is relaunched with a warning.
    """
    with suppress(psutil.Error):
        return process.ppid() == os.getpid() and "resource_tracker" in " ".join(process.cmdline())
    return False


def _clear(processes: Iterable[psutil.Process], scratch: Path) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _, code, scratch, *pids = sys.argv
    _clear([p for p in psutil.process_iter() if str(p.pid) in pids], Path(scratch))
    sys.exit(int(code))
