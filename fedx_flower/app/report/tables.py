"""A comparison's table, for people and for programs. It holds no times, so it can be repeated."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fedx_flower.app.report.comparison import CSV_TABLE, MARKDOWN_TABLE, Comparison, Row
from fedx_flower.app.report.words import METRICS, amount, one_line, setting, size, times
from fedx_flower.spreadsheets import as_text, encoding_for

_COUNTS = ("params_kept", "params_dense", "bytes_up", "bytes_down", "bytes_total", "bytes_dense")
_SCORES = {"test": "{}", "val": "val_{}", "personal": "personal_{}", "test_macro": "map_macro"}
_DENSITY = "personal_density"
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    kind: Literal["text", "setting", "seeds", "figure"] = "figure"


def render_tables(comparison: Comparison) -> dict[str, bytes]:
    """Return the content of each table file, by name."""
    text = _csv(comparison)
    return {
        MARKDOWN_TABLE: _markdown(columns_of(comparison)).encode(),
        CSV_TABLE: text.encode(encoding_for([text])),
    }


def columns_of(comparison: Comparison, *, by_direction: bool = True) -> list[Column]:
    """Return the table for people. A score that no row has gets no column."""
    rows, metrics = comparison.rows, comparison.metrics
    metric = METRICS[metrics[0]] if len(metrics) == 1 else "score"

    def scores(title: str, kind: str) -> Column:
        return Column(
            f"{title}, %", [_score(row, _SCORES[kind].format(row.metric)) for row in rows]
        )

    def counts(title: str, key: str, words: Callable[[float], str] = size) -> Column:
        means = [row.mean(key) for row in rows]
        return Column(title, ["" if mean is None else words(mean) for mean in means])

    optional = [
        scores("Test macro mAP", "test_macro"),
        scores("Personal models", "personal"),
        Column("Personal weights kept, %", [_score(row, _DENSITY) for row in rows]),
    ]
    kinds = Column("Score", [METRICS.get(row.metric or "", "") for row in rows], "text")
    return [
        Column("Name", [row.name for row in rows], "text"),
        *(
            Column(key, [setting(row.settings.get(key)) for row in rows], "setting")
            for key in comparison.columns
        ),
        Column("Seeds", [_seeds(row) for row in rows], "seeds"),
        *([kinds] if len(metrics) > 1 else []),
        scores(f"Test {metric}", "test"),
        *(column for column in optional if any(column.cells)),
        scores("Validation", "val"),
        counts("Parameters", "params_kept", amount),
        *([counts("Up", "bytes_up"), counts("Down", "bytes_down")] if by_direction else []),
        counts("Bytes in all", "bytes_total"),
        Column("Fewer than dense", [times(_times_fewer(row)) if row.runs else "" for row in rows]),
    ]


def _seeds(row: Row) -> str:
    done = len(row.runs)
    text = f"{done} of {done + len(row.gaps)} ({row.missing})" if row.gaps else str(done)
    if row.failed_runs:
        text += f", with {len(row.failed_runs)} failed (at chance or diverged)"
    return text


def _score(row: Row, key: str) -> str:
    figures = row.mean(key), row.deviation(key)
    return " ± ".join(f"{100 * figure:.2f}" for figure in figures if figure is not None)


def _times_fewer(row: Row) -> float:
    return (row.mean("bytes_dense") or 0) / (row.mean("bytes_total") or 1)


def _markdown(columns: list[Column]) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", one_line(text))

    cells = [
        [
            escaped(column.title),
            "--:" if column.kind == "figure" else "---",
            *map(escaped, column.cells),
        ]
        for column in columns
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*cells, strict=True))


def _csv(comparison: Comparison) -> str:
    scores = [f"{kind}_{statistic}" for kind in _SCORES for statistic in ("mean", "sd")]
    titles = ["seeds", "seeds_planned", "missing", "metric", *scores, *_COUNTS, "times_fewer"]
    lines: list[list[object]] = [["name", *comparison.columns, *titles, _DENSITY, "seeds_failed"]]
    for row in comparison.rows:
        keys = [key.format(row.metric) for key in _SCORES.values()]
        lines.append(
            [
                row.name,
                *(row.settings.get(key) for key in comparison.columns),
                *(len(row.runs), len(row.runs) + len(row.gaps), row.missing, row.metric),
                *(_rounded(of(key), 6) for key in keys for of in (row.mean, row.deviation)),
                *(_rounded(row.mean(key), None) for key in _COUNTS),
                round(_times_fewer(row), 3) if row.runs else None,
                _rounded(row.mean(_DENSITY), 6),
                len(row.failed_runs),
            ]
        )
    file = io.StringIO()
    # All text is quoted, as some spreadsheets also split at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_inert, line) for line in lines)
    return file.getvalue()


def _rounded(value: float | None, places: int | None) -> float | None:
    return None if value is None else round(value, places)


def _inert(value: object) -> object:
    return value if type(value) in (int, float) else as_text(setting(value))
