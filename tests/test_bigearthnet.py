import json
import shutil
import time
import zipfile
from contextlib import suppress

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import safetensors
import safetensors.numpy
import tifffile
from local_grid import LocalGrid
from typer.testing import CliRunner

from fedx_flower.app.client import make_client_app
from fedx_flower.app.holdings import Holdings
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.cli import app
from fedx_flower.data.bigearthnet import load_bigearthnet
from fedx_flower.data.bigearthnet.nomenclature import BANDS, CLASSES, V1_CLASSES
from fedx_flower.errors import FedXError

TILE = "S2A_MSIL2A_2017{}13T101031_N9999_R022_T33UUP"


def unzipped(real_data, name, folder):
    with zipfile.ZipFile(real_data / f"BigEarthNet-{name}.zip") as archive:
        archive.extractall(folder)
    return next(folder.iterdir())


def patches(data):
    """Each patch's id, pixels and labels."""
    images = data.images[np.arange(len(data.labels))]
    for name, image, row in zip(data.images.names, images, data.labels, strict=True):
        yield name.rpartition("/")[2], image, {CLASSES[column] for column in np.flatnonzero(row)}


def official_labels(root, data):
    ids = [name.rpartition("/")[2] for name in data.images.names]
    rows = pq.read_table(root / "metadata.parquet", filters=[("patch_id", "in", ids)]).to_pylist()
    return {row["patch_id"]: set(row["labels"]) for row in rows}


@pytest.mark.parametrize("preset", ["bigearthnet", "bigearthnet-paper"])
def test_the_presets_select_the_published_counts_quickly(real_data, preset):
    began = time.process_time()
    settings = load_settings(preset, {"data.path": real_data / "BigEarthNet-v2-sample.zip"})
    data = Holdings(settings).listed
    assert time.process_time() - began < 5
    rows = [line.replace(",", "").split() for line in data.details[1:]]
    assert {row[0]: (int(row[3]), int(row[9])) for row in rows} == {
        "Austria": (5941, 1871),
        "Belgium": (1323, 32),
        "Finland": (14805, 8209),
        "Ireland": (7150, 4263),
        "Lithuania": (4206, 2151),
        "Portugal": (8037, 4220),
        "Serbia": (7180, 3248),
        "Switzerland": (1692, 2039),
        "All": (50334, 26033),
    }
    assert "PARTIAL, 5 of 102,397" in data.description


@pytest.mark.parametrize(("version", "count"), [("v1", 9), ("v2", 5)])
def test_geotiffs_equal_gdals_reading(real_data, tmp_path, version, count):
    root = unzipped(real_data, f"{version}-sample", tmp_path)
    data = load_bigearthnet(real_data / f"BigEarthNet-{version}-sample.zip", list(BANDS))
    assert len(data.labels) == count
    for patch, image, _ in patches(data):
        for place, band in enumerate(BANDS):
            with rasterio.open(next(root.rglob(f"{patch}_{band}.tif"))) as file:
                np.testing.assert_equal(image[..., place], file.read(1, out_shape=(120, 120)))
    labels = {patch: labels for patch, _, labels in patches(data)}
    if version == "v2":
        assert labels == official_labels(root, data)
    else:
        assert labels["S2A_MSIL2A_20170613T101031_0_45"] == {"Marine waters"}
        assert labels["S2A_MSIL2A_20170617T113321_4_55"] == {"Pastures"}
        assert labels["S2A_MSIL2A_20170617T113321_36_85"] == {"Arable land", "Pastures"}
        assert set(data.countries) == {"Austria", "Finland", "Ireland", "Portugal"}
        assert "1 left out for snow" in data.description


@pytest.mark.parametrize(("name", "count"), [("v2-LMDB-sample", 18), ("pool", 211)])
def test_the_database_equals_a_direct_reading(real_data, tmp_path, name, count):
    root = unzipped(real_data, name, tmp_path)
    data = load_bigearthnet(real_data / f"BigEarthNet-{name}.zip", ["b8a", "B4", "B01"])
    assert len(data.labels) == count
    assert {patch: labels for patch, _, labels in patches(data)} == official_labels(root, data)
    with lmdb.open(str(root / "BigEarthNet-V2-LMDB"), readonly=True) as db, db.begin() as reading:
        for patch, image, _ in patches(data):
            planes = safetensors.numpy.load(reading.get(patch.encode()))
            for place, (band, scale) in enumerate({"B8A": 2, "B04": 1, "B01": 6}.items()):
                assert (image[..., place] == np.kron(planes[band], np.ones((scale, scale)))).all()


