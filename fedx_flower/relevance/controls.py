"""Scorers that look at no image."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from fedx_flower.pruning.masks import Scores
from fedx_flower.pruning.units import Group


def magnitude(
    model: nn.Module, groups: Sequence[Group], batches: Sequence[tuple[Tensor, Tensor]], seed: int
) -> Scores:
    """Score a unit by the L1 norm of its filters."""
    return {g.name: g.weights(model).double().abs().sum(1).numpy(force=True) for g in groups}


def random(
    model: nn.Module, groups: Sequence[Group], batches: Sequence[tuple[Tensor, Tensor]], seed: int
) -> Scores:
    """Score a unit by a seeded uniform number."""
    rng = np.random.default_rng(seed)
    return {group.name: rng.random(group.size) for group in groups}
