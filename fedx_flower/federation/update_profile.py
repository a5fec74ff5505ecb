"""Summary statistics of one client update, small enough to keep for every reply of a round."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.wire.lossy import STATISTICS
from fedx_flower.wire.snapshot import Tensors

NEGLIGIBLE_CHANGE = 0.05
"""A change below this fraction of a weight's norm needs no precedent in other replies."""


@dataclass(frozen=True)
class UpdateProfile:
    """How a trained model differs from the global model.

    Attributes:
        sample_count: The count that the reply reports.
        tensor_changes: The L2 norm of the change to each of `UpdateProfiler.keys`.
        total_change: The L2 norm of the change to all parameters.
        retention: The coefficient of the global weights in the trained ones: 1 if unchanged, and
            about 0 if zeroed, shuffled or initialized again.
        deviation_ratio: The median, over BatchNorm layers, of the new deviation over the old.
        has_negative_variance: Whether a BatchNorm variance has become negative.
    """

    sample_count: float
    tensor_changes: NDArray[np.float64]
    total_change: float
    retention: float
    deviation_ratio: float
    has_negative_variance: bool


class UpdateProfiler:
    """Profiles the updates of one round against its `global_tensors`.

    The weights are the tensors in `parameter_keys`. The others are buffers.

    Attributes:
        keys: The floating-point tensors.
        is_weight: Whether each one is a weight.
        is_statistic: Whether each one is a running mean or variance.
        root_sizes: The square root of each one's element count.
        weight_count: The element count of all weights.
        weight_norm: Their L2 norm.
        tensor_scales: Each tensor's norm. It is the model's average for weights that are smaller,
            and the norm of the layer's deviations for BatchNorm's statistics.
        negligible_changes: For each tensor, a change that is plausible whatever others report.
    """

    def __init__(self, global_tensors: Tensors, parameter_keys: Collection[str]) -> None:
        self._old = {
            key: _to_vector(key, tensor)
            for key, tensor in global_tensors.items()
            if tensor.dtype.kind == "f" and tensor.size
        }
        self.keys = list(self._old)
        self.is_weight = np.array([key in parameter_keys for key in self.keys], bool)
        self.is_statistic = np.array([key.endswith(STATISTICS) for key in self.keys], bool)
        self._is_variance = np.array([key.endswith("running_var") for key in self.keys], bool)
        self._norms = np.array([_compute_norm(vector) for vector in self._old.values()])
        self.root_sizes = np.sqrt([vector.size for vector in self._old.values()])
        self.weight_count = max(1.0, float(np.square(self.root_sizes[self.is_weight]).sum()))
        self.weight_norm = math.hypot(*self._norms[self.is_weight])

        norms = dict(zip(self.keys, self._norms, strict=True))
        own = [norms.get(key.replace("running_mean", "running_var"), norms[key]) for key in norms]
        average = self.root_sizes * self.weight_norm / math.sqrt(self.weight_count)
        self.tensor_scales = np.maximum(own, average)
        self.negligible_changes = self.tensor_scales * np.where(
            self.is_weight, NEGLIGIBLE_CHANGE, 1
        )

    def measure_update(self, trained: Tensors, sample_count: float) -> UpdateProfile:
        """Profile the `trained` tensors of a reply that reports `sample_count`."""
        changes, projections = np.zeros((2, len(self.keys)))
        has_negative_variance = False
        for index, (key, old) in enumerate(self._old.items()):
            new = _to_vector(key, trained[key])
            change = new - old
            changes[index] = _compute_norm(change)
            projections[index] = _compute_dot(change, old)
            if self._is_variance[index]:
                has_negative_variance |= bool(((new < 0) & (old >= 0)).any())
        variances = self._is_variance & (self._norms > 0)
        ratios = 1 + projections[variances] / np.square(self._norms[variances])
        return UpdateProfile(
            sample_count=float(sample_count),
            tensor_changes=changes,
            total_change=math.hypot(*changes[self.is_weight]),
            retention=float(1 + projections[self.is_weight].sum() / (self.weight_norm**2 or 1)),
            deviation_ratio=float(np.median(ratios)) if len(ratios) else 1.0,
            has_negative_variance=has_negative_variance,
        )


def _to_vector(key: str, tensor: NDArray[Any]) -> NDArray[Any]:
    """Flatten `tensor`. Variances become signed deviations, and non-finite constants zeros."""
    vector = tensor.ravel().astype(np.result_type(tensor, np.float32), copy=False)
    if not (is_finite := np.isfinite(vector)).all():
        vector = np.where(is_finite, vector, 0)
    return np.sign(vector) * np.sqrt(np.abs(vector)) if key.endswith("running_var") else vector


def _compute_dot(left: NDArray[Any], right: NDArray[Any]) -> float:
    """Accumulate in float64, as a constant mask may hold values near float32's limit."""
    return float(np.einsum("i,i->", left, right, dtype=np.float64))


def _compute_norm(vector: NDArray[Any]) -> float:
    return math.sqrt(_compute_dot(vector, vector))
