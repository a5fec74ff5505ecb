"""The units that can be cut, and every tensor axis that each one runs along."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis of a state-dict entry: 0 where units are made, 1 where the next layer reads them."""

    key: str
    dim: int
    length: int
    places: NDArray[np.int64]
    """One row a unit. Other groups may own the places that are not listed."""


@dataclass(frozen=True, eq=False)
class Group:
    """Filters, neurons or heads that lie in the same tensors, and so compete with each other.

    A unit goes from all of those tensors or from none.
    """

    name: str
    size: int
    axes: list[Axis] = field(default_factory=list)

    def weights(self, model: nn.Module) -> Tensor:
        """Return one row a unit, with all the weights that make it in any layer."""
        state = model.state_dict()
        makers = [axis for axis in self.axes if axis.dim == 0 and state[axis.key].ndim > 1]
        return torch.cat([state[axis.key][axis.places].flatten(1) for axis in makers], dim=1)


@dataclass(frozen=True)
class Units:
    groups: list[Group]
    whole: dict[str, str]
    """The layers that cannot be cut, each with the reason."""
    parameters: dict[str, tuple[int, ...]]
    layers: dict[str, str | None] = field(default_factory=dict)
    """The weights that can be refitted, each with the running mean of the BatchNorm after it."""

    def count_parameters(self, kept: dict[str, int]) -> int:
        """Count the parameters left when each named group keeps that many units."""
        cut = [group.size - kept.get(group.name, group.size) for group in self.groups]
        terms = np.array([*cut, 1])
        return int(terms @ self._form @ terms)

    @cached_property
    def _form(self) -> NDArray[np.int64]:
        """A tensor's first two lengths fall linearly with the cuts, so the count is quadratic."""
        widths: dict[tuple[str, int], NDArray[np.int64]] = defaultdict(
            lambda: np.zeros(len(self.groups) + 1, np.int64)
        )
        for index, group in enumerate(self.groups):
            for axis in group.axes:
                widths[axis.key, axis.dim][index] = -axis.places.shape[1]
        form = np.zeros((len(self.groups) + 1,) * 2, np.int64)
        for key, shape in self.parameters.items():
            rows, columns = widths[key, 0], widths[key, 1]
            rows[-1], columns[-1] = (*shape, 1, 1)[:2]
            form += np.outer(rows, columns) * math.prod(shape[2:])
        return form

    def describe_whole(self, but: str = "") -> list[str]:
        """Say what stays whole and why, a sentence for each reason other than `but`."""
        names = defaultdict(list)
        for name, reason in self.whole.items():
            names[reason].append(name)
        return [
            f"{', '.join(some)} {'stay whole: each' if some[1:] else 'stays whole: it'} {reason}."
            for reason, some in names.items()
            if reason != but
        ]
