"""LRP's rule for each operation, on zennit, under which autograd carries relevance.

zennit hooks modules, and a residual `+` is none: left alone, it would hand the whole relevance to
both branches without any error. So each call that needs a rule is made through a module of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary
from zennit.core import BasicHook, Hook, RemovableHandleList
from zennit.rules import Pass

from fedx_flower.errors import FedXError
from fedx_flower.pruning.graph import Call, Slot, tensors_in
from fedx_flower.pruning.ops import Op

EPSILON = 1e-9
_ROUTES = (Op.SAME, Op.LAYOUT, Op.SELECT, Op.PAD, Op.MAX_POOL)
"""Their gradients already send relevance back to where each value came from."""


class Rules:
    def __init__(self) -> None:
        self._hooks: list[tuple[Hook, RemovableHandleList]] = []
        self._seen = WeakIdKeyDictionary()

    def close(self) -> None:
        """Free what the rules hold of the pass."""
        for _, handles in self._hooks:
            handles.remove()

    def make(self, call: Call) -> Any:
        """Make a call with its usual result, and with a rule in place of its gradient."""
        if not torch.is_grad_enabled():
            return call.run()
        live = [tensor for tensor in call.tensors if tensor.requires_grad]
        for tensor in live:
            if tensor.grad_fn is not None and tensor not in self._seen:
                tensor.register_hook(partial(_refuse, tensor.grad_fn.name()))
        if not live or call.op in _ROUTES or call.name == "relu":
            result = call.run()
        elif (result := self._by_rule(call)) is None:
            for tensor in tensors_in(result := call.run()):
                if tensor.requires_grad:
                    tensor.register_hook(partial(_refuse, call.name))
        elif call.is_in_place:
            result = call.input.copy_(result)
        self._seen.update((tensor, None) for tensor in tensors_in(result))
        return result

    def _by_rule(self, call: Call) -> Any:
        live = [slot for slot, value in call.arguments.items() if _is_live(value)]
        held = call.map(Tensor.detach)
        first, value = call.slot(0, "input"), call.slot(2, "value")
        match call.op:
            case Op.SOFTMAX | Op.GATE | Op.STATISTIC:
                return _run(held)
            case Op.QUOTIENT:
                is_live = first in live and call.name != "rdiv"
                return self._epsilon(call, first) if is_live else _run(held)
            case Op.ATTENTION:  # the weights are constants (Ali et al. 2022)
                if call.name == "scaled_dot_product_attention":
                    return self._epsilon(call, value)
                return self._epsilon(call, value), held.run()[1]
            case Op.PRODUCT if call.name == "addcmul":
                product = self.make(
                    Call.of(torch.mul, call.get(1, "tensor1"), call.get(2, "tensor2"))
                )
                total = Call.of(torch.add, call.input, product)
                return self.make(total.replace({"alpha": call.get(3, "value", 1)}))
            case Op.PRODUCT | Op.MATMUL if live:  # in equal parts (Achtibat et al. 2024)
                parts = [self._epsilon(call, slot) for slot in live]
                return torch.stack(parts).mean(0) if parts[1:] else parts[0]
            case Op.SUM if len(live) == 2:
                terms = torch.stack(torch.broadcast_tensors(*(call.arguments[s] for s in live)))
                return self._through(
                    _epsilon_rule(),
                    lambda x: _run(held.replace(dict(zip(live, x, strict=True)))),
                    terms,
                )
            case _ if len(live) != 1:
                return None
            case Op.ACTIVATION | Op.RESCALE:
                return self._through(Pass(), lambda x: _run(held.on(x)), call.input)
            case Op.NORMALISE if call.name == "instance_norm":
                if not call.get(5, "use_input_stats", True):
                    return self._epsilon(call, first)
                affine = call.get(3, "weight"), call.get(4, "bias"), call.get(7, "eps", 1e-5)
                return self.make(Call.of(F.group_norm, call.input, call.input.shape[1], *affine))
            case Op.NORMALISE:
                return self._through(_epsilon_rule(), partial(_normalise, held), call.input)
            case Op.BATCH_NORM if call.get(5, "training"):
                return None
            case Op.LAYER | Op.TRANSPOSED | Op.BATCH_NORM | Op.SUM | Op.AVERAGE_POOL | Op.REDUCE:
                return self._epsilon(call, live[0])
        return None

    def _epsilon(self, call: Call, slot: Slot) -> Tensor:
        """Give all relevance to one operand, and hold the others constant."""
        held, x = call.map(Tensor.detach), call.arguments[slot]
        return self._through(_epsilon_rule(), lambda x: _run(held.replace({slot: x})), x)

    def _through(self, rule: Hook, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        module = _Function(function)
        self._hooks.append((rule, rule.register(module)))
        result: Tensor = module(x)
        return result


class _Function(nn.Module):
    """Computes a function and its gradient once, where zennit would compute each twice.

    zennit throws the first call's gradient away, and calls again on the same input to get its own.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function
        self._graph: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Any:
        if self._graph is None:
            leaf, zeros = x.detach().requires_grad_(), x.new_zeros(()).expand(x.shape)
            self._graph = self._function(leaf), leaf
            return _Given.apply(x, self._graph[0].clone, lambda _gradient: (zeros,))
        (y, leaf), self._graph = self._graph, None
        return _Given.apply(x, y.detach, partial(torch.autograd.grad, y, leaf))


class _Given(torch.autograd.Function):
    """A step whose value and gradient come from two functions."""

    @staticmethod
    def forward(context: Any, _x: Tensor, value: Callable[[], Tensor], gradient: Any) -> Tensor:
        context.gradient = gradient
        return value()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(gradient)[0], None, None


def _epsilon_rule() -> Hook:
    """zennit's `Epsilon`, with fewer passes over the outputs."""
    return BasicHook(gradient_mapper=_by_outputs, reducer=lambda x, gradients: x[0] * gradients[0])


def _by_outputs(relevance: Tensor, outputs: list[Tensor]) -> Tensor:
    """Divide, into the outputs' memory layout: in any other, BatchNorm's gradient is slow."""
    z = outputs[0] + 0.0  # clears -0
    stable = z.new_full((), EPSILON).copysign(z).add_(z)
    return torch.div(relevance, stable, out=z)


def _run(call: Call) -> Tensor:
    """Return a call's first result, and leave its operands alone."""
    return tensors_in((call.on(call.input.clone()) if call.is_in_place else call).run())[0]


def _normalise(call: Call, x: Tensor) -> Tensor:
    """Normalise with the deviation held constant, which makes it linear (Ali et al. 2022)."""
    is_rms, is_grouped = call.name == "rms_norm", call.name == "group_norm"
    if is_grouped:
        rows = x.reshape(len(x), call.get(1, "num_groups"), -1)
    else:
        rows = x.flatten(-len(call.get(1, "normalized_shape")))
    rows = rows if is_rms else rows - rows.mean(-1, keepdim=True)
    eps = call.get(3, "eps") or torch.finfo(x.dtype).eps if is_rms else call.get(4, "eps", 1e-5)
    y = (rows * (rows.detach().square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    y = y.movedim(1, -1) if is_grouped else y
    if (weight := call.get(2, "weight")) is not None:
        y = y * weight
    if not is_rms and (bias := call.get(3, "bias")) is not None:
        y = y + bias
    return y.movedim(-1, 1) if is_grouped else y


def _is_live(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _refuse(name: str, _relevance: Tensor) -> NoReturn:
    raise FedXError(f"LRP has no rule for {name}. The ig and magnitude scorers need none.")
