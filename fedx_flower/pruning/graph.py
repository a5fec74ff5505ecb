"""A model's graph, as the PyTorch functions that it calls when it runs.

Watching a run needs nothing of the model's code, so branches and loops are no obstacle.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedx_flower.pruning.ops import OPS, Op

Slot = int | str
_LEAKS = ("item", "tolist", "numpy", "array", "bool", "float", "int", "setitem")


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Call:
    func: Any
    arguments: dict[Slot, Any]
    """By position, or by keyword."""

    @classmethod
    def of(cls, func: Any, *arguments: object) -> "Call":
        return cls(func, dict(enumerate(arguments)))

    @cached_property
    def _full_name(self) -> str:
        name: str = getattr(self.func, "__name__", str(self.func))
        return self.func.__self__.__name__ if name == "__get__" else name

    @property
    def name(self) -> str:
        return self._full_name.strip("_")

    @property
    def op(self) -> Op:
        return OPS.get(self.name, Op.OTHER)

    @property
    def is_in_place(self) -> bool:
        has_mark = self._full_name.endswith("_") and not self._full_name.endswith("__")
        return has_mark or bool(self.arguments.get("inplace"))

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.arguments)

    @property
    def input(self) -> Any:
        return self.get(0, "input")

    @property
    def weight(self) -> Any:
        """A layer's weight."""
        return self.get(1, "weight")

    @property
    def channel_dim(self) -> int:
        """The axis of a layer's input and output along which its units lie."""
        return -1 if self.name == "linear" else 1 - int(self.weight.ndim)

    def slot(self, position: int, keyword: str) -> Slot:
        return position if position in self.arguments else keyword

    def get(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.arguments.get(self.slot(position, keyword), default)

    def replace(self, values: dict[Slot, Any]) -> "Call":
        return Call(self.func, self.arguments | values)

    def on(self, input: Tensor) -> "Call":
        return self.replace({self.slot(0, "input"): input})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.func, tree_map_only(Tensor, change, self.arguments))

    def run(self) -> Any:
        slots = self.arguments.items()
        return self.func(
            *(value for slot, value in slots if isinstance(slot, int)),
            **{slot: value for slot, value in slots if isinstance(slot, str)},
        )


class Intercept(TorchFunctionMode):
    """While this is entered, `handle` makes each call in PyTorch's place."""

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Call(func, {**dict(enumerate(args)), **(kwargs or {})}))


def watch_layers(
    model: nn.Module,
    visit: Callable[[str, Call], Tensor],
    otherwise: Callable[[Call], Any] = Call.run,
) -> Intercept:
    """Hand `visit` each convolution and linear layer, with the state-dict key of its weight."""
    keys = {id(value): key for key, value in model.state_dict(keep_vars=True).items()}

    def handle(call: Call) -> Any:
        key = keys.get(id(call.weight)) if call.op is Op.LAYER else None
        return otherwise(call) if key is None else visit(key, call)

    return Intercept(handle)


@torch.no_grad()
def image_axes(model: nn.Module, images: Tensor) -> dict[str, int]:
    """Find the axis of each layer's input that grows with the batch. It need not be the first.

    Layers that never see the images, such as those that make a position embedding, are left out.
    """
    shapes: dict[str, list[torch.Size]] = defaultdict(list)

    def note(key: str, layer: Call) -> Any:
        shapes[key].append(layer.input.shape)
        return layer.run()

    for batch in images[[0, 0]], images[[0, 0, 0]]:
        with watch_layers(model, note):
            model(batch)
    return {
        key: dim
        for key, (first, *_, last) in shapes.items()
        for dim in range(len(first))
        if 2 * last[dim] == 3 * first[dim]
    }


@dataclass(frozen=True)
class Graph:
    steps: list[tuple[Call, list[Tensor]]]
    """Each call that reads values, and not only a shape, with its results."""
    outputs: list[Tensor]


@torch.no_grad()
def trace(model: nn.Module, images: Tensor) -> Graph:
    steps = []

    def note(call: Call) -> Any:
        result = call.run()
        if (results := tensors_in(result)) or call.name in _LEAKS:
            steps.append((call.map(lambda tensor: tensor), results))  # lists may grow later
        return result

    images = images.clone()
    with Intercept(note):
        outputs = model(images)
    return Graph(steps, tensors_in(outputs))
