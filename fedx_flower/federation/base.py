"""The Flower strategy under FedX and the baselines: FedAvg, with frames in place of models."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, FedAvgM, Result, Strategy
from torch import nn

from fedx_flower.federation import inner
from fedx_flower.federation.aggregate import Rule
from fedx_flower.federation.coordinator import Coordinator
from fedx_flower.federation.messages import Exchange, ImpatientGrid, Metrics
from fedx_flower.federation.options import Options
from fedx_flower.federation.payload import to_record, to_tensors
from fedx_flower.federation.plan import Plan
from fedx_flower.federation.reference import Reference
from fedx_flower.federation.replies import Reply, sift
from fedx_flower.federation.reports import Reports
from fedx_flower.federation.round_loop import run_rounds
from fedx_flower.wire.snapshot import Tensors

Judge = Callable[[list[int], Callable[[int], Tensors]], dict[str, float]]
"""Scores clients' own models, given the clients and a function that returns the model of each."""
_SET_BY_STRATEGIES = ("server-round", "proximal-mu")


class FramedStrategy(FedAvg, Reports):
    """Hands each of Flower's steps to a coordinator. `FedX` describes the arguments."""

    def __init__(
        self,
        model: nn.Module,
        reference: Reference,
        options: Options,
        strategy: Strategy | None,
        fedavg: dict[str, Any],
    ) -> None:
        super().__init__(**fedavg)
        self._inner: Strategy = inner.adopt(self, strategy, fedavg, Strategy) or cast(
            Strategy, super()
        )
        self._averages = (
            strategy is None or type(strategy).aggregate_train is FedAvg.aggregate_train
        )
        self._plan = Plan(model, reference, options, strategy or self)
        self._run, self._timeout = self._new_run(None), 3600.0
        self._arrays: ArrayRecord | None = None

    def summary(self) -> None:
        self._inner.summary()

    @property
    def kept_sizes(self) -> dict[str, int]:
        """How many values of each tensor stay."""
        return {key: tensor.size for key, tensor in self._run.snapshot.tensors.items()}

    def findings(self, judge: Judge) -> dict[str, Any]:
        """Return what only this method has to add to a run's summary."""
        return {}

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Run as `FedAvg.start` does. The result's arrays are full-size, zero where cut.

        `timeout` also limits each wait for nodes. A resumed run begins with the evaluations of
        its checkpoint's round.
        """
        self._run = run = self._new_run(num_rounds)
        self._timeout, self._arrays = timeout, None
        configs = [ConfigRecord() if c is None else c for c in (train_config, evaluate_config)]
        given = {key: value for key, value in configs[0].items() if key not in _SET_BY_STRATEGIES}

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            if evaluate_fn is None or number < run.resumed:
                return self._recall("server", number)
            return self._note("server", number, evaluate_fn(number, arrays))

        with closing(run):
            settings = {f"train_config's {key}": value for key, value in given.items()}
            run.claim(settings, will_close=True)
            for kind, config in zip(("train", "evaluate"), configs, strict=True):
                config.update(run.notes.get(f"{kind} config", {}))  # a schedule may live in it
            result = run_rounds(
                *(self, grid, initial_arrays, num_rounds, timeout, configs[0], configs[1]),
                evaluate if evaluate_fn else None,
                should_stop,
            )
        run.finish()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        inner.refuse_wrappers()
        run = self._run
        run.claim({})
        if server_round <= run.resumed:
            return []
        if run.has_begun:
            self._check(arrays)
        for part in inner.chain(self._inner):
            if isinstance(part, FedAvgM):
                part.current_arrays = None  # or it would take the cut for a gradient
        self._given, given_arrays = {}, arrays
        if not self._averages:
            tensors = run.link.history.exact.full() if run.has_begun else to_tensors(arrays)
            self._given = inner.adapt_tensors(self._inner, tensors)
            given_arrays = to_record(self._given)
        exchange = self._configure("train", server_round, given_arrays, config, grid)
        evaluates = self.fraction_evaluate > 0
        if not run.has_begun:
            sampled = len(exchange.nodes + exchange.offline)
            share = inner.share(sampled, len(list(grid.get_node_ids())), self.fraction_train)
            run.begin(to_tensors(arrays), share, evaluates=evaluates)
            self._arrays = arrays
        return exchange.carrying(
            run.ask_to_train(exchange.nodes, exchange.offline, evaluates=evaluates)
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        run, metrics = self._run, None
        if server_round <= run.resumed:
            arrays = self._hand_out() if server_round == run.resumed else None
            return arrays, self._recall("train", server_round)

        def apply(models: list[tuple[Reply, Tensors]], failures: list[Reply]) -> Tensors | None:
            nonlocal metrics
            exchange, weight_key = self._exchange, self.weighted_by_key
            plain = [exchange.restate_failure(reply) for reply in failures]
            while models:  # so that no model is held twice
                reply, tensors = models.pop(0)
                plain.append(exchange.restate_update(reply, to_record(tensors), weight_key))
            arrays, metrics = self._inner.aggregate_train(server_round, plain)
            return to_tensors(arrays) if arrays else None

        rule = None if self._averages else Rule(self._given, apply)
        received = self._receive(replies, self.train_metrics_aggr_fn)
        if not (used := run.aggregate(server_round, received, rule)):
            return None, None
        if self._averages:
            contents = [reply.original.content for reply in used]
            metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        self._note("train", server_round, metrics)
        run.save()
        return self._hand_out(), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round < self._run.resumed:
            return []
        self._check(arrays)
        exchange = self._configure("evaluate", server_round, arrays, config, grid)
        return exchange.carrying(
            self._run.link.send(exchange.nodes, exchange.offline, trains=False)
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if server_round < self._run.resumed:
            return self._recall("evaluate", server_round)
        good, _ = sift(self._receive(replies, self.evaluate_metrics_aggr_fn))
        metrics = self._inner.aggregate_evaluate(server_round, [reply.original for reply in good])
        return self._note("evaluate", server_round, metrics)

    def _new_run(self, rounds: int | None) -> Coordinator:
        return Coordinator(self._plan, rounds)

    def _configure(
        self, kind: str, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Exchange:
        configure = getattr(self._inner, f"configure_{kind}")
        messages = configure(number, arrays, config, ImpatientGrid(grid, self._timeout))
        self._exchange = Exchange(messages, arrays, grid)
        self._run.notes[f"{kind} config"] = dict(config)
        return self._exchange

    def _receive(self, replies: Iterable[Message], aggregate: object) -> list[Reply]:
        metrics = Metrics(self.weighted_by_key, aggregate)
        return self._exchange.receive(self._run.link, replies, metrics, self._timeout)

    def _hand_out(self) -> ArrayRecord:
        self._arrays = to_record(self.snapshot.full())
        return self._arrays

    def _check(self, arrays: ArrayRecord) -> None:
        if arrays is not self._arrays:
            self._run.check_unchanged(to_tensors(arrays))

    def _note(self, kind: str, number: int, metrics: MetricRecord | None) -> MetricRecord | None:
        """Keep a round's metrics for the result of a resumed run."""
        if metrics is not None:
            self._run.notes[f"{kind} {number}"] = dict(metrics)
        return metrics

    def _recall(self, kind: str, number: int) -> MetricRecord | None:
        metrics = self._run.notes.get(f"{kind} {number}")
        return None if metrics is None else MetricRecord(metrics)
