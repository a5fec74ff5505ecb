"""Outlier detection on a round's update profiles. docs/faults.md lists the thresholds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedx_flower.federation.update_profile import NEGLIGIBLE_CHANGE, UpdateProfile, UpdateProfiler

PEER_COUNT = 7
"""A reply is compared with this many others: those with the nearest sample counts."""


class Thresholds(NamedTuple):
    """Above `suspect`, the reference set decides. Above `reject`, a reply is always rejected."""

    suspect: float
    reject: float


TOTAL_CHANGE = Thresholds(4, 30)
WEIGHT_CHANGE = Thresholds(8, 300)
BUFFER_CHANGE = Thresholds(8, 60)
STATISTICS_CHANGE = Thresholds(1.5, 25)
FIRST_STATISTICS_CHANGE = Thresholds(8, 25)
"""Before the first round, and after pruning, the statistics do not describe the clients' data."""
CHANGE_GROWTH = Thresholds(4, math.inf)
CHANGE_WITHOUT_PEERS = Thresholds(100, 1000)
RETENTION_LOSS = Thresholds(2, 5)
RETENTION_GAIN = Thresholds(4, 20)
DEVIATION_LOSS = Thresholds(10, math.inf)
SAMPLE_COUNT = Thresholds(1000, 100_000)
SAMPLE_COUNT_GROWTH = Thresholds(30, 1000)
_MAX_EXCUSED_CHANGE = 3
"""A larger sample count excuses an update of up to this multiple of the weights' norm."""
_MAX_STATISTICS_STEP_RATIO = 10
"""A moving average with BatchNorm's default momentum of 0.1 saturates."""
_UNNORMALIZED_INPUT_SCALE = 1000
"""With no peers, statistics may change by this much more than other tensors."""
_MIN_DIVISOR = 1e-30


class NodeHistory(NamedTuple):
    """A node's last accepted update. `total_change` is 0 if the model has been pruned since."""

    sample_count: float
    total_change: float
    rejected_count: float = 0
    """The sample count of a reply that was rejected since. If it is repeated, the data grew."""


@dataclass(frozen=True)
class Deviation:
    """The factor by which one statistic of a reply exceeds its expected value."""

    factor: float
    thresholds: Thresholds
    description: str
    concerns_count: bool = False

    @property
    def severity(self) -> float:
        """`factor` as a multiple of the suspect threshold."""
        return self.factor / self.thresholds.suspect

    @property
    def is_suspect(self) -> bool:
        return self.severity > 1

    @property
    def is_conclusive(self) -> bool:
        return self.factor > self.thresholds.reject


