"""A trial cut, which shows whether the model's own code copes with fewer units.

A graph cannot tell a size that is read from a tensor from one that is written out.
"""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedx_flower.pruning.flow import Flow, varying_dims
from fedx_flower.pruning.graph import Call, Graph, trace
from fedx_flower.pruning.masks import axis_masks
from fedx_flower.pruning.ops import Op
from fedx_flower.pruning.slim import resize
from fedx_flower.pruning.units import Group

_TAKE_SIZES = (Op.LAYOUT, Op.LAYER, Op.NORMALISE)


@dataclass
class Trial:
    model: nn.Module
    example: Tensor
    graph: Graph
    flow: Flow
    candidates: dict[Group, list[int]]
    """Each with the ids of its units."""

    def passing(self) -> list[Group]:
        """Return the groups that can be cut together, halving any set of them that fails."""
        passed: list[Group] = []
        waiting = [list(self.candidates)] if self.candidates else []
        while waiting:
            groups = waiting.pop()
            if self._passes(passed + groups):
                passed += groups
            elif half := len(groups) // 2:
                waiting += [groups[half:], groups[:half]]
        return passed

    def _passes(self, groups: list[Group]) -> bool:
        """Cut each group to one unit, and then groups of equal size by unequal numbers."""
        uneven, seen = {}, Counter[int]()
        for group in groups:
            seen[group.size] += 1
            uneven[group] = group.size - seen[group.size] % group.size
        return self._copes(dict.fromkeys(groups, 1)) and self._copes(uneven)

    def _copes(self, counts: dict[Group, int]) -> bool:
        """Tell whether the model takes the same steps as before, on just what is left."""
        masks = axis_masks(list(counts), {g.name: np.arange(g.size) < n for g, n in counts.items()})
        state = self.model.state_dict()
        for key, axes in masks.items():
            for dim, keep in axes.items():
                state[key] = state[key].index_select(dim, torch.from_numpy(np.flatnonzero(keep)))
        cut = torch.tensor(
            [unit for g, count in counts.items() for unit in self.candidates[g][count:]]
        )
        try:
            slim = resize(copy.deepcopy(self.model), state)
            steps = trace(slim, self.example).steps
        except Exception:  # whatever the model's code raises
            return False
        found = [_outline(call, [list(r.shape) for r in results]) for call, results in steps]
        is_cut = torch.isin(self.flow.ties.units(), cut)
        return found == self._expected(is_cut) and (self._trains(slim) or not self._dense_trains)

    def _expected(self, is_cut: Tensor) -> list[object]:
        outlines = []
        for (call, results), (_, shadows) in zip(self.graph.steps, self.flow.shadows, strict=True):
            shapes = [list(result.shape) for result in results]
            for shape, ids in zip(shapes, shadows, strict=False):
                for dim in varying_dims(is_cut[ids]):
                    shape[dim] -= int(
                        is_cut[ids].movedim(dim, 0).reshape(shape[dim], -1)[:, 0].sum()
                    )
            outlines.append(_outline(call, shapes))
        return outlines

    @cached_property
    def _dense_trains(self) -> bool:
        return self._trains(copy.deepcopy(self.model))

    @torch.no_grad()
    def _trains(self, model: nn.Module) -> bool:
        """Run the branches that only training takes, such as an auxiliary classifier."""
        try:
            model.train()(self.example.clone())
        except Exception:
            return False
        return True


def _outline(call: Call, shapes: list[list[int]]) -> object:
    numbers = [value for value in call.arguments.values() if isinstance(value, int | float)]
    return call.name, [] if call.op in _TAKE_SIZES else numbers, shapes
