"""Quick P split over sites, with one bad tile or one corrupt update, and with skewed valid sites.

Each run takes one core in this process. Finished runs are skipped.
"""

import fnmatch
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import tifffile
import torch
import typer
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import NDArray
from torch import nn

from fedx_flower.app import client
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.app.run_folder import rounds_in
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.data.dataset import Dataset, Indices
from fedx_flower.data.eurosat import load_eurosat

SITE_COUNT, TILE_COUNT, ROUND_COUNT = 8, 4050, 10
FAULTY_CLIENT = 3
FILL_VALUE = -999
REFLECTANCE_SCALE = 10
"""Tiles are stored as int16, in about Sentinel-2's range."""


def set_huge_values(model: nn.Module) -> None:
    model.fc.bias[0] = model.layer2[0].conv1.weight[0, 0, 0, 0] = 1e6


def zero_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.zero_()


def add_noise(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter))


def inflate_variances(model: nn.Module) -> None:
    model.bn1.running_var.mul_(1e4)


@dataclass(frozen=True)
class Scenario:
    """`corrupt_model` and `sample_count` apply to `FAULTY_CLIENT` in round `fault_round`."""

    is_skewed: bool = False
    has_fill: bool = False
    fault_round: int | None = None
    corrupt_model: Callable[[nn.Module], None] | None = None
    sample_count: int | None = None


FAULTS = {
    "huge-values": {"corrupt_model": set_huge_values},
    "zero-weights": {"corrupt_model": zero_weights},
    "noise": {"corrupt_model": add_noise},
    "variances": {"corrupt_model": inflate_variances},
    "sample-count": {"sample_count": 999_999_999},
}
SCENARIOS = {
    "clean": Scenario(),
    "fill": Scenario(has_fill=True),
    "skewed": Scenario(is_skewed=True),
    **{
        f"{name}-{number}": Scenario(fault_round=number, **fault)
        for name, fault in FAULTS.items()
        for number in (1, ROUND_COUNT // 2, ROUND_COUNT)
    },
}


def partition_sites(data: Dataset, seed: int, *, is_skewed: bool) -> list[Indices]:
    """Return IID shards, or shards with Dirichlet 0.1 class priors and sizes 100 to 1 apart."""
    rng, remaining = np.random.default_rng(seed), data.splits["train"]
    shares = np.geomspace(100 if is_skewed else 1, 1, SITE_COUNT)
    shards = []
    for size in (TILE_COUNT * shares / shares.sum()).astype(int):
        priors = rng.dirichlet([0.1] * len(data.classes)) + 1e-9
        weights = priors[data.labels[remaining]] if is_skewed else np.ones(len(remaining))
        shards.append(rng.choice(remaining, size, replace=False, p=weights / weights.sum()))
        remaining = np.setdiff1d(remaining, shards[-1])
    return shards


def write_tile(path: Path, pixels: NDArray[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, photometric="rgb")


def write_tiles(directory: Path, data: Dataset, indices: Indices) -> Path:
    """Write the images at `indices` into class directories, unless `directory` exists."""
    if not directory.exists():
        draft = directory.with_suffix(".part")
        for index, pixels in zip(indices, data.images[indices], strict=True):
            path = draft / data.classes[data.labels[index]] / f"{index}.tif"
            write_tile(path, pixels.astype(np.int16) * REFLECTANCE_SCALE)
        draft.rename(directory)
    return directory


def write_sites(directory: Path, data: Dataset, scenario: Scenario, seed: int) -> dict[str, Any]:
    """Write the tiles of `scenario` below `directory`, and return the settings that name them."""
    for split in "val", "test":
        write_tiles(directory / "server" / split, data, data.splits[split])
    layout = "skewed" if scenario.is_skewed else "fill" if scenario.has_fill else "iid"
    sites = [
        write_tiles(directory / f"{layout}-seed{seed}" / f"site{index}", data, shard)
        for index, shard in enumerate(partition_sites(data, seed, is_skewed=scenario.is_skewed))
    ]
    if scenario.has_fill:
        pixels = tifffile.imread(path := min(sites[FAULTY_CLIENT].rglob("*.tif")))
        pixels[:, :16] = FILL_VALUE * REFLECTANCE_SCALE
        write_tile(path, pixels)
    return {
        "data.name": "folder",
        "data.path": directory / "server",
        "data.partition": "site",
        "data.sites": ",".join(map(str, sites)),
    }


def run_scenario(scenario: Scenario, overrides: dict[str, Any], run_directory: Path) -> None:
    settings = load_settings("eurosat", {"num-server-rounds": ROUND_COUNT} | overrides)
    train_round, fault = client.train_round, (FAULTY_CLIENT, scenario.fault_round)

    def train_and_corrupt(work: Any, model: nn.Module, index: int, number: int, site: Any) -> float:
        loss = train_round(work, model, index, number, site)
        if (index, number) == fault and scenario.corrupt_model:
            with torch.no_grad():
                scenario.corrupt_model(model)
        return loss

    def misreport_count(message: Message, context: Context, call: ClientAppCallable) -> Message:
        number = message.content.config_records.get("config", {}).get("server-round", 0)
        reply = call(message, context)
        if (context.node_config["partition-id"], number) == fault and scenario.sample_count:
            reply.content["metrics"]["num-examples"] = scenario.sample_count
        return reply

    app = client.make_client_app(lambda _context: settings, [misreport_count])
    with patch.object(client, "train_round", train_and_corrupt):
        Server(settings, run_directory).run(InProcessGrid(app, settings.clients))


def main(
    patterns: Annotated[list[str], typer.Argument(help="Scenario names, or patterns like '*'.")],
    data: Annotated[Path | None, typer.Option(help="EuroSAT's directory or zip.")] = None,
    out: Path = Path("runs/robustness"),
    seed: int = 0,
) -> None:
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(SCENARIOS, pattern)]:
        raise typer.BadParameter(f"{unknown[0]} matches none of: {', '.join(SCENARIOS)}")
    logging.getLogger("flwr").setLevel(logging.ERROR)
    dataset = load_eurosat(data, seed)
    for name in [name for pattern in patterns for name in fnmatch.filter(SCENARIOS, pattern)]:
        run_directory = out / name / f"seed{seed}"
        if not (run_directory / "summary.json").exists():
            shutil.rmtree(run_directory, ignore_errors=True)
            overrides = write_sites(out.absolute() / "tiles", dataset, SCENARIOS[name], seed)
            run_scenario(SCENARIOS[name], overrides | {"seed": seed}, run_directory)
        accuracy = json.loads((run_directory / "summary.json").read_text())["accuracy"]
        rejections = [
            f"round {row['round']}, {reason}"
            for row in rounds_in(run_directory)
            for reason in row["left_out"]
        ]
        print(f"{name} seed {seed}: test accuracy {accuracy:.2%}, rejected {rejections or 'none'}")


if __name__ == "__main__":
    typer.run(main)
