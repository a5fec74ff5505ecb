"""The architectures, by name."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from fedx_flower.models.small_resnet import small_resnet
from fedx_flower.models.timm_models import timm_model

_SMALL: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet6": partial(small_resnet, [(64, 2), (128, 2)]),
    "resnet12": partial(small_resnet, [(64, 2), (64, 1), (128, 2), (128, 1), (256, 2)]),
}


def build_model(
    name: str,
    bands: int | Sequence[str],
    classes: int,
    *,
    pretrained: bool,
    seed: int,
    size: tuple[int, int] = (64, 64),
) -> nn.Module:
    """Build a start model. The same arguments give the same weights, on server and client.

    Args:
        bands: Their names, in the images' order, or their number. Three are red, green and blue.
        size: The images' height and width.
    """
    if isinstance(bands, int):
        bands = ("red", "green", "blue") if bands == 3 else [""] * bands
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if name in _SMALL:
            return _SMALL[name](len(bands), classes)
        return timm_model(name, bands, classes, size, pretrained=pretrained)
