"""Reading many images, on all cores and in bounded memory."""

import hashlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from statistics import median
from typing import Any, NamedTuple, Protocol

import loky
from numpy.typing import NDArray
from tqdm import tqdm

from fedx_flower.data.extras import MissingExtraError
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

KEY_BYTES = 16
WORTH_A_POOL = 2.0
"""Seconds of reading. With less, other processes cost about as much to start as they save."""
_TIMED = 8
"""The first images, which tell how long the rest will take."""


class Reader(Protocol):
    """A frozen dataclass, whose repr holds all that decides what it reads from given files."""

    @property
    def source(self) -> Source: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def files(self, name: str) -> list[str]: ...

    def read(self, name: str) -> "NDArray[Any] | MaskedPixels": ...


class MaskedPixels(NamedTuple):
    pixels: NDArray[Any]
    fill_value: float
    """An undeclared fill value that was replaced by NaN, or NaN if there was none."""


class Image(NamedTuple):
    key: bytes
    pixels: NDArray[Any]
    fill_value: float = math.nan


class UnreadableError(FedXError):
    def __init__(self, problems: list[str]) -> None:
        self.problems = problems
        self.summary = f"{len(problems):,} of the images cannot be read. Mend or remove them."
        more = (
            [f"... and {len(problems) - 10:,} more: see `fedx data check`."]
            if len(problems) > 10
            else []
        )
        super().__init__("\n".join([self.summary, *problems[:10], *more]))


def key_of(reader: Reader, name: str) -> bytes:
    """Return what identifies an image and the present state of its files."""
    stamps = [name, *map(reader.source.stamp, reader.files(name))]
    return hashlib.blake2b(os.fsencode("\n".join(stamps)), digest_size=KEY_BYTES).digest()


def read_all(reader: Reader, names: Sequence[str], doing: str) -> Iterator[Image | str]:
    """Yield each image in turn, or the reason that it cannot be read."""
    yield from tqdm(_in_turn(reader, names), doing, len(names), unit="image", disable=None)


def read_one(reader: Reader, name: str) -> Image | str:
    try:
        key, result = key_of(reader, name), reader.read(name)
        image = Image(key, *result) if isinstance(result, MaskedPixels) else Image(key, result)
        if image.pixels.shape != reader.shape:
            raise ValueError(f"its shape is {image.pixels.shape}, and should be {reader.shape}")
        if image.pixels.dtype != reader.dtype:
            raise ValueError(f"its pixels are {image.pixels.dtype}, and should be {reader.dtype}")
        if key_of(reader, name) != image.key:
            raise ValueError("it changed while it was being read")
    except MissingExtraError:
        raise
    except Exception as error:  # decoders raise all kinds on a damaged file
        return f"Cannot read {name} in {reader.source.path}: {error}"
    return image


def _in_turn(reader: Reader, names: Sequence[str]) -> Iterator[Image | str]:
    seconds, rest = [], names[_TIMED:]
    for name in names[:_TIMED]:
        began = time.perf_counter()
        image = read_one(reader, name)
        seconds.append(time.perf_counter() - began)
        yield image
    if rest and median(seconds) * len(rest) > WORTH_A_POOL and (workers := loky.cpu_count()) > 1:
        yield from _in_a_pool(reader, rest, workers)
    else:
        yield from (read_one(reader, name) for name in rest)


def _in_a_pool(reader: Reader, names: Sequence[str], workers: int) -> Iterator[Image | str]:
    size = max(1, min(64, 2**21 // math.prod(reader.shape)))
    # The timeout ends the workers of a process that was killed.
    with loky.ProcessPoolExecutor(workers, timeout=10) as pool:
        pending = deque[Future[list[Image | str]]]()
        for start in range(0, len(names), size):
            pending.append(pool.submit(_read_many, reader, names[start : start + size]))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _read_many(reader: Reader, names: Sequence[str]) -> list[Image | str]:
    return [read_one(reader, name) for name in names]
