"""Measure a deployment in network namespaces, as root. docs/deployment.md has the results."""

import json
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from benchmarks.deployment_network import lacking, wait_for
from benchmarks.deployment_rig import SITES, Machine, Rig, from_page, share_out

RUN = "runs/first"
SLOW = "1mbit"
P_SHARD, SPLIT = 2025, 5400
DENSE = {"method": "fedavg", "wire.ratio": None, "num-server-rounds": 2}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
EuroSAT = Annotated[Path, typer.Argument(help="A folder with EuroSAT_RGB.zip and the split lists.")]
Out = Annotated[Path, typer.Argument(help="A new folder.")]


@app.command()
def coded(eurosat: EuroSAT, out: Out, rounds: int = 20, simulate: bool = True) -> None:
    """The page to the letter on slow links, and then its simulation."""
    with _rig(eurosat, out, P_SHARD, SPLIT, {"num-server-rounds": rounds}) as rig:
        result = _measure(rig, slow_after=0)
        for machine in rig.server, *rig.sites.values():
            machine.kill()
        _report(out, result | {"simulated": rig.simulate() if simulate else None})


@app.command()
def dense(eurosat: EuroSAT, out: Out) -> None:
    """Two rounds of FedAvg, with slow links in the second: the first has no download."""
    with _rig(eurosat, out, P_SHARD, SPLIT, DENSE) as rig:
        _report(out, _measure(rig, slow_after=1))


@app.command()
def faults(eurosat: EuroSAT, out: Out, rounds: int = 16) -> None:
    """One run through each kind of outage, each begun while a site is training."""
    with _rig(eurosat, out, 128, 200, {"num-server-rounds": rounds}) as rig:
        north, south, east = rig.sites.values()
        outages: dict[str, tuple[Machine, Callable[[], object]]] = {
            "site killed": (north, lambda: _restart(north, north.kill)),
            "site cut off": (south, lambda: _partition(south)),
            "server killed": (north, lambda: _restart(rig.server, rig.server.kill)),
            "server cut off": (south, lambda: _partition(rig.server)),
            "site restarted": (east, lambda: _restart(east, east.stop)),
        }
        command, events = rig.begin(from_page("On the server, in its folder")), {}
        rig.await_round(RUN, 2)
        for name, (watched, outage) in outages.items():
            watched.await_training()
            before, began = rig.rounds(RUN), time.monotonic()
            outage()
            last = _await_full_round(rig, after=len(rig.rounds(RUN)))
            events[name] = {
                "in round": len(before) + 1,
                "next round with all sites": last,
                "seconds until its end": round(time.monotonic() - began),
                "finished rounds kept": rig.rounds(RUN)[: len(before)] == before,
            }
            print(name, events[name], flush=True)
        result = {"exit code": command.wait(), "events": events, "summary": rig.summary(RUN)}
        _report(out, result | {"sites by round": [_sites_in(row) for row in rig.rounds(RUN)]})


def _sites_in(row: dict[str, Any]) -> int:
    return row["trained"] * (len(SITES) - len(row["left_out"]))


def _restart(machine: Machine, end: Callable[[], None]) -> None:
    end()
    machine.start()


def _partition(machine: Machine) -> None:
    machine.disconnect()
    time.sleep(120)
    machine.reconnect()


def _await_full_round(rig: Rig, after: int) -> int:
    def full() -> list[int]:
        return [row["round"] for row in rig.rounds(RUN)[after:] if _sites_in(row) == len(SITES)]

    return wait_for(full, 900, "a round with all sites")[0]


def _measure(rig: Rig, slow_after: int) -> dict[str, Any]:
    """Run, and note the sites' interface counters after each round, and their memory."""
    sites, marks = rig.sites.values(), list[int]()
    peaks = defaultdict[str, Counter[int]](Counter)  # of any site, by round
    command = rig.begin(from_page("On the server, in its folder"))
    while command.poll() is None:
        if len(rig.rounds(RUN)) >= len(marks):
            for site in sites if len(marks) == slow_after else ():
                site.limit(SLOW)
            marks.append(sum(site.bytes() for site in sites))
        for site in sites:
            for name, size in _memory(site).items():
                peaks[name][len(marks)] = max(peaks[name][len(marks)], size)
        time.sleep(0.5)
    on_wire, rows = sum(site.bytes() for site in sites), rig.rounds(RUN)
    time.sleep(60)
    idle = (sum(site.bytes() for site in sites) - on_wire) / 60 / len(sites)
    starts = [float(s) for site in sites for s in re.findall(r"after (\S+) s of CPU", site.log())]
    return {
        "summary": rig.summary(RUN),
        "interface bytes, from the sites' start to the end": on_wire,
        "interface bytes by round": [b - a for a, b in pairwise(marks)],
        "counted bytes so far, by round": [row["bytes_up"] + row["bytes_down"] for row in rows],
        "idle bytes a second and site": round(idle),
        "seconds by round": [row["seconds"] for row in rows],
        "sites by round": [_sites_in(row) for row in rows],
        "CPU seconds before training": [min(starts), statistics.median(starts), max(starts)],
        **{f"peak MB of {name}, by round": list(peaks[name].values()) for name in peaks},
    }


def _memory(site: Machine) -> dict[str, int]:
    """Return the ClientApp's peak resident size so far, and that plus the other programs' sizes."""
    client = others = 0
    for process in site.processes():
        with suppress(psutil.NoSuchProcess, OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes = {key: 1024 * int(kb) for key, kb in re.findall(r"Vm(\w+):\s*(\d+) kB", status)}
            if process.name() == "flwr-clientapp":
                client = max(client, sizes.get("HWM", 0))
            else:
                others += sizes.get("RSS", 0)
    return {"the ClientApp": client // 10**6, "the whole site": (client + others) // 10**6}


def _rig(eurosat: Path, out: Path, per_site: int, held_out: int, changes: dict[str, Any]) -> Rig:
    if reason := lacking():
        raise typer.BadParameter(f"This {reason}.")
    out = out.absolute()
    out.mkdir(parents=True)
    share_out(eurosat, out / "tiles", per_site, held_out)
    return Rig(out, out / "tiles", changes)


def _report(out: Path, result: dict[str, Any]) -> None:
    text = json.dumps(result, indent=1)
    (out / "result.json").write_text(text)
    print(text)


if __name__ == "__main__":
    app()
