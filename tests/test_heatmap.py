import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedx_flower.app.report.pictures import heat_picture, tile_picture
from fedx_flower.models import build_model
from fedx_flower.relevance.heatmap import heat_maps
from fedx_flower.training.hardware import Hardware


def colour_finder(*middle):
    """Class k is the amount of band k, wherever it lies."""
    conv, head = nn.Conv2d(3, 3, 1, bias=False), nn.Linear(3, 3, bias=False)
    conv.weight.data, head.weight.data = torch.eye(3)[..., None, None], torch.eye(3)
    return nn.Sequential(conv, nn.ReLU(), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def spots():
    """Band 0 has a spot at the top left, and band 1 at the bottom right."""
    images = torch.zeros(1, 3, 32, 48)
    images[0, 0, 4:12, 4:12] = images[0, 1, 20:28, 36:44] = 1
    return images


def peak(heat):
    return divmod(int(heat.argmax()), heat.shape[1])


class Unruly(nn.Module):
    def forward(self, x):
        return torch.expm1(x)


@pytest.mark.parametrize("middle", [[], [nn.MaxPool2d(2)], [Unruly()]])
def test_a_map_points_at_its_class_and_away_from_the_rival(middle):
    first, second = heat_maps(colour_finder(*middle), spots()[[0, 0]], torch.tensor([0, 1]))
    assert peak(first) == pytest.approx((8, 8), abs=2)
    assert peak(second) == peak(-first) == pytest.approx((24, 40), abs=2)


def test_a_multi_hot_row_shares_out_the_sum_of_its_logits():
    model = colour_finder()
    (heat,) = heat_maps(model, spots(), torch.tensor([[True, True, False]]))
    assert peak(heat[:16]) == pytest.approx((8, 8), abs=2)
    assert heat[:8, 32:].abs().max() < 0.001 * heat.max()
    assert heat.min() > -0.001 * heat.max()
    assert heat[:16].sum() == pytest.approx(float(heat[16:].sum()), rel=0.01)
    assert heat.sum() == pytest.approx(model(spots()).sum().item(), rel=0.01)


@pytest.mark.parametrize("name", ["resnet6", "test_convnext", "test_vit"])
def test_a_map_follows_the_class_not_the_batch_and_leaves_the_model_alone(name):
    model = build_model(name, 4, 5, pretrained=False, seed=0, size=(32, 32))
    model = Hardware.choose("cpu", "float32").prepare(model)
    state = copy.deepcopy(model.state_dict())
    images = torch.randn(3, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        maps = heat_maps(model, images[[0, 0, 1, 2]], torch.tensor([0, 1, 2, 3]))
    alone = heat_maps(model, images[1:2], torch.tensor([2]))
    close = 0.01 * float(maps.abs().max())
    assert maps.shape == (4, 32, 32)
    assert not maps[0].allclose(maps[1], atol=close)
    assert maps[2].allclose(alone[0], atol=close)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(value.equal(state[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("bands", "bright", "colour"),
    [
        (["blue", "green", "Red"], 2, [0]),
        (["B01", "B02", "B03", "B04", "B08"], 1, [2]),
        (["a", "b", "c", "d"], 1, [1]),
        (["VV", "VH"], 0, [0, 1, 2]),
    ],
)
def test_a_tile_is_shown_in_its_true_colours_whatever_its_units(bands, bright, colour):
    pixels = np.full((8, 8, len(bands)), 3000.0)
    pixels[:4, :, bright] = 3010
    pixels[7, 7] = np.nan
    shown = np.asarray(tile_picture(pixels, bands))
    assert np.flatnonzero(shown[0, 0] > 200).tolist() == colour
    assert 0 < shown[5, 0].max() < 50
    assert not shown[7, 7].any()


def test_heat_is_red_for_and_blue_against_and_blanks_do_no_harm():
    assert not np.asarray(tile_picture(np.full((4, 4, 1), np.nan), ["x"])).any()
    tile = tile_picture(np.zeros((6, 12, 3), np.uint8), ["red", "green", "blue"])
    shown = np.asarray(heat_picture(np.array([[1e-6, 0, 0, -1e-6]]), tile))
    assert shown.shape == (6, 12, 3)
    assert (shown[0, 0].argmax(), np.ptp(shown[0, 6]), shown[0, -1].argmax()) == (0, 0, 2)
    assert np.ptp(np.asarray(heat_picture(np.zeros((2, 2)), tile))) == 0
