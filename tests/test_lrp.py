"""LRP against slow versions written from the formulas, an oracle, and conservation."""

import numpy as np
import pytest
import torch
from nets import images, make, shaken, small_convnext, small_vit
from timm.layers import SqueezeExcite
from torch import nn
from torch.nn import functional as F

from fedx_flower.errors import FedXError
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.units import Axis, Group
from fedx_flower.relevance import score
from fedx_flower.relevance.lrp import lrp, relevance
from fedx_flower.relevance.taps import Taps

LABELS = torch.tensor([3, 1, 4, 9])


def arriving(model, x, labels, *layers):
    """The relevance that each of the layers hands to its input."""
    axes = [Axis(f"{layer}.weight", 1, 0, None) for layer in layers]
    maps = relevance(Taps(model, [Group("", 0, axes)], x), x, labels)
    return [maps[axis.key] for axis in axes]


class Slow:
    """A value, and a way to hand relevance back from it with explicit matrices."""

    def __init__(self, value, back=lambda relevance: None):
        self.value, self._back, self.relevance = value.detach(), back, 0

    def take(self, relevance):
        self.relevance = self.relevance + relevance
        self._back(relevance)

    def linear(self, function):
        """R_i = sum_j x_i w_ij R_j / z_j. The bias in z_j keeps its share."""
        x, z = self.value, function(self.value).detach()
        w = torch.autograd.functional.jacobian(function, x).reshape(z.numel(), x.numel())
        shares = x.flatten() * w / z.reshape(-1, 1)
        return Slow(z, lambda r: self.take((r.flatten() @ shares.nan_to_num()).view(x.shape)))

    def pointwise(self, function):
        return Slow(function(self.value), self.take)

    def layer_norm(self, norm):
        deviation = (self.value.var(-1, keepdim=True, correction=0) + norm.eps).sqrt()
        return self.linear(
            lambda x: (x - x.mean(-1, keepdim=True)) / deviation * norm.weight + norm.bias
        )

    def __add__(self, other):
        total = self.value + other.value
        return Slow(total, lambda r: [term.take(r * term.value / total) for term in (self, other)])

    def explain(self, label):
        self.take(self.value * F.one_hot(label, 10))


@pytest.mark.parametrize("fused", [True, False])
def test_a_transformer_follows_the_formulas(fused):
    model = small_vit(depth=1, embed_dim=8, num_heads=2).double()
    x, block = images(1).double(), model.blocks[0]
    block.attn.fused_attn = fused
    tokens = Slow(model._pos_embed(model.patch_embed(x)))
    normed = tokens.layer_norm(block.norm1)
    q, k, _ = block.attn.qkv(normed.value).view(5, 3, 2, 4).unbind(1)
    weights = (torch.einsum("ihd,jhd->hij", q, k) / 2).softmax(-1).detach()
    values = normed.linear(lambda x: block.attn.qkv(x).view(5, 3, 2, 4)[:, 2])
    heads = values.linear(lambda v: torch.einsum("hij,jhd->ihd", weights, v).reshape(1, 5, 8))
    middle = tokens + heads.linear(block.attn.proj)
    neurons = middle.layer_norm(block.norm2).linear(block.mlp.fc1).pointwise(F.gelu)
    last = (middle + neurons.linear(block.mlp.fc2)).layer_norm(model.norm)
    last.linear(lambda x: model.head(x[:, 0])).explain(LABELS[:1])
    torch.testing.assert_close(last.value, model.forward_features(x))

    layers = [f"blocks.0.{name}" for name in ("attn.qkv", "attn.proj", "mlp.fc2")]
    expected = [step.relevance for step in (normed, heads, neurons)]
    torch.testing.assert_close(arriving(model, x, LABELS[:1], *layers), expected, atol=1e-5, rtol=0)


def test_a_convnext_block_follows_the_formulas():
    block = small_convnext().stages[0].blocks[0]
    model = nn.Sequential(nn.Conv2d(3, 6, 1), block, nn.Flatten(), nn.Linear(6 * 9, 10)).double()
    start = Slow(images(1, 3).double())
    stream = start.linear(model[0])
    mixed = stream.linear(lambda x: block.conv_dw(x).movedim(1, -1))
    neurons = mixed.layer_norm(block.norm).linear(block.mlp.fc1).pointwise(F.gelu)
    branch = neurons.linear(block.mlp.fc2).linear(lambda x: (x * block.gamma).movedim(-1, 1))
    (stream + branch).linear(model[2:]).explain(LABELS[:1])
    found = arriving(model, start.value, LABELS[:1], "0", "1.mlp.fc2")
    torch.testing.assert_close(found, [start.relevance, neurons.relevance], atol=1e-5, rtol=0)


