"""Our round loop against that of Flower's `Strategy.start`."""

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg
from local_grid import LocalGrid
from plug_in import START, fedx, flat, grid_of, message_app, record


@pytest.mark.parametrize("stop_round", [2, None])
def test_the_result_equals_that_of_flowers_loop(stop_round):
    def start_strategy(strategy, grid):
        return strategy.start(
            grid,
            record(START),
            3,
            evaluate_fn=lambda server_round, _arrays: MetricRecord({"round": server_round}),
            should_stop=lambda server_round, _result: server_round == stop_round,
        )

    expected = start_strategy(FedAvg(), LocalGrid(message_app(), 3))
    grid = grid_of(3)
    grid.push_messages = None  # a deployment's grid detects lost messages in send_and_receive
    actual = start_strategy(fedx(), grid)

    assert list(actual.train_metrics_clientapp) == list(range(1, (stop_round or 3) + 1))
    assert actual.evaluate_metrics_serverapp == expected.evaluate_metrics_serverapp
    assert actual.evaluate_metrics_clientapp.keys() == expected.evaluate_metrics_clientapp.keys()
    actual_weights, expected_weights = (
        flat(result.arrays.to_numpy_ndarrays()) for result in (actual, expected)
    )
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-6)
