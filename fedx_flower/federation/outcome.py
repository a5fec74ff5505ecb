"""Whether a run's final model has learnt anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_IMAGE_COUNT = 20
"""Fewer images cannot tell a weak model from chance."""
_STANDARD_ERRORS = 2.5
_MIN_RELATIVE_MARGIN = 0.2
"""However large the sample, a score must exceed chance by this x chance x (1 - chance)."""
_MAX_MARGIN = 0.25
"""However small the sample, this fraction of the way from chance to a perfect score suffices."""


@dataclass(frozen=True)
class _Score:
    """`chance` and `variance` describe the score of a model that ignores its input."""

    name: str
    value: float
    chance: float
    variance: float

    @property
    def is_above_chance(self) -> bool:
        headroom = 1 - self.chance
        least = _MIN_RELATIVE_MARGIN * self.chance * headroom
        margin = max(_STANDARD_ERRORS * math.sqrt(self.variance), least)
        return self.value > self.chance + min(margin, _MAX_MARGIN * headroom)


def diagnose_predictions(logits: NDArray[Any], labels: NDArray[Any]) -> str | None:
    """Return why `logits` show a failed run, or None.

    Args:
        logits: One row for each image.
        labels: A class index, or a row of flags, for each image.
    """
    if not np.isfinite(logits).all():
        return "Training diverged: the final model's outputs are not finite."
    scores = (_measure_auc if labels.ndim == 2 else _measure_accuracies)(logits, labels)
    if (
        len(labels) < MIN_IMAGE_COUNT
        or not scores
        or any(score.is_above_chance for score in scores)
    ):
        return None
    return (
        f"The final model is at chance: its {scores[0].name} on {len(labels):,} images is "
        f"{scores[0].value:.1%}, and guessing gives {scores[0].chance:.1%}."
    )


def diagnose_collapse(scores: Mapping[int, float]) -> str | None:
    """Return a description if the last of `scores`, by round, is far below the best, or None."""
    best_round = max(scores, key=scores.__getitem__)
    best, last = scores[best_round], scores[max(scores)]
    if last >= min(best / 2, best - _MAX_MARGIN):
        return None
    return (
        f"Training diverged: the validation score fell from {best:.1%} in round {best_round} to "
        f"{last:.1%}."
    )


def _measure_accuracies(logits: NDArray[Any], labels: NDArray[Any]) -> list[_Score]:
    """Return the accuracy and the mean recall, unless `labels` has only one class."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return []
    is_correct = logits.argmax(1) == labels
    recall = (np.bincount(classes, is_correct) / counts).mean()
    majority, uniform = counts.max() / len(labels), 1 / len(counts)
    recall_variance = uniform**3 * (1 - uniform) * (1 / counts).sum()
    return [
        _Score("accuracy", is_correct.mean(), majority, majority * (1 - majority) / len(labels)),
        _Score("balanced accuracy", recall, uniform, recall_variance),
    ]


def _measure_auc(logits: NDArray[Any], labels: NDArray[Any]) -> list[_Score]:
    """Return the macro ROC AUC, unless no class has both positives and negatives."""
    areas, variances = [], []
    for scores, is_positive in zip(logits.T, labels.T > 0, strict=True):
        positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
        if pair_count := len(positives) * len(negatives):
            ranks = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
            areas.append(ranks.sum() / 2 / pair_count)
            variances.append((len(scores) + 1) / 12 / pair_count)
    if not areas:
        return []
    return [_Score("ROC AUC", sum(areas) / len(areas), 0.5, sum(variances) / len(areas) ** 2)]
