"""FedDIP (Long et al. 2023): gradual pruning, with error feedback and a growing penalty."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from flwr.app import RecordDict

from fedx_flower.baselines.base import Baseline
from fedx_flower.baselines.client import Trainee
from fedx_flower.baselines.parcel import Parcel
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.schedule import Schedule
from fedx_flower.baselines.support import Support, erk_counts, highest
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.wire.snapshot import Tensors

FIRST_DENSITY = 0.5
PENALTIES = [0.0, *np.linspace(5e-4, 1e-3, 19).tolist()]


class FedDIP(Baseline):
    usual_schedule: ClassVar = {"every": 0.005, "until": 0.6}

    def begin(self, start: Tensors) -> Tensors:
        shapes, rng = self.packer.shapes, np.random.default_rng(self.setup.seed)
        scores = start  # a random mask would throw half of the pretraining away
        if not self.setup.pretrained:
            scores = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
        counts = erk_counts(shapes, density_after(0, self.schedule))
        self.support = Support.full(shapes).largest(scores, counts)
        return start

    def orders(self, number: int) -> dict[str, Any]:
        return {"penalty": PENALTIES[len(PENALTIES) * (number - 1) // self.schedule.rounds]}

    @staticmethod
    def train(trainee: Trainee, orders: Mapping[str, Any], state: RecordDict) -> Parcel:
        dense = {key: weight.detach().clone() for key, weight in trainee.weights.items()}

        def step_the_dense_copy(step: Callable[[], object]) -> None:
            for key, gradient in trainee.gradients.items():
                weight = trainee.weights[key]
                gradient.addcmul_(weight, orders["penalty"] / weight.norm().clamp(min=1e-12))
                weight.copy_(dense[key])
            step()
            for key, weight in trainee.weights.items():
                dense[key].copy_(weight)

        trainee.train(step_the_dense_copy)
        return Parcel(trainee.tensors | from_state_dict(dense), None)

    def combine(self, pool: Pool, number: int) -> Tensors:
        mean = pool.mean()
        if number in self.schedule.adjustments:
            sizes = np.abs(self.support.flat(mean))
            count = round(density_after(number, self.schedule) * len(sizes))
            *_, classifier = self.support.masks.values()
            if self.setup.pretrained and classifier.size < count / 2:
                sizes[-classifier.size :] = np.inf  # its new weights are small, and would all go
            self.support = Support.from_flat(highest(sizes, count), self.packer.shapes)
        return self.support.apply(mean)


def density_after(number: int, schedule: Schedule) -> float:
    """Fall along a cubic, as in Zhu and Gupta 2017."""
    last = schedule.density
    return last + max(0, FIRST_DENSITY - last) * (1 - schedule.progress(number)) ** 3
