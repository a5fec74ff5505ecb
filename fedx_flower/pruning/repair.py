"""After a cut, refit each layer to give what it gave before, from the inputs it has left."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedx_flower.pruning.graph import Call, image_axes, watch_layers
from fedx_flower.pruning.masks import Mask, axis_masks
from fedx_flower.pruning.units import Units

RIDGE = 0.3
"""The pull towards the old weights, against the inputs' mean variance. A weaker one fits
the reference images too closely, and its larger changes cost more bytes."""
SAMPLE = 128
"""Enough images for a mean."""
_CHUNK = 32
_MOST_VALUES = 2**27
"""Of all layers' outputs, which are held at once. Where images would give more, fewer are used."""
_WIDEST = 8192
"""The most inputs a unit for which weights are refitted; the Gram matrix has its square."""


@torch.no_grad()
def measure_statistics(model: nn.Module, images: Tensor) -> None:
    """Set BatchNorm's running statistics to those of `images`, with dropout off."""
    count = math.ceil(len(images) / SAMPLE)
    chunks = [images[first::count] for first in range(count)]  # the images may be sorted by class
    norms = [m for m in model.eval().modules() if isinstance(m, _BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for seen, chunk in enumerate(chunks, start=1):
        for norm in norms:
            norm.train().momentum = 1 / seen
        model(chunk)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum


@torch.no_grad()
def repair(slim: nn.Module, dense: nn.Module, units: Units, mask: Mask, images: Tensor) -> None:
    """Refit `slim` in place by ridge regression, front to back. Needs no labels."""
    masks, state = axis_masks(units.groups, mask), slim.state_dict()
    axes = image_axes(dense.eval(), images)
    targets: dict[str, list[Tensor]] = defaultdict(list)

    def note(key: str, layer: Call) -> Tensor:
        output: Tensor = layer.run()
        if key in units.layers and key in axes:
            keep = masks.get(key, {}).get(0, np.ones(len(layer.weight), bool))
            targets[key].append(
                _rows(layer, output.movedim(axes[key], 0))[:, torch.from_numpy(keep)]
            )
        return output

    def refit(key: str, layer: Call) -> Any:
        if key in targets:
            by_image = layer.on(layer.input.movedim(axes[key], 0))
            _refit(by_image, state.get(units.layers[key] or ""), torch.cat(targets.pop(key)))
        return layer.run()

    with watch_layers(dense, note):
        dense(images[:2])
    values = sum(outputs.pop().numel() for outputs in targets.values()) / 2
    images = images[:: min(math.ceil(len(images) * values / _MOST_VALUES), len(images) // 2)]
    for chunk in images.tensor_split(math.ceil(len(images) / _CHUNK)):
        with watch_layers(dense, note):
            dense(chunk)
    # One pass over all images, in which each layer sees what the repaired ones before it give.
    with watch_layers(slim.eval(), refit):
        slim(images)


def _refit(layer: Call, running_mean: Tensor | None, targets: Tensor) -> None:
    """Fit one layer. A constant error goes into its bias, or into the BatchNorm that follows."""
    errors = targets - _rows(layer, layer.run())
    if errors.norm() <= 1e-5 * targets.norm():  # nothing before this layer was cut
        return
    bias = layer.get(2, "bias")
    has_offset = bias is not None or running_mean is not None

    offset = errors.mean(0).double()
    if layer.weight[0].numel() <= _WIDEST:
        offset = _refit_weights(layer, errors, offset if has_offset else None)
    if bias is not None:
        bias += offset
    elif running_mean is not None:
        running_mean -= offset


def _refit_weights(layer: Call, errors: Tensor, offset: Tensor | None) -> Tensor:
    """Fit the errors, less `offset` if the layer can take one, and return the offset then left."""
    weight, width, count = layer.weight, layer.weight[0].numel(), len(errors)
    gram = errors.new_zeros(width, width, dtype=torch.float64)
    cross, mean = gram.new_zeros(width, len(weight)), gram.new_zeros(width)
    chunks = layer.input.split(_CHUNK)
    for x, error in zip(chunks, errors.split(count // len(layer.input) * _CHUNK), strict=True):
        patches = _patches(layer, x)
        gram += patches.T @ patches / count
        cross += patches.T @ error / count
        mean += patches.sum(0) / count
    if offset is not None:
        gram -= mean.outer(mean)
        cross -= mean.outer(offset)

    gram.diagonal().add_(RIDGE * gram.diagonal().mean().abs() + 1e-12)
    change = torch.linalg.solve(gram, cross).T
    weight += change.reshape(weight.shape)
    left: Tensor = (0 if offset is None else offset) - change @ mean
    return left


def _patches(layer: Call, x: Tensor) -> Tensor:
    """Return one row for each output position: the inputs that the layer's filters see there."""
    if layer.name == "linear":
        return _rows(layer, x)
    # Each channel goes alone through the same convolution, with one filter for each tap.
    kernel = layer.weight.shape[2:]
    taps = torch.eye(kernel.numel()).to(x).view(-1, 1, *kernel)
    picker = layer.replace({layer.slot(1, "weight"): taps, layer.slot(2, "bias"): None})
    picked = picker.on(x.flatten(0, 1)[:, None]).run()
    return _rows(layer, picked.reshape(len(x), -1, *picked.shape[2:]))


def _rows(layer: Call, values: Tensor) -> Tensor:
    return values.movedim(layer.channel_dim, -1).flatten(0, -2)
