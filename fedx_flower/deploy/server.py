"""The server's service: a SuperLink on loopback, its SuperExec, and nginx facing the sites."""

import secrets
import shutil
import socket
from functools import partial
from pathlib import Path
from typing import NoReturn

from fedx_flower.deploy.access import NODE_PATHS, TOKEN_FILE
from fedx_flower.deploy.control import Control
from fedx_flower.deploy.flower import start_runtime, start_superexec
from fedx_flower.deploy.folders import (
    AUTHORITY,
    CERTIFICATE,
    SERVER_KEY,
    Folder,
    ServerManifest,
    write_private,
)
from fedx_flower.deploy.keys import get_certificate_name
from fedx_flower.deploy.plan import DATA_FILE
from fedx_flower.deploy.runs import restrict_runs, take_up
from fedx_flower.deploy.supervisor import PORT_FILE, Probe, Programs, Unreachable, keep_up, log
from fedx_flower.deploy.template import fill
from fedx_flower.errors import FedXError


def serve(folder: Folder, manifest: ServerManifest, data: Path | None) -> NoReturn:
    """Serve the sites. `data` names the tiles of the runs that name none."""
    if shutil.which("nginx") is None:
        raise FedXError("The server needs nginx. On Debian or Ubuntu: apt install nginx-light.")
    folder.require(AUTHORITY, CERTIFICATE, SERVER_KEY)
    listen = _listen(manifest.address.port)
    write_private(folder.state(DATA_FILE), bytes(data) if data else b"")

    def launch(programs: Programs) -> Probe:
        folder.state(PORT_FILE).unlink(missing_ok=True)
        port = start_superlink(programs)
        control = Control(folder, port)
        # Sites that were revoked meanwhile are struck off before the door opens.
        programs.await_answer(control.register_sites)
        restrict_runs(control)
        take_up(control, after_restart=True)
        write_private(folder.state(PORT_FILE), str(port).encode())
        start_superexec(programs, port, AUTHORITY)
        start_proxy(programs, listen, port)
        log.info("Sites can connect to %s.", manifest.address)
        return partial(tend, control)

    try:
        # No grace: the database and checkpoints bear a kill, and a run that is told to stop fails.
        keep_up(folder, launch, grace=0)
    finally:
        folder.state(PORT_FILE).unlink(missing_ok=True)


def start_superlink(programs: Programs) -> int:
    """Start the SuperLink with a new control token, and return its loopback port."""
    write_private(programs.folder.state(TOKEN_FILE), secrets.token_hex().encode())
    return start_runtime(
        programs,
        "The SuperLink",
        "fedx_flower.deploy.link",
        *("--ssl-ca-certfile", AUTHORITY, "--ssl-certfile", CERTIFICATE),
        *("--ssl-keyfile", SERVER_KEY, "--enable-supernode-auth"),
        *("--database", "state/superlink.db", "--disable-runtime-dependency-installation"),
        FLWR_LOG_LEVEL="WARNING",  # or it logs every probe
    )


def start_proxy(programs: Programs, listen: str, superlink_port: int) -> None:
    """Start nginx, with `listen` as the value of its directive of that name."""
    config = fill(
        "nginx.conf",
        listen=listen,
        superlink_port=superlink_port,
        certificate_name=get_certificate_name(programs.folder.read_pem(CERTIFICATE)),
        node_calls="\n        ".join(f'"POST {path}" 1;' for path in NODE_PATHS),
    )
    write_private(programs.folder.state("nginx.conf"), config)
    programs.start("nginx", "nginx", "-p", "state/", "-c", "nginx.conf")


def tend(control: Control) -> None:
    """Follow the list of sites, and take up a crashed run. A typo in the list ends nothing."""
    try:
        control.register_sites()
    except Unreachable:
        raise
    except FedXError as error:
        log.error("The sites stay as they were. %s", error)
    take_up(control)


def _listen(port: int) -> str:
    """Return nginx's words for this port on every interface, having checked that it is free."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        socket.create_server(("", port), family=family, dualstack_ipv6=both).close()
    except OSError as error:
        raise FedXError(f"Cannot listen on port {port}: {error.strerror}.") from None
    return f"[::]:{port} ssl ipv6only=off" if both else f"{port} ssl"
