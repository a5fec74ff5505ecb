"""Between the older API's client proxies and the coordinator's frames and replies."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from flwr.common import Code, EvaluateIns, FitIns, FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from fedx_flower.errors import FedXError
from fedx_flower.federation.inner import ONE_MODEL
from fedx_flower.federation.link import Frames, Link
from fedx_flower.federation.payload import OUT_OF_STEP, STYPE
from fedx_flower.federation.replies import Reply

_NODE = re.compile(OUT_OF_STEP + r"\w*; node (\d+)")


class ProxyExchange:
    """The instructions that a strategy made, sent with a frame in place of the model."""

    def __init__(
        self,
        made: Sequence[tuple[ClientProxy, FitIns | EvaluateIns]],
        parameters: Parameters,
        number: int,
        timeout: float,
    ) -> None:
        if any(ins.parameters != parameters for _, ins in made):
            raise FedXError(ONE_MODEL)
        self._made = {proxy.node_id: (_Relay(proxy, timeout), ins) for proxy, ins in made}
        self._number = number
        self.nodes = list(self._made)

    def carrying(self, frames: Frames) -> list[Any]:
        pairs = [(*self._made[node], Parameters([blob], STYPE)) for node, blob in frames.items()]
        return [(relay, replace(ins, parameters=frame)) for relay, ins, frame in pairs]

    def receive(self, link: Link, results: list[Any], failures: list[Any]) -> list[Reply]:
        def ask_again(frames: Frames) -> list[Reply]:
            with ThreadPoolExecutor(len(frames)) as pool:
                return self._read(list(pool.map(self._ask, self.carrying(frames))))

        return link.receive(self._read([*results, *failures]), ask_again)

    def _ask(self, instruction: tuple["_Relay", Any]) -> Any:
        relay, ins = instruction
        try:
            return relay, relay.ask(ins, None, self._number)
        except _Failure as failure:
            return failure

    def _read(self, outcomes: list[Any]) -> list[Reply]:
        replies = []
        for outcome in outcomes:
            if isinstance(outcome, _Failure):
                replies.append(outcome.args[0])
            elif isinstance(outcome, BaseException):
                # Flower's workflows go round the proxies, and do not say which node failed.
                if node := _NODE.search(str(outcome)):
                    replies.append(Reply(int(node[1]), str(outcome)))
                else:
                    replies.append(Reply(0, f"(One of those that did not answer.) {outcome}"))
            elif (result := outcome[1]).status.code != Code.OK:
                replies.append(Reply(outcome[0].node_id, result.status.message))
            else:
                has_frame = isinstance(result, FitRes) and result.parameters.tensor_type == STYPE
                frame = b"".join(result.parameters.tensors) if has_frame else None
                proxy = outcome[0].proxy
                replies.append(
                    Reply(proxy.node_id, None, frame, result.num_examples, None, (proxy, result))
                )
        return replies


class _Failure(Exception):
    """Its argument is the error reply."""


class _Relay:
    """Stands in for a proxy, to give its calls a time limit and its failures a node."""

    def __init__(self, proxy: ClientProxy, timeout: float) -> None:
        self.proxy, self._timeout = proxy, timeout

    def ask(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        call = self.proxy.fit if isinstance(ins, FitIns) else self.proxy.evaluate
        self._timeout = timeout or self._timeout
        try:
            return call(ins, self._timeout, group_id)
        except Exception as error:
            raise _Failure(Reply(self.proxy.node_id, str(error))) from error

    fit = evaluate = ask

    def __getattr__(self, name: str) -> Any:
        return getattr(self.proxy, name)