def test_a_run_by_country_completes_on_the_pool(real_data, tmp_path):
    given = {"data.path": real_data / "BigEarthNet-pool.zip", "num-server-rounds": 1}
    given |= {"model.name": "resnet6", "prune.warmup": 0, "prune.rate": 0.5}
    settings = load_settings("bigearthnet-paper", given)
    grid = LocalGrid(make_client_app(lambda _context: settings), settings.clients)
    with suppress(FedXError):  # one round may end at chance, and still writes its summary
        Server(settings, tmp_path).run(grid)
    summary = json.loads((tmp_path / "summary.json").read_text())
    updates = [reply for reply in grid.received if reply.content.array_records]
    assert len(updates) == 8
    assert "accuracy" not in summary
    assert summary["params_kept"] <= 0.5 * summary["params_dense"]
    assert 0 < summary["map_macro"] < 1
    assert 0 < summary["map_micro"] < 1
    assert list(summary["per_class"]) == list(CLASSES)
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        about = json.loads(file.metadata()["fedx"])
    assert (about["multi_label"], about["size"], about["bands"][7]) == (True, [120, 120], "B8A")


def test_the_43_classes_cover_the_19():
    assert len(V1_CLASSES) == 43
    assert list(V1_CLASSES.values()).count(None) == 11
    assert set(V1_CLASSES.values()) == {*range(19), None}


@pytest.fixture
def small(tmp_path):
    """v2's layout. A patch's pixels are its number. Patch 3 has snow, 4 is not on disk."""
    root, rows = tmp_path / "BigEarthNet-S2", []
    for number, month in enumerate(["06", "08", "09", "07", "07"]):
        patch = f"{TILE.format(month)}_00_{number:02}"
        rows.append({"patch_id": patch, "labels": ["Pastures"], "split": "validation"})
        rows[-1] |= {"country": "Serbia" if number else "Austria"}
        rows[-1] |= {"contains_seasonal_snow": number == 3, "contains_cloud_or_shadow": False}
        if number < 4:
            (folder := root / TILE.format(month) / patch).mkdir(parents=True)
            for band, (side, _, _) in BANDS.items():
                tifffile.imwrite(
                    folder / f"{patch}_{band}.tif", np.full((side, side), number, "u2")
                )
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "metadata.parquet")
    return root


def numbers(data):
    return [int(image.max()) for _, image, _ in patches(data)]


def test_snow_is_left_out_and_filters_apply(small):
    shutil.copytree(small, small.parent / "Reference_Maps")
    assert numbers(load_bigearthnet(small.parent)) == [0, 1, 2]
    assert numbers(load_bigearthnet(small, seasons=["summer"])) == [0, 1]
    data = load_bigearthnet(small, countries=["serbia"], seasons=["summer"])
    assert numbers(data) == [1]
    assert "PARTIAL, 1 of 2 patches" in data.description
    assert numbers(load_bigearthnet(small, countries=["Kosovo"])) == []


@pytest.mark.parametrize("ending", ["gz", "zst"])
def test_the_tar_archive_is_read_as_downloaded(small, ending):
    tar = shutil.make_archive(small, "tar", small.parent, small.name)
    with pa.input_stream(tar) as plain, pa.output_stream(f"{tar}.{ending}") as packed:
        packed.write(plain.read())
    archive = small.with_suffix(f".tar.{ending}")
    assert numbers(load_bigearthnet(archive)) == [0, 1, 2]
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(FedXError, match="Cannot unpack"):
        load_bigearthnet(archive)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: (s.parent / "metadata.parquet").unlink(), "needs metadata.parquet"),
        (lambda s: (s.parent / "metadata.parquet").write_text("?"), "Cannot read .*parquet"),
        (lambda s: pq.write_table(pa.table({"a": [1]}), s.parent / "metadata.parquet"), "patch_id"),
        (lambda s: next(s.rglob("*_01_B05.tif")).unlink(), "00_01_B05.tif"),
        (lambda s: next(s.rglob("*_01_B05.tif")).write_bytes(b"II*"), "00_01_B05.tif"),
        (lambda s: shutil.copytree(s / TILE.format("06"), s / "copy"), "holds both"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_bad_data_is_named(small, spoil, message):
    spoil(small)
    with pytest.raises(FedXError, match=message):
        numbers(load_bigearthnet(small))


def test_half_a_database_is_said_to_be_partial(real_data, tmp_path):
    root = unzipped(real_data, "v2-LMDB-sample", tmp_path)
    with next(root.rglob("data.mdb")).open("r+b") as file:
        file.truncate(3_000_000)
    result = CliRunner().invoke(app, ["data", "check", str(root)])
    assert result.exit_code == 1
    assert "PARTIAL: 3,000,000 of" in result.output
