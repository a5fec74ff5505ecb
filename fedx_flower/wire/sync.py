"""Keeping both ends in step: the server's history of the model, and a client's updates."""

import bisect
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from fedx_flower.wire.frame import (
    CATCH_UP,
    Frame,
    Record,
    Step,
    pack,
    packed_size,
    step_size,
    unpack,
)
from fedx_flower.wire.lossy import STATISTICS, is_coded, write_within
from fedx_flower.wire.reading import NOTHING, apply_step, follow, most_values
from fedx_flower.wire.records import by_rows, exact
from fedx_flower.wire.snapshot import Layout, Owed, Snapshot, Tensors

_Written = tuple[Step, Snapshot, Tensors]
"""A step, its result, and what it left out."""
_WIDEST_LIMIT = 2**63
_SHORTEST_ROW = 8


class History:
    """The global model, and the steps that are still a cheaper way to it than the whole.

    Args:
        start: The first model.
        longest: The longest frame that can be sent. While the whole model is longer, steps are
            the only way to it, and all are kept.
        rounded: The tensors of `start` that may be rounded, so that it is shorter to send.
    """

    def __init__(
        self, start: Snapshot, longest: int | None = None, rounded: Collection[str] = ()
    ) -> None:
        self.current = start
        self._longest = longest
        self._owed: Tensors = {}
        self._steps: list[tuple[bytes, Step, int]] = []  # the base's digest, the step, its bytes
        self._frames: dict[tuple[bytes, int | None, bytes | None], bytes] = {}
        self._written: dict[tuple[Snapshot, int | None], _Written] = {}
        if rounded:
            step = _whole_step(start, rounded)
            self.current = apply_step(step, None)
            self._steps.append((NOTHING, step, step_size(step)))

    @property
    def exact(self) -> Snapshot:
        """The global model with what its frames have left out so far."""
        return Snapshot(self.current.layout, _with_owed(self.current.tensors, self._owed))

    def state(self) -> dict[str, Any]:
        steps = [pack(Frame(base, NOTHING, [step])) for base, step, _ in self._steps]
        return {"model": whole(self.current), "owed": self._owed, "steps": steps}

    @classmethod
    def restored(cls, state: dict[str, Any], longest: int | None) -> "History":
        history = cls(follow(unpack(state["model"]), None), longest)
        history._owed = state["owed"]
        for frame in map(unpack, state["steps"]):
            history._steps.append((frame.base, frame.steps[0], step_size(frame.steps[0])))
        return history

    def preview(self, target: Snapshot, limit: int | None) -> Snapshot:
        """Return the model that `advance` would lead to."""
        return target if limit is None else self._write(target, limit)[1]

    def advance(self, target: Snapshot, limit: int | None = None) -> None:
        """Move the global model to `target`, or as near as a frame of `limit` bytes can."""
        base = self.current.digest
        step, self.current, self._owed = self._write(target, limit)
        self._steps.append((base, step, step_size(step)))
        self._frames, self._written = {}, {}
        whole_size = sum(tensor.nbytes for tensor in target.tensors.values())
        while len(self._steps) > 1 and sum(size for *_, size in self._steps) > whole_size:
            if not self.can_reach(NOTHING):
                break
            del self._steps[0]

    def can_reach(self, held: bytes) -> bool:
        """Tell whether frames that can be sent lead from digest `held` to the global model."""
        if self._longest is None or self._index(held) is not None:
            return True
        return len(self.frame_for(NOTHING, CATCH_UP)) <= self._longest

    def frame_for(
        self, held: bytes, update_limit: int | None = None, receipt: bytes | None = None
    ) -> bytes:
        """Return the shortest frame that brings a client from digest `held` to the global model."""
        base = NOTHING if self._index(held) is None else held
        if (key := (base, update_limit, receipt)) not in self._frames:
            if (index := self._index(base)) is None:
                steps = [_whole_step(self.current)]
            else:
                steps = [step for _, step, _ in self._steps[index:]]
            self._frames[key] = pack(Frame(base, self.current.digest, steps, update_limit, receipt))
        return self._frames[key]

    def part_for(self, held: bytes, size: int) -> bytes | None:
        """Return a frame of at most `size` bytes that only brings a client nearer, if any does."""
        if (index := self._index(held)) is None:
            blob = self.frame_for(NOTHING, CATCH_UP)
            return blob if len(blob) <= size else None
        missed = self._steps[index:]
        room = size - len(pack(Frame(held, held, [], CATCH_UP))) - 4  # a long list's header
        count = bisect.bisect_right(list(accumulate(length for *_, length in missed)), room)
        result = missed[count][0] if count < len(missed) else self.current.digest
        steps = [step for _, step, _ in missed[:count]]
        return pack(Frame(held, result, steps, CATCH_UP)) if steps else None

    def _index(self, held: bytes) -> int | None:
        bases = [base for base, _, _ in self._steps] + [self.current.digest]
        return {base: index for index, base in enumerate(bases)}.get(held)

    def _write(self, target: Snapshot, limit: int | None) -> _Written:
        if (target, limit) not in self._written:
            old = self.current
            envelope = Frame(old.digest, old.digest, [], _WIDEST_LIMIT)
            self._written[target, limit] = _write_step(envelope, old, target, self._owed, limit)
        return self._written[target, limit]


