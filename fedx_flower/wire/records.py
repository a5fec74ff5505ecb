"""How one tensor is written into a frame and read back.

Reading gives the same bits on every machine: it takes integer arithmetic, and single float
operations, which IEEE 754 fixes. Writing is free to differ.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.wire.entropy import LIMIT, decode_rows, encode_rows
from fedx_flower.wire.frame import FrameError, Record
from fedx_flower.wire.snapshot import Slot, to_bytes

MAX_RANK = 4096
"""Keeps every sum in the product of two factors below 2**53, where float64 is exact."""
_LARGEST_FLOAT32_BITS = 0x7F7FFFFF
_WIDEST_LEVEL = 3800
"""Keeps a step times any whole number of a record finite."""
_ROW_STEPS = 32
"""To a row's root mean square. About as fine as 8-bit weights with a scale for each unit."""


class Kind(IntEnum):
    SAME = 0
    RAW = 1
    QUANTISED = 2
    LOW_RANK = 3
    RELATIVE = 4
    KERNELS = 5
    ROWS = 6


def exact(new: NDArray[Any], old: NDArray[Any] | None = None) -> Record:
    """Write a tensor without loss. One that the other end holds already costs two bytes."""
    data = to_bytes(new)
    return [Kind.SAME] if old is not None and data == to_bytes(old) else [Kind.RAW, data]


def by_rows(weight: NDArray[Any]) -> Record:
    """Write a weight that builds on nothing. Each row has its own step: units differ in scale."""
    rows = as_matrix(weight).astype(np.float64)
    steps = np.maximum(np.sqrt(np.square(rows).mean(1)) / _ROW_STEPS, np.abs(rows).max(1) / LIMIT)
    levels = np.ceil(4 * np.log2(np.maximum(steps, 2.0**-200)) + 0.1).astype("<i2")
    return [Kind.ROWS, levels.tobytes(), encode_rows(_round(rows / _row_steps(levels)))]


def finest_level(change: NDArray[Any]) -> int:
    """Return the lowest level at which a change stays within the coder's limit."""
    return math.ceil(4 * _log2_finest(change)) + 1


def quantised(change: NDArray[Any], level: int) -> Record:
    """Write a change as multiples of about 2 ** (level / 4)."""
    rows = _round(as_matrix(change) / _step_at(level))
    return [Kind.QUANTISED, level, encode_rows(rows)] if rows.any() else [Kind.SAME]


def low_rank(
    left: NDArray[Any], strengths: NDArray[Any], right: NDArray[Any], step: float
) -> Record:
    """Write the change `left.T @ diag(strengths) @ right`, whose factors have unit rows."""
    scaled = [factor * (strengths / step)[:, None] for factor in (left, right)]
    # A row that would pass the coder's limit is made coarser; its gain makes up for that.
    a, b = (_round(x / np.maximum(1, np.abs(x).max(1, keepdims=True) / LIMIT)) for x in scaled)
    fits = [
        (rows * factor).sum(1) / np.maximum(1, np.square(rows, dtype=np.float64).sum(1))
        for rows, factor in ((a, left), (b, right))
    ]
    gains = strengths * fits[0] * fits[1]  # least squares, given the rounded rows
    if not gains.any():
        return [Kind.SAME]
    level = math.ceil(4 * math.log2(gains.max() / 60000))
    packed = to_bytes(np.rint(gains / _step_at(level)).astype(np.uint16))
    return [Kind.LOW_RANK, level, packed, encode_rows(a), encode_rows(b)]


def kernels(means: Record, rest: Record) -> Record:
    """Join the change that is common to each kernel's taps, and the change that is left."""
    return rest if means == [Kind.SAME] else [Kind.KERNELS, means, rest]


def relative(new: NDArray[np.float32], old: NDArray[np.float32], step: float) -> Record:
    """Write non-negative values to a relative precision of about `step`; they stay non-negative.

    A float's bits, read as an integer, grow with its logarithm.
    """
    change = as_matrix(_bits(new) - _bits(old))
    shift = min(max(round(math.log2(step)) + 23, math.ceil(_log2_finest(change)), 0), 32)
    rows = _round(change / 2**shift)
    return [Kind.RELATIVE, shift, encode_rows(rows)] if rows.any() else [Kind.SAME]


