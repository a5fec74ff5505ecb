"""`fedx data check` and `fedx data prepare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedx_flower.app.settings_file import as_path, preset_names
from fedx_flower.cli.common import Overrides, say, split_override
from fedx_flower.errors import FedXError

if TYPE_CHECKING:
    from fedx_flower.app.holdings import Holdings
    from fedx_flower.app.settings import Settings

data = typer.Typer(no_args_is_help=True, help="Look at a data set, or decode it ahead of a run.")

Target = Annotated[str, typer.Argument(metavar="PATH")]
Preset = Annotated[
    str | None, typer.Option(metavar="PRESET_OR_TOML", help="The settings to use on PATH.")
]


@data.command()
def check(path: Target, preset: Preset = None, overrides: Overrides = None) -> None:
    """Say what PATH holds and how it is shared out, and name each faulty file.

    PATH is a folder, archive or labels CSV; or a preset or TOML.
    """
    with _holdings(path, preset, overrides) as holdings:
        from fedx_flower.app.survey import survey

        for line in survey(holdings):
            say(line)


@data.command()
def prepare(path: Target, preset: Preset = None, overrides: Overrides = None) -> None:
    """Decode the images that a run needs into the cache, on all cores.

    PATH is a folder, archive or labels CSV; or a preset or TOML.
    """
    with _holdings(path, preset, overrides) as holdings:
        from fedx_flower.data.cache import cache_dir
        from fedx_flower.data.dataset import TooFewError
        from fedx_flower.data.validated import get_value_warnings

        say(holdings.listed.description)
        clients = not holdings.by_site or bool(holdings.settings.data_sites)
        try:
            holdings.prepare(clients=clients)
            warnings = holdings.get_value_warnings(clients=clients)
        except TooFewError as error:
            say(f"Too little for a run by itself: {error}")
            validated, warnings = holdings.get_validated_data(), []
            for indices in validated.splits.values():
                validated.prepare(indices)
                warnings += get_value_warnings(validated, indices)
        for warning in warnings:
            say(warning)
        say(f"Ready in {cache_dir()}")


@contextmanager
def _holdings(path: str, preset: str | None, overrides: list[str] | None) -> Iterator["Holdings"]:
    """Yield the data of a command line, and turn failures into messages and exit codes."""
    code = 2
    try:
        given: dict[str, Any] = {k.lower(): v for k, v in map(split_override, overrides or [])}
        is_preset = path in preset_names() and not as_path(path).exists()
        if is_preset or path.lower().endswith(".toml"):
            if preset is not None:
                raise FedXError(f"--preset is for a data path, and {path} is settings already.")
            preset = path
        else:
            given["data.path"] = as_path(path).absolute()
        settings, code = _settings(preset, given), 1

        from fedx_flower.app.holdings import Holdings

        holdings = Holdings(settings)
        if preset is None and not given.keys() & {"clients", "data.partition"}:
            holdings = holdings.by_country()
        yield holdings
    except (FedXError, OSError) as error:
        for problem in getattr(error, "problems", ()):
            say(problem)
        say(f"Error: {getattr(error, 'summary', error)}", err=True)
        raise typer.Exit(code) from None


def _settings(preset: str | None, given: dict[str, Any]) -> "Settings":
    """Check the settings before the layout is recognised, which lists or unpacks all files."""
    from fedx_flower.app.settings import load_settings

    is_named = preset is not None or "data.name" in given
    filters = {given.get(key, "all").lower() for key in ("data.countries", "data.seasons")}
    likely = "folder" if filters == {"all"} else "bigearthnet"
    settings = load_settings(preset or "demo", given if is_named else given | {"data.name": likely})
    if settings.data_path and not settings.data_path.exists():
        raise FedXError(f"data.path {settings.data_path} does not exist.")
    if is_named:
        return settings
    from fedx_flower.data.detect import data_name_of

    return load_settings("demo", given | {"data.name": data_name_of(given["data.path"])})
