"""Tasks side by side, each in a process of its own, so that one crash costs one run."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from fedx_flower.app.environment import KEEP_MEMORY
from fedx_flower.compare.tasks import Task
from fedx_flower.errors import FedXError

_WORKER = "fedx_flower.compare.worker"


def run_tasks(
    tasks: list[Task], jobs: int, threads: int, on_start: Callable[[Task], None]
) -> Generator[tuple[Task, str | None], None, None]:
    """Run the tasks and their warm-ups. Yield each as it ends, with the reason if it failed."""
    os.environ.update(KEEP_MEMORY)
    for library in ("OMP", "OPENBLAS"):
        os.environ.setdefault(f"{library}_NUM_THREADS", str(threads))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_WORKER])  # torch is imported once
    warm_ups = [t.warm_up for t in tasks if t.warm_up and not t.warm_up.is_finished()]
    waiting = list(dict.fromkeys([*warm_ups, *tasks]))
    going: dict[Connection, tuple[Task, BaseProcess]] = {}
    try:
        while waiting or going:
            unfinished = {*waiting, *(task for task, _ in going.values())}
            for task in [t for t in waiting if t.warm_up not in unfinished][: jobs - len(going)]:
                waiting.remove(task)
                ours, theirs = context.Pipe(duplex=False)
                going[ours] = task, context.Process(target=_serve, args=(task, theirs))
                going[ours][1].start()
                theirs.close()
                on_start(task)
            ended = cast(Connection, wait(going)[0])
            task, process = going.pop(ended)
            yield task, (error := _outcome(ended, process))
            for stranded in [other for other in waiting if error and other.warm_up == task]:
                waiting.remove(stranded)
                yield stranded, f"Its warm-up failed. {error}"
    finally:
        for _, process in going.values():
            if process.is_alive():
                process.kill()


def _outcome(pipe: Connection, process: BaseProcess) -> str | None:
    try:
        return pipe.recv_bytes().decode() or None
    except EOFError:
        process.join()
        return f"Its process ended with code {process.exitcode}. Was the machine out of memory?"
    finally:
        pipe.close()


def _serve(task: Task, pipe: Connection) -> None:
    from fedx_flower.compare.worker import work

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the comparison's to act on
    threading.Thread(target=_end_with_parent, daemon=True).start()
    error = ""
    try:
        work(task)
    except (FedXError, OSError) as known:
        error = str(known)
    except Exception:
        error = traceback.format_exc()
    pipe.send_bytes(error.encode(errors="replace"))


def _end_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
