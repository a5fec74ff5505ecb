"""How deep a cut may go when the user names no rate, judged on images that the cut never saw."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedx_flower.pruning.masks import removed
from fedx_flower.pruning.units import Units

Batches = Sequence[tuple[Tensor, Tensor]]

RATES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
TOLERANCE = 0.03
"""The share of what the model has learnt that may be lost, before training wins some back."""


def hold_out(batches: Batches, seed: int) -> tuple[Batches, Batches]:
    """Split the images at random into a half to score and repair on, and a half to check on.

    Each half is batched anew, since some models cannot take a single image.
    """
    sizes = [len(labels) for _, labels in batches]
    is_held = torch.from_numpy(np.random.default_rng(seed).permutation(sum(sizes)) % 2 == 1)

    def chosen(flags: Tensor) -> Batches:
        pairs = zip(batches, flags.split(sizes), strict=True)
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for (images, labels), keep in pairs:
            if keep.any():
                by_shape[images.shape[1:]].append((images[keep], labels[keep]))
        half: list[tuple[Tensor, Tensor]] = []
        for parts in by_shape.values():
            images, labels = (torch.cat(column) for column in zip(*parts, strict=True))
            count = max(1, min(math.ceil(len(labels) / max(sizes)), len(labels) // 2))
            half += zip(images.tensor_split(count), labels.tensor_split(count), strict=True)
        return half

    return chosen(~is_held), chosen(is_held)


def candidate_rates(units: Units, before: Tensor, guessed: int) -> list[float]:
    """List the rates that can be reached, up to the share of the task that the model has learnt.

    A half-trained model survives a deep cut, but would have used those units later.
    """
    learnt = (int(before.sum()) - guessed) / max(1, len(before) - guessed)
    highest = removed(units, {group.name: 1 for group in units.groups})
    return [rate for rate in RATES if rate <= min(learnt, highest)]


@torch.no_grad()
def hits(model: nn.Module, batches: Batches) -> Tensor:
    """Tell for each true label whether the model names it, given as many tries as its image has."""
    logits = torch.cat([model.eval()(images) for images, _ in batches])
    return _named(logits, multi_hot(torch.cat([labels for _, labels in batches]), logits.shape[1]))


def guesses(batches: Batches) -> int:
    """Count the hits of always naming the commonest classes."""
    truth = multi_hot(torch.cat([labels for _, labels in batches]), -1)
    return int(_named(truth.sum(0).expand(truth.shape), truth).sum())


def is_harmless(before: Tensor, after: Tensor, guessed: int) -> bool:
    """Tell whether the loss of hits, plus its standard error, is within the tolerance.

    What a model has learnt is its lead over guessing. So an untrained model is never cut, and
    neither is one with too few images to judge by.
    """
    lost, won = int((before & ~after).sum()), int((after & ~before).sum())
    lead = int(before.sum()) - guessed
    return max(0, lost - won) + math.sqrt(lost + won + 1) <= TOLERANCE * lead


def multi_hot(labels: Tensor, classes: int) -> Tensor:
    """Return a row of flags for each image, from class indices or from such rows."""
    return (F.one_hot(labels.long(), classes) if labels.ndim == 1 else labels) > 0


def _named(logits: Tensor, truth: Tensor) -> Tensor:
    ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (ranks < truth.sum(1, keepdim=True))[truth]
