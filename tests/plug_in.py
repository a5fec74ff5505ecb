"""A user's small Flower app, in both APIs. Each client pulls the weights towards its own goal."""

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp
from local_grid import LocalGrid
from nets import images, make

from fedx_flower import FedX, LegacyFedX, fedx_mod

REFERENCE = [(images(), torch.arange(4))]
START = {key: value.numpy() for key, value in make("hand-written").state_dict().items()}


def trained(weights, client):
    rng = np.random.default_rng(client)
    return [w + 0.1 * (rng.standard_normal(w.shape, np.float32) - w) for w in weights]


def message_app(*mods):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        weights = trained(message.content["arrays"].to_numpy_ndarrays(), client)
        arrays = record(dict(zip(START, weights, strict=True)))
        metrics = MetricRecord({"num-examples": 10 + client, "client": client})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        bias = float(message.content["arrays"]["fc2.bias"].numpy()[0])
        metrics = MetricRecord({"num-examples": 1, "bias": bias})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


class Site(NumPyClient):
    def __init__(self, client):
        self.client = client

    def get_parameters(self, config):
        return list(START.values())

    def fit(self, parameters, config):
        return trained(parameters, self.client), 10 + self.client, {"client": self.client}

    def evaluate(self, parameters, config):
        return float(parameters[-1][0]), 1, {}


def legacy_app(*mods):
    def client_fn(context):
        return Site(context.node_config["partition-id"]).to_client()

    return ClientApp(client_fn, mods=list(mods))


def record(tensors):
    return ArrayRecord({key: torch.tensor(value) for key, value in tensors.items()})


def parameters():
    return ndarrays_to_parameters(list(START.values()))


def fedx(kind=FedX, **options):
    """Lossless and uncut, unless told otherwise."""
    options = {"rate": 0, "ratio": 1, "scorer": "magnitude"} | options
    return kind(model=make("hand-written"), reference=REFERENCE, **options)


def legacy(**options):
    return fedx(LegacyFedX, **options)


def grid_of(clients=3, *mods):
    return LocalGrid(message_app(fedx_mod, *mods), clients)


def run(strategy, grid, rounds=3, **options):
    """Return the final model as one vector."""
    return flat(strategy.start(grid, record(START), rounds, **options).arrays.to_numpy_ndarrays())


def run_legacy(strategy, grid, rounds=3):
    found, evaluate = [], strategy.evaluate

    def note(number, parameters):
        found.append(parameters)
        return evaluate(number, parameters)

    strategy.evaluate = note
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda _: components)(grid, Context(1, 1, {}, RecordDict(), {}))
    return flat(parameters_to_ndarrays(found[-1]))


def flat(weights):
    return np.concatenate([np.ravel(w) for w in weights])


def distance(found, expected):
    """Relative to how far `expected` is from the start."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - flat(START.values()))
