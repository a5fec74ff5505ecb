"""Checks that an output replaces no input, and replaces another file only on request."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedx_flower.errors import FedXError
from fedx_flower.files import check_not_input
from fedx_flower.inference.paths import EXPORT_FILES, read_run_settings
from fedx_flower.run_files import MODEL, RUN_FILES, list_data_paths
from fedx_flower.spreadsheets import as_text

_MAX_SEARCHED_CHARACTERS = 16 * 2**20


def check_output(
    out: Path, model_path: Path, inputs: Iterable[Path] = (), *, overwrite: bool
) -> None:
    """Refuse an `out` that is an input, cannot be written, or exists without `overwrite`.

    The inputs are `inputs`, the model with the other files of its run or export, and the run's
    training data. An earlier output inside a directory of tiles is not an input, unless edited.
    """
    if not out.exists():
        folder = next(parent for parent in out.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise FedXError(f"{folder} is no folder that can be written to. Choose another --out.")
        return
    data_paths = [*inputs, *list_data_paths(read_run_settings(model_path.resolve()))]
    check_not_input(out, [*data_paths, *_list_model_files(model_path)])
    if not out.is_file():
        raise FedXError(f"{out} exists, and is no plain file. Choose another --out.")
    if out.name not in EXPORT_FILES:
        _check_not_data(out, data_paths)
    if not overwrite:
        raise FedXError(f"{out} already exists. Pass --overwrite, or choose another --out.")


def _list_model_files(model_path: Path) -> Iterator[Path]:
    yield model_path
    for location in model_path, model_path.resolve():
        if location.name == MODEL:
            yield from map(location.with_name, (*RUN_FILES, *EXPORT_FILES))


def _check_not_data(out: Path, data_paths: list[Path]) -> None:
    """Refuse a file under one of `data_paths`, and a table elsewhere that names their tiles."""
    from fedx_flower.data.folder.generated import is_generated_file
    from fedx_flower.data.folder.labels import TABLE
    from fedx_flower.data.folder.paths import IMAGE
    from fedx_flower.data.source import Source

    if TABLE.search(out.name):
        if _is_unedited_predictions(out):
            return
        cells = _read_cells(out)
    elif is_generated_file(Source.at(out.parent), out.name):
        return
    else:
        cells = set()
    for path in data_paths:
        is_table = bool(TABLE.search(path.name)) and path.is_file()
        files = list(_walk_files(path.parent)) if is_table else [path, *_walk_files(path)]
        tiles = [file for file in files if IMAGE.search(file.name)]
        if path.is_file() and not tiles:  # an archive may have its labels beside it
            files.append(path.with_name("labels.csv"))
        if named := next((tile for tile in tiles if {tile.name, tile.stem} & cells), None):
            raise FedXError(
                f"{out} is an input (a label table or edited predictions, with a row for {named}), "
                "and is never overwritten. Choose another --out."
            )
        check_not_input(out, tiles if is_table else files)


def _is_unedited_predictions(path: Path) -> bool:
    """Return whether `path` is as `write_table` wrote it: no label corrected, no column added."""
    with (
        suppress(csv.Error, TypeError, ValueError),  # unquoted text, or a row of another shape
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
        file_title, label_title, *titles = map(str, next(rows, []))
        names = [as_text(title[2:]) for title in titles if title.startswith("p_")]
        if file_title != "file" or not 0 < len(names) == len(titles):
            return False
        return all(
            label in _list_possible_labels(label_title, dict(zip(names, scores, strict=True)))
            for _, label, *scores in rows
        )
    return False


def _list_possible_labels(title: str, scores: dict[str, Any]) -> list[str]:
    """Return the label cells that agree with these probabilities, which are rounded."""
    if set(scores.values()) == {""}:  # a tile without data
        return [""]
    if title == "label":
        max_score = max(scores.values())
        return [name for name, score in scores.items() if score == max_score]
    return [";".join(n for n in scores if scores[n] >= limit) for limit in (0.5, 0.5001)]


def _read_cells(table_path: Path) -> set[str]:
    """Return a table's cells, with paths split into their components."""
    with table_path.open(encoding="utf-8-sig", errors="replace") as file:
        return set(map(str.strip, re.split(r'[,;\t\n"/\\]', file.read(_MAX_SEARCHED_CHARACTERS))))


def _walk_files(root: Path) -> Iterator[Path]:
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := Path(directory).resolve()) in visited:
            subdirectories.clear()
        else:
            visited.add(real_path)
            yield from (Path(directory, name) for name in names)
