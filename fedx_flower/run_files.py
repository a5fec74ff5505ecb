"""The names and permissions of a run directory's files. docs/formats.md describes them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fedx_flower.files import find_drafts, restrict_to_owner

SETTINGS = "settings.toml"
ROUNDS = "rounds.jsonl"
SUMMARY = "summary.json"
CHECKPOINT = "checkpoint.fedx"
MODEL = "model.safetensors"
CUT = "cut.json"
REPORT = "report.html"
LOG = "flower.log"
LOCK = ".lock"
CHECKSUMS = "SHA256SUMS"
CHECKPOINT_LOCK = f".{CHECKPOINT}.lock"
RUN_FILES = (SETTINGS, ROUNDS, SUMMARY, CHECKPOINT, MODEL, CUT, REPORT, LOG)
SOFTWARE = "fedx-flower"
"""The text chunk `Software` of our PNG files, which tells them from tiles."""
METADATA_KEY = "fedx"
"""The model file's only one. safetensors writes several in any order, so the hash would vary."""


def list_data_paths(settings: Mapping[str, object]) -> list[Path]:
    """Return `data.path` and `data.sites` from the keys of a run's `settings.toml`."""
    sites = settings.get("data.sites")
    values = [settings.get("data.path"), *(sites if isinstance(sites, list) else [])]
    return [Path(value) for value in values if isinstance(value, str)]


def is_unused_directory(directory: Path, first_name: str) -> bool:
    """Return whether `directory` holds only lock files and drafts of the file `first_name`."""
    return directory.is_dir() and not _has_other_entries(
        directory, find_drafts(directory / first_name)
    )


def restrict_run_directory(directory: Path) -> None:
    """Make an existing run private to its owner. Any other directory is left unchanged."""
    has_results = any((directory / name).exists() for name in (ROUNDS, CHECKPOINT, CUT))
    if has_results and (directory / SETTINGS).exists():
        restrict_directory(directory, RUN_FILES)


def restrict_directory(directory: Path, names: Iterable[str]) -> None:
    """Make the entries `names` of `directory` and their drafts private to their owner.

    If one was not, `directory` becomes private too, unless it holds other entries or is the
    working directory.
    """
    with suppress(OSError):
        directory = directory.resolve()
        paths = [p for name in names for p in (directory / name, *find_drafts(directory / name))]
        changed_count = sum(map(restrict_to_owner, paths))
        if changed_count and directory != Path.cwd() and not _has_other_entries(directory, paths):
            restrict_to_owner(directory)


def _has_other_entries(directory: Path, known_paths: Iterable[Path]) -> bool:
    known = {*known_paths, directory / LOCK, directory / CHECKPOINT_LOCK}
    return any(path not in known for path in directory.iterdir())
