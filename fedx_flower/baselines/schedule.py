"""When a baseline changes its masks, scaled to the length of the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Rounds are counted from 1, and only if they were trained."""

    density: float
    """Of the weights that can be pruned, the share that stays in the end."""
    rounds: int
    every: float
    """The share of the run from one adjustment to the next."""
    until: float
    """The share of the run after which the masks stay as they are."""
    share: float = 0
    """Of the surviving weights, those that an adjustment may drop."""

    @property
    def adjustments(self) -> range:
        """At least one."""
        interval = max(1, round(self.every * self.rounds))
        end = max(1, round(self.until * self.rounds))
        return range(min(interval, end), end + 1, interval)

    def progress(self, number: int) -> float:
        """Rise to 1 at the last adjustment."""
        return min(1, number / self.adjustments[-1])