@dataclass(frozen=True)
class OutlierDetector:
    """Compares each of `profiles` with its peers, and with its node's entry in `history`.

    Attributes:
        previous: Accepted profiles of the last round. They are the peers of a reply that has none.
    """

    profiler: UpdateProfiler
    profiles: Mapping[int, UpdateProfile]
    history: Mapping[int, NodeHistory]
    previous: Sequence[UpdateProfile]

    def measure_deviations(self) -> dict[int, list[Deviation]]:
        """Return the deviations of each node."""
        nodes = sorted(self.profiles, key=lambda node: self.profiles[node].sample_count)
        deviations = {}
        for index, node in enumerate(nodes):
            start = max(0, min(index - PEER_COUNT // 2, len(nodes) - PEER_COUNT - 1))
            peer_nodes = [peer for peer in nodes[start : start + PEER_COUNT + 1] if peer != node]
            profile, peers = self.profiles[node], [self.profiles[peer] for peer in peer_nodes]
            # A client that did not train says nothing about the size of an update.
            trained = [peer for peer in peers if peer.total_change] or self.previous
            deviations[node] = [
                *self._compare_changes(profile, trained),
                *_compare_with_peers(profile, peers or self.previous, self.profiler.weight_norm),
                *self._compare_counts(profile, peer_nodes),
                *self._compare_with_history(node, peer_nodes),
            ]
        return deviations

    def _compare_changes(
        self, profile: UpdateProfile, peers: Sequence[UpdateProfile]
    ) -> Iterator[Deviation]:
        profiler = self.profiler
        if not peers:
            yield compare_with_model(profile, profiler)
            return
        scales = np.array([_estimate_step_ratio(profile, peer) for peer in peers])
        totals = np.array([peer.total_change for peer in peers])
        excused = np.minimum(scales * totals, _MAX_EXCUSED_CHANGE * profiler.weight_norm)
        total = _compute_median(np.maximum(totals, excused))
        factor = profile.total_change / max(total, NEGLIGIBLE_CHANGE * profiler.weight_norm)
        description = f"Its update has {factor:.3g} times the norm of comparable updates."
        yield Deviation(factor, TOTAL_CHANGE, description)

        limits = np.where(profiler.is_statistic, _MAX_STATISTICS_STEP_RATIO, math.inf)
        changes = np.minimum(scales[:, None], limits) * [peer.tensor_changes for peer in peers]
        # The codec may round a peer's change to one tensor to zero.
        average = profiler.root_sizes * total / math.sqrt(profiler.weight_count)
        floors = np.maximum(average * ~profiler.is_statistic, profiler.negligible_changes)
        expected = np.maximum(_compute_median(changes), floors).clip(_MIN_DIVISOR)
        for is_selected, thresholds in (
            (profiler.is_weight, WEIGHT_CHANGE),
            (
                profiler.is_statistic,
                STATISTICS_CHANGE if self.previous else FIRST_STATISTICS_CHANGE,
            ),
            (~profiler.is_weight & ~profiler.is_statistic, BUFFER_CHANGE),
        ):
            factors = is_selected * profile.tensor_changes / expected
            yield _find_largest(
                profiler.keys, factors, thresholds, "the norm in comparable updates"
            )

    def _compare_counts(self, profile: UpdateProfile, peer_nodes: list[int]) -> Iterator[Deviation]:
        peers = [self.profiles[node] for node in peer_nodes] or self.previous
        if not peers:
            return
        counts = [*map(self._get_count, peer_nodes)] or [peer.sample_count for peer in peers]
        count, change = map(_compute_median, (counts, [peer.total_change for peer in peers]))
        # A client that does have more samples usually takes more steps, and has a larger update.
        yield Deviation(
            profile.sample_count / count / max(1, profile.total_change / (change or math.inf)),
            SAMPLE_COUNT,
            f"Its sample count is {profile.sample_count:,.0f}, and others' about {count:,.0f}.",
            concerns_count=True,
        )

    def _get_count(self, node: int) -> float:
        """Return `node`'s current or last count. An understated one must not incriminate others."""
        last = self.history.get(node)
        return max(self.profiles[node].sample_count, last.sample_count if last else 0)

    def _compare_with_history(self, node: int, peer_nodes: list[int]) -> Iterator[Deviation]:
        if (last := self.history.get(node)) is None:
            return
        profile = self.profiles[node]
        count_growth = profile.sample_count / last.sample_count
        peer_count = _compute_median([*map(self._get_count, peer_nodes)] or [math.inf])
        usual_count = max(last.sample_count, last.rejected_count, peer_count)
        growth = self._measure_growth(node)
        yield Deviation(
            profile.sample_count / usual_count / max(1, growth) ** 2,  # as for a random walk
            SAMPLE_COUNT_GROWTH,
            f"Its sample count rose from {last.sample_count:,.0f} to {profile.sample_count:,.0f}.",
            concerns_count=True,
        )
        # A learning rate schedule makes all updates grow together.
        peer_growth = _compute_median([*map(self._measure_growth, peer_nodes)] or [1])
        yield Deviation(
            growth / max(1, peer_growth) / max(1, count_growth),
            CHANGE_GROWTH,
            f"Its update has {growth:.3g} times the norm of its previous update.",
        )

    def _measure_growth(self, node: int) -> float:
        """Return the norm of `node`'s update over that of its previous one, or 1 if unknown."""
        last = self.history.get(node)
        if last is None or not last.total_change:
            return 1
        negligible = NEGLIGIBLE_CHANGE * self.profiler.weight_norm
        return self.profiles[node].total_change / max(last.total_change, negligible)


def compare_with_model(profile: UpdateProfile, profiler: UpdateProfiler) -> Deviation:
    """Compare each change in `profile` with the global model alone, not with any other reply."""
    scales = profiler.tensor_scales * np.where(profiler.is_statistic, _UNNORMALIZED_INPUT_SCALE, 1)
    factors = profile.tensor_changes / (scales if profiler.weight_norm else math.inf)
    return _find_largest(profiler.keys, factors, CHANGE_WITHOUT_PEERS, "its plausible scale")


def _find_largest(
    keys: list[str], factors: NDArray[np.float64], thresholds: Thresholds, baseline: str
) -> Deviation:
    factor, key = max(zip(factors.tolist(), keys, strict=True), default=(0, ""))
    return Deviation(factor, thresholds, f"Its change to {key} has {factor:.3g} times {baseline}.")


def _compare_with_peers(
    profile: UpdateProfile, peers: Sequence[UpdateProfile], weight_norm: float
) -> Iterator[Deviation]:
    if not peers:
        return
    if profile.has_negative_variance and not _compute_median(
        [peer.has_negative_variance for peer in peers]  # local privacy noise gives all some
    ):
        yield Deviation(math.inf, BUFFER_CHANGE, "It holds a negative BatchNorm variance.")

    # Weight decay compounds over a larger client's steps.
    retention = _compute_median(
        [np.clip(peer.retention, 0, 1) ** _estimate_step_ratio(profile, peer) for peer in peers]
    )
    # Beside much larger updates, such as those with local privacy noise, retention is random.
    is_noise = _compute_median([peer.total_change for peer in peers]) > weight_norm
    if retention > 1 / RETENTION_LOSS.suspect and not is_noise:
        description = (
            f"Its weights retain {profile.retention:.0%} of the global model's, and comparable "
            f"replies' {retention:.0%}."
        )
        loss = retention / max(profile.retention, 0.01)  # a huge value is then named instead
        yield Deviation(loss, RETENTION_LOSS, description)
        yield Deviation(profile.retention, RETENTION_GAIN, description)

    deviation = _compute_median([peer.deviation_ratio for peer in peers])
    yield Deviation(
        min(1, deviation) / max(profile.deviation_ratio, _MIN_DIVISOR),
        DEVIATION_LOSS,
        "Its BatchNorm variances are far smaller than those of other replies.",
    )


def _estimate_step_ratio(profile: UpdateProfile, peer: UpdateProfile) -> float:
    """Return how many times more optimizer steps than `peer` a client may have taken."""
    return max(1, profile.sample_count / peer.sample_count)


def _compute_median(values: Any) -> Any:
    """Return the upper median along the first axis."""
    return np.sort(values, 0)[len(values) // 2]
