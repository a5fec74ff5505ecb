"""A server and three sites in network namespaces, set up by the commands of docs/deployment.md."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil
import tomli_w
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.deployment_network import Host, Switch, wait_for
from fedx_flower.app.run_folder import rounds_in

PAGE = Path(__file__).parents[1] / "docs" / "deployment.md"
SITES = ("north", "south", "east")
ADDRESS = "192.0.2.1:8443"


def from_page(heading: str) -> str:
    """Return the page's block of commands that begins with this comment."""
    (block,) = re.findall(rf"```sh\n# {re.escape(heading)}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return block


def share_out(eurosat: Path, out: Path, per_site: int, held_out: int) -> None:
    """Give each site tiles of the standard training split, and the server of the other two."""

    def listed(split: str) -> list[str]:
        names = (eurosat / f"eurosat-{split}.txt").read_text().split()
        return random.Random(0).sample(names, len(names))

    train = listed("train")
    folders = {site: train[n * per_site : (n + 1) * per_site] for n, site in enumerate(SITES)}
    folders |= {f"server/{split}": listed(split)[:held_out] for split in ("val", "test")}
    with zipfile.ZipFile(eurosat / "EuroSAT_RGB.zip") as archive:
        members = {Path(member).name: member for member in archive.namelist()}
        for folder, names in folders.items():
            for name in names:
                file = out / folder / name.partition("_")[0] / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.read(members[name]))


class Machine(Host):
    """A host with its own home, its folder from `fedx deploy init`, and its tiles."""

    def __init__(self, switch: Switch, number: int, home: Path, tiles: Path) -> None:
        super().__init__(switch, number)
        home.mkdir(parents=True)
        self.home, self.folder, self.tiles = home, home / "folder", tiles
        self.service: subprocess.Popen[bytes] | None = None
        kept = {key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ}
        self.environment = kept | {
            "HOME": str(home),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.defpath]),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "FLWR_TELEMETRY_ENABLED": "0",  # for Flower's own command
            "FLWR_DISABLE_UPDATE_CHECK": "1",
        }

    def spawn(self, script: str, cwd: Path | None = None, **options: Any) -> subprocess.Popen[Any]:
        script = script.replace("/path/to/tiles", shlex.quote(str(self.tiles)))
        command = [*self.enter, shutil.which("bash"), "-ec", script]
        return subprocess.Popen(command, cwd=cwd or self.folder, env=self.environment, **options)

    def shell(
        self, script: str, cwd: Path | None = None, *, check: bool = True, seconds: float = 3600
    ) -> tuple[int, str]:
        """Return the exit code and all output."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with self.spawn(script, cwd, **options) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            finally:
                process.kill()
        if check and process.returncode:
            raise RuntimeError(f"{script}\n{output}")
        return process.returncode, output

    def start(self, script: str = "fedx deploy start") -> None:
        *before, last = script.strip().splitlines()
        with (self.home / "log").open("a") as log:
            self.service = self.spawn("\n".join([*before, f"exec {last}"]), stdout=log, stderr=log)

    def stop(self) -> None:
        self.service.terminate()
        self.service.wait(30)

    def kill(self) -> None:
        """As a power cut would: no program gets to say goodbye."""
        if self.service and self.service.poll() is None:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.service.wait()

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.service.pid)
        return [root, *root.children(recursive=True)]

    def log(self) -> str:
        return (self.home / "log").read_text()

    def await_log(self, text: str, seconds: float = 600) -> None:
        """Wait for the next time that the log says `text`."""
        before = self.log().count(text)
        wait_for(lambda: self.log().count(text) > before, seconds, repr(text))

    def await_training(self) -> None:
        self.await_log("Start `flwr-clientapp`")


class Rig:
    """Entering it follows the page up to the point where all sites are online.

    Args:
        changes: What the operator edits in `settings.toml`; None removes a key.
    """

    def __init__(self, root: Path, tiles: Path, changes: dict[str, Any]) -> None:
        self.root, self._tiles, self._changes = root, tiles, changes
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._set_up()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _set_up(self) -> None:
        self._switch = Switch()
        self._stack.callback(self._switch.close)
        self._machines = 0
        self.server = server = self.machine("server")
        self.sites = {name: self.machine(name) for name in SITES}
        server.shell(from_page("On the server, once"), server.home)
        (server.home / "deployment/server").rename(server.folder)
        for name, site in self.sites.items():
            (server.home / "deployment/sites" / name).rename(site.folder)
        file = server.folder / "settings.toml"
        settings = tomllib.loads(file.read_text()) | self._changes
        file.write_text(tomli_w.dumps({k: v for k, v in settings.items() if v is not None}))
        for machine in server, *self.sites.values():
            machine.start(from_page("On each machine, in its folder"))
        self.await_states(dict.fromkeys(SITES, "online"))

    def machine(self, name: str, tiles: str | None = None) -> Machine:
        self._machines += 1
        home, own = self.root / name, self._tiles / (tiles or name)
        machine = Machine(self._switch, self._machines, home, own)
        self._stack.callback(machine.close)
        self._stack.callback(machine.kill)
        return machine

    def status(self) -> dict[str, Any]:
        code, output = self.server.shell("fedx deploy status --json", check=False)
        return {"sites": [], "run": None} if code else json.loads(output)

    def states(self) -> dict[str, str]:
        return {site["name"]: site["state"] for site in self.status()["sites"]}

    def await_states(self, wanted: dict[str, str], seconds: float = 180) -> None:
        wait_for(lambda: wanted.items() <= self.states().items(), seconds, str(wanted), pause=4)

    def begin(self, script: str) -> subprocess.Popen[bytes]:
        """Run commands on the server in the background, with their output in `console`."""
        with (self.server.home / "console").open("a") as console:
            process = self.server.spawn(script, stdout=console, stderr=console)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def rounds(self, run: str) -> list[dict[str, Any]]:
        return rounds_in(self.server.folder / run)

    def await_round(self, run: str, number: int, seconds: float = 1800) -> None:
        wait_for(lambda: len(self.rounds(run)) >= number, seconds, f"round {number}", pause=0.1)

    def summary(self, run: str) -> dict[str, Any]:
        return json.loads((self.server.folder / run / "summary.json").read_text())

    def simulate(self) -> dict[str, Any]:
        """Run the page's simulation of `runs/first`, and return its summary."""
        script = from_page("On one machine that has all of the tiles")
        for name, site in self.sites.items():
            script = script.replace(f"/path/to/{name}", shlex.quote(str(site.tiles)))
        self.server.shell(script)
        return self.summary("runs/simulated")
