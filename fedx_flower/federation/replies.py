"""A node's reply, in the same form for both of Flower's APIs, and why one may be left out."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from logging import WARNING
from typing import Any

import numpy as np
from flwr.common.logger import log

from fedx_flower.errors import FedXError
from fedx_flower.federation.payload import STYPE
from fedx_flower.wire.frame import UPGRADE
from fedx_flower.wire.snapshot import Tensors

MOST_SAMPLES = 10**9
_LARGEST_VALUE = 1e15
"""The codec sums squares in float32."""
NO_MOD = "It neither reads nor writes frames. Is fedx_mod first in its ClientApp's mods?"
NO_SECURE_AGGREGATION = (
    "FedX cannot work with secure aggregation: each client codes its update in its own way, so "
    "the server must decode them one by one."
)
# What Flower and NumPy say when a frame reaches code that expects plain arrays.
_SIGNS = {STYPE: NO_MOD, "contains pickled": NO_MOD, "secaggplus": NO_SECURE_AGGREGATION}


@dataclass(frozen=True, eq=False)
class Reply:
    node: int
    error: str | None = None
    frame: bytes | None = None
    weight: Any = None
    metrics: Hashable = None
    """The names and lengths of its metrics."""
    original: Any = None
    """What Flower delivered."""
    max_norm: float | None = None
    """Set for an outlier that cannot be rejected. Its update is clipped to this norm."""


def sift(
    replies: list[Reply], take: Callable[[Reply], None] = lambda reply: None
) -> tuple[list[Reply], list[Reply]]:
    """Take each node's first good reply. Return those, and an error for each of the others."""
    good: dict[int, Reply] = {}
    failures = []
    # In this order, float sums depend on neither arrival times nor random node ids.
    replies = sorted(replies, key=lambda reply: hashlib.sha256(reply.frame or b"").digest())
    counts = Counter(reply.metrics for reply in replies if reply.error is None and _counts(reply))
    metrics = max(counts, key=counts.__getitem__, default=None)
    for reply in replies:
        try:
            _check(reply, metrics)
            if reply.node in good:
                raise FedXError("It answered twice.")
            take(reply)
            good[reply.node] = reply
        except FedXError as error:
            failures.append(reject_reply(reply.node, str(error)))
    return list(good.values()), failures


def reject_reply(node: int, reason: str) -> Reply:
    """Log that the reply of `node` is rejected for `reason`, and return it as an error."""
    log(WARNING, "Left out node %s: %s", node, reason)
    return Reply(node, reason)


def check_values(tensors: Tensors, old: Tensors, whose: str) -> None:
    """Refuse values that no training gives. A constant, such as a mask of -inf, may hold any."""
    for key, tensor in tensors.items():
        peak = float(np.abs(tensor).max(initial=0)) if tensor.dtype.kind == "f" else 0
        if not peak < _LARGEST_VALUE and not np.array_equal(tensor, old[key]):
            raise FedXError(f"{whose} {key} holds NaN, or values beyond {_LARGEST_VALUE:g}.")


def is_set_up_wrongly(reason: str) -> bool:
    """Tell whether trying again cannot help."""
    return any(sign in reason for sign in (NO_MOD, NO_SECURE_AGGREGATION, UPGRADE))


def _check(reply: Reply, metrics: Hashable) -> None:
    if reply.error is not None:
        raise FedXError(next((_SIGNS[s] for s in _SIGNS if s in reply.error), reply.error))
    if not _counts(reply):
        raise FedXError(
            f"Its sample count is {reply.weight!r:.40}. It must give one, in its only "
            f"MetricRecord, above 0 and below {MOST_SAMPLES:,}."
        )
    if reply.metrics != metrics:
        raise FedXError("Its metrics have other names or lengths than most replies'.")


def _counts(reply: Reply) -> bool:
    return isinstance(reply.weight, int | float) and 0 < reply.weight < MOST_SAMPLES
