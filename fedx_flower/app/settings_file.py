"""Settings files as users save them, before any value is checked."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home
from fedx_flower.parsing import format_windows_path_hint, read_toml

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel; beside it in a checkout and in Flower's app bundle.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ALTERNATIVES = (("prune.rate", "prune.quantile"), ("wire.ratio", "wire.budget"))
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_ESCAPES = {"\b": r"\b", "\f": r"\f", "\x1b": r"\e"}
"""TOML's escape sequences that `ascii` spells otherwise."""


def as_path(text: str | Path, base: Path = Path()) -> Path:
    """Read a path that may have been written on Windows."""
    path = base / expand_home(text)
    return path if os.path.lexists(path) else base / expand_home(str(text).replace("\\", "/"))


def as_items(value: Any) -> list[str]:
    """Read a list, or a text with commas or semicolons, which is all that `flwr run` can pass."""
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in re.split("[,;]", value.strip("[]"))]
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) for item in items if item not in ("", None)]


def preset_names(folder: Path = PRESETS) -> list[str]:
    return sorted(file.stem for file in folder.glob("*.toml"))


def find_file(source: str, presets: Path = PRESETS) -> Path:
    names = preset_names(presets)
    path = presets / f"{source}.toml" if source in names else expand_home(source)
    if not path.is_file():
        raise FedXError(f"{source} is no file and no preset.{nearest(source, names)}")
    return path


def read_table(path: Path) -> dict[str, Any]:
    """Read a file into dotted keys."""
    try:
        return flatten(read_toml(path))
    except ValueError as error:
        raise FedXError(f"Cannot read {path}: {error}") from None


def resolve_toml_path(key: str, text: str, base_directory: Path) -> Path:
    """Return the path `text` of a TOML file, unless escape sequences have corrupted it."""
    path = as_path(text, base_directory)
    if _CONTROL_CHARACTER.search(text) and not os.path.lexists(path):
        typed = _CONTROL_CHARACTER.sub(lambda m: _ESCAPES.get(m[0], ascii(m[0])[1:-1]), text)
        raise FedXError(
            f'{key} = "{typed}" has a control character, and no such path exists. '
            + format_windows_path_hint(typed)
        )
    return path


def with_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Let relative paths start from a file's folder."""
    values = dict(values)
    if isinstance(data := values.get("data.path"), str):
        values["data.path"] = resolve_toml_path("data.path", data, folder)
    if "data.sites" in values:
        values["data.sites"] = [
            resolve_toml_path("data.sites", site, folder) for site in as_items(values["data.sites"])
        ]
    return values


def lay_over(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override also displaces its alternative."""
    displaced = {key for pair in ALTERNATIVES if overrides.keys() & pair for key in pair}
    return {key: value for key, value in values.items() if key not in displaced} | dict(overrides)


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key.lower()
        found = flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
        if twice := flat.keys() & found.keys():
            raise ValueError(f"{twice.pop()} is set twice")
        flat |= found
    return flat


def nearest(word: str, choices: Iterable[str]) -> str:
    (found,) = difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=0)
    return f" The nearest valid one is {found}."
