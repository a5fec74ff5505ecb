"""Between Flower's Message API and the coordinator's frames and replies."""

import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedx_flower.errors import FedXError
from fedx_flower.federation.inner import ONE_MODEL, too_few_nodes
from fedx_flower.federation.link import Frames, Link
from fedx_flower.federation.payload import find_frame, frame_record
from fedx_flower.federation.replies import Reply


@dataclass(frozen=True)
class Metrics:
    """How a strategy reads its replies' metrics."""

    weight_key: str
    aggregate: object

    def read(self, content: RecordDict) -> tuple[Any, Hashable]:
        """Return a reply's sample count, and what must be alike in all replies."""
        records = content.metric_records
        weights = [record.get(self.weight_key) for record in records.values()]
        adds_lists = self.aggregate is aggregate_metricrecords
        form = frozenset(
            (name, key, len(value) if adds_lists and isinstance(value, list) else None)
            for name, record in records.items()
            for key, value in record.items()
        )
        return weights[0] if len(weights) == 1 else None, form


class Exchange:
    """The messages that a strategy made, sent with a frame in place of the model."""

    def __init__(self, messages: Iterable[Message], arrays: ArrayRecord, grid: Grid) -> None:
        self._made = {message.metadata.dst_node_id: message for message in messages}
        self._grid = grid
        self._keys = {node: _key_of(arrays, message) for node, message in self._made.items()}
        self._sent: list[Message] = []
        online = set(grid.get_node_ids()) if self._made else set()
        self.nodes = [node for node in self._made if node in online]
        self.offline = [node for node in self._made if node not in online]

    def carrying(self, frames: Frames) -> list[Message]:
        self._sent = []
        for node, blob in frames.items():
            about = self._made[node].metadata
            content = RecordDict({**self._made[node].content, self._keys[node]: frame_record(blob)})
            self._sent.append(
                Message(content, node, about.message_type, ttl=about.ttl, group_id=about.group_id)
            )
        return self._sent

    def receive(
        self, link: Link, messages: Iterable[Message], metrics: Metrics, timeout: float | None
    ) -> list[Reply]:
        def ask_again(frames: Frames) -> list[Reply]:
            answers = self._grid.send_and_receive(self.carrying(frames), timeout=timeout)
            return self._read(answers, metrics)

        return link.receive(self._read(messages, metrics), ask_again)

    def restate_failure(self, reply: Reply) -> Message:
        """Return the failed `reply` as the inner strategy expects it."""
        return Message(Error(ErrorCode.UNKNOWN, reply.error), reply_to=self._made[reply.node])

    def restate_update(self, reply: Reply, arrays: ArrayRecord, weight_key: str) -> Message:
        """Return `reply` with the decoded `arrays`, and its weight under `weight_key`."""
        made, content = self._made[reply.node], reply.original.content
        plain = dict.fromkeys(content.array_records, arrays)
        metrics = {
            name: MetricRecord({**record, weight_key: reply.weight})
            for name, record in content.metric_records.items()
        }
        return Message(RecordDict({**content, **plain, **metrics}), reply_to=made)

    def _read(self, messages: Iterable[Message], metrics: Metrics) -> list[Reply]:
        # The SuperLink answers for a dead node in its own name.
        asked = {m.metadata.message_id: m.metadata.dst_node_id for m in self._sent}
        replies = []
        for message in messages:
            node = message.metadata.src_node_id
            if message.has_error():
                if node not in self._made:
                    node = asked.get(message.metadata.reply_to_message_id or "?", node)
                replies.append(Reply(node, str(message.error.reason)))
                continue
            _, frame = find_frame(message.content) or (None, None)
            replies.append(Reply(node, None, frame, *metrics.read(message.content), message))
        return replies


class ImpatientGrid:
    """A grid that ends a wait for nodes, which Flower's strategies would keep up for ever."""

    def __init__(self, grid: Grid, timeout: float | None) -> None:
        self._grid, self._timeout = grid, math.inf if timeout is None else timeout
        self._deadline, self._polls = time.monotonic() + self._timeout, 0

    def get_node_ids(self) -> list[int]:
        nodes = list(self._grid.get_node_ids())
        self._polls += 1  # a strategy that is not waiting looks two or three times
        if self._polls > 3 and time.monotonic() > self._deadline:
            raise too_few_nodes(len(nodes), self._timeout)
        return nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


def _key_of(arrays: ArrayRecord, message: Message) -> str:
    for key, record in message.content.array_records.items():
        if record is arrays or record == arrays:
            return key
    raise FedXError(ONE_MODEL)
