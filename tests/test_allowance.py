"""Ratios and byte budgets, checked on the frames that pass through the grid."""

from collections import Counter

import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from hypothesis import given, settings
from hypothesis import strategies as st
from local_grid import LocalGrid, blobs
from nets import images, make

from fedx_flower import FedX, FedXError, FedXMod, fedx_mod

START = make("hand-written").state_dict()  # 48 kB
SHARED = FedXMod(start=lambda _context: START)


def noisy_app(mod, seen):
    """Clients whose updates are noise, which fills any frame. They note each model they get."""
    app = ClientApp(mods=[mod])

    def answer(message, context):
        state = message.content["arrays"].to_torch_state_dict()
        seen.append((context.node_id, state))
        content = RecordDict({"metrics": MetricRecord({"num-examples": 1})})
        if message.metadata.message_type == "train":
            content["arrays"] = ArrayRecord(
                {key: value + 0.01 * torch.randn_like(value) for key, value in state.items()}
            )
        return Message(content, reply_to=message)

    app.train()(answer)
    app.evaluate()(answer)
    return app


def federation(clients, mod=SHARED, **options):
    torch.manual_seed(0)
    options = {"rate": 0.5, "scorer": "magnitude", "start_is_shared": mod is not fedx_mod} | options
    strategy = FedX(model=make("hand-written"), reference=[(images(), torch.arange(4))], **options)
    seen = []
    return strategy, LocalGrid(noisy_app(mod, seen), clients), seen


def spending(strategy, grid, rounds, between=lambda _round: None):
    """Run, and return each round's bytes by node."""
    found = []

    def after_round(server_round, _arrays):
        spent = Counter()
        for message in grid.sent:
            spent[message.metadata.dst_node_id] += sum(map(len, blobs([message])))
        for reply in grid.answered:
            spent[reply.metadata.src_node_id] += sum(map(len, blobs([reply])))
        found.append(spent)
        grid.sent, grid.answered = [], []
        between(server_round)

    strategy.start(grid, ArrayRecord(START), rounds, evaluate_fn=after_round)
    return found[1:]


def took_part(node, seen):
    """Tell whether a node was given a model since the last call."""
    nodes = [seen_node for seen_node, _ in seen]
    seen.clear()
    return node in nodes


@settings(max_examples=25)
@given(
    budget=st.integers(1500, 12_000),
    train=st.sampled_from([0.5, 1.0]),
    evaluate=st.sampled_from([0.0, 0.5, 1.0]),
    warmup=st.integers(0, 4),
    restarts=st.sets(st.tuples(st.integers(1, 5), st.integers(100, 103)), max_size=4),
    losses=st.sets(st.integers(0, 30), max_size=5),
)
def test_a_budget_is_never_exceeded(budget, train, evaluate, warmup, restarts, losses):
    strategy, grid, seen = federation(
        4, budget=budget, fraction_train=train, fraction_evaluate=evaluate, warmup=warmup
    )
    numbers, published = iter(range(999)), []
    grid.tamper = lambda reply: None if next(numbers) in losses else reply

    def between(server_round):
        assert all("did not answer" in reason for reason in strategy.rejections)
        for node in [node for when, node in restarts if when == server_round]:
            grid.restart(node)

    configure = strategy.configure_train

    def note_model(*arguments):
        messages = configure(*arguments)
        published.append(strategy.snapshot.full()["fc1.weight"].tobytes())
        return messages

    strategy.configure_train = note_model
    rounds = spending(strategy, grid, 6, between)
    assert 0.9 * budget < max(size for spent in rounds for size in spent.values()) <= budget
    published.append(strategy.snapshot.full()["fc1.weight"].tobytes())
    assert {state["fc1.weight"].numpy().tobytes() for _, state in seen} <= set(published)


@pytest.mark.parametrize("evaluate", [0.0, 1.0])
def test_under_a_budget_every_client_takes_part_in_every_exchange(evaluate):
    strategy, grid, seen = federation(2, budget=3000, fraction_evaluate=evaluate)
    spending(strategy, grid, 6)
    assert len(seen) == 6 * 2 * (1 + evaluate)


