"""The architectures, and a federated run with a cut through each."""

import copy
import os

import pytest
import timm
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from local_grid import LocalGrid
from nets import images, make
from safetensors.torch import save_file

from fedx_flower import FedX, FedXError, FedXMod, load_slim
from fedx_flower.federation.payload import to_state_dict
from fedx_flower.models import build_model
from fedx_flower.models.timm_models import colour_shares
from fedx_flower.training.hardware import Hardware
from fedx_flower.training.loop import train, usual_rate

LABELS = torch.arange(4)
slow = pytest.mark.skipif(not os.environ.get("FEDX_TEST_SLOW"), reason="set FEDX_TEST_SLOW=1")


def federate(model, reference=None, **options):
    """Two clients train the slim model for a round on each side of the cut."""
    app, hardware = ClientApp(mods=[FedXMod(slim=True)]), Hardware.choose("cpu", "float32")

    @app.train()
    def _train(message, context):
        slim = load_slim(copy.deepcopy(model), message.content["arrays"].to_torch_state_dict())
        batch = images(seed=context.node_config["partition-id"]), LABELS
        loss = train(hardware.prepare(slim), [batch], 1e-4, hardware)
        metrics = MetricRecord({"num-examples": 4, "loss": loss})
        content = RecordDict({"arrays": ArrayRecord(slim.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    reference = reference or [(images(2), LABELS[:2])]
    strategy = FedX(model=model, reference=reference, fraction_evaluate=0, **options)
    result = strategy.start(LocalGrid(app, 2), ArrayRecord(model.state_dict()), 2)
    assert not strategy.rejections
    assert list(result.train_metrics_clientapp) == [1, 2]
    slim = load_slim(copy.deepcopy(model), to_state_dict(strategy.snapshot.tensors)).eval()
    model.load_state_dict(result.arrays.to_torch_state_dict())
    torch.testing.assert_close(slim(images()), model.eval()(images()), atol=1e-4, rtol=1e-4)
    return strategy


@pytest.mark.parametrize("scorer", ["lrp", "ig"])
@pytest.mark.parametrize(
    "name",
    [
        *("resnet6", "resnet12", "resnet18", "resnet50", "convnext_atto"),
        pytest.param("vit_base_patch16_224", marks=slow),
    ],
)
def test_each_of_the_six_trains_through_a_deep_cut(name, scorer):
    model = build_model(name, 3, 10, pretrained=False, seed=0, size=(32, 32))
    mask = federate(model, scorer=scorer, quantile=0.9).mask
    assert all(keep.sum() == len(keep) - len(keep) * 9 // 10 for keep in mask.values())
    assert any(not keep[: keep.sum()].all() for keep in mask.values())  # not just ties


@pytest.mark.parametrize("scope", ["layer", "global", "budget"])
@pytest.mark.parametrize("name", ["resnet6", "convnext", "vit"])
def test_each_scope_meets_a_rate_with_a_repair_and_coded_updates(name, scope):
    flags = torch.tensor([[1, 0] * 5, [0, 1] * 5] * 2)
    strategy = federate(
        make(name), [(images(), flags)], scope=scope, rate=0.3, repair=True, ratio=4
    )
    assert 30 <= float(strategy.verdict.split()[1].rstrip("%")) < 45
    assert ("whole" in strategy.verdict) == (name != "resnet6")


def test_a_users_function_chooses_the_units():
    def last_first(model, groups, batches, seed):
        model.requires_grad_(False).zero_grad()
        return {group.name: torch.arange(len(group.weights(model))) for group in groups}

    mask = federate(make("vit"), scorer=last_first, quantile=0.5).mask
    assert mask["blocks.0.attn.qkv"].tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("bands", "shares"),
    [
        (["B02", "B03", "B04", "B08"], [[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0]]),
        (["nir", "Red", "swir"], [[0, 1, 0], [0.5, 0, 0.5], [0.5, 0, 0.5]]),
        (["pan"], [[1], [1], [1]]),
        (["red", "green"], [[1, 0], [0, 1], [0.5, 0.5]]),
    ],
)
def test_bands_get_the_colours_filters_by_name(bands, shares):
    assert colour_shares(bands).tolist() == shares


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "vit_tiny_patch16_224"])
def test_a_pretrained_model_sees_the_same_scene_among_other_bands(name, tmp_path, monkeypatch):
    weights = timm.create_model(name).state_dict()
    save_file(weights, tmp_path / "weights.safetensors")
    monkeypatch.setattr(
        "fedx_flower.models.timm_models.try_to_load_from_cache",
        lambda *_: str(tmp_path / "weights.safetensors"),
    )
    plain, wide = (
        build_model(name, bands, 5, pretrained=True, seed=0, size=(40, 56)).eval()
        for bands in (3, ["B01", "B02", "B03", "B04"])
    )
    first = plain.pretrained_cfg["first_conv"] + ".weight"
    assert plain.state_dict()[first].equal(weights[first])
    x = torch.randn(2, 4, 40, 56)
    torch.testing.assert_close(wide(x), plain(x[:, [3, 2, 1]]), atol=1e-5, rtol=1e-4)


def test_only_batchnorm_networks_get_the_high_learning_rate():
    names = "resnet6", "mobilenetv2_050", "vit", "convnext", "hand-written"
    assert [usual_rate(make(name)) for name in names] == [0.005, 0.005, 0.0002, 0.0002, 0.0002]


def test_a_vit_sees_the_pixels_beyond_its_last_whole_patch():
    model = build_model("vit_tiny_patch16_224", 10, 5, pretrained=False, seed=0, size=(120, 120))
    x = torch.zeros(2, 10, 120, 120)
    x[1, :, -1, -1] = 100
    assert not torch.allclose(*model(x), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "nearest valid one is resnet18"),
        ("resnet34.nope", "tag"),
        ("hf-hub:someone/model", "no such model"),
        ("inception_v3", "cannot take 3 bands of 16x16"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(name, message):
    with pytest.raises(FedXError, match=message):
        build_model(name, 3, 10, pretrained=False, seed=0, size=(16, 16))
