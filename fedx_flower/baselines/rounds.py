"""Where a baseline's rounds differ from FedX's: nodes hold masks, and models travel whole."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fedx_flower.baselines.parcel import Packer, Parcel
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.support import Support
from fedx_flower.federation.aggregate import Rule
from fedx_flower.federation.coordinator import Collector, Coordinator
from fedx_flower.federation.link import Frames, Link
from fedx_flower.federation.plan import Plan
from fedx_flower.federation.replies import Reply, check_values
from fedx_flower.wire.snapshot import Snapshot, Tensors

if TYPE_CHECKING:
    from fedx_flower.baselines.base import Baseline


class SparseLink(Link):
    """Sends each node the weights under its mask, and the mask if the node lacks it."""

    packer: Packer
    support_for: Callable[[int], Support]
    _made: dict[tuple[bytes, bool], bytes]

    def connect(self, packer: Packer, support_for: Callable[[int], Support]) -> None:
        """Come before each round's frames."""
        self.packer, self.support_for, self._made = packer, support_for, {}

    def read(self, reply: Reply) -> Parcel:
        parcel = self.packer.unpack(reply.frame or b"", self.support_for(reply.node))
        if parcel.support:
            self._held[reply.node] = parcel.support.digest
        return parcel

    def _frame_for(self, node: int) -> tuple[bytes | None, bool]:
        support, held = self.support_for(node), self._held[node]
        if (key := (support.digest, held == support.digest)) not in self._made:
            self._made[key] = self.packer.pack(Parcel(self.history.current.tensors, support), held)
        return self._made[key], True

    def _digest_for(self, node: int) -> bytes:
        return self.support_for(node).digest


class SparseCoordinator(Coordinator):
    link_kind = SparseLink

    def __init__(self, plan: Plan, rounds: int | None, method: "Baseline") -> None:
        super().__init__(plan, rounds)
        self._method = method

    @property
    def link(self) -> SparseLink:
        return cast(SparseLink, super().link)

    def begin(self, tensors: Tensors, share: float, *, evaluates: bool) -> None:
        super().begin(tensors, share, evaluates=evaluates)
        self._publish(Snapshot(self.snapshot.layout, self._method.begin(tensors)))

    def ask_to_train(self, nodes: list[int], offline: list[int], *, evaluates: bool) -> Frames:
        self.link.connect(self._method.packer, self._method.support_for)
        return super().ask_to_train(nodes, offline, evaluates=evaluates)

    def save(self) -> None:
        self.notes["method"] = self._method.state()
        super().save()

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._method.restore(self.notes["method"])

    def _pool(self, rule: Rule | None) -> Collector:
        old = self.snapshot.tensors
        pool = Pool(old)

        def take(reply: Reply) -> Tensors:
            parcel = self.link.read(reply)
            check_values(parcel.tensors, old, "Its")
            check_values(parcel.importance, old, "Its importance of")
            self._method.take(pool, reply, parcel)
            return self._apply_training(reply, parcel)

        return take, lambda failures: self._method.combine(pool, len(self.trained) + 1)

    def _decode(self, reply: Reply) -> Tensors:
        return self._apply_training(reply, self.link.read(reply))

    def _apply_training(self, reply: Reply, parcel: Parcel) -> Tensors:
        """Return the global model plus what training changed, without masking or rewinding."""
        old, tensors = self.snapshot.tensors, dict(parcel.tensors)
        if self._method.has_rewound(reply, parcel):
            start = self._method.packer.start
            weights = [key for key in old if key in self._plan.parameters]
            tensors |= {key: old[key] + (tensors[key] - start[key]) for key in weights}
        masks = parcel.support.masks if parcel.support else {}
        return tensors | {key: np.where(masks[key], tensors[key], old[key]) for key in masks}
