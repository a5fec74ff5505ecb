"""The cut: planned and checked before round 1, made after the warm-up."""

import bisect
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from logging import INFO

import torch
from flwr.common.logger import log
from torch import Tensor, nn

from fedx_flower.errors import FedXError
from fedx_flower.federation.options import Options
from fedx_flower.federation.payload import copied_state, to_state_dict
from fedx_flower.federation.reference import Reference, labelled_by, read_reference
from fedx_flower.pruning.budget import counts_within, sensitivities
from fedx_flower.pruning.depth import Batches, candidate_rates, guesses, hits, hold_out, is_harmless
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.flow import OUTPUT
from fedx_flower.pruning.masks import (
    Mask,
    Scores,
    axis_masks,
    counts_at_quantile,
    counts_at_rate,
    counts_globally,
    keep_highest,
    removed,
)
from fedx_flower.pruning.repair import SAMPLE, measure_statistics, repair
from fedx_flower.pruning.slim import load_slim
from fedx_flower.relevance import SCORERS, score
from fedx_flower.relevance.controls import random
from fedx_flower.wire.snapshot import Layout, Snapshot, kept_values, with_masks

SCOPES = ("layer", "global", "budget")
UNLABELLED_RATE = 0.5
"""The deepest default cut where no labels show how much the model has learnt."""


@dataclass(frozen=True)
class Cut:
    model: Snapshot
    mask: Mask | None
    verdict: str
    scores: Scores | None = None


