"""The server's peak memory against the number of clients, which live in another process."""

import logging
import multiprocessing
import resource
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
import typer
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedx_flower import FedX, fedx_mod
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.models import build_model

SPAWN = multiprocessing.get_context("spawn")
app = ClientApp(mods=[fedx_mod])


@app.train()
def _drift(message: Message, _context: object) -> Message:
    state = message.content["arrays"].to_torch_state_dict()
    moved = {k: v + 0.01 * torch.randn_like(v) if v.ndim > 1 else v for k, v in state.items()}
    content = {"arrays": ArrayRecord(moved), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@cache
def _clients(count: int) -> InProcessGrid:
    return InProcessGrid(app, count)


def _answer(count: int, message: Message) -> Message:
    return _clients(count).send_and_receive([message])[0]


class RemoteGrid(InProcessGrid):
    """Like a real grid, it returns all of an exchange's replies at once."""

    def __init__(self, count: int, pool: ProcessPoolExecutor) -> None:
        super().__init__(app, count)
        self._pool = pool

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self._pool.submit(_answer, len(self.contexts), m).result() for m in messages]


def peak_megabytes(method: str, clients: int, name: str) -> float:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    model = build_model(name, 3, 10, pretrained=False, seed=0)
    reference = [(torch.randn(8, 3, 32, 32), torch.arange(8))]
    strategy = FedAvg(fraction_evaluate=0.0)
    if method == "FedX":
        strategy = FedX(model=model, reference=reference, rate=0.5, fraction_evaluate=0.0)
    with ProcessPoolExecutor(1, SPAWN) as pool:
        strategy.start(RemoteGrid(clients, pool), ArrayRecord(model.state_dict()), 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main(model: str = "resnet12") -> None:
    for method in "FedX", "FedAvg":
        with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as pool:
            few, many = (pool.submit(peak_megabytes, method, n, model).result() for n in (10, 100))
        print(f"{method}: {few:.0f} MB with 10 clients, {many:.0f} with 100, {many / few:.2f}x")


if __name__ == "__main__":
    typer.run(main)
