"""`report.html` for a run or a comparison, from the folder's files alone. See docs/reports.md."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fedx_flower.errors import FedXError
from fedx_flower.files import PRIVATE_FILE_MODE, check_not_input, write_files
from fedx_flower.run_files import MODEL, REPORT, restrict_run_directory

if TYPE_CHECKING:
    from fedx_flower.app.report.run import Run


def write_report(folder: Path, *, tiles: bool = True) -> Path:
    """Write the report, and a comparison's tables and plots too. Return the report's path.

    Args:
        tiles: Show the sample tiles and their heat maps.
    """
    if not folder.is_dir():
        raise FedXError(f"{folder} is not a folder.")
    from fedx_flower.app.report.comparison import COMPARISON
    from fedx_flower.app.report.run import is_run

    try:
        if (folder / COMPARISON).exists():
            _write_comparison_report(folder, tiles)
        elif is_run(folder):
            _write_run_report(folder, tiles)
        else:
            raise FedXError(
                f"{folder} holds neither a run (settings.toml) nor a comparison ({COMPARISON})."
            )
    except OSError as error:
        raise FedXError(f"Cannot write the report: {error}") from error
    return folder / REPORT


def _write_run_report(directory: Path, tiles: bool) -> None:
    from fedx_flower.app.report.run import read_run
    from fedx_flower.inference.model_file import read_metadata

    restrict_run_directory(directory)
    run = read_run(directory)
    if (directory / MODEL).exists():
        read_metadata(directory / MODEL)  # verifies the checksums
    _need_matplotlib("A report needs matplotlib.")
    from fedx_flower.app.report.page import run_page
    from fedx_flower.app.report.run_plots import run_plots

    page = run_page(run, run_plots(run), tiles=tiles)
    _write_outputs(directory, {REPORT: page.encode(errors="replace")}, [run])


def _write_comparison_report(directory: Path, tiles: bool) -> None:
    from fedx_flower.app.report.comparison import RUNS, read_comparison
    from fedx_flower.app.report.tables import render_tables

    comparison = read_comparison(directory)
    tables, runs = render_tables(comparison), [r for row in comparison.rows for r in row.runs]
    if find_spec("matplotlib") is None:
        _write_outputs(directory, tables, runs)
    _need_matplotlib("The tables were written, but plots and a report need matplotlib.")
    from fedx_flower.app.report.comparison_plots import render_plots
    from fedx_flower.app.report.page import comparison_page

    plots, plot_files = render_plots(comparison)
    page = comparison_page(comparison, plots, tiles=tiles)
    _write_outputs(directory, {REPORT: page.encode(errors="replace"), **tables, **plot_files}, runs)
    if not tiles:  # the runs' own pages show them too
        for path in directory.glob(f"{RUNS}/*/{REPORT}"):
            _write_run_report(path.parent, tiles=False)


def _write_outputs(
    directory: Path, contents: Mapping[str, bytes | None], runs: Iterable["Run"]
) -> None:
    inputs = [path for run in runs for path in run.list_input_paths()]
    for name in contents:
        check_not_input(directory / name, inputs)
    write_files(directory, contents, PRIVATE_FILE_MODE)


def _need_matplotlib(why: str) -> None:
    if find_spec("matplotlib") is None:
        raise FedXError(
            f"{why} Install fedx-flower with its [report] extra, then run `fedx report DIR`."
        )
