"""A model's scores, defined as scikit-learn defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def scores_of(logits: NDArray[Any], labels: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    """Score answers against a class index, or a row of flags, for each image."""
    if labels.ndim == 2:
        return multi_label_scores(logits, labels.astype(bool), classes)
    answers = logits.argmax(1)
    each = {}
    for number, name in enumerate(classes):
        chosen, present = answers == number, labels == number
        each[name] = {
            "accuracy": float((chosen & present).sum() / max(present.sum(), 1)),
            "f1": _f1(chosen, present),
            "positives": int(present.sum()),
        }
    return {"accuracy": int((answers == labels).sum()) / len(labels), "per_class": each}


def skill(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return accuracy or micro mAP, on a scale from 0 for guessing to 1."""
    if labels.ndim == 2:
        score, chance = average_precision(logits.ravel(), labels.ravel() > 0), labels.mean()
    else:
        score, chance = (logits.argmax(1) == labels).mean(), 1 / logits.shape[1]
    return float((score - chance) / (1 - chance or 1))


def multi_label_scores(
    logits: NDArray[Any], truth: NDArray[np.bool_], classes: Sequence[str]
) -> dict[str, Any]:
    """Return mAP and F1, micro and macro, and each class's figures under `per_class`.

    A class without a positive image scores 0, and counts in the macro means.
    """
    each = {
        name: {
            "ap": average_precision(scores, present),
            "f1": _f1(scores, present),
            "positives": int(present.sum()),
        }
        for name, scores, present in zip(classes, logits.T, truth.T, strict=True)
    }
    return {
        "map_micro": average_precision(logits.ravel(), truth.ravel()),
        "map_macro": float(np.mean([figures["ap"] for figures in each.values()])),
        "f1_micro": _f1(logits, truth),
        "f1_macro": float(np.mean([figures["f1"] for figures in each.values()])),
        "per_class": each,
    }


def average_precision(scores: NDArray[Any], truth: NDArray[np.bool_]) -> float:
    """Return the mean, over the positives, of the precision at their own score."""
    everyone, positives = np.sort(scores), np.sort(scores[truth])
    hits = len(positives) - positives.searchsorted(positives)
    chosen = len(everyone) - everyone.searchsorted(positives)
    return float((hits / chosen).sum() / max(len(positives), 1))


def _f1(logits: NDArray[Any], truth: NDArray[np.bool_]) -> float:
    chosen = logits > 0
    return float(2 * (chosen & truth).sum() / max(int(chosen.sum() + truth.sum()), 1))
