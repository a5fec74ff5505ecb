"""Corrupt updates are rejected and valid ones are not, in federations that really train."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import fixedclipping_mod as legacy_clipping_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies
from local_grid import LocalGrid
from plug_in import flat, run_legacy
from torch import nn
from torch.nn import functional as F

from fedx_flower import FedX, LegacyFedX, fedx_mod
from fedx_flower.federation.update_profile import UpdateProfiler

CLASS_COUNT, ROUND_COUNT, FAULTY_NODE = 5, 5, 101
PROTOTYPES = torch.randn(CLASS_COUNT, 12, generator=torch.Generator().manual_seed(0))
APIS = ["message", "legacy"]


def build_model(state=None):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(12, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 5))
    if state is not None:
        model.load_state_dict(dict(zip(KEYS, map(torch.tensor, state), strict=True)))
    return model


KEYS = list(build_model().state_dict())


def generate_data(sample_count, seed, priors=None):
    generator = np.random.default_rng(seed)
    labels = torch.tensor(generator.choice(CLASS_COUNT, sample_count, p=priors))
    noise = generator.standard_normal((sample_count, 12), np.float32)
    return PROTOTYPES[labels] + 0.7 * torch.tensor(noise), labels


REFERENCE = [generate_data(200, 900)]


@dataclass
class Federation:
    """`corrupt(state, received)` edits `FAULTY_NODE`'s model and may return a sample count."""

    sizes: tuple = (64, 64)
    alpha: float | None = None
    seed: int = 0
    corrupt: object = None
    fault_rounds: tuple = ()
    learning_rates: tuple = (0.05,) * ROUND_COUNT
    optimizer: type = torch.optim.SGD
    rejections: dict = field(default_factory=dict)

    def train(self, node, number, arrays):
        seed, model = [self.seed, node], build_model(arrays)
        priors = self.alpha and np.random.default_rng(seed).dirichlet([self.alpha] * CLASS_COUNT)
        inputs, labels = generate_data(count := self.sizes[node - 100], seed, priors)
        optimizer = self.optimizer(model.parameters(), self.learning_rates[number - 1])
        for batch, targets in zip(inputs.split(16), labels.split(16), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch), targets).backward()
            optimizer.step()
        state = {key: value.numpy().copy() for key, value in model.state_dict().items()}
        if node == FAULTY_NODE and number in self.fault_rounds:
            count = self.corrupt(state, dict(zip(KEYS, arrays, strict=True))) or count
        return state, count

    def build_grid(self, api, *mods):
        def build_client(context):
            class Client(NumPyClient):
                def fit(_self, parameters, config):
                    state, count = self.train(context.node_id, config["round"], parameters)
                    return list(state.values()), count, {}

            return Client().to_client()

        if api == "legacy":
            return LocalGrid(ClientApp(build_client, mods=list(mods)), len(self.sizes))
        app = ClientApp(mods=list(mods))

        @app.train()
        def train(message: Message, context: Context):
            number, arrays = message.content["config"]["server-round"], message.content["arrays"]
            state, count = self.train(context.node_id, number, arrays.to_numpy_ndarrays())
            arrays = ArrayRecord({key: torch.tensor(value) for key, value in state.items()})
            content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": count})}
            return Message(RecordDict(content), reply_to=message)

        return LocalGrid(app, len(self.sizes))

    def run(self, api="message", wrap=None, mods=(), **options):
        """Return the final strategy. `wrap` takes and returns the inner strategy."""
        model = build_model()
        options = {"model": model, "reference": REFERENCE, "rate": 0, "ratio": 1} | options
        wrap, grid = wrap or (lambda inner: inner), self.build_grid(api, fedx_mod, *mods)

        def record_rejections(number, *_):
            if number and strategy.rejections:
                self.rejections[number] = strategy.rejections

        if api == "legacy":
            inner = legacy_strategies.FedAvg(
                fraction_evaluate=0,
                initial_parameters=ndarrays_to_parameters(list(model.state_dict().values())),
                on_fit_config_fn=lambda number: {"round": number},
                evaluate_fn=record_rejections,
            )
            strategy = LegacyFedX(strategy=wrap(inner), num_rounds=ROUND_COUNT, **options)
            run_legacy(strategy, grid, ROUND_COUNT)
        else:
            strategy = FedX(strategy=wrap(strategies.FedAvg(fraction_evaluate=0)), **options)
            arrays = ArrayRecord(model.state_dict())
            strategy.start(grid, arrays, ROUND_COUNT, evaluate_fn=record_rejections)
        return strategy

    def get_rejected_nodes(self):
        return {
            number: [int(reason.split()[1].rstrip(":")) for reason in reasons]
            for number, reasons in self.rejections.items()
        }


