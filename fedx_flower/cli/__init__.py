"""The `fedx` command. Heavy libraries are imported only once the settings are known to be good."""

import typer

from fedx_flower.app.settings_file import preset_names
from fedx_flower.cli.compare import compare
from fedx_flower.cli.data import data
from fedx_flower.cli.deploy import deploy
from fedx_flower.cli.explain import explain
from fedx_flower.cli.export import export
from fedx_flower.cli.predict import predict
from fedx_flower.cli.report import report
from fedx_flower.cli.run import run
from fedx_flower.compare.grid import GRIDS

# Positional arguments are described in docstrings: with click 8.5, typer drops their own help.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(epilog=f"Presets: {', '.join(preset_names())}.")(run)
app.command(epilog=f"Grids: {', '.join(preset_names(GRIDS))}.")(compare)
for verb in (report, predict, explain, export):
    app.command()(verb)
app.add_typer(data, name="data")
app.add_typer(deploy, name="deploy")


@app.callback()
def main() -> None:
    """Federated learning that prunes by relevance, on Flower."""
