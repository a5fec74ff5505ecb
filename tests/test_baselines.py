"""The four baselines: their rules, their bytes, and whole runs on a small problem."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedMedian
from hypothesis import given
from hypothesis import strategies as st
from local_grid import LocalGrid, blobs
from safetensors.numpy import load_file
from torch import nn

from fedx_flower import FedXError
from fedx_flower.app.client import make_client_app
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.baselines import BASELINES, FedDIP, FedDST, LotteryFL, PruneFL
from fedx_flower.baselines.base import Setup
from fedx_flower.baselines.client import Lesson, Trainee, take_part
from fedx_flower.baselines.feddip import density_after
from fedx_flower.baselines.feddst import swap
from fedx_flower.baselines.parcel import Packer, Parcel, standing_alone
from fedx_flower.baselines.pool import Pool
from fedx_flower.baselines.prunefl import adjust, worth_taking
from fedx_flower.baselines.schedule import Schedule
from fedx_flower.baselines.support import Support, erk_counts, highest, prunable, size_of
from fedx_flower.federation.payload import find_frame, frame_record, from_state_dict
from fedx_flower.training.hardware import Hardware
from fedx_flower.training.loop import train
from fedx_flower.training.metrics import skill
from fedx_flower.wire.frame import seal

seeds = st.integers(0, 2**32 - 1)


def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)
    return nn.Sequential(*layers)


START, SHAPES = from_state_dict(net().state_dict()), prunable(net())
PACKER = Packer(START, SHAPES)


def lesson(client=0, number=1):
    """Four classes, told apart by the signs of two bands' means."""
    model, generator = net(), torch.Generator().manual_seed(100 * client + number)
    signs = torch.randint(2, (96, 3), generator=generator)
    images = torch.randn(96, 3, 4, 4, generator=generator) + 2 * signs[..., None, None] - 1
    labels = 2 * signs[:, 0] + signs[:, 1]
    data = list(zip(images.split(16), labels.split(16), strict=True))
    return Lesson(
        model,
        start=lambda: START,
        images=96,
        steps=len(data),
        train=lambda hook: train(model, data, 0.02, Hardware.choose("cpu", "float32"), hook),
        skill=lambda: skill(model.eval()(images).detach().numpy(), labels.numpy()),
    )


def some(density, seed=0):
    return Support.from_flat(np.random.default_rng(seed).random(size_of(SHAPES)) < density, SHAPES)


def noise(seed):
    rng = np.random.default_rng(seed)
    return START | {key: rng.standard_normal(shape, np.float32) for key, shape in SHAPES.items()}


def grid_for(kind):
    app = ClientApp()

    @app.train()
    def _train(message, context):
        number = message.content["config"]["server-round"]
        its_own = lesson(context.node_config["partition-id"], number)
        return take_part(message, context, kind.train, its_own)

    return LocalGrid(app, 3)


def run(kind, grid=None, rounds=6, setup=None, after_round=None, **options):
    strategy = kind(Setup(net(), 0.8, **setup or {}), **options)
    strategy.start(
        grid or grid_for(kind), ArrayRecord(net().state_dict()), rounds, evaluate_fn=after_round
    )
    return strategy


def same(first, second):
    return all(np.array_equal(first[key], second[key]) for key in first | second)


@given(seeds, st.integers(0, 30))
def test_highest_takes_exactly_the_best_among_those_allowed(seed, count):
    rng = np.random.default_rng(seed)
    scores, among = rng.integers(4, size=(5, 5)), rng.random((5, 5)) < 0.7
    chosen = highest(scores, count, among)
    assert chosen.sum() == min(count, among.sum())
    assert not (chosen & ~among).any()
    assert scores[chosen].min(initial=9) >= scores[among & ~chosen].max(initial=-1)


