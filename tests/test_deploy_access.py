"""Other local users against a running server and site. Only the proxy's test needs nginx."""

import hashlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shutil import which
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import tomli_w
from fastapi.routing import iter_route_contexts
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.main import create_app as create_superlink_app
from flwr.supernode.main import create_app as create_supernode_app
from typer.testing import CliRunner

from benchmarks.deployment_network import wait_for
from fedx_flower.cli import app
from fedx_flower.deploy import runs
from fedx_flower.deploy.access import NODE_PATHS
from fedx_flower.deploy.address import Address
from fedx_flower.deploy.control import Control, app_bundle
from fedx_flower.deploy.folders import Folder
from fedx_flower.deploy.keys import certificates, node_key
from fedx_flower.deploy.plan import Plan
from fedx_flower.deploy.scaffold import init
from fedx_flower.deploy.server import start_proxy
from fedx_flower.deploy.supervisor import Programs, claim, control_port, is_healthy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="deployments need Linux")

OTHER_UID = 54321
TIMEOUT_SECONDS = 120
PROTOBUF = {"content-type": "application/protobuf"}
# It changes user after its imports, as the interpreter may be in a private directory.
OTHER_USER_CLIENT = f"""
import http.client, json, os, ssl, sys, encodings.idna
port, ca_pem, requests = json.load(sys.stdin)
if os.geteuid() == 0:
    os.setgroups([]), os.setgid({OTHER_UID}), os.setuid({OTHER_UID})
context = ssl.create_default_context(cadata=ca_pem)
for method, path, body, headers in requests:
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    connection.request(method, path, bytes.fromhex(body), headers)
    print(connection.getresponse().status)
    connection.close()
"""
# Each app saves the command line that other users see, once Flower has accepted its task token.
PROBE_APPS = b"""
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()

def save_command_line():
    Path("command-line").write_bytes(Path("/proc/self/cmdline").read_bytes())

@server.main()
def main(grid, context):
    save_command_line()
    grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])

@client.query()
def query(message, context):
    save_command_line()
    return Message(RecordDict(), reply_to=message)
"""


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_paths(directory, predicate):
    for path in directory, *directory.rglob("*"):
        with suppress(FileNotFoundError):  # a running service's temporary file
            if predicate(path):
                yield path


def list_accessible_paths(directory):
    return list(find_paths(directory, lambda path: path.stat().st_mode & 0o077))


def list_routes(application):
    routes = iter_route_contexts(application.routes)  # also those that the OpenAPI schema hides
    return {(method, route.path) for route in routes for method in route.methods}


