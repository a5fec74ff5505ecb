"""A run's course, round by round."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedx_flower.app.report import figures
from fedx_flower.app.report.figures import BLUE, GREY, INK, ORANGE, Plot
from fedx_flower.app.report.run import Run
from fedx_flower.app.report.words import METRICS, amount, size

_MOST_MARKERS = 40


def run_plots(run: Run) -> list[Plot]:
    plots: dict[str, Callable[[Axes, Run], None]] = {
        "Validation score against round": _score_by_round,
        "Validation score against bytes": _score_by_bytes,
        "Bytes in each round": _traffic,
        "Parameters after each round": _parameters,
    }
    drawn = []
    with figures.styled():
        for title, draw in plots.items() if run.rounds else ():
            figure = Figure(figsize=(5, 3.1))
            draw(figure.subplots(), run)
            drawn.append(Plot(title, figures.as_svg(figure)))
    return drawn


def _score_by_round(axes: Axes, run: Run) -> None:
    _scores(axes, run, _by_round(axes, run))


def _score_by_bytes(axes: Axes, run: Run) -> None:
    sent = [max(1, row.bytes_total) for row in run.rounds]
    figures.bytes_on_x(axes, sent)
    axes.set_xlabel("Bytes sent so far, up and down (log scale)")
    _mark_cut(
        axes,
        dict(zip((row.round for row in run.rounds), sent, strict=True)).get(run.cut_round or 0),
    )
    _scores(axes, run, sent)


def _scores(axes: Axes, run: Run, places: list[int]) -> None:
    metric = run.rounds[0].metric
    lines = {
        f"val_{metric}": (METRICS[metric], BLUE),
        "val_map_macro": (METRICS["map_macro"], ORANGE),
    }
    for key, (label, colour) in lines.items():
        if any(key in row.scores for row in run.rounds):
            scores = [row.scores.get(key, np.nan) for row in run.rounds]
            axes.plot(places, scores, color=colour, marker=_marker(run), label=label)
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -0.01), min(high, 1 + (high - low) / 50))
    figures.shares_on_y(axes)
    _legend(axes)


def _traffic(axes: Axes, run: Run) -> None:
    rounds = _by_round(axes, run, offset=0.5)
    up = np.diff([row.bytes_up for row in run.rounds], prepend=0)
    down = np.diff([row.bytes_down for row in run.rounds], prepend=0)
    axes.bar(rounds, up, color=BLUE, label="up")
    axes.bar(rounds, down, bottom=up, color=ORANGE, label="down")
    axes.set_ylim(0, 1.05 * max(1, (up + down).max()))
    axes.yaxis.set_major_formatter(lambda count, _: size(count))
    axes.grid(False, axis="x")
    _legend(axes)


def _parameters(axes: Axes, run: Run) -> None:
    rounds, dense = _by_round(axes, run), run.rounds[0].params_dense
    axes.axhline(dense, color=GREY, linewidth=1, label="dense")
    kept = [row.params_kept for row in run.rounds]
    axes.plot(rounds, kept, color=BLUE, marker=_marker(run), label="kept")
    axes.set_ylim(0, 1.05 * dense)
    axes.yaxis.set_major_formatter(lambda count, _: amount(count))
    _legend(axes)


def _by_round(axes: Axes, run: Run, offset: float = 0) -> list[int]:
    axes.set_xlabel("Round")
    figures.rounds_on_x(axes)
    _mark_cut(axes, None if run.cut_round is None else run.cut_round + offset)
    return [row.round for row in run.rounds]


def _mark_cut(axes: Axes, place: float | None) -> None:
    if place is not None:
        axes.axvline(place, color=INK, linestyle=":", linewidth=1.2, label="the cut")


def _marker(run: Run) -> str:
    return "o" if len(run.rounds) <= _MOST_MARKERS else ""


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2, borderpad=0)
