"""Which single weights stay, and the usual ways to choose them."""

import hashlib
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedx_flower.wire.snapshot import Tensors

Shapes = dict[str, tuple[int, ...]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Support:
    """A flag for each weight that can be pruned, set if it stays. Its arrays are never changed."""

    masks: dict[str, Flags]

    @classmethod
    def full(cls, shapes: Shapes) -> Self:
        return cls({key: np.ones(shape, bool) for key, shape in shapes.items()})

    @classmethod
    def from_flat(cls, flags: Flags, shapes: Shapes) -> Self:
        parts = np.split(flags, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
        return cls(
            {key: part.reshape(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
        )

    @classmethod
    def from_bits(cls, bits: bytes, shapes: Shapes) -> Self:
        if len(bits) != -(-size_of(shapes) // 8):
            raise ValueError("the mask is not of the model's size")
        flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=size_of(shapes))
        return cls.from_flat(flags.view(bool), shapes)

    @cached_property
    def bits(self) -> bytes:
        return np.packbits(self.flat(self.masks)).tobytes()

    @cached_property
    def compressed(self) -> bytes:
        return zlib.compress(self.bits)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.bits).digest()[:8]

    @cached_property
    def counts(self) -> dict[str, int]:
        return {key: int(np.count_nonzero(mask)) for key, mask in self.masks.items()}

    @property
    def shapes(self) -> Shapes:
        return {key: mask.shape for key, mask in self.masks.items()}

    @property
    def density(self) -> float:
        return sum(self.counts.values()) / size_of(self.shapes)

    def flat(self, tensors: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """Return a value for each flag, in one row."""
        return np.concatenate([tensors[key].ravel() for key in self.masks])

    def apply(self, tensors: Tensors) -> Tensors:
        """Return a model with zeros for the pruned weights."""
        return tensors | {key: np.where(mask, tensors[key], 0) for key, mask in self.masks.items()}

    def largest(self, tensors: Tensors, counts: Mapping[str, int]) -> "Support":
        """Keep so many of each layer's surviving weights, by magnitude."""
        masks = self.masks.items()
        return Support({k: highest(np.abs(tensors[k]), counts[k], mask) for k, mask in masks})


def prunable(model: nn.Module) -> Shapes:
    """Find the weights of convolutions and linear layers. Biases and norms stay dense."""
    layers = (nn.Conv1d, nn.Conv2d, nn.Linear)
    found = ((name, part) for name, part in model.named_modules() if isinstance(part, layers))
    return {f"{name}.weight": tuple(layer.weight.shape) for name, layer in found}


def size_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def highest(scores: NDArray[Any], count: int, among: Flags | None = None) -> Flags:
    """Flag the `count` highest scores. Of equal ones, the first win."""
    places = np.arange(scores.size) if among is None else np.flatnonzero(among)
    flags = np.zeros(scores.size, bool)
    if count := min(count, len(places)):
        values = scores.ravel()[places]
        least = np.partition(values, -count)[-count]
        above = places[values > least]
        flags[above] = True
        flags[places[values == least][: count - len(above)]] = True
    return flags.reshape(scores.shape)


def erk_counts(shapes: Shapes, density: float) -> dict[str, int]:
    """Share out the weights by Erdős-Rényi-Kernel (Evci et al. 2020).

    A layer's part is in proportion to the sum of its dimensions, until the layer is dense.
    """
    left, parts = density * size_of(shapes), sum(map(sum, shapes.values()))
    counts = {}
    for key in sorted(shapes, key=lambda key: math.prod(shapes[key]) / sum(shapes[key])):
        part = sum(shapes[key])
        counts[key] = min(math.prod(shapes[key]), max(1, round(left * part / parts)))
        left, parts = left - counts[key], parts - part
    return counts
