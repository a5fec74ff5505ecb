"""Which filters can only be cut together, and which not at all."""

import torch
from torch import Tensor

FIXED = 0
"""The id of places that belong to no filter, or to none that can be cut."""


class Ties:
    """A union-find over filters' ids. A set of tied filters is a unit, named by its lowest id."""

    def __init__(self) -> None:
        self._parents = [FIXED]
        self._blockers: dict[int, str] = {FIXED: "is combined with channels that cannot be cut"}
        self._mixers: dict[int, str] = {}

    def new(self, count: int) -> Tensor:
        ids = range(len(self._parents), len(self._parents) + count)
        self._parents += ids
        return torch.tensor(ids, dtype=torch.int32)

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        """Tie the ids that meet when two tensors are broadcast, and return one for each place."""
        low, high = first.minimum(second), first.maximum(second)
        self.block(high[low == FIXED], self._blockers[FIXED])
        for a, b in set(zip(low[low != FIXED].tolist(), high[low != FIXED].tolist(), strict=True)):
            a, b = self._root(a), self._root(b)
            self._parents[max(a, b)] = min(a, b)
        return high

    def mix(self, ids: Tensor, dims: list[int], reason: str) -> Tensor:
        """Tie the ids along axes whose places affect each other. The result is 1 long on those."""
        if all(ids.shape[dim] == 1 for dim in dims):
            return ids
        last = ids.amax(dims, keepdim=True)
        self._mixers = dict.fromkeys(ids[ids != last].tolist(), reason) | self._mixers
        self.join(last, ids)
        return last

    def block(self, ids: Tensor, reason: str) -> None:
        for member in ids.unique().tolist():
            self._blockers.setdefault(member, reason)

    def units(self) -> Tensor:
        """Return each id's unit."""
        return torch.tensor([self._root(member) for member in range(len(self._parents))])

    def blockers(self) -> dict[int, str]:
        """Return the first reason that was found against each unit that has one."""
        return self._by_unit(self._blockers)

    def mixers(self) -> dict[int, str]:
        """Return the first operation that mixed each unit's filters."""
        return self._by_unit(dict(sorted(self._mixers.items())))

    def _by_unit(self, reasons: dict[int, str]) -> dict[int, str]:
        return {self._root(member): reason for member, reason in reversed(reasons.items())}

    def _root(self, member: int) -> int:
        while (parent := self._parents[member]) != member:
            self._parents[member] = member = self._parents[parent]
        return member
