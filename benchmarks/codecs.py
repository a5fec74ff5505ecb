"""The rivals' codecs. Each writes a real bitstream, and returns what is read back from it."""

import lzma
import math
import struct
from collections.abc import Callable

import numpy as np
import torch

from fedx_flower.wire.snapshot import Tensors

Codec = Callable[[Tensors], tuple[Tensors, int]]
"""Takes float32 changes, and returns the decoded ones and the length of their code."""


def fp16(changes: Tensors) -> tuple[Tensors, int]:
    halves = {key: change.astype(np.float16) for key, change in changes.items()}
    size = sum(half.nbytes for half in halves.values())
    return {key: half.astype(np.float32) for key, half in halves.items()}, size


def four_bits(changes: Tensors) -> tuple[Tensors, int]:
    """Our help to the rivals, for the small tensors, which in float32 would take 97 kB a frame."""
    steps = np.array([np.sqrt(np.square(c).mean()) / 3 + 1e-30 for c in changes.values()], "f4")
    levels = {
        key: np.rint(change / step).clip(-127, 127).astype(np.int8)
        for (key, change), step in zip(changes.items(), steps, strict=True)
    }
    size = steps.nbytes + len(lzma.compress(b"".join(x.tobytes() for x in levels.values())))
    return {key: x * step for (key, x), step in zip(levels.items(), steps, strict=True)}, size


def sparse_ternary(changes: Tensors, *, density: float) -> tuple[Tensors, int]:
    """Sattler et al. 2019: each tensor's largest values, as signs of one magnitude.

    The gaps between them are Rice-coded, which is Golomb coding with a power of two.
    """
    width = max(0, round(math.log2(math.log(2) / density)))
    decoded, size = {}, 0
    for key, change in changes.items():
        flat = change.ravel()
        count = math.ceil(density * flat.size)
        places = np.sort(np.argpartition(np.abs(flat), -count)[-count:])
        gaps = np.diff(places, prepend=-1) - 1
        fixed = (2 * gaps[:, None] + (flat[places, None] < 0)) >> np.arange(width + 1) & 1
        unary = np.zeros(((gaps >> width) + 1).sum(), np.uint8)
        unary[np.cumsum((gaps >> width) + 1) - 1] = 1
        blob = struct.pack("<f", np.abs(flat[places]).mean())
        blob += np.packbits(np.concatenate([fixed.ravel(), unary])).tobytes()
        decoded[key] = _read_ternary(blob, count, width, flat.size).reshape(change.shape)
        size += len(blob)
    return decoded, size


def _read_ternary(blob: bytes, count: int, width: int, size: int) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(blob, np.uint8, offset=4))
    fixed = bits[: count * (width + 1)].reshape(count, -1) @ (1 << np.arange(width + 1))
    quotients = np.diff(np.flatnonzero(bits[count * (width + 1) :]), prepend=-1) - 1
    flat = np.zeros(size, np.float32)
    (magnitude,) = struct.unpack_from("<f", blob)
    places = np.cumsum((quotients << width) + (fixed >> 1) + 1) - 1
    flat[places] = np.where(fixed & 1, -magnitude, magnitude)
    return flat


def eden(changes: Tensors, *, bits: int, rng: np.random.Generator) -> tuple[Tensors, int]:
    """Vargaftik et al. 2022, from the `srrcomp` package."""
    from srrcomp import Eden

    coder, decoded, size = Eden(gpuacctype="torch"), {}, 0
    for key, change in changes.items():
        slices = coder.compress(torch.from_numpy(change.ravel()), bits, int(rng.integers(2**31)))
        size += sum(part["packed_bins"].nbytes + 8 for part in slices)  # with a scale and a seed
        decoded[key] = coder.decompress(slices).numpy().reshape(change.shape)
    return decoded, size


class NNCodec:
    """ISO/IEC 15938-17, from the `nncodec` package, steered to frames of about `size` bytes.

    As its authors do at high ratios, small values are zeroed first: a coarse step alone would
    send the survivors at twice their size. Scaling the changes is a finer control than the QP.
    """

    _QP, _STEP = -16, 2.0**-4

    def __init__(self, size: int) -> None:
        self._size = size
        self._above = 1.0 * size  # how many values should survive

    def __call__(self, changes: Tensors) -> tuple[Tensors, int]:
        from nncodec import nnc

        sample = np.abs(np.concatenate([change.ravel()[::11] for change in changes.values()]))
        sample = sample[sample > 0]
        for _ in range(6):
            threshold = np.quantile(sample, max(0.01, 1 - self._above / 11 / sample.size))
            scale = np.float32(self._STEP / (1.1 * threshold))
            stream = nnc.compress(
                {
                    str(n): c * (np.abs(c) > threshold) * scale
                    for n, c in enumerate(changes.values())
                },
                bitstream_path=None,
                return_bitstream=True,
                qp=self._QP,
                use_dq=False,
                row_skipping=True,
            )
            size = len(stream) + scale.nbytes
            self._above *= np.clip(self._size / size, 0.25, 4) ** 0.6
            if 0.5 < size / self._size < 1.6:
                break
        decoded = nnc.decompress(stream)
        pairs = enumerate(changes.items())
        return {key: decoded[str(n)].reshape(c.shape) / scale for n, (key, c) in pairs}, size
