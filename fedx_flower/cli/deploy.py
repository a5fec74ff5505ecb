"""`fedx deploy` and its verbs."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedx_flower.app.settings_file import as_path
from fedx_flower.cli.common import Overrides, failures_as_messages, split_override, warn
from fedx_flower.errors import FedXError

if TYPE_CHECKING:
    from fedx_flower.deploy.control import Control
    from fedx_flower.deploy.folders import Folder

deploy = typer.Typer(no_args_is_help=True, help="Set up and run a federation of real machines.")

Here = Annotated[str, typer.Option(metavar="DIR", help="This machine's folder, from init or add.")]


@deploy.command()
def init(
    address: str,
    sites: list[str],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")] = "deployment",
    preset: Annotated[
        str, typer.Option(metavar="PRESET_OR_TOML", help="The settings to start from.")
    ] = "eurosat",
) -> None:
    """Write a folder for the server and one for each site.

    ADDRESS is where sites reach the server, as HOST or HOST:PORT. SITES are their names.
    """
    from fedx_flower.deploy import scaffold
    from fedx_flower.deploy.address import Address

    with failures_as_messages():
        scaffold.init(as_path(out), parsed := Address.parse(address), sites, preset)
    typer.echo(
        f"The sites {', '.join(sites)} will dial {parsed}.\n"
        f"Move {Path(out, 'server')} to the server, and each folder in {Path(out, 'sites')} to its "
        "site. Keep no copy: each holds a key.\n"
        "In each: ln -sfT /path/to/tiles data && fedx deploy start"
    )


@deploy.command()
def start(
    folder: Here = ".",
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="This machine's tiles. By default, FOLDER/data."),
    ] = None,
) -> None:
    """Run this machine's part, the server's or a site's, until it is stopped."""
    from fedx_flower.deploy import supervisor
    from fedx_flower.deploy.folders import SiteManifest

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s fedx: %(message)s"))
    supervisor.log.addHandler(handler)
    supervisor.log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with _opened(folder) as here, supervisor.claim(here), suppress(KeyboardInterrupt):
        if isinstance(manifest := here.read(), SiteManifest):
            own = here.data(data)
            from fedx_flower.deploy import site

            site.serve(here, manifest, own)
        named = here.data(data) if data else None
        from fedx_flower.deploy import server

        server.serve(here, manifest, named)


@deploy.command()
def run(
    source: Annotated[str | None, typer.Argument(metavar="[PRESET_OR_TOML]")] = None,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A new run folder. By default, one under FOLDER/runs."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the stopped or failed run in --out.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the end.")] = False,
    folder: Here = ".",
) -> None:
    """Train on all sites. The run goes on if this command is ended.

    With no preset or file, the settings are the folder's settings.toml.
    """
    from fedx_flower.deploy.plan import run_settings, saved_settings

    with _opened(folder) as here:
        here.server()
        if resume and (source or not out):
            raise FedXError("--resume takes --out, and no preset: the run keeps its settings.")
        given = dict(map(split_override, overrides or []))
        settings = None if resume else run_settings(here, source, given, warn)

        from fedx_flower.app.run_folder import check_folder, fresh_name

        path = (as_path(out) if out else here.path / fresh_name()).resolve()
        if wanted := settings or saved_settings(path, given):
            check_folder(path, wanted, resume=resume)
        control = _control(here)

        from fedx_flower.cli.deploy_views import follow
        from fedx_flower.deploy import runs

        if settings:
            runs.begin(control, settings, path)
        else:
            runs.resume(control, path, given)
        typer.echo(f"Run folder: {path}")
        try:
            if not detach:
                follow(here, path)
        except KeyboardInterrupt:
            typer.echo("\nThe run goes on. See `fedx deploy status` and `fedx deploy stop`.")
            raise typer.Exit(130) from None


@deploy.command()
def stop(folder: Here = ".") -> None:
    """Stop the run. Its finished rounds are kept."""
    with _opened(folder) as here:
        control = _control(here)
        from fedx_flower.deploy import runs

        typer.echo(f"Stopped the run in {runs.stop(control).out}.")


@deploy.command()
def status(
    folder: Here = ".",
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
) -> None:
    """Show who is online, and what each site has sent in the latest run."""
    with _opened(folder) as here:
        control = _control(here)
        from fedx_flower.cli.deploy_views import show_status
        from fedx_flower.deploy.status import status

        found = status(control)
    typer.echo(json.dumps(found)) if as_json else show_status(found)


@deploy.command()
def add(
    name: str,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Its new folder. By default, FOLDER/sites/NAME."),
    ] = None,
    folder: Here = ".",
) -> None:
    """Write a new site's folder. The site takes part from the next run on."""
    from fedx_flower.deploy import scaffold

    with _opened(folder) as here:
        path = as_path(out) if out else here.path / "sites" / scaffold.tidy_name(name)
        scaffold.add(here, name, path)
        _register(here)
    typer.echo(f"Move {path} to the site. Keep no copy: it holds the site's key.")


@deploy.command()
def revoke(name: str, folder: Here = ".") -> None:
    """Refuse a site's key from now on."""
    from fedx_flower.deploy import scaffold

    with _opened(folder) as here:
        scaffold.revoke(here, name)
        typer.echo(f"Revoked {name}.")
        _register(here)


@deploy.command()
def health(folder: Here = ".") -> None:
    """Exit with 0 if this machine's programs are running and answer."""
    from fedx_flower.deploy.supervisor import is_healthy

    with _opened(folder) as here:
        if not is_healthy(here):
            raise FedXError(f"The programs of {here.path} are not running, or do not answer.")


def _register(here: "Folder") -> None:
    from fedx_flower.deploy.supervisor import Unreachable

    try:
        (control := _control(here)).register_sites()
        from fedx_flower.deploy import runs

        if runs.lacks_quorum(control):
            runs.stop(control)
            typer.echo(
                "The run is stopped, as its other sites cannot make a quorum. To go on, use "
                "`fedx deploy run --resume` with a lower quorum."
            )
    except Unreachable as error:
        typer.echo(f"{error} The change holds as soon as the server runs.")


def _control(here: "Folder") -> "Control":
    """Flower takes a second to import, so first see that this is a server, and that it runs."""
    from fedx_flower.deploy.supervisor import control_port

    here.server()
    port = control_port(here)
    from fedx_flower.deploy.control import Control

    return Control(here, port)


@contextmanager
def _opened(folder: str) -> Iterator["Folder"]:
    from fedx_flower.deploy import environment
    from fedx_flower.deploy.folders import Folder
    from fedx_flower.deploy.permissions import check_owner, require_private

    environment.configure()
    with failures_as_messages():
        here = Folder(as_path(folder).resolve())
        check_owner(here.path)
        here.read()
        require_private(here.path)
        yield here
