"""Where a model runs, and in which precision."""

from dataclasses import dataclass

import torch
from torch import nn

from fedx_flower.errors import FedXError
from fedx_flower.training.small_maps import use_small_maps


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        """Take CUDA when present, and bfloat16 where the processor has instructions for it."""
        cuda = device != "cpu" and torch.cuda.is_available()
        if device == "cuda" and not cuda:
            raise FedXError("train.device is cuda, but PyTorch sees no CUDA device.")
        if precision != "auto":
            bfloat16 = precision == "bfloat16"
        elif cuda:
            bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return cls(torch.device("cuda" if cuda else "cpu"), bfloat16)

    def prepare(self, model: nn.Module) -> nn.Module:
        """Move and lay out a model in place, and return it."""
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.device.type == "cpu":
            use_small_maps(model)
        return model

    def __str__(self) -> str:
        return f"{self.device.type}, {'bfloat16' if self.bfloat16 else 'float32'}"
