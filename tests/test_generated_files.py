"""The product's own outputs inside a tile directory."""

import csv
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from tile_files import write_class_directories

from fedx_flower.app.report.sheet import heat_sheet
from fedx_flower.data.folder import load_folder
from fedx_flower.errors import FedXError
from fedx_flower.inference.map_file import create_map
from fedx_flower.inference.table import write_table
from fedx_flower.run_files import SOFTWARE

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture
def tiles(tmp_path):
    return write_class_directories(tmp_path / "tiles")


def get_labels(path):
    data = load_folder(path, 0)
    assert "UNUSED" not in data.description
    return [data.classes[label] for label in data.labels]


EXPECTED_LABELS = ["crop"] * 5 + ["water"] * 5


def format_predictions(tiles, classes=("crop", "water"), chosen=(0,)):
    model = SimpleNamespace(classes=classes, multi_label=len(chosen) != 1, batch_size=4)
    model.score, model.chosen = lambda x: np.full((len(x), len(classes)), 0.25), lambda _: chosen
    images = ((SimpleNamespace(path=path), np.ones((8, 8, 1))) for path in tiles.rglob("*.png"))
    write_table(model, images, output := io.StringIO(), print)
    return output.getvalue()


def resave_as_spreadsheet(text):
    """Add a title and a column, and use semicolons, decimal commas, CRLF and a byte-order mark."""
    csv.writer(output := io.StringIO(), delimiter=";").writerows(
        [["Results"], *(["note", *row] for row in csv.reader(io.StringIO(text)))]
    )
    return "\ufeff" + output.getvalue().replace("0.25", "0,25")


@pytest.mark.parametrize("name", ["predictions.csv", "labels.csv", "train.CSV", "crop/labels.csv"])
@pytest.mark.parametrize("resave", [str, resave_as_spreadsheet])
@pytest.mark.parametrize(
    "model", [{}, {"chosen": (0, 1)}, {"chosen": ()}, {"classes": ("01", "-a", "b, c")}]
)
def test_predictions_do_not_replace_class_directories(tiles, name, resave, model):
    (tiles / name).write_text(resave(format_predictions(tiles, **model)))
    assert get_labels(tiles) == EXPECTED_LABELS
    assert f"IGNORED, such as {name}" in load_folder(tiles, 0).description


def test_the_users_table_is_used_beside_predictions_even_with_p_columns(tiles):
    rows = [f"{path.name},{'ab'[int(path.stem) % 2]},0.1,0.9" for path in tiles.rglob("*.png")]
    (tiles / "truth.csv").write_text("\n".join(["file,label,p_cloud,p_snow", *rows]))
    (tiles / "labels.csv").write_text(format_predictions(tiles))
    assert get_labels(tiles) == ["a", "b"] * 5


@pytest.mark.parametrize(
    ("titles", "split"), [("image,class,p_a,p_b", ""), ("file,label,p_a,p_b,split", ",train")]
)
def test_the_users_table_may_have_a_probability_for_each_of_its_classes(tiles, titles, split):
    rows = [f"{p.name},{'ab'[int(p.stem) % 2]},0.5,0.5{split}" for p in tiles.rglob("*.png")]
    (tiles / "labels.csv").write_text("\n".join([titles, *rows]))
    assert get_labels(tiles) == ["a", "b"] * 5


@pytest.mark.parametrize(
    ("table", "path"), [("crop/p.csv", "crop"), ("labels.csv", "crop"), ("p.csv", "p.csv")]
)
def test_predictions_as_the_only_labels_are_refused(tiles, table, path):
    (tiles / table).write_text(format_predictions(tiles))
    with pytest.raises(FedXError, match=f"{Path(table).name} is an output of fedx"):
        load_folder(tiles / path, 0)


@pytest.mark.parametrize(("class_count", "multi_label"), [(2, False), (300, False), (3, True)])
def test_maps_pictures_and_comparisons_are_no_tiles(tiles, class_count, multi_label):
    card = SimpleNamespace(classes=[f"c{n}" for n in range(class_count)], multi_label=multi_label)
    for name in "crop/result.tif", "maps/scene.tif":
        with create_map(tiles / name, SimpleNamespace(shape=(8, 8), place={}), card, (4, 4)) as out:
            out.write_strip(1, 0, np.ones((8, 8)))
    heat_sheet(np.ones((8, 12, 1)), ["band1"], [("crop", np.ones((8, 12)))]).save(
        tiles / "water/why.png"
    )
    (info := PngImagePlugin.PngInfo()).add_text("Software", SOFTWARE)
    Image.new("L", (8, 8)).save(tiles / "water/plot.png", pnginfo=info)
    (tiles / "comparison").mkdir()
    Image.new("RGB", (1440, 600)).save(tiles / "comparison/score-against-bytes.png")
    (tiles / "table.csv").write_text("name,params_kept,bytes_dense\n00,1,0\n")
    assert get_labels(tiles) == EXPECTED_LABELS
    assert get_labels(Path(shutil.make_archive(tiles, "zip", tiles))) == EXPECTED_LABELS


def test_a_tile_with_the_size_of_a_heat_map_picture_is_used(tiles):
    Image.new("L", (664, 392), 7).save(tiles / "water/wide-relevance.png")
    assert get_labels(tiles) == [*EXPECTED_LABELS, "water"]
