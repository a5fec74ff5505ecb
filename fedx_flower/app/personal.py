"""The score of a method that leaves each client with a model of its own."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from fedx_flower.app.survey import class_counts
from fedx_flower.app.workload import Workload, prefixed
from fedx_flower.data.dataset import Indices
from fedx_flower.federation.payload import to_state_dict
from fedx_flower.training.metrics import scores_of
from fedx_flower.wire.snapshot import Tensors


def personal_scores(
    work: Workload, clients: Collection[int], model_of: Callable[[int], Tensors]
) -> dict[str, float]:
    """Deal the server's images out to the clients, and let each one's model answer for its own."""
    scores: dict[str, float] = {}
    splits = {"personal_": work.data.splits["test"], "personal_val_": work.validation}
    for prefix, indices in splits.items():
        hands = zip(clients, deal(work, clients, work.data.prepare(indices)), strict=True)
        answers = [
            work.answers(work.model_with(to_state_dict(model_of(client))), work.data, hand)
            for client, hand in hands
            if len(hand)
        ]
        logits, labels = map(np.concatenate, zip(*answers, strict=True))
        scores |= prefixed(prefix, scores_of(logits, labels, work.data.classes))
    return scores


def deal(work: Workload, clients: Collection[int], indices: Indices) -> list[Indices]:
    """Give an image to a client with the chance that a training image of its classes is there."""
    data, rng = work.data, np.random.default_rng(work.settings.seed)
    held = np.array([_class_counts(work, client) for client in clients]) + 1e-9
    labels = data.labels[indices]
    classes = labels + 1e-9 if data.multi_label else np.eye(len(data.classes))[labels]
    chances = classes @ (held / held.sum(0)).T
    owners = rng.multinomial(1, chances / chances.sum(1, keepdims=True)).argmax(1)
    return [indices[owners == number] for number in range(len(clients))]


def _class_counts(work: Workload, client: int) -> NDArray[np.int64]:
    if not work.by_site:
        return class_counts(work.data, work.shards[client])
    if work.settings.data_sites:
        data, shard = work.shard(client)
        return class_counts(data, shard)
    return np.ones(len(work.data.classes), np.int64)  # a real site's labels stay with it
