"""Dense FedAvg through a rival's exchange, on the app's data, start model and training loop."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.codecs import four_bits
from benchmarks.exchanges import BothWays, Exchange
from fedx_flower.app.lessons import train_round
from fedx_flower.app.run_folder import RunFolder
from fedx_flower.app.workload import Workload
from fedx_flower.federation.link import Traffic
from fedx_flower.federation.payload import from_state_dict, to_state_dict
from fedx_flower.wire.lossy import STATISTICS
from fedx_flower.wire.snapshot import Tensors


def run_rival(work: Workload, exchange: Exchange, out: Path) -> dict[str, Any]:
    """Fill a run folder, and return its summary. `exchange` carries the convolutions.

    All clients train in every round. As in the app, the model of the last round is not
    downloaded.
    """
    settings, began = work.settings, time.monotonic()
    folder, traffic = RunFolder(out, settings).claim(), Traffic()
    state = from_state_dict(work.start_model.state_dict())
    floats = [key for key, tensor in state.items() if tensor.dtype.kind == "f"]
    statistics = [key for key in floats if key.endswith(STATISTICS)]
    routes: list[tuple[list[str], Exchange]] = [
        ([key for key in floats if state[key].ndim > 2], exchange),
        ([k for k in floats if state[k].ndim <= 2 and k not in statistics], BothWays(four_bits, 1)),
        (statistics, BothWays(four_bits, 0)),
    ]
    samples = sum(map(len, work.shards))
    shares = {client: len(shard) / samples for client, shard in enumerate(work.shards)}

    for server_round in range(1, settings.num_server_rounds + 1):
        round_began = time.monotonic()
        trained = {client: _train(work, state, client, server_round) for client in shares}
        for keys, route in routes:
            changes = {
                client: {key: _change(key, state[key], trained[client].pop(key)) for key in keys}
                for client in shares
            }
            mean, up, down = route(changes, shares)
            state = state | {key: _apply(key, state[key], mean[key]) for key in keys}
            traffic.bytes_up += up
            if server_round < settings.num_server_rounds:
                traffic.bytes_down += down * len(shares)
        traffic.bytes_dense += 2 * 4 * len(shares) * sum(tensor.size for tensor in state.values())
        scores = work.round_scores(to_state_dict(state))
        seconds = round(time.monotonic() - round_began, 2)
        folder.add_round({"round": server_round, **scores, **asdict(traffic), "seconds": seconds})

    return _finish(work, state, traffic, folder, began)


def run_on_reference(work: Workload, out: Path) -> dict[str, Any]:
    """The control that needs no federation: the server trains on its reference set alone."""
    folder, began = RunFolder(out, work.settings).claim(), time.monotonic()
    work.shards, state = [work.reference], from_state_dict(work.start_model.state_dict())
    for server_round in range(1, work.settings.num_server_rounds + 1):
        state = _train(work, state, 0, server_round)
    return _finish(work, state, Traffic(), folder, began)


def _finish(
    work: Workload, state: Tensors, traffic: Traffic, folder: RunFolder, began: float
) -> dict[str, Any]:
    summary = {
        **work.final_scores(to_state_dict(state)),
        **asdict(traffic),
        "params_kept": sum(parameter.numel() for parameter in work.start_model.parameters()),
        "seconds": round(time.monotonic() - began, 2),
    }
    folder.save_summary(summary)
    return summary


def _train(work: Workload, state: Tensors, client: int, server_round: int) -> Tensors:
    model = work.model_with(to_state_dict(state))
    train_round(work, model, client, server_round)
    return from_state_dict(model.state_dict())


def _change(key: str, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Variances change in the logarithm, so that no coding error makes one negative."""
    is_variance = key.endswith("running_var")
    return np.ascontiguousarray(np.log((new + 1e-8) / (old + 1e-8)) if is_variance else new - old)


def _apply(key: str, old: np.ndarray, change: np.ndarray) -> np.ndarray:
    new = (old + 1e-8) * np.exp(change) if key.endswith("running_var") else old + change
    return np.asarray(new, old.dtype)
