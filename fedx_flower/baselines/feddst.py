"""FedDST (Bibikar et al. 2022): a sparse model from the start, whose mask clients move."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from flwr.app import RecordDict

from fedx_flower.baselines.base import Baseline
from fedx_flower.baselines.client import Trainee
from fedx_flower.baselines.parcel import Parcel
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.support import Support, erk_counts, highest
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.wire.snapshot import Tensors


class FedDST(Baseline):
    usual_schedule: ClassVar = {"every": 0.025, "until": 0.5, "share": 0.05}

    def begin(self, start: Tensors) -> Tensors:
        shapes = self.packer.shapes
        self.support = Support.full(shapes).largest(
            start, erk_counts(shapes, self.schedule.density)
        )
        return start

    def orders(self, number: int) -> dict[str, Any]:
        schedule = self.schedule
        decay = (1 + math.cos(math.pi * number / (schedule.adjustments[-1] + 1))) / 2
        return {"swap": schedule.share * decay * (number in schedule.adjustments)}

    @staticmethod
    def train(trainee: Trainee, orders: Mapping[str, Any], state: RecordDict) -> Parcel:
        steps = itertools.count(1)

        def step_and_swap(step: Callable[[], object]) -> None:
            step()
            # Half-way, so that the new weights are trained before the server judges them.
            if orders["swap"] and next(steps) == -(-trainee.lesson.steps // 2):
                trainee.zero_pruned()
                gradients = from_state_dict(trainee.gradients)
                trainee.restrict(swap(trainee.support, trainee.tensors, gradients, orders["swap"]))

        trainee.train(step_and_swap)
        return Parcel(trainee.tensors, trainee.support)

    def combine(self, pool: Pool, number: int) -> Tensors:
        mean = pool.mean()
        self.support = pool.union(self.support).largest(mean, self.support.counts)
        return self.support.apply(mean)


def swap(support: Support, weights: Tensors, gradients: Tensors, share: float) -> Support:
    """In each layer, trade the smallest weights for the pruned ones with the largest gradients."""
    masks = {}
    for key, mask in support.masks.items():
        alive = support.counts[key]
        moved = min(round(share * alive), mask.size - alive)
        kept = highest(np.abs(weights[key]), alive - moved, mask)
        masks[key] = kept | highest(np.abs(gradients[key]), moved, ~mask)
    return Support(masks)
