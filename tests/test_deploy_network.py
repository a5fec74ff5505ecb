"""A server and three sites in network namespaces, with real EuroSAT, set up from the manual."""

import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.superlink.main import create_app

from benchmarks.deployment_network import lacking, wait_for
from benchmarks.deployment_rig import ADDRESS, SITES, Rig, from_page, share_out
from fedx_flower.deploy.control import app_bundle
from fedx_flower.deploy.grid import PATIENCE_SECONDS
from fedx_flower.deploy.keys import node_key

SHORT = {"model.name": "resnet6", "model.pretrained": False, "num-server-rounds": 2}
SHORT |= {"prune.scope": "layer", "prune.rate": 0.5, "wire.ratio": 30, "data.reference": 20}
FOR_NODES = {
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
}
CALLS = """
import httpx, json, ssl, sys
client = httpx.Client(verify=ssl.create_default_context(cafile="ca.crt"))
for method, path, body in json.loads(sys.argv[2]):
    try:
        print(client.request(
            method, f"https://{sys.argv[1]}", content=bytes.fromhex(body),
            headers={"content-type": "application/protobuf"}, extensions={"target": path.encode()},
        ).status_code)
    except httpx.ConnectError:
        print(0)
"""
HANGING_UP = """
import socket
server = socket.create_server(("", 8443))
while True:
    with server.accept()[0] as connection:
        connection.recv(10_000)
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    if reason := lacking():
        pytest.skip(reason)
    if not os.environ.get("FEDX_TEST_DATA"):
        pytest.skip("needs real imagery: set FEDX_TEST_DATA to a folder with EuroSAT_RGB.zip")
    root = tmp_path_factory.mktemp("deployment") / "Tromsø's $HOME 100%"
    share_out(Path(os.environ["FEDX_TEST_DATA"]), root / "tiles", per_site=64, held_out=100)
    with Rig(root, root / "tiles", SHORT) as rig:
        yield rig


def python(code, *arguments):
    return shlex.join(["python", "-c", code, *arguments])


def statuses(machine, address, calls):
    """Make HTTP calls from a machine. 0 stands for no connection."""
    return list(map(int, machine.shell(python(CALLS, address, json.dumps(calls)))[1].split()))


def test_the_page_trains_the_simulations_model_in_one_exchange_a_round(rig):
    began = time.monotonic()
    _, shown = rig.server.shell(from_page("On the server, in its folder"), seconds=600)
    assert "round  2/2" in shown
    deployed, simulated = rig.summary("runs/first"), rig.simulate()
    for key in "model_sha256", "accuracy", "bytes_up", "bytes_down":
        assert deployed[key] == simulated[key]
    assert deployed["params_kept"] < deployed["params_dense"]
    assert {node["name"] for node in rig.rounds("runs/first")[-1]["nodes"].values()} == set(SITES)

    status = rig.status()
    assert status["run"]["state"] == "completed"
    assert sum(site["bytes_up"] for site in status["sites"]) == deployed["bytes_up"]
    for site in status["sites"]:
        machine = rig.sites[site["name"]]
        is_late = any(row["seconds"] > PATIENCE_SECONDS for row in rig.rounds("runs/first"))
        assert machine.log().count("Receiving: train" if is_late else "Receiving:") == 2
        overhead = machine.bytes() - site["bytes_up"] - site["bytes_down"]
        assert 0 < overhead < 200_000 + 700 * (time.monotonic() - began)  # a node polls
        machine.shell("fedx deploy health")


def test_sites_are_offered_only_the_calls_of_a_node(rig):
    routes = create_app().openapi()["paths"]
    calls = [(method.upper(), path, "") for path in routes for method in routes[path]]
    assert {"/v1/control/start-run", "/v1/control/register-node"} < set(routes)
    calls += [("GET", "/docs", ""), ("POST", "/v1/fleet/../control/list-nodes", "")]
    calls += [("POST", "/v1/control/list-nodes/../../fleet/get-run", "")]
    found = statuses(rig.sites["north"], ADDRESS, calls)
    passed = {path: code for (_, path, _), code in zip(calls, found, strict=True) if code != 403}
    assert passed == {f"/v1/fleet/{name}": 401 for name in FOR_NODES}


def test_a_site_can_neither_register_a_key_nor_start_a_run(rig):
    register = RegisterNodeRequest(public_key=node_key()[1].encode()).SerializeToString()
    start = StartRunRequest(fab={"content": app_bundle()}).SerializeToString()
    calls = [
        ("POST", "/v1/control/register-node", register.hex()),
        ("POST", "/v1/control/start-run", start.hex()),
    ]
    port, north = (rig.server.folder / "state/control.port").read_text(), rig.sites["north"]
    assert statuses(north, ADDRESS, calls) == [403, 403]
    assert statuses(north, f"192.0.2.1:{port}", calls) == [0, 0]
    assert statuses(rig.server, f"127.0.0.1:{port}", calls) == [401, 401]


def test_an_added_site_joins_and_revoked_or_unknown_ones_are_refused(rig):
    west, stranger = rig.machine("west", tiles="north"), rig.machine("stranger", tiles="north")
    rig.server.shell("fedx deploy add west")
    (rig.server.folder / "sites/west").rename(west.folder)
    shutil.copytree(west.folder, stranger.folder)
    (stranger.folder / "node.key").write_bytes(node_key()[0])
    for machine in west, stranger:
        machine.start("fedx deploy start --data /path/to/tiles")
    stranger.await_log("Failed to initialize the connection", 120)
    stranger.kill()
    assert "SuperNode ID" not in stranger.log()

    rig.await_states({"west": "online"})
    rig.server.shell("fedx deploy revoke west")
    west.await_log("Failed to initialize the connection", 120)
    west.kill()
    assert west.log().count("SuperNode ID") == 1
    assert rig.states() == dict.fromkeys(SITES, "online")


def test_a_run_that_cannot_begin_says_why(rig):
    command = "mkdir empty; fedx deploy run --set data.path=empty --out runs/empty"
    code, shown = rig.server.shell(command, check=False, seconds=120)
    assert (code, "The run failed" in shown, "folder/empty" in shown) == (1, True, True)


def test_a_run_outlives_the_server_a_site_and_nodes_that_give_up(rig):
    server, (north, south, east), run = rig.server, rig.sites.values(), "runs/second"
    server.shell(f"fedx deploy run --set num-server-rounds=3 --out {run} --detach")
    server.shell("fedx deploy stop")
    assert rig.status()["run"]["state"] == "stopped"
    command = rig.begin(f"fedx deploy run --set quorum=1 --out {run} --resume")
    rig.await_round(run, 1, seconds=300)
    assert "still going" in server.shell("fedx deploy run", check=False)[1]
    server.kill()
    finished = rig.rounds(run)
    north.kill()
    north.start()
    # What a relay in front of a stopped server does. Flower takes it for a fatal TLS error.
    with server.spawn("exec " + python(HANGING_UP)) as relay:
        try:
            wait_for(lambda: all("has given up" in s.log() for s in (south, east)), 180, "nodes")
        finally:
            relay.kill()
    server.start()

    assert command.wait(600) == 0
    rounds = rig.rounds(run)
    assert rounds[: len(finished)] == finished
    assert [(row["round"], row["trained"], row["left_out"]) for row in rounds] == [
        (number, True, []) for number in (1, 2, 3)
    ]
