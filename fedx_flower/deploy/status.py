"""Who is online, and what each site has sent in the latest run."""

from pathlib import Path
from typing import Any

from flwr.supercore.constant import NodeStatus

from fedx_flower.app.run_folder import rounds_in
from fedx_flower.deploy.control import Control
from fedx_flower.deploy.runs import latest_in, plan_of, state_of, take_up

_WORDS = {NodeStatus.REGISTERED: "never seen", NodeStatus.UNREGISTERED: "revoked"}


def status(control: Control, out: Path | None = None) -> dict[str, Any]:
    """Describe the sites, and the latest run or else the one in `out`."""
    listed, run = control.register_sites(), None
    traffic: dict[str, dict[str, int]] = {}
    if latest := latest_in(take_up(control), out):
        plan = plan_of(latest)
        rounds = rounds_in(plan.out)
        traffic = rounds[-1]["nodes"] if rounds else {}
        listed += [node for node in plan.nodes if node not in listed]
        run = {
            "folder": str(plan.out),
            "state": state_of(latest),
            "round": len(rounds),
            "rounds": plan.settings["num-server-rounds"],
        }
    nodes = {node.node_id: node for node in control.nodes()}
    sites = [
        {
            **traffic.get(str(node), {"bytes_up": 0, "bytes_down": 0}),
            "name": nodes[node].name,
            "node": str(node),
            "state": _WORDS.get(nodes[node].status, nodes[node].status),
        }
        for node in listed
    ]
    return {"sites": sites, "run": run and run | {"state": with_names(str(run["state"]), sites)}}


def with_names(text: str, sites: list[dict[str, Any]]) -> str:
    """Put sites' names in place of node ids."""
    for site in sites:
        text = text.replace(f"node {site['node']}", site["name"])
    return text
