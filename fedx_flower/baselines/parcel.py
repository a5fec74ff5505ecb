"""The bytes in which the baselines' models travel. docs/formats.md describes them."""

import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from fedx_flower.baselines.support import Shapes, Support, size_of
from fedx_flower.errors import FedXError
from fedx_flower.wire.frame import UPGRADE, FrameError, body_of, is_intact, seal
from fedx_flower.wire.reading import OutOfStep
from fedx_flower.wire.snapshot import Snapshot, Tensors, to_bytes

MAGIC = b"FXSP"
VERSION = 1


@dataclass(frozen=True, eq=False)
class Parcel:
    tensors: Tensors
    """At full size."""
    support: Support | None
    """The weights that travel, or None for all."""
    importance: Tensors = field(default_factory=dict)
    """PruneFL's number for each weight that can be pruned."""


@dataclass(frozen=True, eq=False)
class Packer:
    """Writes and reads parcels for two ends that have the same start model."""

    start: Tensors
    shapes: Shapes

    def pack(self, parcel: Parcel, held: bytes) -> bytes:
        """Leave out the mask if `held` is its digest, and the values if they are the start's."""
        support, tensors = parcel.support, parcel.tensors
        masks = support.masks if support else {}
        values = None
        if not all(np.array_equal(tensors[key], old) for key, old in self.start.items()):
            kept = (tensors[k][masks[k]] if k in masks else tensors[k] for k in self.start)
            values = list(map(to_bytes, kept))
        bits = support.compressed if support and support.digest != held else None
        importance = [to_bytes(parcel.importance[key]) for key in self.shapes if parcel.importance]
        return _sealed(self._digest, support and support.digest, bits, values, importance)

    def unpack(self, blob: bytes, held: Support | None) -> Parcel:
        if not blob.startswith(MAGIC) or not is_intact(blob):
            raise FrameError("This is not a baseline's parcel, or its checksum does not match.")
        if blob[len(MAGIC)] != VERSION:
            raise FrameError(f"The parcel has format version {blob[len(MAGIC)]}. {UPGRADE}")
        body, most = body_of(blob, MAGIC), max(5, len(self.start))
        try:
            fields = msgpack.unpackb(body, max_array_len=most, max_map_len=0, max_ext_len=0)
            return self._read(held, *fields)
        except (ValueError, TypeError, zlib.error, msgpack.UnpackException) as error:
            raise FrameError(f"The parcel does not fit the model: {error}") from error

    @cached_property
    def _digest(self) -> bytes:
        return Snapshot.dense(self.start).digest

    def _read(
        self, held: Support | None, start: Any, digest: Any, bits: Any, values: Any, importance: Any
    ) -> Parcel:
        if start != self._digest:
            raise FedXError("A baseline needs the same start model at the server and the clients.")
        support = None if digest is None else held
        if bits is not None:
            bits = zlib.decompressobj().decompress(bits, size_of(self.shapes) // 8 + 2)
            support = Support.from_bits(bits, self.shapes)
        if digest != (support and support.digest):
            raise OutOfStep("The parcel builds on a mask that this end does not hold.")
        if values is None:
            tensors = support.apply(self.start) if support else self.start
        else:
            pairs = zip(self.start, values, strict=True)
            tensors = {key: self._tensor(key, data, support) for key, data in pairs}
        pairs = zip(self.shapes if importance else [], importance, strict=True)
        return Parcel(tensors, support, {key: self._tensor(key, data) for key, data in pairs})

    def _tensor(self, key: str, data: bytes, support: Support | None = None) -> NDArray[Any]:
        like = self.start[key]
        values = np.frombuffer(data, like.dtype.newbyteorder("<"))
        if support is None or key not in support.masks:
            return values.reshape(like.shape)
        full = np.zeros(math.prod(like.shape), like.dtype)
        full[np.flatnonzero(support.masks[key])] = values.reshape(support.counts[key])
        return full.reshape(like.shape)


def standing_alone(blob: bytes, support: Support | None) -> bytes:
    """Put its mask into a parcel that has been read, so that it builds on none."""
    start, digest, _, *rest = msgpack.unpackb(body_of(blob, MAGIC))
    return _sealed(start, digest, support and support.compressed, *rest)


def _sealed(*fields: object) -> bytes:
    return seal(MAGIC, bytes([VERSION]), msgpack.packb(fields))
