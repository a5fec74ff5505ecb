"""The data and the start model that a run's settings describe, the same at server and clients."""

import copy
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from fedx_flower.app.holdings import Holdings
from fedx_flower.app.settings import Settings
from fedx_flower.data.dataset import Dataset, Indices
from fedx_flower.data.schema import Schema
from fedx_flower.models import build_model
from fedx_flower.pruning.slim import load_slim
from fedx_flower.training.batches import batches
from fedx_flower.training.hardware import Hardware
from fedx_flower.training.loop import predict
from fedx_flower.training.metrics import scores_of

BATCH_SIZE = 100
"""For passes that do not train."""
PROGRESS_IMAGES = 1000
"""Each round is scored on this many validation images; the final model on all of them."""


class Workload(Holdings):
    def __init__(self, settings: Settings, schema: Schema | None = None) -> None:
        super().__init__(settings, schema)
        self.hardware = Hardware.choose(settings.train_device, settings.train_precision)

    @cached_property
    def start_model(self) -> nn.Module:
        return self.build(pretrained=self.settings.model_pretrained)

    def build(self, *, pretrained: bool) -> nn.Module:
        settings, schema = self.settings, self.schema
        return build_model(
            settings.model_name,
            schema.bands,
            len(schema.classes),
            pretrained=pretrained,
            seed=settings.seed,
            size=schema.size,
        )

    def model_with(self, state: Mapping[str, Tensor], *, frugal: bool = False) -> nn.Module:
        """Return a new model of the size of `state`, ready to run.

        Args:
            frugal: Neither keep a start model to copy, nor need its pretrained weights.
        """
        model = self.build(pretrained=False) if frugal else copy.deepcopy(self.start_model)
        return self.hardware.prepare(load_slim(model, state))

    def fresh_model(self) -> nn.Module:
        """Return a copy of the start model, ready to run."""
        return self.hardware.prepare(copy.deepcopy(self.start_model))

    def round_scores(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the scores for a line of `rounds.jsonl`."""
        return prefixed("val_", self.scores(state, self.validation[:PROGRESS_IMAGES]))

    def final_scores(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the scores for `summary.json`."""
        test = self.scores(state, self.data.splits["test"])
        return test | prefixed("val_", self.scores(state, self.validation))

    def answers(
        self, model: nn.Module, data: Dataset, indices: Indices
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the model's logits, and the labels."""
        logits, labels = predict(model, batches(data, indices, BATCH_SIZE, self.hardware.device))
        return logits.numpy(), labels.numpy()

    def scores(self, state: Mapping[str, Tensor], indices: Indices) -> dict[str, Any]:
        answers = self.answers(self.model_with(state), self.data, indices)
        return scores_of(*answers, self.data.classes)


def prefixed(prefix: str, scores: Mapping[str, Any]) -> dict[str, float]:
    """Rename the overall scores, and drop each class's."""
    return {prefix + key: value for key, value in scores.items() if key != "per_class"}


@lru_cache(maxsize=1)
def load_workload(settings: Settings, schema: Schema | None = None) -> Workload:
    """Load once a process. Simulated clients share processes, so nothing here is per client."""
    return Workload(settings, schema)
