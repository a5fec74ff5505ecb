"""Each example project beside its FedAvg self, which has the two marked lines changed back."""

import contextlib
import io
import logging
import re
import shutil
import sys
import tempfile
import tomllib
from importlib import import_module
from pathlib import Path
from statistics import mean, stdev
from typing import Annotated, Any

import typer
from flwr.app import Context, RecordDict

from fedx_flower.app.local_grid import InProcessGrid

EXAMPLES = Path(__file__).parents[1] / "examples"
CLIENTS = 4
_UNDO = {
    r"# was: (.*)\n.*": r"\1",
    "from fedx_flower import FedX": "from flwr.serverapp.strategy import FedAvg",
    "from fedx_flower import LegacyFedX": "from flwr.server.strategy import FedAvg",
}


def run_example(name: str, *, fedx: bool, settings: dict[str, Any]) -> tuple[float, int]:
    """Return the test accuracy that the example prints, and the bytes of its arrays."""
    project = tomllib.loads((EXAMPLES / name / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    config = project["config"] | settings
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, Path(folder).name)
        shutil.copytree(EXAMPLES / name / project["components"]["serverapp"].split(".")[0], package)
        for file in [] if fedx else package.glob("*_app.py"):
            for pattern, replacement in _UNDO.items():
                file.write_text(re.sub(pattern, replacement, file.read_text()))
        sys.path.insert(0, folder)
        server, client = (
            import_module(f"{package.name}.{s}_app").app for s in ("server", "client")
        )
        sys.path.remove(folder)
    grid = InProcessGrid(client, CLIENTS, config)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        server(grid, Context(1, 1, {}, RecordDict(), config))
    return float(printed.getvalue().split("Test accuracy:")[-1]), grid.bytes


def main(
    name: Annotated[str, typer.Argument(help="A folder of examples/.")],
    data: Annotated[Path, typer.Option(help="EuroSAT_RGB.zip")],
    seeds: int = 3,
) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for method in "FedX", "FedAvg":
        given = [{"data-path": str(data), "seed": seed} for seed in range(seeds)]
        runs = [run_example(name, fedx=method == "FedX", settings=one) for one in given]
        scores = [100 * score for score, _ in runs]
        spread = stdev(scores) if seeds > 1 else 0
        print(
            f"{name}, {method}: {mean(scores):.2f} ± {spread:.2f} "
            f"({', '.join(f'{score:.2f}' for score in scores)}), "
            f"{mean(size for _, size in runs) / 1e6:,.2f} MB",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
