"""Finding units, and slimming a model to the ones that stay."""

import copy

import numpy as np
import pytest
import torch
from nets import arrays, images, make, shaken, small_vit, state
from torch import nn
from torch.nn import functional as F

from fedx_flower import load_slim
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.masks import axis_masks, counts_at_quantile, keep_highest, removed
from fedx_flower.pruning.repair import measure_statistics
from fedx_flower.relevance.controls import random
from fedx_flower.wire.snapshot import Snapshot, with_masks


def cut(model, quantile, units=None):
    units = units or find_units(model, images(2))
    counts = counts_at_quantile(units, quantile or 0)
    if quantile is None:
        rng = np.random.default_rng(0)
        counts = {name: rng.integers(-(-size // 2), size) for name, size in counts.items()}
    mask = keep_highest(random(model, units.groups, [], 1), counts)
    dense = Snapshot.dense(arrays(model))
    return mask, dense.under(with_masks(dense.layout, axis_masks(units.groups, mask)))


@torch.no_grad()
def assert_slim_equals_masked(model, quantile, units, x):
    mask, snapshot = cut(model, quantile, units)
    slim = load_slim(copy.deepcopy(model), state(snapshot.tensors))
    found = slim(x)
    assert found.std(0).norm() > 1e-4 * found.norm()
    counts = {group: int(keep.sum()) for group, keep in mask.items()}
    assert sum(p.numel() for p in slim.parameters()) == units.count_parameters(counts)
    assert removed(units, counts) > 0

    # Masked a second way, which owes nothing to the readers found: only the makers are silenced.
    silenced = {key: value.clone() for key, value in model.state_dict().items()}
    for key, axes in axis_masks(units.groups, mask).items():
        if 0 in axes:
            silenced[key][~axes[0]] = 0
    for masked in state(snapshot.full()), silenced:
        expected = torch.func.functional_call(model, masked, x)
        assert (found - expected).norm() < 1e-3 * (expected - expected.mean(0)).norm()


@pytest.mark.parametrize(
    ("name", "reach"),
    {
        **dict.fromkeys(["resnet6", "resnet12", "resnet18", "resnet50"], 0.99),
        "convnext_atto": 0.88,
        "vit_base_patch16_224": 0.96,
        "mobilenetv2_050": 0.99,  # depthwise
        "efficientnet_b0": 0.99,  # depthwise and squeeze-excite
        "regnety_002": 0.99,  # grouped and squeeze-excite
        "densenet121": 0.99,  # concatenating
        "ghostnet_050": 0.99,  # concatenated channels in a residual sum
        "resnetv2_50d_gn": 0.99,  # GroupNorm
        "mixnet_s": 0.7,  # split channels, which stay whole
        "mobilevit_xxs": 0.9,
        "swin_tiny_patch4_window7_224": 0.6,
        "mixer_s32_224": 0.9,
        "hand-written": 0.98,
        "pooled": 0.8,
    }.items(),
)
def test_slim_outputs_equal_masked_outputs(name, reach):
    model = make(name)
    units = find_units(model, images(2))
    assert removed(units, {group.name: 1 for group in units.groups}) > reach
    for quantile in None, 0.9:  # None gives each group its own
        # Statistics that fit the cut model, or the images' signal would fade on its way.
        sized = copy.deepcopy(model)
        sized.load_state_dict(state(cut(model, quantile, units)[1].full()))
        measure_statistics(sized, images(32, seed=3))
        fitting = {key: value for key, value in sized.state_dict().items() if "running" in key}
        model.load_state_dict(fitting, strict=False)
        assert_slim_equals_masked(model, quantile, units, images())


def test_a_filter_takes_its_batchnorm_entries_and_the_next_inputs_with_it():
    model = make("resnet18")
    slim = load_slim(model, state(cut(model, 0.5)[1].tensors))
    block = slim.layer2[0]
    assert block.conv1.weight.shape == (64, 32, 3, 3)
    assert (block.conv1.out_channels, block.conv1.in_channels) == (64, 32)
    assert block.bn1.running_var.shape == block.bn1.bias.shape == (block.bn1.num_features,) == (64,)
    assert slim.fc.weight.shape == (10, 256)


def test_a_narrow_strided_shortcut_trains_in_channels_last():
    dense = nn.Conv2d(4, 7, 1, stride=2)
    slim = load_slim(
        load_slim(nn.Conv2d(32, 7, 1, stride=2), dense.state_dict()), dense.state_dict()
    )
    x = torch.randn(4, 4, 16, 15)
    dense(x).square().sum().backward()
    slim(x.contiguous(memory_format=torch.channels_last)).square().sum().backward()
    torch.testing.assert_close(slim.weight.grad, dense.weight.grad, atol=1e-3, rtol=1e-4)


def test_layers_that_are_summed_form_one_group():
    units = find_units(make("resnet18"), images())
    layers = {
        group.name: {axis.key for axis in group.axes if axis.dim == 0 and axis.key in units.layers}
        for group in units.groups
    }
    assert len(layers) == 12
    assert layers["conv1"] == {"conv1.weight", "layer1.0.conv2.weight", "layer1.1.conv2.weight"}
    assert "layer2.0.downsample.0.weight" in layers["layer2.0.conv2"]
    assert list(units.whole) == ["fc"]


@pytest.mark.parametrize("fused", [True, False])
def test_a_vit_loses_whole_heads_and_neurons(fused):
    model = small_vit(depth=1)
    model.blocks[0].attn.fused_attn = fused
    units = find_units(model, images())
    sizes = {group.name: group.size for group in units.groups}
    assert sizes == {"blocks.0.attn.qkv": 4, "blocks.0.mlp.fc1": 96}
    assert list(units.whole) == ["patch_embed.proj", "head"]
    assert_slim_equals_masked(model, 0.5, units, images())
    attention = load_slim(model, state(cut(model, 0.75)[1].tensors)).blocks[0].attn
    assert (attention.num_heads, attention.qkv.out_features, attention.head_dim) == (1, 18, 6)


class Sandwich(nn.Module):
    def __init__(self, middle, width=4):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 1), nn.Conv2d(width, 8, 1)
        self.spare, self.head = nn.Conv2d(4, 4, 1), nn.Conv2d(8, 2, 1)
        self.depthwise, self.middle = nn.Conv2d(4, 8, 3, groups=4), middle

    def forward(self, x):
        return self.head(self.last(self.middle(self, self.first(x), x[:, [0, 1, 2, 0]])))


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, y, x: y.sigmoid(),
        lambda net, y, x: y + 1,
        lambda net, y, x: y + x,
        lambda net, y, x: y * x,
        lambda net, y, x: y.flip(1),
        lambda net, y, x: y[:, [1, 0, 3, 2]],
        lambda net, y, x: y.softmax(1) * y,
        lambda net, y, x: y * (1 / y).tanh(),
        lambda net, y, x: y * y.mean(1, keepdim=True),
        lambda net, y, x: y * y.abs().max().item(),
        lambda net, y, x: x * y.shape[1],
        lambda net, y, x: y / y.size(1),
        lambda net, y, x: y if y.size(1) == 4 else y.relu(),
        lambda net, y, x: y.view(-1, 4 * 32 * 32).view(-1, 4, 32, 32),
        lambda net, y, x: y.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda net, y, x: torch.cat(y.chunk(2, 1)[::-1], 1),
        lambda net, y, x: F.pad(y[:, 1:], (0, 0, 0, 0, 1, 0)),
        lambda net, y, x: F.layer_norm(y.movedim(1, -1), y.shape[1:2]).movedim(-1, 1),
        lambda net, y, x: net.spare(net.spare(y)),
        lambda net, y, x: net.spare(y) * net.spare.weight.sum(),
        lambda net, y, x: net.spare(y) if net.training else y,
    ],
)
def test_units_that_cannot_be_cut_safely_stay_whole(middle):
    units = find_units(Sandwich(middle), images())
    assert "first" in units.whole
    assert [group.name for group in units.groups] == ["last"]


