"""Keeping a server's or a site's directory private to its owner.

A copy by way of an archive may have lost its modes, and older releases wrote the database and the
runs with the default umask.
"""

import os
from pathlib import Path

from fedx_flower.errors import FedXError
from fedx_flower.files import restrict_to_owner

_OUTPUT_DIRECTORIES = ("state", "runs", "sites")


def check_owner(directory: Path) -> None:
    """Refuse another user's directory. Root too: the service could not read what root writes."""
    if directory.exists() and (owner := directory.stat().st_uid) != os.geteuid():
        raise FedXError(
            f"{directory} belongs to user {owner}, and only its owner can use it. "
            f"Run this as that user: sudo -u '#{owner}' ..."
        )


def require_private(directory: Path) -> None:
    """Make `directory` itself private, and refuse it if that is impossible."""
    restrict_to_owner(directory)
    if (mode := directory.stat().st_mode & 0o777) & 0o077:
        raise FedXError(
            f"Other users can read the keys in {directory}: its mode is {mode:o}, and chmod does "
            "not change it. Move it to a writable file system with Unix permissions."
        )


def restrict_contents(directory: Path) -> None:
    """Restrict the top-level files and our own subdirectories, but no tiles and no link target."""
    paths = [path for path in directory.iterdir() if path.is_file()]
    for subdirectory in (directory / name for name in _OUTPUT_DIRECTORIES):
        if not subdirectory.is_symlink():
            paths += [subdirectory, *subdirectory.rglob("*")]
    for path in paths:
        restrict_to_owner(path)
