"""One task of a comparison, from its beginning, with the clients in this process."""

import logging
import shutil
from contextlib import suppress
from typing import Any

from filelock import FileLock, Timeout

from fedx_flower.app.client import make_client_app
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.app.run_folder import log_to
from fedx_flower.app.server import Server
from fedx_flower.compare.tasks import Task
from fedx_flower.errors import FedXError
from fedx_flower.run_files import LOCK, LOG

_WAIT_SECONDS = 5
"""For the workers of a comparison that was killed a moment ago."""


class _WarmedUp(Exception):
    pass


def work(task: Task) -> None:
    def after_round(row: dict[str, Any]) -> None:
        if row["left_out"]:  # such a run would count in the table as if it were whole
            raise FedXError(f"Round {row['round']} lost {row['left_out'][0]}")
        if row["round"] == task.last_round:
            raise _WarmedUp

    logging.getLogger("flwr").handlers = [logging.NullHandler()]
    settings, warm_up = task.settings, task.warm_up.folder if task.warm_up else None
    # A resumed run sends more bytes than an unbroken one, and would change the table.
    _discard(task)
    server = Server(settings, task.folder, warm_up=warm_up)
    grid = InProcessGrid(make_client_app(lambda _context: settings), settings.clients)
    with log_to(task.folder / LOG), suppress(_WarmedUp):
        try:
            server.run(grid, after_round)  # type: ignore[arg-type]
        except FedXError:
            if "failure" not in (server.folder.summary() or {}):  # else it is a result
                raise
        server.folder.checkpoint.unlink()
        server.report()


def _discard(task: Task) -> None:
    if task.folder.exists():
        try:
            with FileLock(task.folder / LOCK, timeout=_WAIT_SECONDS):
                shutil.rmtree(task.folder)
        except Timeout:
            raise FedXError(f"{task.folder} is in use by a run that is still going.") from None
