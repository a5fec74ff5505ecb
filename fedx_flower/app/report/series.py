"""A comparison's rows as lines and points: a colour for each name, a fill for each rate."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from fedx_flower.app.report.comparison import Comparison, Row, describe
from fedx_flower.app.report.figures import INK
from fedx_flower.app.report.words import one_line, setting

DEPTHS = ("prune.rate", "prune.quantile")
MOST_SERIES = 20
_WORKLOAD = ("data.name", "model.name")
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d62728"),
    *("#56b4e9", "#7b4fb5", "#8c564b", "#9a9a1e", "#17707a"),
)
_MARKERS = "osD^v<>phPX"


@dataclass(frozen=True)
class Series:
    """Finished rows that differ only in how deep they cut, shallowest first."""

    name: str
    label: str
    colour: str
    marker: str
    rows: list[Row]
    depths: list[float]
    """All that the comparison has."""

    def style(self, row: Row | None = None) -> dict[str, Any]:
        depth = None if row is None else depth_of(row)
        return _style(self.colour, self.marker, depth, self.depths)


def depth_of(row: Row) -> float | None:
    values = (row.settings.get(key) for key in DEPTHS)
    return next((value for value in values if isinstance(value, int | float)), None)


def depth_name(comparison: Comparison) -> str:
    return " or ".join(key.removeprefix("prune.") for key in DEPTHS if key in comparison.columns)


@dataclass(frozen=True)
class Facet:
    """Series that may share axes: of one kind of score and, in a large grid, one workload."""

    metric: str
    title: str
    series: list[Series]

    @property
    def points(self) -> list[tuple[Series, Row]]:
        return [(each, row) for each in self.series for row in each.rows]


def facets_of(comparison: Comparison) -> list[Facet]:
    apart = _WORKLOAD if len(_series_of(comparison, ())) > MOST_SERIES else ()

    def key(row: Row) -> tuple[str, str]:
        workload = ", ".join(setting(row.settings[k]) for k in apart if k in row.settings)
        return row.metric or "", one_line(workload, 60)

    series, facets = _series_of(comparison, apart), []
    for found in dict.fromkeys(map(key, comparison.finished)):
        some = [replace(each, rows=[r for r in each.rows if key(r) == found]) for each in series]
        facets.append(Facet(*found, [each for each in some if each.rows]))
    return facets


def _series_of(comparison: Comparison, ignored: tuple[str, ...]) -> list[Series]:
    """Styles follow the listed rows, so they stay the same while runs finish."""
    names: dict[str, dict[tuple[str, ...], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in comparison.rows:
        words = (
            f"by {key.removeprefix('prune.')}" if key in DEPTHS else describe(key, value)
            for key, value in row.settings.items()
            if key not in ignored
        )
        names[row.name][tuple(words)].append(row)
    depths = sorted({depth for row in comparison.rows if (depth := depth_of(row)) is not None})
    found, colours = [], cycle(_COLOURS)
    for place, (name, variants) in enumerate(names.items()):
        rows = [row for some in variants.values() for row in some]
        is_control = place == 0 and bool(depths) and all(depth_of(row) is None for row in rows)
        colour = INK if is_control else next(colours)
        for number, (variant, some) in enumerate(variants.items()):
            telling = [word for word in variant if not all(word in other for other in variants)]
            label = one_line(name, 40) + (
                f": {one_line(', '.join(telling), 50)}" if telling else ""
            )
            marker = _MARKERS[(number if len(variants) > 1 else place) % len(_MARKERS)]
            finished = sorted((r for r in some if r.runs), key=lambda r: depth_of(r) or 0)
            if finished:
                found.append(Series(name, label, colour, marker, finished, depths))
    return found


def legend_of(series: list[Series]) -> list[tuple[Artist, str]]:
    return [(Line2D([], [], **each.style()), each.label) for each in series]


def depth_legend(depths: list[float], name: str) -> list[tuple[Artist, str]]:
    return [
        (
            Line2D([], [], linestyle="", **_style("#555555", "o", depth, depths)),
            f"{name} {setting(depth)}",
        )
        for depth in (depths if len(depths) > 1 else [])
    ]


def _style(colour: str, marker: str, depth: float | None, depths: list[float]) -> dict[str, Any]:
    full = 1 if depth is None or len(depths) < 2 else depths.index(depth) / (len(depths) - 1)
    return {
        "color": colour,
        "marker": marker,
        "markersize": 5.5 if marker in "sD" else 7,
        "markeredgewidth": 1.2,
        "markerfacecolor": tuple(1 - full * (1 - np.array(to_rgb(colour)))),
        "linewidth": 1.2,
    }
