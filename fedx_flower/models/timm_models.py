"""timm's models, fitted to the data's bands and image size."""

import difflib
from collections.abc import Sequence

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from timm.layers.patch_embed import PatchEmbed
from timm.models import PretrainedCfg, is_model_in_modules
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fedx_flower.colours import COLOURS
from fedx_flower.errors import FedXError

_PINNED = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "vit_base_patch16_224": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
"""So that sites with different releases of timm start from the same weights."""

_FROM_SCRATCH = "To train from scratch, set model.pretrained=false."


def timm_model(
    name: str, bands: Sequence[str], classes: int, size: tuple[int, int], *, pretrained: bool
) -> nn.Module:
    name = _PINNED.get(name, name)
    config = _config(name)
    is_vit = is_model_in_modules(name, ["vision_transformer", "deit"])
    try:
        model: nn.Module = timm.create_model(
            name,
            pretrained=pretrained,
            pretrained_cfg_overlay={"file": _weights(name, config), "custom_load": False}
            if pretrained
            else None,
            in_chans=3 if pretrained else len(bands),
            num_classes=classes,
            img_size=size if config.fixed_input_size and not is_vit else None,
        )
        if pretrained:
            first = config.first_conv or ()
            for layer in [first] if isinstance(first, str) else first:
                _adapt(model.get_submodule(layer), bands)
        if isinstance(model, VisionTransformer):
            _resize(model, size)
        with torch.no_grad():
            model.eval()(torch.zeros(2, len(bands), *size))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise FedXError(
            f"{name} cannot take {len(bands)} bands of {size[0]}x{size[1]} pixels: {error}"
        ) from error
    return model.train()


def colour_shares(bands: Sequence[str]) -> Tensor:
    """Return how much of the red, green and blue filters (rows) each band (column) gets.

    A band of a colour's name gets its filter. The filters of missing colours are shared evenly
    between the other bands, which otherwise start at zero: a grey scene looks as it did before.
    """
    shares = torch.tensor([[float(band.lower() in names) for band in bands] for names in COLOURS])
    others = shares.sum(0) == 0
    shares[shares.sum(1) == 0] = others.float() if others.any() else 1
    return shares / shares.sum(1, keepdim=True)


def _adapt(layer: nn.Module, bands: Sequence[str]) -> None:
    shares = colour_shares(bands)
    if shares.equal(torch.eye(3)):
        return
    if not isinstance(layer, nn.Conv2d) or layer.groups != 1:
        raise ValueError(f"its pretrained first layer is no plain convolution. {_FROM_SCRATCH}")
    # Not a matrix product, whose rounding differs between processors.
    parts = layer.weight.detach()[:, :, None] * shares[:, :, None, None]
    layer.weight = nn.Parameter(parts[:, 0] + parts[:, 1] + parts[:, 2])
    layer.in_channels = len(bands)


def _resize(model: VisionTransformer, size: tuple[int, int]) -> None:
    """Resample the position embedding. Images are padded to whole patches, not cropped."""
    patches = model.patch_embed
    if isinstance(patches, PatchEmbed):
        height, width = (-(-s // p) * p for s, p in zip(size, patches.patch_size, strict=True))
        patches.strict_img_size, patches.dynamic_img_pad = False, (height, width) != size
        size = height, width
    model.set_input_size(size)


def _config(name: str) -> PretrainedCfg:
    if not timm.is_model(name):
        known = [*timm.list_models(), "resnet6", "resnet12"]
        (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
        raise FedXError(f"model.name = {name}: no such model. The nearest valid one is {nearest}.")
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        raise FedXError(f"model.name = {name}: {error}") from error


def _weights(name: str, config: PretrainedCfg) -> str:
    """Return the file of pretrained weights. timm would ask the hub even when it is cached."""
    if not config.hf_hub_id:
        raise FedXError(f"timm has no pretrained weights for {name} on the hub. {_FROM_SCRATCH}")
    where = config.hf_hub_id, "model.safetensors"
    if isinstance(cached := try_to_load_from_cache(*where), str):
        return cached
    try:
        return hf_hub_download(*where)
    except OSError as error:
        raise FedXError(
            f"Could not download the weights of {config.hf_hub_id}: {error}\n{_FROM_SCRATCH}"
        ) from error
