"""Checkpoints of the strategy, and runs of the app that go on from them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp import strategy as flower
from local_grid import LocalGrid
from PIL import Image
from plug_in import START, fedx, flat, grid_of, legacy, legacy_app, record, run, run_legacy

from fedx_flower import FedX, FedXError, LegacyFedX, fedx_mod
from fedx_flower.app.client import make_client_app
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.data.folder.statistics import measured


class Crash(BaseException):
    pass


def crash_after(exchanges, grid):
    """Let the server die when the clients have answered that many exchanges, before it reads on."""
    exchange, left = grid.send_and_receive, iter(range(exchanges - 1))

    def send_and_receive(messages, timeout):
        replies = exchange(messages)
        if replies and next(left, None) is None:
            grid.send_and_receive = exchange
            raise Crash
        return replies

    grid.send_and_receive = send_and_receive
    return grid


def score(number, arrays):
    return MetricRecord({"sum": float(flat(arrays.to_numpy_ndarrays()).sum())})


@pytest.mark.parametrize("exchanges", range(1, 9))
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"ratio": 10},
        lambda: {"ratio": None, "strategy": flower.FedAdam()},
        lambda: {"strategy": flower.FedAvgM(server_momentum=0.5)},
    ],
)
def test_a_resumed_run_has_the_result_of_an_unbroken_one(tmp_path, options, exchanges):
    def start(grid, **more):
        strategy = fedx(rate=0.5, **options(), **more)
        return strategy, strategy.start(grid, record(START), 4, evaluate_fn=score)

    unbroken, expected = start(grid_of())
    grid = crash_after(exchanges, grid_of())
    with pytest.raises(Crash):
        start(grid, checkpoint=tmp_path / "state")
    strategy, found = start(grid, checkpoint=tmp_path / "state", resume=True)
    assert found == expected
    assert (strategy.verdict, strategy.trained_rounds) == (unbroken.verdict, [1, 2, 3, 4])
    np.testing.assert_equal(strategy.mask, unbroken.mask)
    assert strategy.traffic.bytes_up == unbroken.traffic.bytes_up


def test_a_schedule_that_lives_in_the_config_is_resumed(tmp_path):
    class Halving(flower.FedAvg):
        def configure_train(self, number, arrays, config, grid):
            config["lr"] /= 2
            return super().configure_train(number, arrays, config, grid)

    def start(grid):
        strategy = fedx(strategy=Halving(), checkpoint=tmp_path / "state", resume=True)
        run(strategy, grid, train_config=ConfigRecord({"lr": 8.0}))

    with pytest.raises(Crash):
        start(crash_after(5, grid_of()))
    start(grid := grid_of())
    assert {m.content["config"].get("lr") for m in grid.sent} == {None, 1.0}


def test_what_privacy_has_spent_and_learnt_is_resumed(tmp_path):
    class Accountant:
        releases = 0

        def state_dict(self):
            return {"releases": self.releases}

        def load_state_dict(self, state):
            self.releases = state["releases"]

    def build():
        private = flower.DifferentialPrivacyServerSideAdaptiveClipping(flower.FedAvg(), 0, 3)
        private.accountant = Accountant()
        return private

    first, second = build(), build()
    first.accountant.releases = 7
    run(fedx(strategy=first, checkpoint=tmp_path / "state"), grid_of())
    run(fedx(strategy=second, checkpoint=tmp_path / "state", resume=True), grid_of())
    assert second.clipping_norm == first.clipping_norm != build().clipping_norm
    assert second.accountant.releases == 7


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"resume": False}, {}, "holds an earlier run"),
        ({"ratio": 10}, {}, "ratio was 1 and is 10"),
        ({"fraction_train": 0.7}, {}, "fraction_train was 1.0 and is 0.7"),
        ({"strategy": flower.FedMedian()}, {}, "FedMedian"),
        ({}, {"rounds": 4}, "num_rounds was 3 and is 4"),
        ({}, {"train_config": ConfigRecord({"lr": 0.1})}, "lr was not set and is 0.1"),
    ],
)
def test_other_settings_are_refused_and_the_checkpoint_stays(tmp_path, options, arguments, message):
    run(fedx(checkpoint=tmp_path / "state"), grid_of())
    saved = (tmp_path / "state").read_bytes()
    with pytest.raises(FedXError, match=message):
        run(
            fedx(checkpoint=tmp_path / "state", **{"resume": True} | options),
            grid_of(),
            **arguments,
        )
    assert (tmp_path / "state").read_bytes() == saved


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda data: data[:-1], "damaged"), (lambda _: b"notes", "not a FedX")]
)
def test_a_file_that_is_no_whole_checkpoint_is_refused(tmp_path, spoil, message):
    run(fedx(checkpoint=(path := tmp_path / "state")), grid_of(), 1)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(FedXError, match=message):
        run(fedx(checkpoint=path, resume=True), grid_of(), 1)


def test_a_crash_while_writing_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def crash(descriptor):
        os.ftruncate(descriptor, 100)
        raise Crash

    def fail_from_now_on(number, _arrays):
        if number == 2:
            monkeypatch.setattr(os, "fsync", crash)

    with pytest.raises(Crash):
        run(fedx(checkpoint=tmp_path / "state"), grid_of(), evaluate_fn=fail_from_now_on)
    monkeypatch.undo()
    found = run(fedx(checkpoint=tmp_path / "state", resume=True), grid := grid_of())
    assert [message.metadata.message_type for message in grid.sent].count("train") == 3
    assert (found == run(fedx(), grid_of())).all()


def test_a_checkpoint_belongs_to_one_run_at_a_time(tmp_path):
    path, alias = tmp_path / "state", tmp_path / "alias"
    alias.symlink_to(path)
    probe = (
        "from filelock import FileLock; import sys; FileLock(sys.argv[1]).acquire(blocking=False)"
    )

    def is_locked():
        command = [sys.executable, "-c", probe, tmp_path / ".state.lock"]
        return b"Timeout" in subprocess.run(command, capture_output=True).stderr

    def start_second_run(number, _arrays):
        for kind in FedX, LegacyFedX:
            with pytest.raises(FedXError, match="in use by another run"):
                run(fedx(kind, checkpoint=alias, resume=True), grid_of())
        assert number or is_locked()

    strategy = fedx(checkpoint=path)
    found = run(strategy, grid_of(), evaluate_fn=start_second_run)
    assert not is_locked()
    assert (run(fedx(checkpoint=alias, resume=True), grid_of()) == found).all()


def test_a_legacy_run_stops_saving_when_a_later_one_takes_its_checkpoint(tmp_path):
    first, second = (legacy(checkpoint=tmp_path / "state", resume=True) for _ in range(2))
    with pytest.raises(FedXError, match="in use by another run"):
        legacy(checkpoint=tmp_path / "state")
    run_legacy(second, LocalGrid(legacy_app(fedx_mod), 2), 1)
    saved = (tmp_path / "state").read_bytes()
    with pytest.raises(FedXError, match="no longer holds the checkpoint"):
        run_legacy(first, LocalGrid(legacy_app(fedx_mod), 2), 1)
    assert (tmp_path / "state").read_bytes() == saved


def test_a_checkpoint_is_private_to_its_owner(tmp_path):
    run(fedx(checkpoint=(path := tmp_path / "state")), grid_of(), 1)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    run(fedx(checkpoint=path, resume=True), grid_of(), 1)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_checkpoint_of_format_1_is_resumed(tmp_path):
    """Written by this test's strategy, in a run that was stopped after round 3."""
    saved = tmp_path / "state"
    saved.write_bytes((Path(__file__).parent / "formats" / "checkpoint-1.fedx").read_bytes())
    options = {"rate": 0.9, "warmup": 1, "ratio": 30, "fraction_evaluate": 0.0}
    strategy = fedx(**options, checkpoint=saved, resume=True)
    result = strategy.start(grid := grid_of(), record(START), 4)
    assert list(result.train_metrics_clientapp) == strategy.trained_rounds == [1, 2, 3, 4]
    assert {message.content["config"]["server-round"] for message in grid.sent} == {4}
    assert strategy.verdict.startswith("Removed 9")


