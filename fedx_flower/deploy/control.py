"""The SuperLink's Control API, which is on the server's loopback only and requires a token."""

import hashlib
import json
from collections.abc import Callable

import httpx
import tomli_w
from flwr.app import UserConfig
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import run_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as calls
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.run import Run

from fedx_flower.deploy.access import TOKEN_FILE, TokenInterceptor
from fedx_flower.deploy.address import LOOPBACK
from fedx_flower.deploy.folders import AUTHORITY, Folder, write_private
from fedx_flower.deploy.plan import NAMES_FILE, RELEASE, Plan
from fedx_flower.deploy.supervisor import SERVER_DOWN, Unreachable


class Control:
    def __init__(self, folder: Folder, port: int) -> None:
        self.folder = folder
        try:
            token = folder.state(TOKEN_FILE).read_text()
        except FileNotFoundError:
            raise Unreachable(
                "The server was started by an older release, which lets any local user start "
                "runs. Restart `fedx deploy start`."
            ) from None
        self._api = ControlHttpClient.from_server_address(
            f"{LOOPBACK}:{port}", False, folder.read_pem(AUTHORITY), [TokenInterceptor(token)]
        )

    def nodes(self) -> list[NodeInfo]:
        """Return every node that was ever registered."""
        return list(_call(self._api.ListNodes, calls.ListNodesRequest()).nodes_info)

    def register_sites(self) -> list[int]:
        """Make the registered nodes those on the folder's list. Return their ids, in its order."""
        with self.folder.lock():
            names = {site.public_key.encode(): site.name for site in self.folder.server().sites}
            ids = {}
            for node in self.nodes():
                ids[node.public_key] = node.node_id
                if node.public_key not in names and node.status != NodeStatus.UNREGISTERED:
                    gone = calls.UnregisterNodeRequest(node_id=node.node_id)
                    _call(self._api.UnregisterNode, gone)
            for key in names.keys() - ids.keys():
                new = calls.RegisterNodeRequest(public_key=key, name=names[key])
                ids[key] = _call(self._api.RegisterNode, new).node_id
        return [ids[key] for key in names]

    def runs(self, limit: int | None = None) -> list[Run]:
        """Return the deployment's newest `limit` runs (by default Flower's 20), newest first."""
        found = _call(self._api.ListRuns, calls.ListRunsRequest(limit=limit)).run_dict.values()
        ours = [run for run in map(run_from_proto, found) if "plan" in run.override_config]
        for run in ours:
            run.override_config = self._config(Plan.of(run.override_config))
        return sorted(ours, key=lambda run: run.pending_at, reverse=True)

    def start(self, plan: Plan, series: int | None = None) -> None:
        """Start a run. Nodes keep what they hold between the runs of a series."""
        names = {node.node_id: node.name for node in self.nodes()}
        listed = json.dumps([names[node] for node in plan.nodes])
        write_private(self.folder.state(NAMES_FILE), listed.encode())
        bundle = app_bundle()
        request = calls.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(self._config(plan)),
            series_id=series,
        )
        _call(self._api.StartRun, request)

    def stop(self, run: Run) -> None:
        _call(self._api.StopRun, calls.StopRunRequest(run_id=run.run_id))

    def revoked(self) -> dict[int, str]:
        """Return the names of the nodes that were struck off, which is for good."""
        return {n.node_id: n.name for n in self.nodes() if n.status == NodeStatus.UNREGISTERED}

    def _config(self, plan: Plan) -> UserConfig:
        return {"plan": plan.at(self.folder.path).model_dump_json()}


def app_bundle() -> bytes:
    """Return a Flower app bundle that only names the apps: every machine has them installed."""
    components = {
        f"{side}app": f"fedx_flower.deploy.{side}_app:app" for side in ("server", "client")
    }
    app = {"publisher": "fedx", "components": components, "config": {"plan": ""}}
    project = {"name": "fedx-flower", "version": RELEASE, "description": "-", "license": "-"}
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    return build_fab_from_files({"pyproject.toml": text.encode()})[0]


def _call[Request, Response](method: Callable[[Request], Response], request: Request) -> Response:
    try:
        return method(request)
    except httpx.TransportError:
        raise Unreachable(SERVER_DOWN) from None
    except httpx.HTTPStatusError as error:
        raise Unreachable(f"The SuperLink refused: {error.response.text}") from None
