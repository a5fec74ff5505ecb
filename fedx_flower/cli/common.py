"""What the verbs share: `--set`, and how they speak and fail."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from fedx_flower.errors import FedXError

_MAX_OVERRIDE_LENGTH = 100_000

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in override.partition("="))
    if len(override) > _MAX_OVERRIDE_LENGTH:
        raise FedXError(f"--set {key[:50]} is over {_MAX_OVERRIDE_LENGTH:,} characters long.")
    if not equals:
        raise FedXError(f"--set takes KEY=VALUE, not {override!r}.")
    # Values quoted as `flwr run --run-config` wants them mean the same here.
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    value = value[1:-1] if quoted else value
    if not value:
        raise FedXError(f"--set {key}= has no value.")
    return key, value


@contextmanager
def failures_as_messages(code: int = 1) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (FedXError, OSError) as error:
        say(f"Error: {error}", err=True)
        raise typer.Exit(code) from None


def say(line: str, err: bool = False) -> None:
    typer.echo(os.fsencode(line), err=err)  # a file's name need not be valid text


def warn(line: str) -> None:
    say(f"Warning: {line}", err=True)
