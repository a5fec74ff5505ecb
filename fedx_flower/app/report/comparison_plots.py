"""A comparison's plots."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from fedx_flower.app.report import figures
from fedx_flower.app.report.comparison import PLOTS, Comparison, Row
from fedx_flower.app.report.figures import Plot
from fedx_flower.app.report.series import (
    MOST_SERIES,
    Facet,
    Series,
    depth_legend,
    depth_name,
    depth_of,
    facets_of,
    legend_of,
)
from fedx_flower.app.report.words import METRICS, one_line, percent, size

WIDTH = 9.6
"""Inches."""
_LINE = 0.21
_MOST_PANELS = 16
_LIST = 1.06
"""Where the list of named points begins, in widths of the axes."""

_Draw = Callable[[Figure, list[Facet], str], None]


def render_plots(comparison: Comparison) -> tuple[list[Plot], dict[str, bytes | None]]:
    """Return the plots for the page, and each PNG file's content, or None if it has no data."""
    facets, depth = facets_of(comparison), depth_name(comparison)
    has_depths = any(depth_of(row) is not None for row in comparison.finished)
    plots: list[tuple[str, _Draw, bool]] = [
        ("bytes", _against_bytes, bool(facets)),
        ("round", _against_round, any(r.rounds for row in comparison.rows for r in row.runs)),
        ("rate", _against_rate, has_depths),
    ]
    names = [text for f in facets for each in f.series for text in (f.title, each.label)]
    drawn = []
    files: dict[str, bytes | None] = dict.fromkeys(PLOTS.values())
    with figures.styled(comparison.title + "".join(names)):
        for name, draw, is_wanted in plots:
            if not is_wanted:
                continue
            figure = Figure((WIDTH, 1))
            draw(figure, facets, depth)
            title = figure.suptitle(
                one_line(comparison.title, 90), x=0.008, ha="left", weight="bold"
            )
            files[PLOTS[name]] = figures.as_png(figure)
            title.set_visible(False)
            figure.set_layout_engine("none")  # it is laid out already
            drawn.append(Plot(f"Score against {name}", figures.as_svg(figure)))
    return drawn, files


def _add_key(figure: Figure, facets: list[Facet], depth: str) -> None:
    series = list({each.label: each for facet in facets for each in facet.series}.values())
    entries = legend_of(series) + depth_legend(series[0].depths, depth)
    longest = max(len(label) for _, label in entries)
    columns = max(1, min(5, int(WIDTH / (0.7 + 0.072 * longest))))
    figures.add_legend(figure, entries, loc="outside lower center", ncols=columns, fontsize=9.5)
    figure.set_figheight(figure.get_figheight() + 0.2 + _LINE * math.ceil(len(entries) / columns))


def _against_bytes(figure: Figure, facets: list[Facet], depth: str) -> None:
    """Give each rate a panel with named points. If they are too many, join them, with a key."""
    panels = [
        (facet, value, [point for point in facet.points if depth_of(point[1]) in (value, None)])
        for facet in facets
        for value in _depths_in(facet)
    ]
    rows = [row for facet in facets for _, row in facet.points]
    counts = list(map(_bytes, rows))
    if len(panels) > max(4, len(facets)) or any(len(some) > MOST_SERIES for *_, some in panels):
        for axes, facet in _stacked(figure, facets):
            figures.bytes_on_x(axes, counts)
            for each in facet.series:
                _points(axes, each, dict(enumerate(map(_bytes, each.rows))))
        _add_key(figure, facets, depth)
    else:
        heights = [max(2.4, _LINE * len(points) + 0.3) for *_, points in panels]
        longest = max(len(_label(*point)) for facet in facets for point in facet.points)
        figure.set_figwidth(max(WIDTH, 6.5 + longest / 12))
        figure.set_figheight(sum(heights) + 0.7 * len(panels) + 0.6)
        grid = figure.add_gridspec(len(panels), height_ratios=heights, hspace=0.05)
        for line, (facet, value, points) in enumerate(panels):
            axes = figure.add_subplot(grid[line])
            figures.bytes_on_x(axes, counts)
            _test_scores_on_y(axes, [row for _, row in points], facet.metric)
            _named_points(axes, points, _LINE / heights[line])
            rate = "" if value is None else f"Pruning {depth} {value:g}"
            axes.set_title(": ".join(filter(None, [facet.title, rate])))
    has_bars = any(row.runs[1:] for row in rows)
    bars = ". Bars: ± 1 SD of the seeds" if has_bars else ""
    axes.set_xlabel(f"Bytes sent, up and down (log scale){bars}")


def _depths_in(facet: Facet) -> list[float | None]:
    depths = {depth for _, row in facet.points if (depth := depth_of(row)) is not None}
    return [*sorted(depths)] or [None]


def _stacked(figure: Figure, facets: list[Facet]) -> Iterator[tuple[Axes, Facet]]:
    figure.set_figheight(1 + 3.6 * len(facets))
    for line, facet in enumerate(facets, start=1):
        axes = figure.add_subplot(len(facets), 1, line)
        axes.set_title(facet.title)
        _test_scores_on_y(axes, [row for _, row in facet.points], facet.metric)
        yield axes, facet


