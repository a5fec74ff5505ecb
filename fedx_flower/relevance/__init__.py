"""What matters: scorers, each giving one score a unit."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedx_flower.errors import FedXError
from fedx_flower.pruning.masks import Scores
from fedx_flower.pruning.units import Group
from fedx_flower.relevance.controls import magnitude, random
from fedx_flower.relevance.ig import integrated_gradients
from fedx_flower.relevance.lrp import lrp

Scorer = Callable[
    [nn.Module, Sequence[Group], Sequence[tuple[Tensor, Tensor]], int], Mapping[str, Any]
]
"""From a model, its groups, the reference batches and a seed to each group's scores, by name."""

SCORERS: dict[str, Scorer] = {
    "lrp": lrp,
    "ig": integrated_gradients,
    "magnitude": magnitude,
    "random": random,
}


def score(
    scorer: Scorer,
    model: nn.Module,
    groups: Sequence[Group],
    batches: Sequence[tuple[Tensor, Tensor]],
    seed: int = 0,
) -> Scores:
    """Run a scorer on a copy of the model in eval mode, and check what it returns."""
    with torch.enable_grad():
        given = scorer(copy.deepcopy(model).eval(), groups, batches, seed)
    scores = {}
    for group in groups:
        if not isinstance(given, Mapping) or group.name not in given:
            raise FedXError(f"The scorer must return a dict with the key {group.name!r}.")
        values = given[group.name]
        values = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)
        if values.shape != (group.size,):
            raise FedXError(
                f"{group.name} has {group.size} units, and its scores have shape {values.shape}."
            )
        if not np.isfinite(values).all():
            raise FedXError(f"The scores of {group.name} are not finite, so no cut was made.")
        scores[group.name] = values
    return scores
