"""The time and peak memory of each verb, at a usual size and at ten times that."""

import contextlib
import fnmatch
import os
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.inference import write_scene
from benchmarks.measure import measure
from fedx_flower import load_model

SENTINEL_2_SIDE = 10_980
HOLDERS = ("server", "north", "south")
DEPLOY = """set -e
trap 'kill $(jobs -p); wait' EXIT
fedx deploy init 127.0.0.1:8443 north south --preset demo
fedx deploy start --folder deployment/server --data "$PWD/server" &
for site in north south; do
  fedx deploy start --folder deployment/sites/$site --data "$PWD/$site" &
done
timeout 100 sh -c 'until fedx deploy health --folder deployment/server; do sleep 1; done'
fedx deploy run --folder deployment/server --set num-server-rounds=2 --set prune.rate=0.5
"""


def sets(*settings: str) -> list[str]:
    return [f"--set={setting}" for setting in settings]


@dataclass
class Size:
    """The commands at one size, which run in an empty folder. Each returns its arguments."""

    times: int
    tiles: list[Path]
    run: Path

    def folder(self, name: str = "tiles", part: slice = slice(None)) -> str:
        for tile in self.tiles[:: 10 // self.times][part]:
            copy = Path(name, tile.parent.name, tile.name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tile, copy)
        return name

    def own_data(self, *settings: str) -> list[str]:
        return sets("data.name=folder", f"data.path={self.folder()}", *settings)

    def clients(self) -> list[object]:
        settings = f"clients={10 * self.times}", "num-server-rounds=2", "prune.rate=0.5"
        return ["fedx", "run", *sets(*settings), "--out", self.clients_run]

    @property
    def clients_run(self) -> Path:
        return Path.cwd().with_name(f"clients-{self.times}")

    def compare(self) -> list[object]:
        settings = "method=[fedavg,fedx]", "num-server-rounds=2"
        return ["fedx", "compare", "demo", *self.own_data(*settings)]

    def scene(self) -> list[object]:
        side = round(SENTINEL_2_SIDE * self.times**0.5)
        write_scene(Path("scene.tif"), load_model(self.run), side)
        return ["fedx", "predict", self.run, "scene.tif"]

    def explain(self) -> list[object]:
        classes = load_model(self.run).classes[: self.times]
        return ["fedx", "explain", self.run, self.tiles[0], *(f"--class={c}" for c in classes)]

    def sites(self) -> list[object]:
        names = (f"site{number}" for number in range(10 * self.times))
        return ["fedx", "deploy", "init", "192.0.2.1", *names]

    def deploy(self) -> list[object]:
        for number, holder in enumerate(HOLDERS):
            self.folder(holder, slice(number, None, len(HOLDERS)))
        return ["bash", "-c", DEPLOY]


ROWS: dict[str, Callable[[Size], list[object]]] = {
    "data-check": lambda size: ["fedx", "data", "check", size.folder()],
    "data-prepare": lambda size: ["fedx", "data", "prepare", size.folder()],
    "run-tiles": lambda size: ["fedx", "run", *size.own_data()],
    "run-clients": Size.clients,
    "report": lambda size: ["fedx", "report", size.clients_run],
    "compare": Size.compare,
    "predict-tiles": lambda size: ["fedx", "predict", size.run, size.folder(), "--out", "a.csv"],
    "predict-scene": Size.scene,
    "explain": Size.explain,
    "export": lambda size: ["fedx", "export", size.run, "--out", "export"],
    "deploy-init": Size.sites,
    "deploy-run": Size.deploy,
}


def main(
    tiles: Annotated[Path, typer.Argument(help="EuroSAT's class folders.")],
    slim: Annotated[Path, typer.Argument(help="A run of the preset eurosat.")],
    dense: Annotated[Path, typer.Argument(help="A run of eurosat-fedavg, for the larger export.")],
    rows: Annotated[str, typer.Option(help="A pattern. The report needs run-clients.")] = "*",
) -> None:
    for code, *arguments in (0, "--help"), (2, "run", "--set", "prune.rat=0.9"):
        seconds = [measure("fedx", *arguments, code=code)[0] for _ in range(11)]
        print("fedx", *arguments, f"median {statistics.median(seconds)} s, most {max(seconds)} s")
    files, slim, dense = sorted(tiles.resolve().glob("*/*.jpg")), slim.resolve(), dense.resolve()
    with TemporaryDirectory() as scratch:
        for name in fnmatch.filter(ROWS, rows):
            cells = []
            for times in 1, 10:
                size = Size(times, files, dense if (name, times) == ("export", 10) else slim)
                with TemporaryDirectory(dir=scratch) as folder, contextlib.chdir(folder):
                    os.environ["FEDX_CACHE_DIR"] = f"{folder}/cache"
                    seconds, peak = measure(*ROWS[name](size))
                cells += f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB"
            print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    typer.run(main)
