"""A trained model, loaded from its file."""

import math
import os
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home
from fedx_flower.inference.card import Card, read_card
from fedx_flower.inference.paths import model_file
from fedx_flower.models import build_model
from fedx_flower.pruning.slim import load_slim

_BATCH_PIXELS = 2**18


class TrainedModel(nn.Module):
    """Takes images (image, band, row, column) in the files' own units, and returns logits.

    Attributes:
        network: The slim model itself, which takes normalised images.
        card: All that the model's file says about it.
        batch_size: How many images to give it at once.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, card: Card) -> None:
        super().__init__()
        self.network, self.card = network, card
        self.classes, self.multi_label = card.classes, card.multi_label
        self.bands, self.size, self.mean, self.std = card.bands, card.size, card.mean, card.std
        self.batch_size = max(1, _BATCH_PIXELS // math.prod(card.size))
        for name, values in ("shift", card.mean), ("scale", card.std):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.network(self.normalise(pixels))
        return logits

    def normalise(self, pixels: Tensor) -> Tensor:
        """NaN marks no-data, and becomes the band's mean."""
        if pixels.shape[1:] != (len(self.bands), *self.size):
            raise FedXError(
                f"The model takes images of shape (N, {len(self.bands)}, {self.size[0]}, "
                f"{self.size[1]}), with the bands {', '.join(self.bands)}, not {[*pixels.shape]}."
            )
        images = (pixels.to(self.shift.dtype) - self.shift) / self.scale
        return torch.where(images.isnan(), 0, images)

    @torch.no_grad()
    def probabilities(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self(pixels.to(self.shift.device))
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def score(self, tiles: NDArray[Any]) -> NDArray[Any]:
        """Return the probabilities of any number of tiles (image, row, column, band)."""
        batches = torch.from_numpy(tiles).permute(0, 3, 1, 2).split(self.batch_size)
        found = torch.cat([self.probabilities(batch) for batch in batches]).cpu()
        if found.isnan().any():
            raise FedXError("The model's answers are not numbers: its weights or inputs overflow.")
        return found.numpy()

    def chosen(self, probabilities: NDArray[Any]) -> list[int]:
        """Return the classes that one tile is labelled with."""
        if self.multi_label:
            return [index for index, value in enumerate(probabilities) if value >= 0.5]
        return [int(probabilities.argmax())]


def load_model(path: str | os.PathLike[str]) -> TrainedModel:
    """Load the model of a run folder, an export folder or a .safetensors file, in eval mode."""
    file = model_file(expand_home(path))
    card = read_card(file)
    try:
        network = build_model(
            card.model, card.bands, len(card.classes), pretrained=False, seed=0, size=card.size
        )
        model = TrainedModel(load_slim(network, load_file(file)), card).eval()
        answers = model.probabilities(model.shift.expand(1, -1, *card.size))
    except (FedXError, IndexError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise FedXError(f"Cannot load {file} as a {card.model}: {str(error)[:500]}") from error
    if answers.shape != (1, len(card.classes)):
        raise FedXError(f"{file} names {len(card.classes)} classes, and its tensors do not agree.")
    if answers.isnan().any():
        raise FedXError(f"{file} has weights that are not numbers.")
    return model
