"""How Flower's programs are started, at the server and at a site alike."""

import logging
import secrets
import socket
import sys
from pathlib import Path

from fedx_flower.deploy.address import LOOPBACK
from fedx_flower.deploy.folders import write_private
from fedx_flower.deploy.supervisor import Programs

_SECRET_FILE = "superexec.secret"
"""A SuperExec proves itself by it, so that no other local user can."""


def start_runtime(
    programs: Programs, name: str, module: str, *arguments: object, **defaults: str
) -> int:
    """Start a SuperLink or a SuperNode, and return the loopback port on which it will answer."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = int(free.getsockname()[1])
    write_private(secret := programs.folder.state(_SECRET_FILE), secrets.token_hex().encode())
    programs.start(
        name,
        *(sys.executable, "-P", "-m", module, *arguments),
        *("--host", LOOPBACK, "--port", port),
        *("--isolation", "process", "--superexec-auth-secret-file", secret),
        **defaults,
    )
    return port


def hide_experimental_warning() -> None:
    """Drop the warning that Flower logs at every start about `--superexec-auth-secret-file`."""
    prefix = "EXPERIMENTAL: SuperExec authentication"
    logging.getLogger("flwr").addFilter(lambda record: not str(record.msg).startswith(prefix))


def start_superexec(programs: Programs, port: int, ca_file: str | Path, **defaults: str) -> None:
    """Start the program that runs the apps of the runtime on `port`.

    It runs whatever code that port serves, and any local user can bind the port while the runtime
    is down. So it verifies the runtime's certificate against `ca_file`.
    """
    programs.start(
        "The SuperExec",
        *(sys.executable, "-P", "-m", "fedx_flower.deploy.superexec"),
        *("--runtime-api-address", f"{LOOPBACK}:{port}", "--root-certificates", ca_file),
        *("--superexec-auth-secret-file", programs.folder.state(_SECRET_FILE)),
        **defaults,
    )