def whole(snapshot: Snapshot) -> bytes:
    """Return a frame that holds all of a model, and builds on nothing."""
    return pack(Frame(NOTHING, snapshot.digest, [_whole_step(snapshot)]))


def least_size(model: Snapshot, layout: Layout | None) -> int:
    """Return the length of a coded frame with only what is never coded, and perhaps masks."""
    records = [exact(t, t if is_coded(key, t) else None) for key, t in model.tensors.items()]
    return len(pack(Frame(model.digest, model.digest, [Step(layout, records)], _WIDEST_LIMIT)))


def write_update(
    base: Snapshot, trained: Tensors, owed: Owed, limit: int | None
) -> tuple[bytes, Tensors]:
    """Return the frame in which a client reports what it made of `base`, and what is left owed."""
    envelope = Frame(base.digest, NOTHING, [])
    step, _, left = _write_step(envelope, base, Snapshot(base.layout, trained), owed, limit)
    return pack(replace(envelope, steps=[step])), left


def _whole_step(snapshot: Snapshot, rounded: Collection[str] = ()) -> Step:
    def write(key: str) -> Record:
        tensor = snapshot.tensors[key]
        has_rows = tensor.ndim > 1 and tensor.size >= _SHORTEST_ROW * len(tensor) > 0
        if key in rounded and has_rows and tensor.dtype.kind == "f" and np.isfinite(tensor).all():
            record = by_rows(tensor)
            if tensor.size <= most_values([record]):
                return record
        return exact(tensor)

    return Step(snapshot.layout, [write(key) for key in snapshot.layout])


def _with_owed(tensors: Tensors, owed: Owed) -> Tensors:
    return {key: tensor + owed[key] if key in owed else tensor for key, tensor in tensors.items()}


def _write_step(
    envelope: Frame, old: Snapshot, new: Snapshot, owed: Owed, limit: int | None
) -> _Written:
    """Write a step that fits into `envelope` within `limit`."""
    layout = None if new.layout is old.layout else new.layout
    if layout is not None:
        old = old.under(layout)
        owed = {}
    if limit is None:
        records = [exact(new.tensors[key], held) for key, held in old.tensors.items()]
        return Step(layout, records), new, {}
    wanted = _with_owed(new.tensors, owed)
    empty = replace(envelope, steps=[Step(layout, [])])
    records = write_within(limit - len(pack(empty)) + packed_size([]), wanted, old.tensors)
    sent = apply_step(Step(None, records), old)
    left = {
        key: wanted[key] - tensor
        for key, tensor in sent.tensors.items()
        # The rest of a repair is stale once clients have trained without it.
        if layout is None and tensor.dtype.kind == "f" and not key.endswith(STATISTICS)
    }
    return Step(layout, records), sent, left
