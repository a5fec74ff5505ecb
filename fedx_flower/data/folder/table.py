"""A CSV of labels, as spreadsheets and scripts write it."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from fedx_flower.data.folder.cells import NOT_AVAILABLE, splitter
from fedx_flower.data.limits import MAX_TABLE_CELLS, MAX_TABLE_ROWS, LimitError, check_limit
from fedx_flower.data.names import fold
from fedx_flower.errors import FedXError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Column titles without case, spaces or punctuation, the likeliest first.
_FILE = "filepath imagepath path filename file imagename imagefile image tile imageid name id"
_LABELS = "classnames? labelnames? labels? class(es)? categor(y|ies) tags?"
_SPLIT, _COUNTRY = "split subset set isvalid", "country site"
_HEADER_WITHIN = 100
HEAD_BYTES = 2**16
"""The start of a file that tells which kind of table it is."""
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}


class Row(NamedTuple):
    file: str
    labels: tuple[str, ...]
    split: str = ""
    country: str = ""


class NoHeaderError(FedXError):
    """The file may be some other table."""


def read_table(
    name: str, data: bytes, classes: Collection[str] = (), *, flags: bool = True
) -> list[Row]:
    """Return the rows that have been labelled.

    Args:
        classes: A cell that is one of these is never taken apart.
        flags: Whether columns of 0s and 1s may be the labels.
    """
    check_limit(name, max(map(data.count, b"\r\n")), MAX_TABLE_ROWS, "lines")
    check_limit(name, max(map(data.count, b",;\t|")), MAX_TABLE_CELLS, "separators")
    try:
        titles, lines = _header_and_lines(name, data.decode("utf-8-sig"))
    except (UnicodeDecodeError, csv.Error) as error:
        raise NoHeaderError(f"Cannot read {name}: {error}. Save it as CSV in UTF-8.") from None
    file, split, country = (_columns(titles, kind)[:1] for kind in (_FILE, _SPLIT, _COUNTRY))
    split = split or _split_column(titles, lines)
    labelled, flagged = _columns(titles, _LABELS), []
    if labelled[1:] and all(fold(line[i]) in _FLAGS for line in lines.values() for i in labelled):
        labelled, flagged = [], labelled  # class_1, class_2, ...
    elif not labelled and not flags:
        raise NoHeaderError(f"{name} has no column titled label or labels.")
    elif not labelled:
        flagged = _flag_columns(name, titles, lines, file + split + country)
    cells = {}
    for number, line in lines.items():
        # Several labels without quotes around them spill into further cells.
        spilt = list(filter(None, line[len(titles) :]))
        if spilt and len(titles) - 1 not in labelled:
            raise FedXError(f"{name}, line {number}: there are more cells than column titles.")
        cells[number] = [*(line[column] for column in labelled), *spilt]
        if any("\n" in cell for cell in (line[file[0]], *cells[number])):
            raise FedXError(f"{name}: a quote is not closed, and runs on to line {number}.")
    title = titles[labelled[0]] if labelled else ""
    take_apart = cache(splitter({cell for row in cells.values() for cell in row}, classes, title))
    marks_validation = split and _columns([titles[split[0]]], "isvalid")

    rows = []
    for number, line in lines.items():
        path, part, place = (line[column[0]] if column else "" for column in (file, split, country))
        if not path:
            raise FedXError(f"{name}, line {number}: no file is named.")
        if marks_validation:
            part = {True: "val", False: "train", None: part}[_FLAGS.get(fold(part))]
        if part and fold(part) not in SPLIT_NAMES:
            raise FedXError(f"{name}, line {number}: {part!r} is not train, val or test.")
        labels = [label for cell in cells[number] for label in take_apart(cell)]
        if len(labels) > len(set(labels)) and set(labels) <= {"0", "1"}:
            raise FedXError(f"{name}, line {number}: give each class its own column of 0s and 1s.")
        given, labels = labels, [label for label in labels if fold(label) not in NOT_AVAILABLE]
        if given and not labels:
            continue
        labels += [titles[column] for column in flagged if _FLAGS[fold(line[column])]]
        rows.append(Row(path, tuple(labels), SPLIT_NAMES.get(fold(part), ""), place))
    return rows


def is_generated_table(head: bytes) -> bool:
    """Return whether `head` starts a table of `fedx predict` or `fedx compare`, even if resaved."""
    titles, lines = parse_head(head)
    if {"params_kept", "bytes_dense"} <= set(titles):
        return True
    # The user's own table may have p_ columns too. It differs by a split column, by the titles of
    # both its files and its labels, or by labels that no p_ column is named after.
    classes = {_normalise_label(title[2:]) for title in titles if re.match("[pP][_ ]", title)}
    if len(classes) < 2 or not (columns := _columns(titles, _LABELS)):
        return False
    if _columns(titles, _SPLIT) or not _columns(titles, "file labels?"):
        return False
    cells = {line[columns[0]] for line in lines.values()} - {""}
    labels = {_normalise_label(label) for cell in cells for label in [cell, *cell.split(";")]}
    return not labels or not classes.isdisjoint(labels)


def parse_head(head: bytes) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header and rows in the start of a file. Both are empty if it has no header."""
    try:
        return _header_and_lines("", head.decode("utf-8-sig", errors="replace"))
    except (NoHeaderError, LimitError, csv.Error):
        return [], {}


def _normalise_label(label: str) -> str:
    """Undo the apostrophe that keeps a label text, and the zeros that a spreadsheet drops."""
    return fold(label).lstrip("'0")


def _header_and_lines(name: str, text: str) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header, and the rows below it by line. A title may stand above it."""
    for with_labels, delimiter in product([True, False], ",;\t"):
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        for _, titles in islice(rows, _HEADER_WITHIN):
            others = _columns(titles, _LABELS) if with_labels else sum(map(bool, titles)) > 1
            if others and _columns(titles, _FILE):
                while not titles[-1]:
                    titles.pop()
                lines = {number: row for number, row in rows if any(row)}
                check_limit(name, len(lines) * len(titles), MAX_TABLE_CELLS, "cells")
                for row in lines.values():
                    row.extend([""] * (len(titles) - len(row)))
                return titles, lines
    raise NoHeaderError(
        f"{name} has no header. It needs a column titled file, and one titled label or labels."
    )


def _columns(titles: Sequence[str], patterns: str) -> list[int]:
    """Find the columns of the first pattern that fits any. `label1` and `label2` both do."""
    plain = [re.sub(r"[\W_]|\d+$", "", title.casefold()) for title in titles]
    for pattern in patterns.split():
        if found := [i for i, title in enumerate(plain) if re.fullmatch(pattern, title)]:
            return found
    return []


def _split_column(titles: list[str], lines: dict[int, list[str]]) -> list[int]:
    """Find a column, of any title, that holds nothing but names of splits."""
    for column in range(len(titles)):
        values = {fold(line[column]) for line in lines.values()} - {""}
        if values and values <= SPLIT_NAMES.keys() and column not in _columns(titles, _LABELS):
            return [column]
    return []


def _flag_columns(
    name: str, titles: list[str], lines: dict[int, list[str]], taken: list[int]
) -> list[int]:
    """Without a column of labels, every other column is a class, of 0s and 1s."""
    columns = [i for i, title in enumerate(titles) if title and i not in taken]
    for number, line in lines.items():
        if odd := [titles[i] for i in columns if fold(line[i]) not in _FLAGS]:
            raise NoHeaderError(
                f"{name} has no column titled label or labels, and in line {number} the column "
                f"{odd[0]} holds neither 0 nor 1."
            )
    return columns
