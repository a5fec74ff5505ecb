"""FedX on top of Flower's other rules, and around its differential privacy."""

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.serverapp import strategy as flower
from local_grid import LocalGrid, blobs
from plug_in import START, distance, fedx, flat, grid_of, message_app, record, run

from fedx_flower import FedXError, fedx_mod
from fedx_flower.federation.aggregate import ByRule, Rule, clipped
from fedx_flower.wire.snapshot import Snapshot

ServerClips = flower.DifferentialPrivacyServerSideFixedClipping
ClientsClip = flower.DifferentialPrivacyClientSideFixedClipping
RULES = {
    "FedAvg": (flower.FedAvg, []),
    "FedProx": (lambda: flower.FedProx(proximal_mu=0.1), []),
    "FedAdam": (lambda: flower.FedAdam(eta=0.05, tau=0.05), []),
    "FedAvgM": (lambda: flower.FedAvgM(server_momentum=0.5), []),
    "median": (flower.FedMedian, []),
    "trimmed mean": (lambda: flower.FedTrimmedAvg(beta=0.34), []),
    "server clips": (lambda: ServerClips(flower.FedAvg(), 0, 2, 3), []),
    "clients clip": (lambda: ClientsClip(flower.FedAvg(), 0, 2, 3), [fixedclipping_mod]),
    "adaptive": (
        lambda: flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 0, 3, 2),
        [adaptiveclipping_mod],
    ),
}


@pytest.mark.parametrize(("ratio", "tolerance"), [(1, 1e-5), (8, 0.15)])
@pytest.mark.parametrize("name", RULES)
def test_the_result_is_that_of_the_rule_alone(name, ratio, tolerance):
    build, mods = RULES[name]
    expected = run(build(), LocalGrid(message_app(*mods), 3), 4)
    assert (
        distance(run(fedx(strategy=build(), ratio=ratio), grid_of(3, *mods), 4), expected)
        < tolerance
    )


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("name", ["FedAdam", "FedAvgM", "median"])
def test_a_rule_that_works_weight_by_weight_treats_kept_weights_as_without_a_cut(name, warmup):
    strategy = fedx(strategy=RULES[name][0](), rate=0.5, warmup=warmup)
    found, expected = run(strategy, grid_of(), 4), run(RULES[name][0](), grid_of(), 4)
    assert 0.4 < (found != 0).mean() <= 0.5
    np.testing.assert_allclose(found[found != 0], expected[found != 0], atol=1e-5)


def test_the_inner_strategys_config_reaches_the_clients():
    run(fedx(strategy=flower.FedProx(proximal_mu=0.25)), grid := grid_of(), 1)
    assert grid.sent[0].content["config"]["proximal-mu"] == 0.25


def test_coding_cannot_take_an_update_past_the_clipping_norm():
    norms = []

    class Spy(flower.FedAvg):
        def configure_train(self, number, arrays, config, grid):
            self.model = flat(arrays.to_numpy_ndarrays())
            return super().configure_train(number, arrays, config, grid)

        def aggregate_train(self, number, replies):
            for reply in replies:
                update = flat(reply.content["arrays"].to_numpy_ndarrays()) - self.model
                norms.append(np.linalg.norm(update))
            return super().aggregate_train(number, replies)

    run(fedx(strategy=ClientsClip(Spy(), 0, 1, 3), ratio=40), grid_of(3, fixedclipping_mod), 8)
    assert max(norms) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("wrapper", [ServerClips, ClientsClip])
def test_clients_are_sent_only_the_noised_model(wrapper):
    mods = [fixedclipping_mod] * (wrapper is ClientsClip)
    quiet = run(fedx(strategy=wrapper(flower.FedAvg(), 0, 2, 3)), grid_of(3, *mods), 1)
    noised = run(fedx(strategy=wrapper(flower.FedAvg(), 3, 2, 3)), grid := grid_of(3, *mods), 1)
    assert np.std(noised - quiet) == pytest.approx(3 * 2 / 3, rel=0.05)
    assert max(map(len, blobs(grid.sent[3:]))) < 1.05 * noised.nbytes  # one model, not two


def test_noise_for_three_clients_is_never_released_over_two():
    strategy, grid = fedx(strategy=ServerClips(flower.FedAvg(), 1, 2, 3)), grid_of()
    numbers = iter(range(99))
    grid.tamper = lambda reply: None if next(numbers) == 0 else reply
    run(strategy, grid, 2)
    assert strategy.trained_rounds == [2]


def test_local_noise_is_added_before_coding():
    grid = grid_of(2, LocalDpMod(1, 1, 1, 1e-5))
    assert np.std(run(fedx(), grid, 1) - flat(START.values())) == pytest.approx(3.43, rel=0.05)


@pytest.mark.parametrize("wrapper", [ServerClips, ClientsClip])
def test_privacy_around_fedx_is_refused_before_anything_is_sent(wrapper):
    with pytest.raises(FedXError, match="outermost"):
        run(wrapper(fedx(), 1, 2, 3), grid := grid_of())
    assert not grid.sent


def test_a_model_that_was_changed_outside_is_never_sent():
    strategy, grid = fedx(), grid_of()

    class Noisy(flower.FedAvg):
        configure_train = strategy.configure_train
        configure_evaluate = strategy.configure_evaluate

        def aggregate_train(self, number, replies):
            arrays, metrics = strategy.aggregate_train(number, replies)
            return record({key: array.numpy() + 1 for key, array in arrays.items()}), metrics

    with pytest.raises(FedXError, match="changed outside"):
        run(Noisy(), grid)
    assert len(grid.sent) == 3


def test_secure_aggregation_at_the_clients_ends_round_1():
    with pytest.raises(FedXError, match=r"Round 1 failed.*secure aggregation"):
        run(fedx(), LocalGrid(message_app(fedx_mod, secaggplus_mod), 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": flower.FedAvg(), "fraction_train": 0.5}, "give fraction_train to that one"),
        ({"strategy": OlderFedAvg()}, "LegacyFedX"),
        (
            {"strategy": ServerClips(flower.FedAvg(), 1, 2, 3), "budget": 9000, "ratio": None},
            "budget",
        ),
        ({"strategy": type("Mine", (flower.FedAvg,), {"start": print})()}, "Mine has a start"),
    ],
)
def test_a_strategy_that_does_not_fit_is_refused(options, message):
    with pytest.raises(FedXError, match=message):
        fedx(**options)


def test_a_clipping_norm_in_the_users_own_config_is_none_of_our_business():
    config = ConfigRecord({"clipping_norm": 0.1})
    found = run(fedx(ratio=8), grid_of(), train_config=config)
    assert (found == run(fedx(ratio=8), grid_of())).all()


def test_counters_and_infinite_constants_pass_through_clipping_and_rules():
    base = {"w": np.zeros(4), "count": np.array(0), "mask": np.array([-np.inf, 0])}
    found = clipped(base, base | {"w": np.ones(4), "count": np.array(20)}, 1)
    np.testing.assert_equal(found, base | {"w": np.full(4, 0.5), "count": 20})
    pool = ByRule(Snapshot.dense(base), Rule(base, lambda models, _failures: models[0][1]))
    pool.add(None, found)
    np.testing.assert_equal(pool.result([]), found)
