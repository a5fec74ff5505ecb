"""Undeclared fill values, saturation and outliers in tiles."""

import io
import zipfile

import numpy as np
import pytest
import tifffile
import torch
from local_grid import LocalGrid
from PIL import Image
from safetensors.numpy import load_file
from typer.testing import CliRunner

from fedx_flower.app import client
from fedx_flower.app.holdings import Holdings
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.cli import app
from fedx_flower.data import eurosat, validated
from fedx_flower.data.bigearthnet import load_bigearthnet
from fedx_flower.data.bigearthnet.nomenclature import BANDS
from fedx_flower.data.folder import load_folder
from fedx_flower.data.folder.statistics import measured
from fedx_flower.data.outliers import find_invalid_values
from fedx_flower.data.validated import get_value_warnings
from fedx_flower.errors import FedXError
from fedx_flower.training.batches import batches

REFLECTANCES = {"crop": (0.12, 0.4), "sea": (0.03, 0.01), "town": (0.2, 0.25)}
FULL_SCALES = {"uint8": 255, "uint16": 10_000, "int16": 10_000, "int32": 10_000}
STRIP, PIXEL, ONE_BAND, WHOLE_TILE = np.s_[:, :3], np.s_[5, 7, 0], np.s_[:4, :, 1], np.s_[:]


def write_tile(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")


def write_tiles(root, dtype="float32", tile_count=10, reflectances=REFLECTANCES, seed=0):
    rng = np.random.default_rng(seed)
    for name, reflectance in reflectances.items():
        for index in range(tile_count):
            pixels = rng.uniform(0.8, 1.2, (12, 12, 2)) * reflectance * FULL_SCALES.get(dtype, 1)
            write_tile(root / name / f"{index}.tif", pixels.astype(dtype))
    return root


def overwrite_region(path, region, value):
    pixels = tifffile.imread(path)
    pixels[region] = value
    write_tile(path, pixels)


def load_measured(root, **options):
    data = load_folder(root, 0, **options)
    return measured(data, get_all_indices(data))


def get_all_indices(data):
    return np.arange(len(data.labels))


def get_model_inputs(data):
    return next(batches(data, get_all_indices(data), 1000, torch.device("cpu")))[0]


def load_site_settings(root, overrides=None):
    given = {"data.name": "folder", "data.path": root / "server", "data.partition": "site"}
    given |= {"data.sites": [root / "site"], "clients": 1, "num-server-rounds": 1}
    return load_settings("demo", given | {"method": "fedavg"} | (overrides or {}))


@pytest.mark.parametrize("region", [STRIP, PIXEL, ONE_BAND, WHOLE_TILE])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("float32", value) for value in (-999, -1234.5, 255, np.inf, 3.4e38, 1e20)),
        *(("int16", value) for value in (-999, -9999, -32768, 32767)),
        ("float64", -1.7e308),
        ("uint16", 65535),
        ("int32", 7_000_000),
    ],
)
def test_an_undeclared_fill_value_gives_the_result_of_a_declared_one(
    tmp_path, dtype, value, region
):
    names = ["crop/3.tif", "sea/0.tif", "sea/5.tif"]
    write_tiles(tmp_path, dtype, tile_count=6)
    for name in names:
        overwrite_region(tmp_path / name, region, value)
    data, expected = load_measured(tmp_path), load_measured(tmp_path, nodata=value)
    assert (data.mean, data.std) == (expected.mean, expected.std)
    assert get_model_inputs(data).equal(get_model_inputs(expected))
    assert [line.split()[0] for line in get_value_warnings(data, get_all_indices(data))] == names
    assert not get_value_warnings(expected, get_all_indices(data))


@pytest.mark.parametrize(("dtype", "value"), [("int16", -999), ("uint16", 65535), ("uint16", 9999)])
def test_a_fill_border_in_every_tile_is_masked_before_resampling(tmp_path, dtype, value):
    for path in write_tiles(tmp_path, dtype).rglob("*.tif"):
        overwrite_region(path, STRIP, value)
    data, expected = load_measured(tmp_path, side=7), load_measured(tmp_path, side=7, nodata=value)
    assert get_model_inputs(data).equal(get_model_inputs(expected))


@pytest.mark.parametrize(("full_scale", "factor"), [(1, 100), (1, 10_000), (10_000, 1e-4)])
def test_tiles_in_other_units_are_left_out(tmp_path, full_scale, factor):
    scaled = {name: np.multiply(values, full_scale) for name, values in REFLECTANCES.items()}
    expected = load_measured(write_tiles(tmp_path / "clean", reflectances=scaled))
    root = write_tiles(tmp_path / "mixed", reflectances=scaled)
    for name in "crop/0", "crop/1", "crop/2", "town/0", "town/1":
        write_tile(root / f"{name}-scaled.tif", tifffile.imread(root / f"{name}.tif") * factor)
    data = load_measured(root)
    assert (data.mean, data.std) == (expected.mean, expected.std)
    assert get_model_inputs(data).equal(get_model_inputs(expected))


