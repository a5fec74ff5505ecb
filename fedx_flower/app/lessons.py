"""One party's training in one round."""

import operator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedx_flower.app.workload import Workload
from fedx_flower.baselines.client import Lesson
from fedx_flower.data.dataset import Dataset, Indices
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.training.batches import batches, count_batches
from fedx_flower.training.loop import AroundStep, cosine_rate, train, usual_rate
from fedx_flower.training.metrics import skill

FEW_IMAGES = 200
"""For PruneFL's first stage, and for a party's look at its own score."""


def train_round(
    work: Workload, model: nn.Module, client: int, server_round: int, site: Path | None = None
) -> float:
    """Train `model` on a client's shard for one round, and return the mean loss."""
    return lesson(work, model, client, server_round, site).train(operator.call)


def lesson(
    work: Workload, model: nn.Module, client: int, server_round: int, site: Path | None = None
) -> Lesson:
    return _lesson(work, model, *work.shard(client, site), client, server_round)


def rehearsal(work: Workload, number: int) -> Lesson:
    """Return a round of the server's own, on some of the reference images."""
    images = _some(work.reference, work.settings.seed)
    return _lesson(work, work.fresh_model(), work.data, images, work.settings.clients, number)


def _lesson(
    work: Workload, model: nn.Module, data: Dataset, shard: Indices, party: int, number: int
) -> Lesson:
    settings = work.settings

    def run(around_step: AroundStep) -> float:
        rng = np.random.default_rng([settings.seed, party, number])
        torch.manual_seed(rng.spawn(1)[0].integers(2**63))  # for dropout
        epochs = chain.from_iterable(
            batches(data, shard, settings.train_batch_size, work.hardware.device, rng)
            for _ in range(settings.train_epochs)
        )
        lr = cosine_rate(settings.train_lr or usual_rate(model), number, settings.num_server_rounds)
        return train(model, epochs, lr, work.hardware, around_step)

    return Lesson(
        model,
        images=len(shard),
        steps=settings.train_epochs * count_batches(len(shard), settings.train_batch_size),
        train=run,
        skill=lambda: skill(*work.answers(model, data, _some(shard, settings.seed))),
        start=lambda: from_state_dict(work.start_model.state_dict()),
    )


def _some(indices: Indices, seed: int) -> Indices:
    return np.random.default_rng(seed).permutation(indices)[:FEW_IMAGES]
