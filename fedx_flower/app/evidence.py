"""What a report needs to know of the cut, which is gone once training goes on."""

import copy
from logging import WARNING
from pathlib import Path

import numpy as np
import torch
from flwr.common.logger import log
from torch import Tensor

from fedx_flower.app.report.cut_file import Answer, CutFile, Group, Sample, jpeg
from fedx_flower.app.report.pictures import heat_picture, tile_picture
from fedx_flower.app.workload import Workload
from fedx_flower.data.dataset import Indices, main_classes, spread
from fedx_flower.federation.cut import Cut
from fedx_flower.federation.payload import to_state_dict
from fedx_flower.files import PRIVATE_FILE_MODE, write_atomically
from fedx_flower.pruning.slim import load_slim
from fedx_flower.relevance.heatmap import heat_maps
from fedx_flower.run_files import CUT
from fedx_flower.training.batches import batches
from fedx_flower.wire.snapshot import Snapshot

TILES = 6
LONGEST_SIDE = 128


def record_cut(work: Workload, folder: Path, uncut: Snapshot, cut: Cut) -> None:
    """Write `cut.json`. Without heat maps it lacks the samples, and the run goes on."""
    samples, problem = [], ""
    try:
        with torch.random.fork_rng(devices=[]):
            samples = _samples(work, uncut, None if cut.mask is None else cut.model)
    except Exception as error:  # any timm model may be at hand, and hours of training at stake
        problem = ascii(error)
        log(WARNING, "The report will have no heat maps: %s", problem)
    record = CutFile(groups=_groups(cut), samples=samples, problem=problem)
    write_atomically(folder / CUT, record.model_dump_json().encode(), PRIVATE_FILE_MODE)


def _groups(cut: Cut) -> dict[str, Group]:
    scores = cut.scores or {}
    mask = cut.mask or {name: np.ones(len(values), bool) for name, values in scores.items()}
    return {
        name: Group(
            size=len(kept),
            kept=kept.nonzero()[0].tolist(),
            relevance=[float(f"{value:.4g}") for value in scores.get(name, ())],
        )
        for name, kept in mask.items()
    }


def _samples(work: Workload, uncut: Snapshot, cut: Snapshot | None) -> list[Sample]:
    data, chosen = work.data, _one_of_each_class(work)
    ((images, labels),) = batches(data, chosen, TILES, work.hardware.device)
    tiles = [tile_picture(pixels, data.bands) for pixels in data.images[chosen]]
    for tile in tiles:
        tile.thumbnail((LONGEST_SIDE, LONGEST_SIDE))

    def named(chances: Tensor, *, at_least_one: bool = False) -> dict[str, float]:
        order = chances.argsort(descending=True, stable=True).tolist()
        count = max(at_least_one, int((chances > 0.5).sum()))
        return {data.classes[index]: round(chances[index].item(), 4) for index in order[:count]}

    def answers(snapshot: Snapshot) -> list[Answer]:
        # Not `work.model_with`: LRP has no rule for its faster convolutions.
        model = load_slim(copy.deepcopy(work.start_model), to_state_dict(snapshot.tensors))
        model.to(work.hardware.device).eval()
        with torch.no_grad():
            logits = model(images)
        chances = logits.sigmoid() if data.multi_label else logits.softmax(1)
        maps = heat_maps(model, images, labels).numpy(force=True)
        return [
            Answer(
                classes=named(row, at_least_one=not data.multi_label),
                heat=jpeg(heat_picture(heat, tile)),
            )
            for row, heat, tile in zip(chances, maps, tiles, strict=True)
        ]

    truths = labels if data.multi_label else torch.eye(len(data.classes))[labels.cpu()]
    afters = answers(cut) if cut else [None] * len(tiles)
    return [
        Sample(classes=list(named(truth)), tile=jpeg(tile), before=before, after=after)
        for truth, tile, before, after in zip(truths, tiles, answers(uncut), afters, strict=True)
    ]


def _one_of_each_class(work: Workload) -> Indices:
    """Choose by the labels alone, so that all runs of one seed show the same tiles."""
    classes, firsts = np.unique(main_classes(work.data.labels[work.validation]), return_index=True)
    firsts = firsts[classes >= 0]
    return work.validation[firsts[spread(len(firsts), TILES)]]
