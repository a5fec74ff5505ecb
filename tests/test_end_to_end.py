"""The commands as users type them, on Flower's real simulation engine."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import rasterio
import safetensors
import safetensors.torch
import tomli_w
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image

from benchmarks.kills import kill_and_resume
from fedx_flower import load_slim
from fedx_flower.data.demo import load_demo
from fedx_flower.models import build_model
from fedx_flower.training.batches import batches
from fedx_flower.training.loop import predict

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SHORT = {"num-server-rounds": 2, "prune.rate": 0.5, "data.fraction": 0.2, "train.device": "cpu"}


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def fedx(*arguments, cwd, program=BIN / "fedx", **options):
    command = [program, "run", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def working_in(folder):
    """The processes that a command started in `folder` has left running."""
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"]


def test_the_demo_learns_prunes_and_leaves_a_model_that_loads(tmp_path):
    done = fedx(cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert not working_in(tmp_path)
    for word in "SYNTHETIC", "round 10/10", "dense", "left", "Chose rate":
        assert word in done.stdout

    (folder,) = (tmp_path / "runs").iterdir()
    result = summary(folder)
    assert result["accuracy"] > 0.9
    assert result["params_kept"] <= 0.5 * result["params_dense"]
    assert result["bytes_up"] + result["bytes_down"] < 0.75 * result["bytes_dense"]
    rounds = [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]
    assert [row["round"] for row in rounds] == list(range(1, 11))

    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        about = json.loads(file.metadata()["fedx"])
    model = build_model(about["model"], 3, len(about["classes"]), pretrained=False, seed=0)
    load_slim(model, safetensors.torch.load_file(folder / "model.safetensors"))
    assert sum(parameter.numel() for parameter in model.parameters()) == result["params_kept"]
    data = load_demo(0)
    test = batches(data, data.splits["test"], 100, torch.device("cpu"))
    logits, labels = predict(model, test)
    right = (logits.argmax(1) == labels).float()
    assert right.mean().item() == pytest.approx(result["accuracy"], abs=0.002)
    for number, name in enumerate(data.classes):
        expected = right[labels == number].mean().item()
        assert result["per_class"][name]["accuracy"] == pytest.approx(expected, abs=0.02)
    assert "data:image/jpeg" in (folder / "report.html").read_text()


@pytest.fixture(scope="module")
def short_run_directory(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    done = fedx(*sets(SHORT), "--out", "run", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "run"


@pytest.fixture(scope="module")
def short_run(short_run_directory):
    return summary(short_run_directory)


@pytest.mark.parametrize(
    "arguments",
    [
        "predict run tiles",
        "predict run scene.tif --out map.tif",
        "explain run tiles/red/0.png --out relevance.png",
        "export run",
        "report run",
        "data check tiles --set data.name=folder",
        "data prepare tiles --set data.name=folder",
        "deploy init 127.0.0.1 north south",
        "compare grid.toml",
    ],
)
def test_a_successful_command_leaves_stderr_empty(tmp_path, short_run_directory, arguments):
    shutil.copytree(short_run_directory, tmp_path / "run")
    (tmp_path / "grid.toml").write_text(tomli_w.dumps({"preset": "demo"} | SHORT))
    pixels = np.random.default_rng(0).integers(40, 120, (64, 32, 32, 3), np.uint8)
    for band_index, label in enumerate(["red", "green"]):
        (tmp_path / "tiles" / label).mkdir(parents=True)
        for index, tile in enumerate(pixels[band_index::2]):
            tile[..., band_index] += 40
            Image.fromarray(tile).save(tmp_path / "tiles" / label / f"{index}.png")
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    with rasterio.open(
        tmp_path / "scene.tif", "w", "GTiff", 64, 128, 3, dtype="uint8", **profile
    ) as scene:
        scene.write(pixels[:8].reshape(128, 64, 3).transpose(2, 0, 1))

    command = [BIN / "fedx", *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")


def test_cleanup_kills_workers_and_spares_the_resource_tracker():
    code = """if True:
        import multiprocessing, subprocess
        from fedx_flower.app.leftovers import Leftovers

        lock = multiprocessing.get_context("spawn").Lock()  # starts the tracker
        worker = subprocess.Popen(["sleep", "60"])
        Leftovers().clear()
        worker.wait(timeout=5)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def flwr_run(project, config, tmp_path):
    """Run a project on two SuperNodes, and return its log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "FLWR_HOME": str(tmp_path / "flwr"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [BIN / "flwr", "run", project, "--stream"]
    command += ["--run-config", " ".join(f"{k}={json.dumps(v)}" for k, v in config.items())]
    command += ["--federation-config", "num-supernodes=2 client-resources-num-cpus=1"]
    try:
        return subprocess.check_output(
            command, cwd=tmp_path, env=environment, text=True, timeout=600
        )
    finally:
        for daemon in working_in(tmp_path):
            with suppress(psutil.NoSuchProcess):
                daemon.kill()


def test_flwr_run_trains_the_same_model_as_fedx_run(tmp_path, short_run):
    print(flwr_run(ROOT, SHORT | {"out": str(tmp_path / "run")}, tmp_path))
    assert summary(tmp_path / "run") | {"seconds": 0} == short_run | {"seconds": 0}


@pytest.mark.parametrize(("example", "images"), [("message-api", 3000), ("numpy-client", 400)])
def test_the_examples_learn(tmp_path, real_data, example, images):
    config = {"data-path": str(real_data / "EuroSAT_RGB.zip"), "num-server-rounds": 3}
    config |= {"train-images": images, "test-images": 300}
    log = flwr_run(ROOT / "examples" / example, config, tmp_path)
    assert log.count("aggregate_train: 2 results, 0 left out") == 3, log
    assert "After round 1" in log
    assert float(log.split("Test accuracy:")[1].split()[0]) > 0.25


def test_a_killed_run_goes_on_and_leaves_no_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert kill_and_resume(tmp_path / "run", rounds=4, kills=1, seed=0) == [0]
    assert summary(tmp_path / "run")["rounds_trained"] == 4
    left = [process for process in working_in(tmp_path) if process.pid != os.getpid()]
    for process in left:  # Ray's agents take a minute to end by themselves
        with suppress(psutil.NoSuchProcess):
            assert "Agent" in " ".join(process.cmdline())
            process.kill()
    assert "has finished" in fedx("--resume", "--out", "run", cwd=tmp_path).stdout


def test_a_wheel_outside_the_checkout_trains_the_same_model(tmp_path, short_run):
    site = tmp_path / "site"
    python = [sys.executable, "-m"]
    subprocess.run([*python, "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install = ["uv", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([*python, *install, "--no-cache", "--python", sys.executable], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import fedx_flower; print(fedx_flower.__file__)"]
    assert str(site) in subprocess.check_output(where, cwd=tmp_path, env=environment, text=True)

    done = fedx(
        *sets(SHORT), "--out", "run", cwd=tmp_path, program=site / "bin/fedx", env=environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert summary(tmp_path / "run")["model_sha256"] == short_run["model_sha256"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_process(tmp_path, number):
    command = [BIN / "fedx", "run", "--set", "num-server-rounds=500", "--out", "run"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 300
            while not (tmp_path / "run" / "rounds.jsonl").exists():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert len(working_in(tmp_path)) > 3
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            assert process.wait(30) == 128 + number
        finally:
            process.kill()
    assert not working_in(tmp_path)


def test_a_run_that_fails_says_why_and_exits_non_zero(tmp_path):
    done = fedx(*sets(SHORT), "--set", "train.lr=1e30", "--out", "run", cwd=tmp_path)
    assert done.returncode == 1
    assert "No round was trained" in done.stderr
    assert "NaN" in done.stderr
    assert not (tmp_path / "run" / "summary.json").exists()
    assert not working_in(tmp_path)


def test_a_run_at_chance_fails_and_so_does_resuming_it(tmp_path):
    rng = np.random.default_rng(0)
    for index, tile in enumerate(rng.integers(0, 256, (600, 16, 16, 3), np.uint8)):
        (class_directory := tmp_path / "noise" / "abcd"[index % 4]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(tile).save(class_directory / f"{index}.png")
    settings = SHORT | {"data.name": "folder", "data.path": "noise", "data.fraction": 1}
    for arguments in sets(settings), ["--resume"]:
        result = fedx(*arguments, "--out", "run", cwd=tmp_path)
        failure_line, directory_line = result.stderr.splitlines()
        assert result.returncode == 1
        assert failure_line == f"Error: {summary(tmp_path / 'run')['failure']}"
        assert directory_line.endswith("run.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "prune.rat=0.9"], "prune.rate"),
        (["--set", "clients"], "KEY=VALUE"),
        (["--out", "."], "never overwrites"),
        (["demo", "--out", ".", "--resume"], "never overwrites"),
        (["--out", "typo", "--resume"], "holds no run"),
        (["--resume"], "needs --out"),
        (["--out", "mine/run"], "Cannot make the run folder"),
        (["eurosat-paper", "--set", "data.path=nowhere"], "does not exist"),
        (["--set", "prune.rate=0.99999"], "highest"),
    ],
)
def test_a_refused_run_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "mine").write_text("kept")
    done = fedx(*arguments, cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine", "kept")]


def test_the_command_line_loads_no_heavy_library_up_front():
    code = "import sys, fedx_flower.cli; print({'numpy', 'flwr', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_papers_method_learns_real_eurosat(tmp_path, real_data):
    settings = {"data.path": real_data / "EuroSAT_RGB.zip", "data.fraction": 0.1, "clients": 2}
    settings |= {"num-server-rounds": 4, "prune.warmup": 1}
    done = fedx("eurosat-paper", *sets(settings), "--out", "run", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    result = summary(tmp_path / "run")
    assert "27,000 tiles; the split lists" in result["data"]
    assert result["accuracy"] > 0.5
    assert result["params_kept"] <= 0.1 * result["params_dense"]
