import base64
import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
import torch
import typer
from markdown_it import MarkdownIt
from PIL import Image
from typer.testing import CliRunner

from fedx_flower.app import evidence
from fedx_flower.app.report import write_report
from fedx_flower.app.report.run import read_run
from fedx_flower.app.settings import load_settings
from fedx_flower.app.workload import Workload
from fedx_flower.cli.report import report
from fedx_flower.data.dataset import Dataset, seeded_splits
from fedx_flower.errors import FedXError
from fedx_flower.federation.cut import Cut
from fedx_flower.federation.payload import from_state_dict
from fedx_flower.pruning.find import find_units
from fedx_flower.pruning.masks import axis_masks
from fedx_flower.wire.snapshot import Snapshot, with_masks

NASTY = ["<script>alert(1)</script>", "=1+1;@x", "_a $\\frac$ | *b* \\|", "森林\n&amp; [c](d)"]
SIZES = {"bytes_dense": 12_000_000, "params_dense": 1000, "params_kept": 250}
TAGS = "html head meta title style body h1 h2 h3 p div dl dt dd small span b i ul li img svg path "
TAGS += "table thead tbody tr th td figure figcaption details summary"


class Page(HTMLParser):
    """What a browser would show."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.sources, self.rows, self._in_cell = "", set(), [], [], False
        self.feed(html)
        self.text = " ".join(self.text.split())
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for key, value in attrs if key in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")
        self.text += " " * (tag in ("dt", "dd"))

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    def row(self, name):
        return next([cell for cell in row[1:] if cell] for row in self.rows if row[0] == name)

    def images(self, kind):
        start = f"data:image/{kind};base64,"
        return [base64.b64decode(s.removeprefix(start)) for s in self.sources if start in s]

    def plots(self):
        return [list(ElementTree.fromstring(svg).itertext()) for svg in self.images("svg+xml")]


def page_of(folder, **how):
    page = Page(write_report(folder, **how).read_text("utf-8"))
    assert page.tags <= set(TAGS.split())
    assert all(source.startswith("data:image/") for source in page.sources)
    return page


def line(text):
    return " ".join(text.split())


def make_run(folder, score=0.9, *, metric="accuracy", rounds=2, nodes=None, done=True, **more):
    """With no more than this, the folder is as the first release wrote it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "settings.toml").write_text('num-server-rounds = 2\n"long.gone" = true\n')
    scores = {f"val_{metric}": score / 2}
    rows = [
        {"round": n, **scores, "bytes_up": 500 * n, "bytes_down": 1500 * n, **SIZES, "seconds": 1}
        | ({"nodes": nodes} if nodes else {})
        for n in range(1, rounds + 1)
    ]
    (folder / "rounds.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"format_version": 1, metric: score, **scores, "bytes_up": 1000, "bytes_down": 3000}
    if done:
        (folder / "summary.json").write_text(json.dumps(summary | SIZES | {"seconds": 5} | more))
    return folder


def make_comparison(folder, rows, columns=(), failed=None, title="grid"):
    rows = [{"name": name, "settings": settings, "runs": runs} for name, settings, runs in rows]
    listing = {"title": title, "columns": columns, "rows": rows, "failed": failed or {}}
    (folder / "comparison.json").write_text(json.dumps({"format_version": 1, **listing}))


def table_of(folder):
    return list(csv.DictReader(io.StringIO((folder / "table.csv").read_text("utf-8-sig"))))


def a_cut(multi_label=False):
    """Return a workload of five bands, its model, and that model cut to a quarter of its units."""
    work = Workload(load_settings("demo", {"train.device": "cpu"}))
    labels = np.arange(80) % 4
    if multi_label:
        labels = np.eye(4, dtype=bool)[labels] | (np.arange(4) == 0)
    images = np.random.default_rng(0).normal(size=(80, 16, 24, 5)).astype(np.float32)
    images[:, 0, 0] = np.nan
    splits, bands = seeded_splits(labels, 0), tuple("abcde")
    work.listed = Dataset(images, labels, splits, tuple(NASTY), (0.0,) * 5, (1.0,) * 5, "", bands)
    model = work.start_model.eval()
    model.fc.bias.data = torch.tensor([-9.0, 9, -9, 3])
    groups = find_units(model, torch.ones(2, 5, 16, 24)).groups
    mask = {group.name: np.arange(group.size) % 4 == 0 for group in groups}
    uncut = Snapshot.dense(from_state_dict(model.state_dict()))
    slim = uncut.under(with_masks(uncut.layout, axis_masks(groups, mask)))
    scores = {name: np.where(kept, 7.0, 1.0) for name, kept in mask.items()}
    return work, uncut, Cut(slim, mask, "Cut.", scores)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_cut_is_recorded_and_shown_and_no_seed_moves(tmp_path, monkeypatch, multi_label):
    monkeypatch.setattr("fedx_flower.relevance.heatmap.FedXError", ())  # LRP must have its rules
    work, uncut, cut = a_cut(multi_label)
    states = torch.get_rng_state(), np.random.get_state()[1:3]
    evidence.record_cut(work, make_run(tmp_path, rounds=0), uncut, cut)
    assert torch.get_rng_state().equal(states[0])
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])

    record = read_run(tmp_path).cut_file
    assert record.groups["conv1"].kept == list(range(0, 32, 4))
    truths = [set(sample.classes) for sample in record.samples]
    assert len(set(map(frozenset, truths))) == 4
    assert all(NASTY[0] in truth if multi_label else len(truth) == 1 for truth in truths)
    for sample in record.samples:
        answer = [NASTY[1], NASTY[3]] if multi_label else [NASTY[1]]
        assert list(sample.before.classes) == list(sample.after.classes) == answer
        assert sample.before.heat != sample.after.heat

    page = page_of(tmp_path)
    assert page.row("conv1") == ["8 of 32", "25%", "70%"]
    assert [Image.open(io.BytesIO(data)).size for data in page.images("jpeg")] == [(24, 16)] * 12
    assert all(line(name) in page.text for name in NASTY)
    assert page.text.count(f"✓ {NASTY[1]}") == 2
    assert page.text.count(f"✗ {NASTY[1]}") == 6
    assert not page_of(tmp_path, tiles=False).sources


