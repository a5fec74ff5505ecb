import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Config, NDArrays

from fedx_flower import fedx_mod

from . import task
from .data import client_loaders


class Site(NumPyClient):
    def __init__(self, context: Context) -> None:
        self.train_loader, self.held_out = client_loaders(context.run_config, context.node_config)
        self.seed = context.run_config["seed"], context.node_config["partition-id"]

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        model = task.set_weights(task.build_model(), parameters)
        torch.manual_seed(hash((*self.seed, config["round"])))
        task.train(model, self.train_loader, config["lr"])
        return task.get_weights(model), len(self.train_loader.dataset), {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        model = task.set_weights(task.build_model(), parameters)
        loss, accuracy = task.evaluate(model, self.held_out)
        return loss, len(self.held_out.dataset), {"accuracy": accuracy}


def client_fn(context: Context) -> Client:
    return Site(context).to_client()


# was: app = ClientApp(client_fn)
app = ClientApp(client_fn, mods=[fedx_mod])
