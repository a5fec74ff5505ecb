import hashlib
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fedx_flower.errors import FedXError
from fedx_flower.wire import records
from fedx_flower.wire.entropy import LIMIT, TABLES, decode_rows, encode_rows
from fedx_flower.wire.frame import FrameError, unpack
from fedx_flower.wire.reading import NOTHING, follow, read_update
from fedx_flower.wire.records import Kind
from fedx_flower.wire.snapshot import Slot, Snapshot, with_masks
from fedx_flower.wire.sync import History, least_size, whole, write_update


def model(seed):
    rng = np.random.default_rng(seed)
    return {
        "conv": rng.standard_normal((24, 8, 3, 3), np.float32),
        "tall": rng.standard_normal((40, 6)),
        "bias": rng.standard_normal(24).astype(np.float16),
        "scale": np.array(rng.random(), np.float32),
        "bn.running_var": np.exp(8 * rng.standard_normal(24, np.float32)),
        "steps": np.array(seed),
    }


def error(found, wanted, key="conv"):
    return np.linalg.norm(found[key] - wanted[key]) / np.linalg.norm(wanted[key])


@given(
    hnp.arrays(
        np.int32, hnp.array_shapes(min_dims=2, max_dims=2), elements=st.integers(-LIMIT, LIMIT)
    )
)
def test_rows_round_trip(rows):
    assert (decode_rows(encode_rows(rows), *rows.shape) == rows).all()


@pytest.mark.parametrize("spread", [0.3, 1, 10, 300])
def test_the_code_is_within_a_twentieth_of_the_entropy(spread):
    rows = np.rint(np.random.default_rng(0).normal(0, spread, (10, 20_000))).astype(np.int32)
    shares = np.unique(rows, return_counts=True)[1] / rows.size
    assert 8 * len(encode_rows(rows)) < 1.05 * rows.size * -(shares * np.log2(shares)).sum()


def test_the_tables_give_the_same_code_on_every_machine():
    rows = (np.arange(500) * 7919 % 201 - 100) * 8 ** np.arange(0, 4, 4 / TABLES)[:, None] / 150
    code = encode_rows(np.rint(rows).astype(np.int32))
    assert hashlib.sha256(code).hexdigest()[:16] == "0dd268e3fa22438a"


def test_the_product_of_the_largest_factors_is_exact():
    rng, rank = np.random.default_rng(0), 64
    a, b = rng.choice(np.int32([-LIMIT, LIMIT - 1, LIMIT]), (2, rank, rank))
    gains = rng.integers(65000, 65536, rank)
    record = [Kind.LOW_RANK, 0, gains.astype("<u2").tobytes(), encode_rows(a), encode_rows(b)]
    old = np.zeros((rank, rank))
    found = records.read(record, Slot(old.dtype, old.shape), old)
    assert (found.astype(np.int64) == (a.T * gains) @ b).all()
    assert records.MAX_RANK * 65535 * LIMIT**2 < 2**53


@given(st.integers(70, 12_000), st.integers(1, 99))
def test_an_update_never_passes_its_limit_and_variances_stay_non_negative(limit, seed):
    base = Snapshot.dense(model(0))
    blob, _ = write_update(base, model(seed), {}, limit)
    found = read_update(blob, base)
    assert len(blob) <= limit
    assert (found["bn.running_var"] >= 0).all()
    assert found["steps"] == seed
    assert [(t.dtype, t.shape) for t in found.values()] == [
        (t.dtype, t.shape) for t in model(0).values()
    ]


def test_more_bytes_give_less_error_and_the_limit_is_nearly_spent():
    base, errors = Snapshot.dense(model(0)), []
    for limit in 700, 1400, 2800:
        blob, _ = write_update(base, model(1), {}, limit)
        assert len(blob) > 0.9 * limit
        errors.append(error(read_update(blob, base), model(1)))
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < 0.01


def test_bytes_to_spare_make_every_tensor_nearly_exact():
    base = Snapshot.dense(model(0))
    found = read_update(write_update(base, model(1), {}, 10**6)[0], base)
    for key in found:
        assert error(found, model(1), key) < 0.01, key


def test_a_zero_that_lost_its_sign_is_no_change():
    base = Snapshot.dense({"frozen": np.full((30, 30), -0.0)})
    assert len(write_update(base, {"frozen": np.zeros((30, 30))}, {}, 100)[0]) < 40


def test_a_change_of_low_rank_is_sent_as_factors_and_noise_is_not():
    rng = np.random.default_rng(0)
    old = {key: rng.standard_normal((64, 200)) for key in ("thin", "noise")}
    thin = rng.standard_normal((64, 2)) @ rng.standard_normal((2, 200))
    new = {"thin": old["thin"] + thin, "noise": rng.standard_normal((64, 200))}
    blob, _ = write_update(Snapshot.dense(old), new, {}, 8000)
    assert [record[0] for record in unpack(blob).steps[0].records] == [
        Kind.LOW_RANK,
        Kind.QUANTISED,
    ]
    assert error(read_update(blob, Snapshot.dense(old)), new, "thin") < 0.02


def test_a_change_common_to_each_kernels_taps_costs_a_ninth():
    rng = np.random.default_rng(0)
    base = Snapshot.dense({"conv": rng.standard_normal((40, 40, 3, 3), np.float32)})
    new = {"conv": base.tensors["conv"] + rng.standard_normal((40, 40, 1, 1), np.float32)}
    blob, _ = write_update(base, new, {}, 40 * 40)
    assert unpack(blob).steps[0].records[0][0] == Kind.KERNELS
    assert error(read_update(blob, base), new) < 0.01


