"""What `fedx deploy run` and `fedx deploy status` show."""

import time
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from fedx_flower.app.run_folder import rounds_in
from fedx_flower.cli.lines import round_lines, summary_lines
from fedx_flower.deploy.control import Control
from fedx_flower.deploy.folders import Folder
from fedx_flower.deploy.status import status, with_names
from fedx_flower.deploy.supervisor import Unreachable, control_port
from fedx_flower.errors import FedXError
from fedx_flower.parsing import read_json
from fedx_flower.run_files import SUMMARY

_POLL_SECONDS = 3


def follow(folder: Folder, out: Path) -> None:
    """Show the rounds and absences until the run ends, also across a restart of the server."""
    shown, notice, state = len(rounds_in(out)), "", "running"
    while state == "running":
        time.sleep(_POLL_SECONDS)
        try:
            now = status(Control(folder, control_port(folder)), out)
        except Unreachable:
            news = "The server is down. The run goes on when it is started again."
        else:
            state, rounds, sites = now["run"]["state"], now["run"]["rounds"], now["sites"]
            away = [site["name"] for site in sites if site["state"] != "online"]
            news = f"Not online: {', '.join(away)}." if away else "All sites are online."
            for row in rounds_in(out)[shown:]:
                typer.echo(with_names(round_lines(row, rounds), sites))
                shown += 1
        if news != notice:
            typer.echo(notice := news)
    if state != "completed":
        raise FedXError(f"The run {state}")
    typer.echo(summary_lines(read_json(out / SUMMARY), rounds))


def show_status(found: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    sizes = (Column(title, justify="right") for title in ("Sent", "Received"))
    table = Table("Site", "State", *sizes, "Node", box=None, pad_edge=False)
    for site in found["sites"]:
        sent, received = decimal(site["bytes_up"]), decimal(site["bytes_down"])
        table.add_row(site["name"], site["state"], sent, received, site["node"])
    console.print(table)
    if run := found["run"]:
        typer.echo(f"{run['folder']}: {run['round']} of {run['rounds']} rounds, {run['state']}")
