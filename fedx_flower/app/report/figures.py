"""What all plots share: their look, their axes, and names that are drawn as they are written."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from fedx_flower.app.report.words import one_line, size
from fedx_flower.run_files import SOFTWARE

BLUE, ORANGE, GREY, INK = "#1f6fb2", "#e08a1e", "#8a939c", "#22292f"
_FONT = "DejaVu Sans"
_TICKS = (
    (500, 900, 800, 950, 700, 980, 990, 1000, 200, 0, 600, 850, 300, 400, 100, 970, 930),
    *(range(0, 1000, step) for step in (50, 10, 5, 1)),
)
"""In thousandths, by how much each is wanted. A finer tier is used while ticks are too few."""
_STYLE = {
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 10,
    "svg.fonttype": "none",  # the browser has fonts for more scripts
    "svg.hashsalt": "fedx",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e7eaed",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.markersize": 4,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Plot:
    title: str
    svg: bytes


@contextmanager
def styled(text: str = "") -> Iterator[None]:
    """Draw in our style whatever the user's matplotlibrc says, in fonts that cover `text`."""
    fonts = {"font.family": [_FONT, *_more_fonts(text), "sans-serif"]}
    with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def as_svg(figure: Figure) -> bytes:
    return _saved(
        figure, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )


def as_png(figure: Figure) -> bytes:
    return _saved(figure, format="png", dpi=150, metadata={"Software": SOFTWARE})


def add_legend(parent: Figure | Axes, entries: Sequence[tuple[Artist, str]], **how: Any) -> None:
    # The texts are set afterwards: matplotlib may drop an entry that begins with an underscore.
    legend = parent.legend([handle for handle, _ in entries], ["-"] * len(entries), **how)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(one_line(label))


def rounds_on_x(axes: Axes) -> None:
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )


def bytes_on_x(axes: Axes, counts: Sequence[float]) -> None:
    """Make the axis logarithmic, and wide enough for these counts and for two labels."""
    low, high = np.log10(np.maximum(1, [min(counts), max(counts)]))
    margin = max(0.05 * (high - low), (0.6 - (high - low)) / 2)
    axes.set(xscale="log", xlim=(10 ** (low - margin), 10 ** (high + margin)))
    marks = (
        (1.0,)
        if high - low > 2
        else (1.0, 2.0, 5.0)
        if high - low > 0.8
        else (1.0, 2.0, 3.0, 5.0, 7.0)
    )
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=marks, numticks=20))
    axes.xaxis.set_major_formatter(lambda count, _: size(count))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def scores_on_y(axes: Axes, scores: list[float], most: int) -> None:
    """Give each halving of the error about the same height, so that good scores stay apart."""

    def height(score: Any) -> Any:
        return -np.log(np.maximum(1.02 - score, 1e-3))

    def score_at(level: Any) -> Any:
        return 1.02 - np.exp(-level)

    low, high = height(np.array([min(scores), max(scores)]))
    margin = max(0.06 * (high - low), 0.02)
    bottom, top = score_at(np.array([low - margin, high + margin]))
    axes.set_yscale("function", functions=(height, score_at))
    axes.set_ylim(bottom, top)
    ticks: list[float] = []
    for tier in _TICKS:
        for tick in [per_mille / 1000 for per_mille in tier] if len(ticks) < 4 else []:
            room = min((abs(height(tick) - height(other)) for other in ticks), default=np.inf)
            if bottom <= tick <= top and room > (high - low + 2 * margin) / most:
                ticks.append(tick)
    axes.set_yticks(sorted(ticks))
    shares_on_y(axes)


def shares_on_y(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")


def _saved(figure: Figure, **how: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, **how)
    return file.getvalue()


def _more_fonts(text: str) -> list[str]:
    """Name installed fonts that have the letters which the usual one lacks."""
    missing, names = {ord(c) for c in one_line(text) if not c.isascii()}, []
    fonts = font_manager.fontManager.ttflist if missing else []
    for font in sorted(fonts, key=lambda font: (font.name != _FONT, font.name, font.fname)):
        if (
            missing
            and (font.style, font.weight) == ("normal", 400)
            and "Last Resort" not in font.name
        ):
            with suppress(OSError, RuntimeError):
                if found := missing & FT2Font(font.fname).get_charmap().keys():
                    missing -= found
                    names.append(font.name)
    return names
