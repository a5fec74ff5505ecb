"""A faster convolution for small feature maps on a CPU.

On 64x64 tiles most of a ResNet's work is in 3x3 convolutions on maps of 16x16 or less, where
Winograd's method beats the CPU's own kernels.
"""

import torch
from torch import Tensor, nn

from fedx_flower.training.winograd import tile_rows, whole_map

_WHOLE_SIZES = (2, 4, 8)
_TILED_SIZES = range(7, 33)
_LEAST_WIDTH = 40
"""With fewer channels, the transforms of a tiled map cost more than they save."""


class SmallMapConv2d(nn.Conv2d):
    """A 3x3 convolution with stride 1 and padding 1; the same function as its base class."""

    def forward(self, input: Tensor) -> Tensor:
        if self.bias is not None:  # a BatchNorm has been folded in
            return super().forward(input)
        (outputs, inputs, _, _), (height, width) = self.weight.shape, input.shape[2:]
        if (
            height in _TILED_SIZES
            and width in _TILED_SIZES
            and 2 / (1 / inputs + 1 / outputs) >= _LEAST_WIDTH
            and not torch.is_autocast_enabled("cpu")  # each step would round to bfloat16
        ):
            return tile_rows(input, self.weight, self._tile(len(input), width))
        if height == width and height in _WHOLE_SIZES:
            return whole_map(input, self.weight)
        return super().forward(input)

    def _tile(self, images: int, width: int) -> int:
        """Tiles of 8 round more, so only training has them, and only where they are faster."""
        are_full = -width % 8 < 4
        repay_their_filters = images * -(-width // 8) >= min(self.weight.shape[:2])
        return 8 if self.training and are_full and repay_their_filters else 4


def use_small_maps(model: nn.Module) -> None:
    """Switch the convolutions that qualify, in place. State-dict keys and shapes stay."""
    for conv in model.modules():
        if (
            type(conv) in (nn.Conv2d, SmallMapConv2d)
            and isinstance(conv, nn.Conv2d)
            and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
            and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
            and (conv.padding_mode, conv.bias) == ("zeros", None)
        ):
            conv.__class__ = SmallMapConv2d
            # Stored tap by tap, so that `forward` reads the weights without a copy.
            conv.weight.data = conv.weight.data.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
