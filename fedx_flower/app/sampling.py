"""Which clients take part in a round. Flower's own choice is unseeded, among random node ids."""

from collections.abc import Iterable
from logging import WARNING
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from fedx_flower.app.settings import Settings
from fedx_flower.federation.link import SILENT
from fedx_flower.federation.options import quorum_of


def clients_of_round(settings: Settings, server_round: int) -> list[int]:
    """Return the partitions that train in a round."""
    count = max(1, round(settings.fraction_train * settings.clients))
    return sorted(order_of_round(settings, server_round)[:count])


def clients_needed(settings: Settings) -> int:
    """Return how many clients make a round's quorum."""
    return quorum_of(len(clients_of_round(settings, 1)), settings.quorum)


def order_of_round(settings: Settings, server_round: int) -> list[int]:
    """Return all partitions, in the order in which a round takes them."""
    order = np.random.default_rng([settings.seed, server_round]).permutation(settings.clients)
    return list(map(int, order))


class SeededSampling(FedAvg):
    """FedAvg that trains on the nodes of `clients_of_round`.

    It waits for all nodes at first, and later for a quorum. Those that have gone offline are
    still addressed, so that they count against the quorum.

    Attributes:
        partitions: The client's number of each node that has told it.
    """

    def __init__(self, settings: Settings) -> None:
        fraction = len(clients_of_round(settings, 1)) / settings.clients
        super().__init__(fraction_train=fraction, fraction_evaluate=0.0)
        self._settings = settings
        self._nodes: list[int] = []
        self.partitions: dict[int, int] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        nodes = self.nodes_of_round(server_round, grid)
        return [Message(content, node, MessageType.TRAIN) for node in nodes]

    def nodes_of_round(self, server_round: int, grid: Grid) -> list[int]:
        settings = self._settings
        least = quorum_of(settings.clients, settings.quorum)
        _, online = sample_nodes(grid, least if self._nodes else settings.clients, 0)
        offline = [node for node in self._nodes if node not in online]
        nodes = self._nodes = online + offline[: max(0, settings.clients - len(online))]
        unknown = [node for node in online if node not in self.partitions]
        self.partitions |= _ask_partitions(grid, unknown, settings.round_timeout)
        if self.fraction_train < 1:
            chosen = clients_of_round(settings, server_round)
            known = [node for node in nodes if self.partitions.get(node) in chosen]
            # Any of these may hold a chosen partition, so they stand in.
            others = [node for node in nodes if node not in self.partitions]
            nodes = (known + others)[: len(chosen)]
        return nodes


def _ask_partitions(grid: Grid, nodes: list[int], timeout: float) -> dict[int, int]:
    """Return the partitions of those that answer. The others are asked again before each round."""
    questions = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    replies = list(grid.send_and_receive(questions, timeout=timeout)) if questions else []
    partitions = {
        reply.metadata.src_node_id: cast(int, reply.content.config_records["node"]["partition-id"])
        for reply in replies
        if reply.has_content()
    }
    errors = {r.metadata.src_node_id: r.error.reason for r in replies if r.has_error()}
    for node in set(nodes) - set(partitions):
        log(WARNING, "Node %s did not name its partition: %s", node, errors.get(node, SILENT))
    return partitions