def read(record: Record, slot: Slot, old: NDArray[Any] | None) -> NDArray[Any]:
    """Return the tensor that `record` makes of `old`."""
    try:
        match record:
            case [Kind.RAW, bytes(data)]:
                return np.frombuffer(data, slot.dtype.newbyteorder("<")).reshape(slot.kept_shape)
            case [Kind.ROWS, bytes(levels), bytes(data)] if len(slot.kept_shape) > 1:
                height, width = slot.kept_shape[0], math.prod(slot.kept_shape[1:])
                steps = _row_steps(np.frombuffer(levels, "<i2").reshape(height))
                values = decode_rows(data, height, width) * steps
                return _add(np.zeros(slot.kept_shape, slot.dtype), values)
            case [Kind.SAME] if old is not None:
                return old
            case [Kind.QUANTISED | Kind.LOW_RANK, *_] if old is not None:
                return _add(old, _change(record, *as_matrix(old).shape))
            case [Kind.KERNELS, means, rest] if old is not None and old.ndim > 2:
                change = _change(rest, *as_matrix(old).shape).reshape(*old.shape[:2], -1)
                change += _change(means, *old.shape[:2])[..., None]
                return _add(old, change)
            case [Kind.RELATIVE, int(shift), bytes(data)] if old is not None and 0 <= shift <= 32:
                moves = decode_rows(data, *as_matrix(old).shape).astype(np.int64)
                bits = _bits(old) + (moves.reshape(old.shape) << shift)
                return np.asarray(bits.clip(0, _LARGEST_FLOAT32_BITS), np.int32).view(np.float32)
    except (ValueError, OverflowError) as error:
        raise FrameError(f"A record does not fit its tensor: {error}") from error
    raise FrameError("A record is of an unknown kind, or builds on a tensor that is not held.")


def as_matrix(tensor: NDArray[Any]) -> NDArray[Any]:
    """View a weight as one row a unit, and a vector or a scalar as a single row."""
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)


def _step_at(level: int) -> float:
    """Return about 2 ** (level / 4), exactly."""
    if level > _WIDEST_LEVEL:
        raise ValueError("its step is too large")
    return math.ldexp((16, 19, 23, 27)[level % 4], level // 4 - 4)


def _row_steps(levels: NDArray[np.int16]) -> NDArray[np.float64]:
    return np.array([_step_at(level) for level in levels.tolist()])[:, None]


def _log2_finest(change: NDArray[Any]) -> float:
    """Return log2 of the finest step at which no value of a change would be clipped."""
    return math.log2(np.abs(change).max() / LIMIT)


def _round(values: NDArray[Any]) -> NDArray[np.int32]:
    rounded = np.rint(values)
    return np.asarray(rounded.clip(-LIMIT, LIMIT, out=rounded), np.int32)


def _bits(values: NDArray[Any]) -> NDArray[np.int64]:
    if values.dtype != np.float32:
        raise ValueError("only float32 can be coded relatively")
    return values.view(np.int32).astype(np.int64)


def _change(record: Record, height: int, width: int) -> NDArray[np.float64]:
    match record:
        case [Kind.SAME]:
            return np.zeros((height, width))
        case [Kind.QUANTISED, int(level), bytes(data)]:
            steps = decode_rows(data, height, width).astype(np.float64)
        case [Kind.LOW_RANK, int(level), bytes(gains), bytes(a), bytes(b)]:
            steps = _product(gains, a, b, height, width)
        case _:
            raise ValueError("it has the wrong fields")
    steps *= _step_at(level)
    return steps


def _product(gains: bytes, a: bytes, b: bytes, height: int, width: int) -> NDArray[np.float64]:
    weights = np.frombuffer(gains, "<u2").astype(np.float64)
    if len(weights) > min(height, width, MAX_RANK):
        raise ValueError("its rank is too high")
    left, right = decode_rows(a, len(weights), height), decode_rows(b, len(weights), width)
    # Whole numbers throughout, so the order of summation cannot matter. Adding 0 clears -0.
    product: NDArray[np.float64] = (left.T * weights) @ right.astype(np.float64)
    product += 0.0
    return product


def _add(old: NDArray[Any], change: NDArray[np.float64]) -> NDArray[Any]:
    if old.dtype.kind != "f":
        raise ValueError("only floats can be quantised")
    total = change.reshape(old.shape)
    total += old
    largest = np.finfo(old.dtype).max
    return total.clip(-largest, largest, out=total).astype(old.dtype, copy=False)
