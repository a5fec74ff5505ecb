"""The manual, held to the product. Commands and snippets come from the pages' own text."""

import csv
import io
import json
import re
import shlex
import shutil
from contextlib import chdir, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pytest
import rasterio
import torch
import typer
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.config import parse_config_args
from local_grid import LocalGrid, blobs
from markdown_it import MarkdownIt
from nets import HandWritten, make
from PIL import Image
from plug_in import (
    REFERENCE,
    START,
    Site,
    flat,
    grid_of,
    message_app,
    record,
    run,
    run_legacy,
    trained,
)
from typer.testing import CliRunner

from fedx_flower import FedX, FedXMod, fedx_mod, load_model
from fedx_flower.app.client import make_client_app
from fedx_flower.app.server import Server
from fedx_flower.app.settings import from_run_config, load_settings
from fedx_flower.cli import app
from fedx_flower.cli.common import split_override
from fedx_flower.cli.progress import RunProgress
from fedx_flower.compare.grid import read_grid
from fedx_flower.deploy.address import Address

ROOT = Path(__file__).parents[1]
CLI = typer.main.get_command(app)


class Block(NamedTuple):
    heading: str
    language: str
    text: str


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text("utf-8")
        self.anchors, self.blocks, self.links, self.spans = [], [], [], []
        tokens = MarkdownIt().enable("table").parse(self.text)
        for before, token in zip([None, *tokens], tokens, strict=False):
            parts = token.children or []
            if token.type == "fence":
                self.blocks.append(Block(self.anchors[-1], token.info, token.content))
            elif before and before.type == "heading_open":
                title = "".join(part.content for part in parts).lower()
                self.anchors.append(re.sub(r"[^\w -]", "", title).replace(" ", "-"))
            self.links += [p.attrs[key] for p in parts for key in ("href", "src") if key in p.attrs]
            self.spans += [part.content for part in parts if part.type == "code_inline"]

    def code(self, language, heading=None):
        found = [block for block in self.blocks if block.language == language]
        return "".join(block.text for block in found if heading in (None, block.heading))

    def commands(self, program, heading=None):
        """The arguments of each call of `program` in the shell blocks."""
        script = self.code("sh", heading).replace("\\\n", "")
        calls = re.findall(rf"(?:^|\s|bin/){program} ([a-z-][^&\n]*)", re.sub("#.*", "", script))
        return [shlex.split(call) for call in calls]


PAGES = {
    str(path.relative_to(ROOT).with_suffix("")).removeprefix("docs/"): Page(path)
    for pattern in ("*.md", "docs/*.md", "examples/*.md")
    for path in sorted(ROOT.glob(pattern))
}
TESTED = set()


def snippet(page, heading):
    """Give a test the Python blocks under a heading, as its argument `code`."""
    TESTED.add((page, heading))
    return pytest.mark.parametrize("code", [PAGES[page].code("python", heading)], ids=[page])


def execute(code, **names):
    exec(code, names)
    return names


def verbs(command=CLI, words=()):
    """Each of the command line's verbs, by its words."""
    if not hasattr(command, "commands"):
        return {words: command}
    inner = [verbs(verb, (*words, name)) for name, verb in command.commands.items()]
    return {key: verb for found in inner for key, verb in found.items()}


def parse(words):
    """Return a command's verb and its arguments, by name."""
    found = [verb for verb in verbs() if tuple(words[: len(verb)]) == verb]
    assert found, f"fedx {shlex.join(words)} has no verb"
    (verb,) = found
    given = verbs()[verb].make_context("fedx", words[len(verb) :]).params
    return " ".join(verb), given | {"set": dict(map(split_override, given.get("overrides") or []))}


def fedx(*commands):
    done = [CliRunner().invoke(app, words, catch_exceptions=False) for words in commands]
    assert [(result.exit_code, result.stderr) for result in done] == [(0, "")] * len(commands)
    return [result.stdout for result in done]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page, anchors = PAGES[name], {page.path: page.anchors for page in PAGES.values()}
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / link.path).resolve() if link.path else page.path
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors[target], link.geturl()