GIVEN = {"num-server-rounds": 3, "data.fraction": 0.05, "prune.rate": 0.5, "data.reference": 20}
SETTINGS = load_settings("demo", GIVEN)


def app_grid():
    return LocalGrid(make_client_app(lambda _context: SETTINGS), 2)


def rows(folder):
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


def test_the_app_goes_on_after_a_crash_in_each_round_and_in_each_line(tmp_path):
    expected = Server(SETTINGS, tmp_path / "unbroken").run(app_grid())
    out = tmp_path / "run"
    for exchanges in 1, 2, 2:
        with pytest.raises(Crash):
            Server(SETTINGS, out, resume=True).run(crash_after(exchanges, app_grid()))
        if (file := out / "rounds.jsonl").exists():
            file.write_bytes(file.read_bytes()[:-20])
    found = Server(SETTINGS, out, resume=True).run(app_grid())
    assert found["model_sha256"] == expected["model_sha256"]
    assert [(row["round"], row["val_accuracy"], row["cut"]) for row in rows(out)] == [
        (row["round"], row["val_accuracy"], row["cut"]) for row in rows(tmp_path / "unbroken")
    ]
    grid = app_grid()
    assert Server(SETTINGS, out, resume=True).run(grid).items() >= found.items()
    assert not grid.sent


