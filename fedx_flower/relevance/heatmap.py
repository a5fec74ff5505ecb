"""Where in an image a model finds a class."""

import copy
from contextlib import closing

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedx_flower.errors import FedXError
from fedx_flower.pruning.depth import multi_hot
from fedx_flower.pruning.graph import Call
from fedx_flower.relevance.taps import Taps

FINEST = 16
"""Cells along an image's longer side. At a finer grain the epsilon rule shows mostly noise."""
EARLY = 1 / 3
"""The share of the feature maps that is left out, for the same reason."""


def heat_maps(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Return each pixel's relevance for the given classes, as (images, height, width).

    It is the smoothed mean of LRP's maps over the model's later feature maps, or the map of the
    image itself where there are none, as in a ViT. Positive values speak for the classes, and
    negative ones against. What biases contribute has no place, and is left out. Where LRP has no
    rule, gradient times activation stands in.

    Args:
        labels: For each image, a class index or a multi-hot row. An index is set against the
            mean of all classes, since a softmax ignores what they share.
    """
    if len(images) == 1:  # some models cannot take a single image
        return heat_maps(model, images[[0, 0]], labels[[0, 0]])[:1]
    model = copy.deepcopy(model).eval()
    taps = Taps(model, [], images)
    count = min(-(-len(images) // taps.capacity(images)), len(images) // 2)
    maps = []
    for part in zip(images.tensor_split(count), labels.tensor_split(count), strict=True):
        try:
            maps.append(_explain(model, taps, *part, by_rules=True))
        except FedXError:
            maps.append(_explain(model, taps, *part, by_rules=False))
    return torch.cat(maps)


@torch.enable_grad()
def _explain(
    model: nn.Module, taps: Taps, images: Tensor, labels: Tensor, *, by_rules: bool
) -> Tensor:
    # zennit loads torchvision, with its data sets and drawing code, which no client needs.
    from fedx_flower.relevance.rules import Rules

    images = images.detach().clone().requires_grad_()
    read: dict[int, Tensor] = {}

    def note(_module: nn.Module, inputs: tuple[Tensor]) -> None:
        read[id(inputs[0])] = inputs[0]

    readers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.AdaptiveAvgPool2d)]
    hooks = [module.register_forward_pre_hook(note, prepend=True) for module in readers]
    try:
        with closing(Rules()) as rules:
            every_class = images.new_ones(len(images), 1)
            logits, _ = taps.run(images, every_class, rules.make if by_rules else Call.run)
            maps = [x for x in read.values() if _has_places(x, len(images))] or [images]
            maps = maps[int(EARLY * len(maps)) :]
            weights = multi_hot(labels, logits.shape[1]).to(logits)
            if labels.ndim == 1:
                weights = weights - weights.mean(1, keepdim=True)
            explained = weights * logits.detach()
            start = explained if by_rules else weights
            shares = torch.autograd.grad(logits, maps, start, materialize_grads=True)
    finally:
        for hook in hooks:
            hook.remove()
    if not by_rules:
        shares = tuple(gradient * x.detach() for gradient, x in zip(shares, maps, strict=True))
    return torch.stack([_spread(share, images) for share in shares]).mean(0)


def _has_places(x: Tensor, images: int) -> bool:
    return x.requires_grad and x.ndim == 4 and len(x) == images and x[0, 0].numel() > 1


def _spread(shares: Tensor, images: Tensor) -> Tensor:
    """Sum a map over its channels, and spread it smoothly over the pixels."""
    size, cells = images.shape[2:], shares.sum(1, keepdim=True)
    density = cells * cells[0].numel() / size.numel()
    if (longest := max(cells.shape[2:])) > FINEST:
        coarse = [max(1, round(side * FINEST / longest)) for side in cells.shape[2:]]
        density = F.interpolate(density, coarse, mode="bilinear", antialias=True)
    if min(density.shape[2:]) > 2:  # a strided layer reads every other cell, which leaves a grid
        padded = F.pad(density, (1, 1, 1, 1), "replicate")
        density = F.avg_pool2d(F.avg_pool2d(padded, 2, stride=1), 2, stride=1)
    return F.interpolate(density, size, mode="bilinear")[:, 0]
