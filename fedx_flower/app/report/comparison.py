"""A comparison folder: its rows, and the runs of each that count."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from fedx_flower.app.report.reading import Record, read_json
from fedx_flower.app.report.run import Run, Summary, is_run, read_run
from fedx_flower.app.report.words import setting
from fedx_flower.errors import FedXError
from fedx_flower.run_files import REPORT, restrict_directory, restrict_run_directory

COMPARISON = "comparison.json"
RUNS, WARM_UPS = "runs", "warm-ups"
MARKDOWN_TABLE, CSV_TABLE = "table.md", "table.csv"
PLOTS = {axis: f"score-against-{axis}.png" for axis in ("bytes", "round", "rate")}
OUTPUT_FILES = (REPORT, MARKDOWN_TABLE, CSV_TABLE, *PLOTS.values())
_MAX_LISTING_BYTES = 64 * 2**20
"""Each of a grid's 10,000 runs may have a traceback."""


class _ListedRow(Record):
    name: str
    settings: dict[str, Any] = Field(default={})
    runs: list[str]


class Listing(Record):
    title: str
    columns: list[str]
    rows: list[_ListedRow]
    failed: dict[str, str] = Field(default={})


@dataclass(frozen=True)
class Gap:
    """A run that does not count."""

    folder: str
    state: str
    why: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    """Those that finished."""
    gaps: list[Gap] = field(default_factory=list)

    @property
    def summaries(self) -> list[Summary]:
        return [run.summary for run in self.runs if run.summary]

    @property
    def failed_runs(self) -> list[Run]:
        """Those that finished at chance or diverged. Their scores count."""
        return [run for run in self.runs if run.summary and run.summary.failure]

    @property
    def metric(self) -> str | None:
        return self.summaries[0].metric if self.runs else None

    @property
    def variant(self) -> str:
        return ", ".join(describe(key, value) for key, value in self.settings.items())

    @property
    def missing(self) -> str:
        states = Counter(gap.state for gap in self.gaps)
        return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))

    def mean(self, figure: str) -> float | None:
        """Return the mean over the seeds of a score or a count of the summary."""
        return self._over_seeds(figure, statistics.fmean, 1)

    def deviation(self, figure: str) -> float | None:
        return self._over_seeds(figure, statistics.stdev, 2)

    def _over_seeds(
        self, figure: str, statistic: Callable[[list[float]], float], fewest: int
    ) -> float | None:
        values = [each.scores.get(figure, getattr(each, figure, None)) for each in self.summaries]
        known = [value for value in values if value is not None]
        return statistic(known) if len(known) == len(values) >= fewest else None


@dataclass(frozen=True)
class Comparison:
    title: str
    columns: list[str]
    rows: list[Row]

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if row.runs]

    @property
    def metrics(self) -> list[str]:
        return sorted({row.metric for row in self.rows if row.metric})


def read_listing(directory: Path) -> Listing:
    """Read `comparison.json`, and make the comparison private if other users can read it."""
    listing = read_json(directory / COMPARISON, Listing, _MAX_LISTING_BYTES)
    restrict_directory(directory, (COMPARISON, *OUTPUT_FILES, RUNS, WARM_UPS))
    for run_directory in *directory.glob(f"{RUNS}/*"), *directory.glob(f"{WARM_UPS}/*"):
        restrict_run_directory(run_directory)
    return listing


def read_comparison(folder: Path) -> Comparison:
    listing = read_listing(folder)
    rows = []
    for listed in listing.rows:
        given = listed.settings
        row = Row(listed.name, {k: given[k] for k in listing.columns if given.get(k) is not None})
        for name in listed.runs:
            found = _find(folder, name, listing.failed)
            if isinstance(found, Gap):
                row.gaps.append(found)
            elif found.summary and row.metric in (None, found.summary.metric):
                row.runs.append(found)
            else:
                row.gaps.append(Gap(name, "unreadable", "Its kind of score is not its row's."))
        rows.append(row)
    return Comparison(listing.title, listing.columns, rows)


def describe(key: str, value: object) -> str:
    """Name a setting briefly. A word such as `lrp` speaks for itself, and a number does not."""
    return value if isinstance(value, str) else f"{key.rpartition('.')[2]} {setting(value)}"


def _find(folder: Path, name: str, failed: dict[str, str]) -> Run | Gap:
    if name in failed:
        return Gap(name, "failed", failed[name])
    if not is_run(folder / name):
        return Gap(name, "not started")
    try:
        run = read_run(folder / name)
    except FedXError as error:
        return Gap(name, "unreadable", str(error))
    return run if run.summary else Gap(name, "unfinished", f"Rounds so far: {len(run.rounds)}.")
