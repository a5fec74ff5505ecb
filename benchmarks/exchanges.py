"""How one round's changes reach the server, and their mean reaches the clients."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.codecs import Codec
from fedx_flower.wire.records import as_matrix
from fedx_flower.wire.snapshot import Tensors

Exchange = Callable[[Mapping[int, Tensors], Mapping[int, float]], tuple[Tensors, int, int]]
"""Takes each client's changes and share of the samples.

Returns the change to the global model, all clients' bytes up, and one client's bytes down.
"""
_SERVER = -1


class BothWays:
    """One codec up and down. Each end adds `feedback` times what it could not send last time."""

    def __init__(self, codec: Codec, feedback: float) -> None:
        self._codec, self._feedback = codec, feedback
        self._owed: dict[int, Tensors] = defaultdict(dict)

    def __call__(
        self, changes: Mapping[int, Tensors], shares: Mapping[int, float]
    ) -> tuple[Tensors, int, int]:
        mean: Tensors = {}
        bytes_up = 0
        for client, change in changes.items():
            decoded, size = self._send(client, change)
            bytes_up += size
            mean = {key: mean.get(key, 0) + shares[client] * x for key, x in decoded.items()}
        decoded, bytes_down = self._send(_SERVER, mean)
        return decoded, bytes_up, bytes_down

    def _send(self, end: int, change: Tensors) -> tuple[Tensors, int]:
        wanted = {key: x + self._owed[end].get(key, 0) for key, x in change.items()}
        decoded, size = self._codec(wanted)
        if self._feedback:
            self._owed[end] = {key: self._feedback * (wanted[key] - decoded[key]) for key in wanted}
        return decoded, size


class PowerSGD:
    """Vogels et al. 2019: one warm-started power step on the mean, so two exchanges a round.

    The factors travel as float16, which halves the paper's bytes.
    """

    def __init__(self, rank: int, feedback: float) -> None:
        self._rank, self._feedback = rank, feedback
        self._owed: dict[str, Any] = {}
        self._rights: Tensors = {}

    def __call__(
        self, changes: Mapping[int, Tensors], shares: Mapping[int, float]
    ) -> tuple[Tensors, int, int]:
        def all_reduce(parts: Mapping[int, NDArray[Any]]) -> NDArray[np.float16]:
            sent = [np.float32(shares[c]) * part.astype(np.float16) for c, part in parts.items()]
            return np.asarray(np.sum(sent, axis=0), np.float16)

        decoded, size = {}, 0
        for key, like in next(iter(changes.values())).items():
            owed = self._owed.setdefault(key, {})
            wanted = {c: as_matrix(change[key]) + owed.get(c, 0) for c, change in changes.items()}
            if key not in self._rights:
                shape = like[0].size, min(self._rank, *as_matrix(like).shape)
                self._rights[key] = np.random.default_rng(0).standard_normal(shape, np.float32)
            start = np.linalg.qr(self._rights[key]).Q
            sent_left = all_reduce({c: matrix @ start for c, matrix in wanted.items()})
            left = np.linalg.qr(sent_left.astype(np.float32)).Q
            sent_right = all_reduce({c: matrix.T @ left for c, matrix in wanted.items()})
            self._rights[key] = sent_right.astype(np.float32)
            product = left @ self._rights[key].T
            owed.update({c: self._feedback * (matrix - product) for c, matrix in wanted.items()})
            decoded[key] = product.reshape(like.shape)
            size += sent_left.nbytes + sent_right.nbytes
        return decoded, size * len(changes), size
