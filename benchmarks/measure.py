"""Run a command, and print its seconds and peak bytes: python -m benchmarks.measure COMMAND...

It is a process of its own, and a small one, because a child's peak starts at its parent's.
It needs Linux.
"""

import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_WATCHING_SHARE = 0.01
"""Of one core."""


def measure(*command: object, code: int = 0) -> tuple[float, int]:
    """Return the seconds and the peak bytes of a command that should exit with `code`."""
    done = subprocess.run(
        [sys.executable, __file__, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode != code:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr}")
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak)


def _watch(totals: list[int]) -> None:
    """Sum over all descendants, now and then, counting the pages that they share once."""
    while True:
        began, total = time.thread_time(), 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        totals.append(total)
        time.sleep((time.thread_time() - began) / _WATCHING_SHARE)


def main(command: list[str]) -> int:
    totals: list[int] = []
    threading.Thread(target=_watch, args=[totals], daemon=True).start()
    began = time.monotonic()
    code = subprocess.call(command, stdout=sys.stderr)
    seconds = time.monotonic() - began
    largest = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{seconds:.2f}", max([largest, *totals]))
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
