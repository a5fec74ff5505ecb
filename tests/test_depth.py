"""The cut that is made when no rate is named."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from local_grid import LocalGrid
from torch import nn

from fedx_flower import FedX, load_slim
from fedx_flower.federation.payload import to_state_dict
from fedx_flower.pruning.depth import guesses, hits, hold_out, is_harmless

CLASSES = 10


def samples(count, seed=0):
    """Input i is high in class i."""
    labels = torch.arange(count) % CLASSES
    noise = torch.randn(count, CLASSES, generator=torch.Generator().manual_seed(seed))
    return torch.eye(CLASSES)[labels] + 0.1 * noise, labels


def detector(copies):
    """A perfect classifier with `copies` hidden neurons for each class."""
    hidden = CLASSES * copies
    model = nn.Sequential(nn.Linear(CLASSES, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))
    weights = torch.eye(CLASSES).repeat(copies, 1)
    strengths = 0.5 ** torch.arange(copies).repeat_interleave(CLASSES)
    model.load_state_dict(
        {
            "0.weight": weights,
            "0.bias": torch.full((hidden,), -0.4),
            "2.weight": weights.T * strengths,
            "2.bias": torch.zeros(CLASSES),
        }
    )
    return model


def cut(model, reference, **options):
    strategy = FedX(
        model=model, reference=reference, warmup=0, fraction_train=0, fraction_evaluate=0, **options
    )
    strategy.start(LocalGrid(ClientApp(), 2), ArrayRecord(model.state_dict()), 1)
    return strategy, load_slim(model, to_state_dict(strategy.snapshot.tensors))


def accuracy(model):
    inputs, labels = samples(1000, seed=1)
    return (model(inputs).argmax(1) == labels).float().mean()


@pytest.mark.parametrize("options", [{}, {"scope": "layer", "repair": False}])
def test_a_model_with_much_to_spare_is_cut_deep_and_keeps_its_accuracy(options):
    strategy, slim = cut(detector(6), [samples(400)], **options)
    assert CLASSES <= slim[0].out_features <= 2 * CLASSES
    assert accuracy(slim) > 0.99
    assert "Chose rate 0." in strategy.verdict
    assert "of 200 held-out" in strategy.verdict


def test_a_model_with_nothing_to_spare_stays_whole_where_a_named_rate_ruins_it():
    strategy, whole = cut(detector(1), [samples(400)])
    assert strategy.mask is None
    assert strategy.verdict.startswith("No cut")
    torch.testing.assert_close(whole.state_dict(), detector(1).state_dict(), atol=0, rtol=0)
    assert accuracy(cut(detector(1), [samples(400)], rate=0.5)[1]) < 0.7


@pytest.mark.parametrize("count", [1, 2, 40])
def test_too_few_images_to_judge_by_mean_no_cut(count):
    assert cut(detector(6), [samples(count)])[0].verdict.startswith("No cut")


def test_harm_from_a_skewed_reference_sets_statistics_counts_against_the_cut():
    model = nn.Sequential(nn.BatchNorm1d(CLASSES), *detector(6)).eval()
    inputs, labels = samples(2000)
    strategy, kept = cut(model, [(inputs[labels < 3], labels[labels < 3])])
    assert accuracy(kept) > 0.99
    assert "300 of 300" in strategy.verdict


def test_a_model_that_has_learnt_half_of_the_task_loses_at_most_half():
    model = detector(6)
    with torch.no_grad():
        model[2].weight[5:] = 0
    assert "Chose rate 0.4," in cut(model, [samples(1000)])[0].verdict


def test_an_untrained_model_is_not_cut():
    model = detector(6)
    nn.init.zeros_(model[2].weight)
    assert cut(model, [samples(400)])[0].mask is None


def test_a_model_without_units_trains_whole():
    assert "no units" in cut(nn.Sequential(nn.Linear(10, 10)), [samples(400)])[0].verdict


def test_images_of_several_sizes_need_no_options():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    )
    reference = [(torch.rand(4, 3, size, size), torch.arange(4)) for size in (5, 6)]
    assert cut(model, reference)[0].verdict


def test_no_image_is_in_both_halves_even_in_batches_of_one():
    halves = hold_out([(torch.tensor([i]), torch.tensor([i])) for i in range(11)], seed=0)
    first, second = (torch.cat([images for images, _ in half]).tolist() for half in halves)
    assert min(len(images) for half in halves for images, _ in half) == 2
    assert (len(first), sorted(first + second)) == (6, list(range(11)))


def test_answers_that_are_won_do_not_hide_how_many_changed():
    before, after = torch.ones(2, 200, dtype=torch.bool)
    before[:20], after[20:40] = False, False
    assert is_harmless(before, before, 20)
    assert not is_harmless(before, after, 20)


def test_an_image_with_several_labels_gets_as_many_tries():
    logits = torch.tensor([[3.0, 1, 2], [1, 2, 3], [1, 2, 3]])
    batches = [(logits, torch.tensor([[1, 1, 0], [0, 1, 0], [0, 0, 0]]))]
    assert hits(nn.Identity(), batches).tolist() == [True, False, False]
    assert guesses(batches) == 3


def test_a_multi_label_model_is_cut_as_deep_as_it_can_spare():
    inputs, labels = samples(400)
    others = (labels + 1 + torch.arange(400) // 10 % 9) % CLASSES
    inputs, flags = (
        inputs + torch.eye(CLASSES)[others],
        torch.eye(CLASSES)[labels] + torch.eye(CLASSES)[others],
    )
    assert "400 of 400" in cut(detector(6), [(inputs, flags)])[0].verdict
    assert cut(detector(6), [(inputs, flags)])[1][0].out_features <= 2 * CLASSES
    assert cut(detector(1), [(inputs, flags)])[0].mask is None
