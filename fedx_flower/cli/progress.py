"""What `fedx run` shows: a line for each round, under a live bar on a terminal."""

from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fedx_flower.app.server import Server
from fedx_flower.app.survey import client_line
from fedx_flower.cli.lines import round_lines, summary_lines


class RunProgress:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._rounds = server.settings.num_server_rounds
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            *(SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=self._rounds)
        self._verdict = ""

    def __enter__(self) -> Self:
        settings, work = self._server.settings, self._server.work
        self._console.print(self._server.description)
        if settings.data_partition in ("country", "site"):
            for client in range(settings.clients):
                self._console.print(client_line(client, *work.shard(client)))
        self._console.print(
            f"{settings.method}, {settings.model_name}, {settings.clients} clients, {work.hardware}"
        )
        self._console.print(f"Run folder: {self._server.folder.path}")
        self._bar.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._bar.stop()

    def show_round(self, row: dict[str, Any]) -> None:
        pace = min(last["seconds"] for last in self._server.folder.rows[-2:])  # not the cut's
        left = timedelta(seconds=round(pace * (self._rounds - row["round"])))
        estimate = f"  {left} left" if row["round"] > 1 else ""  # round 1 includes Ray's start
        self._console.print(round_lines(row, self._rounds, estimate))
        if row["cut"] != self._verdict:
            self._console.print(row["cut"])
        self._verdict = row["cut"]
        doing = f"round {row['round'] + 1}" if row["round"] < self._rounds else "testing"
        self._bar.update(self._task, completed=row["round"], description=doing)

    def show_summary(self, summary: dict[str, Any]) -> None:
        self._console.print(summary_lines(summary, self._rounds))
