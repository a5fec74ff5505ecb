"""The work of a comparison: its runs, and the warm-ups that they have in common."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fedx_flower.app.report.comparison import RUNS, WARM_UPS
from fedx_flower.app.run_folder import rounds_in
from fedx_flower.app.settings import Settings
from fedx_flower.compare.grid import folder_name
from fedx_flower.run_files import SUMMARY


@dataclass(frozen=True)
class Task:
    settings: Settings
    folder: Path
    warm_up: "Task | None" = None
    """Comes first."""
    last_round: int | None = None
    """Of a warm-up."""

    def is_finished(self) -> bool:
        if self.last_round is None:
            return (self.folder / SUMMARY).exists()
        return len(rounds_in(self.folder)) == self.last_round


def plan_tasks(runs: list[Settings], out: Path) -> list[Task]:
    """Return a task for each run."""
    warm_ups = [_warm_up(settings, out) for settings in runs]
    users = Counter(warm_ups)
    return [
        Task(settings, out / RUNS / folder_name(settings), warm_up if users[warm_up] > 1 else None)
        for settings, warm_up in zip(runs, warm_ups, strict=True)
    ]


def _warm_up(settings: Settings, out: Path) -> Task | None:
    """Return the dense FedAvg with which a run begins, if it does.

    Coded runs have none to share: a checkpoint lacks their clients' error feedback.
    """
    rounds = (
        settings.num_server_rounds // 2 if settings.prune_warmup is None else settings.prune_warmup
    )
    is_lossless = settings.wire_ratio in (None, 1) and settings.wire_budget is None
    if settings.method not in ("fedx", "fedavg") or not is_lossless or not rounds:
        return None
    dense = settings.model_copy(update={"method": "fedavg", "wire_ratio": None})
    dense = Settings.model_validate(dense.in_effect())
    return Task(dense, out / WARM_UPS / f"{rounds}-rounds-{folder_name(dense)}", last_round=rounds)