class Cutter:
    """Scores a model on the reference set and masks each layer's least relevant units."""

    def __init__(self, model: nn.Module, reference: Reference, options: Options) -> None:
        scorer, scope, seed = options.scorer, options.scope, options.seed
        rate, quantile = options.rate, options.quantile
        if not callable(scorer) and scorer not in SCORERS:
            raise FedXError(
                f"The scorer must be one of {', '.join(SCORERS)} or a function, not {scorer!r}."
            )
        if scope not in (*SCOPES, None):
            raise FedXError(f"The scope must be one of {', '.join(SCOPES)}, not {scope!r}.")
        if rate is not None and quantile is not None:
            raise FedXError("Give a rate or a quantile, not both.")
        self._scorer = scorer if callable(scorer) else SCORERS[scorer]
        self._model, self._seed = copy.deepcopy(model), seed
        self._rate, self._quantile = rate, quantile
        self._batches, self._has_labels = read_reference(reference, self._model)
        self.labelled_batches = self._batches if self._has_labels else []
        images, labels = (part[:2] for part in self._batches[0])
        self._units = find_units(self._model, images)
        for sentence in self._units.describe_whole():
            log(INFO, "%s", sentence)

        self._held_out: Batches = []
        self._depth_is_named = rate is not None or quantile is not None
        if self._depth_is_named:
            self._layer_counts(rate)  # refuses what is out of reach
        else:
            self._batches, self._held_out = hold_out(self._batches, seed)

        sizes = [image.shape for batch, _ in self._batches for image in batch]
        can_stack = len(sizes) > 1 and len(set(sizes)) == 1
        by_default = not self._depth_is_named and can_stack
        self._scope = scope or ("budget" if by_default else "layer")
        self._repairs = by_default if options.repair is None else options.repair
        if self._repairs or self._scope == "budget":
            if not can_stack:
                raise FedXError("A budget or a repair needs several reference images of one size.")
            self._images = torch.cat([batch for batch, _ in self._batches])
        # A model that cannot be scored should fail now, not after hours of warm-up.
        if self._units.groups:
            try:
                score(self._scorer, self._model, self._units.groups, [(images, labels)], seed)
            except RuntimeError as error:
                raise FedXError(f"The scorer fails on this model: {error}") from error

    def sample_layout(self, dense: Layout) -> Layout:
        """Return a layout that takes as many bytes in a frame as the cut's can."""
        scores = random(self._model, self._units.groups, self._batches, self._seed)
        halves = keep_highest(scores, counts_at_quantile(self._units, 0.5))
        return with_masks(dense, axis_masks(self._units.groups, halves))

    def cut(self, dense: Snapshot, as_sent: Callable[[Snapshot], Snapshot]) -> Cut:
        """Cut a model. `as_sent` tells what clients would decode of a candidate."""
        cut = self._choose(dense, as_sent)
        return replace(cut, verdict=" ".join([cut.verdict, *self._units.describe_whole(OUTPUT)]))

    def _choose(self, dense: Snapshot, as_sent: Callable[[Snapshot], Snapshot]) -> Cut:
        if not self._units.groups:
            return Cut(dense, None, "No cut: the model has no units that can be cut.")
        cut_to = self._measure(dense)
        if self._depth_is_named:
            return cut_to(self._rate)
        if not self._held_out:
            return Cut(dense, None, "No cut: the reference set is too small to check one.")

        guessed = guesses(self._held_out)
        # Fresh statistics may help the model, or harm it if the reference set is skewed.
        uncut = [hits(model, self._held_out) for model in (self._module(dense), self._model)]
        before = max(uncut, key=lambda found: int(found.sum()))

        @cache
        def attempt(rate: float) -> tuple[Cut, Tensor]:
            cut = cut_to(rate)
            return cut, hits(self._module(as_sent(cut.model)), self._held_out)

        def right(found: Tensor) -> str:
            return f"{int(found.sum())} of {len(found)}"

        rates = candidate_rates(self._units, before, guessed)
        labels = "held-out reference labels"
        if not self._has_labels:
            rates = [rate for rate in rates if rate <= UNLABELLED_RATE]
            labels += " (the uncut model's own answers)"
        safe = bisect.bisect_left(
            rates, True, key=lambda rate: not is_harmless(before, attempt(rate)[1], guessed)
        )
        if not safe:
            evidence = f"The uncut model gets {right(before)} {labels} right"
            return Cut(dense, None, f"No cut: none was shown to be harmless. {evidence}.")
        cut, after = attempt(rates[safe - 1])
        return replace(
            cut,
            verdict=f"{cut.verdict} Chose rate {rates[safe - 1]:g}, at which the model gets "
            f"{right(after)} {labels} right, against {right(before)} uncut.",
        )

    def _measure(self, dense: Snapshot) -> Callable[[float | None], Cut]:
        """Score a model once. Return a function that cuts it to a rate, or to the quantile."""
        model, units = self._model, self._units
        model.load_state_dict(to_state_dict(dense.tensors))
        if not self._has_labels:
            self._batches = labelled_by(model, self._batches)
            self._held_out = labelled_by(model, self._held_out)
        if self._repairs:
            # The mean of clients' statistics does not describe the mean of their weights.
            measure_statistics(model, self._images)
            dense = _snapshot_of(model, dense.layout)
        scores = score(self._scorer, model, units.groups, self._batches, self._seed)
        if self._scope == "budget":
            sample = self._images[:: math.ceil(len(self._images) / SAMPLE)]
            sensitivity = sensitivities(model, units, scores, sample)

        def cut_to(rate: float | None) -> Cut:
            counts = self._layer_counts(rate)
            if self._scope == "global":
                counts = counts_globally(units, scores, quantile=self._quantile, rate=rate)
            elif self._scope == "budget":
                counts = counts_within(units, scores, sensitivity, units.count_parameters(counts))
            mask = keep_highest(scores, counts)
            cut = dense.under(with_masks(dense.layout, axis_masks(units.groups, mask)))
            if self._repairs:
                slim = self._module(cut)
                repair(slim, model, units, mask, self._images)
                cut = _snapshot_of(slim, cut.layout)
            verdict = f"Removed {removed(units, counts):.1%} of the parameters."
            return Cut(cut, mask, verdict, scores)

        return cut_to

    def _layer_counts(self, rate: float | None) -> dict[str, int]:
        if rate is None:
            return counts_at_quantile(self._units, self._quantile or 0)
        return counts_at_rate(self._units, rate)

    def _module(self, snapshot: Snapshot) -> nn.Module:
        return load_slim(copy.deepcopy(self._model), to_state_dict(snapshot.tensors))


def _snapshot_of(model: nn.Module, layout: Layout) -> Snapshot:
    return Snapshot(layout, kept_values(layout, copied_state(model.state_dict()), slim=True))
