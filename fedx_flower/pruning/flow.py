"""Follow every filter through a model's graph.

Each tensor is shadowed by one that holds the id of the filter behind each of its places. Reshaping,
slicing and concatenating are simply done to the shadow too. Arithmetic ties the ids that meet, and
so residual groups, depthwise filters, squeeze-excite gates and attention heads need no own rules.
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn

from fedx_flower.pruning.graph import Call, Graph, tensors_in
from fedx_flower.pruning.ops import Op
from fedx_flower.pruning.ties import FIXED, Ties

OUTPUT = "is the model's output"
_POINTWISE = (Op.ACTIVATION, Op.GATE, Op.SUM, Op.PRODUCT, Op.QUOTIENT)


@dataclass(frozen=True)
class Shadow:
    ids: Tensor
    """Broadcasts to the tensor, and is 1 long on each axis along which the ids do not change."""
    is_zero: bool
    """Whether a cut unit's places hold zeros. If not, a masked model would go on using them."""


class Flow:
    """One pass over a graph.

    Attributes:
        axes: The ids along each axis that filters own, by state-dict key and axis.
        layers: The weights of the layers that mix all of their inputs, each with the key of the
            running mean of a BatchNorm that alone reads its output.
        shadows: For each step, the ids of its operands and those of its results.
    """

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.ties = Ties()
        self.axes: dict[tuple[str, int], Tensor] = {}
        self.layers: dict[str, str | None] = {}
        self.shadows: list[tuple[list[Tensor], list[Tensor]]] = []
        self._carried: dict[int, Shadow] = {}
        self._made_by: dict[int, str] = {}
        state = model.state_dict(keep_vars=True)
        holders = Counter(map(id, state.values()))
        self._uses = Counter(id(tensor) for call, _ in graph.steps for tensor in call.tensors)
        self._keys = {
            id(value): key
            for key, value in state.items()
            if holders[id(value)] == self._uses[id(value)] == 1
        }
        for call, results in graph.steps:
            before = [shadow.ids for shadow in self._shadows(call.tensors)]
            found = self._visit(call, results) if before or call.op is Op.LAYER else []
            if found is None:
                self._block(call.tensors, f"feeds {call.name}")
            shadows = [Shadow(_compact(s.ids), s.is_zero) for s in found or []]
            self._carried.update(zip(map(id, results), shadows, strict=False))
            self.shadows.append((before, [shadow.ids for shadow in shadows]))
        self._block(graph.outputs, OUTPUT)

    def _visit(self, call: Call, results: list[Tensor]) -> list[Shadow] | None:
        """Return the results' shadows, or None if units cannot be followed through the call."""
        if call.op is Op.LAYOUT:
            return self._move(call)
        if len(results) != 1:
            return None
        if call.op in (Op.LAYER, Op.BATCH_NORM) or call.name == "group_norm":
            if not all(
                id(tensor) in self._keys for tensor in call.tensors if tensor is not call.input
            ):
                self._block(call.tensors, "feeds a layer whose weights are shared or computed")
                return []
            return [self._layer(call, results[0]) if call.op is Op.LAYER else self._norm(call)]
        if call.op is Op.SAME:
            return self._shadows([call.input])
        dims = _mixed_dims(call)
        if dims is None or not (after_cut := self._value_after_cut(call)).isfinite().all():
            return None
        ids = self._meet(call, dims)
        if call.op is Op.REDUCE and ids.ndim != results[0].ndim:
            ids = ids.squeeze(dims)
        return [Shadow(ids, not after_cut.any())]

    def _layer(self, call: Call, result: Tensor) -> Shadow:
        key, dim, groups = self._keys[id(call.weight)], call.channel_dim, call.get(6, "groups", 1)
        inputs, width = self._channels(call, dim, groups), len(call.weight)
        if groups > 1:
            ids = inputs.view(groups, -1)[:, 0].repeat_interleave(width // groups)
        else:
            ids, self.axes[key, 1] = self.ties.new(width), inputs
            self.layers[key], self._made_by[id(result)] = None, key
            if not all(shadow.is_zero for shadow in self._shadows([call.input])):
                self.ties.block(inputs, "would not be zero once it is cut")
        return Shadow(self._own(call, ids, dim), True)

    def _norm(self, call: Call) -> Shadow:
        is_batch_norm = call.op is Op.BATCH_NORM
        ids = self._channels(call, 1, None if is_batch_norm else call.get(1, "num_groups"))
        if is_batch_norm and self._uses[id(call.input)] == 1 and id(call.input) in self._made_by:
            mean = self._keys.get(id(call.get(1, "running_mean")))
            self.layers[self._made_by[id(call.input)]] = mean
        return Shadow(self._own(call, ids, 1), self._carried[id(call.input)].is_zero)

    def _channels(self, call: Call, dim: int, groups: int | None) -> Tensor:
        """Return one id for each of the input's channels, and tie those that are in one group."""
        x, reason = call.input, f"is mixed by {call.name}"
        others = [other for other in range(x.ndim) if other != dim % x.ndim]
        ids = self.ties.mix(self._ids(x), others, reason).flatten().expand(x.shape[dim]).clone()
        if groups is not None and (groups > 1 or call.op is not Op.LAYER):
            self.ties.mix(ids.view(groups, -1), [1], reason)
        return ids

    def _own(self, call: Call, ids: Tensor, dim: int) -> Tensor:
        """Give the rows of a layer's own tensors to `ids`, and lay those along the output."""
        for tensor in call.tensors:
            if tensor is not call.input:
                self.axes[self._keys[id(tensor)], 0] = ids
        return ids.view(-1, *[1] * (call.input.ndim - 1)).movedim(0, dim)

    def _move(self, call: Call) -> list[Shadow] | None:
        if call.is_in_place or (call.name == "getitem" and tensors_in(call.arguments[1])):
            return None
        is_zero = all(shadow.is_zero for shadow in self._shadows(call.tensors))
        moved = call.map(lambda tensor: self._ids(tensor).expand(tensor.shape).contiguous()).run()
        return [Shadow(ids, is_zero) for ids in tensors_in(moved)]

    def _meet(self, call: Call, dims: list[int]) -> Tensor:
        """Tie the operands' ids where they meet, and along the axes that the call mixes."""
        reason = f"is mixed by {call.name}"
        mixed = [self.ties.mix(shadow.ids, dims, reason) for shadow in self._shadows(call.tensors)]
        ids = reduce(self.ties.join, mixed)
        for tensor in call.tensors:
            if id(tensor) not in self._carried:  # it keeps its size, so units cannot lie along it
                ids = ids.view(*[1] * (tensor.ndim - ids.ndim), *ids.shape)
                long = [dim for dim in range(-tensor.ndim, 0) if tensor.shape[dim] > 1]
                ids = self.ties.mix(ids, long, f"meets uncut channels in {call.name}")
        return ids

    def _value_after_cut(self, call: Call) -> Tensor:
        def stand_in(tensor: Tensor) -> Tensor:
            is_zero = any(shadow.is_zero for shadow in self._shadows([tensor]))
            return torch.full_like(
                tensor, 0 if is_zero else 0.7 if tensor.is_floating_point() else 1
            )

        return tensors_in(call.map(stand_in).run())[0]

    def _ids(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._carried:
            return self._carried[id(tensor)].ids
        return torch.full([1] * tensor.ndim, FIXED, dtype=torch.int32)

    def _shadows(self, tensors: list[Tensor]) -> list[Shadow]:
        return [self._carried[id(tensor)] for tensor in tensors if id(tensor) in self._carried]

    def _block(self, tensors: list[Tensor], reason: str) -> None:
        for shadow in self._shadows(tensors):
            self.ties.block(shadow.ids, reason)


def _mixed_dims(call: Call) -> list[int] | None:
    """Return the axes along which a call combines places. None if they are not known."""
    rank = call.tensors[0].ndim
    match call.op:
        case Op.ACTIVATION if any(tensor.numel() > 1 for tensor in call.tensors[1:]):
            return None
        case op if op in _POINTWISE:
            return []
        case Op.MATMUL | Op.ATTENTION if call.name != "einsum":
            return [-2, -1] if min(tensor.ndim for tensor in call.tensors) > 1 else None
        case Op.AVERAGE_POOL | Op.MAX_POOL:
            return list(range(2 - rank if call.name == "interpolate" else -int(call.name[-2]), 0))
        case Op.PAD:
            return list({-1 - at // 2 for at, width in enumerate(call.get(1, "pad")) if width})
        case Op.REDUCE | Op.SOFTMAX:
            dims = call.get(1, "dim")
            return [dims] if isinstance(dims, int) else list(dims or range(rank))
    return None


def varying_dims(ids: Tensor) -> list[int]:
    return [
        dim for dim, size in enumerate(ids.shape) if size and (ids != ids.narrow(dim, 0, 1)).any()
    ]


def _compact(ids: Tensor) -> Tensor:
    for dim, size in enumerate(ids.shape):
        if size > 1 and (ids == ids.narrow(dim, 0, 1)).all():
            ids = ids.narrow(dim, 0, 1)
    return ids.clone()