def _named_points(axes: Axes, points: list[tuple[Series, Row]], gap: float) -> None:
    """List the points by score at the right of the axes, each with a line to its place."""
    points = sorted(points, key=lambda point: _score(point[1]))
    beside: dict[str, Any] = {"transform": axes.transAxes, "clip_on": False}
    to_axes = axes.transData + axes.transAxes.inverted()
    places = to_axes.transform([(_bytes(row), _score(row)) for _, row in points])
    for (each, row), (x, y), level in zip(points, places, _apart(places[:, 1], gap), strict=True):
        _point(axes, each, row, _bytes(row), each.style())
        leader = [x, 1, _LIST], [y, y, level]
        axes.plot(*leader, color=each.colour, linewidth=0.6, alpha=0.45, **beside)
        axes.plot(_LIST, level, **each.style(), **beside)
        cells = [
            (percent(_score(row)), 44, "right"),
            (size(_bytes(row)), 98, "right"),
            (_label(each, row), 108, "left"),
        ]
        for text, offset, side in cells:
            where = (_LIST, level), (offset, 0), "axes fraction", "offset points"
            axes.annotate(text, *where, ha=side, va="center_baseline", size=9.5)


def _label(series: Series, row: Row) -> str:
    notes = []
    if (personal := row.mean(f"personal_{row.metric}")) is not None:
        notes.append(f"personal: {percent(personal)}")
    if row.gaps:
        notes.append(f"{len(row.runs)} of {len(row.runs) + len(row.gaps)} seeds")
    return f"{series.label} ({'; '.join(notes)})" if notes else series.label


def _apart(wanted: Any, gap: float) -> Any:
    """Move rising levels between 0 and 1 little, until they are `gap` apart."""
    steps = gap * np.arange(len(wanted))
    rest = wanted - steps
    level = (np.maximum.accumulate(rest) + np.minimum.accumulate(rest[::-1])[::-1]) / 2
    return level.clip(gap / 2, 1 - gap / 2 - steps[-1]) + steps


def _against_rate(figure: Figure, facets: list[Facet], depth: str) -> None:
    for axes, facet in _stacked(figure, facets):
        series, depths = facet.series, facet.series[0].depths
        gap = min(np.diff(depths), default=0.4)
        for place, each in enumerate(series):
            shift = gap * min(0.02, 0.25 / len(series)) * (place - (len(series) - 1) / 2)
            known = {i: d for i, row in enumerate(each.rows) if (d := depth_of(row)) is not None}
            _points(axes, each, {index: value + shift for index, value in known.items()})
            for row in each.rows:
                if depth_of(row) is None:
                    axes.axhline(_score(row), color=each.colour, linestyle="--", linewidth=1)
        axes.set_xticks(depths, [f"{value:g}" for value in depths])
        axes.set_xlim(depths[0] - gap / 4, depths[-1] + gap / 4)
        axes.set_xlabel(f"Pruning {depth} (points are set a little apart; dashed: no {depth})")
    _add_key(figure, facets, depth)


def _against_round(figure: Figure, facets: list[Facet], depth: str) -> None:
    panels = [
        (facet, name, [each for each in facet.series if each.name == name])
        for facet in facets
        for name in dict.fromkeys(each.name for each in facet.series)
    ]
    if len(panels) > _MOST_PANELS:
        panels = [(facet, "", facet.series) for facet in facets]
    columns = min(len(panels), 3 if len(panels) in (5, 6, 9) else 4)
    lines = math.ceil(len(panels) / columns)
    figure.set_figheight(max(4, 2.5 * lines))
    for place, (facet, name, series) in enumerate(panels):
        axes = figure.add_subplot(lines, columns, place + 1)
        curves = [_curve(row) for _, row in facet.points]
        axes.add_collection(LineCollection(curves, colors="#d9dee3", linewidths=0.7, zorder=1))
        for each in series:
            for row in each.rows:
                curve = _curve(row)
                style = each.style(row)
                style.update(markersize=4.5, markeredgewidth=1)
                axes.plot(*curve.T, markevery=1 + len(curve) // 15, **style)
        figures.scores_on_y(
            axes, [score for curve in curves for score in curve[:, 1]] or [0.5], most=7
        )
        figures.rounds_on_x(axes)
        axes.set_title(one_line(f"{facet.title} {name}", 96 // columns), size=9.5)
        if len(facets) > 1 or place % columns == 0:
            axes.set_ylabel(f"Validation {METRICS[facet.metric]}")
        if place + columns >= len(panels):
            axes.set_xlabel("Round")
    _add_key(figure, facets, depth)


def _curve(row: Row) -> Any:
    """Return (round, the seeds' mean validation score) pairs."""
    scores = defaultdict(list)
    for run in row.runs:
        for each in run.rounds:
            scores[each.round].append(each.validation)
    return np.array([(at, fmean(scores[at])) for at in sorted(scores)]).reshape(-1, 2)


def _points(axes: Axes, series: Series, places: dict[int, float]) -> None:
    """Draw the rows with these indices at these places, joined, each with its seeds' spread."""
    rows, across = [series.rows[index] for index in places], list(places.values())
    axes.plot(across, list(map(_score, rows)), color=series.colour, linewidth=1.2, alpha=0.55)
    for place, row in zip(across, rows, strict=True):
        _point(axes, series, row, place, series.style(row))


def _point(axes: Axes, series: Series, row: Row, place: float, style: dict[str, Any]) -> None:
    axes.plot([place, place], _spread(row), color=series.colour, linewidth=1, zorder=3)
    axes.plot(place, _score(row), zorder=4, **style)


def _test_scores_on_y(axes: Axes, rows: list[Row], metric: str) -> None:
    figures.scores_on_y(axes, [end for row in rows for end in _spread(row)], most=11)
    axes.set_ylabel(f"Test {METRICS[metric]} (top stretched)")


def _score(row: Row) -> float:
    return row.mean(row.metric or "") or 0


def _spread(row: Row) -> list[float]:
    deviation = row.deviation(row.metric or "") or 0
    return [max(0, _score(row) - deviation), min(1, _score(row) + deviation)]


def _bytes(row: Row) -> float:
    return max(1, row.mean("bytes_total") or 0)
