"""Which of a folder's tiles has which labels: from a CSV, or else from the class folders."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from fedx_flower.data.folder.generated import is_generated_file
from fedx_flower.data.folder.paths import IMAGE, Finder, folder_of
from fedx_flower.data.folder.table import (
    HEAD_BYTES,
    SPLIT_NAMES,
    NoHeaderError,
    Row,
    is_generated_table,
    parse_head,
    read_table,
)
from fedx_flower.data.limits import MAX_CLASSES, MAX_TABLE_BYTES, LimitError, check_limit
from fedx_flower.data.names import fold
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

TABLE = re.compile(r"\.[ct]sv$", re.IGNORECASE)


_GENERATED_TABLE_HINT = (
    "is an output of fedx, not a label table. To train on reviewed predictions, delete their p_ "
    "columns."
)


def label_tiles(
    source: Source, names: list[str], table: str | None, classes: Collection[str]
) -> tuple[list[Row], str, list[str]]:
    """Label the tiles among `names`, ignoring this product's own outputs.

    Returns:
        A row for each labelled tile, in order of file name; where the labels were; and the names
        of the ignored outputs.
    """
    generated = {name for name in names if is_generated_file(source, name)}
    if table in generated:
        raise FedXError(f"{source.path / str(table)} {_GENERATED_TABLE_HINT}")
    inputs = [name for name in names if name not in generated]
    ignored_tables = sorted(filter(TABLE.search, generated))
    rows, layout = _label_inputs(source, inputs, table, classes, ignored_tables)
    return rows, layout, sorted(generated)


def _label_inputs(
    source: Source,
    names: list[str],
    table: str | None,
    classes: Collection[str],
    ignored_tables: list[str],
) -> tuple[list[Row], str]:
    images = [name for name in names if IMAGE.search(name)]
    if not images and not table:
        raise FedXError(f"{source.path} holds no JPEG, PNG or TIFF files.")
    finder = Finder(source, images)
    tables, passed_over = _read_tables(source, names, table, images, finder, classes)
    asides = "".join(f" ({why[:-1]})" for why in passed_over)
    if not tables:
        rows = _by_folder(source, images, classes)
        folders = {fold(row.labels[0]) for row in rows} - SPLIT_NAMES.keys()
        if len(folders) > 1 or folders & set(map(fold, classes)) or (folders and not passed_over):
            _check_class_count(source.path, rows)
            return rows, f"class folders{asides}"
        if file := source.companion([], r"labels\.csv"):
            if is_generated_table((content := file.read_bytes())[:HEAD_BYTES]):
                ignored_tables = [*ignored_tables, str(file)]
            else:
                rows = read_table(file.name, content, classes)
                tables[file.name] = [r._replace(file=finder.find(r.file, file.name)) for r in rows]
    if not any(tables.values()):
        advice = (
            "Sort the tiles into a folder for each class, or list them in a labels.csv with the "
            "columns file and labels."
        )
        passed_over += [f"{name} {_GENERATED_TABLE_HINT}" for name in ignored_tables]
        raise FedXError(f"{source.path} has no labels. {' '.join(passed_over) or advice}")
    return _merge(tables), f"labels in {', '.join(tables)}{asides}"


def _read_tables(
    source: Source,
    names: list[str],
    table: str | None,
    images: list[str],
    finder: Finder,
    classes: Collection[str],
) -> tuple[dict[str, list[Row]], list[str]]:
    """Read the table asked for, or labels.csv, or else those above the tiles that hold labels.

    Also return why each of the others was passed over.
    """
    tables, passed_over = {}, []
    named = [table] if table else [n for n in names if TABLE.search(n) and _stem(n) == "labels"]
    # Beside class folders, a table of 0s and 1s is more likely notes than labels.
    in_folders = sum(not _split_of(folder) for folder in set(map(folder_of, images))) > 1
    for name in named or _tables_above(names, images):
        flags = bool(named) or not in_folders or "label" in fold(name) or bool(_table_split(name))
        try:
            rows = read_table(name, source.read(name, MAX_TABLE_BYTES), classes, flags=flags)
        except LimitError as error:
            with source.open(name) as file:
                if named or parse_head(file.read(HEAD_BYTES))[0]:
                    raise
            passed_over.append(str(error))
            continue
        except NoHeaderError as error:
            if named:
                raise
            passed_over.append(str(error))
            continue
        rows = [row._replace(file=finder.find(row.file, name)) for row in rows]
        if named or not {row.file for row in rows}.isdisjoint(images):
            tables[name] = rows
        else:
            passed_over.append(f"{name} names none of the images.")
    if len(tables) > 1 and not all(map(_table_split, tables)):
        raise FedXError(f"{source.path} has labels in {', '.join(tables)}. Set data.path to one.")
    return tables, passed_over


def _tables_above(names: list[str], images: list[str]) -> list[str]:
    shared = posixpath.commonpath(images) + "/"
    return [name for name in names if TABLE.search(name) and shared.startswith(folder_of(name))]


def _split_of(file: str) -> str:
    """Return the split that one of a file's folders is named after."""
    splits = (SPLIT_NAMES.get(fold(part)) for part in file.split("/")[:-1])
    return next(filter(None, splits), "")


