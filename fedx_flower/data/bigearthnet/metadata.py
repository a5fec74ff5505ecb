"""BigEarthNet's official lists, as an Arrow table: patch, split, country and (in v2) labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.bigearthnet.nomenclature import CLASSES
from fedx_flower.data.dataset import SPLITS
from fedx_flower.data.extras import require
from fedx_flower.data.limits import (
    MAX_PARQUET_UNCOMPRESSED_BYTES,
    MAX_SPLIT_LIST_BYTES,
    MAX_TABLE_BYTES,
    MAX_TABLE_CELLS,
    MAX_TABLE_ROWS,
    LimitError,
    check_limit,
)
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError
from fedx_flower.parsing import read_text

Table = Any
V1_PATCHES, V2_PATCHES = 519_284, 480_038
"""Without snow and cloud."""
_MONTHS = {"spring": "03 04 05", "summer": "06 07 08", "autumn": "09 10 11", "winter": "12 01 02"}
_V2_FLAGS = ["contains_seasonal_snow", "contains_cloud_or_shadow"]
_V1_LEFT_OUT = ("seasonal_snow", "cloud_and_shadow", "no_19_class_targets")
_V1_COUNTRIES = "s1_s2_name_country_season.csv"


def read_v2(source: Source, names: list[str]) -> Table:
    pc = require("pyarrow.compute")
    file = _needed(source, names, r"metadata\.parquet", "metadata.parquet, with the labels")
    table = _parquet(file, ["patch_id", "split", "country", "labels", *_V2_FLAGS])
    with _reading(file):
        table = table.filter(~pc.field(_V2_FLAGS[0]) & ~pc.field(_V2_FLAGS[1]))
        splits = pc.replace_substring(table["split"], "validation", "val")
    if odd := set(splits.unique().to_pylist()) - set(SPLITS):
        raise FedXError(f"{file} has the unknown split {odd.pop()!r}.")
    table = table.select(["patch_id", "country", "labels"]).append_column("split", splits)
    return _each_once(table.rename_columns({"patch_id": "patch"}), file)


def read_v1(source: Source, names: list[str]) -> Table:
    pa = require("pyarrow")
    parts = []
    for split in SPLITS:
        what = f"{split}.csv, one of v1's official split lists"
        file = _needed(source, names, rf"(bigearthnet-)?{split}\.csv", what)
        patches = _listed(file)
        parts.append(pa.table({"patch": patches, "split": pa.repeat(split, len(patches))}))
    table = _each_once(pa.concat_tables(parts), file.parent)
    for reason in _V1_LEFT_OUT:
        if left_out := source.companion(names, rf"patches_with_{reason}\.csv"):
            table = table.filter(~_is_in("patch", _listed(left_out)))
    if countries := source.companion(names, rf"{_V1_COUNTRIES}(\.bz2)?"):
        pairs = _read_csv(countries, ["s2_name", "country"])
    elif countries := source.companion(names, r"metadata\.parquet"):
        pairs = _parquet(countries, ["s2v1_name", "country"])
    else:
        return table.append_column("country", pa.nulls(len(table), pa.string()))
    places = require("pyarrow.compute").index_in(table["patch"], pairs[0].cast(pa.string()))
    return table.append_column("country", pairs[1].take(places))


def select(table: Table, countries: Sequence[str], seasons: Sequence[str] | None) -> Table:
    if countries:
        if table["country"].null_count == len(table):
            raise FedXError(
                f"v1's files name no country. Put {_V1_COUNTRIES}.bz2 (from bigearthnet-common) "
                "or v2's metadata.parquet beside the patches."
            )
        table = table.filter(_is_in("country", countries))
    if seasons:
        months = "|".join(month for season in seasons for month in _MONTHS[season].split())
        dated = require("pyarrow.compute").match_substring_regex
        table = table.filter(dated(table["patch"], rf"^S2._MSIL2A_\d{{4}}({months})"))
    return table


def among(table: Table, patches: Sequence[str]) -> Table:
    return table.filter(_is_in("patch", patches))


def label_rows(table: Table) -> NDArray[np.bool_]:
    pa, pc = require("pyarrow"), require("pyarrow.compute")
    lists = table["labels"].combine_chunks()
    names = lists.flatten().cast(pa.string())
    columns = pc.index_in(names, pa.array(CLASSES))
    if columns.null_count:
        odd = names.filter(columns.is_null())[0].as_py()
        raise FedXError(f"metadata.parquet has the label {odd!r}, which is none of the 19.")
    rows = np.zeros((len(table), len(CLASSES)), bool)
    rows[pc.list_parent_indices(lists).to_numpy(), columns.to_numpy()] = True
    return rows


def countries_of(table: Table) -> NDArray[np.object_]:
    """Return each patch's country, or an empty text."""
    coded = table["country"].fill_null("").combine_chunks().dictionary_encode()
    return np.asarray(np.array(coded.dictionary.to_pylist(), object)[coded.indices.to_numpy()])


def tally(table: Table) -> Counter[tuple[str, str]]:
    """Count the patches of each country and split."""
    rows = table.group_by(["country", "split"]).aggregate([([], "count_all")]).to_pylist()
    return Counter({(row["country"] or "", row["split"]): row["count_all"] for row in rows})


def _needed(source: Source, names: list[str], pattern: str, what: str) -> Path:
    if file := source.companion(names, pattern):
        return file
    raise FedXError(f"BigEarthNet needs {what}. Put it in {source.path} or beside it.")


def _parquet(file: Path, columns: list[str]) -> Table:
    with _reading(file):
        parquet = require("pyarrow.parquet").ParquetFile(file)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        check_limit(file, parquet.metadata.num_rows, MAX_TABLE_ROWS, "rows")
        check_limit(file, sum(chunk.num_values for chunk in chunks), MAX_TABLE_CELLS, "values")
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        check_limit(file, size, MAX_PARQUET_UNCOMPRESSED_BYTES, "uncompressed bytes")
        return parquet.read(columns).select(columns)


def _read_csv(file: Path, columns: list[str]) -> Table:
    """Read a CSV file, which may be compressed."""
    pa = require("pyarrow")
    with _reading(file), pa.input_stream(file) as stream:
        if len(content := stream.read_buffer(MAX_TABLE_BYTES + 1)) > MAX_TABLE_BYTES:
            raise LimitError(f"{file} is over the limit of {MAX_TABLE_BYTES:,} uncompressed bytes.")
        return require("pyarrow.csv").read_csv(pa.BufferReader(content)).select(columns)


def _listed(file: Path) -> Any:
    """Read the first field of each line."""
    pa = require("pyarrow")
    fields = (line.partition(",")[0] for line in read_text(file, MAX_SPLIT_LIST_BYTES).split())
    return pa.array([field for field in fields if field.startswith("S2")], pa.string())


def _is_in(column: str, values: Any) -> Any:
    pa = require("pyarrow")
    return require("pyarrow.compute").field(column).isin(pa.array(values, pa.string()))


def _each_once(table: Table, where: Path) -> Table:
    if repeats := len(table) - len(table["patch"].unique()):
        raise FedXError(f"{repeats:,} patches are listed twice in {where}.")
    return table


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, require("pyarrow").ArrowException) as error:
        raise FedXError(f"Cannot read {file}: {error}") from error