def test_without_a_cut_only_the_uncut_model_is_shown(tmp_path):
    work, uncut, _ = a_cut()
    evidence.record_cut(work, make_run(tmp_path, rounds=0), uncut, Cut(uncut, None, "No cut."))
    page = page_of(tmp_path)
    assert len(page.images("jpeg")) == 8
    assert "After the cut" not in page.text


def test_heat_maps_that_fail_cost_only_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "heat_maps", lambda *_: [][0])
    work, uncut, cut = a_cut()
    evidence.record_cut(work, make_run(tmp_path, rounds=0), uncut, cut)
    page = page_of(tmp_path)
    assert "No heat maps could be made: IndexError" in page.text
    assert page.row("conv1")[0] == "8 of 32"


def test_the_oldest_folder_opens_without_torch(tmp_path):
    about = {"fedx": json.dumps({"format_version": 1, "kept_units": {"conv1": [0, 2, 5]}})}
    safetensors.numpy.save_file({}, make_run(tmp_path) / "model.safetensors", about)
    code = """
import sys
from fedx_flower.cli import app
assert not {"matplotlib", "jinja2"} & sys.modules.keys()
sys.modules["torch"] = sys.modules["flwr"] = None
app(["report", sys.argv[1]])
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=300)
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    for figure in "Test accuracy 90.00%", "Bytes sent 4 kB", "3,000x", "25.0% of 1 k", "gone true":
        assert figure in page.text
    assert page.row("conv1") == ["3"]
    assert ["the cut" in plot for plot in page.plots()] == [True] * 4
    assert not any(part in page.text for part in ("by client", "by class", "Heat", "finished"))


def test_an_unfinished_run_says_so_and_sums_each_sites_nodes(tmp_path):
    names = ["site 10", NASTY[0], "site 2", NASTY[0]]
    nodes = {str(n): {"name": x, "bytes_up": n, "bytes_down": 10 * n} for n, x in enumerate(names)}
    make_run(tmp_path, metric="map_micro", rounds=1, nodes=nodes, done=False)
    with (tmp_path / "rounds.jsonl").open("a") as file:
        file.write('{"round": 2, "val_ma')
    page = page_of(tmp_path)
    assert "Rounds so far: 1 of 2" in page.text
    assert "Validation micro mAP 45.00%" in page.text
    assert [row[0] for row in page.rows[1:]] == [NASTY[0], "site 2", "site 10"]
    assert page.row(NASTY[0]) == ["4 B", "40 B", "44 B"]


def test_a_baseline_shows_its_weights_its_classes_and_its_personal_score(tmp_path):
    classes = {
        NASTY[0]: {"accuracy": 0.75, "f1": 0.5, "positives": 4},
        "absent": {"accuracy": 0, "f1": 0, "positives": 0},
    }
    more = {"kept_weights": {"fc.weight": [300, 1200]}, "personal_accuracy": 0.95}
    more["personal_density"] = 0.125
    page = page_of(make_run(tmp_path, rounds=0, per_class=classes, **more))
    assert "Clients' own models 95.00%" in page.text
    assert "Personal weights kept 12.5%" in page.text
    assert page.row("fc.weight") == ["300 of 1,200", "25%"]
    assert (page.row(NASTY[0]), page.row("absent")) == (["4", "50.0%", "75.0%"], ["0"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", '{"format_version": 2}', "format version 2.*Upgrade"),
        ("cut.json", '{"format_version": 2}', "format version 2"),
        ("comparison.json", '{"format_version": 2}', "format version 2"),
        ("comparison.json", "[]", "is damaged"),
        ("summary.json", '{"accuracy": 0.', "is damaged"),
        ("summary.json", '{"val_accuracy": 0.5}', "is damaged, at bytes_up"),
        ("rounds.jsonl", "7\n", "is damaged"),
        ("settings.toml", "= 1", "is damaged"),
        ("model.safetensors", "cut short", "is damaged"),
        ("cut.json", '{"groups": {"a": {"size": 1, "kept": [1], "relevance": []}}}', "is damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (make_run(tmp_path, rounds=0) / name).write_text(content)
    with pytest.raises(FedXError, match=f"{name} .*{message}"):
        write_report(tmp_path)


def test_the_command_says_what_is_wrong(tmp_path, monkeypatch):
    app = typer.Typer()
    app.command()(report)

    def error_for(folder):
        result = CliRunner().invoke(app, [str(folder)])
        assert result.exit_code == 2
        return result.output

    assert "is not a folder" in error_for(tmp_path / "typo")
    assert "neither a run" in error_for(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[report] extra" in error_for(make_run(tmp_path / "a"))
    make_comparison(tmp_path, [("A", {}, ["a"])])
    assert "[report] extra" in error_for(tmp_path)
    assert table_of(tmp_path)[0]["test_mean"] == "0.9"


def test_a_comparison_averages_finished_seeds_and_owns_up_to_the_rest(tmp_path):
    def classes(accuracy):
        return {NASTY[0]: {"accuracy": accuracy, "f1": 0, "positives": 1}}

    def personal(accuracy):
        return {"personal_accuracy": accuracy, "personal_density": accuracy / 4}

    make_run(tmp_path / "a", 0.8, per_class=classes(0.2), **personal(0.5))
    make_run(tmp_path / "b", 0.9, per_class=classes(0.4), **personal(0.7), bytes_up=5000)
    make_run(tmp_path / "failed", 0.1)
    make_run(tmp_path / "going", 0.1, done=False)
    (make_run(tmp_path / "torn") / "summary.json").write_text("{")
    (make_run(tmp_path / "m", 1.0, metric="map_micro", map_macro=0.6) / "cut.json").write_text("{")
    rows = [
        ("A", {"prune.rate": 0.5}, ["a", "b", "failed", "going"]),
        ("A", {"prune.rate": 0.9}, ["torn", "nowhere"]),
        ("M", {}, ["m"]),
    ]
    make_comparison(tmp_path, rows, ["prune.rate"], {"failed": NASTY[0]})
    page = page_of(tmp_path)

    some, none, multi = table_of(tmp_path)
    figures = "seeds test_mean test_sd val_mean personal_mean bytes_up bytes_total times_fewer"
    expected = [2, 0.85, 0.070711, 0.425, 0.6, 3000, 6000, 2000]
    assert [float(some[key]) for key in figures.split()] == expected
    assert (some["personal_density"], multi["personal_density"]) == ("0.15", "")
    assert (none["test_mean"], none["missing"]) == ("", "1 not started, 1 unreadable")
    assert (multi["metric"], multi["test_macro_mean"], multi["test_sd"]) == ("map_micro", "0.6", "")
    cells = "| A | 0.5 | 2 of 4 (1 failed, 1 unfinished) | accuracy | 85.00 ± 7.07 |"
    cells += "  | 60.00 ± 14.14 | 15.00 ± 3.54 |"
    assert cells in (tmp_path / "table.md").read_text("utf-8")

    assert f"failed: failed. {NASTY[0]}" in page.text
    assert "cut.json is damaged" in page.text
    assert ["A rate 0.5", "30"] in page.rows
    assert {"A (personal: 60.0%; 2 of 4 seeds)", "85.0%", "6 kB", "M"} <= set(page.plots()[0])
    for name in "bytes", "round", "rate":
        with Image.open(tmp_path / f"score-against-{name}.png") as plot:
            assert plot.width >= 1200


def test_the_tables_depend_on_neither_times_nor_places(tmp_path):
    tables = []
    for folder, seconds in (tmp_path / "one", 1), (tmp_path / "two", 99):
        make_run(folder / "a", rounds=0, seconds=seconds)
        make_comparison(folder, [("A", {}, ["a", "b"])], failed={"b": f"Died in {folder}."})
        (folder / "score-against-rate.png").write_text("of an earlier grid")
        write_report(folder)
        tables.append([(folder / name).read_bytes() for name in ("table.md", "table.csv")])
        assert not (folder / "score-against-rate.png").exists()
    assert tables[0] == tables[1]


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_pages_plots_markdown_and_csv(tmp_path):
    make_run(tmp_path / "a")
    rows = [(name, {"-key": name, "prune.quantile": 0.1}, ["a"]) for name in NASTY]
    rows += [("sweep", {"prune.quantile": n / 10}, ["a"]) for n in range(1, 7)]
    make_comparison(tmp_path, rows, ["-key", "prune.quantile"], title=NASTY[2])
    page, lines = page_of(tmp_path), [line(name) for name in NASTY]
    markdown = MarkdownIt("js-default", {"html": True})
    rendered = Page(markdown.render((tmp_path / "table.md").read_text("utf-8")))
    assert rendered.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert [row[:2] for row in rendered.rows[1:5]] == [[text, text] for text in lines]
    for text in lines:
        assert page.row(f"{text} {text}, quantile 0.1")[0] == text
    assert [set(lines) <= set(plot) for plot in page.plots()] == [True] * 3
    cells = [(row["name"], row["'-key"]) for row in table_of(tmp_path)[:4]]
    assert cells == [(text, text) for text in (NASTY[0], "'=1+1;@x", *NASTY[2:])]


def test_a_comparison_with_no_finished_run_has_a_report(tmp_path):
    make_comparison(tmp_path, [("A", {"prune.rate": 0.5}, ["a"])], ["prune.rate"])
    assert page_of(tmp_path).row("A rate 0.5") == ["0.5", "0 of 1 (1 not started)"]


def test_a_large_grid_gets_a_panel_for_each_model(tmp_path):
    make_run(tmp_path / "a", rounds=0)
    rows = [(f"m{n}", {"model.name": net}, ["a"]) for n in range(11) for net in ("big", "small")]
    make_comparison(tmp_path, rows, ["model.name"])
    (plot,) = page_of(tmp_path).plots()
    assert (plot.count("big"), plot.count("small"), plot.count("m10")) == (1, 1, 2)
