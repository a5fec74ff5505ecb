"""Filling the templates. Everything that comes from a file is escaped by Jinja."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from jinja2 import DictLoader, Environment, StrictUndefined

from fedx_flower.app.report import words
from fedx_flower.app.report.comparison import Comparison, Row
from fedx_flower.app.report.cut_file import Sample
from fedx_flower.app.report.figures import Plot
from fedx_flower.app.report.layers import Layer, layers_of
from fedx_flower.app.report.run import Run
from fedx_flower.app.report.tables import columns_of
from fedx_flower.app.report.templates import TEMPLATES
from fedx_flower.errors import FedXError

MOST_ROWS_WITH_TILES = 24


@dataclass(frozen=True)
class Detail:
    """What the page shows of a run's cut."""

    layers: list[Layer] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    note: str = ""


def run_page(run: Run, plots: list[Plot], *, tiles: bool) -> str:
    title = run.path.resolve().name
    return _fill("run", title=title, run=run, plots=plots, detail=_detail(run, tiles))


def comparison_page(comparison: Comparison, plots: list[Plot], *, tiles: bool) -> str:
    details: list[tuple[Row, Detail]] = []
    room = MOST_ROWS_WITH_TILES
    for row in comparison.finished:
        try:
            detail = _detail(row.runs[0], tiles)
        except FedXError as error:
            detail = Detail(note=str(error))
        room -= bool(detail.samples)
        if detail.samples and room < 0:
            detail = Detail(detail.layers, note="Its heat maps are in the run's own report.")
        details.append((row, detail))
    return _fill(
        "comparison",
        title=comparison.title,
        comparison=comparison,
        columns=columns_of(comparison, by_direction=False),
        plots=plots,
        most_bytes=max((row.mean("bytes_total") or 0 for row in comparison.rows), default=0),
        by_class=_by_class(comparison),
        details=details,
    )


def _detail(run: Run, tiles: bool) -> Detail:
    problem = run.cut_file.problem
    note = f"No heat maps could be made: {problem}" if problem else ""
    return Detail(layers_of(run), run.cut_file.samples if tiles else [], note)


def _by_class(
    comparison: Comparison,
) -> dict[tuple[str, tuple[str, ...]], list[tuple[Row, list[float | None]]]]:
    """Return each row's mean score for each class, a table for each metric and set of classes."""
    tables = defaultdict(list)
    for row in comparison.finished:
        seeds = [summary.per_class for summary in row.summaries]
        if seeds[0] and all(seed.keys() == seeds[0].keys() for seed in seeds):
            scores = [[s[name].score for s in seeds if s[name].positives] for name in seeds[0]]
            means = [fmean(some) if some else None for some in scores]
            tables[row.metric or "", tuple(seeds[0])].append((row, means))
    return tables


def _fill(template: str, **values: object) -> str:
    environment = Environment(
        loader=DictLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = words.amount, words.duration, words.percent, words.setting, words.size, words.times
    environment.filters |= {each.__name__: each for each in filters}
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals["metrics"] = words.METRICS
    return environment.get_template(template).render(values)
