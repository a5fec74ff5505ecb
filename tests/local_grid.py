"""An in-process Grid that keeps all that passes through it."""

import random

from flwr.app import RecordDict

from fedx_flower.app.local_grid import InProcessGrid


class LocalGrid(InProcessGrid):
    def __init__(self, app, clients):
        super().__init__(app, clients)
        random.seed(0)  # Flower samples nodes with the global generator
        self.sent, self.answered, self.received = [], [], []  # `answered` is before tampering
        self.tamper = lambda reply: reply

    def restart(self, node):
        self.contexts[node].state = RecordDict()

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        self.sent += messages
        answered = super().send_and_receive(messages)
        self.answered += answered
        replies = [reply for reply in map(self.tamper, answered) if reply is not None]
        self.received += replies
        return replies


def blobs(messages):
    """The data of every Array in the messages."""
    return [
        array.data
        for message in messages
        if message.has_content()
        for record in message.content.array_records.values()
        for array in record.values()
    ]
