"""Models for the tests."""

import torch
from timm.models.convnext import ConvNeXt
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F

from fedx_flower.models import build_model


class HandWritten(nn.Module):
    """The sort of CNN that tutorials have: functional calls, a reused pool, a flattened map."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool = nn.AvgPool2d(2)
        self.fc1 = nn.Linear(16 * 5 * 5, 20)
        self.fc2 = nn.Linear(20, 10)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = self.pool(self.conv2(x).relu())
        return self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 12, 3), nn.Linear(12, 10)

    def forward(self, x):
        x = torch.relu(self.conv(x / 2)).mean((2, 3), keepdim=True)
        return self.fc(torch.reshape(x, (x.shape[0], -1)).view(x.size()[0], -1))


class Tokens(nn.Module):
    """PyTorch's own transformer on four tokens, with a position embedding made by an MLP."""

    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.batch_first, self.head = batch_first, nn.Linear(8, 10)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first)
        self.places = nn.Sequential(nn.Linear(1, 6), nn.ReLU(), nn.Linear(6, 8))
        self.eval()

    def forward(self, x):
        x = x[:, 0, :4, :8] + self.places(torch.arange(4.0)[:, None])
        x = self.layer(x) if self.batch_first else self.layer(x.transpose(0, 1)).transpose(0, 1)
        return self.head(x.mean(1))


def make(name, size=32):
    """Build a model in which no scale or bias is trivial, so that no term hides behind a zero."""
    torch.manual_seed(0)
    own = {
        "hand-written": HandWritten,
        "pooled": Pooled,
        "vit": small_vit,
        "convnext": small_convnext,
    }
    if name in own:
        return own[name]().eval()
    return shaken(build_model(name, 3, 10, pretrained=False, seed=0, size=(size, size)))


def shaken(model):
    for key, value in model.state_dict().items():
        if key.endswith(("bias", "running_mean")) and key != "fc.bias":
            value.normal_(0, 0.2)
        elif key.endswith(("weight", "gamma", "running_var")) and value.ndim == 1:
            value.uniform_(0.5, 1.5)
        elif value.ndim == 2 and not value.any():
            value.normal_(0, 0.1)
    return model.eval()


def small_vit(**options):
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 16, "embed_dim": 24, "depth": 2, "num_heads": 4}
    return _strong(VisionTransformer(num_classes=10, **sizes | options))


def small_convnext(dims=(6, 8, 8, 12)):
    torch.manual_seed(0)
    return _strong(ConvNeXt(num_classes=10, depths=(1,) * 4, dims=dims))


def _strong(model):
    """timm starts these with weights so small that the blocks would hardly matter."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return shaken(model)


def images(count=4, size=32, seed=0):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


def arrays(model):
    return {key: value.numpy().copy() for key, value in model.state_dict().items()}


def state(tensors):
    return {key: torch.tensor(value) for key, value in tensors.items()}
