"""The user's own tiles, in class folders or with a CSV of labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import Dataset, Indices, TileFormat, seeded_splits, split_sizes
from fedx_flower.data.folder.labels import TABLE, label_tiles
from fedx_flower.data.folder.paths import IMAGE
from fedx_flower.data.folder.table import Row
from fedx_flower.data.folder.tiles import Tiles, survey
from fedx_flower.data.limits import MAX_LABEL_MATRIX_CELLS, check_limit
from fedx_flower.data.names import fold
from fedx_flower.data.schema import Schema
from fedx_flower.data.source import Source
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages
from fedx_flower.errors import FedXError

Holder = Literal["everyone", "server", "site"]
"""Whose folder it is: one for all to share, the server's for scoring, or a site's for training."""
_OTHER_IMAGE = re.compile(r"\.(jp2|bmp|webp|gif|avif|heic|img|nc|np[yz])$", re.IGNORECASE)


def load_folder(
    path: Path,
    seed: int,
    *,
    holder: Holder = "everyone",
    schema: Schema | None = None,
    bands: Sequence[str] | None = None,
    side: int | None = None,
    nodata: float | None = None,
) -> Dataset:
    """List the tiles of a folder, an archive or a CSV's folder.

    With the server's `schema` they conform to it. Without, the statistics are left to be measured.
    """
    table = path.name if TABLE.search(path.name) and path.is_file() else None
    source = Source.at(path.parent if table else path)
    names = source.names()
    rows, layout, generated = label_tiles(source, names, table, schema.classes if schema else ())
    files = [row.file for row in rows]
    classes = schema.classes if schema else _spellings(x for row in rows for x in row.labels)
    labels = _encode(path, rows, classes, schema.multi_label if schema else None)
    splits, how = _split(np.array([row.split for row in rows]), labels, seed, holder)

    if schema and schema.tiles:
        kind = schema.tiles
        tiles = Tiles(source, schema.size, schema.bands, kind.pixel_type, kind.stored_bands, nodata)
        if kind.stored_bands == 3 and survey(source, files, None, side, nodata).stored_bands == 1:
            raise FedXError(f"The tiles in {path} have one band, and the server's have 3.")
    else:
        tiles = survey(source, files, bands, side, nodata)

    description = (
        f"{path}: {len(rows):,} tiles, {'multi' if labels.ndim == 2 else 'single'}-label, with "
        f"{layout}, read at {tiles.size[0]}x{tiles.size[1]}; {how} ({split_sizes(splits)})"
    )
    if unused := sorted(set(filter(IMAGE.search, names)) - {*files, *generated}):
        description += f"; {len(unused):,} images have no label and are UNUSED, such as {unused[0]}"
    if generated:
        description += f"; {len(generated):,} outputs of fedx are IGNORED, such as {generated[0]}"
    if unread := list(filter(_OTHER_IMAGE.search, names)):
        description += f"; {len(unread):,} images of other formats are UNUSED, such as {unread[0]}"
    if labels.ndim == 2 and (empty := np.count_nonzero(~labels.any(1))):
        description += f"; {empty:,} tiles are listed with none of the classes"
    spelt = {fold(name): name for name in _spellings(row.country for row in rows)}
    stored = StoredImages(tiles, files)
    images = ValidatedImages(stored, schema.mean, schema.std) if schema else stored
    return Dataset(
        *(images, labels, splits, classes),
        *((schema.mean, schema.std) if schema else ((), ())),
        description=description,
        bands=tiles.bands,
        countries=np.array([spelt[fold(row.country)] for row in rows], object),
        tiles=TileFormat(tiles.pixel_type, tiles.stored_bands),
        stored_size=tiles.stored_size,
    )


def _spellings(names: Iterable[str]) -> tuple[str, ...]:
    """Return each name in its commonest spelling, in alphabetical or, for numbers, rising order."""
    counts = Counter(names)
    best = {fold(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return tuple(best[key] for key in sorted(best, key=lambda k: k.zfill(20 * k.isdecimal())))


def _encode(
    path: Path, rows: list[Row], classes: tuple[str, ...], multi_label: bool | None
) -> NDArray[Any]:
    columns = {fold(name): column for column, name in enumerate(classes)}
    check_limit(path, len(rows) * len(classes), MAX_LABEL_MATRIX_CELLS, "pairs of tile and class")
    labels = np.zeros((len(rows), len(classes)), bool)
    for flags, row in zip(labels, rows, strict=True):
        if unknown := [label for label in row.labels if fold(label) not in columns]:
            raise FedXError(
                f"{row.file} in {path} has the class {unknown[0]}, and the server's classes are "
                f"{', '.join(classes)}. Rename it, or give the server examples of it."
            )
        flags[[columns[fold(label)] for label in row.labels]] = True
    counts = labels.sum(1)
    if multi_label is None and counts.min() == len(classes) > 1:
        raise FedXError(
            f"Every tile in {path} has all of the labels ({', '.join(classes)}). If they are 0s "
            "and 1s, give each class its own column."
        )
    if multi_label or (multi_label is None and counts.max() > 1):
        return labels
    if len(odd := np.flatnonzero(counts != 1)):
        raise FedXError(
            f"{rows[odd[0]].file} in {path} has {counts[odd[0]]} labels, and the run takes one."
        )
    return labels.nonzero()[1]


def _split(
    given: NDArray[np.str_], labels: NDArray[Any], seed: int, holder: Holder
) -> tuple[dict[str, Indices], str]:
    """Keep the splits that the user gave, and make the missing ones."""

    def divide(pool: Indices, ends: tuple[float, float]) -> dict[str, Indices]:
        parts = seeded_splits(labels[pool], seed, ends)
        return {split: pool[part] for split, part in parts.items()}

    val, test = np.flatnonzero(given == "val"), np.flatnonzero(given == "test")
    train = np.flatnonzero((given != "val") & (given != "test"))
    splits, made = {"train": train, "val": val, "test": test}, f"made with seed {seed}"
    if holder == "site" or (len(val) and len(test)):
        return splits, "the split as given"
    if not len(val) and not len(test):
        return divide(train, (0, 0.5) if holder == "server" else (0.6, 0.8)), f"a split {made}"
    if len(val) or holder == "server":
        halves = divide(np.union1d(val, test), (0, 0.5))
        return halves | {"train": train}, f"the held-out tiles in halves {made}"
    return divide(train, (0.8, 1)) | {"test": test}, f"a validation split {made}"
