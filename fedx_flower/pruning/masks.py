"""From scores to masks: how many units each group keeps, and which."""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fedx_flower.errors import FedXError
from fedx_flower.pruning.units import Group, Units

Scores = dict[str, NDArray[np.float64]]
"""One score a unit, by group. The lowest are cut first."""
Mask = dict[str, NDArray[np.bool_]]
"""True for each unit that stays, by group."""
AxisMasks = dict[str, dict[int, NDArray[np.bool_]]]
"""True for each place that stays, by state-dict key and axis."""


def counts_at_quantile(units: Units, quantile: float | Fraction) -> dict[str, int]:
    """Count the units that stay when each group loses `quantile` of its own, rounded down."""
    share = Fraction(str(quantile))  # as written: in binary, 0.29 * 100 is below 29
    if not 0 <= share < 1:
        raise FedXError(f"The quantile must be at least 0 and below 1, not {quantile}.")
    return {group.name: group.size - math.floor(share * group.size) for group in units.groups}


def counts_at_rate(units: Units, rate: float) -> dict[str, int]:
    """Count the units that stay at the lowest quantile that removes `rate` of the parameters."""
    if not 0 <= rate < 1:
        raise FedXError(f"The rate must be at least 0 and below 1, not {rate}.")

    def share(quantile: Fraction) -> float:
        return removed(units, counts_at_quantile(units, quantile))

    sizes = {1} | {group.size for group in units.groups}
    quantiles = sorted({Fraction(cut, size) for size in sizes for cut in range(size)})
    index = bisect.bisect_left(quantiles, rate, key=share)
    if index == len(quantiles):
        highest = math.floor(share(quantiles[-1]) * 1e5) / 1e5
        raise FedXError(
            f"A rate of {rate} is out of reach: this model's highest is {highest}."
            + "".join(f"\n{sentence}" for sentence in units.describe_whole())
        )
    return counts_at_quantile(units, quantiles[index])


def counts_globally(
    units: Units, scores: Scores, *, quantile: float | None = None, rate: float | None = None
) -> dict[str, int]:
    """Count the units that stay under one threshold for all groups. Each keeps its best unit."""
    names = [group.name for group in units.groups]
    rest = [np.sort(scores[name])[:-1] for name in names]
    owners = np.repeat(np.arange(len(names)), [len(values) for values in rest])
    # Equal scores go from all of their groups at the same pace.
    turns = np.concatenate([np.arange(len(values)) / len(values) for values in rest])
    owners = owners[np.lexsort((turns, np.concatenate(rest)))]

    def counts(cut: int) -> dict[str, int]:
        lost = np.bincount(owners[:cut], minlength=len(names))
        return {name: len(scores[name]) - int(n) for name, n in zip(names, lost, strict=True)}

    if quantile is not None:
        return counts(math.floor(Fraction(str(quantile)) * (len(owners) + len(names))))
    cuts = range(len(owners) + 1)
    return counts(bisect.bisect_left(cuts, rate or 0, key=lambda n: removed(units, counts(n))))


def removed(units: Units, counts: dict[str, int]) -> float:
    """Return the share of the parameters that goes."""
    dense = units.count_parameters({})
    return (dense - units.count_parameters(counts)) / dense


def keep_highest(scores: Scores, counts: dict[str, int]) -> Mask:
    """Keep exactly `counts` units of each group. Among equal scores the lower index stays."""
    mask = {}
    for name, count in counts.items():
        mask[name] = np.zeros(len(scores[name]), dtype=bool)
        mask[name][np.argsort(-scores[name], kind="stable")[:count]] = True
    return mask


def axis_masks(groups: Sequence[Group], mask: Mask) -> AxisMasks:
    """Spread a mask over filters, biases, BatchNorm entries and the next layers' inputs."""
    masks: AxisMasks = {}
    for group in groups:
        for axis in group.axes:
            keep = masks.setdefault(axis.key, {}).setdefault(axis.dim, np.ones(axis.length, bool))
            keep[axis.places] = mask[group.name][:, None]
    return masks
