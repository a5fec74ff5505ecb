"""The server's end of the wire: what each node holds, and every byte that passes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple, dataclass
from logging import INFO
from typing import Any

from flwr.common.logger import log

from fedx_flower.federation.allowance import Allowance
from fedx_flower.federation.ledger import Ledger
from fedx_flower.federation.payload import OUT_OF_STEP
from fedx_flower.federation.replies import Reply
from fedx_flower.wire.frame import checksum
from fedx_flower.wire.reading import NOTHING
from fedx_flower.wire.sync import History

Frames = dict[int, bytes]
"""By node."""
SILENT = "It did not answer in time."
_STRANDED = "It lacks the start model, and the whole model does not fit in the budget."
_HOLDING = re.compile(OUT_OF_STEP + "([0-9a-f]{16}|);")


@dataclass
class Traffic:
    """The lengths of all frames so far, and what plain FedAvg would have sent for training."""

    bytes_up: int = 0
    bytes_down: int = 0
    bytes_dense: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Link:
    """Makes the frame that each node needs, and learns from the replies what it holds.

    Args:
        first: The digest of what a node is taken to hold until it says otherwise.

    Attributes:
        asked: The nodes that were to take part in the latest exchange, even if out of reach.
    """

    def __init__(self, history: History, allowance: Allowance, first: bytes) -> None:
        self.history, self.allowance = history, allowance
        self.ledger = None if allowance.budget is None else Ledger(allowance, allowance.budget)
        self.traffic: dict[int, Traffic] = defaultdict(Traffic)
        self._first = first
        self._held: dict[int, bytes] = defaultdict(lambda: self._first)
        self._receipts: dict[int, bytes] = {}
        self._was_used: dict[int, bool] = defaultdict(lambda: True)  # each node's last update
        self._takes_part: dict[int, bool] = {}  # for each node that was sent a frame
        self._unreachable: list[Reply] = []
        self._trains = False
        self.asked: set[int] = set()

    def send(self, nodes: Iterable[int], offline: Iterable[int], *, trains: bool) -> Frames:
        """Begin an exchange. Return a frame for each node, where the budget allows one."""
        self._trains, self.asked = trains, set(offline)
        self._unreachable = [Reply(node, "It is offline.") for node in self.asked]
        return self._send(nodes)

    def receive(
        self, replies: list[Reply], ask_again: Callable[[Frames], list[Reply]]
    ) -> list[Reply]:
        """End an exchange, after a second try for nodes that are out of step.

        Each node that was to take part has a reply in the result, if only an error. Under a
        budget, those that spent the exchange on catching up have none.
        """
        answers, behind = self._sort(replies)
        if again := self._send(behind):
            more, behind = self._sort(ask_again(again))
            answers += more
            answers += [
                Reply(node, "It is still out of step.") for node in behind if self._takes_part[node]
            ]
        return answers + self._unreachable

    def confirm(self, used: Iterable[Reply]) -> None:
        """Note which updates went into the model. Other nodes will be told to take theirs back."""
        self._was_used |= dict.fromkeys(self.asked, False)
        for reply in used:
            self._was_used[reply.node] = True
            self._receipts[reply.node] = checksum(reply.frame or b"")

    def forget_nodes(self) -> None:
        """Take all nodes to hold nothing, so that each is sent the whole model at once."""
        self._first = NOTHING
        self._held.clear()

    def state(self) -> dict[str, Any]:
        return {
            "allowance": asdict(self.allowance),
            "history": self.history.state(),
            "traffic": {node: asdict(traffic) for node, traffic in self.traffic.items()},
            "first": self._first,
            "held": self._held,
            "receipts": self._receipts,
        }

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Link":
        allowance = Allowance(**state["allowance"])
        link = cls(History.restored(state["history"], allowance.budget), allowance, state["first"])
        link.traffic |= {node: Traffic(**counts) for node, counts in state["traffic"].items()}
        link._held |= state["held"]
        link._receipts = state["receipts"]
        link._was_used = defaultdict(lambda: False)  # any node may have trained since
        return link

    def _send(self, nodes: Iterable[int]) -> Frames:
        frames, self._takes_part = {}, {}
        for node in nodes:
            self.asked.add(node)
            if not self.history.can_reach(self._held[node]):
                self._unreachable.append(Reply(node, _STRANDED))
                continue
            blob, takes_part = self._frame_for(node)
            if not takes_part:
                self.asked.remove(node)
                log(INFO, "Node %s is behind, and has no budget left for this exchange", node)
            if blob:
                frames[node], self._takes_part[node] = blob, takes_part
                self.traffic[node].bytes_down += len(blob)
        return frames

    def _frame_for(self, node: int) -> tuple[bytes | None, bool]:
        held, limit = self._held[node], self.allowance.update
        is_in_doubt = self._trains and limit is not None and not self._was_used[node]
        receipt = self._receipts.get(node, b"") if is_in_doubt else None
        if self.ledger is None:
            return self.history.frame_for(held, limit, receipt), True
        return self.ledger.frame_for(node, self.history, held, receipt, trains=self._trains)

    def _sort(self, replies: list[Reply]) -> tuple[list[Reply], list[int]]:
        """Note what each node now holds. Return the answers, and the nodes that are behind."""
        answers, behind, heard = [], set[int](), set[int]()
        for reply in replies:
            node, size = reply.node, len(reply.frame or b"")
            if node not in self._takes_part:
                answers.append(Reply(node, reply.error or "It was not asked."))
                continue
            heard.add(node)
            self.traffic[node].bytes_up += size
            if holds := _HOLDING.search(reply.error or ""):
                self._held[node] = bytes.fromhex(holds[1])
                behind.add(node)
            else:
                answers.append(reply)
            if self.ledger and (holds or reply.error is None):
                self.ledger.settle(node, size)
        silent = [node for node, asked in self._takes_part.items() if asked and node not in heard]
        # Most silent nodes did get their frame, and a wrong guess costs only a second try.
        for node in silent + [reply.node for reply in answers if reply.error is None]:
            self._held[node] = self._digest_for(node)
        return answers + [Reply(node, SILENT) for node in silent], sorted(behind)

    def _digest_for(self, node: int) -> bytes:
        """Name what a node holds once it has read its frame."""
        return self.history.current.digest
