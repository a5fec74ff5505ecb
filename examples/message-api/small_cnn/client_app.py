import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedx_flower import fedx_mod

from . import task
from .data import client_loaders

# was: app = ClientApp()
app = ClientApp(mods=[fedx_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    config, number = context.run_config, message.content["config"]["server-round"]
    loader, _ = client_loaders(config, context.node_config)
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(hash((config["seed"], context.node_config["partition-id"], number)))
    loss = task.train(model, loader, lr=0.03 * (1 - (number - 1) / config["num-server-rounds"]))
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, loader = client_loaders(context.run_config, context.node_config)
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    metrics = {"accuracy": task.accuracy(model, loader), "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
