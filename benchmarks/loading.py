"""How fast prepared data feeds training, against TorchGeo's loaders on the same files.

The samples' real files are repeated under new names, to two sizes ten times apart. Each stage
runs in a new process, and imports its libraries there, so that its peak memory is its own.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import typer

SIZES = {"eurosat-ms": 1024, "bigearthnet": 256}
BATCH = 64
Work = Callable[[], Any]


def main(
    samples: Annotated[Path, typer.Argument(help="The folder of the two sample archives.")],
    scratch: Annotated[Path | None, typer.Option(help="Where to put about 1 GB.")] = None,
) -> None:
    wall, cpu, _ = _measure(_select, samples / "BigEarthNet-v2-sample.zip")
    print(f"Selecting the bigearthnet preset's patches: {wall:.2f} s, {cpu:.2f} s of CPU\n")
    print("| Data | Images | Stage | Wall, s | CPU, s | Peak MB | Faster: wall, CPU |")
    print("|---" * 7 + "|")
    for name, smaller in SIZES.items():
        for count in smaller, 10 * smaller:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                os.environ["FEDX_CACHE_DIR"], root = f"{folder}/cache", Path(folder, "data")
                make = _make_eurosat if name == "eurosat-ms" else _make_bigearthnet
                _in_new_process(make, samples, root, count)
                stages = {"prepare": _prepare, "TorchGeo epoch": _torchgeo, "our epoch": _ours}
                found = {title: _measure(stage, name, root) for title, stage in stages.items()}
            for title, (wall, cpu, peak) in found.items():
                theirs = found["TorchGeo epoch"]
                gain = f"{theirs[0] / wall:.0f}x, {theirs[1] / cpu:.0f}x" * (title == "our epoch")
                cells = f"{wall:.2f} | {cpu:.2f} | {peak:.0f} | {gain}"
                print(f"| `{name}` | {count:,} | {title} | {cells} |", flush=True)


def _measure(stage: Callable[..., Work], *arguments: Any) -> tuple[float, float, float]:
    return _in_new_process(_timed, stage, *arguments)


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _timed(stage: Callable[..., Work], *arguments: Any) -> tuple[float, float, float]:
    """Return the wall and CPU seconds of a stage's work, with its children's, and its peak MB."""

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + sum(os.times()[2:4])

    work, before = stage(*arguments), clocks()
    work()
    wall, cpu = (now - then for now, then in zip(clocks(), before, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return wall, cpu, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def _select(archive: Path) -> Work:
    def work() -> None:
        from fedx_flower.app.holdings import Holdings
        from fedx_flower.app.settings import load_settings

        data = Holdings(load_settings("bigearthnet", {"data.path": archive})).listed
        print(*data.details, sep="\n", flush=True)

    return work


def _load(name: str, root: Path) -> Any:
    from fedx_flower.app.holdings import Holdings
    from fedx_flower.app.settings import load_settings
    from fedx_flower.data.bigearthnet.nomenclature import BANDS

    bands = list(BANDS) if name == "bigearthnet" else "all"  # TorchGeo reads all twelve
    given = {"data.name": name, "data.path": root, "data.bands": bands}
    return Holdings(load_settings("demo", given)).listed


def _prepare(name: str, root: Path) -> Work:
    data = _load(name, root)
    return lambda: data.prepare(data.splits["train"])


def _ours(name: str, root: Path) -> Work:
    """The epoch includes checking each source file against the cache."""
    import numpy as np
    import torch

    from fedx_flower.training.batches import batches

    data, rng = _load(name, root), np.random.default_rng(0)
    epoch = batches(data, data.splits["train"], BATCH, torch.device("cpu"), rng)
    return lambda: sum(len(images) for images, _ in epoch)


def _torchgeo(name: str, root: Path) -> Work:
    """It neither normalises nor augments, and is spared BigEarthNet's reference maps."""
    import torch
    from torchgeo.datasets import BigEarthNetV2, EuroSAT

    class Patches(BigEarthNetV2):
        def _verify(self) -> None:
            """The Sentinel-1 images and the maps are absent."""

        def _load_map(self, index: int) -> torch.Tensor:
            return torch.zeros(0)

    data = EuroSAT(root) if name == "eurosat-ms" else Patches(root, bands="s2")
    loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
    return lambda: sum(len(batch["image"]) for batch in loader)


def _unzip(archive: Path, root: Path) -> Path:
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder := root.parent / "sample")
    return folder


def _link(file: Path, new: Path) -> None:
    new.parent.mkdir(parents=True, exist_ok=True)
    new.hardlink_to(file)


def _make_eurosat(samples: Path, root: Path, count: int) -> None:
    tiles = sorted(_unzip(samples / "EuroSAT_MS-sample.zip", root).rglob("*.tif"))
    folder, lines = root / "ds/images/remote_sensing/otherDatasets/sentinel_2/tif", []
    for number, tile in zip(range(count), cycle(tiles)):
        label = tile.parent.name
        _link(tile, folder / label / f"{label}_{number}.tif")
        lines.append(f"{label}_{number}.jpg\n")
    for split in "train", "val", "test":
        (root / f"eurosat-{split}.txt").write_text("".join(lines) if split == "train" else "")


def _make_bigearthnet(samples: Path, root: Path, count: int) -> None:
    import pyarrow.parquet as pq

    sample = _unzip(samples / "BigEarthNet-v2-sample.zip", root)
    patches = sorted({file.parent for file in sample.rglob("*.tif")})
    lists = next(sample.rglob("metadata.parquet"))
    table = pq.read_table(lists, filters=[("split", "=", "train")]).slice(0, count)
    for name, patch in zip(table["patch_id"].to_pylist(), cycle(patches)):
        folder = root / "BigEarthNet-S2" / name.rsplit("_", 2)[0] / name
        for file in patch.iterdir():
            _link(file, folder / file.name.replace(patch.name, name))
    pq.write_table(table, root / "metadata.parquet")


if __name__ == "__main__":
    typer.run(main)
