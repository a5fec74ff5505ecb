"""Turn a model into a physically smaller one."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

_QUERIES = re.compile("q|in_proj|c_attn")
_HEAD_SIZES = (
    *("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads"),
    *("attn_dim", "inner_dim", "all_head_size"),
)


def load_slim(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """Load `state` into `model`, resizing its layers in place to fit, and return it.

    Resized layers get new parameters, so build the optimiser afterwards.
    """
    for module in resize(model, state).modules():
        if isinstance(module, nn.Conv2d):
            _stride_first(module)
    return model


def resize(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """As `load_slim`, with every layer still making the calls that it made."""
    widths = {}
    for key, old in model.state_dict(keep_vars=True).items():
        if key not in state or state[key].shape == old.shape:
            continue
        path, _, name = key.rpartition(".")
        new = torch.empty(state[key].shape, dtype=old.dtype, device=old.device)
        is_parameter = isinstance(old, nn.Parameter)
        module = model.get_submodule(path)
        setattr(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
        widths[module] = len(old), len(new)
    for module, (old_width, width) in widths.items():
        _note_sizes(module, old_width, width)
    for module in model.modules():
        queries = next((m for name, m in module.named_children() if _QUERIES.search(name)), None)
        if queries in widths:
            _scale(module, _HEAD_SIZES, *widths[queries])
    model.load_state_dict(state)
    return model


def _stride_first(conv: nn.Conv2d) -> None:
    """Let a narrow 1x1 convolution skip pixels before it runs, which gives the same result.

    On a CPU, oneDNN corrupts memory in the gradient of a strided, channels-last 1x1 convolution
    that has fewer inputs than a vector register has floats (seen in torch 2.14).
    """
    is_narrow = conv.weight.shape[1] < 16
    if is_narrow and (conv.kernel_size, conv.padding) == ((1, 1), (0, 0)) and max(conv.stride) > 1:
        conv.register_forward_pre_hook(partial(_skip_pixels, conv.stride))
        conv.stride = (1, 1)


def _skip_pixels(stride: tuple[int, ...], _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _note_sizes(module: nn.Module, old_width: int, width: int) -> None:
    if isinstance(module, _ConvNd):
        if module.groups > 1:
            _scale(module, ("groups",), old_width, width)
        module.out_channels, module.in_channels = width, module.weight.shape[1] * module.groups
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _BatchNorm):
        module.num_features = width
    elif isinstance(module, nn.GroupNorm):
        _scale(module, ("num_groups", "num_channels"), old_width, width)


def _scale(module: nn.Module, names: tuple[str, ...], old_width: int, width: int) -> None:
    for name in names:
        if type(size := vars(module).get(name)) is int:
            setattr(module, name, size * width // old_width)
