"""Clients that fail, and replies that are late, doubled or spoilt."""

import copy
import time

import numpy as np
import pytest
from flwr.app import Error, Message, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from local_grid import LocalGrid, blobs
from plug_in import START, distance, fedx, flat, grid_of, message_app, record, run, trained

from fedx_flower import FedXError, fedx_mod
from fedx_flower.federation.payload import frame_record
from fedx_flower.wire.frame import Frame, Step, pack, seal, unpack
from fedx_flower.wire.records import exact

BAD = 102


def in_round(number, grid, fault, nodes=(BAD,)):
    """Pass these nodes' training replies of a round, or of a set of rounds, through `fault`."""
    numbers = number if isinstance(number, set) else {number}
    exchange = grid.send_and_receive

    def send_and_receive(messages, timeout):
        replies = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(len(grid.sent))  # as on a real grid
            (reply,) = exchange([message])
            is_due = message.content["config"]["server-round"] in numbers
            is_due &= message.metadata.message_type == "train" and reply.has_content()
            is_due &= message.metadata.dst_node_id in nodes
            replies += fault(message, reply, grid) if is_due else [reply]
        return replies

    grid.send_and_receive = send_and_receive
    return grid


def raises(message, reply, grid):
    return [Message(Error(2, "CUDA is out of memory"), reply_to=message)]


def dies(message, reply, grid):
    grid.restart(BAD)
    answer = Message(Error(5, "Node unavailable"), reply_to=message)
    answer.metadata.__dict__["_src_node_id"] = 1  # the SuperLink's
    return [answer]


def is_lost(message, reply, grid):
    return []


def is_stale(message, reply, grid):
    return [next(old for old in grid.answered if old.metadata.src_node_id == BAD)]


def with_frame(change):
    def fault(message, reply, grid):
        reply.content["arrays"] = frame_record(change(blobs([reply])[0]))
        return [reply]

    return fault


def with_bias(values):
    def change(blob):
        frame = unpack(blob)
        records = [*frame.steps[0].records[:-1], exact(np.float32(values))]
        return pack(Frame(frame.base, b"", [Step(None, records)]))

    return with_frame(change)


def with_metrics(**metrics):
    def fault(message, reply, grid):
        reply.content["metrics"] = MetricRecord(
            {k.replace("_", "-"): v for k, v in metrics.items()}
        )
        return [reply]

    return fault


FAULTS = {
    "raises": (raises, "CUDA is out of memory"),
    "dies": (dies, "Node unavailable"),
    "late": (is_lost, "did not answer in time"),
    "stale model": (is_stale, "another model"),
    "stale release": (with_frame(lambda blob: seal(b"FX\2" + blob[3:-4])), "format version 2"),
    "damaged": (with_frame(lambda blob: blob[:2] + b"\2" + blob[3:]), "damaged"),
    "cut short": (with_frame(lambda blob: blob[:-9]), "damaged"),
    "too long": (with_frame(lambda blob: blob * 500), "more than any"),
    "NaN": (with_bias([np.nan] * 10), "fc2.bias holds NaN"),
    "diverged": (with_bias([1e30] * 10), "values beyond"),
    "shape": (with_bias([0] * 11), "does not fit"),
    "no count": (with_metrics(client=2), "sample count is None"),
    "other metrics": (with_metrics(num_examples=5, loss=0.1), "other names"),
    **{
        f"count {count}": (with_metrics(num_examples=count, client=2), "sample count")
        for count in (0, -5, float("nan"), float("inf"), 10**15, [5])
    },
}


@pytest.mark.parametrize("ratio", [1, 10])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_is_left_out_and_logged_and_its_node_rejoins(fault, ratio, caplog):
    spoil, reason = FAULTS[fault]
    strategy, rejections = fedx(ratio=ratio, fraction_evaluate=0.0), []
    found = run(
        strategy,
        in_round(2, grid_of(), spoil),
        evaluate_fn=lambda *_: rejections.append(strategy.rejections),
    )
    assert [len(reasons) for reasons in rejections] == [0, 0, 1, 0]
    assert rejections[2][0].startswith(f"node {BAD}: ")
    assert reason in rejections[2][0]
    assert rejections[2][0] in caplog.text

    expected = list(START.values())
    for clients in [0, 1, 2], [0, 1], [0, 1, 2]:
        models = [trained(expected, client) for client in clients]
        weights = [10 + client for client in clients]
        expected = [np.average(layer, 0, weights) for layer in zip(*models, strict=True)]
    assert distance(found, flat(expected)) < (1e-6 if ratio == 1 else 0.2)


def test_a_node_that_answers_twice_counts_once():
    strategy = fedx()
    found = run(
        strategy, in_round(3, grid_of(), lambda _m, reply, _g: [reply, copy.deepcopy(reply)])
    )
    assert strategy.rejections == [f"node {BAD}: It answered twice."]
    assert (found == run(fedx(), grid_of())).all()


def test_a_late_reply_does_not_push_out_the_fresh_one():
    def both(message, reply, grid):
        return [*is_stale(message, reply, grid), reply]

    strategy = fedx()
    assert (run(strategy, in_round(3, grid_of(), both)) == run(fedx(), grid_of())).all()
    assert len(strategy.rejections) == 1


def test_a_restarted_node_trains_in_the_same_round():
    grid = grid_of()
    found = run(fedx(), grid, evaluate_fn=lambda *_: grid.restart(BAD))
    assert (found == run(fedx(), grid_of())).all()


