"""Time coding: as a share of a client's round on workload P, and on models up to ViT-B/16."""

import logging
import tempfile
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import typer
from flwr.app import Context, Message

from fedx_flower.app.client import make_client_app
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.federation.mod import FedXMod
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.wire.reading import read_update
from fedx_flower.wire.snapshot import Snapshot
from fedx_flower.wire.sync import write_update

app = typer.Typer(add_completion=False)


@app.command()
def share(data: Path | None = None, rounds: int = 4) -> None:
    """All that the mod does (decoding, coding, hashing, keeping its state) against all the rest."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    settings = load_settings("eurosat", {"data.path": data, "num-server-rounds": rounds})
    client_app = make_client_app(lambda _context: settings)
    seconds: dict[tuple[object, str], float] = defaultdict(float)

    def timed(key: tuple[object, str], call: Callable[..., Message], *arguments: object) -> Message:
        began = time.process_time()
        reply = call(*arguments)
        seconds[key] += (time.process_time() - began) / settings.clients
        return reply

    untimed = FedXMod.__call__

    def mod(self: FedXMod, message: Message, context: Context, call_next: object) -> Message:
        number = message.content["config"]["server-round"]
        train = partial(timed, (number, "training"), call_next)
        return timed((number, "round"), untimed, self, message, context, train)

    with tempfile.TemporaryDirectory() as folder, patch.object(FedXMod, "__call__", mod):
        Server(settings, Path(folder)).run(InProcessGrid(client_app, settings.clients))
    for number in range(1, rounds + 1):
        total = seconds[number, "round"]
        coding = total - seconds[number, "training"]
        print(f"round {number}: coding {coding:.2f} s of {total:.2f} s, {coding / total:.1%}")


@app.command()
def scaling(ratio: int = 1000) -> None:
    """Code and decode one update, whose singular values fall off as those of real ones do."""
    rng = np.random.default_rng(0)
    for size in "tiny", "small", "base":
        name = f"vit_{size}_patch16_224"
        base = Snapshot.dense(from_state_dict(timm.create_model(name).state_dict()))
        trained = {key: tensor + _change(tensor, rng) for key, tensor in base.tensors.items()}
        dense = sum(tensor.nbytes for tensor in trained.values())

        began = time.process_time()
        blob, _ = write_update(base, trained, {}, dense // ratio)
        read_update(blob, base)
        seconds = time.process_time() - began
        tracemalloc.start()
        read_update(write_update(base, trained, {}, dense // ratio)[0], base)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(
            f"{name}: {dense / 4e6:.1f} M values, {seconds:.2f} s, {4e9 * seconds / dense:.0f} ns "
            f"a value, peak {peak / 1e6:.0f} MB or {peak / dense:.2f} models, {len(blob):,} bytes"
        )


def _change(tensor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal((len(tensor), tensor[0].size), np.float32)
    if min(noise.shape) > 1:
        mixing = rng.standard_normal((len(tensor), len(tensor)), np.float32)
        noise = mixing / np.sqrt(np.arange(1, len(tensor) + 1, dtype=np.float32)) @ noise
    return (1e-3 / noise.std() * noise).reshape(tensor.shape)


if __name__ == "__main__":
    app()
