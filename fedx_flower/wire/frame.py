"""The bytes of a frame. docs/formats.md describes them."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from fedx_flower.errors import FedXError
from fedx_flower.wire.snapshot import Layout, Slot

MAGIC = b"FX"
VERSION = 3
CATCH_UP = 0
"""The update limit of a frame that a client only stores, without training or evaluating."""
MOST_VALUES = 2**31
"""In a model at its full size."""
MOST_FIELDS = 2**22
"""In all of a frame's lists together."""
UPGRADE = "Install the same fedx-flower on the server and the clients."

Record = list[Any]
"""One tensor's change: a codec's number, then that codec's fields."""


class FrameError(FedXError):
    """A frame is damaged, of another version, or does not fit the model."""


@dataclass(frozen=True)
class Step:
    """One change to a model: new masks if any, then a record for each tensor."""

    layout: Layout | None
    records: list[Record]


@dataclass(frozen=True)
class Frame:
    """The steps that lead from the model with digest `base` to the one with digest `result`."""

    base: bytes
    result: bytes
    steps: list[Step]
    update_limit: int | None = None
    """The most bytes that the client may spend on its update. None asks for a lossless one."""
    receipt: bytes | None = None
    """The checksum of the client's last update that was used, if a later one may have been lost."""


def pack(frame: Frame) -> bytes:
    steps = [_pack_step(step) for step in frame.steps]
    more = [field for field in (frame.update_limit, frame.receipt) if field is not None]
    return seal(MAGIC, bytes([VERSION]), msgpack.packb([frame.base, frame.result, steps, *more]))


def seal(*parts: bytes) -> bytes:
    """Join the parts, and end them with their checksum."""
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return b"".join([*parts, crc.to_bytes(4, "little")])


def body_of(blob: bytes, magic: bytes) -> memoryview:
    """Return what lies between the version and the checksum."""
    return memoryview(blob)[len(magic) + 1 : -4]


def is_intact(blob: bytes) -> bool:
    return zlib.crc32(memoryview(blob)[:-4]).to_bytes(4, "little") == checksum(blob)


def checksum(blob: bytes) -> bytes:
    return blob[-4:]


def packed_size(records: list[Record]) -> int:
    return len(msgpack.packb(records))


def step_size(step: Step) -> int:
    return len(msgpack.packb(_pack_step(step)))


def unpack(blob: bytes, most_fields: int = MOST_FIELDS) -> Frame:
    if len(blob) < 7 or blob[:2] != MAGIC:
        raise FrameError("This is not a FedX frame.")
    if not is_intact(blob):
        raise FrameError("The frame is damaged: its checksum does not match.")
    if blob[2] != VERSION:
        raise FrameError(
            f"The frame has format version {blob[2]} and this end reads {VERSION}. {UPGRADE}"
        )
    try:
        base, result, steps, *more = _parse(body_of(blob, MAGIC), most_fields)
        types = [type(field) for field in (base, result, *more)]
        if types != [bytes, bytes, int, bytes][: len(types)]:
            raise TypeError("its header has fields of the wrong types")
        steps = [
            Step(None if layout is None else _unpack_layout(*layout), list(records))
            for layout, records in steps
        ]
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise FrameError(f"The frame is malformed: {error}") from error
    return Frame(base, result, steps, *more)


def _parse(body: memoryview, most_fields: int) -> Any:
    # MessagePack allocates each list at its declared length, so first see that all are filled.
    check = msgpack.Unpacker(max_buffer_size=len(body), read_size=len(body))
    check.feed(body)
    check.skip()
    del check
    fields = 0

    def count(items: list[Any]) -> list[Any]:
        nonlocal fields
        if (fields := fields + len(items) + 1) > most_fields:
            raise ValueError("it has too many fields")
        return items

    return msgpack.unpackb(
        body, list_hook=count, max_array_len=most_fields, max_map_len=0, max_ext_len=0
    )


def _pack_step(step: Step) -> list[Any]:
    return [step.layout and _pack_layout(step.layout), step.records]


def _pack_layout(layout: Layout) -> list[Any]:
    # Coupled tensors share their masks, so each distinct one is listed once.
    pool: dict[bytes, int] = {}
    slots = []
    for key, slot in layout.items():
        masks = [
            [dim, pool.setdefault(np.packbits(mask).tobytes(), len(pool))]
            for dim, mask in slot.masks.items()
        ]
        slots.append([key, slot.dtype.name, slot.shape, masks])
    return [list(pool), slots]


_MOST_AXES = 32
_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}


def _unpack_layout(pool: list[bytes], slots: list[Any]) -> Layout:
    bits = [np.unpackbits(np.frombuffer(mask, np.uint8)).view(bool) for mask in pool]
    layout = {}
    for key, dtype, shape, masks in slots:
        if not isinstance(key, str) or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("a tensor has no valid name or shape")
        if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) > MOST_VALUES:
            raise ValueError("a tensor is too large")
        if not all(type(d) is int and d >= 0 and len(bits[i]) >= shape[d] for d, i in masks):
            raise ValueError("a mask does not fit its tensor")
        kept = {dim: bits[index][: shape[dim]] for dim, index in masks}
        layout[key] = Slot(_DTYPES[dtype], tuple(shape), kept)
    if sum(math.prod(slot.shape) for slot in layout.values()) > MOST_VALUES:
        raise ValueError("its model is too large")
    return layout
