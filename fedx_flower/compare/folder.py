"""The folder of a comparison. docs/formats.md describes it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedx_flower.app.report.comparison import COMPARISON, OUTPUT_FILES, RUNS, read_listing
from fedx_flower.compare.grid import Grid, folder_name
from fedx_flower.compare.tasks import Task
from fedx_flower.errors import FedXError
from fedx_flower.files import (
    PRIVATE_FILE_MODE,
    check_not_input,
    make_private_directory,
    remove_drafts,
    write_atomically,
)
from fedx_flower.run_files import LOCK, is_unused_directory, list_data_paths

FORMAT_VERSION = 1


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Hold a folder that is new, or that an earlier comparison made."""
    if (out / COMPARISON).exists():
        read_listing(out)  # refuses a newer format
    elif out.is_file():
        raise FedXError(f"{out} is a file. Choose a new folder.")
    elif out.exists() and not is_unused_directory(out, COMPARISON):
        raise FedXError(f"{out} holds something other than a comparison. Choose a new folder.")
    make_private_directory(out)
    try:
        held = FileLock(out / LOCK, blocking=False).acquire()
    except Timeout:
        raise FedXError(f"{out} is in use by a comparison that is still going.") from None
    with held:
        remove_drafts(out / COMPARISON)
        yield


def check_inputs_are_kept(grid: Grid, tasks: list[Task], out: Path) -> None:
    """Refuse a grid whose settings files or data the comparison in `out` would replace."""
    inputs = {*grid.files, *(path for run in grid.runs for path in list_data_paths(run.as_keys()))}
    for name in COMPARISON, *OUTPUT_FILES:
        check_not_input(out / name, inputs)
    # An unfinished task's directory is deleted before the task starts again.
    all_tasks = {*tasks, *(task.warm_up for task in tasks if task.warm_up)}
    deleted = {task.folder.resolve() for task in all_tasks if not task.is_finished()}
    for path in map(Path.resolve, inputs):
        if directories := deleted.intersection([path, *path.parents]):
            raise FedXError(
                f"{path} is an input, and starting the run in {directories.pop()} would delete it."
            )


def write_listing(grid: Grid, out: Path, failed: Mapping[Path, str]) -> None:
    columns = grid.columns
    rows = [
        {
            "name": row.name,
            "settings": {key: row.keys[key] for key in columns if key in row.keys},
            "runs": [f"{RUNS}/{folder_name(run)}" for run in row.runs],
        }
        for row in grid.rows
    ]
    listing = {
        "format_version": FORMAT_VERSION,
        "title": grid.title,
        "columns": columns,
        "rows": rows,
        "failed": {folder.relative_to(out).as_posix(): why for folder, why in failed.items()},
    }
    write_atomically(
        out / COMPARISON, f"{json.dumps(listing, indent=2)}\n".encode(), PRIVATE_FILE_MODE
    )
