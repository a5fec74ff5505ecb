"""No verb loses an output or an input, uses a damaged model, or exposes private files."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import safetensors.numpy
from file_limits import get_mode, limit_file_size, set_umask, snapshot_directory
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_inference import CLASSES, PLACE, colour_run, geotiff, painted
from test_report import make_comparison, make_run, page_of, table_of
from typer.testing import CliRunner

from fedx_flower import FedXError, load_model
from fedx_flower.app.recorder import Recorder
from fedx_flower.cli import app
from fedx_flower.cli.run import _write_run_report
from fedx_flower.compare.grid import read_grid
from fedx_flower.compare.tasks import plan_tasks
from fedx_flower.compare.worker import work
from fedx_flower.inference.model_file import read_metadata, serialize_model
from fedx_flower.inference.tiles import find_tiles

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

FAILURE = "Validation accuracy ended at <chance>."
GRID = "num-server-rounds = 2\ndata.fraction = 0.05\ndata.reference = 20\nprune.rate = 0.5\n"


@pytest.fixture(autouse=True)
def _prepare_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with set_umask(0o022):
        yield


@pytest.fixture
def stub_onnx(monkeypatch):
    """Skip tracing, which takes seconds and is tested in test_inference.py."""
    module = "fedx_flower.inference.export"
    monkeypatch.setattr(f"{module}.write_onnx", lambda _, path, about: path.write_text(about))
    monkeypatch.setattr(f"{module}.check_onnx", lambda *_: 0.0)


def run_command(command, *, succeeds=True):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.stderr


def assert_refused(command, message):
    expected = snapshot_directory(Path())
    assert message in run_command(command, succeeds=False)
    assert snapshot_directory(Path()) == expected


def create_run(*, summary=(), **metadata):
    """Write `run/` as earlier releases did, with the model's checksum in the summary only."""
    checksum = hashlib.sha256((colour_run(**metadata) / "model.safetensors").read_bytes())
    Image.fromarray(painted([[1]])).save("tile.png")
    return make_run(Path("run"), model_sha256=checksum.hexdigest(), **dict(summary))


