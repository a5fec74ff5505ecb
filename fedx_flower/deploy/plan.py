"""A deployed run's settings, and how they reach the ServerApp and the ClientApps."""

import os
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from fedx_flower.app.settings import Settings, load_settings
from fedx_flower.app.settings_file import find_file, preset_names, read_table
from fedx_flower.deploy.folders import Folder
from fedx_flower.errors import FedXError
from fedx_flower.parsing import read_json
from fedx_flower.run_files import SETTINGS

DATA_FILE = "data.path"
"""In the server's state: the tiles that it was started with, if any."""
NAMES_FILE = "names.json"
"""In the server's state: the names of the latest run's sites. The plan would tell every site."""
RELEASE = version("fedx-flower")
_BY_SITE = {"data.name": "folder", "data.partition": "site"}
_OF_THE_DEPLOYMENT = (*_BY_SITE, "data.sites", "data.alpha", "clients")
_NO_FILTERS = dict.fromkeys(["data.countries", "data.seasons"])
_BECAUSE = "each site is a client, with its own folder."


class Plan(BaseModel):
    """All that a run needs. It is the one value of Flower's run config.

    Attributes:
        nodes: The node id of each client, in order.
        home: The server's folder when the run was started.
        rounds: How many rounds were finished by then.
        crashes: How often it had crashed since a round was last finished.
    """

    settings: dict[str, Any]
    out: Path
    nodes: list[int]
    resume: bool = False
    release: str = RELEASE
    home: Path | None = None
    rounds: int = 0
    crashes: int = 0

    @classmethod
    def of(cls, run_config: Mapping[str, Any]) -> Self:
        return cls.model_validate_json(run_config["plan"])

    def at(self, home: Path) -> Self:
        """Return the plan for the server's folder where it is now. Runs inside it move along."""
        out = self.out
        if self.home and out.is_relative_to(self.home):
            out = home / out.relative_to(self.home)
        return self.model_copy(update={"home": home, "out": out})

    def checked_settings(self, overrides: Mapping[str, str] | None = None) -> Settings:
        return load_settings("demo", {**self.settings, **_allowed(overrides or {})})

    def site_names(self) -> list[str]:
        """Return the name of each client. Only the server knows them."""
        return read_json(Folder(self.home).state(NAMES_FILE)) if self.home else []


def portable_settings(source: str) -> dict[str, Any]:
    """Return what a preset or file sets, less what a deployment decides."""
    given = load_settings(source, {"data.name": "folder", **_NO_FILTERS})
    keys = given.model_dump(mode="json", by_alias=True, exclude_unset=True)
    dropped = (*_OF_THE_DEPLOYMENT, "data.path")
    return {key: value for key, value in keys.items() if key not in dropped and value is not None}


def run_settings(
    server: Folder, source: str | None, overrides: Mapping[str, str], warn: Callable[[str], None]
) -> Settings:
    """Lay the deployment's sites and the server's tiles over the user's settings."""
    given = _allowed(overrides)
    if not (clients := len(server.server().sites)):
        raise FedXError("There is no site. Add one with `fedx deploy add`.")
    if source is None:
        server.require(SETTINGS)
    source = source or str(server.path / SETTINGS)
    ours = {**_BY_SITE, **_NO_FILTERS, "clients": clients, "data.sites": None, "data.alpha": None}
    settings, noted = load_settings(source, ours | given), server.state(DATA_FILE)
    written = {} if source in preset_names() else read_table(find_file(source))
    for key, value in written.items():
        if key in ours and str(value).strip().lower() not in ("", str(ours[key])):
            warn(f"{key} = {value} in {source} is not used: {_BECAUSE}")
    started_with = os.fsdecode(noted.read_bytes()) if noted.exists() else None
    return settings.model_copy(
        update={"data_path": server.data(settings.data_path or started_with)}
    )


def saved_settings(out: Path, overrides: Mapping[str, str]) -> Settings | None:
    """Lay `overrides` over the settings of the run in `out`, if it came as far as saving them."""
    if not out.is_dir():
        raise FedXError(f"{out} holds no run to resume.")
    given, file = _allowed(overrides), out / SETTINGS
    return load_settings(str(file), given) if file.is_file() else None


def _allowed(overrides: Mapping[str, str]) -> dict[str, str]:
    given = {key.lower(): value for key, value in overrides.items()}
    if fixed := [key for key in _OF_THE_DEPLOYMENT if key in given]:
        raise FedXError(f"{fixed[0]} cannot be set: {_BECAUSE}")
    return given
