"""How frames and tensors sit in Flower's records."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from numpy.typing import NDArray

from fedx_flower.errors import FedXError
from fedx_flower.wire.snapshot import Tensors

STYPE = "fedx.frame"
"""Marks an Array whose data is a frame. The frame carries its own version."""
OUT_OF_STEP = "FedX: out of step, holding "
"""Begins the error of a client that cannot use a frame. Its own model's digest follows in hex."""


class Packed(Mapping[str, NDArray[Any]]):
    """A record's tensors, each unpacked only when it is read."""

    def __init__(self, record: ArrayRecord) -> None:
        self.record = record

    def __getitem__(self, key: str) -> NDArray[Any]:
        return self.record[key].numpy()

    def __contains__(self, key: object) -> bool:
        return key in self.record

    def __iter__(self) -> Iterator[str]:
        return iter(self.record)

    def __len__(self) -> int:
        return len(self.record)


def frame_record(blob: bytes) -> ArrayRecord:
    """Wrap a frame as a single Array: each further one would cost kilobytes and a request."""
    return ArrayRecord({"frame": Array(dtype="uint8", shape=(len(blob),), stype=STYPE, data=blob)})


def find_frame(content: RecordDict) -> tuple[str, bytes] | None:
    """Return the key of the record that holds a frame, and the frame."""
    for key, record in content.array_records.items():
        match list(record.values()):
            case [Array(stype=stype, data=data)] if stype == STYPE:
                return key, data
    return None


def out_of_step(held: bytes, message: Message) -> Message:
    """Answer with the digest of what this client holds."""
    reason = f"{OUT_OF_STEP}{held.hex()}; node {message.metadata.dst_node_id}"
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def to_record(tensors: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    if isinstance(tensors, Packed):
        return tensors.record
    return ArrayRecord({key: Array(np.asarray(tensor)) for key, tensor in tensors.items()})


def to_floating(tensors: Tensors) -> Tensors:
    """Return `tensors` with float64 in place of integer and boolean types."""
    return {key: t if t.dtype.kind == "f" else t.astype(np.float64) for key, t in tensors.items()}


def to_state_dict(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(tensor) for key, tensor in tensors.items()}


def from_state_dict(state: Mapping[str, torch.Tensor]) -> Tensors:
    return {key: tensor.numpy(force=True) for key, tensor in state.items()}


def copied_state(state: Mapping[str, torch.Tensor]) -> Tensors:
    """As `from_state_dict`, in arrays that do not change with the model."""
    return {key: array.copy(order="K") for key, array in from_state_dict(state).items()}


def to_tensors(record: ArrayRecord) -> Tensors:
    return {key: array.numpy() for key, array in record.items()}


def named(keys: Collection[str], arrays: list[NDArray[Any]]) -> Tensors:
    """Name the tensors of Flower's older API, which come in the state dict's order."""
    if len(arrays) != len(keys):
        raise FedXError(
            f"There are {len(arrays)} arrays, and the model's state dict has {len(keys)}. "
            "Send all of its values, in its order."
        )
    return dict(zip(keys, arrays, strict=True))
