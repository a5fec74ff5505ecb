"""An entropy coder for rows of small integers, on constriction's ANS."""

from functools import cache

import constriction
import numpy as np
from numpy.typing import NDArray

LIMIT = 4095
"""The largest magnitude that can be coded."""
TABLES = 64


def encode_rows(rows: NDArray[np.int32]) -> bytes:
    """Return one byte a row, which names the table that fits it best, and then the code."""
    tables = _borders().searchsorted(np.abs(rows).sum(axis=1) / rows.shape[1])
    coder = constriction.stream.stack.AnsCoder()
    for table in sorted(set(tables.tolist()), reverse=True):
        coder.encode_reverse(rows[tables == table].ravel() + LIMIT, _model(table))
    return b"".join(
        [tables.astype(np.uint8).tobytes(), coder.get_compressed().astype("<u4").tobytes()]
    )


def decode_rows(data: bytes, count: int, length: int) -> NDArray[np.int32]:
    """Return `count` rows of `length` integers. Raises ValueError if `data` holds anything else."""
    tables = np.frombuffer(data, np.uint8, count)
    if tables.max(initial=0) >= TABLES:
        raise ValueError("a row names an unknown table")
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(data[count:], "<u4").astype(np.uint32))
    rows = np.empty((count, length), np.int32)
    for table in sorted(set(data[:count])):
        chosen = tables == table
        rows[chosen] = coder.decode(_model(table), chosen.sum() * length).reshape(-1, length)
    if not coder.is_empty():
        raise ValueError("the code is longer than its rows")
    rows -= LIMIT
    return rows


def _weights(table: int) -> NDArray[np.float64]:
    """A Student's t shape, from nearly all zeros in table 0 to a spread of about a thousand.

    Only +, * and / appear, since they round alike on every processor, and exp and pow do not.
    """
    width = 8**table / (4 * 7**table)
    ratio = np.arange(-LIMIT, LIMIT + 1) / width
    base = 1 + ratio * ratio / 8
    square = base * base
    weights: NDArray[np.float64] = 1 / (square * square * square * square)
    return weights


@cache
def _model(table: int) -> "constriction.stream.model.Categorical":
    return constriction.stream.model.Categorical(_weights(table), perfect=False)


@cache
def _borders() -> NDArray[np.float64]:
    """Return the mean magnitudes of a row at which each table gives way to the next."""
    magnitudes = np.abs(np.arange(-LIMIT, LIMIT + 1))
    typical = np.array([np.average(magnitudes, weights=_weights(table)) for table in range(TABLES)])
    borders: NDArray[np.float64] = np.sqrt(typical[:-1] * typical[1:])
    return borders
