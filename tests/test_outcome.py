"""Runs that end at chance or diverge are failures, and weak ones are not."""

import json

import numpy as np
import pytest
from local_grid import LocalGrid
from sklearn.metrics import roc_auc_score

from fedx_flower import FedXError
from fedx_flower.app.client import make_client_app
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.federation.outcome import diagnose_collapse, diagnose_predictions


def generate_logits(labels, class_count, signal, seed=0):
    flags = np.eye(class_count)[labels] if labels.ndim == 1 else labels
    return signal * flags + np.random.default_rng(seed).standard_normal(flags.shape)


@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_guessing_fails_and_a_weak_model_passes(class_count):
    labels = np.arange(1000) % class_count
    for seed in range(5):
        assert "at chance" in diagnose_predictions(
            generate_logits(labels, class_count, 0, seed), labels
        )
        assert diagnose_predictions(generate_logits(labels, class_count, 0.7, seed), labels) is None


def test_always_predicting_the_majority_class_fails():
    labels = (np.arange(500) < 25).astype(int)
    failure = diagnose_predictions(np.tile([1.0, 0.0], (500, 1)), labels)
    assert "accuracy on 500 images is 95.0%, and guessing gives 95.0%" in failure
    assert diagnose_predictions(generate_logits(labels, 2, 1.5), labels) is None


def test_a_verdict_needs_twenty_images():
    labels = np.arange(20) % 2
    assert "at chance" in diagnose_predictions(np.zeros((20, 2)), labels)
    assert diagnose_predictions(np.zeros((19, 2)), labels[:19]) is None
    assert diagnose_predictions(np.eye(2)[labels], labels) is None


def test_multi_label_models_are_judged_by_roc_auc():
    labels = np.random.default_rng(1).random((400, 4)) < [0.9, 0.5, 0.1, 0.05]
    logits = generate_logits(labels, 4, 0).round() + labels.mean(0)
    assert f"is {roc_auc_score(labels, logits):.1%}," in diagnose_predictions(logits, labels)
    assert diagnose_predictions(generate_logits(labels, 4, 0.6), labels) is None


def test_non_finite_outputs_and_a_collapse_are_divergence():
    assert "diverged" in diagnose_predictions(np.array([[1, 0], [0, np.inf]]), np.arange(2))
    assert "from 90.0% in round 2 to 30.0%" in diagnose_collapse({1: 0.5, 2: 0.9, 3: 0.3})
    assert diagnose_collapse({1: 0.9, 2: 0.5}) is None
    assert diagnose_collapse({1: 0.3, 2: 0.1}) is None


@pytest.mark.parametrize("learning_rate", [1e-12, 40])
def test_a_failed_run_raises_and_keeps_its_files(tmp_path, learning_rate):
    overrides = {"method": "fedavg", "num-server-rounds": 2, "data.fraction": 0.1}
    settings = load_settings("demo", overrides | {"train.lr": learning_rate})
    for resume in False, True:
        grid = LocalGrid(make_client_app(lambda _context: settings), 2)
        with pytest.raises(FedXError, match=r"at chance.*train\.lr") as raised:
            Server(settings, tmp_path, resume=resume).run(grid)
    assert json.loads((tmp_path / "summary.json").read_text())["failure"] in str(raised.value)
    assert (tmp_path / "model.safetensors").exists()