@given(st.floats(0.01, 1))
def test_erk_meets_the_density_in_proportion_to_the_dimensions(density):
    shapes = {"stem": (16, 3, 3, 3), "deep": (128, 64, 3, 3), "mid": (64, 32, 3, 3), "fc": (4, 128)}
    counts = erk_counts(shapes, density)
    assert sum(counts.values()) == pytest.approx(density * size_of(shapes), abs=1)
    assert all(0 < counts[key] <= np.prod(shape) for key, shape in shapes.items())
    if counts["mid"] < np.prod(shapes["mid"]):
        assert counts["deep"] / counts["mid"] == pytest.approx(198 / 102, rel=0.01)


@given(st.integers(1, 500), st.floats(0, 1), st.floats(0.001, 1))
def test_any_run_has_an_adjustment_and_reaches_its_target(rounds, every, until):
    schedule = Schedule(0.1, rounds, every, until)
    assert 1 <= schedule.adjustments[0] <= schedule.adjustments[-1] <= rounds
    assert schedule.progress(schedule.adjustments[-1]) == 1


@given(seeds, st.floats(0, 1))
def test_a_parcel_costs_its_kept_values_and_comes_back_whole(seed, density):
    support = some(density, seed)
    tensors = support.apply(noise(seed))
    with_mask, without = (PACKER.pack(Parcel(tensors, support), h) for h in (b"", support.digest))
    assert same(PACKER.unpack(with_mask, None).tensors, tensors)
    assert standing_alone(without, support) == with_mask
    assert same(PACKER.unpack(without, support).tensors, tensors)
    pruned = size_of(SHAPES) - sum(support.counts.values())
    assert 0 < len(without) - (sum(t.nbytes for t in START.values()) - 4 * pruned) < 70
    assert len(with_mask) - len(without) < size_of(SHAPES) / 8 + 20


def test_the_start_model_costs_only_its_mask():
    blob = PACKER.pack(Parcel(START, some(0.5)), b"")
    assert len(blob) < size_of(SHAPES) / 8 + 50
    assert same(PACKER.unpack(blob, None).tensors, some(0.5).apply(START))
    with pytest.raises(FedXError, match="same start model"):
        Packer(noise(1), SHAPES).unpack(blob, None)


@given(st.data())
def test_a_damaged_parcel_is_refused_or_fits_the_model(data):
    blob = bytearray(PACKER.pack(Parcel(noise(0), some(0.02), noise(1)), b"")[:-4])
    blob[data.draw(st.integers(0, 150))] = data.draw(st.integers(0, 255))
    try:
        parcel = PACKER.unpack(seal(bytes(blob)), None)
    except FedXError:
        return
    assert {k: t.shape for k, t in parcel.tensors.items()} == {k: t.shape for k, t in START.items()}


def test_a_weight_is_averaged_over_its_holders_and_an_unheld_one_does_not_move():
    pool, holds = Pool({"w": np.full(4, 9, np.float32)}), np.array([[1, 1, 0, 0], [1, 0, 1, 0]])
    for value, mask, weight in zip((0.1, 0.5), holds > 0, (3, 1), strict=True):
        pool.add(Parcel({"w": np.float32(value) * mask}, Support({"w": mask})), weight)
    assert pool.mean()["w"][0] == pytest.approx(0.2)
    assert pool.mean()["w"][1:].tolist() == np.float32([0.1, 0.5, 9]).tolist()


@given(seeds, st.floats(0, 1), st.floats(0, 0.99))
def test_feddst_trades_small_weights_for_large_gradients_one_for_one(seed, density, share):
    before, weights, gradients = some(density, seed), noise(seed), noise(seed + 1)
    after = swap(before, weights, gradients, share)
    assert after.counts == before.counts
    for key, old in before.masks.items():
        new, size, pull = after.masks[key], np.abs(weights[key]), np.abs(gradients[key])
        assert (new & ~old).sum() == min(round(share * old.sum()), (~old).sum())
        assert size[old & ~new].max(initial=0) <= size[old & new].min(initial=99)
        assert pull[~old & ~new].max(initial=0) <= pull[~old & new].min(initial=99)


