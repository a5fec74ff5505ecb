"""Flower's simulation engine in this process: kept off the network."""

import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from huggingface_hub.constants import HF_HUB_CACHE

from fedx_flower.app.client import make_client_app
from fedx_flower.app.environment import KEEP_MEMORY
from fedx_flower.app.leftovers import Leftovers
from fedx_flower.app.run_folder import log_to
from fedx_flower.app.server import Server
from fedx_flower.data.cache import cache_dir
from fedx_flower.errors import FedXError

CLIENTS_PER_GPU = 4


def simulate(
    server: Server, on_round: Callable[[dict[str, Any]], None], leftovers: Leftovers
) -> dict[str, Any]:
    """Run on Ray, and return the summary.

    After an exception Flower's threads may still be waiting, so the caller must end the process.
    """
    settings, outcome = server.settings, list[dict[str, Any] | BaseException]()
    server_app = ServerApp()

    @server_app.main()
    def _main(grid: Grid, _context: Context) -> None:
        try:
            outcome.append(server.run(grid, on_round))
        except Exception as error:
            outcome.append(error)

    def engine() -> None:
        try:
            client_app = make_client_app(lambda _context: settings)
            backend = _backend(
                settings.clients, server.work.hardware.device.type, leftovers.scratch
            )
            run_simulation(server_app, client_app, settings.clients, backend_config=backend)
        except BaseException as error:
            outcome.append(error)

    _isolate(leftovers.scratch)
    thread = threading.Thread(target=engine, daemon=True)
    with log_to(server.folder.path / "flower.log"):
        thread.start()
        while thread.is_alive() and not (outcome and isinstance(outcome[0], BaseException)):
            # Ray's C++ core takes SIGTERM over as it starts, and would exit with no clean-up.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            leftovers.note_processes()
            thread.join(0.5)
    if not outcome:
        raise FedXError(f"The simulation ended early. See {server.folder.path / 'flower.log'}.")
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]


def _backend(clients: int, device: str, scratch: Path) -> dict[str, Any]:
    """Share the cores, and the GPUs if any, between as many clients at once as fit."""
    from ray._private.utils import get_num_cpus  # heeds container limits

    cores = get_num_cpus()
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    workers = min(clients, cores, gpus * CLIENTS_PER_GPU or cores)
    threads = cores // workers
    return {
        "init_args": {
            "num_cpus": workers * threads,
            "num_gpus": gpus,
            "log_to_driver": False,
            "logging_level": "ERROR",
            "_temp_dir": str(scratch),
        },
        "client_resources": {
            "num_cpus": threads,
            "num_gpus": 1 / -(-workers // gpus) if gpus else 0,
        },
    }


def _isolate(home: Path) -> None:
    """Set the environment that Ray's processes inherit."""
    # Ray asks cloud metadata addresses where it runs, unless its home folder has this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        FEDX_CACHE_DIR=str(cache_dir()),
        HF_HUB_CACHE=HF_HUB_CACHE,
        HF_HUB_OFFLINE="1",  # the server has fetched the weights
        HOME=str(home),
        RAY_ADDRESS="local",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback, found without asking a public address
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # or workers reinstall the project under `uv run`
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
        **KEEP_MEMORY,
    )
