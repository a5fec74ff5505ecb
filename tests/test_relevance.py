"""What all scorers share, and Integrated Gradients."""

import copy

import numpy as np
import pytest
import torch
from nets import Tokens, images, make, small_convnext
from torch import nn
from torch.nn import functional as F

from fedx_flower.errors import FedXError
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.units import Axis, Group
from fedx_flower.relevance import SCORERS, score
from fedx_flower.relevance.ig import STEPS, conductance
from fedx_flower.relevance.taps import Taps

LABELS = torch.tensor([3, 1, 4, 9])
FLAGS = F.one_hot(LABELS, 10) + F.one_hot((LABELS + 3) % 10, 10)


def scores_of(scorer, model, batches=None):
    groups = find_units(model, images()).groups
    return score(SCORERS.get(scorer, scorer), model, groups, batches or [(images(), LABELS)], 7)


@pytest.mark.parametrize(("labels", "steps", "error"), [(LABELS, STEPS, 0.4), (FLAGS, 500, 0.02)])
@pytest.mark.parametrize(
    ("name", "cuts"),
    [
        ("resnet6", [["fc"], ["block2.conv2", "block2.downsample.0"]]),
        ("convnext", [["head.fc"], ["stages.2.downsample.1"]]),
        ("vit", [["head"], ["patch_embed.proj"]]),
    ],
)
def test_ig_is_complete_across_each_cut_through_the_model(name, cuts, labels, steps, error):
    # LayerNorm over only a few channels is nearly singular somewhere along the path.
    model, x = small_convnext(dims=(32,) * 4) if name == "convnext" else make(name), images()
    axes = [Axis(f"{layer}.weight", 1, 0, None) for cut in cuts for layer in cut]
    maps = conductance(Taps(model, [Group("", 0, axes)], x), x, labels, steps)
    truth = labels if labels.ndim == 2 else F.one_hot(labels, 10)
    rise = ((model(x) - model(0 * x)) * truth).sum(1)
    for cut in cuts:
        total = sum(maps[f"{layer}.weight"].flatten(1).sum(1) for layer in cut)
        assert (total - rise).norm() < error * rise.norm()


@pytest.mark.parametrize("scorer", SCORERS)
def test_scoring_repeats_and_leaves_the_model_untouched(scorer):
    model = make("resnet6").train()
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        np.testing.assert_equal(scores_of(scorer, model), scores_of(scorer, model))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
@pytest.mark.parametrize("last", [nn.LogSoftmax(dim=1), nn.Sigmoid()])
def test_a_final_softmax_or_sigmoid_is_looked_through(scorer, last):
    plain = make("hand-written")
    found = [scores_of(scorer, nn.Sequential(plain, *more)) for more in ([], [last])]
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
def test_a_row_of_flags_scores_as_a_class_index_does(scorer):
    model, rows = make("vit"), [(images(), F.one_hot(LABELS, 10).float())]
    np.testing.assert_equal(scores_of(scorer, model, rows), scores_of(scorer, model))


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
def test_a_large_batch_is_scored_in_small_passes_with_the_same_result(scorer, monkeypatch):
    model, batches, sizes = make("hand-written"), [(images(12), torch.arange(12) % 10)], []
    expected = scores_of(scorer, model, batches)
    monkeypatch.setattr("fedx_flower.relevance.taps._MOST_VALUES", 60_000)
    model.register_forward_pre_hook(lambda _module, inputs: sizes.append(len(inputs[0])))
    found = scores_of(scorer, model, batches)
    assert max(sizes) == 4
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4 * values.max())


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
def test_a_muted_head_scores_nothing(scorer):
    model = make("vit")
    with torch.no_grad():
        model.blocks[0].attn.proj.weight[:, 12:18] = 0
    assert (scores_of(scorer, model)["blocks.0.attn.qkv"] > 0).tolist() == [True, True, False, True]


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
def test_a_sequence_first_model_scores_as_its_batch_first_twin(scorer):
    np.testing.assert_allclose(
        *(scores_of(scorer, Tokens(first))["layer.linear1"] for first in (True, False)), rtol=1e-3
    )


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
def test_a_layer_whose_output_is_dropped_adds_nothing_to_the_scores(scorer):
    def run_the_spare(fc, inputs):
        fc.spare(*inputs)

    model = make("pooled")
    expected = scores_of(scorer, model)
    model.fc.spare = nn.Linear(12, 3)
    model.fc.register_forward_pre_hook(run_the_spare)
    np.testing.assert_equal(scores_of(scorer, model), expected)


def test_magnitude_sums_the_filters_of_a_residual_group():
    model = make("resnet6")
    block = model.block1
    expected = block.conv2.weight[5].abs().sum() + block.downsample[0].weight[5].abs().sum()
    assert scores_of("magnitude", model)["block1.conv2"][5] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda *_: None, "dict with the key 'conv'"),
        (lambda *_: {"conv": [1, 2]}, r"12 units, and its scores have shape \(2,\)"),
        (lambda *_: {"conv": torch.full([12], torch.inf)}, "conv are not finite"),
    ],
)
def test_what_a_users_scorer_returns_is_checked(scorer, message):
    with pytest.raises(FedXError, match=message):
        scores_of(scorer, make("pooled"))


@pytest.mark.parametrize("scorer", ["lrp", "ig", "magnitude"])
def test_scores_that_are_not_finite_stop_the_cut(scorer):
    model = make("pooled")
    model.conv.weight.data[3] = torch.nan
    with pytest.raises(FedXError, match="not finite"):
        scores_of(scorer, model)
