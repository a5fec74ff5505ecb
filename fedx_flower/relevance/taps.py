"""A unit's share of a prediction, read where the next layers take the unit in."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedx_flower.pruning.depth import Batches, multi_hot
from fedx_flower.pruning.graph import Call, image_axes, trace, watch_layers
from fedx_flower.pruning.masks import Scores
from fedx_flower.pruning.ops import Op
from fedx_flower.pruning.units import Group

Maps = dict[str, Tensor]
"""Each reading layer's input, or that input's share of the prediction, by the layer's weight."""

_MOST_VALUES = 2**25
"""Of all operations' results in one pass, which is what a pass's memory grows with."""


class Taps:
    """Runs a model so that each layer that reads the groups' units has an input of its own."""

    def __init__(self, model: nn.Module, groups: Sequence[Group], example: Tensor) -> None:
        self._model, self._groups = model.requires_grad_(False), groups
        read = {axis.key for group in groups for axis in group.axes if axis.dim == 1}
        self._readers = {key: dim for key, dim in image_axes(model, example).items() if key in read}
        self._dims: dict[str, int] = {}
        self._capacities: dict[torch.Size, int] = {}

    def run(
        self, images: Tensor, labels: Tensor, make: Callable[[Call], Any] = Call.run
    ) -> tuple[Tensor, Maps]:
        """Return the true classes' logits, with zeros for the others, and the readers' inputs.

        `make` makes each call. A final softmax or sigmoid is looked through.
        """
        inputs: Maps = {}
        squashed: list[Tensor | None] = [None, None]

        def do(func: Callable[..., Tensor], *arguments: object) -> Any:
            return make(Call.of(func, *arguments))

        def tap(key: str, layer: Call) -> Any:
            if (axis := self._readers.get(key)) is None:
                return make(layer)
            self._dims[key] = layer.channel_dim
            x = do(torch.movedim, layer.input, axis, 0)
            # A tap has one entry an image, also where the model has folded windows into the batch.
            shape = x.shape if len(x) == len(images) else (len(images), -1, *x.shape[1:])
            inputs[key] = do(torch.clone, do(torch.reshape, x, shape)).requires_grad_()
            return make(
                layer.on(do(torch.movedim, do(torch.reshape, inputs[key], x.shape), 0, axis))
            )

        def other(call: Call) -> Any:
            result = make(call)
            if call.op in (Op.SOFTMAX, Op.GATE) and not call.is_in_place:
                squashed[:] = result, call.input
            return result

        with watch_layers(self._model, tap, other):
            output = self._model(images.clone())
        logits = squashed[1] if output is squashed[0] else output
        assert logits is not None
        return logits * multi_hot(labels, logits.shape[1]), inputs

    def scores(
        self, batches: Batches, attribute: Callable[[Tensor, Tensor], Maps], passes: int = 1
    ) -> Scores:
        """Sum each unit's share with its sign within an image, and by its size over the images."""
        scores = {group.name: np.zeros(group.size) for group in self._groups}
        for images, labels in self._chunks(batches, passes):
            maps = attribute(images, labels)
            sums = {key: self._by_channel(key, maps[key]) for key in maps}
            for group in self._groups:
                read = [axis for axis in group.axes if axis.key in sums and axis.dim == 1]
                shares = sum(sums[axis.key][:, axis.places].sum(2) for axis in read)
                scores[group.name] += np.abs(shares).sum(0, dtype=np.float64)
        return scores

    def capacity(self, images: Tensor) -> int:
        """Return how many such images one pass may take."""
        few = images[:2]
        if few.shape not in self._capacities:
            steps = trace(self._model, few).steps
            values = sum(result.numel() for _, results in steps for result in results)
            self._capacities[few.shape] = max(2, _MOST_VALUES * len(few) // values)
        return self._capacities[few.shape]

    def _chunks(self, batches: Batches, passes: int) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in batches:
            size = max(1, self.capacity(images) // passes)
            # Some models cannot take a single image.
            count = min(math.ceil(len(images) / size), max(1, len(images) * passes // 2))
            yield from zip(images.tensor_split(count), labels.tensor_split(count), strict=True)

    def _by_channel(self, key: str, shares: Tensor) -> Any:
        shares = shares.detach().movedim(self._dims[key], -1)
        return shares.reshape(len(shares), -1, shares.shape[-1]).sum(1).numpy(force=True)
