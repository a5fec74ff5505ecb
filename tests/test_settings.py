import re
import tomllib
from pathlib import Path

import pytest
from flwr.common.config import flatten_dict

from fedx_flower.app.run_folder import RunFolder
from fedx_flower.app.settings import KEYS, from_run_config, load_settings
from fedx_flower.app.settings_file import preset_names
from fedx_flower.cli.common import split_override
from fedx_flower.compare.grid import read_grid
from fedx_flower.errors import FedXError

ROOT = Path(__file__).parents[1]


def flwr_defaults():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return flatten_dict(project["tool"]["flwr"]["app"]["config"])


def test_flwr_run_and_the_manual_know_every_key():
    assert flwr_defaults().keys() == {*KEYS, "preset", "out", "resume"}
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `([a-z.-]+)` \|", manual, re.MULTILINE)) >= set(KEYS)


@pytest.mark.parametrize("preset", preset_names())
def test_every_way_to_name_a_preset_gives_the_same_settings(preset):
    file = ROOT / "configs" / f"{preset}.toml"
    expected = load_settings(preset, {})
    assert load_settings(str(file), {}) == expected
    assert from_run_config(flwr_defaults() | {"preset": preset}) == expected
    assert (
        from_run_config(flwr_defaults() | flatten_dict(tomllib.loads(file.read_text()))) == expected
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"prune.rat": "0.9"}, "prune.rat is not a setting.* prune.rate"),
        ({"num_server_rounds": "3"}, "is num-server-rounds"),
        ({"lr": "0.1"}, "is train.lr"),
        ({"method": "fedavrg"}, "method = fedavrg.* one is fedavg"),
        ({"data.seasons": "sumer"}, "one is summer"),
        ({"data.countries": "Serbia"}, "data.name is not bigearthnet"),
        ({"data.name": "folder", "data.path": r"C:\tiles"}, "C: is a Windows drive"),
        ({"data.name": "folder", "data.sites": "a, b"}, "needs data.partition=site"),
        (
            {
                "data.name": "folder",
                "data.partition": "site",
                "data.sites": "a,b",
                "data.path": ".",
            },
            "would serve twice",
        ),
        ({"prune.rate": "90"}, "prune.rate = 90.*less than 1"),
        ({"train.lr": "nan"}, "train.lr = nan"),
        ({"clients": "2.5"}, "clients = 2.5"),
        ({"clients": True}, "clients = True"),
        ({"prune.rate": 0.5, "prune.quantile": 0.5}, "not both"),
        ({"wire.ratio": 10, "wire.budget": "1MB"}, "wire.ratio or wire.budget, not both"),
        ({"wire.budget": "80 parsecs"}, "wire.budget = 80 parsecs"),
        ({"wire.budget": "80,000"}, "without separators"),
        ({"prune.scope": "budgets"}, "one is budget"),
        ({"prune.warmup": 10}, "must be below num-server-rounds"),
        ({"data.alpha": 0.1}, "not dirichlet"),
        ({"num-supernodes": 8}, "Use clients"),
        ({"data.path": "tiles"}, "data.name is demo"),
        ({"model.pretrained": "true"}, "resnet6 has no pretrained"),
        ({"seed": -1, "client": 3}, "(?s)seed = -1.*is clients"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(FedXError, match=message):
        load_settings("demo", overrides)


def test_a_misspelt_preset_is_named():
    with pytest.raises(FedXError, match="one is eurosat-paper"):
        load_settings("eurosat_papr", {})


def test_a_quantile_replaces_the_presets_rate():
    settings = load_settings("eurosat-paper", {"prune.quantile": "0.5"})
    assert (settings.prune_rate, settings.prune_quantile) == (None, 0.5)


@pytest.mark.parametrize("budget", [80_000, "80000", "80kB", "0.08 MB", "640 kbit"])
def test_a_budget_replaces_the_presets_ratio(budget):
    settings = load_settings("eurosat", {"wire.budget": budget})
    assert (settings.wire_ratio, settings.as_keys()["wire.budget"]) == (None, 80_000)


@pytest.mark.parametrize(
    "path", ["'new/tiles'", r"'new\tiles'", r'"new\\tiles"', r'"n\u0065w/t\U00000069les"']
)
@pytest.mark.parametrize("bands", ['["B04", "B03"]', '"B04, B03"', '"B04;B03;"'])
def test_a_file_as_people_save_it_gives_the_clean_settings(tmp_path, path, bands):
    text = (
        f'# Mine\n\nMethod = "FedAvg"\n\n[Data]\nNAME = "Folder"\nbands = {bands}\npath = {path}\n'
    )
    (tmp_path / "mine.toml").write_text(text, "utf-8-sig", newline="\r\n")
    clean = {"method": "fedavg", "data.name": "folder", "data.bands": ["B04", "B03"]}
    expected = load_settings("demo", clean | {"data.path": tmp_path / "new" / "tiles"})
    assert load_settings(str(tmp_path / "mine.toml"), {}) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My settings\nseed = 1\n", "line 1.*\n +My settings"),
        (b"seed = 1; clients = 3\n", "line 1.*\n +seed = 1; clients"),
        (b"seed = 1\nSeed = 2\n", "seed is set twice"),
        ("seed = 1".encode("utf-16"), "as UTF-8"),
    ],
)
def test_a_file_that_is_no_toml_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(FedXError, match=message):
        load_settings(str(tmp_path / "mine.toml"), {})


@pytest.mark.parametrize("line", ['data.path = "{}"', 'data.sites = ["a", "{}"]', 'preset = "{}"'])
@pytest.mark.parametrize("path", [r"C:\tiles\new", r"C:\Users\me", r"d\b\f\r", "..\\my tiles\\"])
def test_a_windows_path_in_double_quotes_gets_a_hint(tmp_path, line, path):
    (tmp_path / "mine.toml").write_text(f"data.name = 'folder'\n{line.format(path)}\n")
    with pytest.raises(FedXError) as raised:
        read_grid(str(tmp_path / "mine.toml"), {})
    assert f"""as '{path}' or "{path.replace(chr(92), "/")}".""" in str(raised.value)


def test_an_escaped_tab_names_a_directory_that_has_one(tmp_path):
    (tmp_path / "a\tb").mkdir()
    (tmp_path / "mine.toml").write_text('data.name = "folder"\ndata.path = "a\\tb"')
    assert load_settings(str(tmp_path / "mine.toml"), {}).data_path == tmp_path / "a\tb"


def test_a_long_value_gives_a_short_error():
    with pytest.raises(FedXError, match="--set seed is over 100,000"):
        split_override("seed=" + "[" * 100_000)
    with pytest.raises(FedXError, match=r"^seed = \[{200}: "):
        load_settings("demo", {"seed": "[" * 5000})


def test_a_runs_settings_can_be_run_again_but_not_into_its_folder(tmp_path):
    settings = load_settings("eurosat-paper", {"data.path": 'odd "name" [1]', "seed": "4"})
    folder = RunFolder(tmp_path, settings).claim()
    with pytest.raises(FedXError, match="already exists"):
        RunFolder(tmp_path, load_settings("demo", {})).claim()
    assert load_settings(str(folder.path / "settings.toml"), {}) == settings


def test_all_of_bigearthnets_bands_are_twelve_though_its_default_is_ten():
    settings = load_settings("bigearthnet", {"data.bands": "ALL", "data.countries": "all"})
    assert (len(settings.data_bands), settings.data_countries) == (12, None)
    assert load_settings("eurosat", {"data.bands": "all"}).data_bands is None
