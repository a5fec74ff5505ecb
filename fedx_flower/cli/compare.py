"""`fedx compare`."""

import signal
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedx_flower.app.environment import turn_off_telemetry
from fedx_flower.app.run_folder import read_summary
from fedx_flower.cli.common import failures_as_messages, split_override, warn
from fedx_flower.cli.lines import summary_lines
from fedx_flower.compare.grid import Grid, read_grid
from fedx_flower.files import expand_home

if TYPE_CHECKING:
    from fedx_flower.compare.tasks import Task

USUAL_JOBS = 4
"""Each holds all of its clients' models, so more would risk the memory."""


def compare(
    source: Annotated[str, typer.Argument(metavar="GRID_OR_TOML")],
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a setting of all runs, or vary it, as in seed=[0,1,2]. May be repeated.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, ./runs/ and the grid's name.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time. By default one a core, up to 4.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the runs that are still to do.")
    ] = False,
) -> None:
    """Run a grid of settings, and write a table, plots and a report. Finished runs are skipped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with failures_as_messages(2):
            grid = read_grid(source, dict(map(split_override, overrides or [])))
            folder = expand_home(out or Path("runs", grid.title)).absolute()
            failures = _compare(grid, folder, jobs, dry_run)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on with the runs that are left.", err=True)
        raise typer.Exit(130) from None
    if failures:
        typer.echo(f"{failures} of the runs FAILED. The same command tries them again.", err=True)
        raise typer.Exit(1)


def _compare(grid: Grid, out: Path, jobs: int | None, dry_run: bool) -> int:
    turn_off_telemetry()
    from loky import cpu_count

    from fedx_flower.app.report import write_report
    from fedx_flower.compare.folder import check_inputs_are_kept, claim, write_listing
    from fedx_flower.compare.processes import run_tasks
    from fedx_flower.compare.tasks import plan_tasks

    tasks = plan_tasks(grid.runs, out)
    jobs = jobs or min(cpu_count(), USUAL_JOBS, len(tasks))

    def left() -> list["Task"]:
        found = [task for task in tasks if not task.is_finished()]
        typer.echo(f"{len(tasks)} runs in {out}, of which {len(found)} are still to do.")
        return found

    def announce(task: "Task") -> None:
        typer.echo(f"Starting {task.folder.relative_to(out)}")

    if dry_run:
        typer.echo("".join(f"{task.folder.name}\n" for task in left()), nl=False)
        return 0
    failed: dict[Path, str] = {}
    with claim(out):
        check_inputs_are_kept(grid, tasks, out)
        write_listing(grid, out, failed)
        with closing(run_tasks(left(), jobs, max(1, cpu_count() // jobs), announce)) as ended:
            for task, error in ended:
                typer.echo(f"{task.folder.relative_to(out)}: {_ending(task, error)}")
                if error and task.last_round is None:
                    failed[task.folder] = error
                    write_listing(grid, out, failed)
        report = write_report(out)
    if failed_count := sum("failure" in (read_summary(task.folder) or {}) for task in tasks):
        warn(
            f"{failed_count} of the runs FAILED at chance or diverged, and are marked in the table."
        )
    typer.echo(f"\n{(out / 'table.md').read_text('utf-8')}\nReport: {report}")
    return len(failed)


def _ending(task: "Task", error: str | None) -> str:
    if error or task.last_round:
        return f"FAILED. {error}" if error else "done"
    summary = read_summary(task.folder) or {}
    lines = summary_lines(summary, task.settings.num_server_rounds)
    return f"FAILED. {summary['failure']}\n{lines}" if "failure" in summary else lines
