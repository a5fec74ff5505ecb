"""FedX (Büyüktaş, Klotz and Demir, arXiv 2508.06256) as a Flower strategy."""

import os
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn

from fedx_flower.federation.base import FramedStrategy
from fedx_flower.federation.options import OnCut, Options
from fedx_flower.federation.reference import Reference
from fedx_flower.relevance import Scorer


class FedX(FramedStrategy):
    """FedAvg with coded updates, that cuts each layer's least relevant units after a warm-up.

    Clients need `fedx_mod`. Further keyword arguments are those of `FedAvg`.

    Args:
        model: The architecture. It is copied; the weights come from `start`'s `initial_arrays`.
        reference: Batches that the server may see: images, `(images, labels)` or dictionaries.
            An image's label is a class index, or a row of 0s and 1s. Read once.
        strategy: Another strategy to sample and aggregate with, in place of FedAvg's arguments.
            Differential privacy goes here, not around FedX.
        rate: The share of the parameters to remove; 0 turns pruning off. Unless given, as many
            as held-out reference images allow.
        quantile: Instead of `rate`, the share of each layer's units to remove.
        warmup: The trained rounds before the cut. Half of the rounds unless given.
        scorer: `"lrp"`, `"ig"`, `"magnitude"`, `"random"`, or a function of your own.
        scope: `"layer"` cuts the same share of every layer. `"global"` has one threshold for all.
            `"budget"` leaves as many parameters as `"layer"`, shared out by each layer's
            relevance and sensitivity on the reference set.
            The default is `"layer"` with a rate or a quantile, and `"budget"` without.
        repair: Whether to refit the kept weights on the reference set after the cut. By
            default, only when no rate or quantile is given.
        ratio: How many times fewer bytes than dense FedAvg to send; 1 is lossless. Unless given,
            each frame is about a fiftieth of the dense model.
        budget: Instead of `ratio`, the most bytes to and from one client in one round.
        seed: The seed of the random scorer.
        start_is_shared: Whether clients can build the start model (see `FedXMod`). Those whose
            copy has another hash are sent the model.
        quorum: The share of the sampled clients whose updates a round needs.
        checkpoint: A file to keep the run's state in after each trained round.
        resume: Whether to go on from that file, if it exists.
        warm_start: The checkpoint of a lossless run that stopped at the end of this one's warm-up,
            with no cut made. A run that has no checkpoint of its own yet begins there.
        on_cut: Called with the uncut model and the cut, before clients see it.
        screen_updates: Whether to reject updates that are implausible beside the other replies,
            earlier rounds and the reference set.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        reference: Reference,
        strategy: Strategy | None = None,
        rate: float | None = None,
        quantile: float | None = None,
        warmup: int | None = None,
        scorer: str | Scorer = "lrp",
        scope: str | None = None,
        repair: bool | None = None,
        ratio: float | None = None,
        budget: int | None = None,
        seed: int = 0,
        start_is_shared: bool = False,
        quorum: float = 0.5,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        warm_start: str | os.PathLike[str] | None = None,
        on_cut: OnCut | None = None,
        screen_updates: bool = True,
        **fedavg: Any,
    ) -> None:
        options = Options(
            *(rate, quantile, warmup, scorer, scope, repair, ratio, budget, seed),
            *(start_is_shared, quorum, checkpoint, resume, warm_start, on_cut, screen_updates),
        )
        super().__init__(model, reference, options, strategy, fedavg)
