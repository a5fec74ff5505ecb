"""A run folder, finished or not, as any release wrote it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from fedx_flower.app.report.cut_file import CutFile
from fedx_flower.app.report.reading import Record, Share, read_json, reading
from fedx_flower.app.run_folder import rounds_in
from fedx_flower.parsing import read_toml
from fedx_flower.run_files import CUT, REPORT, ROUNDS, RUN_FILES, SETTINGS, SUMMARY, list_data_paths

Count = Annotated[int, Field(ge=0, lt=2**63)]
_SCORE = re.compile(r"(personal_)?(val_)?(accuracy|(map|f1)_(micro|macro))")


class Traffic(Record):
    bytes_up: Count
    bytes_down: Count

    @property
    def bytes_total(self) -> int:
        return self.bytes_up + self.bytes_down


class Node(Traffic):
    name: str | int | None = None


class Standing(Traffic):
    """Where a run stands after a round, or at its end."""

    bytes_dense: Count
    params_dense: Annotated[Count, Field(gt=0)]
    params_kept: Count
    cut: str = ""
    scores: dict[str, Share]

    @model_validator(mode="before")
    @classmethod
    def _gather_scores(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        scores = {k: v for k, v in content.items() if _SCORE.fullmatch(k) and v is not None}
        if not scores.keys() & {"val_accuracy", "val_map_micro"}:
            raise ValueError("it has no validation score")
        return content | {"scores": scores}

    @property
    def metric(self) -> str:
        return "accuracy" if "val_accuracy" in self.scores else "map_micro"

    @property
    def validation(self) -> float:
        return self.scores[f"val_{self.metric}"]

    @property
    def times_fewer(self) -> float:
        return self.bytes_dense / max(1, self.bytes_total)


class Round(Standing):
    round: Count
    trained: bool = True
    left_out: list[str] = Field(default=[])
    nodes: dict[str, Node] = Field(default={})


class ClassScores(Record):
    accuracy: Share | None = None
    ap: Share | None = None
    f1: Share
    positives: Count

    @property
    def score(self) -> float:
        return self.accuracy or self.ap or 0


class Summary(Standing):
    seconds: float
    failure: str = ""
    data: str = ""
    hardware: str = ""
    per_class: dict[str, ClassScores] = Field(default={})
    kept_weights: dict[str, tuple[Count, Count]] = Field(default={})
    personal_density: Share | None = None

    @model_validator(mode="after")
    def _check_score(self) -> "Summary":
        if self.metric not in self.scores:
            raise ValueError("it has no test score")
        return self


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]
    rounds: list[Round]
    summary: Summary | None

    @property
    def latest(self) -> Standing | None:
        return self.summary or (self.rounds[-1] if self.rounds else None)

    def list_input_paths(self) -> list[Path]:
        """Return the files that a report is built from, and the paths of the run's data."""
        own_files = [self.path / name for name in RUN_FILES if name != REPORT]
        return [*own_files, *list_data_paths(self.settings)]

    @cached_property
    def cut_file(self) -> CutFile:
        return read_json(self.path / CUT, CutFile) if (self.path / CUT).exists() else CutFile()

    @property
    def cut_round(self) -> int | None:
        """The round after which units were cut. The baselines have no one such round."""
        first = next((r.round for r in self.rounds if r.params_kept < r.params_dense), None)
        if first is None or self.settings.get("method", "fedx") != "fedx":
            return None
        return 0 if self.settings.get("prune.warmup") == 0 else first

    @property
    def clients(self) -> dict[str, Traffic]:
        """Each client's bytes so far. A client that was restarted has had several node ids."""
        nodes = defaultdict(list)
        for key, node in (self.rounds[-1].nodes if self.rounds else {}).items():
            name = f"Node {key}" if node.name in (None, "") else str(node.name)
            nodes[name].append(node)
        return {
            name: Traffic(
                bytes_up=sum(node.bytes_up for node in nodes[name]),
                bytes_down=sum(node.bytes_down for node in nodes[name]),
            )
            for name in sorted(nodes, key=_naturally)
        }


def is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (SETTINGS, ROUNDS, SUMMARY))


def read_run(folder: Path) -> Run:
    # The summary first: it alone has a version, which may explain what else looks wrong.
    summary = read_json(folder / SUMMARY, Summary) if (folder / SUMMARY).exists() else None
    with reading(folder / ROUNDS):
        rounds = [Round.model_validate(row) for row in rounds_in(folder)]
    # Not through `Settings`, which knows only this release's keys.
    settings = read_toml(folder / SETTINGS) if (folder / SETTINGS).exists() else {}
    return Run(folder, settings, rounds, summary)


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())