def list_listening_ports(service):
    return {
        connection.laddr.port: process
        for process in service.children()
        if "fedx_flower.deploy.superexec" not in process.cmdline()  # Flower makes it undumpable
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def send_as_other_user(port, ca_file, requests):
    """Return each request's HTTP status. Without root, the user is ours but reads no file."""
    result = subprocess.run(
        [sys.executable, "-c", OTHER_USER_CLIENT],
        input=json.dumps([port, ca_file.read_text(), requests]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return list(map(int, result.stdout.split()))


def find_unrefused_routes(port, ca_file, routes, headers):
    requests = [(method, path, "", PROTOBUF | headers) for method, path in sorted(routes)]
    statuses = zip(sorted(routes), send_as_other_user(port, ca_file, requests), strict=True)
    return {route: status for route, status in statuses if status != 401}


@contextmanager
def run_service(directory, environment):
    command = [Path(sysconfig.get_path("scripts"), "fedx"), "deploy", "start", "--data", "."]
    options = {"cwd": directory.path, "env": os.environ | environment, "umask": 0o022}
    with (
        (directory.path.parent / f"{directory.path.name}.log").open("w") as log,
        psutil.Popen(command, stdout=log, stderr=log, **options) as service,
    ):
        try:
            wait_for(lambda: is_healthy(directory), TIMEOUT_SECONDS, "the service")
            yield service
        finally:
            service.kill()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Directories as release 0.1.0 wrote them, copied without their modes, and then started."""
    root = tmp_path_factory.mktemp("access")
    init(root / "out", Address(host="127.0.0.1", port=get_free_port()), ["north"], "demo")
    server, site = Folder(root / "out/server"), Folder(root / "out/sites/north")
    assert {path.name for path in server.path.iterdir()} == {
        *(".gitignore", "ca.crt", "compose.yaml", "deployment.toml", "fedx-server.service"),
        *("server.crt", "server.key", "settings.toml"),
    }
    for name in "state/superlink.db", "state/flwr/apps/app.py", "runs/old/checkpoint.fedx":
        (server.path / name).parent.mkdir(parents=True, exist_ok=True)
        (server.path / name).touch()
    for path in (root / "out").rglob("*"):
        path.chmod(0o777 if path.is_dir() else 0o666)

    (root / "nginx").write_text("#!/bin/sh\nexec sleep 3600\n")
    (root / "nginx").chmod(0o700)
    environment = {"PATH": os.pathsep.join([str(root), os.defpath])}
    with ExitStack() as stack:
        server_service = stack.enter_context(run_service(server, environment))
        port = control_port(server)
        address = Address(host="127.0.0.1", port=port)  # in place of the proxy's
        site.save(site.read().model_copy(update={"address": address}))
        site_service = stack.enter_context(run_service(site, environment))
        control = Control(server, port)
        stack.callback(control._api.close)
        wait_for(lambda: control.nodes()[0].status == "online", TIMEOUT_SECONDS, "the site")
        yield SimpleNamespace(
            root=root,
            server=server,
            site=site,
            server_service=server_service,
            site_service=site_service,
            port=port,
            control=control,
            ca_file=server.path / "ca.crt",
            token=server.state("control.token").read_text(),
        )


@pytest.mark.parametrize(
    "authorization", [None, "Bearer " + "0" * 64], ids=["no token", "wrong token"]
)
def test_every_control_call_refuses_another_user(deployment, authorization):
    routes = list_routes(create_superlink_app()) | set(PROTOBUF_REQUEST_TYPES)
    assert {("POST", "/v1/control/start-run"), ("POST", "/v1/control/register-node")} < routes

    # All other routes too: those of nodes and tasks, and any that a Flower upgrade adds.
    routes |= {("POST", "/v2/control/start-run")}
    headers = {"authorization": authorization} if authorization else {}
    assert find_unrefused_routes(deployment.port, deployment.ca_file, routes, headers) == {}


def test_only_the_token_registers_a_node_or_starts_a_run(deployment):
    bundle, control = app_bundle(), deployment.control
    fab = {"hash_str": hashlib.sha256(bundle).hexdigest(), "content": bundle}
    start = control_pb2.StartRunRequest(fab=fab).SerializeToString().hex()
    register = control_pb2.RegisterNodeRequest(public_key=node_key()[1].encode())
    bodies = {"start-run": start, "register-node": register.SerializeToString().hex()}
    requests = [
        ("POST", prefix + name, body, PROTOBUF | headers)
        for name, body in bodies.items()
        for prefix, headers in [
            ("/v1/control/", {"authorization": f"Bearer {deployment.token[:-1]}"}),
            ("/v1/control/", {"authorization": "Bearer ø"}),
            ("/v1/control/", {"host": "127.0.0.1/v1/runtime/x?"}),
            ("/v1/runtime/../control/", {}),
            ("/v1/runtime/%2e%2e/control/", {}),
        ]
    ]
    statuses = send_as_other_user(deployment.port, deployment.ca_file, requests)
    assert statuses == [401, 401, 401, 404, 404] * 2
    assert not control._api.ListRuns(control_pb2.ListRunsRequest()).run_dict
    assert len(control.nodes()) == 1

    headers = PROTOBUF | {"authorization": f"Bearer {deployment.token}"}
    request = ("POST", "/v1/control/register-node", bodies["register-node"], headers)
    assert send_as_other_user(deployment.port, deployment.ca_file, [request]) == [200]


def test_the_superlink_has_one_port(deployment):
    assert set(list_listening_ports(deployment.server_service)) == {deployment.port}


def test_every_call_of_a_supernode_refuses_another_user(deployment):
    (port,) = list_listening_ports(deployment.site_service)
    routes = list_routes(create_supernode_app())
    assert ("POST", "/v1/runtime/acquire-task") in routes
    unrefused = find_unrefused_routes(port, deployment.site.state("ca.crt"), routes, {})
    public_paths = {"/health", "/openapi.json", "/docs", "/docs/oauth2-redirect"}
    assert {path for _, path in unrefused} == public_paths


def test_no_secret_is_on_a_command_line_or_in_a_log(deployment):
    components = {"serverapp": "apps:server", "clientapp": "apps:client"}
    project = {"name": "probe", "version": "1.0", "description": "-", "license": "-"}
    tool = {"flwr": {"app": {"publisher": "test", "components": components}}}
    pyproject = tomli_w.dumps({"project": project, "tool": tool}).encode()
    bundle = build_fab_from_files({"pyproject.toml": pyproject, "apps.py": PROBE_APPS})[0]
    fab = {"hash_str": hashlib.sha256(bundle).hexdigest(), "content": bundle}
    deployment.control._api.StartRun(control_pb2.StartRunRequest(fab=fab))

    files = [directory.path / "command-line" for directory in (deployment.server, deployment.site)]
    wait_for(lambda: all(f.exists() and f.read_text() for f in files), TIMEOUT_SECONDS, "the apps")
    command_lines = [file.read_text() for file in files]
    for service in deployment.server_service, deployment.site_service:
        # The direct children. Tasks may end at any moment.
        command_lines += [" ".join(process.cmdline()) for process in service.children()]
    assert [line for line in command_lines if re.search("[0-9a-f]{64}", line)] == []
    token = deployment.token.encode()
    holders = find_paths(
        deployment.root, lambda path: path.is_file() and token in path.read_bytes()
    )
    assert list(holders) == [deployment.server.state("control.token")]


def test_old_and_new_files_are_private(deployment):
    assert deployment.server.state("superlink.db").stat().st_size > 0
    assert list_accessible_paths(deployment.server.path) == []
    assert list_accessible_paths(deployment.site.path) == []


def accept_tls_connection(listener, directory):
    """Return the first bytes that a client sends to a server with the directory's certificate."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(directory / "server.crt", directory / "server.key")
    listener.settimeout(TIMEOUT_SECONDS)
    with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
        return connection.recv(1000)


def write_other_certificate(directory, host):
    _, certificate, key = certificates(host)
    (directory / "server.crt").write_bytes(certificate)
    (directory / "server.key").write_bytes(key)


def test_a_site_takes_no_task_from_another_program_on_its_port(deployment, tmp_path):
    """The last test of `deployment`, whose site it ends."""
    ((port, supernode),) = list_listening_ports(deployment.site_service).items()
    write_other_certificate(tmp_path, "127.0.0.1")
    deployment.site_service.send_signal(signal.SIGSTOP)  # or it would restart on another port
    supernode.kill()

    def bind_port():
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", port))

    with (
        wait_for(bind_port, TIMEOUT_SECONDS, "the port") as listener,
        pytest.raises(ssl.SSLError, match=r"UNKNOWN_CA|DECRYPT_ERROR"),
    ):
        accept_tls_connection(listener, tmp_path)


@pytest.mark.skipif(not which("nginx"), reason="needs nginx on the path")
@pytest.mark.parametrize("host", ["fl.example.org", "192.0.2.7"])
def test_the_proxy_forwards_only_to_its_own_superlink(tmp_path, host):
    init(tmp_path / "out", Address.parse(host), ["north"], "demo")
    server, proxy_port = Folder(tmp_path / "out/server"), get_free_port()
    write_other_certificate(tmp_path, host)
    context = ssl.create_default_context(cafile=server.path / "ca.crt")

    def connect():
        try:
            connection = socket.create_connection(("127.0.0.1", proxy_port))
        except ConnectionRefusedError:
            return None
        return context.wrap_socket(connection, server_hostname=host)

    with socket.create_server(("127.0.0.1", 0)) as listener, Programs(server, 0) as programs:
        start_proxy(programs, f"127.0.0.1:{proxy_port} ssl", listener.getsockname()[1])
        for directory, is_forwarded in (server.path, True), (tmp_path, False):
            with wait_for(connect, TIMEOUT_SECONDS, "nginx") as connection:
                connection.sendall(f"POST {NODE_PATHS[0]} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                received = b""
                with suppress(ssl.SSLError, ConnectionError):
                    received = accept_tls_connection(listener, directory)
                assert received.startswith(b"POST") == is_forwarded


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    init(tmp_path / "out", Address.parse("fl.example.org"), ["north"], "demo")
    return Folder(tmp_path / "out/server")


def test_a_server_of_an_older_release_must_be_restarted(server):
    server.state("control.port").write_text("1")
    server.path.chmod(0o755)
    result = CliRunner().invoke(app, ["deploy", "status", "--folder", str(server.path)])
    assert (result.exit_code, "Restart `fedx deploy start`" in result.output) == (1, True)
    assert server.path.stat().st_mode & 0o777 == 0o700


def test_runs_outside_the_servers_directory_become_private(server, tmp_path):
    old, reused, deleted, new = (tmp_path / name for name in ("old", "reused", "deleted", "new"))
    for file in old / "settings.toml", old / "checkpoint.fedx", reused / "notes.txt":
        file.parent.mkdir(exist_ok=True)
        file.touch()
    for path in old, reused, *old.iterdir(), *reused.iterdir():
        path.chmod(0o755)
    plans = [Plan(settings={}, out=out, nodes=[]) for out in (old, reused, deleted)]
    control = Mock(folder=server, register_sites=list, revoked=dict)
    control.runs.return_value = [Mock(override_config={"plan": p.model_dump_json()}) for p in plans]
    runs.restrict_runs(control)
    control.runs.return_value = []
    runs.begin(control, Mock(as_keys=dict), new)
    assert [len(list_accessible_paths(path)) for path in (old, new, reused)] == [0, 0, 2]


def test_the_modes_of_tiles_and_of_link_targets_are_kept(server, tmp_path):
    files = [server.path / "data/forest/1.png", tmp_path / "shared/notes.txt"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
        file.chmod(0o644)
    (server.path / "runs").symlink_to(tmp_path / "shared")
    server.state("notes").symlink_to(files[1])
    with claim(server):
        assert [file.stat().st_mode & 0o777 for file in files] == [0o644, 0o644]


def test_a_file_system_without_permissions_is_refused(server, monkeypatch):
    server.path.chmod(0o755)
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    result = CliRunner().invoke(app, ["deploy", "add", "west", "--folder", str(server.path)])
    assert (result.exit_code, "its mode is 755" in result.output) == (1, True)
    assert not (server.path / "sites").exists()
