"""What the client halves of all baselines share."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from fedx_flower.baselines.parcel import Packer, Parcel
from fedx_flower.baselines.support import Support, prunable
from fedx_flower.errors import FedXError
from fedx_flower.federation.payload import (
    find_frame,
    frame_record,
    from_state_dict,
    out_of_step,
    to_state_dict,
)
from fedx_flower.training.loop import AroundStep
from fedx_flower.wire.reading import NOTHING, OutOfStep
from fedx_flower.wire.snapshot import Tensors

_HELD = "baseline.mask"


@dataclass(frozen=True)
class Lesson:
    """One party's model and data, for one round."""

    model: nn.Module
    start: Callable[[], Tensors]
    """Returns the weights before round 1."""
    images: int
    steps: int
    train: Callable[[AroundStep], float]
    """Takes all of the steps, and returns the mean loss."""
    skill: Callable[[], float]
    """Scores the model on this party's images, from 0 for guessing to 1."""


class Trainee:
    """A model that trains under a mask."""

    def __init__(self, lesson: Lesson, tensors: Tensors, support: Support) -> None:
        self.lesson, self.loss = lesson, 0.0
        self.weights = {key: lesson.model.get_parameter(key) for key in support.masks}
        self.load(tensors)
        self.restrict(support)

    @property
    def tensors(self) -> Tensors:
        return {key: t.copy() for key, t in from_state_dict(self.lesson.model.state_dict()).items()}

    @property
    def gradients(self) -> dict[str, Tensor]:
        """Of pruned weights too."""
        weights = self.weights.items()
        return {key: torch.zeros_like(w) if w.grad is None else w.grad for key, w in weights}

    def load(self, tensors: Tensors) -> None:
        self.lesson.model.load_state_dict(to_state_dict(tensors))

    def restrict(self, support: Support) -> None:
        self.support = support
        # Laid out as the weights are, or each step's product would be several times slower.
        self._masks = [
            torch.empty_like(weight).copy_(torch.from_numpy(support.masks[key]))
            for key, weight in self.weights.items()
        ]
        self.zero_pruned()

    @torch.no_grad()
    def zero_pruned(self) -> None:
        for weight, mask in zip(self.weights.values(), self._masks, strict=True):
            weight.mul_(mask)

    def train(self, around_step: AroundStep = operator.call) -> None:
        """Train, and zero the pruned weights after each step."""

        def masked(step: Callable[[], object]) -> None:
            around_step(step)
            self.zero_pruned()

        self.loss = self.lesson.train(masked)


Half = Callable[[Trainee, Mapping[str, Any], RecordDict], Parcel]
"""A method's client half: from the model, the server's orders and the node's state to an upload."""


def take_part(message: Message, context: Context, half: Half, lesson: Lesson) -> Message:
    """Answer a training message."""
    if (found := find_frame(message.content)) is None:
        raise FedXError("The message holds no parcel.")
    packer, held = Packer(lesson.start(), prunable(lesson.model)), None
    if _HELD in context.state:
        bits = cast(bytes, context.state.config_records[_HELD]["bits"])
        held = Support.from_bits(bits, packer.shapes)
    try:
        given = packer.unpack(found[1], held)
    except OutOfStep:
        return out_of_step(held.digest if held else NOTHING, message)
    support = given.support or Support.full(packer.shapes)
    trainee = Trainee(lesson, given.tensors, support)
    upload = half(trainee, message.content.config_records["config"], context.state)
    context.state[_HELD] = ConfigRecord({"bits": (upload.support or support).bits})
    metrics = MetricRecord({"num-examples": lesson.images, "loss": trainee.loss})
    record = frame_record(packer.pack(upload, support.digest))
    return Message(RecordDict({found[0]: record, "metrics": metrics}), reply_to=message)
