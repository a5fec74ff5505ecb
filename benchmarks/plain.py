"""Workload P the plain way: Flower's FedAvg, an ImageFolder and an ordinary loop.

It uses nothing of fedx-flower. It has the app's optimiser, schedule and batch size, and it flips
its images, where the app turns them too.
"""

import math
import os
from functools import cache
from pathlib import Path

import timm
import torch
import typer
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

CLIENTS = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = [transforms.ToTensor(), transforms.Normalize((0.345, 0.381, 0.408), (0.204, 0.138, 0.117))]
FLIPS = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]


def main(tiles: Path, lists: Path, rounds: int = 20, fraction: float = 1) -> None:
    """TILES has the class folders, and LISTS the three split lists."""
    server, client = ServerApp(), ClientApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        images = split(tiles, lists, "train")
        shard = range(context.node_config["partition-id"], int(fraction * len(images)), CLIENTS)
        model = model_with(message.content["arrays"]).train()
        turn = math.pi * (message.content["config"]["server-round"] - 1) / rounds
        optimizer = torch.optim.Adam(model.parameters(), 0.005 * (1 + math.cos(turn)) / 2)
        for x, y in DataLoader(Subset(images, shard), 64, shuffle=True):
            optimizer.zero_grad()
            logits = model(x.to(DEVICE))
            torch.nn.functional.cross_entropy(logits, y.to(DEVICE), label_smoothing=0.1).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(shard)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @server.main()
    def serve(grid: Grid, _context: Context) -> None:
        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            some = Subset(split(tiles, lists, "val"), range(1000))
            return MetricRecord({"accuracy": accuracy(arrays, some)}) if number else None

        start = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
        result = strategy.start(grid, ArrayRecord(start.state_dict()), rounds, evaluate_fn=evaluate)
        print(f"Test accuracy {accuracy(result.arrays, split(tiles, lists, 'test')):.2%}")

    # One core a client is the plain way's best setting: Flower's default is two.
    per_client = {"num_cpus": 1, "num_gpus": 1 / CLIENTS if DEVICE == "cuda" else 0}
    resources = {"init_args": {"num_cpus": os.cpu_count()}, "client_resources": per_client}
    run_simulation(server, client, CLIENTS, backend_config=resources)


@cache
def split(tiles: Path, lists: Path, name: str) -> Subset:
    folder = ImageFolder(tiles, transforms.Compose(FLIPS * (name == "train") + PLAIN))
    places = {Path(file).name: place for place, (file, _) in enumerate(folder.samples)}
    listed = [places[line] for line in (lists / f"eurosat-{name}.txt").read_text().split()]
    order = torch.randperm(len(listed), generator=torch.Generator().manual_seed(0))
    return Subset(folder, [listed[place] for place in order])


def model_with(arrays: ArrayRecord) -> torch.nn.Module:
    model = timm.create_model("resnet18", num_classes=10)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model.to(DEVICE)


@torch.no_grad()
def accuracy(arrays: ArrayRecord, images: Subset) -> float:
    model = model_with(arrays).eval()
    batches = DataLoader(images, 100)
    right = sum((model(x.to(DEVICE)).argmax(1).cpu() == y).sum().item() for x, y in batches)
    return right / len(images)


if __name__ == "__main__":
    from benchmarks import plain  # Ray's workers find functions by their module's name

    typer.run(plain.main)
