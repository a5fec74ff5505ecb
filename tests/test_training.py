import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import images, make
from sklearn.metrics import average_precision_score, f1_score
from torch import nn
from torch.nn import functional as F

from fedx_flower.data.demo import load_demo
from fedx_flower.errors import FedXError
from fedx_flower.training.batches import batches, turn_and_flip
from fedx_flower.training.hardware import Hardware
from fedx_flower.training.loop import LABEL_SMOOTHING, cosine_rate, predict, train
from fedx_flower.training.metrics import multi_label_scores
from fedx_flower.training.small_maps import SmallMapConv2d, use_small_maps

CPU = torch.device("cpu")


def results(conv, x, upstream):
    y = conv(x).mul_(2)  # in place, as an activation may be
    return y, *torch.autograd.grad(y, [x, conv.weight], upstream)


@pytest.mark.parametrize("widths", [(5, 7), (40, 43)])
@pytest.mark.parametrize(
    "size", [(1, 1), (2, 2), (3, 3), (4, 4), (8, 8), (4, 8), (16, 16), (7, 30), (13, 9), (33, 8)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-5)])
def test_small_map_convolution_equals_torchs_with_its_gradients(widths, size, dtype, tolerance):
    torch.manual_seed(0)
    plain = nn.Conv2d(*widths, 3, padding=1, bias=False, dtype=dtype)
    fast = copy.deepcopy(plain)
    use_small_maps(fast)
    assert type(fast) is SmallMapConv2d
    x = torch.randn(3, widths[0], *size, dtype=dtype, requires_grad=True)
    upstream = torch.randn(3, widths[1], *size, dtype=dtype)
    for found, wanted in zip(*(results(conv, x, upstream) for conv in (fast, plain)), strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).abs().max() <= tolerance * wanted.abs().max()


@pytest.mark.parametrize("size", [(8, 8), (16, 16), (11, 30)])
@pytest.mark.parametrize(("training", "tolerance"), [(True, 5e-5), (False, 3e-6)])
def test_large_batches_round_as_stated_and_more_only_in_training(size, training, tolerance):
    torch.manual_seed(0)
    plain = nn.Conv2d(40, 43, 3, padding=1, bias=False).train(training)
    use_small_maps(fast := copy.deepcopy(plain))
    x, upstream = torch.randn(40, 40, *size, requires_grad=True), torch.randn(40, 43, *size)
    for found, wanted in zip(*(results(conv, x, upstream) for conv in (fast, plain)), strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()


def test_a_frozen_convolution_passes_its_gradient_on_after_use_in_inference_mode():
    plain = nn.Conv2d(40, 40, 3, padding=1, bias=False, dtype=torch.float64).requires_grad_(False)
    use_small_maps(fast := copy.deepcopy(plain))
    x = torch.randn(2, 40, 11, 11, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), plain(x))
    found, wanted = (torch.autograd.grad(conv(x).square().sum(), x) for conv in (fast, plain))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "other", [{"stride": 2}, {"padding": 0}, {"groups": 2}, {"bias": True}, {"dilation": 2}]
)
def test_other_convolutions_are_left_alone(other):
    conv = nn.Conv2d(4, 4, 3, **{"padding": 1, "bias": False, **other})
    use_small_maps(conv)
    assert type(conv) is nn.Conv2d


@pytest.mark.parametrize("name", ["resnet12", "resnet18"])
def test_the_tuned_loop_takes_the_same_steps_as_a_plain_one(name, monkeypatch):
    monkeypatch.setattr("fedx_flower.training.stem._PIXELS_AT_ONCE", 3 * 32 * 32)  # uneven parts
    plain, hardware = make(name).double(), Hardware(CPU, bfloat16=False)
    plain.bn1.weight.data[::3] *= -1
    tuned = hardware.prepare(copy.deepcopy(plain))
    data = [(images(seed=seed).double(), torch.arange(4)) for seed in range(3)]
    optimizer = torch.optim.Adam(plain.train().parameters(), 1e-3)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y, label_smoothing=LABEL_SMOOTHING).backward()
        optimizer.step()
    train(tuned, data, 1e-3, hardware)
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict(), atol=1e-7, rtol=0)
    torch.testing.assert_close(predict(tuned, data), predict(plain, data), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_learns(device, precision):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    hardware = Hardware.choose(device, precision)
    model = hardware.prepare(make("resnet6"))
    batch = images(8, size=8).to(device), torch.arange(8, device=device)
    train(model, [batch] * 40, 0.003, hardware)
    assert predict(model, [batch])[0].argmax(1).tolist() == list(range(8))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(FedXError, match="no CUDA"):
        Hardware.choose("cuda")


def test_augmentation_gives_all_eight_orientations_and_nothing_else():
    tile = np.arange(18).reshape(3, 3, 2)
    eight = {np.rot90(side, turns).tobytes() for side in (tile, tile[::-1]) for turns in range(4)}
    four = {tile[::down, :2][:, ::across].tobytes() for down in (1, -1) for across in (1, -1)}
    for image, expected in (tile, eight), (tile[:, :2], four):
        copies = np.stack([image] * 200)
        turn_and_flip(copies, np.random.default_rng(0))
        assert {copy.tobytes() for copy in copies} == expected


@pytest.mark.filterwarnings("ignore:No positive class")
@given(st.integers(2, 40), st.integers(2, 5), st.sampled_from([0, 0.1, 0.5]), st.integers(0, 2))
def test_multi_label_scores_equal_scikit_learns(count, classes, density, decimals):
    rng = np.random.default_rng([count, classes])
    logits = rng.normal(size=(count, classes)).round(decimals)  # with ties
    truth = rng.random((count, classes)) < density
    truth[:, 0] = False
    scores = multi_label_scores(logits, truth, "abcde"[:classes])
    each = scores["per_class"].values()
    for average, ap, f1 in [
        ("micro", scores["map_micro"], scores["f1_micro"]),
        ("macro", scores["map_macro"], scores["f1_macro"]),
        (None, [row["ap"] for row in each], [row["f1"] for row in each]),
    ]:
        assert ap == pytest.approx(average_precision_score(truth, logits, average=average))
        assert f1 == pytest.approx(f1_score(truth, logits > 0, average=average, zero_division=0))


def test_training_learns_several_labels_an_image():
    model, hardware = make("resnet6"), Hardware(CPU, bfloat16=False)
    labels = (torch.eye(8, 10) + torch.eye(8, 10).roll(3, 1)).float()
    train(model, [(images(8, size=8), labels)] * 40, 0.003, hardware)
    logits, _ = predict(model, [(images(8, size=8), labels)])
    assert (logits > 0).equal(labels.bool())


def test_batches_hold_each_image_once_and_never_one_alone():
    data = load_demo(0)
    for count, size in [(65, 64), (5, 2), (2, 64)]:
        indices = np.arange(count) * 70
        found = list(batches(data, indices, size, CPU))
        assert min(len(x) for x, _ in found) >= 2
        x, y = (torch.cat(part).numpy() for part in zip(*found, strict=True))
        pixels = x.transpose(0, 2, 3, 1) * data.std + data.mean
        np.testing.assert_allclose(pixels, data.images[indices], atol=1e-4)
        assert (y == data.labels[indices]).all()


def test_the_rate_starts_at_its_peak_and_never_reaches_zero():
    rates = [cosine_rate(2.0, server_round, 20) for server_round in range(1, 21)]
    assert rates[0] == 2.0
    assert rates[10] == pytest.approx(1.0)
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > 0
