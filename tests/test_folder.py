"""The user's own tiles: their labels, their pixels, and several sites."""

import shutil
import subprocess
import sys
from itertools import product

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from local_grid import LocalGrid
from PIL import Image
from typer.testing import CliRunner

from fedx_flower.app.client import make_client_app
from fedx_flower.app.holdings import Holdings
from fedx_flower.app.server import Server
from fedx_flower.app.settings import load_settings
from fedx_flower.cli import app
from fedx_flower.data.folder import load_folder
from fedx_flower.errors import FedXError
from fedx_flower.training.batches import batches

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CLASSES = ("crop", "forest", "water")


def geotiff(path, pixels, bands=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **options
    ) as f:
        f.write(pixels.transpose(2, 0, 1))
        if bands:
            f.descriptions = bands


def picture(path, colour=(9, 9, 9), size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)


def class_folders(root, count=5):
    for label, name in enumerate(CLASSES):
        for number in range(count):
            picture(root / name / f"{number}.png", (label, number, 0))
    return root


def pixels(data):
    return data.images[np.arange(len(data.labels))]


def same(first, second):
    for part in lambda d: d.classes, lambda d: d.labels, lambda d: d.splits, pixels:
        np.testing.assert_equal(part(first), part(second))


def holdings(path, **keys):
    given = {f"data.{key}": value for key, value in keys.items()}
    return Holdings(load_settings("demo", {"data.name": "folder", "data.path": path} | given))


def test_class_folders_with_strays_and_zipped_equal_clean_ones(tmp_path):
    clean, messy = (class_folders(tmp_path / name) for name in ("clean", "messy"))
    data = load_folder(clean, 0)
    assert data.classes == CLASSES
    np.testing.assert_equal(pixels(data)[:, 0, 0, 0], data.labels)
    for stray in "crop/._0.png", "crop/Thumbs.db", ".DS_Store", "notes.csv", "crop/0.png.aux.xml":
        (messy / stray).write_text("?")
    (messy / "qc.csv").write_text("file,cloudy,checked\ncrop/0.png,1,0\nwater/0.png,0,1\n")
    (messy / "old.csv").write_bytes("Forêt".encode("cp1252"))
    picture(messy / "unlabeled/0.png")
    (messy / "classes.csv").write_text("name,label\ncrop,0\nforest,1\nwater,2\n")
    picture(messy / "__MACOSX/crop/0.png")
    picture(messy / "crop/.ipynb_checkpoints/0.png")
    (messy / "water/3.png").rename(messy / "water/3.PNG")
    (messy / "water/loop").symlink_to(messy)
    same(data, load_folder(messy, 0))
    (messy / "water/loop").unlink()
    shutil.make_archive(messy, "zip", tmp_path, "messy")
    same(data, load_folder(tmp_path / "messy.zip", 0))


@pytest.mark.parametrize(
    ("given", "sizes"),
    [(["train", "Valid", "test"], [30] * 3), (["train", "test"], [24, 6, 30])],
)
def test_the_users_split_is_kept(tmp_path, given, sizes):
    for split in given:
        class_folders(tmp_path / split, 10)
    data = load_folder(tmp_path, 0)
    assert data.classes == CLASSES
    assert [len(indices) for indices in data.splits.values()] == sizes
    assert all(data.images.names[i].startswith("test/") for i in data.splits["test"])


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}"])
def test_splits_lie_above_or_below_the_classes_and_other_images_are_counted(tmp_path, layout):
    for split, name in product(["train", "dev", "test"], CLASSES):
        picture(tmp_path / layout.format(split=split, name=name) / "0.png")
    picture(tmp_path / "unlabelled/batch/0.png"), picture(tmp_path / "crop.bmp")
    data = load_folder(tmp_path, 0)
    assert data.classes == CLASSES
    assert ["test" in data.images.names[i] for i in data.splits["test"]] == [True] * 3
    assert data.description.count("UNUSED") == 2


def test_a_folder_of_sites_is_not_taken_for_classes(tmp_path):
    class_folders(tmp_path / "north"), class_folders(tmp_path / "south")
    with pytest.raises(FedXError, match="unclear which are the classes"):
        load_folder(tmp_path, 0)


