"""Grid files, shared warm-ups, and `fedx compare` as users type it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from fedx_flower import FedXError
from fedx_flower.app.personal import deal, personal_scores
from fedx_flower.app.run_folder import rounds_in
from fedx_flower.app.settings import load_settings
from fedx_flower.app.settings_file import preset_names
from fedx_flower.app.workload import Workload
from fedx_flower.cli import app
from fedx_flower.compare.grid import GRIDS, folder_name, read_grid
from fedx_flower.compare.tasks import Task, plan_tasks
from fedx_flower.compare.worker import work

FEDX = Path(sys.executable).with_name("fedx")
TINY = """
num-server-rounds = 2
data.fraction = 0.05
data.reference = 20
prune.rate = 0.5
"""


@pytest.fixture
def grid_of(tmp_path):
    def read(text, **overrides):
        (tmp_path / "grid.toml").write_text(text)
        return read_grid(str(tmp_path / "grid.toml"), overrides)

    return read


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_lists_multiply_but_not_where_a_method_ignores_them(grid_of):
    grid = grid_of("""
        method = ["fedavg", "FedX", "feddst"]
        seed = [0, 1]
        [prune]
        scorer = ["lrp", "ig"]
        rate = [0.5, 0.9]
    """)
    assert [row.name for row in grid.rows] == ["fedavg"] + ["fedx"] * 4 + ["feddst"] * 2
    assert all([run.seed for run in row.runs] == [0, 1] for row in grid.rows)
    assert grid.columns == ["prune.scorer", "prune.rate"]
    assert len(set(map(folder_name, grid.runs))) == 14


def test_set_wins_over_a_block_which_wins_over_the_top_and_the_preset(grid_of, tmp_path):
    text = """
        preset = "eurosat"
        data.path = "tiles"
        data.bands = ["B04", "B03"]
        clients = 3
        prune.rate = 0.1
        [[runs]]
        name = "Mine"
        clients = 4
        seed = 9
        prune.quantile = 0.2
    """
    (row,) = grid_of(text, seed="[1, 2]").rows
    assert [run.seed for run in row.runs] == [1, 2]
    run = row.runs[0]
    assert (row.name, run.clients, run.model_name) == ("Mine", 4, "resnet18")
    assert (run.prune_rate, run.prune_quantile) == (None, 0.2)
    assert (run.data_path, run.data_bands) == (tmp_path / "tiles", ("B04", "B03"))
    assert grid_of(text, **{"data.path": "here"}).runs[0].data_path == Path("here").absolute()


def test_what_a_row_inherits_is_shown_and_a_name_stays_true(grid_of):
    grid = grid_of("preset = 'eurosat-fedavg'\nwire.ratio = 9\nmethod = ['fedavg', 'feddst']")
    assert grid.columns == ["prune.rate", "wire.ratio"]
    assert grid.rows[1].keys["prune.rate"] == 0.8
    assert grid_of("prune.rate = 0.5\n[[runs]]\nprune.rate = ''").runs[0].prune_rate is None
    with pytest.raises(FedXError, match="belie the name Random"):
        grid_of("[[runs]]\nname = 'Random'\nprune.scorer = 'random'", **{"prune.scorer": "ig"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[runs]]\nseed = 1\n[[runs]]\nprune.scorrer = 'ig'", "Block 2.*prune.scorer"),
        ("prune.rate = [0.5, 1.5]", "prune.rate = 1.5"),
        ("seed = []", "seed is an empty list"),
        ("[runs]\nseed = 1", r"\[\[runs\]\]"),
        ("runs = 3", r"\[\[runs\]\]"),
        ("preset = 'eurosatt'", "nearest valid one is eurosat"),
        (f"seed = {list(range(1000))}\nclients = {list(range(1, 1000))}", "more than 10,000"),
        ("[[runs]]\nseed = [-1, 0]\n" * 5001, r"grid\.toml has more than 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grid_is_refused_with_its_cause(grid_of, text, cause):
    with pytest.raises(FedXError, match=cause):
        grid_of(text)


@pytest.mark.parametrize("name", preset_names(GRIDS))
def test_each_shipped_grid_is_valid(name):
    assert len(read_grid(name, {}).rows) > 1


def test_only_lossless_runs_with_the_same_training_share_a_warm_up(grid_of, tmp_path):
    grid = grid_of("""
        [[runs]]
        method = ["fedavg", "fedx", "feddip"]
        prune.rate = [0.5, 0.9]
        [[runs]]
        wire.ratio = 10
        prune.scorer = ["lrp", "ig"]
        [[runs]]
        prune.warmup = 2
        [[runs]]
        train.lr = 0.1
    """)
    warm_ups = [task.warm_up for task in plan_tasks(grid.runs, tmp_path)]
    assert warm_ups == [warm_ups[0]] * 3 + [None] * 6
    assert warm_ups[0].last_round == 5


def test_a_shared_warm_up_gives_the_model_of_a_run_by_itself(grid_of, tmp_path):
    text = TINY + "clients = 3\nfraction-train = 0.7\nprune.scope = ['layer', 'global']"
    first, _ = plan_tasks(grid_of(text, **{"num-server-rounds": "4"}).runs, tmp_path)
    alone = Task(first.settings, tmp_path / "alone")
    for task in first.warm_up, first, alone:
        work(task)
        assert task.is_finished()
    shared, expected = summary(first.folder), summary(alone.folder)
    for key in "model_sha256", "bytes_up", "bytes_dense", "cut":
        assert shared[key] == expected[key]
    assert shared["bytes_down"] == pytest.approx(expected["bytes_down"], abs=100)
    scores = [[row["val_accuracy"] for row in rounds_in(t.folder)] for t in (first, alone)]
    assert scores[0] == scores[1]
    other = first.settings.model_copy(update={"seed": 1})
    with pytest.raises(FedXError, match="seed was 0"):
        work(Task(other, tmp_path / "other", first.warm_up))


def test_personal_models_are_tested_on_their_clients_own_classes():
    work = Workload(load_settings("demo", {"data.partition": "dirichlet", "data.alpha": 0.1}))
    labels, test = work.data.labels, work.data.splits["test"]
    hands = deal(work, [0, 1], test)
    assert sorted(np.concatenate(hands)) == sorted(test)
    for hand, shard in zip(hands, work.shards, strict=True):
        mixes = [np.bincount(labels[part], minlength=labels.max() + 1) for part in (hand, shard)]
        assert np.abs(mixes[0] / len(hand) - mixes[1] / len(shard)).max() < 0.05


def test_each_personal_model_answers_for_its_own_images(monkeypatch):
    """Each client's model here always names that client's commonest class."""
    work = Workload(load_settings("demo", {"data.partition": "dirichlet", "data.alpha": 0.1}))
    labels, classes = work.data.labels, np.eye(len(work.data.classes))
    best = [np.bincount(labels[shard]).argmax() for shard in work.shards]
    monkeypatch.setattr(work, "model_with", lambda state: int(state["class"]))
    monkeypatch.setattr(
        work, "answers", lambda c, _, hand: (classes[[c] * len(hand)], labels[hand])
    )
    found = personal_scores(work, [0, 1], lambda client: {"class": best[client]})
    expected = sum((labels[s] == c).sum() for s, c in zip(work.shards, best, strict=True))
    assert found["personal_accuracy"] == pytest.approx(
        expected / sum(map(len, work.shards)), abs=0.02
    )


def test_a_run_that_loses_a_client_fails(grid_of, tmp_path, monkeypatch):
    def train(_work, _model, client, *_rest):
        if client:
            raise MemoryError("no room")
        return 0.0

    monkeypatch.setattr("fedx_flower.app.client.train_round", train)
    (task,) = plan_tasks(grid_of(TINY + "method = 'fedavg'").runs, tmp_path)
    with pytest.raises(FedXError, match=r"Round 1 lost node 101.*no room"):
        work(task)
    assert not task.is_finished()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    done = CliRunner().invoke(app, ["compare", "demo", "--out", str(tmp_path)])
    assert (done.exit_code, (tmp_path / "table.csv").read_text()) == (2, "mine")
    assert "other than a comparison" in done.output


def test_a_killed_comparison_repeats_no_finished_run_and_gives_the_same_table(tmp_path):
    blocks = (
        "[[runs]]\nmodel.name = 'no-such-net'\n[[runs]]\nmethod = ['fedavg', 'fedx', 'lotteryfl']"
    )
    (tmp_path / "grid.toml").write_text(TINY + blocks)

    def command(out):
        return [FEDX, "compare", tmp_path / "grid.toml", "--jobs", "1", "--out", tmp_path / out]

    def finished():
        files = (tmp_path / "killed").glob("runs/*/summary.json")
        return {file: file.stat().st_mtime_ns for file in files}

    with subprocess.Popen(command("killed"), stdout=subprocess.DEVNULL) as process:
        while not any((tmp_path / "killed").glob("runs/lotteryfl-*/rounds.jsonl")):
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, left = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    before = finished()
    assert len(before) == 2

    again, unbroken = (
        subprocess.run(command(out), capture_output=True, text=True) for out in ("killed", "whole")
    )
    assert again.returncode == unbroken.returncode == 1
    assert "no-such-net" in again.stdout
    assert "Starting warm-ups" not in again.stdout
    assert before.items() < finished().items()
    for name in "table.md", "table.csv":
        table = (tmp_path / "killed" / name).read_text()
        assert table == (tmp_path / "whole" / name).read_text()
        assert "1 failed" in table
    (lottery,) = (tmp_path / "whole").glob("runs/lotteryfl-*")
    assert f"{100 * summary(lottery)['personal_accuracy']:.2f}" in again.stdout.split("| Name")[1]
    assert (lottery / "report.html").exists()
