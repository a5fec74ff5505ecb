"""3x3 convolutions with far fewer multiplications, y = A (Gw * Bx) (Lavin and Gray 2016).

Each step is a matrix product over maps stored as (row, column, image, channel). Results are
channels-last. The stride and the padding are 1.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

_POINTS = {4: (0.6, 1.5), 8: (0.4, 0.8, 1.25, 2.5)}
"""For each side of a tile, with their negatives, 0 and infinity. These round well in float32: to
a millionth of the result for tiles of 4, and 20 millionths for tiles of 8."""


def whole_map(input: Tensor, weight: Tensor) -> Tensor:
    """Convolve square maps of 2, 4 or 8 in four products, which autograd differentiates."""
    batch, channels, size, _ = input.shape
    b, g, a = _for_whole_map(size, min(size, 4), input.dtype)
    pixels = _pixels(input).view(size * size, -1)
    products = (b @ pixels).view(len(g), -1, channels) @ _filters(g, weight)
    return _maps((a @ products.view(len(b), -1)).view(size, size, batch, -1))


def tile_rows(input: Tensor, weight: Tensor, tile: int) -> Tensor:
    """Convolve maps of any size, a row of tiles at a time so that the work stays in the cache."""
    g = _for_whole_map(tile, tile, input.dtype)[1]
    output: Tensor = _TileRows.apply(input, _filters(g, weight), tile)
    return output


def _pixels(maps: Tensor) -> Tensor:
    return maps.permute(2, 3, 0, 1).contiguous()


def _maps(pixels: Tensor) -> Tensor:
    return pixels.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _filters(g: Tensor, weight: Tensor) -> Tensor:
    """Return a matrix from input to output channels for each transform point."""
    return (g @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(len(g), weight.shape[1], -1)


class _TileRows(torch.autograd.Function):
    """Autograd's own backward pass would fill a whole map for each row of tiles."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, filters: Tensor, tile: int) -> Tensor:
        batch, channels, height, width = input.shape
        pixels, (b, a) = _pixels(input), _along_row(width, tile, input.dtype)
        # Tiles do not overlap in the output, so A need not span them.
        output = pixels.new_empty(height, tile, -(-width // tile), batch, filters.shape[2])
        saved = []
        for reads, b_down, writes, a_down in _down_column(height, tile, input.dtype):
            tiles = _spread(b_down, b, pixels[reads]).view(len(filters), -1, channels)
            torch.mm(a_down, _gather(a, tiles @ filters), out=output[writes].flatten(1))
            saved += [tiles] * ctx.needs_input_grad[1]
        ctx.tile = tile
        ctx.save_for_backward(filters, *saved)
        # No view is returned, as the next layer may work in place.
        shape = batch, filters.shape[2], height, width + -width % tile
        maps = torch.empty(shape, dtype=input.dtype, memory_format=torch.channels_last)
        maps.unflatten(3, (-1, tile)).copy_(output.permute(3, 4, 0, 2, 1))
        return maps[..., :width].clone(memory_format=torch.channels_last) if width % tile else maps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (filters, *saved), tile = ctx.saved_tensors, ctx.tile
        batch, channels, height, width = of_output.shape
        of_output = F.pad(of_output, (0, -width % tile)) if width % tile else of_output
        of_output = of_output.unflatten(3, (-1, tile)).permute(2, 4, 3, 0, 1).contiguous()
        b, a = _along_row(width, tile, of_output.dtype)
        of_pixels = of_output.new_zeros(height, width, batch, filters.shape[1])
        of_filters = torch.zeros_like(filters)
        for row, (reads, b_down, writes, a_down) in enumerate(_down_column(height, tile, a.dtype)):
            tiles = _spread(a_down.T, a.mT, of_output[writes]).view(len(filters), -1, channels)
            of_pixels[reads].flatten(1).addmm_(b_down.T, _gather(b.mT, tiles @ filters.mT))
            if saved:
                of_filters.baddbmm_(saved[row].mT, tiles)
        return _maps(of_pixels), of_filters, None


def _spread(down: Tensor, along: Tensor, rows: Tensor) -> Tensor:
    """Transform some rows of pixels both ways, into (point down, point along, tile, ...)."""
    return along @ (down @ rows.flatten(1)).view(len(down), rows.shape[1], -1)


def _gather(along: Tensor, tiles: Tensor) -> Tensor:
    """Transform a row of tiles back along the row, into (point down, column, ...)."""
    return (along @ tiles.view(len(along), along.shape[2], -1)).flatten(1)


@cache
@torch.inference_mode(False)
def _for_whole_map(size: int, tile: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return B, G and A for a square map. Rows of B run over transform points, then tiles."""
    b, g, a = (matrix.contiguous() for matrix in _transforms(size, tile))
    points, tiles = len(g), len(b) // len(g)
    by_point = torch.arange(len(b) ** 2).view(tiles, points, tiles, points).permute(1, 3, 0, 2)
    order = by_point.flatten()
    return b.kron(b)[order].to(dtype), g.kron(g).to(dtype), a.kron(a)[:, order].to(dtype)


@cache
def _along_row(width: int, tile: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a row's B and a tile's A, for each point down. B runs over points, then tiles."""
    b, a, points = _transforms(width, tile)[0], _transforms(tile, tile)[2], tile + 2
    order = torch.arange(len(b)).view(-1, points).T.flatten()
    return b[order].to(dtype).expand(points, -1, -1), a.to(dtype).expand(points, -1, -1)


@cache
def _down_column(
    height: int, tile: int, dtype: torch.dtype
) -> list[tuple[slice, Tensor, slice, Tensor]]:
    """For each row of tiles: the rows that it reads, with B, and those that it writes, with A."""
    b, g, a = (matrix.to(dtype) for matrix in _transforms(height, tile))
    rows = []
    for number, top in enumerate(range(0, height, tile)):
        points = slice(len(g) * number, len(g) * (number + 1))
        reads, writes = slice(max(0, top - 1), top + tile + 1), slice(top, top + tile)
        rows.append((reads, b[points, reads], writes, a[writes, points]))
    return rows


def _transforms(size: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Toom-Cook's B, G and A in one dimension. Rows of B run over tiles, then points."""
    if tile == 2:  # a whole map, so with the padding gone a Toeplitz product: three multiplications
        return (
            torch.tensor([[1, 1], [0, 1], [1, 0]]),
            torch.tensor([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
            torch.tensor([[1, 1, 0], [1, 0, 1]]),
        )
    signed = [sign * point for point in _POINTS[tile] for sign in (1, -1)]
    points = torch.tensor([0, *signed], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])

    tiles, reach = -(-size // tile), tile + 2
    b = torch.zeros(tiles, reach, tile * tiles + 2, dtype=torch.float64)
    for number in range(tiles):
        b[number, :, tile * number : tile * number + reach] = evaluation(reach).inverse().T
    a = torch.eye(tiles).kron(evaluation(tile).T.contiguous())
    return b.flatten(0, 1)[:, 1 : size + 1], evaluation(3), a[:size]
