"""The model and its training loop. Nothing here knows of FedX."""

import timm
import torch
from flwr.common import NDArrays
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


def build_model(*, pretrained: bool = False) -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=10)


def get_weights(model: nn.Module) -> NDArrays:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def set_weights(model: nn.Module, weights: NDArrays) -> nn.Module:
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


def train(model: nn.Module, loader: DataLoader, lr: float) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), lr, fused=True)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images.contiguous()), labels).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader) -> tuple[float, float]:
    """Return the loss and the accuracy."""
    logits, labels = map(torch.cat, zip(*((model.eval()(x), y) for x, y in loader), strict=True))
    return F.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).float().mean().item()
