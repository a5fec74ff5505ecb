"""The server's side of a run: the strategy, the scores and the run folder."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.common.logger import log
from flwr.serverapp import Grid

from fedx_flower.app.recorder import Recorder
from fedx_flower.app.report import write_report
from fedx_flower.app.run_folder import RunFolder, rounds_in
from fedx_flower.app.sampling import SeededSampling
from fedx_flower.app.settings import Settings, from_run_config
from fedx_flower.app.strategies import make_strategy
from fedx_flower.app.workload import load_workload
from fedx_flower.data.schema import Schema
from fedx_flower.data.validated import truncate_warnings
from fedx_flower.errors import FedXError
from fedx_flower.federation.checkpoint import Checkpoint
from fedx_flower.run_files import CHECKPOINT

NODE_WAIT_SECONDS = 10


class _TryAgain(Exception):
    """A round missed its quorum."""


class Server:
    """Building one loads and checks all that the run needs; only then is the folder made.

    Args:
        local: The clients run on this machine, so their images are decoded and checked too.
        resume: Go on from the checkpoint in `out`, if there is one.
        sampling: In place of the one that learns the nodes from the grid.
        tries: If given, a round that misses its quorum is not skipped but begun again from the
            checkpoint, and the run fails after this many tries.
        warm_up: The folder of a lossless run that stopped where this one's warm-up ends.
    """

    def __init__(
        self,
        settings: Settings,
        out: Path | None,
        *,
        local: bool = True,
        resume: bool = False,
        sampling: SeededSampling | None = None,
        tries: int | None = None,
        warm_up: Path | None = None,
    ) -> None:
        self._began = self._round_began = time.monotonic()
        self.settings, self._tries = settings, tries
        self._misses = Counter[int]()
        load_workload.cache_clear()  # the files may have changed since this process's last run
        self.work = work = load_workload(settings, None)
        self.folder = folder = RunFolder(out, settings, resume=resume)
        # The model depends on the statistics that it was trained with, however they are measured.
        saved = Checkpoint(folder.checkpoint, {}).read_settings() if resume else {}
        if schema := saved.get("train_config's schema"):
            work.restore_statistics(Schema.parse(schema))
        blank = work.prepare(clients=local)
        left_out = f"; {blank:,} tiles are wholly no-data and LEFT OUT" if blank else ""
        warnings = work.get_value_warnings(clients=local)
        invalid = f"; {len(warnings):,} tiles have INVALID pixel values" if warnings else ""
        self._data_summary = work.data.description + left_out + invalid
        self.description = "\n".join([self._data_summary, *truncate_warnings(warnings)])
        sampling, self._warm_up = sampling or SeededSampling(settings), warm_up
        self._strategy = make_strategy(work, folder, sampling, warm_up and warm_up / CHECKPOINT)
        self._recorder = Recorder(work, folder, self._strategy, sampling)
        folder.claim()

    def run(
        self, grid: Grid, on_round: Callable[[dict[str, Any]], None] = lambda row: None
    ) -> dict[str, Any]:
        """Train, fill the run folder, and return the summary."""
        with closing(self.folder):
            if (summary := self.folder.summary()) is not None:
                if summary.get("failure"):
                    raise FedXError(summary["failure"])
                return summary
            if self._warm_up is not None and not self.folder.rows:
                *earlier, last = rounds_in(self._warm_up)  # the last is scored again, after the cut
                for row in earlier:
                    self.folder.add_round(row)
                self._began -= last["seconds"]
            self._began -= sum(row["seconds"] for row in self.folder.rows)
            while True:
                with suppress(_TryAgain):
                    self._train(grid, on_round)
                    break
            try:
                return self._recorder.finish(self._began, self._data_summary)
            except FedXError:
                self.report()
                raise

    def report(self) -> None:
        """Write `report.html`. The run is safe by then, so a failure is only logged."""
        try:
            write_report(self.folder.path)
        except FedXError as error:
            log(WARNING, "%s", error)

    def _train(self, grid: Grid, on_round: Callable[[dict[str, Any]], None]) -> None:
        is_first = True

        def after_round(server_round: int, _arrays: ArrayRecord) -> MetricRecord | None:
            nonlocal is_first
            if is_first:  # round 0, or the checkpoint's
                is_first, self._round_began = False, time.monotonic()
                self.folder.keep_rounds(server_round)
            if server_round in [0, *(row["round"] for row in self.folder.rows)]:
                return None
            self._check_quorum(server_round)
            row = self._recorder.record_round(server_round, self._round_began)
            self._round_began = time.monotonic()
            on_round(row)
            return MetricRecord({key: row[key] for key in row if key.startswith("val_")})

        # The other data sets' classes and statistics are fixed in the code that clients run.
        schema = self.work.schema
        config = ConfigRecord({"schema": schema.model_dump_json()} if schema.tiles else {})
        if not self.work.by_site:
            config["data-digest"] = self.work.data.digest
        self._strategy.start(
            grid,
            ArrayRecord(self.work.start_model.state_dict()),
            self.settings.num_server_rounds,
            self.settings.round_timeout,
            train_config=config,
            evaluate_fn=after_round,
        )

    def _check_quorum(self, server_round: int) -> None:
        left_out = self._strategy.rejections
        if self._tries is None or server_round in self._strategy.trained_rounds or not left_out:
            return
        self._misses[server_round] += 1
        if self._misses[server_round] < self._tries:
            raise _TryAgain
        raise FedXError(
            f"Round {server_round} missed its quorum {self._tries} times. Left out {left_out[0]}"
        )


def serve(grid: Grid, context: Context) -> None:
    """The ServerApp's main function under `flwr run`."""
    settings, out = from_run_config(context.run_config), str(context.run_config["out"])
    _wait_for_nodes(grid, settings.clients)
    if (resume := str(context.run_config["resume"]).lower()) not in ("true", "false", ""):
        raise FedXError(f"resume is true or false, not {resume}.")
    server = Server(settings, Path(out) if out else None, local=False, resume=resume == "true")
    log(INFO, "%s", server.description)
    log(INFO, "Run folder: %s", server.folder.path)
    log(INFO, "Summary: %s", server.run(grid))
    server.report()


def _wait_for_nodes(grid: Grid, clients: int) -> None:
    deadline = time.monotonic() + NODE_WAIT_SECONDS
    while (nodes := len(list(grid.get_node_ids()))) < clients and time.monotonic() < deadline:
        time.sleep(0.1)
    if nodes != clients:
        raise FedXError(
            f"The run is set to clients={clients}, but the federation has {nodes} SuperNodes. "
            f"Pass --federation-config 'num-supernodes={clients}' to flwr run, or set clients."
        )
