"""Spend a given number of bytes on a change to a model, where they remove the most error.

The error of a tensor is measured against its own norm, as that is how it disturbs the layer's
output. One precision, relative to that norm, sets every tensor's quantiser step and rank.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.errors import FedXError
from fedx_flower.wire import records
from fedx_flower.wire.frame import Record, packed_size
from fedx_flower.wire.matrix import Matrix
from fedx_flower.wire.snapshot import Slot, Tensors

STATISTICS = ("running_mean", "running_var")
"""BatchNorm estimates these afresh each round, so their errors do not add up."""
_STATISTICS_COARSENESS = 4
_FULL = 0.985
"""A frame that fills this much of its limit ends the search."""
_FULL_ENOUGH = 0.8
_MAX_TRIALS = 24


def write_within(size: int, new: Tensors, old: Tensors) -> list[Record]:
    """Return the most precise records from `old` towards `new` that fit in `size` bytes."""
    changes = [_Change(key, new[key], tensor) for key, tensor in old.items()]
    least = [change.write(math.inf) for change in changes]
    if packed_size(least) > size:
        raise FedXError(
            f"The ratio is too high: a frame for this model needs {packed_size(least) - size} more "
            "bytes than it allows, before any weight changes."
        )
    matrices = [matrix for change in changes for matrix in change.matrices]
    typical = statistics.median([change.typical for change in changes if change.typical] or [1e-3])

    def search(*, factors_only: bool) -> list[Record]:
        def write(precision: float) -> list[Record]:
            while True:
                trial = [change.write(precision, factors_only) for change in changes]
                # More components would only make a trial that is too long longer still.
                if packed_size(trial) > size or not sum(matrix.deepen() for matrix in matrices):
                    return trial

        return _search(write, size, 8 * typical) or least

    found = search(factors_only=False)
    if packed_size(found) > _FULL_ENOUGH * size:
        return found
    # A large tensor's plain values may jump from none to too many. Its rank grows by degrees.
    trials = found, search(factors_only=True)
    return min(trials, key=lambda trial: sum(map(_Change.error, changes, trial)))


def is_coded(key: str, tensor: NDArray[Any]) -> bool:
    """Tell whether a tensor can be sent with loss."""
    return tensor.dtype == np.float32 if key.endswith("running_var") else tensor.dtype.kind == "f"


def _search(write: Callable[[float], list[Record]], size: int, start: float) -> list[Record] | None:
    """Find a precision that nearly fills `size`, by secants on the logarithms of both.

    It comes from the coarse side in short steps, since fine trials are the slow ones.
    """
    best, best_size, level, slope = None, 0, math.log2(start), 1.0
    fine, coarse, last = level - 24, math.inf, None
    for _ in range(_MAX_TRIALS):
        trial = write(2**level)
        found = packed_size(trial)
        fine, coarse = (fine, level) if found <= size else (level, coarse)
        if best_size <= found <= size:
            best, best_size = trial, found
        if best_size >= _FULL * size or coarse - fine < 0.01:
            break
        excess = math.log2(found / (size * (1 + _FULL) / 2))
        if last is not None:
            slope = max(0.02, (last[1] - excess) / (level - last[0]))
        last = level, excess
        level += min(max(excess / slope, -2), 4)
        if not fine < level < coarse:
            level = (fine + coarse) / 2
    return best


class _Change:
    """One tensor's change, analysed once and then written at any precision."""

    def __init__(self, key: str, new: NDArray[Any], old: NDArray[Any]) -> None:
        self._new, self._old = new, old
        self._is_variance = key.endswith("running_var")
        self._coarseness = _STATISTICS_COARSENESS if key.endswith(STATISTICS) else 1
        self._is_same = np.array_equal(new, old)  # by value: averaging turns -0.0 into 0.0
        self._is_exact = not is_coded(key, old)
        self._is_exact |= self._is_variance and np.signbit(np.stack([new, old])).any().item()
        self.matrices: list[Matrix] = []
        self.typical = 0.0
        """The precision whose step is the change's root mean square."""
        if self._is_same or self._is_exact:
            return
        if not np.isfinite(new).all():
            raise FedXError(f"{key} holds NaN or infinite values.")
        if self._is_variance:
            return
        wide = [x.astype(np.result_type(x, np.float32), copy=False) for x in (new, old)]
        change = wide[0] - wide[1]
        self._norm = max(float(np.linalg.norm(x)) for x in wide)
        self._taps = math.prod(old.shape[2:])
        self._means = None
        if self._taps > 1:
            # Neighbouring pixels are alike, so most of a kernel's change is common to its taps.
            kernels = change.reshape(*old.shape[:2], self._taps)
            means = kernels @ np.full(self._taps, 1 / self._taps, change.dtype)
            change, self._means = kernels - means[..., None], Matrix(means)
        self._rest = Matrix(records.as_matrix(change))
        self.matrices = [self._rest, self._means] if self._means else [self._rest]
        energy = self._rest.energy + (self._taps * self._means.energy if self._means else 0)
        if not math.isfinite(energy + self._norm):
            raise FedXError(f"{key} holds values too large to code.")
        self._is_same = energy == 0 or self._norm == 0  # too small to square
        if not self._is_same:
            self.typical = math.sqrt(energy / old.size) / self._norm

    def error(self, record: Record) -> float:
        """Return the squared relative error that a record leaves in a weight."""
        if not self.typical:
            return 0.0
        sent = records.read(record, Slot(self._old.dtype, self._old.shape), self._old)
        return float(np.square(np.subtract(sent, self._new, dtype=float) / self._norm).sum())

    def write(self, precision: float, factors_only: bool = False) -> Record:
        if self._is_exact:
            return records.exact(self._new, self._old)
        if self._is_same or precision == math.inf:
            return [records.Kind.SAME]
        precision *= self._coarseness
        if self._is_variance:
            return records.relative(self._new, self._old, precision * math.sqrt(self._old.size))
        step = precision * self._norm
        if self._means is None:
            return self._rest.write(step, factors_only)
        means = self._means.write(step / math.sqrt(self._taps), factors_only)
        return records.kernels(means, self._rest.write(step, factors_only))
