"""From the user's ratio or budget to the bytes that each kind of frame may take."""

from dataclasses import dataclass

from fedx_flower.errors import FedXError

CUT_FRAMES = 6
"""Under a ratio, the frame with the masks and the repair may be as long as this many others."""
DEFAULT_RATIO = 50
"""About 0.6 bits a value. With error feedback, training barely notices."""
_SHORTEST_DEFAULT = 4096
"""Flower's own envelope is longer."""
_HEADER = 40
"""At most the length of a frame that tells a client that it is up to date."""


@dataclass(frozen=True)
class Outlook:
    """What a run will send, as far as is known before round 1."""

    rounds: int
    share: float
    """Of the nodes, those that train in a round."""
    evaluates: bool
    cut_round: int | None
    dense_bytes: int
    least: int
    """The length of a frame in which no weight changes."""
    least_cut: int
    """The same with masks."""


@dataclass(frozen=True)
class Allowance:
    """The most bytes for a frame. None is lossless."""

    update: int | None = None
    """Under a budget, the least that is worth asking for."""
    step: int | None = None
    cut: int | None = None
    budget: int | None = None
    """For all frames to and from one node in one round."""
    gap: float = 1
    """The rounds from one turn of a node to its next, for which a budget's step is sized."""

    def step_for(self, gap: int) -> int | None:
        """Return a step with which a node keeps up that has a turn only every `gap` rounds."""
        if self.step is None or self.update is None or gap <= self.gap:
            return self.step
        return max(self.update, int(self.step * self.gap / gap))

    @classmethod
    def by_default(cls, run: Outlook) -> "Allowance":
        """Code each frame gently, whatever the model and the share of the nodes."""
        size = max(_SHORTEST_DEFAULT, run.dense_bytes // DEFAULT_RATIO)
        return cls(run.least + size, run.least + size, run.least_cut + size * CUT_FRAMES)

    @classmethod
    def for_ratio(cls, ratio: float, run: Outlook) -> "Allowance":
        """Share out a node's part of the traffic. It fetches the steps of rounds it missed, too."""
        total = 2 * run.rounds * run.share * run.dense_bytes / ratio
        total -= _HEADER * (run.rounds if run.evaluates else 1)
        frames = run.rounds * (1 + run.share)
        if run.cut_round is not None:
            frames += CUT_FRAMES - (run.cut_round > 0)
        size = max(0, int(total / frames))
        needed = max(run.least, -(-run.least_cut // CUT_FRAMES))
        if size < needed:
            raise FedXError(
                f"A ratio of {ratio:g} is too high for this model: it leaves {size} "
                f"bytes a frame, and headers and masks alone take {needed}."
            )
        return cls(size, size, size * CUT_FRAMES)

    @classmethod
    def for_budget(cls, budget: int, run: Outlook) -> "Allowance":
        """Leave room for the steps that a node has missed on average. Its update gets the rest."""
        step, cut = (run.share / 3, 1 / 2) if run.evaluates else (run.share / 2, 3 / 4)
        update = 1 - cut - (step if run.evaluates else 0)
        needed = int(max(run.least / min(step, update), run.least_cut / cut)) + 1
        if budget < needed:
            raise FedXError(
                f"A budget of {budget} bytes is too small for this model: headers and masks alone "
                f"need {needed}."
            )
        return cls(run.least, int(budget * step), int(budget * cut), budget, 1 / run.share)
