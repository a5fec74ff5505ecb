"""Which sites take part in a round, when the server knows them all but not all are online."""

import time
from collections.abc import Sequence

from flwr.serverapp import Grid

from fedx_flower.app.sampling import (
    SeededSampling,
    clients_needed,
    clients_of_round,
    order_of_round,
)
from fedx_flower.app.settings import Settings

POLL_SECONDS = 1
GRACE_SECONDS = 90  # a node that was killed is let back in after 60


class RosterSampling(SeededSampling):
    """The simulation's choice if its sites are online. Otherwise the next in line stand in.

    A round waits for a quorum. At the start and after such a wait, the other sites are likely to
    be on their way too, and get some time.
    """

    def __init__(self, settings: Settings, nodes: Sequence[int]) -> None:
        super().__init__(settings)
        self._roster, self._has_begun = nodes, False
        self.partitions = {node: client for client, node in enumerate(nodes)}

    def nodes_of_round(self, server_round: int, grid: Grid) -> list[int]:
        settings = self._settings
        count = len(clients_of_round(settings, server_round))
        needed = clients_needed(settings)
        grace = min(GRACE_SECONDS, settings.round_timeout / 2)
        deadline = time.monotonic() + (0 if self._has_begun else grace)
        while len(online := set(grid.get_node_ids())) < len(self._roster):
            if len(online) < needed:
                deadline = time.monotonic() + grace
            elif time.monotonic() >= deadline:
                break
            time.sleep(POLL_SECONDS)
        self._has_begun = True
        in_line = [self._roster[client] for client in order_of_round(settings, server_round)]
        return sorted(in_line, key=lambda node: node not in online)[:count]
