"""A client's error feedback: what its updates have left out, and how long that stays owed."""

from dataclasses import dataclass, field, replace

from fedx_flower.wire.frame import Frame, checksum
from fedx_flower.wire.snapshot import Owed, Snapshot, Tensors
from fedx_flower.wire.sync import write_update


@dataclass(frozen=True)
class Feedback:
    owed: Owed = field(default_factory=dict)
    before: Owed = field(default_factory=dict)
    """What was owed before the last update, and is again if the server did not use that."""
    checksum: bytes = b""
    """The last update's."""
    age: int = 0
    """The steps that the model has taken since the last update was written."""

    def after(self, frame: Frame) -> "Feedback":
        """Return what is owed once a frame from the server is followed."""
        age = self.age + len(frame.steps)
        # After a cut it no longer fits. After a round that this client sat out it is stale.
        if age > 1 or any(step.layout for step in frame.steps):
            return Feedback()
        if frame.receipt not in (None, self.checksum):
            return Feedback(self.before, self.before, frame.receipt or b"", age)
        return replace(self, age=age)

    def write(
        self, base: Snapshot, trained: Tensors, limit: int | None
    ) -> tuple[bytes, "Feedback"]:
        """Return the update that reports `trained`, and what is owed after it."""
        blob, owed = write_update(base, trained, self.owed, limit)
        return blob, Feedback(owed, self.owed, checksum(blob))
