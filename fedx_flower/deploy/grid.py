"""Flower's Grid, kept to a run's own sites, and noticing messages that a link has swallowed."""

import time
from collections.abc import Iterable, Sequence
from logging import WARNING
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.supercore.run import Run

POLL_SECONDS = 1
PATIENCE_SECONDS = 120


class SiteGrid(Grid):
    """Flower hands a message over once. If it or its reply is lost on the way, or with a restart,
    and the node's heartbeats go on, the server would wait until the round times out.

    A node takes its messages in order, one at a time. So a late node is sent a query: if that is
    answered first, no reply will come. A node that is still training does not even fetch it.
    """

    def __init__(self, grid: Grid, nodes: Sequence[int]) -> None:
        self._grid, self._nodes = grid, nodes
        self._took: dict[int, float] = {}

    def get_node_ids(self) -> list[int]:
        return [node for node in self._grid.get_node_ids() if node in self._nodes]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        began, replies = time.monotonic(), list[Message]()
        awaited, queries = self._push(messages), dict[str, int]()
        due = {node: began + self._patience(node) for node in awaited.values()}
        while awaited and (timeout is None or time.monotonic() < began + timeout):
            time.sleep(POLL_SECONDS)
            # The answers first: a reply that was sent before one is then sure to be seen.
            idle = {node for node, _ in self._pull(queries)}
            for node, reply in self._pull(awaited):
                replies.append(reply)
                if reply.has_content():
                    self._took[node] = time.monotonic() - began
            for key, node in list(awaited.items()):
                if node in idle:
                    log(WARNING, "A message to or from node %s was lost", node)
                    del awaited[key]
                elif time.monotonic() > due[node]:
                    # The query can be lost too.
                    due[node] = began + 4 * (time.monotonic() - began)
                    queries |= self._push([Message(RecordDict(), node, MessageType.QUERY)])
        return replies

    def _patience(self, node: int) -> float:
        return max(PATIENCE_SECONDS, 2 * self._took.get(node, 0))

    def _push(self, messages: Iterable[Message]) -> dict[str, int]:
        """Send the messages, and return the node of each one's id."""
        messages = list(messages)
        keys = self.push_messages(messages) if messages else ()
        return {key: m.metadata.dst_node_id for key, m in zip(keys, messages, strict=True) if key}

    def _pull(self, awaited: dict[str, int]) -> list[tuple[int, Message]]:
        """Return the replies that have come, and strike them off."""
        replies = self.pull_messages(list(awaited)) if awaited else ()
        return [(awaited.pop(reply.metadata.reply_to_message_id), reply) for reply in replies]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, *arguments: Any, **keywords: Any) -> Iterable[Message]:
        return self._grid.pull_messages(*arguments, **keywords)

    def create_message(self, *arguments: Any, **keywords: Any) -> Message:
        return self._grid.create_message(*arguments, **keywords)

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run
