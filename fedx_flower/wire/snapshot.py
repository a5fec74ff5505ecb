"""A model as both ends hold it: the kept values, and where they sit in the full tensors."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.errors import FedXError

Tensors = dict[str, NDArray[Any]]
Owed = Mapping[str, NDArray[Any]]
"""For each tensor, what frames have left out of its changes so far."""


@dataclass(frozen=True, eq=False)
class Slot:
    """The type and full shape of one tensor, and the places that stay on each cut axis."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    masks: dict[int, NDArray[np.bool_]] = field(default_factory=dict)

    @cached_property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(
            int(self.masks[dim].sum()) if dim in self.masks else size
            for dim, size in enumerate(self.shape)
        )

    def gather(self, full: NDArray[Any]) -> NDArray[Any]:
        """Drop the places that were cut."""
        for dim, mask in self.masks.items():
            full = full.compress(mask, axis=dim)
        return full

    def scatter(self, kept: NDArray[Any]) -> NDArray[Any]:
        """Put zeros in the places that were cut."""
        if not self.masks:
            return kept
        full = np.zeros(self.shape, self.dtype)
        leading = enumerate(self.shape[: max(self.masks) + 1])
        full[np.ix_(*(self.masks.get(dim, np.arange(size)) for dim, size in leading))] = kept
        return full


Layout = dict[str, Slot]


def with_masks(layout: Layout, masks: Mapping[str, dict[int, NDArray[np.bool_]]]) -> Layout:
    """Return the same tensors under other masks."""
    return {key: Slot(slot.dtype, slot.shape, masks.get(key, {})) for key, slot in layout.items()}


def kept_values(layout: Layout, tensors: Mapping[str, NDArray[Any]], *, slim: bool) -> Tensors:
    """Match tensors to a layout by name and shape, and return the values that stay."""
    if odd := layout.keys() ^ tensors.keys():
        raise FedXError(f"The tensors differ from the global model's in {sorted(odd)[:5]}.")
    kept = {}
    for key, slot in layout.items():
        expected = slot.kept_shape if slim else slot.shape
        if tensors[key].shape != expected:
            raise FedXError(f"{key} has shape {tensors[key].shape}, not {expected}.")
        kept[key] = np.asarray(tensors[key] if slim else slot.gather(tensors[key]), slot.dtype)
    return kept


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One version of the model. Its arrays are never changed."""

    layout: Layout
    tensors: Tensors

    @classmethod
    def dense(cls, tensors: Mapping[str, NDArray[Any]]) -> "Snapshot":
        return cls({key: Slot(t.dtype, t.shape) for key, t in tensors.items()}, dict(tensors))

    @cached_property
    def digest(self) -> bytes:
        """Eight bytes that are equal at two ends only if names, masks and values are."""
        state = hashlib.sha256()
        for key, slot in self.layout.items():
            state.update(f"{key} {slot.dtype.name} {','.join(map(str, slot.shape))}\n".encode())
            for dim in sorted(slot.masks):
                state.update(bytes([dim]) + np.packbits(slot.masks[dim]).tobytes())
            state.update(_little_endian(self.tensors[key]).ravel().data)
        return state.digest()[:8]

    def full(self) -> Tensors:
        """Return the tensors at their original size, with zeros where units were cut."""
        return {key: slot.scatter(self.tensors[key]) for key, slot in self.layout.items()}

    def under(self, layout: Layout) -> "Snapshot":
        """Return the same model under other masks."""
        return Snapshot(layout, kept_values(layout, self.full(), slim=False))


def to_bytes(tensor: NDArray[Any]) -> bytes:
    """Return a tensor's values in row-major order, little-endian."""
    return _little_endian(tensor).tobytes()


def _little_endian(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.astype(tensor.dtype.newbyteorder("<"), copy=False)
