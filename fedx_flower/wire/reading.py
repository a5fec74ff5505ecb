"""Reading a peer's frames. Each is checked against the model's known sizes before it is decoded."""

import math
from typing import Any

from fedx_flower.errors import FedXError
from fedx_flower.wire.frame import Frame, FrameError, Record, Step, unpack
from fedx_flower.wire.records import read
from fedx_flower.wire.snapshot import Layout, Snapshot, Tensors

NOTHING = b""
"""The digest of an end that holds no model."""
_VALUES_A_BYTE = 64
_FULL_TO_KEPT = 64
"""With plain float32 records, this allows a cut of 99.994%."""
_SMALL_MODEL = 2**20
_FIELDS_A_RECORD = 17
_SPARE_BYTES = 64
"""For the header of a lossless update, and for that of each of its records."""


class OutOfStep(FedXError):
    """A frame builds on a model that this end does not hold."""


def follow(frame: Frame, held: Snapshot | None) -> Snapshot:
    """Return the model that a frame from the server makes of the one held."""
    if frame.base != NOTHING and (held is None or held.digest != frame.base):
        raise OutOfStep("The frame builds on a model that this client does not hold.")
    model = None if frame.base == NOTHING else held
    _check_sizes(frame, model)
    for step in frame.steps:
        model = apply_step(step, model)
    if model is None or model.digest != frame.result:
        raise FrameError("The decoded model does not have the server's hash.")
    return model


def read_update(blob: bytes, base: Snapshot) -> Tensors:
    """Return a client's trained tensors."""
    # Coded records are at most a few times as long as plain ones, even at the finest step.
    longest = _SPARE_BYTES + sum(4 * t.nbytes + _SPARE_BYTES for t in base.tensors.values())
    if len(blob) > longest:
        raise FrameError(f"The update has {len(blob):,} bytes, more than any for this model.")
    frame = unpack(blob, _FIELDS_A_RECORD * (len(base.layout) + 1))
    if frame.base != base.digest:
        raise OutOfStep("The update was trained from another model than this round's.")
    if len(frame.steps) != 1 or frame.steps[0].layout is not None:
        raise FrameError("An update must be one step that leaves the masks alone.")
    return apply_step(frame.steps[0], base).tensors


def apply_step(step: Step, held: Snapshot | None) -> Snapshot:
    layout = held.layout if held is not None and step.layout is None else step.layout
    if layout is None or len(step.records) != len(layout):
        raise FrameError("The frame does not have one record for each tensor.")
    if held is not None and step.layout is not None:
        held = held.under(layout)
    old = {} if held is None else held.tensors
    pairs = zip(layout.items(), step.records, strict=True)
    return Snapshot(
        layout, {key: read(record, slot, old.get(key)) for (key, slot), record in pairs}
    )


def most_values(records: list[Record]) -> int:
    """Return how many values these records may stand for, where no model is known."""
    fields = [field for record in records if isinstance(record, list) for field in record]
    return _VALUES_A_BYTE * sum(len(field) for field in fields if isinstance(field, bytes))


def _check_sizes(frame: Frame, held: Snapshot | None) -> None:
    layouts = [step.layout for step in frame.steps if step.layout is not None]
    if not layouts:
        return
    known = _outline(layouts[0] if held is None else held.layout)
    if any(_outline(layout) != known for layout in layouts):
        raise FrameError("The frame has other tensors or shapes than the model of this client.")
    if held is None:
        # A change of masks passes through the model's full size.
        shapes = [s.shape if layouts[1:] else s.kept_shape for s in layouts[0].values()]
        most, full = most_values(frame.steps[0].records), [s.shape for s in layouts[0].values()]
        if _count(shapes) > most or _count(full) > max(_SMALL_MODEL, _FULL_TO_KEPT * most):
            raise FrameError("The frame is too short for the model that it declares.")


def _count(shapes: list[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _outline(layout: Layout) -> dict[str, Any]:
    return {key: (slot.dtype, slot.shape) for key, slot in layout.items()}