def test_feddst_moves_its_mask_unless_its_share_is_zero():
    frozen, moved = (run(FedDST, setup={"schedule": {"share": s}}).support for s in (0, 0.5))
    assert frozen.digest == Support.full(SHAPES).largest(START, frozen.counts).digest
    assert moved.counts == frozen.counts
    assert moved.digest != frozen.digest


@given(st.integers(1, 100), st.floats(0.01, 0.5))
def test_feddip_falls_steadily_from_a_half_to_its_target(rounds, density):
    found = [density_after(n, Schedule(density, rounds, 0, 1)) for n in range(rounds + 1)]
    assert (found[0], found[-1]) == (pytest.approx(0.5), density)
    assert found == sorted(found, reverse=True)


def test_feddip_learns_at_the_masked_weights_and_uploads_the_dense_copy():
    support, its_own = some(0.5), lesson()
    seen = []
    its_own.model[4].register_forward_hook(lambda layer, *_: seen.append(layer.weight.clone()))
    upload = FedDIP.train(Trainee(its_own, START, support), {"penalty": 0.0}, RecordDict())
    pruned = ~support.masks["4.weight"]
    assert len(seen) == its_own.steps
    assert not any(weight[pruned].any() for weight in seen)
    assert upload.support is None
    assert upload.tensors["4.weight"][pruned].all()


def test_feddip_begins_by_magnitude_only_if_pretrained_and_regrows():
    for pretrained in False, True:
        strategy = run(FedDIP, grid := grid_for(FedDIP), setup={"pretrained": pretrained})
        first = PACKER.unpack(blobs(grid.sent)[0], None).support
        assert (
            first.digest == Support.full(SHAPES).largest(START, first.counts).digest
        ) == pretrained
        pruned, pool = ~strategy.support.masks["0.weight"], Pool(START)
        pool.add(Parcel(START | {"0.weight": START["0.weight"] + 5 * pruned}, None), 1)
        strategy.combine(pool, 1)
        assert (strategy.support.masks["0.weight"] & pruned).any()


def test_feddip_keeps_the_new_classifier_of_a_pretrained_model():
    for pretrained in False, True:
        strategy = FedDIP(Setup(net(), 0.1, pretrained=pretrained))
        pool = Pool(START)
        pool.add(Parcel(START | {"4.weight": START["4.weight"] / 100}, None), 1)
        strategy.combine(pool, 1)
        assert strategy.support.masks["4.weight"].all() == pretrained


def test_feddips_penalty_starts_at_zero_grows_and_shrinks_the_weights():
    penalties = [run(FedDIP, rounds=4).orders(number)["penalty"] for number in range(1, 5)]
    assert penalties[0] == 0 < 5e-4 <= penalties[1] < penalties[2] < penalties[3] <= 1e-3
    free, held = (
        FedDIP.train(Trainee(lesson(), START, some(1)), {"penalty": penalty}, RecordDict()).tensors
        for penalty in (0.0, 10.0)
    )
    assert np.linalg.norm(held["4.weight"]) < np.linalg.norm(free["4.weight"]) / 2


def test_lotteryfl_prunes_by_a_fixed_share_and_rewinds_once_the_gate_opens():
    def pruned(support, tensors, skill):
        idle = replace(lesson(), train=lambda hook: 0.0, skill=lambda: skill)
        orders = {"keep": 0.8, "density": 0.4, "rewind": True}
        return LotteryFL.train(Trainee(idle, tensors, support), orders, RecordDict())

    support = Support.full(SHAPES)
    shut = pruned(support, noise(0), 0.05)
    assert shut.support is support
    assert same(shut.tensors, noise(0))
    for times in range(1, 7):
        upload = pruned(support, noise(times), 0.5)
        assert upload.support.density == pytest.approx(max(0.8**times, 0.4), abs=0.01)
        assert not any((upload.support.masks[k] & ~support.masks[k]).any() for k in SHAPES)
        assert same(upload.tensors, upload.support.apply(START if times < 6 else noise(times)))
        support = upload.support


