"""From a grid file to the settings of each run. docs/comparing.md describes the file."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedx_flower.app.settings import KEYS, LISTS, Settings, load_settings
from fedx_flower.app.settings_file import (
    PRESETS,
    find_file,
    flatten,
    lay_over,
    preset_names,
    read_table,
    resolve_toml_path,
    with_paths,
)
from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home

MOST_RUNS = 10_000
GRIDS = PRESETS / "grids"
_IN_FOLDER_NAMES = ("prune.scorer", "prune.scope", "prune.rate", "prune.quantile")
_ALWAYS_TOLD = ("prune.rate", "prune.quantile", "wire.ratio", "wire.budget")
_IN_NAMES = ("preset", "method", "prune.scorer")


@dataclass(frozen=True)
class Row:
    """Runs that differ in their seed alone."""

    name: str
    keys: dict[str, Any]
    runs: list[Settings]


@dataclass(frozen=True)
class Grid:
    title: str
    rows: list[Row]
    files: list[Path]
    """The grid file and the settings files that it names."""

    @property
    def runs(self) -> list[Settings]:
        return list(dict.fromkeys(run for row in self.rows for run in row.runs))

    @property
    def columns(self) -> list[str]:
        """The settings that tell rows of one name apart, and rates or ratios that tell any."""
        first = {row.name: row.keys for row in reversed(self.rows)}

        def stands_out(row: Row, key: str) -> bool:
            other = self.rows[0].keys if key in _ALWAYS_TOLD else first[row.name]
            return row.keys.get(key) != other.get(key)

        return [key for key in KEYS if any(stands_out(row, key) for row in self.rows)]


def read_grid(source: str, overrides: Mapping[str, str]) -> Grid:
    """Check the settings of every run, and group those that count as one."""
    path = find_file(source, GRIDS)
    shared = read_table(path)
    blocks = shared.pop("runs", [{}])
    if not blocks or not isinstance(blocks, list) or not all(isinstance(b, dict) for b in blocks):
        raise FedXError(f"In {path}, each block of runs must begin with a line [[runs]].")
    if odd := [key for key in shared if key.startswith("runs.")]:
        raise FedXError(f"{odd[0]} is not a setting. Begin a block with [[runs]], not [runs].")
    given = {key.lower(): _typed(key.lower(), value) for key, value in overrides.items()}
    block_axes, run_count = [], 0
    for number, block in enumerate(blocks, 1):
        with _attribute_errors_to_block(path, number, block):
            axes = {k: _axis(k, v) for k, v in lay_over(shared, flatten(block)).items()}
            if "name" in axes and (named := [key for key in _IN_NAMES if key in given]):
                raise FedXError(f"--set {named[0]} would belie the name {axes['name'][0]}.")
            axes = lay_over(axes, {key: _axis(key, value) for key, value in given.items()})
        block_axes.append(axes)
        if (run_count := run_count + math.prod(map(len, axes.values()))) > MOST_RUNS:
            raise FedXError(f"The grid in {path} has more than {MOST_RUNS:,} runs.")
    rows: dict[str, Row] = {}
    files, seen_runs = {path}, set()
    for number, (block, axes) in enumerate(zip(blocks, block_axes, strict=True), 1):
        with _attribute_errors_to_block(path, number, block):
            for name, preset, settings in _expand(axes, path.parent, given):
                keys = {k: v for k, v in settings.in_effect().items() if k != "seed"}
                row = rows.setdefault(json.dumps([name, keys]), Row(name, keys, []))
                files.add(expand_home(preset))
                if (name, settings) not in seen_runs:
                    seen_runs.add((name, settings))
                    row.runs.append(settings)
    return Grid(path.stem, list(rows.values()), sorted(files))


@contextmanager
def _attribute_errors_to_block(path: Path, number: int, block: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (FedXError, ValueError) as error:
        location = f"Block {number} of the runs in {path}: " if block else ""
        raise FedXError(f"{location}{error}") from None


def folder_name(settings: Settings) -> str:
    """Name a run after its settings, so that it is found again however the grid has changed."""
    told = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:10]
    keys = settings.in_effect()
    words = [str(keys[key]) for key in _IN_FOLDER_NAMES if key in keys]
    return "-".join([settings.method, *words, f"seed{settings.seed}", digest])


def _expand(
    axes: Mapping[str, list[Any]], folder: Path, given: Mapping[str, Any]
) -> Iterator[tuple[str, str, Settings]]:
    """Yield each combination's row name, preset and settings."""
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        unset = [key for key in chosen if key in KEYS and chosen[key] == ""]
        chosen = {key: value for key, value in chosen.items() if key not in unset}
        # Paths in the file start from its folder, and those of --set from the working one.
        chosen = with_paths(chosen, folder) | {k: chosen[k] for k in given if k in chosen}
        preset, name = str(chosen.pop("preset", "demo")), chosen.pop("name", None)
        if preset not in preset_names() and "preset" not in given:
            preset = str(resolve_toml_path("preset", preset, folder))
        settings = Settings.model_validate(load_settings(preset, chosen).in_effect())
        yield settings.method if name is None else str(name), preset, settings


def _axis(key: str, value: Any) -> list[Any]:
    """A list is several runs, unless one run takes a list there."""
    if not isinstance(value, list) or (
        key in LISTS and not any(isinstance(v, list) for v in value)
    ):
        return [value]
    if not value:
        raise FedXError(f"{key} is an empty list, which leaves no runs.")
    return value


def _typed(key: str, text: str) -> Any:
    """Read `--set seed=[0,1,2]`."""
    if key in LISTS or not (found := re.fullmatch(r"\[(.*)\]", text)):
        return text
    return [item.strip(" '\"") for item in found[1].split(",") if item.strip()]