@torch.no_grad()
def measure_accuracy(strategy):
    inputs, labels = generate_data(500, 901)
    model = build_model(strategy.snapshot.full().values()).eval()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def get_weights(strategy):
    return flat(strategy.snapshot.full().values())


def scale_tensors(factor, *keys):
    def corrupt(state, _received):
        for key in keys or ("0.weight", "0.bias", "1.weight", "1.bias", "3.weight", "3.bias"):
            state[key] *= factor

    return corrupt


def set_one_value(state, _received):
    state["3.bias"][2] = 3e4


def amplify_update(state, received):
    state["3.weight"] += 2000 * (state["3.weight"] - received["3.weight"])


def shift_means(state, _received):
    state["1.running_mean"] -= 300


def inflate_count(_state, _received):
    return 400_000_000


CORRUPTIONS = {
    "one large value": set_one_value,
    "amplified update": amplify_update,
    "zero weights": scale_tensors(0),
    "negated weights": scale_tensors(-1),
    "large weights": scale_tensors(100),
    "large variances": scale_tensors(1e6, "1.running_var"),
    "negative variances": scale_tensors(-3, "1.running_var"),
    "shifted means": shift_means,
    "inflated count": inflate_count,
}


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize(
    ("api", "client_count", "ratio", "fault_round"),
    [
        ("message", 2, 1, 1),
        ("message", 5, None, 3),
        ("legacy", 2, None, ROUND_COUNT),
        ("legacy", 3, 1, 2),
    ],
)
def test_a_corrupt_update_is_rejected_and_its_node_named(
    api, client_count, ratio, name, fault_round
):
    sizes = (64,) * client_count
    federation = Federation(sizes, corrupt=CORRUPTIONS[name], fault_rounds=(fault_round,))
    strategy = federation.run(api, ratio=ratio)
    assert federation.get_rejected_nodes() == {fault_round: [FAULTY_NODE]}
    assert measure_accuracy(strategy) > 0.93
    assert strategy.failure is None


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_node_that_is_always_corrupt_is_always_rejected_without_a_reference_set(name):
    rounds = tuple(range(1, ROUND_COUNT + 1))
    federation = Federation((64,) * 3, corrupt=CORRUPTIONS[name], fault_rounds=rounds)
    federation.run(reference=None)
    assert federation.get_rejected_nodes() == {number: [FAULTY_NODE] for number in rounds}


def test_updates_to_a_pruned_model_are_screened():
    federation = Federation(corrupt=scale_tensors(-8, "3.weight"), fault_rounds=(3,))
    strategy = federation.run(rate=0.5, warmup=2, reference=iter(REFERENCE))
    assert strategy.mask is not None
    assert federation.get_rejected_nodes() == {3: [FAULTY_NODE]}


def test_the_reference_set_decides_on_a_moderate_outlier():
    def raise_one_logit(state, _received):
        state["3.bias"][0] += 4

    def shift_all_logits(state, _received):
        state["3.bias"] += 4 / CLASS_COUNT**0.5

    harmful = Federation(corrupt=raise_one_logit, fault_rounds=(4,), learning_rates=(0.02,) * 5)
    harmless = Federation(corrupt=shift_all_logits, fault_rounds=(4,), learning_rates=(0.02,) * 5)
    harmful.run(), harmless.run()
    assert "reference loss" in harmful.rejections[4][0]
    assert not harmless.rejections


def test_a_sample_count_is_compared_with_the_nodes_earlier_one_after_resuming(tmp_path):
    def interrupt(_state, _received):
        raise KeyboardInterrupt

    options = {"checkpoint": tmp_path / "checkpoint", "resume": True, "reference": None}
    with pytest.raises(KeyboardInterrupt):
        Federation(corrupt=interrupt, fault_rounds=(3,)).run(**options)
    federation = Federation(corrupt=lambda *_: 500_000, fault_rounds=(3,))
    federation.run(**options)
    assert federation.rejections == {3: ["node 101: Its sample count rose from 64 to 500,000."]}


