"""Decides which of a round's well-formed updates are too implausible to aggregate."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from logging import WARNING
from typing import Any

from flwr.common.logger import log

from fedx_flower.federation.aggregate import WeightedMean
from fedx_flower.federation.anomalies import (
    PEER_COUNT,
    Deviation,
    NodeHistory,
    OutlierDetector,
    compare_with_model,
)
from fedx_flower.federation.reference_evaluator import ReferenceEvaluator
from fedx_flower.federation.replies import Reply, reject_reply
from fedx_flower.federation.update_profile import UpdateProfile, UpdateProfiler
from fedx_flower.wire.snapshot import Snapshot, Tensors

_MIN_LOSS_FACTOR = 1.1
"""Any suspect update may multiply the reference loss by this. A marginal outlier gets 1 more."""
_NEGLIGIBLE_LOSS = 0.02
_MAX_UNVERIFIED_SEVERITY = 8
"""Without a labelled reference set, a suspect of a higher severity is rejected."""
_MAX_PRIVATE_COUNT_GROWTH, _MAX_PRIVATE_COUNT_RATIO = 100, 10_000
"""Under a privacy wrapper: over a node's last sample count, and over the round's median."""
_SUPPRESSED_NORM = 1e-3
"""Relative to the weights' norm. It is not 0, as Flower's clipping divides by an update's norm."""


