"""Small ResNets for training from scratch. docs/models.md has their layouts."""

from collections import OrderedDict

from timm.models.resnet import BasicBlock
from torch import nn

STEM_WIDTH = 32


def small_resnet(blocks: list[tuple[int, int]], bands: int, classes: int) -> nn.Module:
    """Stack a stem, one basic block for each `(width, stride)`, and a linear classifier."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(bands, STEM_WIDTH, 3, stride=2, padding=1, bias=False),
        bn1=nn.BatchNorm2d(STEM_WIDTH),
        act1=nn.ReLU(inplace=True),
    )
    inputs = STEM_WIDTH
    for number, (width, stride) in enumerate(blocks, start=1):
        shortcut = None
        if stride != 1 or width != inputs:
            projection = nn.Conv2d(inputs, width, 1, stride=stride, bias=False)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(width))
        layers[f"block{number}"] = BasicBlock(inputs, width, stride, shortcut)
        inputs = width
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(inputs, classes))
    return nn.Sequential(layers)