def test_the_readme_links_every_page():
    pages = {f"docs/{file.name}" for file in ROOT.glob("docs/*.md")}
    assert pages <= {urlsplit(link).path for link in PAGES["README"].links}


def test_the_architectures_paths_exist():
    paths = [span for span in PAGES["architecture"].spans if re.fullmatch(r"\w+/[\w.]*", span)]
    assert paths
    assert not [path for path in paths if not (ROOT / "fedx_flower" / path).exists()]


def test_the_manual_names_every_verb_and_option():
    texts = [page.text for name, page in PAGES.items() if name != "CHANGELOG"]
    for words, verb in verbs().items():
        mention = re.compile(rf"(fedx {' '.join(words)}|`{words[-1]})\b")
        pages = " ".join(filter(mention.search, texts))
        assert pages, words
        named = set(re.findall(r"--[\w-]+", pages))
        for option in verb.params:
            if option.param_type_name == "option":
                assert named & {*option.opts, *option.secondary_opts}, (words, option)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.commands("fedx")])
def test_commands_parse_and_their_settings_are_valid(name):
    deployed = Path("runs/first/settings.toml")
    deployed.parent.mkdir(parents=True)
    deployed.write_text("clients = 3\ndata = {name = 'folder', partition = 'site'}")
    for words in PAGES[name].commands("fedx"):
        if words == ["--help"]:
            continue
        verb, given = parse(words)
        if verb in ("run", "deploy run"):
            assert load_settings(given["source"] or "demo", given["set"])
        elif verb == "compare":
            assert read_grid(given["source"], given["set"]).runs
        elif given.get("preset"):
            assert load_settings(given["preset"], given.get("set", {}))
        if verb == "deploy init":
            assert Address.parse(given["address"]).host in given["address"]


def test_flwr_runs_settings_are_valid_and_fit_its_nodes():
    *_, words = PAGES["settings"].commands("flwr")
    options = dict(pairwise(words))
    settings = from_run_config(parse_config_args([options["--run-config"]]))
    assert f"num-supernodes={settings.clients} " in options["--federation-config"]


def test_the_grid_file_has_the_rows_that_the_page_says():
    Path("grid.toml").write_text(PAGES["comparing"].code("toml"))
    rows = read_grid("grid.toml", {}).rows
    (seeds,) = {len(row.runs) for row in rows}
    assert f"This is {len(rows)} rows of {seeds} seeds each." in PAGES["comparing"].text


def test_the_sites_file_names_each_clients_folder():
    Path("sites.toml").write_text(PAGES["own-imagery"].code("toml"))
    assert load_settings("sites.toml", {}).data_sites == (
        Path.cwd() / "north",
        Path.cwd() / "south",
    )


def test_the_table_of_labels_is_read():
    table = PAGES["own-imagery"].code("csv")
    Path("tiles/img").mkdir(parents=True)
    Path("tiles/labels.csv").write_text(table)
    for row in csv.DictReader(io.StringIO(table)):
        Image.new("RGB", (8, 8), "green").save(Path("tiles", row["file"]))
    (shown,) = fedx(PAGES["own-imagery"].commands("fedx")[0])
    assert re.search(r"3 classes:\s+1  crop\s+1  forest\s+1  water", shown)
    assert "2 of 2 images are usable" in shown


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The first run's folder and output. It is shortened, and its clients are in this process."""
    (words,) = PAGES["first-run"].commands("fedx", "train")
    _, given = parse(words)
    short = {"num-server-rounds": 7, "prune.warmup": 5, "data.fraction": 0.6}
    short |= {"train.device": "cpu", "train.precision": "float32"}
    settings = load_settings(given["source"] or "demo", given["set"] | short)
    with chdir(tmp_path_factory.mktemp("first")), redirect_stdout(io.StringIO()) as shown:
        server = Server(settings, Path(given["out"]))
        grid = LocalGrid(make_client_app(lambda _: settings), settings.clients)
        with RunProgress(server) as progress:
            progress.show_summary(server.run(grid, progress.show_round))
    return server.folder.path, shown.getvalue()


@pytest.fixture
def mine(demo):
    return shutil.copytree(demo[0], Path("runs/mine"))


def river():
    """The first run's tile."""
    return execute(PAGES["first-run"].code("python"))["tile"]


