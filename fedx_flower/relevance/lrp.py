"""Layer-wise Relevance Propagation (Bach et al. 2015)."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor, nn

from fedx_flower.pruning.depth import Batches
from fedx_flower.pruning.masks import Scores
from fedx_flower.pruning.units import Group
from fedx_flower.relevance.taps import Maps, Taps


def lrp(model: nn.Module, groups: Sequence[Group], batches: Batches, seed: int) -> Scores:
    """Score a unit by its relevance for the true classes.

    Units that only steer a gate get none, and are scored by gradient times activation.
    """
    taps = Taps(model, groups, batches[0][0])
    scores = taps.scores(batches, partial(relevance, taps))
    if unreached := [group for group in groups if not scores[group.name].any()]:
        taps = Taps(model, unreached, batches[0][0])
        scores |= taps.scores(batches, partial(_gradient_times_activation, taps))
    return scores


def relevance(taps: Taps, images: Tensor, labels: Tensor) -> Maps:
    """Spread the true classes' logits back to the taps."""
    # zennit loads torchvision, with its data sets and drawing code, which no client needs.
    from fedx_flower.relevance.rules import Rules

    with closing(Rules()) as rules:
        logits, inputs = taps.run(images, labels, rules.make)
        return _backward(logits, inputs, logits.detach())


def _gradient_times_activation(taps: Taps, images: Tensor, labels: Tensor) -> Maps:
    logits, inputs = taps.run(images, labels)
    gradients = _backward(logits, inputs, torch.ones_like(logits))
    return {key: gradient * inputs[key] for key, gradient in gradients.items()}


def _backward(logits: Tensor, inputs: Maps, start: Tensor) -> Maps:
    if not logits.requires_grad:
        return {key: torch.zeros_like(x) for key, x in inputs.items()}
    maps = torch.autograd.grad(logits, list(inputs.values()), start, materialize_grads=True)
    return dict(zip(inputs, maps, strict=True))
