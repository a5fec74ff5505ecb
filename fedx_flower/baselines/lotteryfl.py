"""LotteryFL (Li et al. 2020): each client looks for a lottery ticket of its own."""

import math
import statistics
from collections.abc import Mapping
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from flwr.app import RecordDict

from fedx_flower.baselines.base import Baseline
from fedx_flower.baselines.client import Trainee
from fedx_flower.baselines.parcel import Parcel, standing_alone
from fedx_flower.baselines.pool import Pool, Ticket
from fedx_flower.baselines.support import Support
from fedx_flower.federation.base import Judge
from fedx_flower.federation.replies import Reply
from fedx_flower.wire.snapshot import Tensors

LEAST_SKILL = 1 / 9
"""To prune. With ten classes, this is an accuracy of 0.2."""


class LotteryFL(Baseline):
    """`support` is the union of the masks of the clients that have trained."""

    usual_schedule: ClassVar = {"every": 0.0, "until": 0.4}
    _tickets: dict[int, Ticket]

    def begin(self, start: Tensors) -> Tensors:
        self._tickets, self.support = {}, Support.full(self.packer.shapes)
        return start

    def orders(self, number: int) -> dict[str, Any]:
        schedule = self.schedule
        due = schedule.adjustments
        # A client that the gate has held back prunes later, with too few rounds left to rewind.
        keep = 1.0 if number % due.step else schedule.density ** (1 / len(due))
        return {"keep": keep, "density": schedule.density, "rewind": number <= due[-1] + due.step}

    @staticmethod
    def train(trainee: Trainee, orders: Mapping[str, Any], state: RecordDict) -> Parcel:
        support = trainee.support
        counts = {
            key: max(
                math.floor(orders["keep"] * support.counts[key]),
                math.ceil(orders["density"] * mask.size),
            )
            for key, mask in support.masks.items()
        }
        shrinks = any(counts[key] < count for key, count in support.counts.items())
        if shrinks and trainee.lesson.skill() > LEAST_SKILL:
            support = support.largest(trainee.tensors, counts)
            if orders["rewind"]:
                trainee.load(trainee.lesson.start())
            trainee.restrict(support)
        trainee.train()
        return Parcel(trainee.tensors, support)

    def support_for(self, node: int) -> Support:
        ticket = self._tickets.get(self.setup.client_of(node))
        return ticket[0] if ticket else Support.full(self.packer.shapes)

    def take(self, pool: Pool, reply: Reply, parcel: Parcel) -> None:
        pool.add(parcel, 1)
        pool.tickets[self.setup.client_of(reply.node)] = (
            parcel.support or self.support_for(reply.node),
            standing_alone(reply.frame or b"", parcel.support),
        )

    def has_rewound(self, reply: Reply, parcel: Parcel) -> bool:
        held = self.support_for(reply.node)
        has_pruned = (parcel.support or held).digest != held.digest
        return has_pruned and self.orders(len(self.trained_rounds) + 1)["rewind"]

    def combine(self, pool: Pool, number: int) -> Tensors:
        self._keep(self._tickets | pool.tickets)
        return pool.mean()

    def state(self) -> dict[str, Any]:
        return {"tickets": {client: blob for client, (_, blob) in self._tickets.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        full = Support.full(self.packer.shapes)
        blobs = state["tickets"].items()
        self._keep({c: (self.packer.unpack(blob, None).support or full, blob) for c, blob in blobs})

    def findings(self, judge: Judge) -> dict[str, Any]:
        scores = judge(self.clients, self.model_of)
        return super().findings(judge) | scores | {"personal_density": self.personal_density}

    @property
    def clients(self) -> list[int]:
        """Those that have trained."""
        return sorted(self._tickets)

    @property
    def personal_density(self) -> float:
        """The mean over the clients."""
        return statistics.mean(support.density for support, _ in self._tickets.values())

    def model_of(self, client: int) -> Tensors:
        """Return a client's own model, after its latest training."""
        return self.packer.unpack(self._tickets[client][1], None).tensors

    def _keep(self, tickets: dict[int, Ticket]) -> None:
        self._tickets, masks = tickets, [support.masks for support, _ in tickets.values()]
        self.support = Support(
            {key: reduce(np.logical_or, (each[key] for each in masks)) for key in masks[0]}
        )
