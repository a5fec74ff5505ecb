import torch
from flwr.app import Context
from flwr.common import Config, NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from fedx_flower import LegacyFedX

from . import task
from .data import public_loader, server_loader


def server_fn(context: Context) -> ServerAppComponents:
    config, rounds = context.run_config, context.run_config["num-server-rounds"]
    torch.manual_seed(config["seed"])
    model, public = task.build_model(pretrained=True), public_loader(config)

    def test(number: int, weights: NDArrays, _config: Config) -> None:
        if number == rounds:
            _, accuracy = task.evaluate(task.set_weights(model, weights), server_loader(config))
            print(f"Test accuracy: {accuracy:.4f}")

    usual = {
        "initial_parameters": ndarrays_to_parameters(task.get_weights(model)),
        "on_fit_config_fn": lambda n: {"round": n, "lr": 0.002 * (1 - (n - 1) / rounds)},
        "evaluate_fn": test,
    }
    # was: strategy = FedAvg(**usual)
    strategy = LegacyFedX(model=model, reference=public, num_rounds=rounds, **usual)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))


app = ServerApp(server_fn=server_fn)
