"""A site's service: a SuperNode, and the SuperExec that runs its ClientApp."""

import ssl
from functools import partial
from pathlib import Path
from typing import NoReturn

import httpx
import tomli_w

from fedx_flower.deploy.address import LOOPBACK
from fedx_flower.deploy.flower import start_runtime, start_superexec
from fedx_flower.deploy.folders import (
    AUTHORITY,
    CERTIFICATE,
    NODE_KEY,
    SERVER_KEY,
    Folder,
    SiteManifest,
    write_private,
)
from fedx_flower.deploy.keys import certificates
from fedx_flower.deploy.supervisor import Probe, Programs, Unreachable, keep_up, log

_GRACE_SECONDS = 5  # to sign off. A node that did not is refused until it has been silent for 60 s
# glibc gives each large tensor back when it is freed, and huge pages make the next one cheap.
_LITTLE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**21), "THP_MEM_ALLOC_ENABLE": "1"}


def serve(folder: Folder, manifest: SiteManifest, data: Path) -> NoReturn:
    folder.require(AUTHORITY, NODE_KEY)
    config = folder.state("node.toml")
    values = {
        "partition-id": manifest.number,
        "data-path": str(data),
        "state-path": str(config.parent),
    }
    write_private(config, tomli_w.dumps(values).encode())
    # The SuperExec authenticates the SuperNode by this certificate, which is new at every start.
    tls_files = [folder.state(name) for name in (AUTHORITY, CERTIFICATE, SERVER_KEY)]
    for file, content in zip(tls_files, certificates(LOOPBACK), strict=True):
        write_private(file, content)
    ca_file, certificate_file, key_file = tls_files
    client = httpx.Client(
        trust_env=False,
        verify=ssl.create_default_context(cafile=ca_file),
        headers={"Connection": "close"},  # an idle TLS connection delays the SuperNode's exit
    )

    def launch(programs: Programs) -> Probe:
        log.info("Site %s: tiles in %s, server at %s.", manifest.name, data, manifest.address)
        port = start_runtime(
            programs,
            "The SuperNode",
            "fedx_flower.deploy.node",
            *("--superlink", manifest.address, "--root-certificates", AUTHORITY),
            *("--auth-supernode-private-key", NODE_KEY, "--node-config", config),
            *("--ssl-ca-certfile", ca_file, "--ssl-certfile", certificate_file),
            *("--ssl-keyfile", key_file),
        )
        probe = partial(_ask, client, f"https://{LOOPBACK}:{port}/health")
        programs.await_answer(probe)
        start_superexec(programs, port, ca_file, **_LITTLE_MEMORY)
        return probe

    keep_up(folder, launch, _GRACE_SECONDS)


def _ask(client: httpx.Client, url: str) -> None:
    try:
        client.get(url).raise_for_status()
    except httpx.HTTPError as error:
        raise Unreachable(f"The SuperNode does not answer: {error}.") from None
