"""What `FedX` takes beyond the model, the reference set and FedAvg's arguments."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import TYPE_CHECKING, Any

from fedx_flower.errors import FedXError
from fedx_flower.relevance import Scorer
from fedx_flower.wire.snapshot import Snapshot

if TYPE_CHECKING:
    from fedx_flower.federation.cut import Cut

LOSSLESS = 1
"""The ratio at which nothing is rounded."""
OF_THE_CUT = ("rate", "quantile", "warmup", "scorer", "scope", "repair")
"""The options that make no difference until the warm-up is over."""
_FREE_TO_CHANGE = ("quorum", "checkpoint", "resume", "warm_start", "on_cut", "screen_updates")
OnCut = Callable[[Snapshot, "Cut"], None]


@dataclass(frozen=True)
class Options:
    """`FedX` describes each field."""

    rate: float | None = None
    quantile: float | None = None
    warmup: int | None = None
    scorer: str | Scorer = "lrp"
    scope: str | None = None
    repair: bool | None = None
    ratio: float | None = None
    budget: int | None = None
    seed: int = 0
    start_is_shared: bool = False
    quorum: float = 0.5
    checkpoint: str | os.PathLike[str] | None = None
    resume: bool = False
    warm_start: str | os.PathLike[str] | None = None
    on_cut: OnCut | None = None
    screen_updates: bool = True

    def __post_init__(self) -> None:
        ratio, budget = self.ratio, self.budget
        if self.warmup is not None and self.warmup < 0:
            raise FedXError(f"The warm-up cannot be {self.warmup} rounds.")
        if ratio is not None and not LOSSLESS <= ratio < math.inf:
            raise FedXError(f"The ratio must be 1, which is lossless, or more; not {ratio}.")
        if budget is not None and not (isinstance(budget, Real) and 0 < budget < 2**63):
            raise FedXError(f"The budget must be a number of bytes above 0, not {budget!r}.")
        if ratio is not None and budget is not None:
            raise FedXError("Give a ratio or a budget, not both.")
        if not 0 <= self.quorum <= 1:
            raise FedXError(f"The quorum is a share of the clients, 0 to 1; not {self.quorum}.")
        if self.resume and self.checkpoint is None:
            raise FedXError("To resume, give the checkpoint's path too.")
        if self.warm_start is not None and ratio != LOSSLESS:
            raise FedXError("A warm start needs ratio=1: it lacks the clients' error feedback.")

    @property
    def prunes(self) -> bool:
        return {self.rate, self.quantile} != {0, None}

    def fixed(self) -> dict[str, Any]:
        """Return the options that a resumed run must share with its checkpoint."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        if callable(self.scorer):
            values["scorer"] = getattr(self.scorer, "__name__", type(self.scorer).__name__)
        return {name: value for name, value in values.items() if name not in _FREE_TO_CHANGE}


def quorum_of(clients: int, quorum: float) -> int:
    return max(1, math.ceil(round(quorum * clients, 9)))
