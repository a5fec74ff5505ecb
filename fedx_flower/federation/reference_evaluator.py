"""Evaluates candidate global models on the reference set."""

import copy
import math
from functools import cached_property
from logging import WARNING

import torch
from flwr.common.logger import log
from torch import Tensor, nn
from torch.nn import functional as F

from fedx_flower.federation.payload import to_state_dict
from fedx_flower.federation.reference import Reference, read_reference
from fedx_flower.pruning.depth import Batches
from fedx_flower.pruning.slim import load_slim
from fedx_flower.wire.snapshot import Tensors

_MAX_IMAGE_COUNT = 1000


class ReferenceEvaluator:
    """Reads `reference` when first needed. A run that does not prune may have no usable one."""

    def __init__(self, model: nn.Module, reference: Reference) -> None:
        self._model, self._reference = model, reference

    @property
    def has_labels(self) -> bool:
        """Whether `compute_logits` and `compute_loss` can be called."""
        return bool(self._batches)

    def compute_logits(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """Return the logits of the model with the kept values `tensors`, and the labels."""
        model = load_slim(copy.deepcopy(self._model), to_state_dict(tensors))
        return _predict_batches(model, self._batches)

    def compute_loss(self, tensors: Tensors) -> float:
        """Return the cross-entropy of the model with `tensors`. NaN becomes infinity."""
        logits, labels = self.compute_logits(tensors)
        if labels.ndim == 2:
            loss = F.binary_cross_entropy_with_logits(logits, labels.float())
        else:
            loss = F.cross_entropy(logits, labels.long())
        return math.inf if loss.isnan() else loss.item()

    @cached_property
    def _batches(self) -> Batches:
        if isinstance(self._reference, list | tuple | None) and not self._reference:
            return []
        try:
            model = copy.deepcopy(self._model)
            batches, has_labels = read_reference(self._reference, model, _MAX_IMAGE_COUNT)
            _predict_batches(model, batches)
        except Exception as error:  # the user's model and loader, which this run can do without
            log(WARNING, "The reference set cannot be used to check models: %r", error)
            return []
        return batches if has_labels else []


@torch.no_grad()
def _predict_batches(model: nn.Module, batches: Batches) -> tuple[Tensor, Tensor]:
    logits = torch.cat([model.eval()(images) for images, _ in batches])
    return logits.float().cpu(), torch.cat([labels for _, labels in batches]).cpu()
