"""From clients' models to the next global one: our own mean, or another strategy's rule."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.federation.replies import Reply
from fedx_flower.wire.lossy import STATISTICS
from fedx_flower.wire.snapshot import Snapshot, Tensors, kept_values


@dataclass(frozen=True)
class Rule:
    """Another strategy's way to aggregate. It sees full-size tensors."""

    given: Tensors
    """The model that the strategy believes the clients to have trained from."""
    apply: Callable[[list[tuple[Reply, Tensors]], list[Reply]], Tensors | None]
    """Takes the good replies with their models, and the failures."""


class WeightedMean:
    """A running mean, so that only one client's model is decoded at a time."""

    def __init__(self, base: Snapshot) -> None:
        self._dtypes = {key: tensor.dtype for key, tensor in base.tensors.items()}
        self._sums = {key: np.zeros(tensor.shape) for key, tensor in base.tensors.items()}
        self._weight = 0.0

    def add(self, reply: Reply, tensors: Tensors) -> None:
        for key, total in self._sums.items():
            total += np.multiply(tensors[key], reply.weight, dtype=np.float64)
        self._weight += reply.weight

    def result(self, failures: list[Reply]) -> Tensors:
        return {
            key: cast_to(self._sums[key] / self._weight, to) for key, to in self._dtypes.items()
        }

    def preview_with(self, reply: Reply, tensors: Tensors) -> Tensors:
        """Return the mean that adding `reply`, with the model `tensors`, would give."""
        trial = copy.deepcopy(self)
        trial.add(reply, tensors)
        return trial.result([])


class ByRule:
    """Hands a rule each client's change, laid on the model that the rule was given.

    That model includes what frames have left out so far, which is so counted only once.
    """

    def __init__(self, base: Snapshot, rule: Rule) -> None:
        self._base, self._full, self._rule = base, base.full(), rule
        self._models: list[tuple[Reply, Tensors]] = []

    def add(self, reply: Reply, tensors: Tensors) -> None:
        trained = Snapshot(self._base.layout, tensors).full()
        self._models.append((reply, _moved(self._rule.given, self._full, trained)))

    def result(self, failures: list[Reply]) -> Tensors | None:
        if (result := self._rule.apply(self._models, failures)) is None:
            return None
        layout = self._base.layout
        given = kept_values(layout, self._rule.given, slim=False)
        result = {k: cast_to(t, layout[k].dtype) if k in layout else t for k, t in result.items()}
        return _moved(self._base.tensors, given, kept_values(layout, result, slim=False))


@dataclass
class Steadier:
    """Keeps part of BatchNorm's old statistics, as a round's few clients see a skewed sample.

    Old statistics describe old weights, so they count only in so far as training has slowed.
    """

    share: float
    """Of the nodes, those that train in a round."""
    peak: float = 0
    """The norm of the largest change to the weights so far."""

    def blend(self, old: Tensors, new: Tensors) -> Tensors:
        statistics = [key for key in new if key.endswith(STATISTICS)]
        if self.share >= 1 or not statistics:
            return new
        change = _norm(_change(old[k], new[k]) for k in new if new[k].ndim > 1)
        self.peak = max(self.peak, change)
        kept = min(1 - self.share, 0.5) * (1 - change / (self.peak or 1))
        return new | {key: (1 - kept) * new[key] + kept * old[key] for key in statistics}


def clipped(base: Tensors, trained: Tensors, norm: float) -> Tensors:
    """Return `trained`, drawn towards `base` until the change has at most this norm."""
    # Flower's mods leave counters as they are, so these would use up the norm a second time.
    changes = {
        key: _change(old, trained[key]) for key, old in base.items() if old.dtype.kind == "f"
    }
    if (found := _norm(changes.values())) <= norm:
        return trained
    shorter = {key: base[key] + change * (norm / found) for key, change in changes.items()}
    return trained | {key: cast_to(tensor, base[key].dtype) for key, tensor in shorter.items()}


def _change(old: NDArray[Any], new: NDArray[Any]) -> NDArray[np.float64]:
    """Return `new` - `old`, which is zero for a constant even if that is infinite."""
    change = np.zeros(old.shape)
    np.subtract(new, old, out=change, where=new != old, dtype=np.float64)
    return change


def _norm(tensors: Iterable[NDArray[Any]]) -> float:
    return math.sqrt(sum(np.square(tensor).sum() for tensor in tensors))


def _moved(model: Tensors, start: Tensors, end: Tensors) -> Tensors:
    """Return `model` + `end` - `start`."""
    return {
        key: cast_to(end[key] + _change(start[key], tensor), tensor.dtype)
        for key, tensor in model.items()
    }


def cast_to(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Integer buffers are rounded to the nearest."""
    return np.asarray(values if dtype.kind == "f" else np.rint(values), dtype)
