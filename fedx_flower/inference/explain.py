"""Where in a tile a trained model finds its classes."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from fedx_flower.inference.model import TrainedModel
from fedx_flower.relevance.heatmap import heat_maps


def explain_tile(
    model: TrainedModel, pixels: NDArray[Any], classes: Sequence[int]
) -> list[tuple[str, NDArray[Any]]]:
    """Return a caption and a heat map for each of these classes, or else for the predicted ones."""
    (scores,) = model.score(pixels[None])
    shown = classes or model.chosen(scores) or [int(scores.argmax())]
    images = model.normalise(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    labels = torch.tensor(shown)
    if model.multi_label:
        labels = torch.eye(len(model.classes))[labels]
    maps = heat_maps(model.network, images.repeat(len(shown), 1, 1, 1), labels).numpy()
    captions = (f"{model.classes[index]}: {scores[index]:.1%}" for index in shown)
    return list(zip(captions, maps, strict=True))