@dataclass
class UpdateHistory:
    """Accepted updates: each node's last one, and a sample of the last round's."""

    nodes: dict[int, NodeHistory] = field(default_factory=dict)
    previous: list[UpdateProfile] = field(default_factory=list)

    def record_round(self, profiles: Mapping[int, UpdateProfile]) -> None:
        for node, profile in profiles.items():
            self.nodes[node] = NodeHistory(profile.sample_count, profile.total_change)
        trained = [profile for profile in profiles.values() if profile.total_change]
        self.previous = trained[:PEER_COUNT] or self.previous

    def clear_changes(self) -> None:
        """Keep only the sample counts: a pruned model's updates have other norms."""
        self.nodes = {node: last._replace(total_change=0) for node, last in self.nodes.items()}
        self.previous = []

    def get_state(self) -> dict[str, Any]:
        return {"nodes": self.nodes, "previous": list(map(astuple, self.previous))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "UpdateHistory":
        nodes = {node: NodeHistory(*values) for node, values in state["nodes"].items()}
        return cls(nodes, [UpdateProfile(*values) for values in state["previous"]])


class UpdateScreen:
    """Screens one round's updates to `global_model`. It keeps their profiles, not their tensors."""

    def __init__(
        self, global_model: Snapshot, parameter_keys: Collection[str], history: UpdateHistory
    ) -> None:
        self._global_model, self._history = global_model, history
        self._profiler = UpdateProfiler(global_model.tensors, parameter_keys)
        self._replies: dict[int, Reply] = {}
        self._profiles: dict[int, UpdateProfile] = {}

    def add_update(self, reply: Reply, tensors: Tensors) -> None:
        """Profile `tensors`, the model that `reply` decodes to."""
        self._replies[reply.node] = reply
        self._profiles[reply.node] = self._profiler.measure_update(tensors, reply.weight)

    def reject_outliers(
        self, evaluator: ReferenceEvaluator, decode: Callable[[Reply], Tensors]
    ) -> tuple[list[Reply], list[Reply]]:
        """Return the accepted replies, and an error for each other. `decode` returns a model."""
        reasons = self._find_rejections(evaluator, decode)
        for node in reasons.keys() & self._history.nodes.keys():
            count = self._profiles[node].sample_count
            self._history.nodes[node] = self._history.nodes[node]._replace(rejected_count=count)
        accepted = [reply for node, reply in self._replies.items() if node not in reasons]
        return accepted, [reject_reply(node, reason) for node, reason in reasons.items()]

    def bound_outliers(self) -> list[Reply]:
        """Return all replies, with outliers bounded in the ways that differential privacy allows.

        A rejection would skip the round, and so reveal a comparison of updates that no noise
        covers. An update is suppressed by a test of itself and the public model alone, which, like
        clipping, keeps the sensitivity. Sample counts are compared with sample counts alone.
        """
        return [self._bound_count(self._bound_update(reply)) for reply in self._replies.values()]

    def record_accepted(self, replies: list[Reply]) -> None:
        """Add `replies` to the history that later rounds are compared with."""
        self._history.record_round(
            {r.node: replace(self._profiles[r.node], sample_count=float(r.weight)) for r in replies}
        )

    def _bound_update(self, reply: Reply) -> Reply:
        profile = self._profiles[reply.node]
        if (deviation := compare_with_model(profile, self._profiler)).is_suspect:
            reason = deviation.description
        elif profile.deviation_ratio < 0:
            reason = "Most of its BatchNorm variances are negative."
        else:
            return reply
        log(WARNING, "Suppressed the update of node %s: %s", reply.node, reason)
        return replace(reply, max_norm=_SUPPRESSED_NORM * self._profiler.weight_norm)

    def _bound_count(self, reply: Reply) -> Reply:
        median, last = self._median_count, self._history.nodes.get(reply.node)
        count = max(median, round(last.sample_count)) if last else median
        if reply.weight <= count * (
            _MAX_PRIVATE_COUNT_GROWTH if last else _MAX_PRIVATE_COUNT_RATIO
        ):
            return reply
        log(
            WARNING,
            "Lowered the sample count of node %s from %s to %s",
            reply.node,
            reply.weight,
            count,
        )
        return replace(reply, weight=count)

    @cached_property
    def _median_count(self) -> Any:
        return statistics.median_low(reply.weight for reply in self._replies.values())

    def _find_suspects(self) -> dict[int, Deviation]:
        """Return the most significant deviation of each node that has a suspect one."""
        history = self._history
        detector = OutlierDetector(self._profiler, self._profiles, history.nodes, history.previous)
        return {
            node: max(suspect, key=lambda each: (each.is_conclusive, each.severity))
            for node, deviations in detector.measure_deviations().items()
            if (suspect := [deviation for deviation in deviations if deviation.is_suspect])
        }

    def _find_rejections(
        self, evaluator: ReferenceEvaluator, decode: Callable[[Reply], Tensors]
    ) -> dict[int, str]:
        """Return the reason for each node to reject. `decode` returns a reply's model."""
        suspects = self._find_suspects()
        reasons = {node: each.description for node, each in suspects.items() if each.is_conclusive}
        undecided = [node for node in suspects if node not in reasons]
        if not undecided or not evaluator.has_labels:
            return reasons | {
                node: suspects[node].description
                for node in undecided
                if suspects[node].severity > _MAX_UNVERIFIED_SEVERITY
            }

        trusted = [reply for node, reply in self._replies.items() if node not in suspects]
        mean = WeightedMean(self._global_model)
        for reply in trusted:
            mean.add(reply, decode(reply))
        loss_before = evaluator.compute_loss(self._global_model.tensors)
        loss_without = evaluator.compute_loss(mean.result([])) if trusted else loss_before
        for node in undecided:
            reply, deviation = self._replies[node], suspects[node]
            loss = evaluator.compute_loss(mean.preview_with(reply, decode(reply)))
            # Skewed data can make a valid update worse than the others, without a regression.
            limit = loss_without if deviation.concerns_count else max(loss_without, loss_before)
            tolerance = _MIN_LOSS_FACTOR + 1 / deviation.severity
            if loss > tolerance * limit + _NEGLIGIBLE_LOSS:
                reasons[node] = (
                    f"{deviation.description} The reference loss is {loss:.3g} with it and "
                    f"{loss_without:.3g} without."
                )
        return reasons
