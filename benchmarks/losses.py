"""A link that loses updates."""

import numpy as np
from flwr.app import Message

from fedx_flower.app.local_grid import InProcessGrid


def lose_updates(grid: InProcessGrid, share: float, seed: int) -> None:
    """Drop updates after their clients have sent them: the same ones, whatever the method."""
    exchange = grid.send_and_receive

    def lossy(messages: list[Message], *, timeout: float | None = None) -> list[Message]:
        return [
            reply
            for message, reply in zip(messages, exchange(messages), strict=True)
            if reply.has_error() or _luck(message, seed) >= share
        ]

    grid.send_and_receive = lossy


def _luck(message: Message, seed: int) -> float:
    number = message.content["config"]["server-round"]
    return np.random.default_rng([seed, number, message.metadata.dst_node_id]).random()