def test_a_large_change_gets_as_high_a_rank_as_it_has():
    rng = np.random.default_rng(0)
    base = Snapshot.dense({"conv": np.zeros((600, 700), np.float32)})
    new = {"conv": np.float32(rng.standard_normal((600, 40)) @ rng.standard_normal((40, 700)))}
    blob, _ = write_update(base, new, {}, 40 * 1300)
    assert error(read_update(blob, base), new) < 0.02


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_size_of_the_values_does_not_matter(scale):
    old, new = ({"conv": model(seed)["conv"] * np.float32(scale)} for seed in (0, 1))
    blob, _ = write_update(Snapshot.dense(old), new, {}, 2000)
    assert error(read_update(blob, Snapshot.dense(old)), new) < 0.02


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processor types")
@pytest.mark.parametrize(
    "machine",
    [
        {"OPENBLAS_NUM_THREADS": "3"},
        {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX2 FMA3"},
    ],
)
def test_other_threads_and_processor_types_decode_the_same_bits(machine, tmp_path):
    rng = np.random.default_rng(0)
    start = Snapshot.dense(model(0) | {"wide": np.zeros((300, 100, 3, 3))})
    wide = (rng.standard_normal((300, 50)) @ rng.standard_normal((50, 900))).reshape(300, -1, 3, 3)
    history = History(start)
    history.advance(Snapshot(start.layout, model(1) | {"wide": wide}), 60_000)
    (tmp_path / "start").write_bytes(whole(start))
    (tmp_path / "step").write_bytes(history.frame_for(start.digest))
    script = """
from fedx_flower.wire.reading import follow, unpack
start, step = (unpack(open(name, "rb").read()) for name in ("start", "step"))
print(follow(step, follow(start, None)).digest.hex())"""
    found = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | machine, text=True
    )
    assert found.strip() == history.current.digest.hex()


@pytest.mark.parametrize(("shape", "limit"), [((128, 128), 4000), ((1000, 16), 1500)])
def test_a_frame_is_used_where_plain_values_jump_from_none_to_too_many(shape, limit):
    rng = np.random.default_rng(0)
    base = Snapshot.dense({"conv": np.zeros(shape, np.float32)})
    new = {"conv": rng.choice(np.float32([-0.01, 0.01]), shape)}
    blob, _ = write_update(base, new, {}, limit)
    assert len(blob) > 0.7 * limit
    assert error(read_update(blob, base), new) < 0.9


def test_float16_stays_finite_and_its_variances_fit_in_the_least_size():
    values = np.random.default_rng(0).uniform(50_000, 65_500, (2, 200)).astype(np.float16)
    base = Snapshot.dense({"bn.running_var": values[0], "bias": 0 * values[0]})
    new = dict.fromkeys(base.tensors, values[1])
    for more in 0, 70, 100:
        blob, _ = write_update(base, new, {}, least_size(base, None) + more)
        assert np.isfinite(read_update(blob, base)["bias"]).all()


def test_what_one_frame_leaves_out_arrives_with_the_next():
    history = History(Snapshot.dense(model(0)))
    history.advance(Snapshot(history.current.layout, model(1)), 900)
    first = error(history.current.tensors, model(1))
    history.advance(history.current, 900)
    assert error(history.current.tensors, model(1)) < 0.8 * first


def test_a_preview_is_coded_once_and_only_holds_until_the_next_step():
    history = History(Snapshot.dense(model(0)))
    target = Snapshot(history.current.layout, model(1))
    seen = history.preview(target, 900)
    history.advance(target, 900)
    assert history.current is seen
    assert history.preview(target, 900).digest != seen.digest


def test_a_limit_below_the_empty_frame_and_a_nan_are_refused():
    base = Snapshot.dense(model(0))
    with pytest.raises(FedXError, match="ratio is too high"):
        write_update(base, model(1), {}, 30)
    with pytest.raises(FedXError, match="conv holds NaN"):
        write_update(base, model(1) | {"conv": model(1)["conv"] * np.nan}, {}, 999)


@given(
    st.lists(st.sampled_from(["round", "round", "cut", "fetch", "restart", "forget"]), max_size=12)
)
def test_both_ends_stay_identical_under_skipped_rounds_restarts_and_cuts(events):
    start, rng = Snapshot.dense(model(0)), np.random.default_rng(0)
    history, held = History(start), start
    for seed, event in enumerate([*events, "fetch"], start=1):
        layout = history.current.layout
        if event == "cut":
            layout = with_masks(layout, {"conv": {0: rng.random(24) < 0.8}})
        if event in ("round", "cut"):
            before = history.current.digest
            history.advance(Snapshot.dense(model(seed)).under(layout), 900)
            assert len(history.frame_for(before, 10**6)) <= 900
        elif event == "fetch":
            held = follow(unpack(history.frame_for(held.digest if held else NOTHING)), held)
            for key, tensor in history.current.full().items():
                assert held.full()[key].tobytes() == tensor.tobytes()
        else:
            held = start if event == "restart" else None


flat_junk = st.builds(
    lambda kind, level, fields: [kind, level, *fields],
    st.integers(0, 5),
    st.integers(-(2**63), 2**63),
    st.lists(st.binary(max_size=40), max_size=3),
)
part = flat_junk | st.just([0]) | st.just([2, 0, encode_rows(np.ones((24, 8), np.int32))])


@given(flat_junk | st.builds(lambda means, rest: [5, means, rest], part, part))
def test_junk_in_a_record_gives_a_tensor_or_a_frame_error(record):
    for old in model(0).values():
        try:
            found = records.read(record, Slot(old.dtype, old.shape), old)
        except FrameError:
            continue
        assert (found.dtype, found.shape) == (old.dtype, old.shape)
