"""A Flower Grid that calls a ClientApp in this process, so that a run takes one core and no Ray."""

import copy
import threading
import uuid
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.supercore.task_identity import TaskIdentity


class InProcessGrid:
    """`bytes` counts the data of all arrays that pass, in both directions."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app: ClientApp, clients: int, config: dict[str, Any] | None = None) -> None:
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self.app, self.bytes = app, 0
        nodes: dict[int, dict[str, Any]] = {
            100 + i: {"partition-id": i, "num-partitions": clients} for i in range(clients)
        }
        self.contexts = {
            node: Context(1, node, about, RecordDict(), config or {})
            for node, about in nodes.items()
        }
        self._replies: dict[str, Message] = {}
        self._one_at_a_time = threading.Lock()  # the older API has a thread for each client

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        with self._one_at_a_time:
            return [self._count(self._call(self._count(message))) for message in messages]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Deliver `messages` at once. Flower's own strategies use this and `pull_messages`."""
        messages = list(messages)
        for message in messages:
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex  # it has no setter
        replies = self.send_and_receive(messages, timeout=None)
        self._replies |= {reply.metadata.reply_to_message_id: reply for reply in replies}
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def _call(self, message: Message) -> Message:
        try:
            return self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message
            )

    def _count(self, message: Message) -> Message:
        records = message.content.array_records.values() if message.has_content() else []
        self.bytes += sum(len(array.data) for record in records for array in record.values())
        return message