def replace_bytes(path, old, new):
    assert old in Path(path).read_bytes()
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    ("command", "output", "multi_label"),
    [
        ("predict run scene.tif --out out/map.tif --overwrite", "out/map.tif", False),
        ("predict run scene.tif --out out/map.tif --overwrite", "out/map.tif", True),
        ("predict run tile.png --out out/a.csv --overwrite", "out/a.csv", False),
        ("explain run tile.png --out out/a.png --overwrite", "out/a.png", False),
        ("export run --out out --overwrite", "out/model.safetensors", False),
        ("report run", "run/report.html", False),
        ("report .", "report.html", False),
    ],
)
def test_a_failed_write_keeps_the_old_output(stub_onnx, command, output, multi_label):
    create_run(multi_label=multi_label)
    geotiff("scene.tif", painted(np.random.default_rng(0).integers(3, size=(20, 30))))
    make_comparison(Path(), [("old", {}, ["run"])])
    run_command(command)
    replace_bytes("comparison.json", b"old", b"new")
    Path("out/map.tif.ovr" if "map" in command else "unrelated").write_text("overviews")
    expected, size = snapshot_directory(Path()), Path(output).stat().st_size
    for max_bytes in [size // 2] if "report" in command else [0, size // 2, size - 1]:
        with limit_file_size(max_bytes):
            message = run_command(command, succeeds=False)
        assert f"File too large: '{output}'" in message
        assert snapshot_directory(Path()) == expected


def test_a_run_whose_report_cannot_be_written_fails_and_names_the_remedy():
    run = create_run()
    with limit_file_size(100), pytest.raises(FedXError, match=r"(?s)too large.*fedx report run$"):
        _write_run_report(run)


def test_a_truncated_sidecar_is_a_failed_write():
    create_run(multi_label=True)
    geotiff("scene.tif", painted([[0]]), place=PLACE | {"crs": "ESRI:54035"})
    command = "predict run scene.tif --out map.tif --overwrite"
    run_command(command)
    map_bytes, sidecar_bytes = (Path(f"map.tif{end}").stat().st_size for end in ("", ".aux.xml"))
    assert map_bytes < sidecar_bytes
    with limit_file_size(map_bytes):
        assert_refused(command, "File too large")


@pytest.mark.parametrize(
    "command",
    [
        "explain run one --out one/a.png",
        "explain run one --out alias/../one/a.png",
        "explain run links --out one/a.png",
        "explain run one --out hard.png",
        "explain run tile.png --out training/roof/b.png",
        "predict run one/a.png --out names.csv",
        "predict run training --out training/notes.csv",
        "predict run tile.png --out training/notes.csv",
        "predict run tile.png --out summary.csv",
        "predict run/model.safetensors tile.png --out model.csv",
        "predict run outer.vrt --out scene.tif",
        "predict run scene.tif --out sidecar.tif",
        "predict run map.tif.ovr --out map.tif",
        "export run --out linked",
    ],
)
def test_no_input_is_replaced(command):
    run = create_run()
    (run / "settings.toml").write_text(f'"data.path" = "{Path("training").absolute()}"')
    for directory in "one", "links", "training/roof", "linked":
        Path(directory).mkdir(parents=True)
    for path in "one/a.png", "training/roof/b.png":
        shutil.copy("tile.png", path)
    Path("names.csv").write_text("image;class\none\\a.png;roof\n")
    Path("training/notes.csv").write_text("mine")
    shutil.copy(geotiff("scene.tif", painted([[0, 1]])), "map.tif.ovr")
    Path("scene.tif.aux.xml").write_text("<PAMDataset/>")
    rasterio.shutil.copy("scene.tif", "inner.vrt", driver="VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("scene.tif", "inner.vrt"))
    os.link("one/a.png", "hard.png")
    os.link("run/model.safetensors", "model.csv")
    for link, target in {
        "alias": "one",
        "links/a.png": "../one/a.png",
        "summary.csv": "run/summary.json",
        "sidecar.tif": "scene.tif.aux.xml",
        "linked/model.json": "../run/rounds.jsonl",
    }.items():
        Path(link).symlink_to(target)
    assert_refused(f"{command} --overwrite", "is an input")


@pytest.mark.parametrize(
    "command",
    ["predict run . --out a.csv", "explain run tile.png --out a.png", "predict run scene.tif"],
)
def test_an_earlier_output_among_the_tiles_is_replaced_on_request(command):
    (create_run() / "settings.toml").write_text(f'"data.path" = "{Path.cwd()}"')
    geotiff("scene.tif", painted([[0, 1, 2, 0]]))
    run_command(command)
    assert_refused(command, "--overwrite")
    run_command(f"{command} --overwrite")
    assert [tile.path.name for tile in find_tiles([Path()])] == ["scene.tif", "tile.png"]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("out", ["tiles/labels.csv", "reviewed.csv"])
def test_edited_predictions_are_not_replaced(out, multi_label):
    create_run(multi_label=multi_label)
    Path("tiles").mkdir()
    shutil.copy("tile.png", "tiles")
    Image.new("RGBA", (16, 16)).save("tiles/blank.png")
    command = f"predict run tiles --out {out} --overwrite"
    for _ in range(2):
        run_command(command)
    header, blank_row, row = Path(out).read_text().splitlines()
    file, _, scores = row.split(",", 2)
    for lines in [
        [header, blank_row, f'{file},"{CLASSES[0]}",{scores}'],
        [header, blank_row.replace('""', f'"{CLASSES[0]}"', 1), row],
        [f'{header},"note"', f'{row},"checked"'],
        [header.replace('"', ""), row.replace('"', "")],
    ]:
        Path(out).write_text("\n".join(lines))
        assert_refused(command, "a label table or edited predictions")


def test_a_comparison_replaces_none_of_its_inputs():
    run = make_run(Path("out/runs/a"))
    (run / "settings.toml").write_text(f'"data.path" = "{Path("out/table.csv").absolute()}"')
    make_comparison(Path("out"), [("a", {}, ["runs/a"])])
    for path in "out/table.csv", "out/.lock":
        Path(path).touch()
    assert_refused("report out", "is an input")
    Path("grid.toml").write_text("data.name = 'folder'\ndata.path = 'out/table.csv'")
    assert_refused("compare grid.toml --out out", "is an input")
    Path("grid.toml").write_text(GRID)
    (task,) = plan_tasks(read_grid("grid.toml", {}).runs, Path("out"))
    task.folder.mkdir()
    assert_refused(f"compare {shutil.copy('grid.toml', task.folder)} --out out", "would delete it")


@given(st.data())
def test_any_flipped_bit_of_a_model_file_is_detected(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "flipped.safetensors"
    content = bytearray(serialize_model({"w": np.ones(3)}, {"classes": ["0" * 64, "b"]}))
    path.write_bytes(content)
    assert read_metadata(path)["classes"] == ["0" * 64, "b"]
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    with pytest.raises(FedXError, match=r"flipped\.safetensors.*damaged"):
        read_metadata(path)


@pytest.mark.parametrize(
    "command",
    ["predict run tile.png", "explain link tile.png", "export run/model.safetensors", "report run"],
)
def test_an_older_model_is_checked_against_its_summary(command):
    create_run()
    Path("link").symlink_to("run/model.safetensors")
    replace_bytes("run/model.safetensors", b"roof", b"road")
    assert_refused(command, "checksum in")


def test_an_export_records_its_checksums_and_the_failure_of_its_run(stub_onnx):
    create_run(summary={"failure": FAILURE})
    assert run_command("export run --out out").count(FAILURE) == 1
    assert Path("out/SHA256SUMS").read_text() == "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(Path("out").glob("model.*"))
    )
    shutil.copy("out/model.safetensors", "bare.safetensors")
    for command in "predict run", "predict out", "explain bare.safetensors":
        assert run_command(f"{command} tile.png").count(FAILURE) == 1
    assert load_model("bare.safetensors").classes == tuple(CLASSES)
    replace_bytes("bare.safetensors", b"roof", b"road")
    shutil.copy("run/model.safetensors", "out")
    for path, message in ("bare.safetensors", "its own SHA-256"), ("out", "SHA256SUMS"):
        with pytest.raises(FedXError, match=message):
            load_model(path)


def test_model_files_past_a_limit_are_refused():
    safetensors.numpy.save_file({}, "deep", {"fedx": "[" * 5000 + "]" * 5000})
    safetensors.numpy.save_file({}, "header", {"fedx": " " * 2**24})
    Path("huge").touch()
    os.truncate("huge", 2**34)
    colour_run(classes=["a"] * 70_000)
    for path, message in {
        "deep": "deep is nested too deeply",
        "header": "header is over the limit",
        "huge": "huge is too large",
        "run": "over 65,535 classes",
    }.items():
        with pytest.raises(FedXError, match=message):
            load_model(path)


@pytest.mark.parametrize(
    "name", ["settings.toml", "summary.json", "rounds.jsonl", "cut.json", "comparison.json"]
)
def test_a_report_refuses_a_file_past_a_limit(name):
    path = make_run(Path("run")) / name
    path.write_text("a = " * name.endswith("toml") + "[" * 5000 + "]" * 5000 + "\n")
    assert f"{path} is nested too deeply" in run_command("report run", succeeds=False)
    os.truncate(path, 2**31)
    assert f"{path} is too large" in run_command("report run", succeeds=False)


def test_opening_a_run_or_a_comparison_makes_it_private(stub_onnx):
    (create_run() / "cut.json").write_text("{}")
    shutil.copytree("run", "old/runs/a")
    make_comparison(Path("old"), [("a", {}, ["runs/a"])])
    working_mode = get_mode(Path())
    run_command("predict run tile.png --out shared/a.csv")
    run_command("explain run tile.png --out shared/a.png")
    run_command("export run --out shared")
    run_command("report old")
    for root in Path("run"), Path("old"):
        assert {get_mode(path) for path in (root, *root.rglob("*"))} == {0o700, 0o600}
    modes = {path.name: get_mode(path) for path in Path("shared").iterdir()}
    assert (modes.pop("a.png"), set(modes.values())) == (0o600, {0o644})
    assert (get_mode(Path()), get_mode(Path("shared"))) == (working_mode, 0o755)


def test_a_run_that_ends_at_chance_is_finished_private_and_marked(monkeypatch):
    monkeypatch.setattr(Recorder, "_diagnose_failure", lambda _: FAILURE)
    Path("grid.toml").write_text(GRID)
    (task,) = plan_tasks(read_grid("grid.toml", {}).runs, Path("out"))
    with set_umask(0):
        work(task)
    assert task.is_finished()
    assert {"cut.json", "report.html", "flower.log"} < {p.name for p in task.folder.iterdir()}
    assert {get_mode(path) for path in task.folder.glob("[!.]*")} == {0o600}
    assert get_mode(task.folder) == 0o700
    assert f"This run failed. {FAILURE}" in page_of(task.folder).text

    make_comparison(Path("out"), [])
    expected = snapshot_directory(task.folder)
    assert "FAILED" in run_command("compare grid.toml --out out")
    assert snapshot_directory(task.folder) == expected
    assert "1, with 1 failed" in Path("out/table.md").read_text()
    assert table_of(Path("out"))[0]["seeds_failed"] == "1"
    assert FAILURE in page_of(Path("out")).text
