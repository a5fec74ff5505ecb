"""Labelling tiles into a CSV."""

import csv
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.store import is_blank
from fedx_flower.inference.inputs import Warn
from fedx_flower.inference.model import TrainedModel
from fedx_flower.inference.tiles import Tile
from fedx_flower.spreadsheets import as_text


def write_table(
    model: TrainedModel, images: Iterator[tuple[Tile, NDArray[Any] | str]], out: TextIO, warn: Warn
) -> int:
    """Write a row for each tile that can be read, and return the number of the others."""
    names = [as_text(name) for name in model.classes]
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    title = "labels" if model.multi_label else "label"
    writer.writerow(["file", title, *(f"p_{name}" for name in model.classes)])
    failed = blank = 0
    for tile, answer in _answers(model, images):
        file = as_text(os.fsencode(tile.path).decode(errors="backslashreplace"))
        if isinstance(answer, str):
            failed += 1
            warn(answer)
        elif answer is None:
            blank += 1
            writer.writerow([file, *[""] * (1 + len(names))])
        else:
            labels = ";".join(names[index] for index in model.chosen(answer))
            writer.writerow([file, labels, *(round(p, 4) for p in answer.tolist())])
    if blank:
        warn(f"{blank:,} of the tiles are wholly no-data, and their cells are empty.")
    return failed


def _answers(
    model: TrainedModel, images: Iterator[tuple[Tile, NDArray[Any] | str]]
) -> Iterator[tuple[Tile, NDArray[Any] | str | None]]:
    """Yield each tile with its probabilities, its problem, or None if it holds no data."""
    while batch := list(islice(images, model.batch_size)):
        usable = [pixels for _, pixels in batch if not isinstance(pixels, str)]
        scores = iter(model.score(np.stack(usable)) if usable else ())
        for tile, pixels in batch:
            if isinstance(pixels, str):
                yield tile, pixels
            else:
                score = next(scores)
                yield tile, None if is_blank(pixels) else score
