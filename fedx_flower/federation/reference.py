"""The server's reference set, read once and checked against the model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedx_flower.errors import FedXError
from fedx_flower.pruning.depth import Batches

Reference = Iterable[Tensor | Sequence[Tensor] | Mapping[str, Any]]
_IMAGE_KEYS = ("image", "images", "img", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
_NO_LABEL = -1
"""Hugging Face's data sets give this where labels are withheld."""


def read_reference(
    reference: Reference, model: nn.Module, max_images: float = math.inf
) -> tuple[Batches, bool]:
    """Return the batches on the model's device, and whether their labels came with them.

    Puts the model in eval mode. Reading stops with the batch that reaches `max_images`.
    """
    device = next(model.parameters()).device
    if isinstance(reference, Tensor | Mapping):
        raise FedXError("The reference set is a list or a loader of batches, not one batch.")
    pairs, image_count = [], 0
    for batch in reference if reference is not None else []:
        pairs.append(_split(batch))
        if (image_count := image_count + len(pairs[-1][0])) >= max_images:
            break
    if not pairs:
        raise FedXError("The reference set is empty.")
    images = [batch.to(device) for batch, _ in pairs]
    labels = [batch.to(device) for _, batch in pairs if batch is not None]
    classes = _count_classes(model, images[0][:2])
    if not all(batch.isfinite().all() for batch in images):
        raise FedXError("A reference image holds NaN or infinite values.")
    if all((batch == _NO_LABEL).all() for batch in labels):
        return labelled_by(model, [(batch, batch) for batch in images]), False
    if len(labels) < len(images):
        raise FedXError("Some reference batches have labels, and some have none.")
    return [(x, _checked(y, classes)) for x, y in zip(images, labels, strict=True)], True


@torch.no_grad()
def labelled_by(model: nn.Module, batches: Batches) -> Batches:
    """Give each image the class that the model names."""
    return [(images, model.eval()(images).argmax(1)) for images, _ in batches]


def _split(batch: Any) -> tuple[Tensor, Tensor | None]:
    match _columns(batch) if isinstance(batch, Mapping) else batch:
        case (Tensor() as images) | [Tensor() as images] | [Tensor() as images, None]:
            return images, None
        case [Tensor() as images, Tensor() as labels] if labels.shape[:1] == images.shape[:1]:
            return images, labels
    raise FedXError(
        "A reference batch must be a tensor of images, a pair of images and their labels, or a "
        "dictionary with such tensors."
    )


def _columns(batch: Mapping[Any, Any]) -> list[Tensor]:
    """Find a dictionary's images and labels: by their names, or else by their shapes."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    most = max((tensor.ndim for tensor in tensors.values()), default=0)
    images = [key for key in tensors if key in _IMAGE_KEYS]
    images = images or [key for key in tensors if tensors[key].ndim == most]
    labels = [key for key in batch if key in _LABEL_KEYS]
    labels = labels or [key for key in tensors if "label" in str(key).lower()]
    if len(images) != 1 or len(labels) > 1 or not set(labels) <= set(tensors):
        raise FedXError(
            f"Cannot tell which of {list(batch)} are a tensor of images and one of labels. Pass "
            "pairs, such as ((batch['img'], batch['label']) for batch in loader)."
        )
    return [tensors[key] for key in images + labels]


def _checked(labels: Tensor, classes: int) -> Tensor:
    """Return a class index for each image, or a row of flags with one for each class."""
    values = set(labels.flatten().tolist())
    if labels.shape[1:] == (classes,):
        if odd := sorted(values - {0, 1}):
            raise FedXError(f"A row of reference labels holds {odd[0]}, and may hold only 0 and 1.")
        return labels
    if labels.shape[1:] not in ((), (1,)):
        raise FedXError(
            f"An image's reference labels have shape {tuple(labels.shape[1:])}. They must be a "
            f"class index, or a 0 or 1 for each of the model's {classes} classes."
        )
    if odd := sorted(values - set(range(classes))):
        raise FedXError(
            f"The reference set has the label {odd[0]}, and the model's classes are "
            f"0 to {classes - 1}."
        )
    return labels.flatten()


@torch.no_grad()
def _count_classes(model: nn.Module, images: Tensor) -> int:
    try:
        logits = model.eval()(images)
    except (RuntimeError, ValueError, TypeError) as error:
        raise FedXError(
            f"The model fails on reference images of shape {tuple(images.shape[1:])} "
            f"and type {images.dtype}: {error}"
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise FedXError("The model must return one tensor, with a row of logits for each image.")
    return logits.shape[1]
