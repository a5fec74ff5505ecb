"""The round loop of `Strategy.start`, with each exchange made by `Grid.send_and_receive`.

Flower's own loop polls `pull_messages` once a second, and fails a node as soon as it is offline.
That would bypass a deployment's detection of lost messages, and drop a site that reconnects.
"""

from collections.abc import Callable
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from flwr.serverapp.strategy.strategy_utils import log_strategy_start_info


def run_rounds(
    strategy: Strategy,
    grid: Grid,
    initial_arrays: ArrayRecord,
    num_rounds: int,
    timeout: float,
    train_config: ConfigRecord,
    evaluate_config: ConfigRecord,
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None,
    should_stop: Callable[[int, Result], bool] | None,
) -> Result:
    """Run `strategy`. The other parameters are those of `Strategy.start`."""
    log(INFO, "Starting %s strategy:", type(strategy).__name__)
    log_strategy_start_info(num_rounds, initial_arrays, train_config, evaluate_config)
    strategy.summary()
    result = Result(arrays=initial_arrays)

    def record_metrics(
        history: dict[int, MetricRecord], server_round: int, metrics: MetricRecord | None
    ) -> None:
        if metrics is not None:
            log(INFO, "\t└──> MetricRecord: %s", metrics)
            history[server_round] = metrics

    def evaluate_on_server(server_round: int) -> None:
        if evaluate_fn:
            log(INFO, "Global evaluation")
            metrics = evaluate_fn(server_round, result.arrays)
            record_metrics(result.evaluate_metrics_serverapp, server_round, metrics)

    evaluate_on_server(0)
    for server_round in range(1, num_rounds + 1):
        log(INFO, "[ROUND %s/%s]", server_round, num_rounds)
        arrays, metrics = strategy.aggregate_train(
            server_round,
            grid.send_and_receive(
                strategy.configure_train(server_round, result.arrays, train_config, grid),
                timeout=timeout,
            ),
        )
        if arrays is not None:
            result.arrays = arrays
        record_metrics(result.train_metrics_clientapp, server_round, metrics)

        metrics = strategy.aggregate_evaluate(
            server_round,
            grid.send_and_receive(
                strategy.configure_evaluate(server_round, result.arrays, evaluate_config, grid),
                timeout=timeout,
            ),
        )
        record_metrics(result.evaluate_metrics_clientapp, server_round, metrics)
        evaluate_on_server(server_round)
        if should_stop and should_stop(server_round, result):
            log(INFO, "Stopping early after round %s", server_round)
            break
    log(INFO, "Final results:\n%s", result)
    return result
