"""A round's uploads, summed as they arrive."""

import numpy as np

from fedx_flower.baselines.parcel import Parcel
from fedx_flower.baselines.support import Support
from fedx_flower.federation.aggregate import cast_to
from fedx_flower.wire.snapshot import Tensors

Ticket = tuple[Support, bytes]
"""A client's own mask, and its latest model as a parcel."""


class Pool:
    """Averages each weight over the clients that hold it. One that nobody holds stays as it was."""

    def __init__(self, old: Tensors) -> None:
        self._old = old
        self._sums = {key: np.zeros(tensor.shape) for key, tensor in old.items()}
        self._shares = {key: np.zeros(tensor.shape) for key, tensor in old.items()}
        self.importance: Tensors = {}
        """The weighted sum of the clients'."""
        self.tickets: dict[int, Ticket] = {}
        """LotteryFL's, by client. They count only if the round reaches its quorum."""

    def add(self, parcel: Parcel, weight: float) -> None:
        masks = parcel.support.masks if parcel.support else {}
        for key, total in self._sums.items():
            share = masks.get(key, True) * np.float64(weight)
            total += parcel.tensors[key] * share
            self._shares[key] += share
        for key, values in parcel.importance.items():
            self.importance[key] = self.importance.get(key, 0) + values * np.float64(weight)

    def mean(self) -> Tensors:
        means = {}
        for key, old in self._old.items():
            mean, shares = old.astype(np.float64), self._shares[key]
            np.divide(self._sums[key], shares, out=mean, where=shares > 0)
            means[key] = cast_to(mean, old.dtype)
        return means

    def union(self, like: Support) -> Support:
        """Return the weights that any client holds."""
        return Support({key: self._shares[key] > 0 for key in like.masks})