def test_a_gate_takes_no_relevance_and_groupnorm_follows_the_formula():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(inplace=True), SqueezeExcite(8, 1)
    model = shaken(nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 10))).double()
    start, norm = Slow(images(1, 2).double()), model[1]
    made = start.linear(lambda x: model[0](x).view(2, -1))
    deviation = (made.value.var(1, keepdim=True, correction=0) + norm.eps).sqrt()
    active = made.linear(
        lambda x: (((x - x.mean(1, True)) / deviation).view(8, 4).T * norm.weight + norm.bias).T
    ).pointwise(F.silu)
    maps = active.value.reshape(1, 8, 2, 2)
    gate = (model[3](maps) / maps).detach()
    active.linear(lambda x: x.reshape(gate.shape) * gate).linear(model[4:]).explain(LABELS[:1])
    found, at_gate = arriving(model, start.value, LABELS[:1], "0", "3.fc2")
    torch.testing.assert_close(found, start.relevance, atol=1e-5, rtol=0)
    assert not at_gate.any()

    x = images(4, 2).double()
    assert score(lrp, model, find_units(model, x).groups, [(x, LABELS)])["3.fc1"].any()


@pytest.mark.parametrize("name", ["resnet18", "resnet12", "hand-written", "pooled"])
def test_on_a_relu_network_a_score_is_the_gradient_of_the_units_scale(name):
    # LRP runs in batches and the oracle one image at a time, so their rounding differs. In float32
    # that can flip the sign of a ReLU input near 0, where the gradient is discontinuous.
    model, x = make(name).double(), images().double()
    groups = find_units(model, x).groups
    scores = score(lrp, model, groups, [(x[:3], LABELS[:3]), (x[3:], LABELS[3:])])
    oracle = dict.fromkeys(scores, 0)
    for image, label in zip(x, LABELS, strict=True):
        model.zero_grad()
        model(image[None])[0, label].backward()
        for group in groups:
            read = [(model.get_parameter(a.key), a.places) for a in group.axes if a.dim == 1]
            by_unit = [(w * w.grad).transpose(0, 1)[places].flatten(1).sum(1) for w, places in read]
            oracle[group.name] += sum(by_unit).abs().detach().numpy()
    for group, expected in oracle.items():
        np.testing.assert_allclose(scores[group], expected, atol=1e-5 * expected.max())


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 8, 8), nn.InstanceNorm2d(4, affine=True)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 1), nn.Linear(64, 10)

    def forward(self, x):
        y = self.norm(self.first(x))
        y = torch.addcmul(y, F.local_response_norm(y, 2), self.up(y), value=0.5)
        return self.head(F.normalize(y.flatten(1)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(32, 16), nn.RMSNorm(16)
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 12), nn.Linear(8, 10)

    def forward(self, x):
        a, b = self.norm(self.first(x[:, 0])).chunk(2, -1)
        return self.head(self.layer((F.silu(a) * b).transpose(0, 1)).mean(0))


@pytest.mark.parametrize("labels", [LABELS, torch.tensor([[1, 0] * 5, [0, 0, 1, 1, 0] * 2] * 2)])
@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("resnet18", "conv1"),
        ("convnext", "stem.0"),
        ("vit", "patch_embed.proj"),
        ("efficientnet_b0", "conv_stem"),
        ("gated", "first"),
        ("assorted", "first"),
    ],
)
def test_relevance_is_conserved_when_no_bias_takes_any(name, first, labels):
    torch.manual_seed(1)
    own = {"gated": Gated, "assorted": Assorted}
    model, x = (own[name]().eval() if name in own else make(name)).double(), images().double()
    for key, value in model.state_dict().items():
        if key.endswith(("bias", "running_mean", "pos_embed", "cls_token")):
            value.zero_()
        elif key.endswith("running_var") and name == "efficientnet_b0":
            value.fill_(0.5)
    truth = labels if labels.ndim == 2 else F.one_hot(labels, 10)
    logits = (model(x) * truth).sum(1)
    assert logits.abs().min() > 1e-3
    found = arriving(model, x, labels, first)[0].flatten(1).sum(1)
    torch.testing.assert_close(found, logits, rtol=1e-3, atol=0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


@pytest.mark.parametrize(("function", "name"), [(torch.sin, "sin"), (Doubled.apply, "Doubled")])
def test_an_operation_without_a_rule_is_refused_by_name(function, name):
    model = make("hand-written")
    model.fc1.register_forward_hook(lambda _module, _inputs, y: function(y))
    with pytest.raises(FedXError, match=f"no rule for {name}"):
        score(lrp, model, find_units(model, images()).groups, [(images(), LABELS)])
