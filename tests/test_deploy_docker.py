"""The Docker and systemd files, without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.deployment_network import Switch, lacking, wait_for
from benchmarks.deployment_rig import Machine
from fedx_flower.deploy.address import Address
from fedx_flower.deploy.scaffold import init

DOCKER = Path(__file__).parents[1] / "docker"


def output(program, *words):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the path")
    done = subprocess.run([program, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def services(file):
    return json.loads(output("docker-compose", "-f", file, "config", "--format=json"))["services"]


@pytest.fixture
def written(tmp_path):
    init(tmp_path / "out", Address.parse("fl.example.org:9443"), ["Tromsø $1"], "demo")
    return tmp_path / "out/server", tmp_path / "out/sites/Tromsø $1"


def test_the_dockerfile_passes_a_linter():
    assert output("dockerfile-utils", "lint", DOCKER / "Dockerfile") == ""


def test_compose_publishes_the_proxy_and_nothing_else(written):
    server, site = (services(folder / "compose.yaml") for folder in written)
    assert [(p["published"], p["target"]) for p in server["server"]["ports"]] == [("9443", 9443)]
    assert "ports" not in site["site"]
    for service in server["server"], site["site"]:
        assert service["user"] == "1000:1000"
        assert {v["target"]: v.get("read_only", False) for v in service["volumes"]} == {
            "/fedx": False,
            "/data": True,
        }


def test_each_machine_of_the_demo_mounts_only_its_own_folders():
    demo = services(DOCKER / "compose.yaml")
    del demo["setup"]
    for name, service in demo.items():
        assert [Path(v["volume"]["subpath"]).name for v in service["volumes"]] == [name, name]
    assert len(demo) == 4


def test_systemd_accepts_the_units(written, tmp_path):
    for folder in written:
        (unit,) = folder.glob("*.service")
        text = unit.read_text().replace("/opt/fedx/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
        assert output("systemd-analyze", "verify", tmp_path / unit.name) == ""


@pytest.mark.skipif(not os.environ.get("FEDX_TEST_SLOW"), reason="slow: set FEDX_TEST_SLOW=1")
def test_the_images_commands_run_the_demo_as_the_images_user(tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    demo, recipe = services(DOCKER / "compose.yaml"), (DOCKER / "Dockerfile").read_text()
    health, start = (shlex.join(json.loads(found)) for found in re.findall("CMD (.*)", recipe))
    (train,) = re.findall("exec server (.*)", (DOCKER / "compose.yaml").read_text())
    volume, hosts = tmp_path / "volume", tmp_path / "hosts"
    volume.mkdir()
    os.chown(volume, 1000, 1000)
    hosts.write_text("192.0.2.1 server\n")

    with ExitStack() as stack:
        stack.callback((switch := Switch()).close)

        def container(number, name):
            """Return a machine with the service's mounts, and its command."""
            mounts = {
                v["target"]: volume / v["volume"].get("subpath", "")
                if "volume" in v
                else v["source"]
                for v in demo[name]["volumes"]
            }
            machine = Machine(switch, number, tmp_path / name, tmp_path)
            stack.callback(machine.close)
            stack.callback(machine.kill)
            machine.folder = mounts.pop("/fedx")
            machine.environment |= {"HOME": str(machine.folder / "state"), "USER": "fedx"}
            # The user keeps the right to read, as this Python may be in root's home.
            machine.enter += [
                *("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"'),
                *(hosts, "setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"),
                *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
                "--securebits=+no_setuid_fixup",
            ]
            ((target, source),) = mounts.items()
            command = shlex.join(demo[name]["command"] or shlex.split(start))
            return machine, command.replace(f" {target}", f" {shlex.quote(str(source))}")

        setup, command = container(9, "setup")
        setup.shell(command)
        machines = [
            container(n, name) for n, name in enumerate(["server", "north", "south", "east"], 1)
        ]
        server = machines[0][0]
        assert server.shell(health, check=False)[0] == 1
        for machine, command in machines:
            machine.start(command)
        for machine, _ in machines:
            wait_for(lambda m=machine: not m.shell(health, check=False)[0], 120, "health", pause=3)
        server.shell(train, seconds=900)
        assert {process.uids().effective for process in server.processes()} == {1000}

    (summary,) = server.folder.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["accuracy"] > 0.3  # of six classes
