"""Partial participation in the app."""

import numpy as np
from flwr.app import MessageType
from local_grid import LocalGrid

from fedx_flower.app.client import make_client_app
from fedx_flower.app.sampling import SeededSampling, clients_of_round
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.federation.aggregate import Steadier
from fedx_flower.wire.feedback import Feedback
from fedx_flower.wire.frame import Frame, Step

SETTINGS = load_settings(
    "demo",
    {"clients": 4, "fraction-train": 0.5, "num-server-rounds": 4, "data.fraction": 0.05}
    | {"prune.rate": 0.5, "data.reference": 20, "wire.ratio": 50},
)


def test_the_seed_chooses_the_clients_whatever_their_node_ids(tmp_path):
    hashes = set()
    for name, partitions in {"first": [0, 1, 2, 3], "second": [2, 0, 3, 1]}.items():
        grid = LocalGrid(make_client_app(lambda _context: SETTINGS), 4)
        for context, partition in zip(grid.contexts.values(), partitions, strict=True):
            context.node_config["partition-id"] = partition
        summary = Server(SETTINGS, tmp_path / name).run(grid)
        hashes.add(summary["model_sha256"])
        trained = [
            partitions[message.metadata.dst_node_id - 100]
            for message in grid.sent
            if message.metadata.message_type == MessageType.TRAIN
        ]
        by_round = [sorted(trained[first : first + 2]) for first in range(0, len(trained), 2)]
        assert by_round == [clients_of_round(SETTINGS, number) for number in range(1, 5)]
        assert summary["bytes_dense"] >= 50 * (summary["bytes_up"] + summary["bytes_down"])
    assert len(hashes) == 1


def test_a_node_that_does_not_name_its_partition_does_not_end_the_run(caplog):
    grid = LocalGrid(make_client_app(lambda _context: SETTINGS), 4)
    grid.tamper = lambda reply: None if reply.metadata.src_node_id == 103 else reply
    sampling = SeededSampling(SETTINGS)
    for number in range(1, 5):
        nodes = sampling.nodes_of_round(number, grid)
        assert nodes == [100 + client for client in clients_of_round(SETTINGS, number)]
    assert caplog.text.count("Node 103 did not name its partition") == 4


def test_rounds_differ_in_their_clients():
    assert len({tuple(clients_of_round(SETTINGS, number)) for number in range(1, 40)}) == 6


def test_old_statistics_count_only_as_training_slows():
    def blended(steadier, change):
        old = {"w": np.zeros((1, 1)), "bn.running_mean": np.zeros(1)}
        new = {"w": np.full((1, 1), change), "bn.running_mean": np.ones(1)}
        found = steadier.blend(old, new)
        assert found["w"] == change
        return found["bn.running_mean"].item()

    for share, expected in {1: [1, 1, 1], 0.75: [1, 0.875, 0.75], 0.1: [1, 0.75, 0.5]}.items():
        steadier = Steadier(share)
        assert [blended(steadier, change) for change in (4.0, 2.0, 0.0)] == expected


def test_a_client_that_sat_out_a_round_owes_nothing():
    feedback, step = Feedback({"w": np.ones(3)}), Step(None, [])
    once = feedback.after(Frame(b"a", b"b", [step]))
    assert once.after(Frame(b"b", b"b", [])).owed is feedback.owed
    assert not once.after(Frame(b"b", b"c", [step])).owed
    assert not feedback.after(Frame(b"a", b"c", [step, step])).owed
