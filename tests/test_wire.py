import hashlib
import os
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fedx_flower.wire import reading
from fedx_flower.wire.frame import FrameError, unpack
from fedx_flower.wire.reading import NOTHING, OutOfStep, read_update
from fedx_flower.wire.snapshot import Snapshot, with_masks
from fedx_flower.wire.sync import History, whole, write_update

any_tensor = hnp.arrays(
    st.sampled_from(["float16", "float32", "float64", "int64", "uint8", "bool"]),
    hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9),
)


@st.composite
def snapshots(draw):
    dense = Snapshot.dense(draw(st.dictionaries(st.text(), any_tensor, min_size=1, max_size=4)))
    masks = {
        key: {
            dim: draw(hnp.arrays(bool, size))
            for dim, size in enumerate(slot.shape)
            if draw(st.booleans())
        }
        for key, slot in dense.layout.items()
    }
    return dense.under(with_masks(dense.layout, masks))


def follow(blob, held):
    return reading.follow(unpack(blob), held)


def same(first, second):
    def bits(tensors):
        return [(key, t.dtype, t.shape, t.tobytes()) for key, t in tensors.items()]

    return bits(first) == bits(second)


def small(seed=0):
    rng = np.random.default_rng(seed)
    return Snapshot.dense({"w": rng.random((6, 4), np.float32), "steps": np.array(seed)})


@given(snapshots())
def test_every_model_round_trips_bit_for_bit(snapshot):
    decoded = follow(whole(snapshot), None)
    assert same(decoded.tensors, snapshot.tensors)
    assert same(decoded.full(), snapshot.full())
    assert same(decoded.under(decoded.layout).tensors, snapshot.tensors)


def test_the_documented_format_is_read():
    """A frame put together from docs/formats.md alone."""
    values = np.array([[1, 2], [5, 6]], "<f4").tobytes()
    digest = hashlib.sha256(b"w float32 3,2\n" + b"\x00\xa0" + values).digest()[:8]
    layout = [[b"\xa0"], [["w", "float32", [3, 2], [[0, 0]]]]]
    blob = sealed([b"", digest, [[layout, [[1, values]]]]])
    assert follow(blob, None).full()["w"].tolist() == [[1, 2], [0, 0], [5, 6]]


def sealed(content, version=3):
    body = b"FX" + bytes([version]) + msgpack.packb(content)
    return body + zlib.crc32(body).to_bytes(4, "little")


@given(st.lists(st.sampled_from(["round", "round", "cut", "fetch", "fetch", "restart"])))
def test_a_client_catches_up_after_any_order_of_rounds_cuts_and_restarts(events):
    history, held, rng = History(small()), None, np.random.default_rng(0)
    for event in [*events, "fetch"]:
        current = history.current
        if event == "round":
            history.advance(
                Snapshot(current.layout, {**current.tensors, "steps": np.array(rng.integers(9))})
            )
        elif event == "cut":
            masks = {"w": {0: rng.random(6) < 0.8}}
            history.advance(current.under(with_masks(current.layout, masks)))
        elif event == "restart":
            held = None
        else:
            blob = history.frame_for(held.digest if held else NOTHING)
            held = follow(blob, held)
            assert same(held.full(), current.full())
            assert len(blob) <= len(whole(current))


def test_a_frame_for_another_model_is_refused():
    history = History(small(0))
    history.advance(Snapshot(history.current.layout, small(1).tensors))
    for held in None, small(2):
        with pytest.raises(OutOfStep):
            follow(history.frame_for(small(0).digest), held)
    with pytest.raises(OutOfStep):
        read_update(write_update(small(0), small(1).tensors, {}, None)[0], small(2))


def test_any_flipped_bit_or_lost_tail_is_noticed():
    blob = whole(small())
    for index in range(len(blob)):
        for bad in blob[:index], blob[:index] + bytes([blob[index] ^ 4]) + blob[index + 1 :]:
            with pytest.raises(FrameError):
                follow(bad, None)


def test_another_version_says_so():
    with pytest.raises(FrameError, match="version 9"):
        follow(sealed([], version=9), None)


def test_a_wrong_hash_is_noticed():
    _, _, steps = msgpack.unpackb(whole(small())[3:-4])
    with pytest.raises(FrameError, match="hash"):
        follow(sealed([b"", small(1).digest, steps]), None)


junk = st.recursive(
    st.none() | st.integers(-1, 5) | st.floats() | st.binary(max_size=9) | st.just("float32"),
    lambda inner: st.lists(inner, max_size=5),
)


@given(junk, junk)
def test_an_update_with_a_good_checksum_and_bad_content_raises_only_frame_errors(layout, record):
    base = small()
    for steps in layout, [[layout, [record]]], [[None, [[1, b"too short"], record]]]:
        with pytest.raises(FrameError):
            read_update(sealed([base.digest, b"", steps]), base)


@given(st.integers(0, 99), st.sampled_from(["float16", "float32", "float64"]))
def test_a_rounded_start_keeps_each_unit_to_a_percent_whatever_its_scale(seed, dtype):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-3, 3, (20, 1, 1))
    weight = (rng.standard_normal((20, 50, 4)) * scales).astype(dtype)
    weight[0] = 0
    start = Snapshot.dense({"w": weight, "zeros": np.zeros((2, 999)), "buffer": weight[:2]})
    history = History(start, rounded=["w", "zeros"])
    found = follow(blob := history.frame_for(NOTHING), None).tensors
    assert same(found, history.current.tensors)
    errors, norms = (
        np.linalg.norm(np.float64(x), axis=(1, 2)) for x in (found["w"] - weight, weight)
    )
    assert (errors <= 0.0125 * norms).all()
    assert (found["buffer"] == weight[:2]).all()
    assert len(blob) < 0.95 * weight.size + 16_000 + weight[:2].nbytes + 200


def huge(shape, record):
    return [[[], [["w", "float32", shape, []]]], [record]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([b"", b"", [huge([2, 2**29], [6, bytes(4), bytes(2)])]], "too short for the model"),
        (
            [b"", b"", [[[[bytes(5750)], [["w", "float64", [46_000] * 2, [[0, 0]]]]], [[1, b""]]]]],
            "too short",
        ),
        ([b"", b"", [huge([2**20, 2**20], [1, b""])]], "too large"),
        ([small().digest, b"", [huge([2**15, 2**15], [0])]], "other tensors or shapes"),
    ],
)
def test_a_short_frame_cannot_make_a_client_allocate_much(body, message):
    assert peak_while_refused(lambda: follow(sealed(body), small()), message) < 10**6


def test_lists_that_are_only_declared_are_not_allocated():
    body = b"FX\3" + b"\xdd\x00\x01\x00\x00" * 500 + bytes(70_000)
    blob = body + zlib.crc32(body).to_bytes(4, "little")
    assert peak_while_refused(lambda: unpack(blob), "malformed") < 10**6


def peak_while_refused(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(FrameError, match=message):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_fuzzed_frames_raise_only_the_documented_errors(tmp_path):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "benchmarks.fuzz", "-runs=20000", "-seed=1"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Done 20000 runs" in done.stderr
