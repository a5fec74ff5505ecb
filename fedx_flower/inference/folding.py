"""Folding BatchNorm into the convolutions before it, which saves a pass over each feature map."""

from collections import Counter

from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fedx_flower.pruning.graph import trace
from fedx_flower.pruning.ops import Op


def fold_batch_norms(model: nn.Module, example: Tensor) -> None:
    """Change a model in eval mode, in place. It answers as before on images of this size.

    A layer that calls no `conv2d` at this size, as a small-map convolution does, stays as it is.
    """
    steps = trace(model, example).steps
    uses = Counter(id(tensor) for call, _ in steps for tensor in call.tensors)
    convs = {id(m.weight): m for m in model.modules() if isinstance(m, nn.Conv2d)}
    makers = {
        id(results[0]): convs.get(id(call.weight))
        for call, results in steps
        if call.name == "conv2d"
    }
    inputs = {
        id(call.get(1, "running_mean")): call.input for call, _ in steps if call.op is Op.BATCH_NORM
    }
    for name, norm in list(model.named_modules()):
        if type(norm) not in (nn.BatchNorm2d, BatchNormAct2d):
            continue
        maps = inputs.get(id(norm.running_mean))
        conv = makers.get(id(maps))
        if conv and all(uses[id(x)] == 1 for x in (maps, conv.weight, norm.running_mean)):
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            model.set_submodule(name, getattr(norm, "act", nn.Identity()))
