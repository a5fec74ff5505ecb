"""The strategy that a run's settings describe."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedx_flower.app.evidence import record_cut
from fedx_flower.app.lessons import rehearsal
from fedx_flower.app.run_folder import RunFolder
from fedx_flower.app.sampling import SeededSampling
from fedx_flower.app.workload import BATCH_SIZE, Workload
from fedx_flower.baselines import BASELINES
from fedx_flower.baselines.base import Setup
from fedx_flower.federation.base import FramedStrategy
from fedx_flower.federation.options import LOSSLESS
from fedx_flower.federation.reference import Reference
from fedx_flower.federation.strategy import FedX
from fedx_flower.training.batches import batches


def make_strategy(
    work: Workload, folder: RunFolder, sampling: SeededSampling, warm_start: Path | None
) -> FramedStrategy:
    settings = work.settings
    common: dict[str, Any] = {
        "strategy": sampling,
        "quorum": settings.quorum,
        "checkpoint": folder.checkpoint,
        "resume": True,  # the folder is new unless it is to be resumed
    }
    reference = batches(work.data, work.reference, BATCH_SIZE, torch.device("cpu"))
    if baseline := BASELINES.get(settings.method):
        return baseline(_setup(work, sampling, reference), **common)
    prunes = settings.method == "fedx"
    return FedX(
        model=work.start_model,
        reference=reference,
        rate=settings.prune_rate if prunes else 0,
        quantile=settings.prune_quantile if prunes else None,
        warmup=settings.prune_warmup,
        scorer=settings.prune_scorer,
        scope=settings.prune_scope,
        repair=settings.prune_repair,
        ratio=settings.wire_ratio or (None if settings.wire_budget else LOSSLESS),
        budget=settings.wire_budget,
        seed=settings.seed,
        start_is_shared=True,
        warm_start=warm_start,
        on_cut=partial(record_cut, work, folder.path),
        **common,
    )


def _setup(work: Workload, sampling: SeededSampling, reference: Reference) -> Setup:
    settings, keys = work.settings, work.settings.in_effect()
    return Setup(
        work.start_model,
        keys["prune.rate" if settings.prune_quantile is None else "prune.quantile"],
        rate_is_of_weights=settings.prune_quantile is not None,
        schedule={k.partition(".")[2]: keys[k] for k in keys if k.startswith("baseline.")},
        seed=settings.seed,
        pretrained=settings.model_pretrained,
        client_of=lambda node: sampling.partitions.get(node, node),
        rehearsal=partial(rehearsal, work),
        reference=reference,
    )
