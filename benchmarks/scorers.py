"""Compare the scorers: the accuracy that each leaves right after a cut, and what each costs."""

import logging
import multiprocessing
import resource
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file
from torch.nn import functional as F

from benchmarks.cases import Case
from benchmarks.run import run_case
from fedx_flower.app.settings import load_settings
from fedx_flower.app.workload import BATCH_SIZE, Workload
from fedx_flower.federation.cut import Cutter
from fedx_flower.federation.options import Options
from fedx_flower.federation.payload import from_state_dict, to_state_dict
from fedx_flower.models import build_model
from fedx_flower.pruning.find import find_units
from fedx_flower.relevance import SCORERS, score
from fedx_flower.training.batches import batches
from fedx_flower.wire.snapshot import Snapshot

app = typer.Typer(add_completion=False)

FAMILIES = ("resnet18", "convnext_atto", "vit_tiny_patch16_224")
SIX = ("resnet6", "resnet12", "resnet18", "resnet50", "convnext_atto", "vit_base_patch16_224")
RATES = (0.1, 0.3, 0.5)
_TRAINING = {"clients": 2, "num-server-rounds": 3, "data.fraction": 0.25}
_CPU = torch.device("cpu")


@app.command()
def cuts(data: Path | None = None, out: Path = Path("runs/scorers")) -> None:
    """Fine-tune one model of each family, and cut it in every way."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for name in FAMILIES:
        given = _TRAINING | {"data.path": data, "model.name": name}
        settings, folder = load_settings("eurosat-fedavg", given), out / name
        if not (folder / "summary.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run_case(Case("", "eurosat-fedavg"), settings, folder)
        work = Workload(settings)
        work.start_model.load_state_dict(load_file(folder / "model.safetensors"))
        _print_cuts(name, work)


def _print_cuts(name: str, work: Workload) -> None:
    model = work.start_model
    reference = list(batches(work.data, work.reference, BATCH_SIZE, _CPU))
    dense = Snapshot.dense(from_state_dict(model.state_dict()))
    groups = find_units(model, reference[0][0][:2]).groups

    def percent(snapshot: Snapshot) -> float:
        return (
            100 * work.scores(to_state_dict(snapshot.tensors), work.validation[:2000])["accuracy"]
        )

    def after(scores: object, rate: float, scope: str = "layer", repair: bool = False) -> float:
        scorer = "lrp" if repair else lambda *_: scores
        cutter = Cutter(model, reference, Options(rate, scorer=scorer, scope=scope, repair=repair))
        return percent(cutter.cut(dense, lambda cut: cut).model)

    scored = partial(score, model=model, groups=groups, batches=reference)
    lrp, ig, magnitude = (scored(SCORERS[scorer]) for scorer in ("lrp", "ig", "magnitude"))
    draws = [scored(SCORERS["random"], seed=seed) for seed in range(3)]
    print(f"{name}, uncut {percent(dense):.1f}")
    print("| Rate | LRP | IG | Magnitude | Random | LRP, global | LRP, budget and repair |")
    for rate in RATES:
        row = [after(scores, rate) for scores in (lrp, ig, magnitude)]
        row += [statistics.mean(after(draw, rate) for draw in draws), after(lrp, rate, "global")]
        row += [after(None, rate, "budget", repair=True)]
        print(f"| {rate} | " + " | ".join(f"{value:.1f}" for value in row) + " |", flush=True)


@app.command()
def cost(models: list[str] = typer.Argument(None), size: int = 64) -> None:  # noqa: B008
    """Time each pass in a process of its own, whose peak memory is then that pass's."""
    print("| Model | Plain pass | LRP | LRP / plain | IG, 25 images |")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in models or SIX:
            plain, lrp, ig = (
                pool.submit(_measure, name, how, count, size).result()
                for how, count in (("plain", 500), ("lrp", 500), ("ig", 25))
            )
            cells = [
                f"{seconds:.1f} s, {peak / 2**20:.1f} GB" for seconds, peak in (plain, lrp, ig)
            ]
            cells.insert(2, f"{lrp[0] / plain[0]:.2f}")
            print(f"| `{name}` | " + " | ".join(cells) + " |", flush=True)


def _measure(name: str, how: str, count: int, size: int) -> tuple[float, int]:
    model = build_model(name, 3, 10, pretrained=False, seed=0, size=(size, size)).eval()
    images = torch.randn(count, size, size, 3).permute(0, 3, 1, 2)  # as the app lays them out
    labels = torch.arange(count) % 10
    reference = list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))
    groups = find_units(model, images[:2]).groups
    began = time.process_time()
    if how == "plain":
        for batch, truth in reference:
            F.cross_entropy(model(batch), truth).backward()
    else:
        score(SCORERS[how], model, groups, reference)
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    app()