def test_lotteryfl_does_not_rewind_a_client_that_prunes_late():
    orders = run(LotteryFL, setup={"schedule": {"until": 0.3}}).orders
    assert [orders(number)["rewind"] for number in range(1, 6)] == [True] * 3 + [False] * 2
    idle = replace(lesson(), train=lambda hook: 0.0, skill=lambda: 1.0)
    upload = LotteryFL.train(Trainee(idle, noise(0), some(1)), orders(5), RecordDict())
    assert upload.support.density < 0.5
    assert same(upload.tensors, upload.support.apply(noise(0)))


def test_lotteryfl_leaves_each_client_a_model_of_its_own():
    strategy = run(LotteryFL)
    models = [strategy.model_of(client) for client in strategy.clients]
    assert len(models) == 3
    for client, model in zip(strategy.clients, models, strict=True):
        assert same(model, strategy.support_for(client).apply(model))
    assert not same(models[0], models[1])
    assert strategy.personal_density < 0.2


def test_lotteryfl_keeps_no_ticket_from_a_round_that_missed_its_quorum():
    def lose(reply):
        arrive = (100,) if len(grid.sent) == 3 else (101, 102)
        return reply if reply.metadata.src_node_id in arrive else None

    grid = grid_for(LotteryFL)
    grid.tamper = lose
    strategy = run(LotteryFL, grid, rounds=2)
    assert (strategy.trained_rounds, strategy.clients) == ([2], [101, 102])


@given(seeds, st.floats(0, 20), st.integers(1, 10))
def test_prunefls_greedy_choice_equals_brute_force(seed, gain, cost):
    gains = np.sort(np.random.default_rng(seed).exponential(size=12))[::-1]
    subsets = np.array(list(itertools.product((0, 1), repeat=12)))
    best = ((gain + subsets @ gains) / (cost + subsets.sum(1))).max()
    count = worth_taking(gains, gain, cost)
    assert (gain + gains[:count].sum()) / (cost + count) == pytest.approx(best)


@given(seeds)
def test_prunefl_protects_large_weights_and_brings_back_a_large_gradient(seed):
    before, weights = some(0.5, seed), noise(seed)
    importance = {key: np.square(noise(seed + 1)[key]) for key in SHAPES}
    dead = np.flatnonzero(~before.masks["4.weight"])[0]
    importance["4.weight"].flat[dead] = 100
    after = adjust(before, weights, importance, 0.3, 0, 1)
    assert after.masks["4.weight"].flat[dead]
    safe = before.largest(weights, {key: int(0.7 * n) for key, n in before.counts.items()})
    assert all(after.masks[key][safe.masks[key]].all() for key in SHAPES)
    for limit in 0.1, 0.9:
        density = adjust(before, weights, importance, 0.3, limit, limit).density
        assert density == pytest.approx(limit, abs=0.001)


def test_prunefl_sums_importance_between_its_reports():
    def report(state, **orders):
        trainee = Trainee(lesson(), START, some(0.5))
        return PruneFL.train(trainee, {"measure": True} | orders, state).importance

    state = RecordDict()
    assert not report(state, report=False)
    twice, once = report(state, report=True), report(state, report=True)
    assert same(twice, {key: 2 * value for key, value in once.items()})
    assert once["4.weight"][~some(0.5).masks["4.weight"]].all()


def test_prunefls_first_stage_prunes_before_any_client_is_asked():
    grid = grid_for(PruneFL)
    run(PruneFL, grid, setup={"rehearsal": lambda number: lesson(9, number)})
    assert PACKER.unpack(blobs(grid.sent)[0], None).support.density < 0.5


