"""One client's training, and a model's answers."""

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedx_flower.training.hardware import Hardware
from fedx_flower.training.stem import pooling_first

LABEL_SMOOTHING = 0.1
AroundStep = Callable[[Callable[[], object]], object]
"""Is handed the optimiser's step once the gradients are there, and must call it."""


def usual_rate(model: nn.Module) -> float:
    """Return Adam's peak rate. One that suits a BatchNorm network wrecks a ViT or a ConvNeXt."""
    norms = [m for m in model.modules() if "Norm" in type(m).__name__]
    return 0.005 if norms and all(isinstance(m, nn.BatchNorm2d) for m in norms) else 0.0002


def cosine_rate(peak: float, server_round: int, rounds: int) -> float:
    """Return a round's learning rate: `peak` in round 1, falling towards zero."""
    return peak * (1 + math.cos(math.pi * (server_round - 1) / rounds)) / 2


def train(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    lr: float,
    hardware: Hardware,
    around_step: AroundStep = operator.call,
) -> float:
    """Train with a fresh Adam, and return the mean loss of the batches."""
    parameters = list(model.train().parameters())
    # Adam works on flat views: its fused kernel copies any weight that is not row-major.
    flats = [_flat(parameter) for parameter in parameters]
    optimizer = torch.optim.Adam(flats, lr, fused=True)
    losses = []
    stem = pooling_first if hardware.device.type == "cpu" and not hardware.bfloat16 else nullcontext
    for images, labels in batches:
        with torch.autocast(hardware.device.type, torch.bfloat16, hardware.bfloat16), stem(model):
            loss = _loss(model(images), labels)
        model.zero_grad()
        loss.backward()
        for flat, parameter in zip(flats, parameters, strict=True):
            flat.grad = None if parameter.grad is None else _flat(parameter.grad)
        with torch.no_grad():
            around_step(optimizer.step)
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)


def _flat(tensor: Tensor) -> Tensor:
    """View a tensor in memory order, which autograd keeps the same for a weight's gradient."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


@torch.no_grad()
def predict(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return all logits, computed in float32, and all labels, on the CPU."""
    model.eval()
    logits, labels = zip(*((model(images), labels) for images, labels in batches), strict=True)
    return torch.cat(logits).cpu(), torch.cat(labels).cpu()
