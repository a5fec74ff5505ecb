"""Machines on one computer: network namespaces on a switch, with no way to any other network."""

import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lacking() -> str | None:
    """Say why this computer cannot host the machines, if it cannot."""
    for program in "unshare", "nsenter", "ip", "tc", "nginx":
        if not shutil.which(program):
            return f"needs {program} on the path"
    trial = ["unshare", "--net", "ip", "link", "add", "name", "trial", "type", "veth"]
    if subprocess.run(trial, capture_output=True).returncode:
        return "needs the right to make network namespaces, which root has"
    return None


def wait_for(condition: Callable[[], Any], seconds: float, what: str, pause: float = 0.2) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
    return found


class Namespace:
    """It lasts until `close`, or until this process ends."""

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; cat"],
            stdin=pipe,
            stdout=pipe,
        )
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net"]

    def do(self, command: str) -> None:
        subprocess.run([*self.enter, *command.split()], check=True)

    def close(self) -> None:
        self._holder.communicate()


class Switch(Namespace):
    def __init__(self) -> None:
        super().__init__()
        self.do("ip link add name switch0 up type bridge")


class Host(Namespace):
    """The machine at 192.0.2.`number`."""

    def __init__(self, switch: Switch, number: int) -> None:
        super().__init__()
        self._switch, self._port = switch, f"port{number}"
        switch.do(f"ip link add name {self._port} type veth peer name eth0 netns {self.pid}")
        self.do(f"ip address add 192.0.2.{number}/24 dev eth0")
        self._ends = (self, "eth0"), (switch, self._port)
        for namespace, device in self._ends:
            # Packets of a real link's size, or their headers would go uncounted.
            namespace.do(f"ip link set dev {device} up gso_max_segs 1")
        self.reconnect()

    def disconnect(self) -> None:
        """Drop all packets, and tell neither end."""
        self._switch.do(f"ip link set dev {self._port} nomaster")

    def reconnect(self) -> None:
        self._switch.do(f"ip link set dev {self._port} master switch0")

    def limit(self, rate: str) -> None:
        """Limit each direction to a rate such as `1mbit`."""
        for namespace, device in self._ends:
            namespace.do(
                f"tc qdisc replace dev {device} root tbf rate {rate} burst 4k latency 400ms"
            )

    def bytes(self) -> int:
        """The interface's own count of Ethernet frames' bytes, in and out."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        (counts,) = (line.split(":")[1].split() for line in lines if "eth0:" in line)
        return int(counts[0]) + int(counts[8])
