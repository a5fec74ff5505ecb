"""Fuzz the frame reader with atheris. Arguments go to libFuzzer, as in -runs=1000000 -seed=1.

Any warning, any error but the documented ones, an input that takes 5 s and an allocation of
128 MB each end the run with a non-zero code.
"""

import itertools
import random
import resource
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris
import msgpack
import numpy as np
import psutil

with atheris.instrument_imports(include=["fedx_flower"]):
    from fedx_flower.wire.frame import MAGIC, VERSION, FrameError, seal, unpack
    from fedx_flower.wire.reading import NOTHING, OutOfStep, follow, read_update
    from fedx_flower.wire.snapshot import Snapshot, Tensors, with_masks
    from fedx_flower.wire.sync import History, whole, write_update

_INPUTS = itertools.count()
HEAD = MAGIC + bytes([VERSION])
NUMBERS = [-(2**63), -4000, -1, 0, 1, 2, 3, 4, 5, 6, 33, 3800, 2**15, 2**31, 2**64 - 1]
ODD = [None, True, 0.5, b"", bytes(8), "float16", "int64", "bool", [], [[]], {}]


def model(seed: int) -> Tensors:
    rng = np.random.default_rng(seed)
    return {
        "conv": np.float32(rng.random((8, 1, 1, 1)) * rng.random((8, 1, 1)) + rng.random((3, 3))),
        "fc": np.float16(np.outer(rng.random(16), rng.random(24))),
        "bn.running_var": rng.random(8, np.float32),
        "count": np.array(seed),
    }


BASE = Snapshot.dense(model(0))


def valid_frames() -> list[bytes]:
    """Frames with every kind of record, with masks, and with several steps."""
    cut = Snapshot.dense(model(2)).under(with_masks(BASE.layout, {"fc": {0: np.arange(16) > 4}}))
    frames = [write_update(BASE, model(1), {}, limit)[0] for limit in (None, 200, 400, 2000)]
    for history in History(BASE), History(BASE, rounded=BASE.layout):
        first = history.frame_for(NOTHING)
        history.advance(cut, 400)
        frames += [first, history.frame_for(BASE.digest, 400, b"used"), whole(history.current)]
    return frames


def read(body: bytes) -> None:
    """Read a frame as it comes, and with its checksum mended, at each kind of receiver."""
    with suppress(FrameError):
        unpack(body)
    blob = seal(HEAD + body)
    with suppress(FrameError, OutOfStep):
        read_update(blob, BASE)
    with suppress(FrameError, OutOfStep):
        follow(unpack(blob), BASE)  # one that builds on nothing is read as by a new client


def read_within_limit(body: bytes) -> None:
    # atheris leaks each array that it sees compared, so the limit has to move along.
    if next(_INPUTS) % 1000 == 0:
        most = psutil.Process().memory_info().vms + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.RLIM_INFINITY))
    read(body)


def mutate(body: bytes, longest: int, seed: int) -> bytes:
    """Mostly change one field and leave the rest well-formed, to get past the parser."""
    rng = random.Random(seed)
    if rng.random() < 0.7:
        with suppress(ValueError, TypeError, RecursionError):
            return bytes(msgpack.packb(_changed(msgpack.unpackb(body), rng)))[:longest]
    return bytes(atheris.Mutate(body, longest))


def _changed(node: Any, rng: random.Random) -> Any:
    if isinstance(node, list) and node and rng.random() < 0.93:
        (at,) = rng.choices(range(len(node)), [4 if isinstance(x, list) else 1 for x in node])
        instead = rng.choices([[_changed(node[at], rng)], [], [node[at]] * 2], [30, 1, 1])[0]
        return [*node[:at], *instead, *node[at + 1 :]]
    if isinstance(node, bytes) and rng.random() < 0.8:
        return atheris.Mutate(node, len(node) + rng.choice([0, 4]) or 1)
    return rng.choice(NUMBERS if isinstance(node, int) and rng.random() < 0.8 else NUMBERS + ODD)


def main() -> None:
    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as corpus:
        for number, frame in enumerate(valid_frames()):
            Path(corpus, str(number)).write_bytes(frame[len(HEAD) : -4])
        arguments = [sys.argv[0], corpus, "-timeout=5", "-rss_limit_mb=0", *sys.argv[1:]]
        atheris.Setup(arguments, read_within_limit, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
