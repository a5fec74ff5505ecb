"""PruneFL (Jiang et al. 2022): keep the weights that buy the most progress for their cost."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from flwr.app import RecordDict
from numpy.typing import NDArray

from fedx_flower.baselines.base import Baseline
from fedx_flower.baselines.client import Lesson, Trainee
from fedx_flower.baselines.parcel import Parcel
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.support import Support, highest, size_of
from fedx_flower.federation.payload import from_state_dict, to_record, to_tensors
from fedx_flower.wire.snapshot import Tensors

LEAST_SKILL = 1 / 18
"""To prune in the first stage. With ten classes, this is 1.5 times the accuracy of guessing."""
FIRST_STAGE_SHARE = 0.3
_CALM_CHANGE, _CALM_ROUNDS = 0.1, 5
_SUMS = "prunefl.importance"


class PruneFL(Baseline):
    usual_schedule: ClassVar = {"every": 0.4, "until": 0.4, "share": 0.1}

    def begin(self, start: Tensors) -> Tensors:
        self.support = Support.full(self.packer.shapes)
        return self._first_stage(start, self.setup.rehearsal) if self.setup.rehearsal else start

    def orders(self, number: int) -> dict[str, Any]:
        adjustments = self.schedule.adjustments
        return {"measure": number <= adjustments[-1], "report": number in adjustments}

    @staticmethod
    def train(trainee: Trainee, orders: Mapping[str, Any], state: RecordDict) -> Parcel:
        before = to_tensors(state.array_records.pop(_SUMS)) if _SUMS in state else {}
        sums = {}
        if orders["measure"]:
            sums = {key: new + before.get(key, 0) for key, new in _measure(trainee).items()}
        else:
            trainee.train()
        if sums and not orders["report"]:
            state[_SUMS], sums = to_record(sums), {}
        return Parcel(trainee.tensors, trainee.support, sums)

    def combine(self, pool: Pool, number: int) -> Tensors:
        mean, schedule = pool.mean(), self.schedule
        if pool.importance:
            share = schedule.share * 0.5 ** (number / schedule.rounds)
            cap = 1 - (1 - schedule.density) * schedule.progress(number)
            self.support = adjust(self.support, mean, pool.importance, share, schedule.density, cap)
        return self.support.apply(mean)

    def _first_stage(self, tensors: Tensors, rehearsal: Callable[[int], Lesson]) -> Tensors:
        """Train and prune on the server's images, for at most as many rounds as the run has."""
        calm, has_learnt = 0, False
        for number in range(1, self.schedule.rounds + 1):
            trainee = Trainee(rehearsal(number), tensors, old := self.support)
            importance = _measure(trainee)
            tensors = trainee.tensors
            if has_learnt := has_learnt or trainee.lesson.skill() > LEAST_SKILL:
                floor = self.schedule.density
                self.support = adjust(old, tensors, importance, FIRST_STAGE_SHARE, floor, 1)
                change = abs(self.support.density / old.density - 1)
                if (calm := calm + 1 if change <= _CALM_CHANGE else 0) == _CALM_ROUNDS:
                    break
        return self.support.apply(tensors)


def adjust(
    support: Support, weights: Tensors, importance: Tensors, share: float, floor: float, cap: float
) -> Support:
    """Protect each layer's largest weights, and add the most important of all others.

    Args:
        share: Of the surviving weights, those that are not protected.
        floor, cap: The limits of the density.
    """
    keep = (1 - share) * min(1, cap / support.density)
    safe = support.largest(weights, {key: int(keep * n) for key, n in support.counts.items()})
    flags, gains = safe.flat(safe.masks), safe.flat(importance)
    protected, size = int(flags.sum()), size_of(support.shapes)
    wanted = protected + worth_taking(np.sort(gains[~flags])[::-1], gains[flags].sum(), protected)
    count = min(max(wanted, round(floor * size)), round(cap * size))
    return Support.from_flat(flags | highest(gains, count - protected, ~flags), support.shapes)


def worth_taking(gains: NDArray[Any], gain: float, cost: float) -> int:
    """Count the candidates, best first and each of cost 1, that raise `gain` / `cost`."""
    before = gain + np.cumsum(gains, dtype=np.float64) - gains
    return int(np.count_nonzero(gains * (cost + np.arange(len(gains))) >= before))


def _measure(trainee: Trainee) -> Tensors:
    """Train, and return each weight's sum of squared gradients."""
    sums = {key: torch.zeros_like(weight) for key, weight in trainee.weights.items()}

    def add_up(step: Callable[[], object]) -> None:
        for key, gradient in trainee.gradients.items():
            sums[key].addcmul_(gradient, gradient)
        step()

    trainee.train(add_up)
    return from_state_dict(sums)
