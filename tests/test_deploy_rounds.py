"""A deployed run's rounds, with the real apps on a grid that loses what a link may lose."""

import json
import uuid
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from flwr.app import Context, MessageType, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from local_grid import LocalGrid
from PIL import Image

from fedx_flower.app import workload
from fedx_flower.app.client import make_client_app
from fedx_flower.app.run_folder import rounds_in
from fedx_flower.app.sampling import clients_of_round
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.deploy import client_app, grid, sampling, server_app
from fedx_flower.deploy.control import Control
from fedx_flower.deploy.folders import Folder
from fedx_flower.deploy.plan import Plan
from fedx_flower.errors import FedXError

NODES = [100, 101, 102]


class BadLinks(LocalGrid):
    """Nodes take their messages in order. `loses` picks messages that never arrive."""

    def __init__(self, clients):
        super().__init__(client_app.app, clients)
        self.offline, self.loses, self.delay = set(), lambda message: False, 0
        self._replies, self._polls = {}, 0

    def get_node_ids(self):
        return [node for node in self.contexts if node not in self.offline]

    def push_messages(self, messages):
        for message in messages:
            key = message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            if not self.loses(message):
                (reply,) = self.send_and_receive([message])
                self._replies[key] = reply, self._polls + self.delay
            yield key

    def pull_messages(self, keys):
        self._polls += 1
        ready = [self._replies[key] for key in keys if key in self._replies]
        return [reply for reply, due in ready if due <= self._polls]

    def trained(self):
        sent = [m.metadata for m in self.sent]
        return [m.dst_node_id for m in sent if m.message_type == MessageType.TRAIN]


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(grid, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(grid, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sampling, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(sampling, "GRACE_SECONDS", 0.1)


@pytest.fixture
def links(tmp_path, tmp_path_factory):
    """The run's three nodes, and one that was added after it began."""
    links, rng = BadLinks(4), np.random.default_rng(0)
    for holder in "server", *map(str, links.contexts):
        for number in range(16):
            file = tmp_path / holder / ("forest", "water")[number % 2] / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 100, (16, 16, 3), np.uint8)
            pixels[..., 1 + number % 2] += 150  # green or blue: a run that learns nothing fails
            Image.fromarray(pixels).save(file)
    for node, context in links.contexts.items():
        context.node_config["data-path"] = str(tmp_path / str(node))
        context.node_config["state-path"] = str(tmp_path_factory.mktemp("state"))
    return links


@pytest.fixture
def run(tmp_path, links):
    def run(changes=None, out="run", **plan):
        keys = {"data.name": "folder", "data.partition": "site", "data.path": tmp_path / "server"}
        keys |= {"method": "fedavg", "clients": 3, "num-server-rounds": 2, "round-timeout": 60}
        keys |= {"train.batch-size": 4}
        settings = load_settings("demo", keys | (changes or {}))
        plan = Plan(settings=settings.as_keys(), out=tmp_path / out, nodes=NODES, **plan)
        config = {"plan": plan.model_dump_json()}
        plan.out.mkdir()
        for context in links.contexts.values():
            context.run_config, context.series_id = config, context.series_id + 1
        server_app.app(links, Context(1, 1, {}, RecordDict(), config))
        return json.loads((plan.out / "summary.json").read_text())

    return run


def once(*nodes):
    """Lose each of these nodes' first message."""
    left = set(nodes)

    def loses(message):
        lost = message.metadata.dst_node_id in left
        left.discard(message.metadata.dst_node_id)
        return lost

    return loses


def test_a_lost_message_does_not_hold_the_round_up(run, links, tmp_path):
    links.loses = once(101)
    assert run()["seconds"] < 30
    assert [len(row["left_out"]) for row in rounds_in(tmp_path / "run")] == [1, 0]
    assert "node 101 was lost" in (tmp_path / "run/flower.log").read_text()


def test_the_rounds_name_the_sites(run, tmp_path):
    names = {102: "east", 101: "south", 100: "Tromsø"}
    known = [NodeInfo(node_id=node, name=name) for node, name in names.items()]
    control = Mock(folder=Folder(tmp_path), nodes=lambda: known, _config=lambda _plan: {})
    Control.start(control, Plan(settings={}, out=tmp_path, nodes=NODES))
    run({"num-server-rounds": 1}, home=tmp_path)
    (row,) = rounds_in(tmp_path / "run")
    assert {int(node): about["name"] for node, about in row["nodes"].items()} == names


def test_a_run_at_chance_fails_and_its_log_names_the_servers_invalid_tiles(run, tmp_path):
    for index in range(16, 64):  # enough held-out tiles to tell chance
        (tmp_path / "server" / ("forest", "water")[index % 2] / f"{index}.png").touch()
    for file in tmp_path.glob("*/*/*.png"):
        pixels = np.random.default_rng(0).uniform(1, 2, (16, 16, 3)).astype(np.float32)
        if file == tmp_path / "server/forest/0.png":
            pixels[:4] = -9999
        tifffile.imwrite(file.with_suffix(".tif"), pixels, photometric="rgb")
        file.unlink()
    with pytest.raises(FedXError, match="at chance"):
        run({"num-server-rounds": 1})
    assert "forest/0.tif" in (tmp_path / "run/flower.log").read_text()


def test_a_slow_site_is_waited_for(run, links):
    links.delay = 20
    assert run()["replies_left_out"] == 0
    assert any(message.metadata.message_type == MessageType.QUERY for message in links.sent)


def test_a_round_that_misses_its_quorum_is_tried_again(run, links):
    undisturbed = run(out="undisturbed")
    links.loses = once(100, 101)
    disturbed = run()
    assert (disturbed["rounds_trained"], disturbed["replies_left_out"]) == (2, 0)
    assert disturbed["model_sha256"] == undisturbed["model_sha256"]


def test_a_run_begins_with_a_quorum_and_keeps_to_its_own_sites(run, links):
    links.offline = {100}
    assert run()["replies_left_out"] == 2
    assert set(links.trained()) == {101, 102}


def test_the_seed_chooses_sites_and_others_stand_in_for_absent_ones(run, links):
    changes = {"fraction-train": 0.33, "num-server-rounds": 4}
    settings = load_settings("demo", changes | {"clients": 3})
    run(changes)
    chosen = links.trained()
    assert chosen == [NODES[clients_of_round(settings, number)[0]] for number in range(1, 5)]
    links.offline = {chosen[0]}
    assert run(changes, out="absent")["replies_left_out"] == 0


def test_a_site_keeps_its_model_and_feedback_in_a_file(run, links, tmp_path):
    changes = {"wire.ratio": 30, "num-server-rounds": 3}
    deployed = run(changes)
    assert not any(context.state for context in links.contexts.values())
    settings = Plan.of(links.contexts[100].run_config).checked_settings()
    in_memory = LocalGrid(make_client_app(lambda _context: settings), 3)
    for node, context in in_memory.contexts.items():
        context.node_config = links.contexts[node].node_config
    expected = Server(settings, tmp_path / "expected", local=False).run(in_memory)
    for key in "model_sha256", "bytes_down":
        assert deployed[key] == expected[key]
    run(out="next")
    assert len(list(Path(context.node_config["state-path"]).iterdir())) == 1


def test_a_sites_file_names_and_labels_stay_out_of_its_errors(run, links, tmp_path, caplog):
    (tmp_path / "100/water").rename(tmp_path / "100/airbase")
    with pytest.raises(FedXError, match=r"missed its quorum 5 times.* Its own log says why"):
        run({"quorum": 1})
    assert "has the class airbase" in caplog.text
    assert not any("airbase" in r.error.reason for r in links.received if r.has_error())


def test_a_site_with_another_release_does_not_train(run):
    with pytest.raises(FedXError, match=r"the server has 9\.9"):
        run(release="9.9")


def test_a_site_that_cannot_get_the_pretrained_weights_is_sent_them(run, links, monkeypatch):
    build, at_site = workload.build_model, []

    def fetching(_name, *shape, pretrained, seed, size):
        if pretrained and at_site:
            raise FedXError("Could not download the weights.")
        return build("resnet6", *shape, pretrained=False, seed=seed + pretrained, size=size)

    monkeypatch.setattr(workload, "build_model", fetching)
    changes = {"model.name": "resnet18", "model.pretrained": True}
    warm = run(changes, out="warm")
    links.loses = at_site.append  # the server has its model by the first message
    cold = run(changes)
    assert cold["model_sha256"] == warm["model_sha256"]
    assert cold["bytes_down"] > warm["bytes_down"] + 3 * 4 * cold["params_dense"]
