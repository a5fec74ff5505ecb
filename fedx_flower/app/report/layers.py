"""What each layer kept, from whichever file of the run folder tells."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fedx_flower.app.report.cut_file import Group
from fedx_flower.app.report.reading import Record, reading
from fedx_flower.app.report.run import Run
from fedx_flower.inference.model_file import read_metadata
from fedx_flower.run_files import MODEL

_STEPS = 32


@dataclass(frozen=True)
class Layer:
    name: str
    kept: int
    size: int | None = None
    relevance_kept: float | None = None
    outlines: tuple[str, ...] = ()
    """The kept and the cut units' scores, falling, as SVG paths in a box of 200 by 20."""


class _ModelMetadata(Record):
    kept_units: dict[str, list[int]] = Field(default={})


def layers_of(run: Run) -> list[Layer]:
    if run.summary and run.summary.kept_weights:
        return [Layer(name, *counts) for name, counts in run.summary.kept_weights.items()]
    if groups := run.cut_file.groups:
        return [_layer(name, group) for name, group in groups.items()]
    if not (file := run.path / MODEL).exists():
        return []
    with reading(file):
        about = _ModelMetadata.model_validate(read_metadata(file))
    return [Layer(name, len(kept)) for name, kept in about.kept_units.items()]


def _layer(name: str, group: Group) -> Layer:
    scores = np.abs(group.relevance)
    if not scores.any():
        return Layer(name, len(group.kept), group.size)
    heights = 20 * scores / scores.max()
    kept, cut = heights[group.kept], np.delete(heights, group.kept)
    edge = 200 * len(kept) / group.size
    outlines = _outline(kept.tolist(), 0, edge), _outline(cut.tolist(), edge, 200)
    return Layer(name, len(kept), group.size, kept.sum() / heights.sum(), outlines)


def _outline(heights: list[float], left: float, right: float) -> str:
    if not heights:
        return ""
    parts = np.array_split(sorted(heights, reverse=True), min(len(heights), _STEPS))
    ends = left + (right - left) * np.cumsum([len(part) for part in parts]) / len(heights)
    steps = (
        f"V{20 - max(part.mean(), 0.5):.1f}H{end:.1f}"
        for part, end in zip(parts, ends, strict=True)
    )
    return f"M{left:.1f} 20{''.join(steps)}V20Z"