def _table_split(name: str) -> str:
    """Return the split of a table such as `train_labels.csv` or `test/labels.csv`."""
    splits = {SPLIT_NAMES.get(word) for word in re.findall("[a-z]+", _stem(name))} - {None}
    return str(splits.pop()) if len(splits) == 1 else _split_of(name)


def _check_class_count(subject: object, rows: Iterable[Row]) -> None:
    labels = {label for row in rows for label in row.labels}
    check_limit(subject, len(set(map(fold, labels))), MAX_CLASSES, "distinct labels")


def _merge(tables: dict[str, list[Row]]) -> list[Row]:
    """Add up the rows of each file."""
    _check_class_count(", ".join(tables), (row for rows in tables.values() for row in rows))
    tiles: dict[str, Row] = {}
    for table, rows in tables.items():
        for row in rows:
            file = row.file
            split = row.split or _table_split(table) or _split_of(file)
            other = tiles.get(file, Row(file, (), split, row.country))
            if (other.split, fold(other.country)) != (split, fold(row.country)):
                raise FedXError(f"{table} gives {file} a second split or country.")
            tiles[file] = other._replace(labels=tuple(dict.fromkeys(other.labels + row.labels)))
    return sorted(tiles.values())


def _by_folder(source: Source, images: list[str], classes: Collection[str]) -> list[Row]:
    paths = {image: image.split("/") for image in images}
    meaningful = {*SPLIT_NAMES, *map(fold, classes)}
    while len(tops := {parts[0] for parts in paths.values() if len(parts) > 1}) == 1:
        if fold(tops.pop()) in meaningful or max(map(len, paths.values())) < 3:
            break
        paths = {image: parts[1:] for image, parts in paths.items()}  # a folder around them all

    if any(len(parts) > 2 and fold(parts[0]) in SPLIT_NAMES for parts in paths.values()):
        paths = {image: p[1:] for image, p in paths.items() if p and fold(p[0]) in SPLIT_NAMES}
    paths = {
        image: parts
        for image, parts in paths.items()
        if len(parts) > 1 and fold(parts[0]) not in ("unlabeled", "unlabelled")
    }
    if not classes and all(len(parts) > 2 for parts in paths.values()):
        inner = Counter(second for _, second in {tuple(parts[:2]) for parts in paths.values()})
        if shared := [name for name in inner if inner[name] > 1 and fold(name) not in SPLIT_NAMES]:
            raise FedXError(
                f"Several folders in {source.path} have a folder {shared[0]}, so it is unclear "
                "which are the classes. Use data.sites for sites' folders, or a labels.csv."
            )
    return [Row(image, (parts[0],), _split_of(image)) for image, parts in paths.items()]


def _stem(name: str) -> str:
    return fold(PurePosixPath(name).stem)
