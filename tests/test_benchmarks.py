"""The rivals must be right for a comparison with them to mean anything."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import report
from benchmarks.cases import CASES, Case
from benchmarks.codecs import NNCodec, eden, four_bits, fp16, sparse_ternary
from benchmarks.exchanges import BothWays, PowerSGD
from benchmarks.run import run_case
from fedx_flower.app.settings import load_settings


def noise(seed=0):
    return {"w": np.random.default_rng(seed).standard_normal((64, 32, 3, 3), np.float32)}


def error(found, wanted):
    return np.linalg.norm(found["w"] - wanted["w"]) / np.linalg.norm(wanted["w"])


@pytest.mark.parametrize("density", [0.002, 0.05, 1.0])
def test_sparse_ternary_keeps_the_largest_values_near_their_entropy(density):
    values = noise()["w"]
    decoded, size = sparse_ternary(noise(), density=density)
    count = int(np.ceil(density * values.size))
    largest = np.abs(values) >= np.sort(np.abs(values), axis=None)[-count]
    expected = largest * np.sign(values) * np.abs(values[largest]).mean()
    np.testing.assert_allclose(decoded["w"], expected, rtol=1e-5)
    assert 8 * (size - 5) < 1.05 * count * (np.log2(np.e / density) + 1)


def test_powersgd_sends_a_mean_of_low_rank_whole():
    rng = np.random.default_rng(0)
    changes = {
        c: {"w": np.outer(rng.standard_normal(8), rng.standard_normal(45)).reshape(8, 5, 3, 3)}
        for c in (0, 1)
    }
    mean, up, down = PowerSGD(2, 1)(changes, {0: 0.25, 1: 0.75})
    assert error(mean, {"w": 0.25 * changes[0]["w"] + 0.75 * changes[1]["w"]}) < 0.01
    assert (up, down) == (2 * down, 2 * 2 * (8 + 45))


@pytest.mark.parametrize(
    "exchange", [PowerSGD(8, 1), BothWays(lambda change: sparse_ternary(change, density=0.2), 1)]
)
def test_with_feedback_a_change_arrives_in_the_end(exchange):
    nothing = {"w": 0 * noise()["w"]}
    steps = [exchange({0: change}, {0: 1.0})[0]["w"] for change in [noise(), *[nothing] * 20]]
    assert error({"w": steps[0]}, noise()) > 0.5
    assert error({"w": sum(steps)}, noise()) < 0.1


@pytest.mark.parametrize(
    ("package", "codec", "bits", "worst"),
    [
        ("numpy", fp16, 16, 0.001),
        ("numpy", four_bits, 4, 0.11),
        ("srrcomp", lambda change: eden(change, bits=2, rng=np.random.default_rng(0)), 2, 0.4),
        ("nncodec", NNCodec(2304), 1, 0.8),
    ],
)
def test_a_codec_spends_its_bits_on_the_values(package, codec, bits, worst):
    pytest.importorskip(package)
    decoded, size = codec(noise())
    assert 0.5 * bits < 8 * size / noise()["w"].size < 1.6 * bits
    assert error(decoded, noise()) < worst


def test_a_rivals_loop_learns_what_the_apps_does_and_the_report_lists_both(tmp_path):
    settings = load_settings("demo", {"method": "fedavg", "num-server-rounds": 2})
    rival = Case("fp16", "demo", exchange=lambda: BothWays(fp16, 0))
    dense = run_case(Case("dense", "demo"), settings, tmp_path / "quick/fedavg/seed0")
    halved = run_case(rival, settings, tmp_path / "quick/fp16/seed0")
    assert halved["accuracy"] == pytest.approx(dense["accuracy"], abs=0.05)
    assert dense["accuracy"] > 0.6
    assert halved["bytes_dense"] == dense["bytes_dense"]
    for key in "bytes_up", "bytes_down":
        assert halved[key] == pytest.approx(dense[key] / 2, rel=0.02)

    (tmp_path / "quick/fedavg/seed1").mkdir()
    other = dense | {"accuracy": dense["accuracy"] - 0.02}
    (tmp_path / "quick/fedavg/seed1/summary.json").write_text(json.dumps(other))
    report.merge(tmp_path, tmp_path / "results.csv")
    stored = report.merge(tmp_path / "no runs", tmp_path / "results.csv")["quick"]
    *_, first, second = report.table("quick", stored).splitlines()
    assert f"| {100 * dense['accuracy'] - 1:.2f} ± 1.41 |" in first
    assert second.endswith("| 2x |")


def test_every_case_has_valid_settings():
    for case in CASES.values():
        settings = load_settings(case.preset, case.settings)
        assert case.exchange is None or (settings.method, settings.fraction_train) == ("fedavg", 1)


def test_the_manual_has_the_stored_results(tmp_path):
    manual = (report.PLOT.parent / "benchmarks.md").read_text()
    results = Path(shutil.copy(report.RESULTS, tmp_path))
    for workload, found in report.merge(tmp_path, results).items():
        assert report.table(workload, found) in manual
