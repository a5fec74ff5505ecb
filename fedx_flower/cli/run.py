"""`fedx run`."""

import importlib.util
import logging
import shlex
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from fedx_flower.app.environment import turn_off_telemetry
from fedx_flower.app.report import write_report
from fedx_flower.app.run_folder import check_folder, read_summary
from fedx_flower.app.settings import Settings, load_settings
from fedx_flower.cli.common import Overrides, failures_as_messages, split_override
from fedx_flower.cli.imports import heavy_imports
from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home
from fedx_flower.run_files import SETTINGS, SUMMARY

if TYPE_CHECKING:
    from fedx_flower.app.leftovers import Leftovers

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(
    source: Annotated[str | None, typer.Argument(metavar="[PRESET_OR_TOML]")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new run folder. By default, one under ./runs."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, from its last round.")
    ] = False,
) -> None:
    """Simulate a federation on this machine.

    With no preset or file, it runs the demo.
    """
    with failures_as_messages(2):
        out = out and expand_home(out)
        if resume and source is None:
            source = _saved_settings(out, has_overrides=bool(overrides))
        settings = load_settings(source or "demo", dict(map(split_override, overrides or [])))
        if out is not None:
            check_folder(out, settings, resume=resume)
        elif resume:
            raise FedXError("--resume needs --out, the folder of the run.")
        if importlib.util.find_spec("ray") is None:
            raise FedXError("fedx run needs Ray. Install fedx-flower with its [simulation] extra.")

    if out is not None and (out / SUMMARY).exists():
        with failures_as_messages():
            _check_outcome(out)
        typer.echo(f"The run in {out} has finished.")
        return

    from fedx_flower.app.leftovers import Leftovers

    leftovers = Leftovers()
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # heed nohup
            signal.signal(number, _stop)
    try:
        _simulate(settings, out, resume, leftovers)
        leftovers.clear()
        return
    except _Stopped as stopped:
        message, code = "Stopped.", 128 + stopped.args[0]
    except (FedXError, OSError) as error:
        message, code = f"Error: {error}", 1
    except BaseException:
        message, code = traceback.format_exc(), 1
    try:
        _ignore_signals()
        sys.stdout.flush()
        typer.echo(message, err=True)
    finally:
        leftovers.clear_and_exit(code)


def _saved_settings(out: Path | None, *, has_overrides: bool) -> str | None:
    if out is not None and (out / SETTINGS).is_file():
        return str(out / SETTINGS)
    if out is not None and not has_overrides:
        raise FedXError(f"{out} holds no run to resume.")
    return None


def _check_outcome(run_directory: Path) -> None:
    """Raise `FedXError` if the run has finished and its summary records a failure."""
    if failure := (read_summary(run_directory) or {}).get("failure"):
        raise FedXError(f"{failure}\nThe failed run's files are in {run_directory}.")


def _simulate(settings: Settings, out: Path | None, resume: bool, leftovers: "Leftovers") -> None:
    turn_off_telemetry()
    with heavy_imports():
        from tqdm import tqdm

        from fedx_flower.app.engine import simulate
        from fedx_flower.app.server import Server
        from fedx_flower.cli.progress import RunProgress

    logging.getLogger("flwr").handlers = [logging.NullHandler()]
    # tqdm's default lock is a named semaphore, which `Leftovers.clear_and_exit` would leak.
    tqdm.set_lock(threading.RLock())
    server = Server(settings, out, resume=resume)
    try:
        with RunProgress(server) as progress:
            summary = simulate(server, progress.show_round, leftovers)
    except FedXError:
        _check_outcome(server.folder.path)
        raise
    progress.show_summary(summary)
    _write_run_report(server.folder.path)


def _write_run_report(run_directory: Path) -> None:
    try:
        report_path = write_report(run_directory)
    except FedXError as error:
        raise FedXError(
            f"{error}\nThe run has finished and its model is saved. To write the report, run: "
            f"fedx report {shlex.quote(str(run_directory))}"
        ) from error
    typer.echo(f"Report: {report_path}")


class _Stopped(BaseException):
    """A signal, whose number is the argument, asked the run to stop."""


def _stop(number: int, _frame: object) -> NoReturn:
    _ignore_signals()
    raise _Stopped(number)


def _ignore_signals() -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
