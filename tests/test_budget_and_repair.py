import copy

import numpy as np
import pytest
import torch
from nets import Tokens, arrays, images, make, state
from torch import nn

from fedx_flower import load_slim
from fedx_flower.pruning.budget import counts_within, sensitivities
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.masks import axis_masks, counts_at_quantile, keep_highest
from fedx_flower.pruning.repair import measure_statistics, repair
from fedx_flower.relevance.controls import magnitude
from fedx_flower.wire.snapshot import Snapshot, with_masks


def slimmed(model, units, mask):
    dense = Snapshot.dense(arrays(model))
    kept = dense.under(with_masks(dense.layout, axis_masks(units.groups, mask)))
    return load_slim(copy.deepcopy(model), state(kept.tensors))


@pytest.mark.parametrize(
    "padding", [{}, {"padding": "same"}, {"padding": 1, "padding_mode": "reflect"}]
)
def test_repair_restores_a_model_whose_cut_filters_were_copies(padding, monkeypatch):
    monkeypatch.setattr("fedx_flower.pruning.repair.RIDGE", 1e-4)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.ReLU()),
        *(nn.Conv2d(8, 4, 3, bias=False, **padding), nn.BatchNorm2d(4)),
    ).eval()
    with torch.no_grad():
        model[0].weight[4:], model[0].bias[4:] = 2 * model[0].weight[:4], 2 * model[0].bias[:4]
    units, mask = find_units(model, images()), {"0": np.arange(8) < 4}
    slim, unseen = slimmed(model, units, mask), images(seed=9)
    assert (slim(unseen) - model(unseen)).norm() > 0.5 * model(unseen).norm()
    repair(slim, model, units, mask, images(40))
    assert (slim(unseen) - model(unseen)).norm() < 0.005 * model(unseen).norm()


@pytest.mark.parametrize(
    ("name", "left"), {"resnet12": 0.6, "hand-written": 0.6, "vit": 0.9, "convnext": 0.7}.items()
)
def test_repair_brings_the_logits_closer_on_unseen_images_and_leaves_no_trace(name, left):
    model, unseen = make(name), images(16, seed=9)
    before, units = arrays(model), find_units(model, images())
    mask = keep_highest(magnitude(model, units.groups, [], 0), counts_at_quantile(units, 0.5))
    slim = slimmed(model, units, mask)
    after_cut = (slim(unseen) - model(unseen)).norm()
    repair(slim, model, units, mask, images(128))
    assert (slim(unseen) - model(unseen)).norm() < left * after_cut
    np.testing.assert_equal(arrays(model), before)


def test_a_sequence_first_model_is_repaired_as_its_batch_first_twin():
    repaired = []
    for model in Tokens(True), Tokens(False):
        units, mask = find_units(model, images()), {"layer.linear1": np.arange(12) < 6}
        assert units.whole["places.0"] == "does not depend on the image"
        repaired.append(slimmed(model, units, mask))
        repair(repaired[-1], model, units, mask, images(70))
    torch.testing.assert_close(*(slim.state_dict() for slim in repaired))


def test_a_branch_that_adds_nothing_is_measured_so_and_gives_up_its_share():
    model = make("resnet6")
    nn.init.zeros_(model.block2.bn2.weight)
    units = find_units(model, images())
    scores = magnitude(model, units.groups, [], 0)
    sensitivity = sensitivities(model, units, scores, images())
    assert [name for name, value in sensitivity.items() if value == 0] == ["block2.conv1"]
    counts = counts_within(units, scores, sensitivity, 100_000)
    assert [g.name for g in units.groups if counts[g.name] < g.size] == ["block2.conv1"]


@pytest.mark.parametrize(
    ("name", "muted", "group"),
    [
        ("vit", "blocks.1.attn.proj", "blocks.1.attn.qkv"),
        ("convnext", "stages.2.blocks.0.mlp.fc2", "stages.2.blocks.0.mlp.fc1"),
    ],
)
def test_heads_and_neurons_that_add_nothing_go_first(name, muted, group):
    model = make(name)
    nn.init.zeros_(model.get_submodule(muted).weight)
    units = find_units(model, images())
    scores = magnitude(model, units.groups, [], 0)
    sensitivity = sensitivities(model, units, scores, images())
    counts = counts_within(units, scores, sensitivity, units.count_parameters({group: 2}))
    assert [g.name for g in units.groups if counts[g.name] < g.size] == [group]


@pytest.mark.parametrize("most", [0, 120_000, 10**6])
def test_a_sensitivity_is_how_far_the_slim_models_logits_are_whatever_is_held(most, monkeypatch):
    monkeypatch.setattr("fedx_flower.pruning.budget._MOST_VALUES", most)
    model, x = make("hand-written"), images(20)
    units = find_units(model, x[:2])
    scores = magnitude(model, units.groups, [], 0)
    sensitivity = sensitivities(model, units, scores, x)
    for group in units.groups:
        counts = counts_at_quantile(units, 0) | {group.name: group.size // 2}
        moved = slimmed(model, units, keep_highest(scores, counts))(x) - model(x)
        assert sensitivity[group.name] == pytest.approx(moved.square().mean().sqrt().item(), 1e-4)


def test_a_budget_takes_negative_scores_by_their_order():
    units = find_units(make("resnet6"), images())
    scores = {group.name: np.arange(group.size, dtype=float) for group in units.groups}
    lower, ones = {name: values - 500 for name, values in scores.items()}, dict.fromkeys(scores, 1)
    assert counts_within(units, lower, ones, 50_000) == counts_within(units, scores, ones, 50_000)


@pytest.mark.parametrize("parameters", [3_000, 100_000, 1_000_000])
def test_a_budget_is_met_and_nearly_used(parameters):
    model = make("resnet12")
    units = find_units(model, images())
    scores = magnitude(model, units.groups, [], 0)
    counts = counts_within(units, scores, dict.fromkeys(scores, 1.0), parameters)
    assert 0.85 * parameters < units.count_parameters(counts) <= parameters
    assert min(counts.values()) > 1


def test_statistics_do_not_depend_on_images_being_sorted():
    norm = nn.BatchNorm1d(1)
    measure_statistics(norm, torch.arange(4.0).repeat_interleave(128)[:, None])
    assert norm.running_var.item() == pytest.approx(1.25, rel=0.01)


def test_a_repair_keeps_its_memory_bounded_and_still_helps(monkeypatch):
    monkeypatch.setattr("fedx_flower.pruning.repair._MOST_VALUES", 200_000)
    monkeypatch.setattr("fedx_flower.pruning.repair._WIDEST", 100)
    model, unseen, batch_sizes = make("hand-written"), images(16, seed=9), []
    units = find_units(model, images())
    mask = keep_highest(magnitude(model, units.groups, [], 0), counts_at_quantile(units, 0.5))
    slim = slimmed(model, units, mask)
    after_cut, wide = (slim(unseen) - model(unseen)).norm(), slim.fc1.weight.clone()
    slim.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    repair(slim, model, units, mask, images(256))
    assert batch_sizes == [52]
    assert slim.fc1.weight.equal(wide)
    assert (slim(unseen) - model(unseen)).norm() < 0.6 * after_cut


def test_statistics_are_measured_with_dropout_off():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(3)), 3 * images(300, size=4) + 2
    measure_statistics(model, x)
    torch.testing.assert_close(model[1].running_mean, x.mean((0, 2, 3)))
    torch.testing.assert_close(model[1].running_var, x.var((0, 2, 3)), rtol=0.01, atol=0)
    assert (model[1].momentum, model[1].training) == (0.1, False)
