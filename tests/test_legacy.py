"""Projects on NumPyClient and flwr.server.strategy."""

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.common import parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as flower
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from local_grid import LocalGrid
from plug_in import distance, flat, legacy, legacy_app, parameters, run_legacy

from fedx_flower import FedXError, fedx_mod

ClientsClip = flower.DifferentialPrivacyClientSideFixedClipping
RULES = {
    "FedAvg": (flower.FedAvg, []),
    "FedAdam": (lambda: flower.FedAdam(initial_parameters=parameters(), tau=0.05), []),
    "FedAvgM": (lambda: flower.FedAvgM(initial_parameters=parameters(), server_momentum=0.5), []),
    "median": (flower.FedMedian, []),
    "clients clip": (lambda: ClientsClip(flower.FedAvg(), 0, 2, 3), [fixedclipping_mod]),
}


def grid_of(*mods):
    return LocalGrid(legacy_app(*mods), 3)


def in_workflow(strategy, grid, workflow):
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(3), strategy)
    workflow(grid, context)
    final = arrayrecord_to_parameters(context.state["parameters"], keep_input=True)
    return flat(parameters_to_ndarrays(final))


def test_without_pruning_or_coding_the_result_is_that_of_flowers_fedavg():
    metrics = []
    strategy = legacy(fit_metrics_aggregation_fn=lambda found: metrics.append(sorted(found)) or {})
    found = run_legacy(strategy, grid_of(fedx_mod))
    assert distance(found, run_legacy(flower.FedAvg(), grid_of())) < 1e-5
    assert metrics == [[(10 + client, {"client": client}) for client in range(3)]] * 3


@pytest.mark.parametrize(("ratio", "tolerance"), [(1, 1e-5), (8, 0.15)])
@pytest.mark.parametrize("name", RULES)
def test_the_result_is_that_of_the_rule_alone(name, ratio, tolerance):
    build, mods = RULES[name]
    found = run_legacy(legacy(strategy=build(), ratio=ratio), grid_of(fedx_mod, *mods))
    assert distance(found, run_legacy(build(), grid_of(*mods))) < tolerance


@pytest.mark.parametrize("name", ["FedAvg", "FedAdam", "FedAvgM"])
def test_a_cut_leaves_the_kept_weights_as_they_would_be(name):
    strategy = legacy(strategy=RULES[name][0](), rate=0.5, num_rounds=4)
    found = run_legacy(strategy, grid := grid_of(fedx_mod), 4)
    expected = run_legacy(RULES[name][0](), grid_of(), 4)
    assert 0.4 < (found != 0).mean() <= 0.5
    np.testing.assert_allclose(found[found != 0], expected[found != 0], atol=1e-5)
    asked_for = sum(map(len, parameters().tensors)) * (name == "FedAvg")
    assert strategy.traffic.bytes_up + strategy.traffic.bytes_down == grid.bytes - asked_for


@pytest.mark.parametrize("drive", [run_legacy, lambda *both: in_workflow(*both, DefaultWorkflow())])
def test_a_restarted_node_trains_in_the_same_round(drive):
    grid = grid_of(fedx_mod)
    strategy = legacy(evaluate_fn=lambda *_: grid.restart(102), fraction_evaluate=0.0)
    assert distance(drive(strategy, grid), run_legacy(flower.FedAvg(), grid_of())) < 1e-5


@pytest.mark.parametrize("accept_failures", [True, False])
def test_a_client_that_raises_is_named(accept_failures, caplog):
    def fail_once(message, context, call_next):
        if context.node_id == 102 and message.metadata.group_id == "2":
            raise OSError("The disk is full")
        return call_next(message, context)

    run_legacy(strategy := legacy(accept_failures=accept_failures), grid_of(fedx_mod, fail_once))
    assert strategy.trained_rounds == ([1, 2, 3] if accept_failures else [1, 3])
    assert any("node 102" in line and "disk is full" in line for line in caplog.messages)


def test_a_run_is_resumed(tmp_path):
    def build(**options):
        options |= {"rate": 0.5, "num_rounds": 4, "strategy": RULES["FedAdam"][0]()}
        return legacy(**options)

    run_legacy(build(checkpoint=tmp_path / "state"), grid_of(fedx_mod), 3)
    grid = grid_of(fedx_mod)
    found = run_legacy(build(checkpoint=tmp_path / "state", resume=True), grid, 4)
    assert {m.metadata.group_id for m in grid.sent if m.metadata.message_type == "train"} == {"4"}
    assert (found == run_legacy(build(), grid_of(fedx_mod), 4)).all()


def test_a_missing_mod_ends_round_1():
    with pytest.raises(FedXError, match=r"Round 1 failed.*Is fedx_mod first"):
        run_legacy(legacy(), grid_of())


def test_secure_aggregation_ends_round_1():
    with pytest.raises(FedXError, match="secure aggregation"):
        in_workflow(
            legacy(), grid_of(fedx_mod, secaggplus_mod), DefaultWorkflow(SecAggPlusWorkflow(3, 2))
        )


def test_privacy_around_it_is_refused():
    with pytest.raises(FedXError, match="outermost"):
        run_legacy(ClientsClip(legacy(), 1, 2, 3), grid_of(fedx_mod, fixedclipping_mod))


def test_the_wait_for_nodes_ends():
    with pytest.raises(FedXError, match="too few nodes are online: 3"):
        run_legacy(legacy(min_available_clients=4, timeout=0.1), grid_of(fedx_mod))


def test_nodes_that_are_online_are_not_waited_for():
    run_legacy(strategy := legacy(timeout=1), grid_of(fedx_mod), 1)
    assert strategy.trained_rounds == [1]


def test_a_named_rate_needs_the_length_of_the_run():
    with pytest.raises(FedXError, match="num_rounds or warmup"):
        legacy(rate=0.9)


def test_momentum_survives_a_first_round_below_the_quorum():
    def fail_first(message, context, call_next):
        if message.metadata.group_id == "1":
            raise OSError("No data yet")
        return call_next(message, context)

    found = run_legacy(legacy(strategy=RULES["FedAvgM"][0]()), grid_of(fedx_mod, fail_first))
    assert distance(found, run_legacy(RULES["FedAvgM"][0](), grid_of(), 2)) < 1e-5
