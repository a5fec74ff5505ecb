"""What each node may still send and receive of a round's byte budget."""

import statistics
from collections import Counter, defaultdict

import numpy as np

from fedx_flower.federation.allowance import Allowance
from fedx_flower.wire.sync import History


class Ledger:
    def __init__(self, allowance: Allowance, budget: int) -> None:
        self._allowance, self._budget = allowance, budget
        self._round = self._reserve = 0
        self._turns: dict[int, list[int]] = defaultdict(list)  # the rounds in which it was to train
        self._missed: Counter[int] = Counter()  # turns in a row that went on catching up
        self._starved: set[int] = set()
        self._spent: Counter[int] = Counter()
        self._granted: dict[int, int] = {}  # for updates that have not arrived

    def begin_round(self, number: int, reserve: int) -> None:
        """Give each node a new budget, of which training leaves `reserve` for an evaluation."""
        self._round, self._reserve = number, reserve
        self._spent, self._granted = Counter(), {}

    def step_limit(self) -> int | None:
        """Return the bytes for the next step: fewer when rarely connected nodes cannot keep up."""
        gaps: list[list[int]] = [np.diff(self._turns[node]).tolist() for node in self._starved]
        return self._allowance.step_for(max(map(statistics.median_low, gaps), default=0))

    def frame_for(
        self, node: int, history: History, held: bytes, receipt: bytes | None, *, trains: bool
    ) -> tuple[bytes | None, bool]:
        """Return the frame that a node can afford, and whether it then takes part."""
        # An update that was lost may have been sent all the same.
        room = self._budget - self._spent[node] - self._granted.get(node, 0)
        blob: bytes | None = (fetch := history.frame_for(held, self._budget, receipt))
        left = room - len(fetch) - (self._reserve if trains else 0)
        takes_part = left >= ((self._allowance.update or 0) if trains else 0)
        if trains:
            self._note_turn(node, takes_part)
        if not takes_part:
            blob = history.part_for(held, room)
        elif trains:
            self._granted[node] = left
            blob = history.frame_for(held, left, receipt)
        self._spent[node] += len(blob or b"")
        return blob, takes_part

    def settle(self, node: int, size: int) -> None:
        """Note the real length of a node's update."""
        self._granted.pop(node, None)
        self._spent[node] += size

    def _note_turn(self, node: int, can_train: bool) -> None:
        if self._round not in self._turns[node][-1:]:
            self._turns[node].append(self._round)
            self._missed[node] = 0 if can_train else self._missed[node] + 1
        if self._missed[node] > 1:
            self._starved.add(node)
