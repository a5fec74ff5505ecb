"""The forms that a reference set may take, and what plugging in costs by default."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from nets import images, make
from plug_in import distance, fedx, grid_of, run
from torch.utils.data import DataLoader

from fedx_flower import FedX, FedXError
from fedx_flower.federation.reference import read_reference

X, Y = images(), torch.tensor([3, 1, 4, 1])


@pytest.mark.parametrize(
    "reference",
    [
        [(X, Y)],
        DataLoader(
            [{"img": x, "label": int(y), "file": "a"} for x, y in zip(X, Y, strict=True)], 4
        ),
        [{"labels": Y, "pixel_values": X, "mask": X}],
        [{"id": Y + 1, "tile": X, "land_label": Y}],
    ],
)
def test_labelled_batches(reference):
    ((x, y),), has_labels = read_reference(reference, make("hand-written"))
    assert has_labels
    assert (x.equal(X), y.equal(Y)) == (True, True)


@pytest.mark.parametrize(
    "batch", [X, [X], {"image": X}, {"image": X, "id": Y}, {"image": X, "label": Y * 0 - 1}]
)
def test_unlabelled_batches(batch):
    model = make("hand-written")
    ((x, y),), has_labels = read_reference([batch], model)
    assert not has_labels
    assert (x.equal(X), y.equal(model(X).argmax(1))) == (True, True)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ([{"img": X, "fine_label": Y, "coarse_label": Y}], "Cannot tell which.*fine_label"),
        ([{"image": X, "label": ["river"] * 4}], "Cannot tell which"),
        ([{"file": ["a"]}], "Cannot tell which"),
        ([(X, Y), X], "some have none"),
        (X, "not one batch"),
    ],
)
def test_what_is_unclear_is_refused(reference, message):
    with pytest.raises(FedXError, match=message):
        read_reference(reference, make("hand-written"))


def test_unlabelled_images_are_scored_for_the_trained_models_own_answers():
    x, model, models = images(16), make("hand-written"), []
    options = {"model": model, "rate": 0.5, "warmup": 2, "ratio": 1}
    run(fedx(), grid_of(), 2, evaluate_fn=lambda _, arrays: models.append(arrays))
    model.load_state_dict(models[-1].to_torch_state_dict())
    answers = model(x).argmax(1)
    assert not answers.equal(make("hand-written")(x).argmax(1))
    options["model"] = make("hand-written")
    run(unlabelled := FedX(reference=[x], **options), grid_of())
    run(labelled := FedX(reference=[(x, answers)], **options), grid_of())
    np.testing.assert_equal(unlabelled.mask, labelled.mask)


def test_by_default_updates_and_the_start_model_are_coded():
    found = run(fedx(ratio=None), grid := grid_of(), 10)
    assert distance(found, run(fedx(), dense := grid_of(), 10)) < 0.05
    assert len(grid.sent[0].content["arrays"]["frame"].data) < 0.3 * 4 * len(found)
    assert grid.bytes < dense.bytes / 9  # this model has 48 kB, and a frame is at least 4


def test_the_plug_in_loads_no_data_plotting_or_ray_code():
    names = "FedX, FedXError, FedXMod, LegacyFedX, fedx_mod, load_slim"
    code = f"import sys; from fedx_flower import {names}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    unwanted = {"ray", "matplotlib", "timm", "torchvision", "pyarrow", "tifffile", "pooch", "PIL"}
    assert not loaded & (unwanted | {"fedx_flower.data", "fedx_flower.app"})