def test_the_first_run_prints_lines_like_the_pages(demo):
    def forms(text):
        lines = [line for line in text.splitlines() if re.match("SYNTH|round|Removed|Test", line)]
        return {re.sub(r" *\d[\d.,:]*( [kM]B)?", " N", line) for line in lines}

    assert forms(PAGES["first-run"].code("text")) == forms(demo[1])


@snippet("first-run", "use-the-model")
def test_the_first_runs_model_finds_the_river(demo, code):
    shutil.copytree(demo[0], "runs/hello")
    execute(code)
    labels, heat, _ = fedx(*PAGES["first-run"].commands("fedx", "use-the-model"))
    assert [row["label"] for row in csv.DictReader(io.StringIO(labels))] == ["river"]
    assert heat.startswith("river: ")
    assert Path("drawn-relevance.png").exists()
    assert Path("runs/hello/export/model.onnx").exists()


def write_scene(bands):
    count, height, width = bands.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    with rasterio.open(
        "scene.tif", "w", "GTiff", width, height, count, dtype=bands.dtype, **place
    ) as file:
        file.write(bands)


def mapped_classes(path):
    with rasterio.open(path) as file:
        assert (file.shape, file.crs) == ((128, 128), "EPSG:32633")
        return {file.tags()[f"CLASS_{number}"] for number in np.unique(file.read())}


def rivers():
    return np.tile(np.asarray(river()).transpose(2, 0, 1), (4, 4))


@snippet("using-the-model", "the-export-version-1")
def test_the_model_labels_maps_explains_and_runs_as_onnx(mine, code):
    Path("tiles").mkdir()
    river().save("tiles/river.jpg", quality=95)
    write_scene(rivers())
    fedx(*PAGES["using-the-model"].commands("fedx", "using-the-model"))
    assert '"tiles/river.jpg","river"' in Path("labels.csv").read_text()
    assert mapped_classes("map.tif") == {"river"}
    assert Path("river-relevance.png").exists()
    found = execute(code)
    expected = load_model(mine)(torch.from_numpy(found["pixels"])).detach()
    np.testing.assert_allclose(found["logits"], expected, atol=1e-3)


def test_a_scene_of_reflectances_is_mapped_by_an_rgb_model(mine):
    bands = np.ones((13, 128, 128), np.uint16)
    bands[[3, 2, 1]] = rivers() * (2750 / 255)
    write_scene(bands)
    fedx(*PAGES["using-the-model"].commands("fedx", "bands-and-units"))
    assert mapped_classes("scene-map.tif") == {"river"}


@snippet("using-the-model", "in-python")
def test_the_model_loads_in_python(mine, code, capsys):
    model = execute(code)["model"]
    assert capsys.readouterr().out.strip() in model.classes


@snippet("formats", "the-run-folder-version-1")
def test_the_run_folder_is_as_described(mine, code, capsys):
    summary = execute(code)["summary"]
    assert re.fullmatch(r"\d+\.\d%, with 1\.\d times fewer bytes\n", capsys.readouterr().out)
    fedx(*PAGES["reports"].commands("fedx"))
    assert "data:image/jpeg" not in (mine / "report.html").read_text("utf-8")
    files = {file.name for file in mine.glob("[!.]*")}
    assert "report.html" in files
    assert files | summary.keys() <= set(PAGES["formats"].spans)
    row = json.loads((mine / "rounds.jsonl").read_text().splitlines()[0])
    assert row.keys() <= set(PAGES["formats"].spans)


def plugged(code, **names):
    """Run a snippet in a user's project, which has the names that the pages take for granted."""
    ours = {"FedX": FedX, "FedXMod": FedXMod, "ClientApp": ClientApp}
    return execute(code, model=make("hand-written"), loader=REFERENCE, **ours, **names)


def nodes_of(client_app, count=3):
    """Give a snippet's ClientApp a user's training and evaluation, and some nodes."""
    client_app.train()(message_app())
    client_app.evaluate()(message_app())
    return LocalGrid(client_app, count)


def assert_fewer_bytes(strategy, rounds):
    assert strategy.trained_rounds == list(range(1, rounds + 1))
    assert 0 < strategy.traffic.bytes_up < strategy.traffic.bytes_dense / 8


