"""The strategy that the four baselines share: FedX's rounds, with parcels in place of frames."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from fedx_flower.baselines.client import Lesson, Trainee
from fedx_flower.baselines.parcel import Packer, Parcel
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.rounds import SparseCoordinator
from fedx_flower.baselines.schedule import Schedule
from fedx_flower.baselines.support import Support, prunable, size_of
from fedx_flower.errors import FedXError
from fedx_flower.federation.base import FramedStrategy, Judge
from fedx_flower.federation.coordinator import Coordinator
from fedx_flower.federation.options import LOSSLESS, Options
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.federation.reference import Reference
from fedx_flower.federation.replies import Reply
from fedx_flower.wire.snapshot import Snapshot, Tensors


@dataclass(frozen=True)
class Setup:
    """What a baseline is told about its run."""

    model: nn.Module
    """With the start weights, which each client must have too."""
    rate: float
    """The share of the model's parameters to remove."""
    rate_is_of_weights: bool = False
    """Count only the weights that can be pruned."""
    schedule: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Schedule`, in place of the method's own."""
    seed: int = 0
    pretrained: bool = False
    client_of: Callable[[int], int] = int
    """Gives a node a number that outlasts a restart."""
    rehearsal: Callable[[int], Lesson] | None = None
    """The server's own images, for each round of a first stage."""
    reference: Reference = ()
    """Labelled batches, used only to check suspect updates."""


class Baseline(FramedStrategy):
    """A subclass gives both halves of its method. Clients call `take_part` with its `train`.

    The other arguments are those of `FedX`.

    Attributes:
        support: The weights of the global model that stay.
    """

    usual_schedule: ClassVar[dict[str, float]]
    schedule: Schedule

    def __init__(
        self,
        setup: Setup,
        *,
        strategy: Strategy | None = None,
        quorum: float = 0.5,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **fedavg: Any,
    ) -> None:
        self.setup, model = setup, setup.model
        self.packer = Packer(from_state_dict(model.state_dict()), prunable(model))
        self.support = Support.full(self.packer.shapes)
        self._masked = lru_cache(maxsize=1)(_masked)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        share = 1 if setup.rate_is_of_weights else size_of(self.packer.shapes) / parameters
        if setup.rate >= share:
            raise FedXError(
                f"A rate of {setup.rate:g} is out of reach: {share:.1%} of this model's "
                "parameters are weights of convolutions and linear layers."
            )
        self._density = 1 - setup.rate / share
        options = Options(
            rate=0,
            ratio=LOSSLESS,
            seed=setup.seed,
            start_is_shared=True,
            quorum=quorum,
            checkpoint=checkpoint,
            resume=resume,
        )
        fedavg = fedavg if strategy else {"fraction_evaluate": 0.0} | fedavg
        super().__init__(model, setup.reference, options, strategy, fedavg)
        if self.fraction_evaluate or not self._averages:
            raise FedXError("A baseline aggregates by its own rule, and clients do not evaluate.")

    @staticmethod
    @abstractmethod
    def train(trainee: Trainee, orders: Mapping[str, Any], state: RecordDict) -> Parcel:
        """The client's half."""

    @abstractmethod
    def begin(self, start: Tensors) -> Tensors:
        """Choose the first mask, and return the first model."""

    @abstractmethod
    def orders(self, number: int) -> dict[str, Any]:
        """Return what clients are told in a round."""

    @abstractmethod
    def combine(self, pool: Pool, number: int) -> Tensors:
        """Choose the next mask, and return the next model."""

    def support_for(self, node: int) -> Support:
        return self.support

    def take(self, pool: Pool, reply: Reply, parcel: Parcel) -> None:
        pool.add(parcel, reply.weight)

    def has_rewound(self, reply: Reply, parcel: Parcel) -> bool:
        """Tell whether the client trained `parcel` from the start model, not the global one."""
        return False

    def state(self) -> dict[str, Any]:
        return {"mask": self.support.bits}

    def restore(self, state: dict[str, Any]) -> None:
        self.support = Support.from_bits(state["mask"], self.packer.shapes)

    @property
    def snapshot(self) -> Snapshot:
        """The global model, with zeros for the weights that no client is sent."""
        return self._masked(self._run.snapshot, self.support)

    @property
    def kept_sizes(self) -> dict[str, int]:
        return super().kept_sizes | self.support.counts

    def findings(self, judge: Judge) -> dict[str, Any]:
        counts, masks = self.support.counts, self.support.masks
        return {"kept_weights": {key: [counts[key], mask.size] for key, mask in masks.items()}}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config.update(self.orders(len(self.trained_rounds) + 1))
        return super().configure_train(server_round, arrays, config, grid)

    def _new_run(self, rounds: int | None) -> Coordinator:
        timing = self.usual_schedule | dict(self.setup.schedule)
        self.schedule = Schedule(self._density, rounds or 1, **timing)
        self._plan.settings |= asdict(self.schedule) | {"method": type(self).__name__}
        return SparseCoordinator(self._plan, rounds, self)


def _masked(model: Snapshot, support: Support) -> Snapshot:
    return Snapshot.dense(support.apply(model.tensors))
