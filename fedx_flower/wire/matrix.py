"""One matrix of changes, analysed once and then written at any quantiser step."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.wire import records
from fedx_flower.wire.frame import Record

_BIT_PRICE = math.log(2) / 6
"""The squared error, in squared steps, that one more bit removes from a uniform quantiser."""
_FIRST_RANK = 16
_SMALL_SIDE = 128
_LARGE_SIDE = 512
"""Beyond this, more components take so long to find that they wait for `Matrix.deepen`."""
_POWER_STEPS = 3


class Matrix:
    """Goes as low-rank factors or as plain values, whichever costs less in error and bits."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        self._row_energies = np.einsum("ij,ij->i", values, values).astype(np.float64)
        self.energy = float(self._row_energies.sum())
        self._svd: tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None = None
        self._wanted_rank = 0
        self._by_level: dict[int, Record] = {}

    def deepen(self) -> bool:
        """Find more components if the latest record ran short of them, and tell whether it did."""
        rank, self._wanted_rank = self._wanted_rank, 0
        if rank:
            self._svd = _svd(self._values, rank)
        return rank > 0

    def write(self, step: float, factors_only: bool = False) -> Record:
        height, width = self._values.shape
        if self.energy == 0:
            return [records.Kind.SAME]
        if min(height, width) == 1:
            return self._quantised(step)
        variances = self._row_energies / width / step**2
        directly = width * np.minimum(variances, _cost(variances)).sum()
        self._wanted_rank = 0
        while True:
            left, strengths, right = self._svd = self._svd or _svd(self._values, _FIRST_RANK)
            energies = np.square(strengths / step, dtype=np.float64)
            costs = height * _cost(energies / height) + width * _cost(energies / width)
            rank = min(int((costs < energies).sum()), records.MAX_RANK)
            # The last components of a partial decomposition are rough.
            if rank <= 0.75 * len(strengths) or len(strengths) == min(height, width):
                break
            self._wanted_rank = 4 * len(strengths)
            if min(height, width) > _LARGE_SIDE:
                return records.low_rank(left[:rank], strengths[:rank], right[:rank], step)
            self.deepen()
        rest = max(0, self.energy / step**2 - energies[:rank].sum())
        if not factors_only and costs[:rank].sum() + rest > directly * (1 + 1e-6):
            return self._quantised(step)
        if rank == 0:
            return [records.Kind.SAME]
        return records.low_rank(left[:rank], strengths[:rank], right[:rank], step)

    def _quantised(self, step: float) -> Record:
        """Write the plain values. A search's later steps are so close that they share a level."""
        level = max(round(4 * math.log2(step)), self._finest_level)
        if level not in self._by_level:
            self._by_level[level] = records.quantised(self._values, level)
        return self._by_level[level]

    @cached_property
    def _finest_level(self) -> int:
        return records.finest_level(self._values)


def _cost(variances: NDArray[Any]) -> NDArray[Any]:
    """Estimate the error plus the price of the bits, for one Gaussian value at a step of 1."""
    cost: NDArray[Any] = 1 / 12 + _BIT_PRICE * np.log2(1 + 2 * math.pi * math.e * variances) / 2
    return cost


def _svd(matrix: NDArray[Any], rank: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return at least the first `rank` components, with both factors as rows.

    A large matrix is first narrowed by subspace iteration, in time linear in its size.
    """
    if len(matrix) > matrix.shape[1]:
        right, strengths, left = _svd(matrix.T, rank)
        return left, strengths, right
    basis = None
    if len(matrix) > max(_SMALL_SIDE, 4 * rank):
        basis = np.random.default_rng(0).standard_normal((len(matrix), rank), np.float32)
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(matrix @ (basis.T @ matrix).T).Q
        matrix = basis.T @ matrix
    left = np.linalg.eigh(matrix @ matrix.T).eigenvectors.T[::-1].copy()
    right = left @ matrix
    strengths = np.linalg.norm(right, axis=1)
    right /= np.maximum(strengths, np.finfo(right.dtype).tiny)[:, None]
    return left if basis is None else left @ basis.T, strengths, right
