"""Oversized input data is refused by name and limit, before it is read or decoded."""

import bz2
import os
import shutil
import struct
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image
from tile_files import write_class_directories

from fedx_flower.data.bigearthnet import metadata
from fedx_flower.data.bigearthnet.patches import Database, LabelFiles
from fedx_flower.data.eurosat import load_eurosat
from fedx_flower.data.folder import load_folder
from fedx_flower.data.schema import Schema
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")


@pytest.fixture
def tiles(tmp_path):
    return write_class_directories(tmp_path / "tiles")


def write_sparse_file(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)


def read_all_tiles(path):
    data = load_folder(path, 0)
    return data.images[np.arange(len(data.labels))]


def assert_refused_in_bounded_memory(path, pattern):
    tracemalloc.start()
    try:
        with pytest.raises(FedXError, match=pattern):
            read_all_tiles(path)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


def write_png_with_huge_header(path):
    Image.new("L", (8, 8)).save(path, "PNG")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_tiff_with_huge_tags(path, names):
    tifffile.imwrite(path, np.ones((16, 16), "uint8"), tile=(16, 16), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in names:
            tiff.pages[0].tags[name].overwrite(60_000)


@pytest.mark.parametrize(
    ("write", "pattern"),
    [
        (lambda path: write_sparse_file(path, 3 * 2**30, b"II*\0"), "limit is 419,430,400"),
        (write_png_with_huge_header, "over 50,000,000 values"),
        (lambda p: write_tiff_with_huge_tags(p, ["ImageWidth", "ImageLength"]), "over 50,000,000"),
        (lambda p: write_tiff_with_huge_tags(p, ["TileWidth", "TileLength"]), "over 50,000,000"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_an_oversized_tile_is_refused(tiles, write, pattern):
    write(tiles / "crop/huge.tif")
    assert_refused_in_bounded_memory(tiles, rf"crop/huge\.tif.*{pattern}")


def test_the_limit_is_named_if_all_tiles_exceed_it(tmp_path):
    (tmp_path / "crop").mkdir()
    tifffile.imwrite(tmp_path / "crop/deep.tif", np.ones((5000, 2, 2), "uint8"))
    assert_refused_in_bounded_memory(tmp_path, r"deep\.tif.*5,000 bands.*limit is 4,096")


@pytest.mark.parametrize("name", ["crop/huge.tif", "labels.csv"])
def test_an_oversized_archive_member_is_refused_by_its_header(tiles, cache, name):
    zip_path = Path(shutil.make_archive(tiles, "zip", tiles))
    with zipfile.ZipFile(zip_path, "a") as archive:
        archive.writestr(name, "file,label")
        archive.getinfo(name).file_size = 2 * 10**9
    (member := tarfile.TarInfo(name)).size = 2 * 10**9
    (tar_path := tiles.with_suffix(".tar")).write_bytes(member.tobuf())
    for path in zip_path, tar_path:
        assert_refused_in_bounded_memory(path, f"{name}.*2,000,000,000 bytes, and the limit is")
    assert not list(cache.rglob("draft"))


def test_an_oversized_table_is_refused_unless_it_is_unrelated(tiles):
    write_sparse_file(tiles / "weather.csv", 2**31, b"time,rain\n")
    assert len(read_all_tiles(tiles)) == 10
    write_sparse_file(tiles / "truth.csv", 2**31, b"file,label\n")
    assert_refused_in_bounded_memory(tiles, r"truth\.csv is too large.*134,217,728")


@pytest.mark.parametrize(
    ("make_rows", "pattern"),
    [
        (lambda: "\n" + "a,b\n" * 2_000_000, "lines, and the limit is 2,000,000"),
        (lambda: ",x" * 10_000 + "\na,b" * 4000, "cells, and the limit is 32,000,000"),
        (lambda: "".join(f"\n00,{n}" for n in range(10_001)), "labels, and the limit is 10,000"),
    ],
)
def test_a_table_with_too_many_rows_cells_or_labels_is_refused(tiles, make_rows, pattern):
    (tiles / "labels.csv").write_text(f"file,label{make_rows()}")
    assert_refused_in_bounded_memory(tiles, rf"labels\.csv is too large.*{pattern}")


def test_oversized_split_lists_are_refused(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "Forest_1.jpg")
    for split in "train", "val", "test":
        write_sparse_file(tmp_path / f"eurosat-{split}.txt", 2**31)
        write_sparse_file(tmp_path / f"{split}.csv", 2**26)
    with pytest.raises(FedXError, match=r"eurosat-train\.txt is too large.*33,554,432"):
        load_eurosat(tmp_path, 0)
    with pytest.raises(FedXError, match=r"train\.csv is too large.*33,554,432"):
        metadata.read_v1(source := Source.at(tmp_path), source.names())


def test_compressed_metadata_is_limited_by_its_uncompressed_size(tmp_path, monkeypatch):
    source = Source.at(tmp_path)
    pq.write_table(pa.table({"patch_id": pa.repeat(1, 2_000_001)}), tmp_path / "metadata.parquet")
    with pytest.raises(FedXError, match=r"metadata\.parquet is too large: it has 2,000,001 rows"):
        metadata.read_v2(source, source.names())
    monkeypatch.setattr(metadata, "MAX_TABLE_BYTES", 1000)
    for split in "train", "val", "test":
        (tmp_path / f"{split}.csv").write_text(f"S2{split}")
    (tmp_path / "s1_s2_name_country_season.csv.bz2").write_bytes(bz2.compress(bytes(1001)))
    with pytest.raises(FedXError, match=r"\.bz2 is over the limit of 1,000 uncompressed"):
        metadata.read_v1(source, source.names())


def test_an_oversized_lmdb_value_is_refused(tmp_path):
    with lmdb.open(str(tmp_path), map_size=2**26) as database, database.begin(write=True) as writer:
        writer.put(b"S2A", bytes(2**24 + 1))
    with pytest.raises(FedXError, match=r"data\.mdb is too large.*16,777,216"):
        Database(Source.at(tmp_path), ("B02",)).read("S2A")


@pytest.mark.parametrize(
    ("unit", "count", "pattern"), [("[", 100_000, "nested too deeply"), (" ", 2**23, "too large")]
)
def test_deep_or_huge_json_is_refused(tmp_path, unit, count, pattern):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/p_labels_metadata.json").write_text(unit * count)
    with pytest.raises(FedXError, match=rf"p_labels_metadata\.json is {pattern}"):
        LabelFiles(Source.at(tmp_path)).read("p")
    with pytest.raises(FedXError, match=f"description of the data is {pattern}"):
        Schema.parse(unit * count)


def test_a_schema_with_a_huge_tile_size_is_refused():
    schema = Schema(
        classes=("a", "b"), multi_label=False, bands=("x",), size=(10**5, 10**5), mean=[0], std=[1]
    )
    with pytest.raises(FedXError, match="values in a tile, and the limit is 50,000,000"):
        Schema.parse(schema.model_dump_json())
