"""Share a budget of parameters between the groups, by what each one is measured to be worth."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedx_flower.pruning.graph import Call, watch_layers
from fedx_flower.pruning.masks import (
    AxisMasks,
    Scores,
    axis_masks,
    counts_at_quantile,
    keep_highest,
)
from fedx_flower.pruning.units import Group, Units

_MOST_VALUES = 2**26
"""Of the first layers' outputs, which are held so that later groups need not compute them again."""


@torch.no_grad()
def sensitivities(
    model: nn.Module, units: Units, scores: Scores, images: Tensor
) -> dict[str, float]:
    """Measure how far the logits move (RMS) when each group in turn loses its lower half."""
    halves = keep_highest(scores, counts_at_quantile(units, 0.5))
    intact, outputs = _first_outputs(model.eval(), images)
    found = {}
    for group in units.groups:
        moved = _masked(model, images, axis_masks([group], halves), deque(outputs)) - intact
        found[group.name] = moved.square().mean().sqrt().item()
    return found


def counts_within(
    units: Units, scores: Scores, sensitivity: dict[str, float], parameters: int
) -> dict[str, int]:
    """Narrow the groups, cheapest first, until at most `parameters` are left.

    A group's loss is its sensitivity over the share of its scores that it keeps. That grows
    steeply as a group empties, so none is wiped out, as they are under one global threshold.
    """
    kept_score = {
        name: np.cumsum(np.sort(values - values.min(initial=0))[::-1]) + 1e-30
        for name, values in scores.items()
    }
    counts = {group.name: group.size for group in units.groups}

    def price(group: Group) -> float:
        count, fewer, kept = (
            counts[group.name],
            _narrower(counts[group.name]),
            kept_score[group.name],
        )
        loss = sensitivity[group.name] * float(
            kept[-1] / kept[fewer - 1] - kept[-1] / kept[count - 1]
        )
        return loss / (left - units.count_parameters({**counts, group.name: fewer}))

    while (left := units.count_parameters(counts)) > parameters:
        cheapest = min((group for group in units.groups if counts[group.name] > 1), key=price)
        counts[cheapest.name] = _narrower(counts[cheapest.name])
    return counts


def _first_outputs(model: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and the outputs of as many layers as may be held."""
    outputs, values = [], 0

    def note(_key: str, layer: Call) -> Any:
        nonlocal values
        output = layer.run()
        if (values := values + output.numel()) <= _MOST_VALUES:
            outputs.append(output.clone())
        return output

    with watch_layers(model, note):
        return model(images), outputs


def _masked(model: nn.Module, images: Tensor, masks: AxisMasks, known: deque[Tensor]) -> Any:
    """Return the logits when no layer reads what is masked. Up to there, `known` holds."""

    def run(key: str, layer: Call) -> Any:
        if (keep := masks.get(key, {}).get(1)) is None:
            return known.popleft().clone() if known else layer.run()
        known.clear()
        weight = layer.weight.clone()
        weight[:, ~keep] = 0
        return layer.replace({layer.slot(1, "weight"): weight}).run()

    with watch_layers(model, run):
        return model(images)


def _narrower(count: int) -> int:
    """Step through multiples of 8, on which kernels are fastest, and one by one below 16."""
    return (count - 1) // 8 * 8 if count > 16 else count - 1
