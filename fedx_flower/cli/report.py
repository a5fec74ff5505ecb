"""`fedx report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedx_flower.app.report import write_report
from fedx_flower.cli.common import failures_as_messages
from fedx_flower.files import expand_home


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    tiles: Annotated[
        bool, typer.Option(help="Show a few of the server's validation tiles, with heat maps.")
    ] = True,
) -> None:
    """Rebuild the report.html of a run or a comparison, and a comparison's tables and plots."""
    with failures_as_messages(2):
        typer.echo(write_report(expand_home(folder), tiles=tiles))