def test_the_only_reply_of_a_round_is_compared_with_the_previous_round():
    federation = Federation(corrupt=scale_tensors(0), fault_rounds=(3,))
    train = federation.train

    def fail_other_node(node, number, arrays):
        if (node, number) == (100, 3):
            raise OSError("disk failure")
        return train(node, number, arrays)

    federation.train = fail_other_node
    assert federation.run().trained_rounds == [1, 2, 4, 5]


def test_screening_can_be_turned_off_and_the_ruined_run_is_reported(caplog):
    federation = Federation(corrupt=set_one_value, fault_rounds=(ROUND_COUNT,))
    for api in APIS:
        assert "at chance" in federation.run(api, screen_updates=False).failure
    assert not federation.rejections
    assert sum(record.levelname == "ERROR" for record in caplog.records) == len(APIS)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("sizes", [(1600, 16), (64, 64), (1600, 400, 96, 32, 16, 16)])
@pytest.mark.parametrize(
    ("optimizer", "learning_rates"),
    [(torch.optim.SGD, (0.1,) * 5), (torch.optim.Adam, (1e-5, 1e-3, 0.02, 0.01, 1e-3))],
)
def test_unequal_non_iid_clients_give_the_result_of_fedavg(optimizer, learning_rates, sizes, seed):
    federation = Federation(sizes, 0.1, seed, optimizer=optimizer, learning_rates=learning_rates)
    screened = get_weights(federation.run())
    federation.run(ratio=None, rate=0.5, warmup=1)
    assert not federation.rejections
    assert (screened == get_weights(federation.run(screen_updates=False))).all()
    if optimizer is torch.optim.SGD:  # Adam amplifies the rounding of the bias before BatchNorm
        arrays, grid = ArrayRecord(build_model().state_dict()), federation.build_grid("message")
        expected = strategies.FedAvg(fraction_evaluate=0).start(grid, arrays, ROUND_COUNT).arrays
        is_float = flat([np.full(array.shape, "num" not in key) for key, array in expected.items()])
        expected = flat(expected.to_numpy_ndarrays())
        np.testing.assert_allclose(screened[is_float], expected[is_float], atol=0.02)


def wrap_in_privacy(api, side):
    module = legacy_strategies if api == "legacy" else strategies
    wrapper = getattr(module, f"DifferentialPrivacy{side}SideFixedClipping")
    return lambda inner: wrapper(inner, 0, 50, 2)


@pytest.mark.parametrize("side", ["Server", "Client"])
@pytest.mark.parametrize("api", APIS)
def test_privacy_wrappers_bound_an_outlier_and_never_skip_its_round(api, side, caplog):
    wrap, rounds = wrap_in_privacy(api, side), (ROUND_COUNT,)
    clean = get_weights(Federation().run(api, wrap))
    miscounted = Federation(corrupt=inflate_count, fault_rounds=rounds).run(api, wrap)
    np.testing.assert_allclose(get_weights(miscounted), clean, atol=1e-5)
    assert f"sample count of node {FAULTY_NODE} from 400000000 to 64" in caplog.text

    corrupted = Federation(corrupt=set_one_value, fault_rounds=rounds).run(api, wrap)
    assert corrupted.trained_rounds == list(range(1, ROUND_COUNT + 1))
    assert measure_accuracy(corrupted) > 0.93
    assert f"Suppressed the update of node {FAULTY_NODE}: Its change to 3.bias" in caplog.text

    # Replies reach the wrapper whatever the others hold, and are within its norm.
    clipped = Federation(corrupt=scale_tensors(-40), fault_rounds=rounds).run(api, wrap)
    assert clipped.trained_rounds == corrupted.trained_rounds
    assert 0.45 * 50 < np.linalg.norm(get_weights(clipped) - clean) < 0.55 * 50