def test_a_restarted_client_catches_up_over_several_rounds_and_then_trains_again():
    strategy, grid, seen = federation(2, budget=3000, rate=0, fraction_evaluate=0.0)
    trained = []

    def between(server_round):
        trained.append(took_part(100, seen))
        if server_round == 4:
            grid.restart(100)

    spending(strategy, grid, 12, between)
    assert trained[1:7] == [True] * 4 + [False] * 2
    assert trained[-2:] == [True, True]


def test_a_client_with_a_pass_every_third_round_keeps_up():
    strategy, grid, seen = federation(3, budget=3000, rate=0, fraction_evaluate=0.0)
    trained = []

    def between(server_round):
        trained.append(took_part(102, seen))
        grid.get_node_ids = lambda: [100, 101, 102][: 3 if server_round % 3 == 0 else 2]

    assert max(max(spent.values()) for spent in spending(strategy, grid, 31, between)) <= 3000
    assert trained[25::3] == [True] * 3


def test_nodes_that_connect_while_the_server_waits_do_not_shrink_the_frames():
    strategy, grid, _ = federation(8, ratio=20, rate=0, fraction_evaluate=0.0)
    early = [[]]
    grid.get_node_ids = lambda: early.pop() if early else list(grid.contexts)
    sent = sum(spent.total() for spent in spending(strategy, grid, 10))
    assert 19 < strategy.traffic.bytes_dense / sent < 23


def test_a_second_set_of_arrays_cannot_double_an_update():
    def twice(message, context, call_next):
        reply = call_next(message, context)
        reply.content["ema"] = reply.content["arrays"]
        return reply

    def mod(message, context, call_next):
        return SHARED(message, context, lambda *both: twice(*both, call_next))

    strategy, grid, _ = federation(2, mod, budget=3000, fraction_evaluate=0.0)
    with pytest.raises(FedXError, match="exactly one ArrayRecord"):
        spending(strategy, grid, 1)
    assert not blobs(grid.answered)


def test_a_start_model_that_cannot_be_sent_is_refused_before_round_1():
    strategy, grid, _ = federation(2, fedx_mod, budget=30_000)
    with pytest.raises(FedXError, match="start model does not fit"):
        spending(strategy, grid, 2)
    assert not grid.sent


def test_a_start_model_that_fits_is_sent():
    strategy, grid, seen = federation(2, fedx_mod, budget=50_000, fraction_evaluate=0.0)
    assert max(max(spent.values()) for spent in spending(strategy, grid, 3)) <= 50_000
    assert len(seen) >= 4


def test_a_client_with_another_start_model_is_named():
    def start(context):
        return START | {"fc2.bias": START["fc2.bias"] + context.node_config["partition-id"]}

    strategy, grid, _ = federation(2, FedXMod(start=start), budget=3000)
    spending(strategy, grid, 2)
    (rejection,) = strategy.rejections
    assert rejection.startswith("node 101: It lacks the start model")


def test_too_small_a_budget_is_refused_and_the_least_that_is_named_works():
    strategy, grid, _ = federation(2, budget=100)
    with pytest.raises(FedXError, match="too small") as refusal:
        spending(strategy, grid, 3)
    least = int(str(refusal.value).split()[-1].rstrip("."))
    strategy, grid, seen = federation(2, budget=least)
    assert max(max(spent.values()) for spent in spending(strategy, grid, 3)) <= least
    assert len(seen) == 3 * 2 * 2


@pytest.mark.parametrize("train", [0.25, 0.6, 1.0])
@pytest.mark.parametrize(("evaluate", "warmup"), [(0.0, 3), (1.0, 0)])
def test_a_ratio_holds_with_any_share_of_the_clients(train, evaluate, warmup):
    strategy, grid, _ = federation(
        8, ratio=20, fraction_train=train, fraction_evaluate=evaluate, warmup=warmup
    )
    sent = sum(spent.total() for spent in spending(strategy, grid, 12))
    assert (
        20 <= strategy.traffic.bytes_dense / sent < 32
    )  # a node's last steps may never be fetched
