import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedx_flower import FedX

from .data import public_loader, server_loader
from .task import Net, accuracy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(config["seed"])
    model = Net()
    # was: strategy = FedAvg()
    strategy = FedX(model=model, reference=public_loader(config))
    result = strategy.start(grid, ArrayRecord(model.state_dict()), config["num-server-rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    print(f"Test accuracy: {accuracy(model, server_loader(config)):.4f}")
