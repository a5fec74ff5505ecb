"""A ResNet's stem in training, with a fraction of the memory traffic.

The stem's convolution makes the network's largest map, and BatchNorm, ReLU and pooling pass over it
some twenty times a step. But where BatchNorm's weight is positive, both it and ReLU keep the order
of values, so pooling can come first. The large map then gives only its maxima and its moments, a
few images at a time, while they are in the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.models import ResNet
from torch import Tensor, nn

_KINDS = nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d
_PIXELS_AT_ONCE = 8 * 64 * 64


@contextmanager
def pooling_first(model: nn.Module) -> Iterator[None]:
    """Reorder the stem of a plain ResNet that is in training. Other models are left alone."""
    stem = [model.conv1, model.bn1, model.act1, model.maxpool] if type(model) is ResNet else []
    if tuple(map(type, stem)) != _KINDS:
        yield
        return
    conv, norm, _, pool = stem
    forwards = [partial(_stem, conv, norm, pool), *[nn.Identity().forward] * 3]
    for layer, forward in zip(stem, forwards, strict=True):
        layer.forward = forward
    try:
        yield
    finally:
        for layer in stem:
            del layer.forward


def _stem(conv: Any, norm: Any, pool: Any, images: Tensor) -> Tensor:
    signs = torch.where(norm.weight < 0, -1, 1)  # a negative weight's sign moves into the filter
    filters, parts = conv.weight * signs.view(-1, 1, 1, 1), []
    for some in images.split(max(1, _PIXELS_AT_ONCE // images[0, 0].numel())):
        maps = conv._conv_forward(some, filters, None)
        parts.append((nn.MaxPool2d.forward(pool, maps), *_Moments.apply(maps)))
    peaks, means, variances = zip(*parts, strict=True)
    shares = images.new_tensor([len(part) for part in peaks]) / len(images)
    mean = shares @ torch.stack(means)
    variance = shares @ (torch.stack(variances) + (torch.stack(means) - mean).square())

    with torch.no_grad():
        count = len(images) * maps[0, 0].numel()
        norm.running_mean.lerp_(mean * signs, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    scale = norm.weight * signs * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return torch.addcmul(shift.view(-1, 1, 1), torch.cat(peaks), scale.view(-1, 1, 1)).relu_()


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. `torch.var_mean` is several times slower."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(maps, None, None, 0)
        ctx.save_for_backward(maps, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        maps, mean = ctx.saved_tensors
        count = maps[:, 0].numel()
        slope = 2 * of_variance / count
        offset = of_mean / count - slope * mean
        return torch.addcmul(offset.view(-1, 1, 1), maps, slope.view(-1, 1, 1))
