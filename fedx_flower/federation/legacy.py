"""FedX for projects on `NumPyClient` and `flwr.server.strategy`."""

from dataclasses import fields, replace
from typing import Any, cast

import numpy as np
from flwr.common import (
    EvaluateIns,
    FitIns,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, FedAvgM, FedOpt, Strategy
from torch import nn

from fedx_flower.errors import FedXError
from fedx_flower.federation import inner
from fedx_flower.federation.aggregate import Rule
from fedx_flower.federation.coordinator import Coordinator
from fedx_flower.federation.options import Options
from fedx_flower.federation.payload import named
from fedx_flower.federation.plan import Plan
from fedx_flower.federation.proxies import ProxyExchange
from fedx_flower.federation.reference import Reference
from fedx_flower.federation.replies import Reply, sift
from fedx_flower.federation.reports import Reports
from fedx_flower.wire.snapshot import Tensors

Metrics = dict[str, Scalar]


class LegacyFedX(FedAvg, Reports):
    """`FedX` as a subclass of the older `FedAvg`. It takes the arguments of both.

    Args:
        num_rounds: As in `ServerConfig`, which a strategy cannot see. Unless it or `warmup` is
            given, the cut comes after round 10, and only at the default, safe depth.
        timeout: The seconds to wait for nodes, and for a reply where `ServerConfig` sets none.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        reference: Reference,
        strategy: Strategy | None = None,
        num_rounds: int | None = None,
        timeout: float = 3600,
        **arguments: Any,
    ) -> None:
        ours = [field.name for field in fields(Options) if field.name in arguments]
        options = Options(**{name: arguments.pop(name) for name in ours})
        if (options.rate or options.quantile) and num_rounds is None and options.warmup is None:
            raise FedXError("Give num_rounds or warmup too, so that training follows the cut.")
        super().__init__(**arguments)
        self._inner: Strategy = inner.adopt(self, strategy, arguments, Strategy) or cast(
            Strategy, super()
        )
        self._averages = strategy is None or type(strategy).aggregate_fit is FedAvg.aggregate_fit
        if self._averages and not self.accept_failures:
            options = replace(options, quorum=1)
        self._plan = Plan(model, reference, options, strategy or self)
        self._run, self._timeout = Coordinator(self._plan, num_rounds), timeout
        self._round_count = num_rounds
        self._run.claim({})
        self._finish_if_done()
        self._handed_out: Parameters | None = None

    def __repr__(self) -> str:
        return "LegacyFedX()"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        inner.refuse_wrappers()
        parameters = self._inner.initialize_parameters(client_manager)
        if self._run.resumed:
            return self._hand_out()
        if parameters is None:
            self._wait(client_manager)
        return parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        if server_round < self._run.resumed:
            return None
        return self._inner.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        inner.refuse_wrappers()
        run = self._run
        if server_round <= run.resumed:
            return []
        if run.has_begun:
            self._check(parameters)
        self._given, given_parameters = {}, parameters
        if not self._averages:
            tensors = run.link.history.exact.full() if run.has_begun else self._tensors(parameters)
            self._given = inner.adapt_tensors(self._inner, tensors)
            given_parameters = ndarrays_to_parameters(list(self._given.values()))
        for part in inner.chain(self._inner):  # or their own copies would miss the cut
            if isinstance(part, FedOpt):
                part.current_weights = list(self._given.values())
            elif isinstance(part, FedAvgM):
                part.initial_parameters = given_parameters
                if part.momentum_vector is None:  # it expects round 1 to have been trained
                    part.momentum_vector = [np.zeros_like(x) for x in self._given.values()]
        self._wait(client_manager)
        made = self._inner.configure_fit(server_round, given_parameters, client_manager)
        exchange = ProxyExchange(made, given_parameters, server_round, self._timeout)
        self._exchange = exchange
        evaluates = self.fraction_evaluate > 0
        if not run.has_begun:
            share = inner.share(len(made), client_manager.num_available(), self.fraction_fit)
            run.begin(self._tensors(parameters), share, evaluates=evaluates)
            self._handed_out = parameters
        return exchange.carrying(run.ask_to_train(exchange.nodes, [], evaluates=evaluates))

    def aggregate_fit(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[Parameters | None, Metrics]:
        run, exchange, metrics = self._run, self._exchange, Metrics()

        def apply(models: list[tuple[Reply, Tensors]], failed: list[Reply]) -> Tensors | None:
            nonlocal metrics
            plain = []
            while models:  # so that no model is held twice
                reply, tensors = models.pop(0)
                proxy, result = reply.original
                arrays = ndarrays_to_parameters(list(tensors.values()))
                plain.append((proxy, replace(result, parameters=arrays, num_examples=reply.weight)))
            parameters, metrics = self._inner.aggregate_fit(server_round, plain, _errors(failed))
            return None if parameters is None else self._tensors(parameters)

        rule = None if self._averages else Rule(self._given, apply)
        replies = exchange.receive(run.link, results, failures)
        if used := run.aggregate(server_round, replies, rule):
            run.save()
        self._finish_if_done()
        if not used:
            return None, {}
        if self._averages and self.fit_metrics_aggregation_fn:
            metrics = self.fit_metrics_aggregation_fn(
                [(r.weight, r.original[1].metrics) for r in used]
            )
        return self._hand_out(), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if server_round < self._run.resumed:
            return []
        self._check(parameters)
        if self.fraction_evaluate:
            self._wait(client_manager)
        made = self._inner.configure_evaluate(server_round, parameters, client_manager)
        self._exchange = exchange = ProxyExchange(made, parameters, server_round, self._timeout)
        return exchange.carrying(self._run.link.send(exchange.nodes, [], trains=False))

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[float | None, Metrics]:
        good, failed = sift(self._exchange.receive(self._run.link, results, failures))
        return self._inner.aggregate_evaluate(
            server_round, [r.original for r in good], _errors(failed)
        )

    def _finish_if_done(self) -> None:
        """Flower's older API does not tell a strategy that its run has ended."""
        if self._run.done == self._round_count:
            self._run.close()
            self._run.check_outcome()

    def _wait(self, client_manager: ClientManager) -> None:
        # Counting makes Flower look for nodes at once. In a wait, it looks only every 5 s.
        needed, timeout = self.min_available_clients, cast(int, self._timeout)
        if client_manager.num_available() < needed and not client_manager.wait_for(needed, timeout):
            raise inner.too_few_nodes(client_manager.num_available(), self._timeout)

    def _tensors(self, parameters: Parameters) -> Tensors:
        return named(self._plan.shapes, parameters_to_ndarrays(parameters))

    def _hand_out(self) -> Parameters:
        self._handed_out = ndarrays_to_parameters(list(self.snapshot.full().values()))
        return self._handed_out

    def _check(self, parameters: Parameters) -> None:
        if parameters != self._handed_out:
            self._run.check_unchanged(self._tensors(parameters))


def _errors(failures: list[Reply]) -> list[Any]:
    return [FedXError(f"node {reply.node}: {reply.error}") for reply in failures]
