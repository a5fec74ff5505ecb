"""A run at the server, whichever of Flower's APIs drives it: rounds, the cut and checkpoints."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from logging import ERROR, INFO, WARNING
from typing import Any, ClassVar

from flwr.common.logger import log

from fedx_flower.errors import FedXError
from fedx_flower.federation import inner
from fedx_flower.federation.aggregate import ByRule, Rule, Steadier, WeightedMean, clipped
from fedx_flower.federation.checkpoint import Checkpoint
from fedx_flower.federation.link import Frames, Link
from fedx_flower.federation.options import OF_THE_CUT, quorum_of
from fedx_flower.federation.outcome import diagnose_predictions
from fedx_flower.federation.plan import Plan
from fedx_flower.federation.replies import (
    NO_MOD,
    Reply,
    check_values,
    is_set_up_wrongly,
    sift,
)
from fedx_flower.federation.screening import UpdateHistory, UpdateScreen
from fedx_flower.pruning.masks import Mask
from fedx_flower.wire.reading import read_update
from fedx_flower.wire.snapshot import Snapshot, Tensors, kept_values

MOST_FAILED_ROUNDS = 3
"""In a row."""
_KEPT = ("done", "trained", "rejections", "mask", "verdict", "notes")
Combine = Callable[[list[Reply]], Tensors | None]
"""Returns the next model, given the failures."""
Collector = tuple[Callable[[Reply], Tensors], Combine]
"""The first function adds a reply to the aggregate, and returns its decoded model."""


class Coordinator:
    """One run.

    Args:
        rounds: Its length, if that is known.

    Attributes:
        done: The latest round that is over.
        resumed: The latest round of the checkpoint that this run went on from, or 0.
        trained: The rounds that changed the model.
        notes: Whatever the strategy wants kept in the checkpoint.
    """

    link_kind: ClassVar[type[Link]] = Link

    def __init__(self, plan: Plan, rounds: int | None) -> None:
        self._plan, self._rounds, self._cut_round = plan, rounds, plan.cut_round(rounds)
        self.mask: Mask | None = None
        self.verdict = ""
        self.failure: str | None = None
        self.rejections: list[str] = []
        self.trained: list[int] = []
        self.notes: dict[str, Any] = {}
        self.done = self.resumed = self._failed = 0
        self._link: Link | None = None
        self._steadier = Steadier(1)
        self._update_history = UpdateHistory()
        self._checkpoint: Checkpoint | None = None

    def claim(self, told: dict[str, Any], *, will_close: bool = False) -> None:
        """Open the checkpoint, once.

        Args:
            told: Further settings that the checkpoint must match.
            will_close: Whether the caller calls `close`, however the run ends.
        """
        options = self._plan.options
        settings = self._plan.settings | told | {"num_rounds": self._rounds}
        if options.checkpoint is not None and self._checkpoint is None:
            self._checkpoint = Checkpoint(options.checkpoint, settings)
            state = self._checkpoint.claim(resume=options.resume, will_close=will_close)
            if state is not None:
                self._restore(state)
        if options.warm_start is not None and not self.has_begun:
            self._take_over(Checkpoint(options.warm_start, settings).borrow(OF_THE_CUT))

    def close(self) -> None:
        """Release the checkpoint."""
        if self._checkpoint is not None:
            self._checkpoint.close()

    @property
    def has_begun(self) -> bool:
        return self._link is not None

    @property
    def link(self) -> Link:
        if self._link is None:
            raise FedXError("There is no global model before the first round.")
        return self._link

    @property
    def snapshot(self) -> Snapshot:
        return self.link.history.current

    def begin(self, tensors: Tensors, share: float, *, evaluates: bool) -> None:
        """Take the start model, and the share of the nodes that train in a round."""
        self._link = self._plan.link(self.link_kind, tensors, self._rounds, share or 1, evaluates)
        if self._link.allowance.step is not None:  # a lossless run is FedAvg's, unchanged
            self._steadier = Steadier(share)
        self._publish(self.snapshot)

    def check_unchanged(self, tensors: Tensors) -> None:
        """Refuse a global model that is not the one we handed out."""
        layout = self.snapshot.layout
        if (
            Snapshot(layout, kept_values(layout, tensors, slim=False)).digest
            != self.snapshot.digest
        ):
            raise FedXError(f"The global model was changed outside. {inner.WRAP_THE_OTHER_WAY}")

    def ask_to_train(self, nodes: list[int], offline: list[int], *, evaluates: bool) -> Frames:
        """Begin a round."""
        link = self.link
        for node in nodes:
            link.traffic[node].bytes_dense += 2 * self._plan.dense_bytes
        if link.ledger:
            cuts = self._cuts_after(len(self.trained) + 1)
            download = link.allowance.cut if cuts else link.allowance.step
            link.ledger.begin_round(self.done + 1, (download or 0) * evaluates)
        return link.send(nodes, offline, trains=True)

    def aggregate(self, number: int, replies: list[Reply], rule: Rule | None) -> list[Reply]:
        """End a round's training. Return the replies that went into the model: none, or enough."""
        self.done, base = number, self.snapshot
        screen = UpdateScreen(base, self._plan.parameters, self._update_history)
        good, failures, combine = self._collect_replies(replies, rule, screen)
        self.rejections = [f"node {reply.node}: {reply.error}" for reply in failures]
        asked = self.link.asked
        needed = quorum_of(len(asked), self._plan.options.quorum)
        log(INFO, "aggregate_train: %s results, %s left out", len(good), len(failures))
        missing = asked - {reply.node for reply in good}
        result = None
        if len(good) >= needed:
            result = combine([reply for reply in failures if reply.node in missing])
        applied = [] if result is None else [reply for reply in good if not reply.max_norm]
        self.link.confirm(applied)
        if result is None:
            if asked:
                why = f"{len(good)} of {len(asked)} replies were good, and it needs {needed}"
                self._fail(why if len(good) < needed else "the inner strategy gave no model")
            return []
        check_values(result, base.tensors, "The aggregate's")
        self.trained.append(number)
        screen.record_accepted(applied)
        self._failed = 0
        if rule is None:
            result = self._steadier.blend(base.tensors, result)
        self._publish(Snapshot(base.layout, result))
        return good

    def save(self) -> None:
        """Write the checkpoint. No client has seen the new model yet, so none is released twice."""
        if self._checkpoint is not None:
            state = {name: getattr(self, name) for name in _KEPT}
            state["link"], state["inner"] = self.link.state(), inner.state_of(self._plan.strategy)
            state["update_history"] = self._update_history.get_state()
            self._checkpoint.save(state | {"steadier": asdict(self._steadier)})

    def finish(self) -> None:
        if self._failed and not self.trained:
            raise FedXError(f"No round was trained. {self._first_reason()}")
        self.check_outcome()

    def check_outcome(self) -> None:
        """Set and log `failure` if the global model is at chance on the reference set."""
        if self.trained and self._plan.evaluator.has_labels:
            logits, labels = self._plan.evaluator.compute_logits(self.snapshot.tensors)
            self.failure = diagnose_predictions(logits.numpy(), labels.numpy())
        if self.failure:
            log(ERROR, "The run failed on the reference set. %s", self.failure)

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _KEPT})
        self._link, self.resumed = self.link_kind.restored(state["link"]), self.done
        self._steadier = Steadier(**state["steadier"])
        self._update_history = UpdateHistory.from_state(state["update_history"])
        inner.restore(self._plan.strategy, state["inner"])
        log(INFO, "Going on after round %s", self.done)

    def _take_over(self, state: dict[str, Any]) -> None:
        """Go on from another run's warm-up, with nodes that have seen none of it."""
        if state["verdict"] or (self._cuts_after(len(state["trained"]) - 1)):
            raise FedXError("The warm start's run has been cut, or is past this run's warm-up.")
        self._restore(state)
        self.link.forget_nodes()
        self._update_history.nodes.clear()
        self._publish(self.snapshot)
        self.save()

    def _collect_replies(
        self, replies: list[Reply], rule: Rule | None, screen: UpdateScreen
    ) -> tuple[list[Reply], list[Reply], Combine]:
        """Return the accepted replies, the failures, and the function that ends the aggregation.

        Replies are aggregated as they are profiled, so only a round with an outlier decodes twice.
        """
        take, combine = self._pool(rule)
        valid, failures = sift(replies, lambda reply: screen.add_update(reply, take(reply)))
        strategy = self._plan.strategy
        if not self._plan.options.screen_updates or inner.expects_malicious_replies(strategy):
            return valid, failures, combine
        if inner.is_private(strategy):
            accepted = screen.bound_outliers()
        else:
            accepted, rejected = screen.reject_outliers(self._plan.evaluator, self._decode)
            failures += rejected
        if accepted != valid:
            take, combine = self._pool(rule)
            for reply in accepted:
                take(reply)
        return accepted, failures, combine

    def _pool(self, rule: Rule | None) -> Collector:
        base = self.snapshot
        pool = WeightedMean(base) if rule is None else ByRule(base, rule)
        # Coding, error feedback or a fault can take an update past its client's clipping norm.
        norm = inner.clients_clip_to(self._plan.strategy)
        # Counters depend on private data and take no noise, so they stay as they are.
        is_private = inner.is_private(self._plan.strategy)
        frozen = {k: t for k, t in base.tensors.items() if is_private and t.dtype.kind != "f"}

        def take(reply: Reply) -> Tensors:
            tensors = self._decode(reply) | frozen
            limit = min(filter(None, (norm, reply.max_norm)), default=None)
            pool.add(reply, clipped(base.tensors, tensors, limit) if limit else tensors)
            return tensors

        def combine(failures: list[Reply]) -> Tensors | None:
            result = pool.result(failures)
            return result and result | frozen

        return take, combine

    def _decode(self, reply: Reply) -> Tensors:
        if reply.frame is None:
            raise FedXError(NO_MOD)
        tensors = read_update(reply.frame, self.snapshot)
        check_values(tensors, self.snapshot.tensors, "Its")
        return tensors

    def _fail(self, why: str) -> None:
        self._failed += 1
        log(WARNING, "Round %s is not trained: %s", self.done, why)
        if hopeless := next(filter(is_set_up_wrongly, self.rejections), None):
            raise FedXError(f"Round {self.done} failed at {hopeless}")
        if self._failed >= MOST_FAILED_ROUNDS:
            raise FedXError(
                f"{self._failed} rounds in a row could not be trained. In round {self.done}, "
                f"{why}. {self._first_reason()}"
            )

    def _first_reason(self) -> str:
        return f"Left out {self.rejections[0]}" if self.rejections else ""

    def _cuts_after(self, trained: int) -> bool:
        return self._cut_round is not None and self._cut_round <= trained and not self.verdict

    def _publish(self, target: Snapshot) -> None:
        link, cutter = self.link, self._plan.cutter
        limit = link.ledger.step_limit() if link.ledger else link.allowance.step
        if cutter is not None and self._cuts_after(len(self.trained)):
            if self.done == self._rounds:
                self.verdict = "No cut: the warm-up ended with the last round."
            else:
                limit = link.allowance.cut
                cut = cutter.cut(target, partial(link.history.preview, limit=limit))
                if on_cut := self._plan.options.on_cut:
                    on_cut(target, cut)
                target, self.mask, self.verdict = cut.model, cut.mask, cut.verdict
                self._steadier.peak = 0
                self._update_history.clear_changes()
            log(INFO, "After round %s: %s", self.done, self.verdict)
        if target.digest != self.snapshot.digest:
            link.history.advance(target, limit)