CLEAN = "file,labels\nimg/a.png,crop\nimg/b.png,crop;water\nimg/c.png,forest\nimg/d.png,water\n"
SAVED = {
    "semicolons": CLEAN.replace("crop;water", '"crop;water"').replace(",", ";"),
    "semicolons, unquoted": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "case": CLEAN.replace("file,labels", "File Name, LABELS").replace("a.png,crop", "A.PNG, Crop"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title": "Name,Survey of 2024\nsep=,\n\n" + CLEAN,
    "title and semicolons": "Labels; north, 2024;\n" + CLEAN.replace(";", "|").replace(",", ";"),
    "Windows paths": CLEAN.replace("img/", "C:\\Users\\Me\\tiles\\IMG\\"),
    "relative Windows paths": CLEAN.replace("img/", ".\\img\\"),
    "bare names": CLEAN.replace("img/", "").replace(".png", ""),
    "commas": CLEAN.replace("crop;water", '"water, crop"'),
    "a list": CLEAN.replace("crop;water", "\"['crop', 'water']\""),
    "tags": CLEAN.replace("labels", "tags").replace(";", " "),
    "a row a label": CLEAN.replace("crop;water", "crop") + "img/b.png,water\n",
    "a tuple": CLEAN.replace("crop;water", "\"('crop', 'water')\""),
    "spare cells": "file,label1,label2\na,crop,NA\nb,crop,water\nc,forest,#N/A\nd,water,\n",
    "columns": ",image,water,crop,forest\n0,d,1,0,0\n1,a,0,1,0\n2,b,1,1,\n3,c,0,0,TRUE\n",
}


@pytest.fixture
def with_table(tmp_path):
    for number, name in enumerate("abcd"):
        picture(tmp_path / "img" / f"{name}.png", (number, 0, 0))

    def load(text, name="labels.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            return load_folder(tmp_path, 0)
        finally:
            (tmp_path / name).unlink()

    return load


@pytest.mark.parametrize("name", ["labels.csv", "My Labels.CSV"])
@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_equals_a_clean_one(with_table, how, name):
    clean = with_table(CLEAN)
    assert clean.labels.tolist() == [[1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]]
    same(clean, with_table(SAVED[how], name))


@pytest.mark.parametrize("given", ["img", ".", "labels.csv"])
def test_a_table_is_found_from_the_tiles_their_parent_or_itself(with_table, tmp_path, given):
    clean = with_table(CLEAN)
    (tmp_path / "labels.csv").write_text(CLEAN)
    same(clean, load_folder(tmp_path / given, 0))


@pytest.mark.parametrize(
    ("text", "classes", "labels"),
    [
        ("file,class_1,class_2\na,1,0\nb,0,1\n", ("class_1", "class_2"), [0, 1]),
        ('file,label\na,"Oak, old"\nb,"Oak, young"\n', ("Oak, old", "Oak, young"), [0, 1]),
        ("file,label\na,1\nb,NA\nc,2.0\nd,1.0\n", ("1", "2"), [0, 1, 0]),
        ("file,labels\na,[0 2]\nb,[2]\nc,[]\n", ("0", "2"), [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_cells_are_read_as_they_were_meant(with_table, text, classes, labels):
    data = with_table(text)
    assert (data.classes, data.labels.tolist()) == (classes, labels)


@pytest.mark.parametrize("column", ["partition,train,val,test,", "is_valid,False,True,1,0"])
def test_a_split_column_is_known_by_what_it_holds(with_table, column):
    rows = zip(["file,label", "a,x", "b,x", "c,y", "d,y"], column.split(","), strict=True)
    assert with_table("\n".join(map(",".join, rows))).splits["train"].tolist() == [0, 3]


@pytest.mark.parametrize("pattern", ["{}_labels.csv", "{}/labels.csv"])
def test_each_split_may_have_its_own_table(tmp_path, pattern):
    for split in "train", "val", "test":
        picture(tmp_path / split / f"{split}.png")
        (tmp_path / pattern.format(split)).write_text(f"file,label\n{split}.png,{split[-1]}\n")
    data = load_folder(tmp_path, 0)
    assert [data.images.names[i] for i in data.splits["test"]] == ["test/test.png"]


@pytest.mark.parametrize("absolute", [True, False])
def test_a_table_may_point_outside_its_folder(with_table, tmp_path, absolute):
    clean, table = with_table(CLEAN), tmp_path / "notes" / "mine.csv"
    picture(tmp_path / "notes" / "a.png", (99, 0, 0))
    table.write_text(CLEAN.replace("img/", f"{tmp_path if absolute else '..'}/img/"))
    same(clean, load_folder(table, 0))


def test_a_table_of_another_name_that_cannot_be_used_says_why(with_table):
    with pytest.raises(FedXError, match=r"has no labels\. mine\.csv has no column titled label"):
        with_table("file,cover\na.png,crop\n", "mine.csv")


def test_a_comma_may_belong_to_a_name_and_unlisted_tiles_are_counted(with_table):
    data = with_table('file,label\na,"Beaches, dunes"\nb,Forêt\nc,"Beaches, dunes"\n')
    assert (data.classes, data.labels.tolist()) == (("Beaches, dunes", "Forêt"), [0, 1, 0])
    assert "1 images have no label and are UNUSED" in data.description


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,crop\nb.png,water\n", "no header"),
        ("file,cover\na.png,crop\n", "no column titled label"),
        ("file,label\na.png,Forêt\n".encode("cp1252"), "Save it as CSV in UTF-8"),
        ("file,label\na.png,crop\nb.png,\n", "b.png .* has 0 labels"),
        ("file,label\na.png,crop\n,crop\n", "line 3: no file"),
        ("file,label\na.png,crop\nother/b.png,water\n", "Cannot read other/b.png"),
        ("file,label\nimg/a.png,crop\n2021/img/a.png,water\n", "only img/a.png is there"),
        ('file,label\na.png,"crop\nb.png,water\n', "a quote is not closed"),
        ('file,labels\na,"[1, 0, 0]"\nb,"[0, 1, 0]"\n', "its own column"),
        ('file,labels\na,"[1, 0]"\nb,"[0, 1]"\n', "its own column"),
        ("file,label,split\na.png,crop,tset\n", "'tset' is not train"),
        ("file,label,split\na.png,crop,train\na.png,crop,test\n", "a second split"),
        ("file,label,split\na.png,crop,water,test\n", "more cells than column titles"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(with_table, text, message):
    with pytest.raises(FedXError, match=message):
        pixels(with_table(text))


@pytest.mark.parametrize(
    ("dtype", "count", "write"),
    [
        ("uint16", 13, geotiff),
        ("int16", 2, lambda f, x: geotiff(f, x, interleave="band", compress="lzw")),
        ("float32", 1, lambda f, x: geotiff(f, x, compress="deflate", predictor=3)),
        ("uint8", 4, geotiff),
        ("uint16", 5, tifffile.imwrite),
        ("uint16", 5, lambda f, x: tifffile.imwrite(f, x.transpose(2, 0, 1))),
        ("uint16", 3, lambda f, x: f.with_suffix(".png").write_bytes(imagecodecs.png_encode(x))),
    ],
)
def test_any_band_count_and_depth_is_read_exactly(tmp_path, dtype, count, write):
    tile = np.random.default_rng(0).integers(0, 30000, (9, 12, count)).astype(dtype)
    (tmp_path / "crop").mkdir()
    write(tmp_path / "crop" / "0.TIF", tile)
    np.testing.assert_equal(pixels(load_folder(tmp_path, 0))[0], tile)


def test_uneven_and_grey_pictures_are_brought_to_the_usual_form(tmp_path):
    class_folders(tmp_path)
    picture(tmp_path / "crop/0.png", (50, 60, 70), (31, 5))
    Image.new("L", (8, 8), 80).save(tmp_path / "crop/1.png")
    Image.new("RGBA", (8, 8)).save(tmp_path / "crop/2.png")
    images = pixels(load_folder(tmp_path, 0))
    assert images.shape == (15, 8, 8, 3)
    assert (images[0] == [50, 60, 70]).all()
    assert (images[1] == 80).all()
    assert np.isnan(images[2]).all()


@pytest.mark.parametrize(
    ("fill", "options", "keys"),
    [
        (np.nan, {}, {}),
        (-np.inf, {}, {}),
        (-3.4e38, {}, {}),
        (-9999, {}, {}),
        (-1, {"nodata": -1}, {}),
        (-1, {}, {"nodata": -1}),
    ],
)
def test_no_data_reaches_neither_statistics_nor_batches(tmp_path, fill, options, keys):
    for number in range(20):
        tile = np.full((8 + number % 3, 8, 2), 100 + number % 2, "float32")
        tile[: 99 if number < 4 else 3] = fill
        geotiff(tmp_path / CLASSES[number % 2] / f"{number}.tif", tile, **options)
    held = holdings(tmp_path, **keys)
    assert held.prepare(clients=True) == 4
    assert held.data.mean == pytest.approx([100.5] * 2, abs=0.2)
    ((images, _),) = batches(held.data, np.arange(20), 20, torch.device("cpu"))
    assert len(images) == 16
    assert (images[..., :2, :] == 0).all()
    assert ((images[..., 4:, :].abs() - 1).abs() < 0.5).all()


def test_transparency_is_no_data_and_a_band_in_its_place_is_not_lost(tmp_path):
    tile = np.full((8, 8, 4), 255, "uint8")
    tile[:3] = 0
    geotiff(tmp_path / "crop/0.tif", tile)
    assert np.isnan(pixels(load_folder(tmp_path, 0))[0]).any((1, 2)).tolist() == [1] * 3 + [0] * 5
    Image.fromarray(tile // 2).save(tmp_path / "crop/1.png")
    with pytest.raises(FedXError, match="alpha channel holds data"):
        pixels(load_folder(tmp_path, 0))


def test_check_names_each_bad_file_and_prepare_agrees(tmp_path):
    class_folders(tmp_path, 20)
    good = CliRunner().invoke(app, ["data", "check", str(tmp_path), "--set", "clients=3"])
    assert good.exit_code == 0
    for words in "class folders", "red, green, blue", "20  water", "Client 2: 12 images":
        assert words in good.output
    assert CliRunner().invoke(app, ["data", "prepare", str(tmp_path)]).exit_code == 0

    for number in range(12):
        (tmp_path / f"crop/[bold]{number}.png").write_bytes(b"\x89PNG"[:number])
    geotiff(tmp_path / "water/deep.tif", np.ones((8, 8, 3), "uint16"))
    geotiff(tmp_path / "water/wide.tif", np.ones((8, 8, 4), "uint8"))
    tifffile.imwrite(tmp_path / "water/scene.tif", shape=(10980, 10980), dtype="uint8")
    for verb in "check", "prepare":
        bad = CliRunner().invoke(app, ["data", verb, str(tmp_path)])
        assert bad.exit_code == 1
        assert all(f"crop/[bold]{number}.png" in bad.output for number in range(12))
        for words in "pixels are uint16", "it has 4 bands", "Cut it into tiles", "15 of the images":
            assert words in bad.output


def test_check_counts_a_sites_usable_tiles_and_decodes_only_a_sample_to_the_cache(tmp_path, cache):
    class_folders(tmp_path / "server"), class_folders(tmp_path / "north", 30)
    Image.new("RGBA", (8, 8)).save(tmp_path / "north/crop/1.png")
    keys = "data.partition=site", "clients=1", f"data.sites={tmp_path / 'north'}"
    words = ["data", "check", str(tmp_path / "server"), *(f"--set={key}" for key in keys)]
    assert "Client 0: 89 images" in CliRunner().invoke(app, words).output
    assert max(file.stat().st_size for file in cache.rglob("records")) == 32 * (8 * 8 * 3 * 2)


def test_wrong_arguments_are_refused_before_any_reader_is_imported(tmp_path):
    code = """if True:
        import sys
        from fedx_flower.cli import app
        for words in sys.argv[1:]:
            assert app(["data", "check", *words.split()], standalone_mode=False) == 2
        assert not {"fedx_flower.data", "torch", "flwr"} & set(sys.modules)
    """
    refused = {
        f"{tmp_path} --set clints=3": "nearest valid one is clients",
        f"{tmp_path} --set data.seasons=summer --set data.alpha=1": "not dirichlet",
        f"{tmp_path}/absent": "absent does not exist",
        "demo --preset eurosat": "--preset is for a data path",
    }
    done = subprocess.run([sys.executable, "-c", code, *refused], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stderr.splitlines(), refused.values(), strict=True):
        assert message in line


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    geotiff(tmp_path / "crop/0.tif", np.ones((8, 8, 2), "uint16"))
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(FedXError, match=r"\[imagery\] extra"):
        load_folder(tmp_path, 0)


def site(root, classes=CLASSES, bands=("nir", "red"), scale=1, dtype="float32"):
    """The near infrared tells a tile's class."""
    for name in classes:
        values = {"nir": 1000 * (1 + CLASSES.index(name.lower())), "red": 500}
        for number in range(8):
            tile = np.full((8, 8, 2), [values.get(band, 0) + number for band in bands]) * scale
            geotiff(root / name / f"{number}.tif", tile.astype(dtype), bands)
    return root


def run_at_nodes(tmp_path, folders, **given):
    given |= {"data.name": "folder", "data.path": tmp_path / "server", "method": "fedavg"}
    given |= {"model.name": "resnet6", "train.epochs": 8, "train.batch-size": 8}
    settings = load_settings("demo", {"data.partition": "site", "num-server-rounds": 1} | given)
    grid = LocalGrid(make_client_app(lambda _context: settings), 2)
    for context, folder in zip(grid.contexts.values(), folders, strict=True):
        context.node_config["data.path"] = str(folder or "")
    return Server(settings, None, local=False), grid


def test_sites_take_classes_bands_and_statistics_from_the_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site(tmp_path / "server")
    plain = [site(tmp_path / "a", ["water"]), site(tmp_path / "b")]
    other = [site(tmp_path / "c", ["WATER"], ("red", "nir")), plain[1]]
    held = holdings(tmp_path / "server", partition="site", sites=other)
    data, shard = held.shard(0)
    assert (data.classes, data.mean) == (CLASSES, held.data.mean)
    assert data.labels[shard].tolist() == [2] * 8
    assert data.images[shard][0, 0, 0].tolist() == [3000, 500]

    server, grid = run_at_nodes(tmp_path, plain)
    expected = server.run(grid)["model_sha256"]
    server, grid = run_at_nodes(tmp_path, other)
    shutil.rmtree(tmp_path / "server")  # sites never see it
    assert server.run(grid)["model_sha256"] == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: (site(root) / "crop").rename(root / "rice").parent, "has the class rice"),
        (lambda root: site(root, bands=("nir", "blue")), "no band red"),
        (lambda root: site(root, dtype="uint16"), "pixels are uint16"),
        (lambda root: site(root, scale=1e-4), "same units"),
        (lambda root: site(root, scale=0.08), "same units"),
        (lambda root: site(root, scale=20), "same units"),
        (lambda root: None, "has no folder"),
    ],
)
def test_a_site_that_differs_is_left_out(tmp_path, monkeypatch, make, message):
    monkeypatch.chdir(tmp_path)
    site(tmp_path / "server")
    server, grid = run_at_nodes(tmp_path, [make(tmp_path / "a"), site(tmp_path / "b")])
    assert server.run(grid)["replies_left_out"] == 1
    assert message in server.folder.rows[0]["left_out"][0]


def test_a_shared_folder_must_be_the_same_at_a_client(tmp_path):
    server = holdings(class_folders(tmp_path))
    np.testing.assert_equal(Holdings(server.settings, server.schema).shards, server.shards)
    with pytest.raises(FedXError, match=r"has its own data.*partition=site"):
        server.shard(0, tmp_path)


def test_a_client_with_other_data_than_the_servers_stops_the_run(tmp_path):
    given = {"data.name": "folder", "data.path": class_folders(tmp_path / "tiles"), "clients": 1}
    settings = load_settings("demo", given | {"method": "fedavg"})
    server = Server(settings, tmp_path / "run")
    (tmp_path / "tiles/crop/0.png").rename(tmp_path / "tiles/crop/00.png")
    with pytest.raises(FedXError, match="other images, labels or splits"):
        server.run(LocalGrid(make_client_app(lambda _context: settings), 1))


def test_a_grey_site_does_not_pass_for_a_coloured_one(tmp_path):
    server = holdings(class_folders(tmp_path / "server"), partition="site")
    (tmp_path / "site/crop").mkdir(parents=True)
    Image.new("L", (8, 8), 2).save(tmp_path / "site/crop/0.png")
    with pytest.raises(FedXError, match="have one band"):
        server.shard(0, tmp_path / "site")