def assert_unchanged_by_validation(data):
    indices = get_all_indices(data)
    assert get_value_warnings(data, indices) == []
    np.testing.assert_array_equal(data.images[indices], data.images.stored[indices], strict=True)


def assert_statistics_include_all_values(root):
    data = load_measured(root)
    assert_unchanged_by_validation(data)
    pixels = data.images[get_all_indices(data)].astype(float)
    assert data.mean == pytest.approx(pixels.mean((0, 1, 2)), rel=1e-5)
    assert data.std == pytest.approx(pixels.std((0, 1, 2)), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "uint16"])
@pytest.mark.parametrize(("directory", "tile_count"), [("snow", 2), ("sea/cloudy", 8)])
def test_a_rare_bright_class_or_frequent_cloud_is_valid(tmp_path, dtype, directory, tile_count):
    write_tiles(tmp_path, dtype, 20, {"sea": (0.03, 0.01), "lake": (0.035, 0.012)})
    write_tiles(tmp_path, dtype, tile_count, {directory: (0.8, 0.75)})
    assert_statistics_include_all_values(tmp_path)


def test_a_heavy_tailed_band_and_a_sparse_mask_are_valid(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(40):
        backscatter = rng.lognormal(rng.normal(-3, 0.7), 0.8, (16, 16))
        mask = 65535 * (rng.random((16, 16)) < 0.3) * (index % 7 == 0)
        write_tile(tmp_path / f"{index % 2}/{index}.tif", np.dstack([backscatter, mask]))
    assert_statistics_include_all_values(tmp_path)


def test_a_class_near_zero_in_a_single_band_is_valid(tmp_path):
    rng = np.random.default_rng(0)
    for name, heights in {"forest": (15, 30), "town": (0, 20), "field": (0, 0.6)}.items():
        for index in range(5):
            write_tile(tmp_path / f"{name}/{index}.tif", rng.uniform(*heights, (8, 8)))
    assert_statistics_include_all_values(tmp_path)


def test_small_bright_targets_of_a_class_are_valid_and_an_outlier_is_not(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        backscatter = rng.gamma(4, 0.005, (128, 128))
        if index % 2:
            backscatter[9:11, 9:11] = rng.lognormal(2, 0.5, (2, 2))
        write_tile(tmp_path / f"{('sea', 'ship')[index % 2]}/{index}.tif", backscatter)
    assert_unchanged_by_validation(load_measured(tmp_path))
    overwrite_region(tmp_path / "ship/1.tif", np.s_[50, 50], 5000)
    data = load_measured(tmp_path)
    (warning,) = get_value_warnings(data, get_all_indices(data))
    assert "(1 of 16,384: 5000)" in warning


@pytest.mark.parametrize("region", [STRIP, WHOLE_TILE])
@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 255), ("uint16", 4095), ("uint16", 10_000), ("uint16", 7000)]
)
def test_a_constant_region_far_from_low_contrast_tiles_is_no_data(tmp_path, dtype, value, region):
    write_tiles(tmp_path, dtype, reflectances={"crop": (0.1, 0.09), "sea": (0.08, 0.1)})
    overwrite_region(tmp_path / "sea/3.tif", region, value)
    data, expected = load_measured(tmp_path), load_measured(tmp_path, nodata=value)
    assert get_model_inputs(data).equal(get_model_inputs(expected))


def test_cloud_snow_and_specular_reflections_are_valid_in_sentinel_2():
    mean, std = np.array(list(eurosat.MULTISPECTRAL.bands.values())).T
    cloud = np.random.default_rng(0).integers(9000, 12_000, (64, 64, 13))
    cloud[..., 9] //= 70  # B10
    reflection = np.broadcast_to(mean, cloud.shape).copy()
    reflection[3:6, 3:6, 1:4] = 28_000
    assert not find_invalid_values(cloud, mean, std).any()
    assert not find_invalid_values(reflection, mean, std).any()


@pytest.mark.parametrize("archive", ["EuroSAT_MS-sample", "BigEarthNet-pool"])
def test_real_sentinel_2_tiles_are_valid_as_a_data_set_and_as_own_tiles(
    real_data, tmp_path, archive
):
    path = real_data / f"{archive}.zip"
    if archive.startswith("EuroSAT"):
        data = eurosat.load_eurosat(path, 0, eurosat.MULTISPECTRAL)
    else:
        data = load_bigearthnet(path, list(BANDS))
    assert_unchanged_by_validation(data)
    for index, pixels in enumerate(data.images[get_all_indices(data)[::2]]):
        write_tile(tmp_path / f"{index % 2}/{index}.tif", pixels)
    assert_statistics_include_all_values(tmp_path)


