"""The ClientApp: train the slim model on this node's shard."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from logging import INFO, WARNING
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common.logger import log
from torch import Tensor

from fedx_flower.app.lessons import lesson, train_round
from fedx_flower.app.settings import Settings, from_run_config
from fedx_flower.app.settings_file import as_path
from fedx_flower.app.workload import Workload, load_workload
from fedx_flower.baselines import BASELINES
from fedx_flower.baselines.client import take_part
from fedx_flower.data.schema import Schema
from fedx_flower.data.validated import truncate_warnings
from fedx_flower.errors import FedXError
from fedx_flower.federation.mod import FedXMod


def settings_of_run(context: Context) -> Settings:
    """Read the settings of `flwr run` once, so that editing their file cannot change a run."""
    return _read_once(frozenset(context.run_config.items()))


@cache
def _read_once(run_config: frozenset[tuple[str, object]]) -> Settings:
    return from_run_config(dict(run_config))


def make_client_app(
    settings_of: Callable[[Context], Settings], mods: Sequence[Mod] = ()
) -> ClientApp:
    """Build the app. `mods` go around all of it."""

    def workload(context: Context) -> Workload:
        told = context.state.config_records.get("data")
        return load_workload(
            settings_of(context), Schema.parse(str(told["schema"])) if told else None
        )

    def start(context: Context) -> dict[str, Tensor]:
        work = workload(context)
        if _own_folder(context) is None:
            return work.start_model.state_dict()
        try:
            return work.build(pretrained=work.settings.model_pretrained).state_dict()
        except FedXError as error:
            log(WARNING, "The server will have to send the start model. %s", error)
            return work.build(pretrained=False).state_dict()

    def frames(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if settings_of(context).method in BASELINES:  # these read their own parcels
            return call_next(message, context)
        return FedXMod(slim=True, start=start)(message, context, call_next)

    app = ClientApp(mods=[*mods, _note_schema, frames])

    @app.train()
    def _train(message: Message, context: Context) -> Message:
        work, site = workload(context), _own_folder(context)
        client = int(context.node_config["partition-id"])
        config = message.content.config_records["config"]
        server_round = config["server-round"]
        assert isinstance(server_round, int)
        if not work.by_site and config["data-digest"] != work.data.digest:
            raise FedXError(
                "This client has other images, labels or splits than the server. For tiles of its "
                f"own, set data.partition=site. It found: {work.data.description}"
            )
        for warning in truncate_warnings(work.get_shard_warnings(client, site)):
            log(WARNING, "%s", warning)
        if baseline := BASELINES.get(work.settings.method):
            its_lesson = lesson(work, work.fresh_model(), client, server_round, site)
            return take_part(message, context, baseline.train, its_lesson)
        # A site has a process for each message and may be short of memory, so it keeps no copies.
        arrays = message.content.array_records["arrays"]
        model = work.model_with(arrays.to_torch_state_dict(), frugal=site is not None)
        arrays.clear()
        images = len(work.shard(client, site)[1])
        log(INFO, "Training on %s images, after %.1f s of CPU time", images, time.process_time())
        loss = train_round(work, model, client, server_round, site)
        metrics = MetricRecord({"num-examples": images, "loss": loss})
        model.zero_grad()
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.query()
    def _name_partition(message: Message, context: Context) -> Message:
        node = ConfigRecord({"partition-id": int(context.node_config["partition-id"])})
        return Message(RecordDict({"node": node}), reply_to=message)

    return app


def _own_folder(context: Context) -> Path | None:
    folder = context.node_config.get("data.path") or context.node_config.get("data-path")
    return as_path(str(folder)).absolute() if folder else None


def _note_schema(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Keep the server's schema where the next mod, which builds the start model, can reach it."""
    if schema := message.content.config_records.get("config", ConfigRecord()).get("schema"):
        context.state["data"] = ConfigRecord({"schema": schema})
    return call_next(message, context)