def test_a_resumed_run_keeps_the_statistics_that_it_was_trained_with(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    for index in range(40):
        (directory := tmp_path / "tiles" / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 100, (16, 16, 3), np.uint8) + 100 * (index % 2)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    overrides = {"data.name": "folder", "data.path": tmp_path / "tiles", "method": "fedavg"}
    settings = load_settings("demo", overrides | {"num-server-rounds": 3})

    def build_grid():
        return LocalGrid(make_client_app(lambda _context: settings), 2)

    def measure_differently(data, indices):
        data = measured(data, indices)
        return replace(data, std=tuple(2 * value for value in data.std))

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fedx_flower.app.holdings.measured", measure_differently)
        expected = Server(settings, tmp_path / "unbroken").run(build_grid())
        with pytest.raises(Crash):
            Server(settings, tmp_path / "run").run(crash_after(3, build_grid()))
    found = Server(settings, tmp_path / "run", resume=True).run(build_grid())
    assert found["model_sha256"] == expected["model_sha256"]


def test_a_folder_is_resumed_only_by_one_run_with_its_settings(tmp_path):
    running = Server(SETTINGS, tmp_path)
    with pytest.raises(FedXError, match="still going"):
        Server(SETTINGS, tmp_path, resume=True)
    running.folder.close()
    with pytest.raises(FedXError, match="seed was 0 and is 1"):
        Server(load_settings("demo", GIVEN | {"seed": 1}), tmp_path, resume=True)
    Server(load_settings("demo", GIVEN | {"quorum": 1}), tmp_path, resume=True).folder.close()

    (tmp_path / "rounds.jsonl").write_text('{"round": 1}\n')
    with pytest.raises(FedXError, match="no checkpoint"):
        Server(SETTINGS, tmp_path, resume=True)


def test_the_app_counts_offline_clients_against_the_quorum(tmp_path):
    settings = load_settings("demo", GIVEN | {"clients": 4, "num-server-rounds": 4})
    grid = LocalGrid(make_client_app(lambda _context: settings), 4)

    def after(row):
        grid.get_node_ids = lambda: list(grid.contexts)[: 4 if row["round"] == 3 else 2]
        grid.tamper = lambda r: None if (row["round"], r.metadata.src_node_id) == (2, 100) else r

    summary = Server(settings, tmp_path).run(grid, after)
    assert [row["trained"] for row in rows(tmp_path)] == [True, True, False, True]
    assert "node 103: It is offline." in rows(tmp_path)[1]["left_out"]
    assert (summary["rounds_trained"], summary["replies_left_out"]) == (3, 5)
