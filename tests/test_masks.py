import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nets import images, make

from fedx_flower import FedXError
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.masks import (
    counts_at_quantile,
    counts_at_rate,
    counts_globally,
    keep_highest,
    removed,
)
from fedx_flower.pruning.units import Group, Units
from fedx_flower.relevance.controls import random


@given(
    st.lists(st.sampled_from([0.0, 0.0, 1.0, 2.0]), min_size=1, max_size=200), st.integers(0, 99)
)
def test_kept_counts_are_exact_under_ties(values, percent):
    scores, size = np.array(values), len(values)
    units = Units([Group("layer", size)], {}, {})
    keep = keep_highest({"layer": scores}, counts_at_quantile(units, percent / 100))["layer"]
    assert keep.sum() == size - size * percent // 100 >= 1
    assert scores[keep].min() >= scores[~keep].max(initial=0)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9, 0.99])
def test_a_rate_is_met_and_barely_passed(rate):
    units = find_units(make("resnet18"), images())
    share = 1 - units.count_parameters(counts_at_rate(units, rate)) / 11_181_642
    assert rate <= share < rate + 0.005


def test_a_rate_out_of_reach_names_the_highest():
    units = find_units(make("hand-written"), images())
    with pytest.raises(FedXError, match=r"highest is 0\.98.*\nfc2 stays whole") as refusal:
        counts_at_rate(units, 0.999)
    highest = float(str(refusal.value).splitlines()[0].split()[-1].rstrip("."))
    assert set(counts_at_rate(units, highest).values()) == {1}


@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=2, max_size=20), min_size=1), st.integers(0, 99)
)
def test_one_threshold_holds_for_all_groups_and_empties_none(groups, percent):
    scores = {str(name): np.array(values, float) for name, values in enumerate(groups)}
    units, total = (
        Units([Group(k, len(v)) for k, v in scores.items()], {}, {}),
        sum(map(len, groups)),
    )
    counts = counts_globally(units, scores, quantile=percent / 100)
    assert sum(counts.values()) == max(len(groups), total - total * percent // 100)
    mask = keep_highest(scores, counts)
    highest_cut = max(scores[name][~keep].max(initial=-9) for name, keep in mask.items())
    assert all(
        keep.sum() == 1 or scores[name][keep].min() >= highest_cut for name, keep in mask.items()
    )


def test_one_threshold_meets_a_rate_and_shares_out_equal_scores():
    model = make("resnet12")
    units = find_units(model, images())
    scores = random(model, units.groups, [], 0)
    assert 0.7 <= removed(units, counts_globally(units, scores, rate=0.7)) < 0.705
    counts = counts_globally(units, {k: 0 * v for k, v in scores.items()}, quantile=0.5)
    assert all(abs(counts[group.name] - group.size / 2) <= 1 for group in units.groups)