@pytest.mark.parametrize(
    ("middle", "width", "size"),
    [
        (lambda net, y, x: net.depthwise(y), 8, 4),
        (lambda net, y, x: torch.cat([x, y, net.spare(y)], 1), 12, 4),
        (
            lambda net, y, x: y * net.spare(y.mean((2, 3), keepdim=True)).sigmoid().expand_as(y),
            4,
            4,
        ),
        (lambda net, y, x: F.silu(y.chunk(2, 1)[0]) * y.chunk(2, 1)[1], 2, 2),
        (lambda net, y, x: y.relu_() if x.sum() < 1e9 else -y, 4, 4),
        (lambda net, y, x: F.interpolate(F.pad(y, (1, 1)), scale_factor=2) * x.mean(), 4, 4),
    ],
)
def test_units_are_followed_through_code_of_any_shape(middle, width, size):
    torch.manual_seed(0)
    model = Sandwich(middle, width).eval()
    units = find_units(model, images())
    assert (units.groups[0].name, units.groups[0].size) == ("first", size)
    assert_slim_equals_masked(model, 0.5, units, images())


def test_a_width_that_is_read_from_another_layer_keeps_both_whole():
    model = Sandwich(lambda net, y, x: net.spare(y).view(y.shape))
    assert [group.name for group in find_units(model, images()).groups] == ["last"]


class FixedHeads(nn.Module):
    """Attention whose code would split what is left into as many heads as before, and not fail."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 3 * 16), nn.Linear(16, 2)

    def forward(self, x):
        q, k, v = self.qkv(x[:, 0]).view(len(x), 32, 3, 4, -1).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_heads_whose_number_is_written_out_stay_whole():
    assert "code fixes" in find_units(FixedHeads(), images()).whole["qkv"]


def test_pytorchs_own_transformer_loses_neurons_and_lists_its_attention():
    layer = nn.TransformerEncoderLayer(32, 4, 20, batch_first=True)
    model = shaken(nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(96 * 32, 5)))
    units = find_units(model, images())
    assert [group.name for group in units.groups] == ["1.linear1"]
    assert "1.self_attn.out_proj" in units.whole
    assert_slim_equals_masked(model, 0.5, units, images())


def test_finding_units_changes_neither_the_model_nor_the_random_state():
    model = nn.Sequential(nn.Dropout(), make("resnet6")).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    find_units(model, images())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.get_rng_state().equal(random_state)
    assert model.training