def assert_trains_with_fewer_bytes(strategy, model, rounds, clients=range(4)):
    assert_fewer_bytes(strategy, rounds)
    goals = [flat(trained([0 * w for w in START.values()], client)) for client in clients]
    assert np.corrcoef(model, goals)[0, 1:].max() > 0.05  # the start model's is 0.01


@snippet("README", "fedx-flower")
def test_the_two_lines_train_with_fewer_bytes(code):
    found = plugged(code)
    model = run(found["strategy"], nodes_of(found["app"]))
    assert_trains_with_fewer_bytes(found["strategy"], model, 3)


@snippet("plugging-in", "in-your-own-flower-app")
def test_the_server_and_the_client_plug_in(code):
    server, client = re.split(r"(?=from flwr.clientapp)", code)
    found = plugged(server, grid=nodes_of(plugged(client)["app"]))
    model = flat(found["model"].state_dict().values())
    assert_trains_with_fewer_bytes(found["strategy"], model, 20)
    assert re.match("Removed|No cut", found["strategy"].verdict)


@snippet("plugging-in", "training-the-slim-model")
def test_a_client_trains_the_slim_model(code):
    sizes = []

    def train_and_reply(model, message):
        sizes.append(sum(parameter.numel() for parameter in model.parameters()))
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    found = plugged(code, Net=HandWritten, train_and_reply=train_and_reply)
    strategy = FedX(model=found["model"], reference=REFERENCE, rate=0.5, fraction_evaluate=0)
    run(strategy, LocalGrid(found["app"], 2), rounds=2)
    assert strategy.trained_rounds == [1, 2]
    assert sizes[-1] <= sizes[0] / 2


@snippet("plugging-in", "the-start-model")
def test_a_shared_start_model_is_not_sent(code):
    found = plugged(code, build_start_model=lambda: make("hand-written"))
    strategy, grid = found["strategy"], nodes_of(found["app"])
    assert_trains_with_fewer_bytes(strategy, run(strategy, grid), 3)
    assert len(blobs(grid.sent)[0]) < 100


@snippet("plugging-in", "other-rules-and-differential-privacy")
def test_other_rules_go_inside(code):
    adam, private = re.split(r"(?=from flwr.clientapp)", code)
    strategy = plugged(adam)["strategy"]
    assert_trains_with_fewer_bytes(strategy, run(strategy, grid_of(4)), 3)
    found = plugged(private, fedx_mod=fedx_mod)
    model = run(found["strategy"], nodes_of(found["app"], 8))
    assert_fewer_bytes(found["strategy"], 3)
    assert np.std(model - flat(START.values())) > 0.05  # the noise, which drowns so few clients


@snippet("plugging-in", "numpyclient-and-flwrserverstrategy")
def test_the_older_api_plugs_in(code):
    found = plugged(code, client_fn=lambda context: Site(context.node_id).to_client())
    model = run_legacy(found["strategy"], LocalGrid(found["app"], 4))
    assert_trains_with_fewer_bytes(found["strategy"], model, 3, clients=range(100, 104))


@snippet("scorers", "your-own")
def test_a_scorer_of_ones_own_chooses_the_units(code):
    strategy = plugged(code)["strategy"]
    run(strategy, grid_of(), rounds=1)  # so the cut is of the start model
    spread, kept = START["fc1.weight"].std(1), strategy.mask["fc1"]
    assert spread[kept].min() > spread[~kept].max()


@snippet("faults", "resuming")
def test_a_strategy_goes_on_from_its_checkpoint(code):
    grids = grid_of(2), grid_of(2)
    first, second = (plugged(code, grid=grid, arrays=record(START))["result"] for grid in grids)
    trainings = [sum(m.metadata.message_type == "train" for m in grid.sent) for grid in grids]
    assert trainings == [40, 0]
    assert second.arrays.object_id == first.arrays.object_id


def test_every_python_block_is_run():
    blocks = [(name, block) for name, page in PAGES.items() for block in page.blocks]
    assert {(name, block.heading) for name, block in blocks if block.language == "python"} == TESTED