def test_real_aerial_crops_are_valid_in_16_bits(real_data, tmp_path):
    with zipfile.ZipFile(real_data / "Dubai-segmentation.zip") as archive:
        for index, name in enumerate(n for n in archive.namelist() if n.endswith("1.jpg")):
            scene = np.asarray(Image.open(io.BytesIO(archive.read(name)))) * np.uint16(257)
            for start in range(0, 480, 32):
                crop = scene[start : start + 32, start : start + 32]
                write_tile(tmp_path / f"{index}/{start}.tif", crop)
    assert_statistics_include_all_values(tmp_path)


def test_a_built_in_data_set_is_validated(tmp_path):
    mean = [mean for mean, _ in eurosat.MULTISPECTRAL.bands.values()]
    for index in range(3):
        write_tile(tmp_path / f"Forest_{index}.tif", np.full((64, 64, 13), mean, "uint16"))
    overwrite_region(tmp_path / "Forest_1.tif", STRIP, 65535)
    overwrite_region(tmp_path / "Forest_2.tif", WHOLE_TILE, 65535)
    inputs = get_model_inputs(eurosat.load_eurosat(tmp_path, 0, eurosat.MULTISPECTRAL))
    assert len(inputs) == 2
    assert inputs.abs().max() < 0.1


def test_a_site_trains_as_with_declared_values_and_names_the_files(tmp_path, monkeypatch):
    write_tiles(tmp_path / "server"), write_tiles(tmp_path / "site", tile_count=20, seed=1)
    names = "server/sea/2.tif", "site/crop/0.tif", "site/town/11.tif"
    for name in names:
        overwrite_region(tmp_path / name, STRIP, -500)
    messages = []
    monkeypatch.setattr(client, "log", lambda _, text, *values: messages.append(text % values))

    def run_federation(name, overrides=None):
        settings = load_site_settings(tmp_path, overrides)
        server = Server(settings, tmp_path / name)
        server.run(LocalGrid(client.make_client_app(lambda _: settings), 1))
        return server.description, load_file(tmp_path / name / "model.safetensors")

    description, weights = run_federation("undeclared")
    np.testing.assert_equal(weights, run_federation("declared", {"data.nodata": -500})[1])
    assert [line.split()[0] for line in messages if "-500" in line] == ["crop/0.tif", "town/11.tif"]
    keys = "data.partition=site", "clients=1", f"data.sites={tmp_path / 'site'}"
    arguments = [str(tmp_path / "server"), *(f"--set={key}" for key in keys)]
    outputs = [CliRunner().invoke(app, ["data", verb, *arguments]) for verb in ("check", "prepare")]
    assert [result.exit_code for result in outputs] == [0, 0]
    for output in description, *(result.output for result in outputs):
        assert all(name.partition("/")[2] in output for name in names)


@pytest.mark.parametrize("verb", ["check", "prepare"])
def test_a_directory_with_one_class_is_validated_by_itself(tmp_path, verb):
    write_tiles(tmp_path, reflectances={"sea": REFLECTANCES["sea"]})
    overwrite_region(tmp_path / "sea/4.tif", PIXEL, 500)
    result = CliRunner().invoke(app, ["data", verb, str(tmp_path)])
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.output.splitlines() if "of-range" in line] == [
        "sea/4.tif"
    ]


@pytest.mark.parametrize("name", REFLECTANCES)
def test_a_site_with_one_class_is_valid_without_reading_its_records(tmp_path, monkeypatch, name):
    write_tiles(tmp_path / "server")
    write_tiles(tmp_path / "site", reflectances={name: REFLECTANCES[name]})
    monkeypatch.setattr(validated, "find_invalid_values", None)
    data, shard = Holdings(load_site_settings(tmp_path)).shard(0)
    assert len(shard) == 10
    assert_unchanged_by_validation(data)


@pytest.mark.parametrize("factor", [1e-4, 12, 255, 10_000])
def test_a_whole_site_in_other_units_is_refused(tmp_path, factor):
    write_tiles(tmp_path / "server")
    scaled = {name: np.multiply(values, factor) for name, values in REFLECTANCES.items()}
    write_tiles(tmp_path / "site", reflectances=scaled)
    with pytest.raises(FedXError, match="same units"):
        Holdings(load_site_settings(tmp_path)).shard(0)
