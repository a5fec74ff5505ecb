"""Run cases of the benchmark, each on one core in this process. Finished runs are skipped."""

import fnmatch
import json
import logging
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.cases import CASES, Case
from benchmarks.losses import lose_updates
from benchmarks.report import figure
from benchmarks.rival_run import run_on_reference, run_rival
from fedx_flower.app.client import make_client_app
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.app.server import Server
from fedx_flower.app.settings import Settings, load_settings
from fedx_flower.app.workload import Workload


def main(
    patterns: Annotated[list[str], typer.Argument(help="Case names, or patterns like 'quick/*'.")],
    data: Annotated[Path | None, typer.Option(help="EuroSAT's folder or zip.")] = None,
    out: Path = Path("runs/benchmarks"),
    seed: Annotated[int | None, typer.Option(help="Instead of the case's own seeds.")] = None,
) -> None:
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(CASES, pattern)]:
        raise typer.BadParameter(f"{unknown[0]} matches none of: {', '.join(CASES)}")
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for name in [name for pattern in patterns for name in fnmatch.filter(CASES, pattern)]:
        case = CASES[name]
        for number in range(case.seeds) if seed is None else [seed]:
            folder = out / name / f"seed{number}"
            if not (folder / "summary.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                given = case.settings | {"seed": number, "data.path": data}
                run_case(case, load_settings(case.preset, given), folder)
            summary = json.loads((folder / "summary.json").read_text())
            sent = summary["bytes_up"] + summary["bytes_down"]
            score = figure(summary, "val_accuracy")
            print(f"{name} seed {number}: validation {score:.2%}, {sent:,} bytes")


def run_case(case: Case, settings: Settings, folder: Path) -> dict[str, Any]:
    if case.on_reference:
        return run_on_reference(Workload(settings), folder)
    if case.exchange is not None:
        return run_rival(Workload(settings), case.exchange(), folder)
    grid = InProcessGrid(make_client_app(lambda _context: settings), settings.clients)
    if case.lost:
        lose_updates(grid, case.lost, settings.seed)
    return Server(settings, folder).run(grid)


if __name__ == "__main__":
    typer.run(main)