@pytest.mark.parametrize("kind", BASELINES.values())
def test_a_run_learns_reaches_its_rate_and_counts_what_passed(kind):
    strategy = run(kind, grid := grid_for(kind))
    traffic, exam = strategy.traffic, lesson(7)
    assert traffic.bytes_down == sum(map(len, blobs(grid.sent)))
    assert traffic.bytes_up == sum(map(len, blobs(grid.received)))
    assert len(grid.sent) == 18  # no node was ever out of step
    assert (traffic.bytes_up > traffic.bytes_dense / 2) == (kind is FedDIP)
    kept = strategy.support_for(100)
    removed = size_of(SHAPES) - sum(kept.counts.values())
    assert removed / sum(p.numel() for p in net().parameters()) == pytest.approx(0.8, abs=0.005)
    Trainee(exam, strategy.snapshot.tensors, strategy.support)
    assert exam.skill() > 0.7


@pytest.mark.parametrize("kind", BASELINES.values())
def test_a_restarted_node_is_sent_its_mask_and_a_bad_reply_is_left_out(kind):
    def spoil(reply):
        if reply.metadata.src_node_id == 102 and reply.has_content():
            nan = {key: np.full(shape, np.nan, np.float32) for key, shape in SHAPES.items()}
            blob = PACKER.pack(Parcel(START | nan, None), b"")
            reply.content[find_frame(reply.content)[0]] = frame_record(blob)
        return reply

    grid = grid_for(kind)
    grid.tamper = spoil
    strategy = run(kind, grid, after_round=lambda number, _: grid.restart(100) if number else None)
    assert strategy.trained_rounds == [1, 2, 3, 4, 5, 6]
    (reason,) = strategy.rejections
    assert reason.startswith("node 102")
    assert "NaN" in reason
    assert all(np.isfinite(tensor).all() for tensor in strategy.snapshot.tensors.values())


@pytest.mark.parametrize("kind", BASELINES.values())
def test_a_resumed_run_ends_as_an_unbroken_one(kind, tmp_path):
    def crash(number, _arrays):
        if number == 3:
            raise KeyboardInterrupt

    grid, path = grid_for(kind), tmp_path / "state"
    with pytest.raises(KeyboardInterrupt):
        run(kind, grid, after_round=crash, checkpoint=path)
    resumed, unbroken = run(kind, grid, checkpoint=path, resume=True), run(kind)
    assert resumed.snapshot.digest == unbroken.snapshot.digest
    assert resumed.traffic == unbroken.traffic
    with pytest.raises(FedXError, match="until was"):
        run(kind, setup={"schedule": {"until": 0.11}}, checkpoint=path, resume=True)


def test_a_rate_beyond_the_prunable_weights_is_refused():
    with pytest.raises(FedXError, match="out of reach"):
        FedDST(Setup(net(), 0.99))


def test_another_rule_is_refused():
    with pytest.raises(FedXError, match="its own rule"):
        FedDST(Setup(net(), 0.5), strategy=FedMedian(fraction_evaluate=0))


@pytest.mark.parametrize("method", BASELINES)
def test_the_app_runs_it_with_some_of_the_clients_and_ignores_fedxs_settings(method, tmp_path):
    given = {"method": method, "clients": 3, "fraction-train": 0.7, "num-server-rounds": 2}
    given |= {"data.fraction": 0.05, "data.reference": 20, "prune.warmup": 5, "wire.ratio": 1000}
    settings = load_settings("demo", given)
    grid = LocalGrid(make_client_app(lambda _context: settings), 3)
    summary = Server(settings, tmp_path).run(grid)
    assert (summary["rounds_trained"], summary["replies_left_out"]) == (2, 0)
    assert summary["bytes_up"] == sum(map(len, blobs(grid.received)))
    weights = load_file(tmp_path / "model.safetensors")
    for key, (kept, size) in summary["kept_weights"].items():
        assert np.count_nonzero(weights[key]) <= kept <= size == weights[key].size
    if method != "lotteryfl":  # its gate may stay shut
        assert summary["params_kept"] == pytest.approx(0.2 * summary["params_dense"], rel=0.001)
