"""Loading a trained model, and `fedx predict`, `fedx explain` and `fedx export`."""

import csv
import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import torch
import typer
from PIL import Image
from rasterio.control import GroundControlPoint
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from fedx_flower import FedXError, load_model
from fedx_flower.app.client import make_client_app
from fedx_flower.app.local_grid import InProcessGrid
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.cli.explain import explain
from fedx_flower.cli.export import export
from fedx_flower.cli.predict import predict
from fedx_flower.data import demo, eurosat
from fedx_flower.data.bigearthnet import load_bigearthnet
from fedx_flower.data.folder import load_folder
from fedx_flower.data.folder.statistics import measured
from fedx_flower.data.schema import Schema
from fedx_flower.inference import export as exporting
from fedx_flower.inference.folding import fold_batch_norms
from fedx_flower.inference.inputs import Inputs
from fedx_flower.inference.tiles import Tile, read_tiles
from fedx_flower.models import build_model
from fedx_flower.spreadsheets import as_text
from fedx_flower.training import loop
from fedx_flower.training.batches import batches
from fedx_flower.training.hardware import Hardware

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
slow = pytest.mark.skipif(not os.environ.get("FEDX_TEST_SLOW"), reason="set FEDX_TEST_SLOW=1")

app = typer.Typer(pretty_exceptions_enable=False)
for verb in predict, explain, export:
    app.command()(verb)

PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 1, 399_960, 2, -10, 5_800_020)}
RGB = {"bands": ["red", "green", "blue"], "mean": [90, 100, 110], "std": [50, 40, 30]}
WIDE = {"bands": ["B04", "B03", "B02"], "mean": [900, 1000, 1100], "std": [500, 400, 300]}
CLASSES = ["roof", "grass", "water"]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fedx(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def refused(*words):
    before = set(Path().rglob("*"))
    message = fedx(*words, code=1).stderr
    assert set(Path().rglob("*")) == before
    return message


def save(state, folder="run", without=(), **changes):
    about = {"format_version": 1, "model": "resnet6", "classes": CLASSES, "multi_label": False}
    about |= {**RGB, "size": [8, 8], "kept_units": {}, **changes}
    Path(folder).mkdir(exist_ok=True)
    text = json.dumps({key: value for key, value in about.items() if key not in without})
    save_file(state, Path(folder, "model.safetensors"), {"fedx": text})
    return Path(folder)


def colour_state():
    """A resnet6 cut to three filters a layer, whose class is the band most above its mean."""
    state = build_model("resnet6", 3, 3, pretrained=False, seed=0).state_dict()
    for key, tensor in state.items():
        state[key] = tensor = tensor[(slice(3),) * min(2, tensor.ndim)].clone()
        if tensor.ndim == 4:
            tensor.zero_()
            if key == "conv1.weight" or "downsample" in key:
                tensor[..., tensor.shape[2] // 2, tensor.shape[3] // 2] = torch.eye(3)
    return state | {"fc.weight": 2 * torch.eye(3), "fc.bias": torch.full([3], -1.0)}


def colour_run(**changes):
    return save(colour_state(), **changes)


def painted(classes, side=8):
    """Pixels with a square for each class number, or the mean colour for -1."""
    colours = np.array(RGB["mean"]) + 100 * (np.array(classes)[..., None] == np.arange(3))
    return colours.repeat(side, 0).repeat(side, 1).astype(np.uint8)


def geotiff(path, pixels, bands=None, mask=None, place=PLACE, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    profile = {"driver": "GTiff", "dtype": pixels.dtype, **place, **options}
    with rasterio.open(path, "w", width=width, height=height, count=count, **profile) as file:
        file.write(np.moveaxis(pixels, 2, 0))
        if bands:
            file.descriptions = bands
        if mask is not None:
            file.write_mask(mask)
    return path


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def labels(*words):
    return [row["label"] for row in rows(fedx("predict", *words).stdout)]


def mapped(*words):
    fedx("predict", *words, "--out", "map.tif", "--overwrite")
    with rasterio.open("map.tif") as file:
        return file.read()


@pytest.mark.parametrize(
    "name",
    [
        *("resnet6", "resnet12", "convnext_atto", "test_vit"),
        *(pytest.param(name, marks=slow) for name in ("resnet50", "vit_base_patch16_224")),
    ],
)
def test_a_model_comes_back_as_it_was_saved(name):
    network = build_model(name, 3, 3, pretrained=False, seed=5, size=(40, 56)).eval()
    model = load_model(str(save(network.state_dict(), model=name, size=[40, 56])))
    assert not any(module.training for module in model.modules())
    assert (model.classes, model.size, model.mean) == (tuple(CLASSES), (40, 56), (90, 100, 110))
    images = torch.randn(2, 3, 40, 56)
    mean, std = (torch.tensor(RGB[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(model(images * std + mean), network(images), atol=1e-4, rtol=1e-4)
    with pytest.raises(FedXError, match=r"shape \(N, 3, 40, 56\)"):
        model(images.permute(0, 2, 3, 1))


@pytest.mark.parametrize("name", ["resnet6", "test_efficientnet", "resnetv2_18"])
def test_folding_batch_norms_keeps_the_answers(name):
    def norms():
        return [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]

    network = build_model(name, 3, 3, pretrained=False, seed=0, size=(32, 32)).eval()
    for norm in norms():
        for values in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            values.data.uniform_(0.5, 1)
    images, count = torch.randn(2, 3, 32, 32), len(norms())
    expected = network(images)
    fold_batch_norms(Hardware.choose("cpu").prepare(network), images[:1])
    assert len(norms()) < count
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("classes", "side"), [(demo.CLASSES, 32), (eurosat.CLASSES, 64)])
def test_the_first_releases_files_are_single_label_rgb(classes, side):
    state = build_model("resnet6", 3, len(classes), pretrained=False, seed=0).state_dict()
    run = save(state, classes=classes, without=("multi_label", "bands", "size"))
    model = load_model(run / "model.safetensors")
    assert (model.bands, model.size, model.multi_label) == (tuple(RGB["bands"]), (side, side), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2, "without": ["classes"]}, "version 2.*Upgrade"),
        ({"format_version": "one"}, "Cannot read what"),
        ({"without": ["mean"]}, "mean Field required"),
        ({"std": [1, 0, 1]}, "positive deviation"),
        ({"size": [10**6, 10**6]}, "no tile has the size"),
        ({"model": "hf-hub:someone/model"}, "no such model"),
        ({"model": "resnet12"}, "as a resnet12"),
        ({"classes": ["one", "two"]}, "names 2 classes"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(changes, message):
    with pytest.raises(FedXError, match=message):
        load_model(colour_run(**changes))


def test_foreign_files_and_unfinished_runs_are_refused():
    Path("model.pt").write_bytes(pickle.dumps(colour_state()))
    save_file(colour_state(), "other.safetensors")
    Path("cut.safetensors").write_bytes((colour_run() / "model.safetensors").read_bytes()[:-9])
    save(colour_state() | {"fc.bias": torch.full([3], torch.nan)}, "diverged")
    Path("settings.toml").touch()
    for path, message in {
        "model.pt": "no safetensors file",
        "cut.safetensors": "damaged",
        "other.safetensors": "not written by fedx-flower",
        "diverged": "not numbers",
        ".": "has not finished",
        "nowhere": "does not exist",
    }.items():
        with pytest.raises(FedXError, match=message):
            load_model(path)


def assert_read_as_in_training(data, *, nodata=None, keep_tiles=False):
    about = Schema.of(data).model_dump(exclude=None if keep_tiles else {"tiles"})
    state = build_model("resnet6", data.bands, len(data.classes), pretrained=False, seed=0)
    run = save(state.state_dict(), **about)
    if nodata is not None:
        (run / "settings.toml").write_text(f'"data.nodata" = {nodata}\n')
    model, chosen = load_model(run), np.arange(min(6, len(data.labels)))
    tiles = [Tile(data.images.reader.source, data.images.names[index]) for index in chosen]
    pixels = torch.from_numpy(np.stack(list(read_tiles(tiles, Inputs(model.card), print))))
    ((images, _),) = batches(data, chosen, 100, torch.device("cpu"))
    assert model.normalise(pixels.permute(0, 3, 1, 2)).equal(images)


@pytest.mark.parametrize("keep_tiles", [False, True])
@pytest.mark.parametrize(
    ("dtype", "count", "names", "bands"),
    [
        ("uint8", 3, None, None),
        ("uint8", 3, None, ["blue", "red"]),
        ("uint8", 5, None, ["1", "2", "3"]),
        ("int16", 5, None, None),
        ("uint16", 4, ["B02", "B03", "B04", "B08"], ["B8", "B4"]),
        ("float32", 2, ["VV", "VH"], None),
    ],
)
def test_a_tile_gets_exactly_what_training_gave_it(dtype, count, names, bands, keep_tiles):
    rng = np.random.default_rng(0)
    for n in range(6):
        pixels = rng.integers(1, 256 if dtype == "uint8" else 3000, (9 + 3 * n, 12, count))
        pixels[:3, :4], pixels[-2:, :, 0] = 0, 77
        order = names and (names if n % 3 else names[::-1])
        geotiff(f"tiles/{n % 2}/{n}.tif", pixels.astype(dtype), order, nodata=0)
    data = measured(load_folder(Path("tiles"), 0, bands=bands, side=12, nodata=77), np.arange(6))
    assert_read_as_in_training(data, nodata=77, keep_tiles=keep_tiles)


def test_real_tiles_and_patches_get_exactly_what_training_gave_them(real_data):
    for bands in None, ["B8A", "B04"]:
        sample = real_data / "EuroSAT_MS-sample.zip"
        assert_read_as_in_training(eurosat.load_eurosat(sample, 0, eurosat.MULTISPECTRAL, bands))
    sample = real_data / "BigEarthNet-v1-sample.zip"
    assert_read_as_in_training(load_bigearthnet(sample))
    assert len(rows(fedx("predict", "run", sample).stdout)) == 10
    run = colour_run(**WIDE)
    by_name = fedx("predict", run, sample).stdout
    assert fedx("predict", run, sample, "--bands", "4,3,2").stdout == by_name
    assert fedx("predict", run, sample, "--bands", "2,3,4").stdout != by_name


def test_files_folders_and_archives_are_labelled_and_bad_tiles_are_named():
    run = colour_run()
    geotiff("tiles/a.tif", painted([[0]]))
    geotiff("tiles/blank.tif", 0 * painted([[0]]), nodata=0)
    geotiff("tiles/deep/b.TIF", painted([[1]], 11)[..., ::-1], ["Blue", "Green", "Red"])
    Path("tiles/notes.txt").touch()
    Image.fromarray(painted([[2]])).save("c.png")
    Image.new("L", (8, 8), 250).save("grey.jpg")
    with zipfile.ZipFile("more.zip", "w") as archive:
        archive.write("c.png")
    table = rows(fedx("predict", run, "tiles", "c.png", "grey.jpg", "more.zip").stdout)
    assert [(row["file"], row["label"]) for row in table] == [
        *(("tiles/a.tif", "roof"), ("tiles/blank.tif", ""), ("tiles/deep/b.TIF", "grass")),
        *(("c.png", "water"), ("grey.jpg", "water"), ("more.zip/c.png", "water")),
    ]
    expected = torch.tensor([4.0, 0, 0]).softmax(0).tolist()
    assert [float(table[0][f"p_{c}"]) for c in CLASSES] == pytest.approx(expected, abs=1e-4)

    Path("tiles/0.jpg").write_text("no image")
    result = fedx("predict", run, "tiles", "--out", "labels.csv", code=1)
    assert "0.jpg" in result.stderr
    assert "1 of 4 tiles" in result.stderr
    assert rows(Path("labels.csv").read_text()) == table[:3]


def test_several_labels_and_odd_names_stay_text():
    run = colour_run(multi_label=True, classes=["=1+1", "prés, bois", "@water"])
    Image.new("RGB", (8, 8), (250, 250, 250)).save("-all.png")
    Image.fromarray(painted([[-1]])).save("none.png")
    fedx("predict", run, "./-all.png", "none.png", "--out", "labels.csv")
    assert Path("labels.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    table = rows(Path("labels.csv").read_text("utf-8-sig"))
    assert [(row["file"], row["labels"]) for row in table] == [
        ("'-all.png", "'=1+1;prés, bois;'@water"),
        ("none.png", ""),
    ]
    assert all(as_text(cell) == f"'{cell}" for cell in ("+x", " =x", "\tx", "007", "3-4", "1e5"))
    assert all(as_text(cell) == cell for cell in ("0", "12", "1.tif", "a=b", "2 lanes"))


@pytest.mark.parametrize("out", ["out.csv", "out.tif"])
@pytest.mark.parametrize(
    ("model", "pixels", "message", "remedy"),
    [
        (RGB, lambda x: np.dstack([x, x])[..., ::-1], "has 6 bands", "--bands 3,2,1"),
        (RGB, lambda x: 2 * x.astype("uint16"), "uint16, and training's were uint8", "--scale .5"),
        (RGB, lambda x: x.astype("float32") / 255, "values are about 0.5", "--scale 255"),
        (RGB, lambda x: 4 * x.astype("float32") + 9, "end at 255", "--scale .25 --offset -2"),
        (WIDE, lambda x: x, "pixels are uint8", "--scale 10"),
        (WIDE, lambda x: x.astype("float32") / 1000, "values are about 0.1", "--scale 10000"),
    ],
)
def test_other_bands_and_units_are_refused_until_explained(model, pixels, message, remedy, out):
    run, file = colour_run(**model), geotiff("in.tif", pixels(painted([[2]])))
    error = refused("predict", run, file, "--out", out)
    assert message in error
    assert remedy.split()[0] in error
    assert labels(run, file, *remedy.split()) == ["water"]
    assert (mapped(run, file, *remedy.split()) == 2).all()


def test_what_cannot_be_checked_is_said_and_dark_water_passes():
    run = colour_run(**WIDE)
    dark = geotiff("dark.tif", np.full((8, 8, 3), 3, "uint16"))
    assert "taken as B04, B03, B02" in fedx("predict", run, dark).stderr
    odd = geotiff("odd.tif", np.full((8, 8, 3), (900, 1000, 9000), "uint16"), WIDE["bands"])
    assert "values of B02 are far" in fedx("predict", run, odd).stderr
    assert "Even when converted" in fedx("predict", run, odd, "--scale", 100).stderr
    assert "takes 3" in refused("predict", run, odd, "--bands", "1,2")
    assert "1 to 3" in refused("predict", run, odd, "--bands", "0,1,2")
    assert "no band B08" in refused("predict", run, odd, "--bands", "1,B08,B02")
    assert "has 1 band," in refused(
        "predict", run, geotiff("one.tif", np.ones((8, 8, 1), "uint16"))
    )


@pytest.mark.parametrize("count", [5, 70])
def test_a_tile_in_other_units_is_named_whether_or_not_the_sample_has_it(count):
    for n in range(count):
        geotiff(f"tiles/{n:02}.tif", painted([[0]]) / 255 if n == 1 else painted([[0]]))
    result = fedx("predict", colour_run(), "tiles", code=1)
    assert "01.tif" in result.stderr
    assert len(rows(result.stdout)) == count - 1


def test_a_window_covers_the_ground_of_a_training_tile_that_was_resampled():
    for name, colour in itertools.product(range(8), range(2)):
        geotiff(f"tiles/{CLASSES[colour]}/{name}.tif", painted([[colour]], 32))
    given = {"data.name": "folder", "data.path": "tiles", "data.size": 8, "method": "fedavg"}
    settings = load_settings("demo", given | {"num-server-rounds": 3, "train.epochs": 10})
    Server(settings, Path("run")).run(InProcessGrid(make_client_app(lambda _: settings), 2))
    assert not fedx("predict", "run", "tiles/roof/0.tif", "tiles/roof/1.tif").stderr
    fedx("predict", "run", geotiff("scene.tif", painted([[0, 1, 0, 1]], 32)))
    with rasterio.open("scene-map.tif") as file:
        assert file.tags()["FEDX_WINDOW"] == "32x32"


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_map_keeps_a_crs_that_a_geotiff_cannot_hold(multi_label):
    scene = geotiff("scene.tif", painted([[0, 1, 2, 0]]), place=PLACE | {"crs": "ESRI:54035"})
    fedx("predict", colour_run(multi_label=multi_label), scene)
    with rasterio.open(scene) as given, rasterio.open("scene-map.tif") as made:
        assert made.crs == given.crs is not None


def test_outliers_are_no_data_as_in_training():
    run, pixels = colour_run(**WIDE), 10 * painted([[0, 1, 2, 0] * 4]).astype("float32")
    pixels[0, 8:11, 0] = 400_000
    pixels[:, 16:24, 1] = np.linspace(42_000, 45_000, 8)
    result = fedx("predict", run, geotiff("scene.tif", pixels), "--out", "map.tif")
    assert "2 windows have out-of-range values" in result.stderr
    assert mapped(run, "scene.tif")[0, 0, :32:8].tolist() == [0, 1, 255, 0]
    result = fedx("predict", run, geotiff("hot.tif", pixels[:, 8:16]))
    assert rows(result.stdout)[0]["label"] == "grass"
    assert "hot.tif has out-of-range pixel values" in result.stderr


def test_undeclared_black_fill_gets_no_class():
    pixels = painted([[0, 1, 2, 0]])
    pixels[:, 8:16] = 0
    scene = geotiff("scene.tif", pixels)
    assert mapped(colour_run(), scene)[0, 0, ::8].tolist() == [0, 255, 2, 0]
    assert 255 not in mapped("run", scene, "--nodata", 7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compress": "lzw", "blockysize": 5, "interleave": "band"},
        {"compress": "zstd", "tiled": True, "blockxsize": 16, "blockysize": 16},
    ],
)
def test_a_map_lies_on_its_scene_with_a_legend(options, monkeypatch):
    monkeypatch.setattr("fedx_flower.inference.maps._READ_VALUES", 3 * 8 * 8 * 2)
    classes = np.random.default_rng(0).integers(3, size=(4, 5))
    classes[-1], classes[:, -1] = classes[-2], classes[:, -2]  # the edge windows overlap these
    classes[-1, -1] = classes[-2, -2]
    pixels = painted(classes)[:27, :37]
    expected = classes.repeat(8, 0).repeat(8, 1)[:27, :37]
    for gap in np.s_[:8, 8:16], np.s_[11:13, 1:30], np.s_[26, 36]:
        pixels[gap], expected[gap] = 0, 255
    fedx("predict", colour_run(), geotiff("in/scene.tif", pixels, nodata=0, **options))
    with rasterio.open("scene-map.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (*PLACE.values(), 255)
        assert file.read(1).tolist() == expected.tolist()
        assert [file.tags()[f"CLASS_{n}"] for n in range(3)] == CLASSES
        assert len({file.colormap(1)[n] for n in range(3)}) == 3
    rasterio.shutil.copy("scene-map.tif", "seen.vrt", driver="VRT")
    assert "<Category>grass</Category>" in Path("seen.vrt").read_text()


@pytest.mark.parametrize("how", ["mask", "alpha", "nan", "option"])
def test_each_window_of_a_multi_label_map_is_scored_as_that_tile_is(how):
    run = colour_run(multi_label=True)
    pixels = np.random.default_rng(0).integers(1, 256, (30, 20, 3)).astype("uint8")
    valid = np.ones((30, 20), bool)
    valid[:5, :7] = valid[25:, 15:] = False

    def write(name, part):
        some, mask = pixels[part], valid[part]
        if how == "alpha":
            return geotiff(name, np.dstack([some, 255 * mask]).astype("uint8"))
        if how == "mask":
            return geotiff(name, some, mask=mask)
        return geotiff(name, np.where(mask[..., None], some, np.nan if how == "nan" else 0))

    options = ["--nodata", 0] if how == "option" else []
    Path("map.tif.aux.xml").write_text("<PAMDataset/>")
    found = mapped(run, write("scene.tif", np.s_[:]), "--window", 12, *options)
    assert ((found == 255) == ~valid).all()
    for part, (row, column) in (np.s_[:12, :12], (11, 11)), (np.s_[18:, 8:], (24, 12)):
        (tile,) = rows(fedx("predict", run, write("tile.tif", part), *options).stdout)
        expected = [100 * float(tile[f"p_{name}"]) for name in CLASSES]
        assert found[:, row, column] == pytest.approx(expected, abs=0.51)
    with rasterio.open("map.tif") as file:
        assert file.descriptions == tuple(CLASSES)
    assert not Path("map.tif.aux.xml").exists()


def test_a_soft_edged_alpha_band_is_a_mask_and_a_fourth_colour_is_not():
    run, pixels = colour_run(), painted([[0, 1, 2, 0]])
    alpha = np.tile(np.array([255] * 20 + [170, 80] + [0] * 10, "uint8"), (8, 1))
    named = ["blue", "green", "red", None]
    found = mapped(run, geotiff("soft.tif", np.dstack([pixels[..., ::-1], alpha]), named))
    assert found[0, 0].tolist() == [0] * 8 + [1] * 8 + [2] * 6 + [255] * 10
    soft = np.tile(np.array([255] * 5 + [170, 80, 0], "uint8"), (8, 1))
    for number in range(3):
        tile = painted([[number]])
        files = (
            geotiff("plain.tif", tile),
            geotiff("a.tif", np.dstack([tile[..., ::-1], soft]), named),
        )
        plain, with_alpha = labels(run, *(f"/{Path(file).absolute()}" for file in files))
        assert with_alpha == plain
    sparse = np.zeros((400, 32, 4), "uint8")
    sparse[:8] = np.dstack([pixels, alpha // 2])
    assert "has 4 bands" in refused("predict", run, geotiff("sparse.tif", sparse), "--out", "s.tif")
    infrared = geotiff("infrared.tif", np.dstack([pixels, alpha // 2]), nodata=0)
    for out in "out.tif", "out.csv":
        assert "has 4 bands" in refused("predict", run, infrared, "--out", out)


def test_a_virtual_scene_and_control_points_are_kept():
    run, points = colour_run(), [GroundControlPoint(n, n % 3, 5 + n, 50 - n) for n in range(4)]
    geotiff("scene.tif", painted([[0, 1]]), place={"gcps": points, "crs": "EPSG:4326"})
    rasterio.shutil.copy("scene.tif", "scene.vrt", driver="VRT")
    assert mapped(run, "scene.vrt")[0, 0, ::8].tolist() == [0, 1]
    with rasterio.open("map.tif") as file:
        assert [(p.x, p.row) for p in file.gcps[0]] == [(p.x, p.row) for p in points]
    assert "is an input" in refused(
        "predict", run, "scene.vrt", "--out", "scene.tif", "--overwrite"
    )


def test_a_scene_that_cannot_be_mapped_leaves_nothing(monkeypatch):
    run, scene = colour_run(), geotiff("scene.tif", painted(np.zeros((40, 40))))
    Path("cut.tif").write_bytes(Path(scene).read_bytes()[:-3000])
    assert "Cannot map cut.tif" in refused("predict", run, "cut.tif")
    assert "one scene at a time" in refused("predict", run, scene, scene)
    assert "do not hold one window" in refused("predict", run, scene, "--window", 400)
    sliver = np.full((320, 320, 3), np.nan, "float32")
    sliver[-1, -1] = 0.4
    assert "--scale" in refused("predict", run, geotiff("sliver.tif", sliver))
    monkeypatch.setattr("fedx_flower.inference.scene._BLOCK_BYTES", 100)
    assert "TILED=YES" in refused("predict", run, scene)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "[maps] extra" in refused("predict", run, scene)


def test_no_input_is_overwritten_and_no_output_unasked():
    run, scene = colour_run(), geotiff("scene.tif", painted([[0, 1]]))
    Image.fromarray(painted([[0]])).save("tile.png")
    Path("link.tif").symlink_to(scene)
    for name in "old.tif", "old.csv", "old.png", "model.onnx":
        Path(name).write_text("mine")
    for verb, file, out in [
        ("predict", [scene], "link.tif"),
        ("explain", ["tile.png"], "tile.png"),
        ("export", [], run),
    ]:
        assert "is an input" in refused(verb, run, *file, "--out", out, "--overwrite")
    for verb, file, out in [
        *(("predict", [scene], "old.tif"), ("predict", [scene], "old.csv")),
        *(("explain", ["tile.png"], "old.png"), ("export", [], ".")),
    ]:
        assert "--overwrite" in refused(verb, run, *file, "--out", out)
    assert {file.read_text() for file in Path().glob("old.*")} == {"mine"}


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_heat_map_is_red_where_the_class_is(multi_label):
    run = colour_run(size=[64, 64], multi_label=multi_label)
    Image.fromarray(painted([[2, -1], [2, 1]], 32)).save("tile.png")
    shown = fedx("explain", run, "tile.png").stdout
    assert [name in shown for name in CLASSES] == [False, multi_label, True]
    fedx("explain", run, "tile.png", "--class", "Water", "--class", "grass", "--overwrite")
    sheet = np.asarray(Image.open("tile-relevance.png")).astype(int)
    redness = sheet[..., 0] - sheet[..., 2]
    water, grass = (redness[88:328:160, left + 80 : left + 320 : 160] for left in (336, 664))
    assert (water > 50).tolist() == [[True, False], [True, False]]
    assert (grass > 50).tolist() == [[False, False], [False, True]]
    assert "no class ice" in refused("explain", run, "tile.png", "--class", "ice", "--overwrite")


def test_an_export_stands_alone_and_answers_as_the_run_does(monkeypatch):
    noisy = {k: v + torch.rand(v.shape).to(v.dtype) / 9 for k, v in colour_state().items()}
    run = save(noisy, size=[16, 24], kept_units={"conv1": [0, 1, 2]})
    (run / "settings.toml").write_text('"data.nodata" = 7.0\n')
    model = load_model(run)
    fedx("export", run)
    assert "own folder" in refused("export", run / "export", "--out", run, "--overwrite")
    folder = Path(shutil.move(run / "export", "moved"))
    assert load_model(folder).card == model.card
    assert all(noisy[k].equal(v) for k, v in load_file(folder / "model.safetensors").items())
    about = json.loads((folder / "model.json").read_text())
    assert (about["format_version"], about["classes"], about["nodata"]) == (1, CLASSES, 7)
    assert b".py" not in (folder / "model.onnx").read_bytes()

    session = exporting.runtime().InferenceSession(folder / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["fedx"]) == about
    assert session.get_inputs()[0].shape == about["onnx"]["input_shape"]
    pixels = 255 * torch.rand(33, 3, 16, 24)
    pixels[0, 1, 2] = torch.nan
    (logits,) = session.run(["logits"], {"pixels": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(pixels), atol=1e-4, rtol=1e-4)

    monkeypatch.setattr(
        exporting, "write_onnx", lambda _, file, __: shutil.copy(folder / "model.onnx", file)
    )
    other = save(colour_state(), "other", size=[16, 24])
    assert "logits differ" in refused("export", other, "--out", "moved", "--overwrite")


@pytest.mark.parametrize(
    ("name", "method", "exported"),
    [
        *(("resnet6", "fedx", False), ("resnet6", "feddst", False)),
        *(
            pytest.param(name, "fedx", True, marks=slow)
            for name in ("resnet18", "convnext_atto", "test_vit", "mobilenetv3_small_050")
        ),
    ],
)
def test_a_run_answers_afterwards_as_it_did_when_it_was_scored(name, method, exported):
    rng = np.random.default_rng(0)
    for n in range(24):
        pixels = rng.integers(1000 * (n % 2), 3000, (40, 56, 4)).astype("uint16")
        geotiff(f"tiles/{CLASSES[n % 2]}/{n}.tif", pixels)
    keys = {"data.name": "folder", "data.path": Path("tiles").absolute(), "data.bands": "4,1"}
    keys |= {"method": method, "model.name": name, "model.pretrained": False, "clients": 2}
    keys |= {"num-server-rounds": 2, "prune.rate": 0.4, "train.precision": "float32"}
    Path("run.toml").write_text("")
    settings = load_settings("run.toml", keys)
    server = Server(settings, Path("run"))
    summary = server.run(InProcessGrid(make_client_app(lambda _: settings), 2))

    model, data = load_model("run"), server.work.data
    if method == "fedx":
        assert sum(p.numel() for p in model.parameters()) == summary["params_kept"]
    test = data.splits["test"]
    files = [Path("tiles", data.images.names[index]) for index in test]
    table = rows(fedx("predict", "run", *files).stdout)
    own = server.work.model_with(load_file("run/model.safetensors"))
    logits, _ = loop.predict(own, batches(data, test, 100, server.work.hardware.device))
    found = [float(row["p_grass"]) for row in table]
    assert found == pytest.approx(logits.softmax(1)[:, 0].tolist(), abs=2e-4)
    right = [row["label"] == file.parent.name for row, file in zip(table, files, strict=True)]
    assert np.mean(right) == summary["accuracy"]
    assert fedx("explain", "run", files[0]).stdout.startswith(table[0]["label"])
    if exported:
        assert "logits are within" in fedx("export", "run").stdout


def test_wrong_arguments_are_refused_before_torch_is_loaded():
    colour_run()
    geotiff("wide.tif", painted([[0, 1, 2, 0]]).astype("uint16"))
    geotiff("tile.tif", painted([[0]]))
    refusals = {
        "predict nowhere tile.tif": "nowhere does not exist",
        "predict run nowhere.tif --out map.tif": "nowhere.tif does not exist",
        "predict run tile.tif --out tile.tif/a/labels.csv": "no folder that can be written to",
        "predict run wide.tif --out labels.csv": "uint16",
        "predict run wide.tif --out map.tif": "uint16",
        "explain run tile.tif --class ice": "no class ice",
        "export run --out run": "is an input",
        "compare demo --out tile.tif": "is a file",
        "report run": "neither a run",
    }
    code = """
import sys
sys.modules["torch"] = sys.modules["flwr"] = None
from fedx_flower.cli import app
for words in sys.argv[1:]:
    assert app(words.split(), standalone_mode=False)
"""
    done = subprocess.run([sys.executable, "-c", code, *refusals], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, cause in zip(done.stderr.splitlines(), refusals.values(), strict=True):
        assert cause in line