def test_a_client_that_returns_other_shapes_is_named():
    def widen(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == BAD:
            reply.content["arrays"] = record(START | {"fc2.bias": np.zeros(11)})
        return reply

    run(strategy := fedx(fraction_evaluate=0.0), grid_of(3, widen), 1)
    assert strategy.rejections == [f"node {BAD}: fc2.bias has shape (11,), not (10,)."]


def test_a_bad_evaluation_is_left_out():
    def miscount(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == BAD and "arrays" not in reply.content:
            reply.content["metrics"] = MetricRecord({"num-examples": -1, "bias": 99.0})
        return reply

    result = fedx().start(grid_of(3, miscount), record(START), 1)
    assert result.evaluate_metrics_clientapp[1]["bias"] == result.arrays["fc2.bias"].numpy()[0]


@settings(max_examples=6)
@given(lost=st.sets(st.integers(1, 5), min_size=1))
def test_error_feedback_delivers_all_of_each_update_that_was_used_and_none_of_the_others(lost):
    rng = np.random.default_rng(0)
    changes = rng.standard_normal((6, *START["fc1.weight"].shape), np.float32)

    def learn(message, context, _call_next):
        state = {key: array.numpy() for key, array in message.content["arrays"].items()}
        number = message.content["config"]["server-round"]
        if number < len(changes) and context.node_id == 100:
            state["fc1.weight"] += changes[number]
        content = {"arrays": record(state), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    # Node 101 learns nothing, and keeps rounds going when node 100's update is lost.
    grid = in_round(lost, grid_of(2, learn), is_lost, [100])
    strategy = fedx(ratio=25, fraction_evaluate=0.0)
    run(strategy, grid, 25)
    expected = START["fc1.weight"] + sum(changes[n] for n in range(1, 6) if n not in lost) / 2
    assert np.abs(strategy.snapshot.tensors["fc1.weight"] - expected).mean() < 0.01


def test_three_failed_rounds_in_a_row_end_the_run():
    grid = in_round({2, 4, 5, 6}, grid_of(), raises, [101, 102])
    with pytest.raises(FedXError, match=r"3 rounds in a row.*In round 6, 1 of 3.*out of memory"):
        run(fedx(), grid, 9)


def test_lists_of_any_length_reach_an_aggregator_of_the_users():
    def losses(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["losses"] = [0.5] * (1 + (context.node_id == BAD))
        return reply

    own = fedx(train_metrics_aggr_fn=lambda *_: MetricRecord(), fraction_evaluate=0.0)
    usual = fedx(fraction_evaluate=0.0)
    for strategy in own, usual:
        run(strategy, grid_of(3, losses), 1, timeout=None)
    assert (len(own.rejections), len(usual.rejections)) == (0, 1)


def test_a_round_below_the_quorum_changes_nothing_and_is_not_counted():
    strategy = fedx(rate=0.5, warmup=2)
    grid, models, masks = in_round(2, grid_of(), is_lost, [101, 102]), [], []

    def note(_number, arrays):
        models.append(flat(arrays.to_numpy_ndarrays()))
        masks.append(strategy.mask)

    result = strategy.start(grid, record(START), 4, evaluate_fn=note)
    assert strategy.trained_rounds == list(result.train_metrics_clientapp) == [1, 3, 4]
    assert (models[1] == models[2]).all()
    assert [mask is not None for mask in masks] == [False, False, False, True, True]


def test_no_cut_follows_the_last_round():
    strategy = fedx(rate=0.5, warmup=2)
    run(strategy, in_round(1, grid_of(), is_lost, [101, 102]))
    assert strategy.mask is None
    assert strategy.verdict.startswith("No cut")


@pytest.mark.parametrize(("quorum", "rounds"), [(0, [1, 2]), (0.3, [1, 2]), (0.34, [1])])
def test_the_quorum_is_a_share_of_the_sampled_nodes(quorum, rounds):
    run(strategy := fedx(quorum=quorum), in_round(2, grid_of(), raises, [101, 102]), 2)
    assert strategy.trained_rounds == rounds


def test_a_run_without_a_trained_round_fails():
    with pytest.raises(FedXError, match=r"No round was trained.*out of memory"):
        run(fedx(), in_round(1, grid_of(), raises, [100, 101, 102]), 1)


def test_the_wait_for_nodes_ends():
    began = time.monotonic()
    with pytest.raises(FedXError, match="too few nodes are online: 1"):
        run(fedx(), grid_of(1), timeout=0.5)
    assert time.monotonic() - began < 60


def test_every_exchange_has_the_time_limit():
    grid, limits = grid_of(), []
    exchange = grid.send_and_receive
    grid.send_and_receive = lambda messages, timeout: limits.append(timeout) or exchange(messages)
    run(fedx(), grid, 2, timeout=7, evaluate_fn=lambda *_: grid.restart(BAD))
    assert limits == [7] * 5  # with one second try


def test_a_missing_mod_ends_round_1():
    grid = LocalGrid(message_app(), 2)
    with pytest.raises(FedXError, match=r"Round 1 failed.*Is fedx_mod first"):
        run(fedx(), grid)
    assert len(grid.sent) == 2


def test_another_release_at_the_clients_ends_round_1():
    def newer_server(message, context, call_next):
        message.content["arrays"] = frame_record(seal(b"FX\x09" + blobs([message])[0][3:-4]))
        return call_next(message, context)

    with pytest.raises(FedXError, match=r"Round 1 failed.*Install the same fedx-flower"):
        run(fedx(), LocalGrid(message_app(newer_server, fedx_mod), 2))
