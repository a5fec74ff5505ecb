"""Score finished runs again, with BatchNorm's statistics measured on the reference set."""

from pathlib import Path
from statistics import mean, stdev

import torch
import typer
from safetensors.torch import load_file

from fedx_flower.app.settings import load_settings
from fedx_flower.app.workload import BATCH_SIZE, Workload
from fedx_flower.pruning.repair import measure_statistics
from fedx_flower.training.batches import batches


def rescored(folder: Path) -> float:
    work = Workload(load_settings(str(folder / "settings.toml"), {}))
    model, device = work.model_with(load_file(folder / "model.safetensors")), work.hardware.device
    reference = batches(work.data, work.reference, BATCH_SIZE, device)
    measure_statistics(model, torch.cat([images for images, _ in reference]))
    return 100 * work.scores(model.state_dict(), work.data.splits["test"])["accuracy"]


def main(cases: list[Path]) -> None:
    """CASES are folders with several seeds' runs, as runs/benchmarks/S-half/fedavg."""
    for case in cases:
        scores = [rescored(folder) for folder in sorted(case.glob("seed*"))]
        print(f"{case.name}: {mean(scores):.2f} ± {stdev(scores):.2f}")


if __name__ == "__main__":
    typer.run(main)
