"""Every run of the benchmark, named WORKLOAD/VARIANT."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.codecs import NNCodec, eden, fp16, sparse_ternary
from benchmarks.exchanges import BothWays, Exchange, PowerSGD


@dataclass(frozen=True)
class Case:
    method: str
    """Cases of one method form one line of the plot."""
    preset: str
    settings: dict[str, Any] = field(default_factory=dict)
    exchange: Callable[[], Exchange] | None = None
    """A rival, in place of the app's wire."""
    on_reference: bool = False
    """Train on the server's reference set alone."""
    lost: float = 0
    """The share of the updates that never reach the server."""
    seeds: int = 1

    def on(self, settings: dict[str, Any], seeds: int = 1) -> "Case":
        return replace(self, settings=self.settings | settings, seeds=seeds)


def _rival(method: str, exchange: Callable[[], Exchange]) -> Case:
    return Case(method, "eurosat-fedavg", exchange=exchange)


def _powersgd(rank: int, feedback: float = 1) -> Case:
    return _rival("PowerSGD", partial(PowerSGD, rank, feedback))


def _stc(density: float, feedback: float = 1) -> Case:
    codec = partial(sparse_ternary, density=density)
    return _rival("Sparse ternary", partial(BothWays, codec, feedback))


def _nncodec(size: int) -> Case:
    return _rival("NNCodec", lambda: BothWays(NNCodec(size), 1))


def _eden(bits: int) -> Case:
    # Unbiased, and at one bit its error is too large for feedback to settle.
    return _rival(
        "EDEN", lambda: BothWays(partial(eden, bits=bits, rng=np.random.default_rng(0)), 0)
    )


_QUICK = {"data.fraction": 0.25, "num-server-rounds": 10}
_S = {"model.name": "resnet12", "model.pretrained": False, "data.partition": "dirichlet"}
_HALF = _S | {"fraction-train": 0.5}
# As many pixels in a batch, and so as many steps, as on P.
_M = {"data.name": "eurosat-mosaic", "data.partition": "dirichlet", "train.batch-size": 16}
_FEDAVG = Case("Dense FedAvg", "eurosat-fedavg")
_FEDX = Case("FedX", "eurosat")
_ACCURATE = Case("FedX", "eurosat-accurate")
_CODEC_ALONE = Case("Our codec alone", "eurosat-fedavg", {"wire.ratio": 1000})
_PRUNING_ALONE = Case("Our pruning alone", "eurosat", {"wire.ratio": None})
_RANDOM = Case("FedX, random scores", "eurosat", {"prune.scorer": "random"})
_SMALL = Case(
    "Small model, our codec",
    "eurosat",
    # A random cut of fresh weights before round 1 is a narrow model from scratch.
    {"model.pretrained": False, "prune.warmup": 0, "prune.repair": False}
    | {"prune.scorer": "random", "prune.scope": "layer"},
)
_REFERENCE = Case("Reference set alone", "eurosat-fedavg", {"train.epochs": 2}, on_reference=True)

CASES = {
    "P/fedavg": _FEDAVG.on({}, seeds=3),
    "P/fedx": _FEDX.on({}, seeds=3),
    "P/fedx-accurate": _ACCURATE.on({}, seeds=3),
    "P/nncodec-90k": _nncodec(90_000),
    "P/powersgd-1-half-feedback": _powersgd(1, 0.5),
    "P/reference-alone": _REFERENCE,
    "quick/fedavg": _FEDAVG.on(_QUICK),
    "quick/fedx": _FEDX.on(_QUICK),
    "quick/codec-alone": _CODEC_ALONE.on(_QUICK),
    "quick/pruning-alone": _PRUNING_ALONE.on(_QUICK),
    "quick/random-scores": _RANDOM.on(_QUICK),
    "quick/small-model": _SMALL.on(_QUICK),
    "quick/fp16": _rival("fp16", partial(BothWays, fp16, 0)).on(_QUICK),
    "quick/eden-1": _eden(1).on(_QUICK),
    "quick/powersgd-2": _powersgd(2).on(_QUICK),
    "quick/powersgd-2-half-feedback": _powersgd(2, 0.5).on(_QUICK),
    "quick/stc-0.007": _stc(0.007).on(_QUICK),
    "quick/stc-0.007-half-feedback": _stc(0.007, 0.5).on(_QUICK),
    "quick/nncodec-90k": _nncodec(90_000).on(_QUICK),
    "quick-lossy/fedavg": replace(_FEDAVG.on(_QUICK), lost=0.3),
    "quick-lossy/fedx": replace(_FEDX.on(_QUICK), lost=0.3),
    "quick-lossy/fedx-accurate": replace(_ACCURATE.on(_QUICK), lost=0.3),
    "S/fedavg": _FEDAVG.on(_S, seeds=3),
    "S/fedx-accurate": _ACCURATE.on(_S, seeds=3),
    "S/fedx-90": _FEDX.on(_S | {"wire.ratio": 200}, seeds=3),
    "S-half/fedavg": _FEDAVG.on(_HALF, seeds=3),
    "S-half/fedx-accurate": _ACCURATE.on(_HALF, seeds=3),
    "M/fedavg": _FEDAVG.on(_M),
    "M/fedx": _ACCURATE.on(_M | {"wire.ratio": 320}),
}
