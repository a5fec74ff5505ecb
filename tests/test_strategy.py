import itertools

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from local_grid import LocalGrid, blobs
from nets import images, make
from torch.nn import functional as F

from fedx_flower import FedX, FedXError, FedXMod, fedx_mod, load_slim
from fedx_flower.federation.payload import frame_record
from fedx_flower.wire.frame import unpack

REFERENCE = [(images(8, size=16), torch.arange(8))]
COUNTS = [10, 30, 61]


def client_app(*mods, trained=None, key="arrays"):
    """A user's client. Client i takes i + 1 steps, so that their integer buffers differ."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        model = load_slim(make("resnet6"), message.content[key].to_torch_state_dict()).train()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(client + 1):
            optimizer.zero_grad()
            F.cross_entropy(model(images(4, 16, seed=client)), torch.arange(4)).backward()
            optimizer.step()
        if trained is not None:
            trained[client] = model.state_dict()
        metrics = MetricRecord({"num-examples": COUNTS[client], "client": client})
        content = RecordDict({key: ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        total = float(message.content[key]["fc.bias"].numpy()[0])
        metrics = MetricRecord({"num-examples": 1, "bias": total})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def fedx(**options):
    return FedX(model=make("resnet6"), reference=REFERENCE, **{"ratio": 1} | options)


def run(strategy, grid, rounds, **options):
    return strategy.start(grid, ArrayRecord(make("resnet6").state_dict()), rounds, **options)


def final(result):
    return result.arrays.to_torch_state_dict()


def test_averaging_agrees_with_a_direct_computation():
    trained = {}
    grid = LocalGrid(client_app(fedx_mod, trained=trained), 3)
    result = run(fedx(rate=0), grid, 1)
    for key, found in final(result).items():
        mean = sum(trained[i][key].double() * COUNTS[i] for i in range(3)) / sum(COUNTS)
        assert found.dtype == trained[0][key].dtype
        expected = mean.float() if found.is_floating_point() else mean.round().long()
        torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)
    assert final(result)["bn1.num_batches_tracked"].tolist() == 3  # 253 / 101, not cut down to 2
    assert result.train_metrics_clientapp[1]["client"] == pytest.approx(152 / 101)


def test_without_pruning_the_result_is_that_of_flowers_fedavg():
    ours = final(run(fedx(rate=0), LocalGrid(client_app(fedx_mod), 3), 2))
    theirs = final(run(FedAvg(), LocalGrid(client_app(fedx_mod), 3), 2))
    for key, value in ours.items():
        if value.is_floating_point():
            torch.testing.assert_close(value, theirs[key], atol=1e-4, rtol=1e-4)


def test_reported_bytes_are_the_bytes_handed_to_flower():
    strategy, grid = fedx(rate=0.9, warmup=1), LocalGrid(client_app(fedx_mod), 3)

    def restart_one(server_round, _arrays):
        if server_round == 2:
            grid.restart(100)

    run(strategy, grid, 4, evaluate_fn=restart_one)
    assert len(blobs(grid.sent)) == len(grid.sent) == 4 * 3 * 2 + 1  # train, evaluate, one re-send
    assert strategy.traffic.bytes_down == sum(map(len, blobs(grid.sent)))
    assert strategy.traffic.bytes_up == sum(map(len, blobs(grid.received)))
    values = sum(tensor.numel() for tensor in make("resnet6").state_dict().values())
    assert strategy.traffic.bytes_dense == 4 * 3 * 2 * 4 * values


def test_after_the_cut_only_kept_weights_travel_and_the_mask_travels_once():
    strategy = fedx(rate=0.9, fraction_evaluate=0.0)
    grid, masks = LocalGrid(client_app(fedx_mod), 2), []
    result = run(strategy, grid, 5, evaluate_fn=lambda *_: masks.append(strategy.mask))

    assert masks[:2] == [None, None]
    assert all(mask is masks[2] is not None for mask in masks[2:])
    dense = len(blobs(grid.received)[0])
    assert max(map(len, blobs(grid.sent[4:] + grid.received[4:]))) < 0.105 * dense
    has_layout = [any(step.layout for step in unpack(blob).steps) for blob in blobs(grid.sent)]
    assert has_layout == [True] * 2 + [False] * 2 + [True] * 2 + [False] * 4

    model = make("resnet6")
    model.load_state_dict(final(result))
    alive = model.block1.conv1.weight.flatten(1).any(1).numpy()
    assert (alive == strategy.mask["block1.conv1"]).all()


def test_slim_and_full_size_clients_train_the_same_model():
    trained, results = {}, []
    for mod in fedx_mod, FedXMod(slim=True):
        grid = LocalGrid(client_app(mod, trained=trained), 2)
        results.append(final(run(fedx(quantile=0.75, warmup=0), grid, 2)))
        assert len(trained[0]["conv1.weight"]) == (8 if mod.slim else 32)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_arrival_order_does_not_change_one_bit():
    def cancelling(message, context, call_next):
        reply = call_next(message, context)
        state = reply.content["arrays"].to_torch_state_dict()
        state["fc.bias"][0] = [3 * 2.0**46, -(2.0**46), 2.0**-20][
            context.node_config["partition-id"]
        ]
        reply.content["arrays"] = ArrayRecord(state)
        return reply

    means = set()
    for order in itertools.permutations(range(3)):
        grid = LocalGrid(client_app(fedx_mod, cancelling), 3)
        exchange = grid.send_and_receive
        grid.send_and_receive = lambda messages, timeout, exchange=exchange, order=order: sorted(
            exchange(messages), key=lambda reply: order[reply.metadata.src_node_id - 100]
        )
        means.add(final(run(fedx(rate=0, fraction_evaluate=0.0), grid, 1))["fc.bias"][0].item())
    assert len(means) == 1


def test_a_warm_up_that_leaves_no_round_after_the_cut_is_refused():
    with pytest.raises(FedXError, match="must be below num_rounds"):
        run(fedx(warmup=3), LocalGrid(client_app(fedx_mod), 2), 3)


def test_an_evaluation_sees_the_new_model_and_training_does_not_fetch_it_again():
    grid = LocalGrid(client_app(fedx_mod, key="weights"), 2)
    result = run(fedx(arrayrecord_key="weights"), grid, 2)
    assert result.evaluate_metrics_clientapp[2]["bias"] == final(result)["fc.bias"][0].item()
    assert [len(blob) < 40 for blob in blobs(grid.sent)] == [False] * 4 + [True] * 2 + [False] * 2


def test_a_client_packs_its_model_and_its_error_feedback_only_when_they_change():
    states = []

    def watch(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == 100:
            states.append(dict(context.state))
        return reply

    run(fedx(rate=0, ratio=100), LocalGrid(client_app(watch, fedx_mod), 2), 2)
    trained, evaluated, again, _ = states
    assert trained["fedx.owed"] is evaluated["fedx.owed"] is again["fedx.owed-before"]
    assert trained["fedx.model"] is not evaluated["fedx.model"] is again["fedx.model"]


def test_a_shared_start_is_free_and_a_client_with_another_is_sent_the_model():
    def start(context):
        own = make("resnet6").state_dict()
        own["fc.bias"] += context.node_config["partition-id"]
        return own

    grid = LocalGrid(client_app(FedXMod(start=start)), 2)
    shared = final(run(fedx(rate=0, start_is_shared=True, fraction_evaluate=0.0), grid, 1))
    assert [len(blob) < 40 for blob in blobs(grid.sent)] == [True, True, False]
    assert grid.sent[-1].metadata.dst_node_id == 101
    cold = final(run(fedx(rate=0), LocalGrid(client_app(fedx_mod), 2), 1))
    torch.testing.assert_close(shared, cold, atol=0, rtol=0)


def test_the_start_model_may_be_the_one_that_the_client_trains():
    model = make("resnet6")

    def train_in_place(message, _context, _call_next):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        model.fc.bias.data += 1
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    mod = FedXMod(start=lambda _context: model.state_dict())
    alone = {"min_train_nodes": 1, "min_available_nodes": 1, "fraction_evaluate": 0.0}
    strategy = fedx(rate=0, start_is_shared=True, **alone)
    found = final(run(strategy, LocalGrid(client_app(mod, train_in_place), 1), 2))
    torch.testing.assert_close(found["fc.bias"], make("resnet6").fc.bias + 2)


def poison(message, context, call_next):
    reply = call_next(message, context)
    if context.node_config["partition-id"] == 2 and "arrays" in reply.content:
        state = reply.content["arrays"].to_torch_state_dict()
        state["fc.bias"][0] = np.nan
        reply.content["arrays"] = ArrayRecord(state)
    return reply


def damage(reply):
    reply.content["arrays"] = frame_record(blobs([reply])[0][:-9])


def no_samples(reply):
    reply.content["metrics"]["num-examples"] = 0


@pytest.mark.parametrize(
    ("mods", "spoil", "reason"),
    [([poison], None, "fc.bias holds NaN"), ([], damage, "checksum"), ([], no_samples, "above 0")],
)
def test_a_bad_reply_is_left_out_and_named(mods, spoil, reason):
    def tamper(reply):
        if spoil and reply.metadata.src_node_id == 102:
            spoil(reply)
        return reply

    strategy, grid = fedx(rate=0, fraction_evaluate=0.0), LocalGrid(client_app(fedx_mod, *mods), 3)
    grid.tamper = tamper
    found = final(run(strategy, grid, 1))
    (rejection,) = strategy.rejections
    assert rejection.startswith("node 102")
    assert reason in rejection
    expected = final(run(fedx(rate=0), LocalGrid(client_app(fedx_mod), 2), 1))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_strategy_can_be_started_again():
    strategy = fedx(rate=0.5)
    first, second = (final(run(strategy, LocalGrid(client_app(fedx_mod), 2), 2)) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.5, "quantile": 0.5}, "not both"),
        ({"rate": 90}, "below 1"),
        ({"quantile": -0.1}, "at least 0"),
        ({"rate": 0.99999}, "highest"),
        ({"scorer": "lpr"}, "lrp"),
        ({"budget": "80kB"}, "number of bytes"),
        ({"budget": 80_000, "ratio": 10}, "not both"),
        ({"warmup": -1}, "warm-up"),
        ({"reference": []}, "empty"),
        ({"reference": [(images(), [0, 1, 2, 3])]}, "pair of images and their labels"),
        ({"reference": [*REFERENCE, (images(), torch.tensor([0, 1, 2, 10]))]}, "label 10"),
        ({"reference": [*REFERENCE, (images() / 0, torch.arange(4))]}, "infinite"),
        ({"reference": [(images()[:, :2], torch.arange(4))]}, r"shape \(2, 32, 32\)"),
        ({"model": torch.nn.Conv2d(3, 10, 1)}, "row of logits"),
    ],
)
def test_bad_arguments_are_refused_before_round_1(options, message):
    with pytest.raises(FedXError, match=message):
        FedX(**{"model": make("resnet6"), "reference": REFERENCE, **options})


def test_arrays_of_another_model_are_refused():
    with pytest.raises(FedXError, match="differ from the model"):
        fedx().start(LocalGrid(client_app(fedx_mod), 2), ArrayRecord(make("pooled").state_dict()))


@pytest.mark.parametrize("evaluate", [0.0, 1.0])
def test_a_ratio_is_met_with_a_cut_and_a_repair(evaluate):
    mod = FedXMod(start=lambda _context: make("resnet6").state_dict())
    strategy = fedx(
        rate=0.8,
        warmup=1,
        scope="budget",
        repair=True,
        ratio=50,
        start_is_shared=True,
        fraction_evaluate=evaluate,
    )
    grid, traffic = LocalGrid(client_app(mod), 3), []

    def after_round(server_round, _arrays):
        traffic.append(strategy.traffic.bytes_up + strategy.traffic.bytes_down)
        assert not strategy.rejections

    model = make("resnet6")
    model.load_state_dict(final(run(strategy, grid, 6, evaluate_fn=after_round)))
    assert 50 <= strategy.traffic.bytes_dense / traffic[-1] < 60
    x, y = images(4, 16, seed=2), torch.arange(4)
    assert F.cross_entropy(model.train()(x), y) < 0.5 * F.cross_entropy(
        make("resnet6").train()(x), y
    )


def test_a_restarted_client_replays_the_steps_from_the_shared_start():
    mod = FedXMod(start=lambda _context: make("resnet6").state_dict())
    strategy = fedx(rate=0, ratio=100, start_is_shared=True, fraction_evaluate=0.0)
    grid = LocalGrid(client_app(mod), 2)
    run(strategy, grid, 3, evaluate_fn=lambda done, _: grid.restart(100) if done == 2 else None)
    assert not strategy.rejections
    assert [len(unpack(blob).steps) for blob in blobs(grid.sent)] == [0, 0, 1, 1, 1, 1, 2]


def test_clients_that_sit_out_rounds_stay_in_step():
    strategy = fedx(rate=0.5, warmup=2, ratio=50, fraction_train=0.67, fraction_evaluate=0.0)
    grid, rejections = LocalGrid(client_app(fedx_mod), 3), []
    run(strategy, grid, 6, evaluate_fn=lambda *_: rejections.extend(strategy.rejections))
    assert not rejections
    assert len(grid.sent) == 6 * 2
    assert max(len(unpack(blob).steps) for blob in blobs(grid.sent)) > 1


def test_what_a_client_could_not_send_arrives_in_later_rounds():
    goal = make("resnet6").state_dict()
    goal["block1.conv1.weight"] += torch.randn(64, 32, 3, 3)

    def learn_once(message, context, _call_next):
        first = message.content["config"]["server-round"] == 1
        arrays = ArrayRecord(goal) if first else message.content["arrays"]
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def error_after(rounds):
        grid = LocalGrid(client_app(fedx_mod, learn_once), 2)
        found = final(run(fedx(rate=0, ratio=300, fraction_evaluate=0.0), grid, rounds))
        return (found["block1.conv1.weight"] - goal["block1.conv1.weight"]).norm()

    assert error_after(6) < 0.3 * error_after(1)


@pytest.mark.parametrize("options", [{"ratio": 3000}, {"ratio": 1e5, "rate": 0}])
def test_too_high_a_ratio_is_refused_before_round_1(options):
    grid = LocalGrid(client_app(fedx_mod), 2)
    with pytest.raises(FedXError, match="too high"):
        run(fedx(**options), grid, 10)
    assert not grid.sent


def test_a_repair_works_whatever_the_order_of_the_arrays():
    strategy = fedx(rate=0.5, warmup=0, repair=True, fraction_evaluate=0.0)
    arrays = ArrayRecord(dict(sorted(make("resnet6").state_dict().items())))
    assert strategy.start(LocalGrid(client_app(fedx_mod), 2), arrays, 1).arrays
    assert not strategy.rejections


def test_a_repair_starts_from_the_statistics_of_the_reference_set():
    strategy = fedx(rate=0.5, warmup=0, repair=True, fraction_train=0.0, fraction_evaluate=0.0)
    run(strategy, LocalGrid(client_app(fedx_mod), 2), 1)
    variances = make("resnet6").conv1(REFERENCE[0][0]).var((0, 2, 3)).detach().numpy()
    found = strategy.snapshot.tensors["bn1.running_var"]
    np.testing.assert_allclose(found, variances[strategy.mask["conv1"]], rtol=1e-4)
