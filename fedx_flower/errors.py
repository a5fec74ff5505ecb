"""The error that users are meant to read, and the checks that several formats share."""

from pathlib import Path
from typing import Any


class FedXError(Exception):
    """A failure whose message names the cause, and so needs no traceback."""


def check_same(saved: dict[str, Any], given: dict[str, Any], where: Path) -> None:
    """Refuse to resume under other settings, and name them."""
    changes = [
        f"{key} was {saved.get(key, 'not set')} and is {given.get(key, 'not set')}"
        for key in saved | given
        if saved.get(key) != given.get(key)
    ]
    if changes:
        raise FedXError(f"Cannot resume {where} with other settings: {'; '.join(changes)}.")


def check_version(version: object, file: Path, newest: int = 1) -> None:
    """Refuse a file that a later release wrote."""
    if isinstance(version, int) and version > newest:
        raise FedXError(
            f"{file} has format version {version}, and this release reads up to {newest}. "
            "Upgrade fedx-flower."
        )
