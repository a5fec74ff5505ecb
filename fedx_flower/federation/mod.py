"""The client's end of the wire, as a Flower mod."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.supercore.differential_privacy import KEY_CLIPPING_NORM
from torch import Tensor

from fedx_flower.errors import FedXError
from fedx_flower.federation.payload import (
    Packed,
    copied_state,
    find_frame,
    frame_record,
    named,
    out_of_step,
    to_floating,
    to_record,
    to_tensors,
)
from fedx_flower.wire.feedback import Feedback
from fedx_flower.wire.frame import CATCH_UP, unpack
from fedx_flower.wire.reading import NOTHING, OutOfStep, follow
from fedx_flower.wire.snapshot import Snapshot, kept_values
from fedx_flower.wire.sync import whole

_HELD, _OWED, _OWED_BEFORE, _UPDATE = "fedx.model", "fedx.owed", "fedx.owed-before", "fedx.update"
_LEGACY_KEY = "fitres.parameters"


@dataclass(frozen=True)
class FedXMod:
    """Decodes the server's frame before the client's code runs, and encodes its reply after.

    It goes first in `ClientApp(mods=[...])`, with either of Flower's APIs. Messages that hold no
    frame pass through.

    Args:
        slim: Hand the client only the kept values, for `load_slim`, instead of full-size tensors
            with zeros where units were cut.
        start: Builds the start model's state dict, for `FedX(start_is_shared=True)`.
    """

    slim: bool = False
    start: Callable[[Context], Mapping[str, Tensor]] | None = None

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        if (found := find_frame(message.content)) is None:
            return call_next(message, context)
        key, frame, held = found[0], unpack(found[1]), self._held(context)
        try:
            model = follow(frame, held)
        except OutOfStep:
            return out_of_step(held.digest if held else NOTHING, message)
        feedback = _feedback(context).after(frame)
        if frame.update_limit == CATCH_UP:
            _store(context, held, model, feedback)
            return out_of_step(model.digest, message)

        tensors = model.tensors if self.slim else model.full()
        if any(KEY_CLIPPING_NORM in config for config in message.content.config_records.values()):
            tensors = to_floating(tensors)  # Flower's clipping mods refuse an integer difference
        message.content = RecordDict({**message.content, key: to_record(tensors)})
        reply = call_next(message, context)
        if reply.has_error():
            return reply

        if message.metadata.message_type.partition(".")[0] == "train":
            if len(reply.content.array_records) != 1:
                raise FedXError(
                    "A training reply must hold exactly one ArrayRecord, as for FedAvg."
                )
            ((name, record),) = reply.content.array_records.items()
            tensors = to_tensors(record)
            if name == _LEGACY_KEY:
                tensors = named(model.layout, list(tensors.values()))
            trained = kept_values(model.layout, tensors, slim=self.slim)
            blob, feedback = feedback.write(model, trained, frame.update_limit)
            reply.content[name] = frame_record(blob)
        _store(context, held, model, feedback)
        return reply

    def _held(self, context: Context) -> Snapshot | None:
        if _HELD in context.state:
            return follow(unpack(context.state.array_records[_HELD]["frame"].data), None)
        if self.start is not None:  # copied, as the client may go on to train these very tensors
            return Snapshot.dense(copied_state(self.start(context)))
        return None


def _feedback(context: Context) -> Feedback:
    if _UPDATE not in context.state:
        return Feedback()
    arrays, update = context.state.array_records, context.state.config_records[_UPDATE]
    owed, before = Packed(arrays[_OWED]), Packed(arrays[_OWED_BEFORE])
    return Feedback(owed, before, cast(bytes, update["checksum"]), cast(int, update["age"]))


def _store(context: Context, held: Snapshot | None, model: Snapshot, feedback: Feedback) -> None:
    context.state[_OWED] = to_record(feedback.owed)
    context.state[_OWED_BEFORE] = to_record(feedback.before)
    context.state[_UPDATE] = ConfigRecord({"checksum": feedback.checksum, "age": feedback.age})
    if model is not held or _HELD not in context.state:
        context.state[_HELD] = frame_record(whole(model))


fedx_mod = FedXMod()