@pytest.mark.parametrize(
    ("api", "mod"), [("message", fixedclipping_mod), ("legacy", legacy_clipping_mod)]
)
def test_clients_clip_a_model_with_integer_counters(api, mod):
    strategy = Federation().run(api, wrap_in_privacy(api, "Client"), [mod])
    assert measure_accuracy(strategy) > 0.93
    assert strategy.snapshot.tensors["1.num_batches_tracked"] == 0


def test_local_privacy_noise_is_no_outlier():
    federation = Federation((16, 16))
    generator = np.random.default_rng(0)

    def train_with_noise(_node, _number, arrays):
        noisy = [array + generator.normal(0, 50, array.shape) for array in arrays]
        return dict(zip(KEYS, noisy, strict=True)), 16

    federation.train = train_with_noise
    for _ in range(3):
        federation.run()
    assert not federation.rejections


def test_negative_variances_are_suppressed_under_a_privacy_wrapper():
    federation = Federation(corrupt=CORRUPTIONS["negative variances"], fault_rounds=(ROUND_COUNT,))
    assert measure_accuracy(federation.run(wrap=wrap_in_privacy("message", "Server"))) > 0.93


def shift_means_slightly(state, _received):
    state["1.running_mean"] += 4 * np.sqrt(state["1.running_var"])


@pytest.mark.parametrize(
    ("sizes", "corrupt", "fault_round"),
    [
        ((64, 64), shift_means_slightly, ROUND_COUNT),
        ((64, 64), scale_tensors(3000, "1.running_var"), 1),
        ((16, 1600), CORRUPTIONS["large variances"], 1),
        ((16, 1600), scale_tensors(12), 1),
    ],
)
def test_neither_a_moderate_size_nor_a_large_shard_hides_a_fault(sizes, corrupt, fault_round):
    federation = Federation(sizes, corrupt=corrupt, fault_rounds=(fault_round,))
    assert measure_accuracy(federation.run()) > 0.93
    assert federation.get_rejected_nodes() == {fault_round: [FAULTY_NODE]}


@pytest.mark.parametrize("seed", range(3))
def test_a_client_whose_data_grows_is_accepted(seed):
    federation = Federation((32, 32), 0.1, seed, fault_rounds=(2,))

    def grow_data(_state, _received):
        federation.sizes = 32, 960

    federation.corrupt = grow_data
    federation.run()
    assert not federation.rejections


def test_an_understated_sample_count_does_not_incriminate_the_other_client():
    federation = Federation(corrupt=lambda *_: 1e-5, fault_rounds=(3,))
    federation.run()
    assert not federation.rejections


def test_a_byzantine_robust_rule_gets_every_reply():
    federation = Federation((32,) * 7, corrupt=scale_tensors(100), fault_rounds=(1, 2, 3))
    strategy = federation.run(
        wrap=lambda _: strategies.Bulyan(fraction_evaluate=0, num_malicious_nodes=1)
    )
    assert strategy.trained_rounds == list(range(1, ROUND_COUNT + 1))


def generate_missing_batches():
    yield REFERENCE[0]
    raise FileNotFoundError("tile.png")


@pytest.mark.parametrize(
    "build_reference",
    [
        generate_missing_batches,
        lambda: itertools.repeat(REFERENCE[0]),
        lambda: [REFERENCE[0], (torch.zeros(2, 7), torch.arange(2))],
        lambda: 5,
    ],
)
def test_a_run_without_pruning_finishes_with_any_reference_set(build_reference):
    assert measure_accuracy(Federation().run(reference=build_reference())) > 0.93


def test_a_profile_measures_weights_and_statistics_separately():
    constants = {"mask": np.float32([-np.inf, -3e38]), "steps": np.int64(1)}
    old = {"weight": np.float32([3, 4]), "running_var": np.float32([4, 4])}
    new = {"weight": np.float32([-3, -4]), "running_var": np.float32([1, 1])}
    profile = UpdateProfiler(old, ["weight"]).measure_update(new, 7)
    assert (profile.total_change, profile.retention) == (10, -1)
    assert profile.deviation_ratio == pytest.approx(0.5)
    with_constants = UpdateProfiler(old | constants, ["weight"]).measure_update(new | constants, 7)
    np.testing.assert_allclose(with_constants.tensor_changes, [10, 2**0.5, 0])
    assert (with_constants.total_change, with_constants.retention) == (10, -1)
