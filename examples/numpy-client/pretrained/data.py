"""EuroSAT, dealt out at random: a public part, the server's test images, and the clients'."""

import random
from collections.abc import Mapping
from functools import cache
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

PUBLIC, TEST, TRAIN = 0, 500, 5000  # where each part begins


def public_loader(config: Mapping[str, Any]) -> DataLoader:
    return DataLoader(_read(config["data-path"], range(PUBLIC, TEST)), 100)


def server_loader(config: Mapping[str, Any]) -> DataLoader:
    return DataLoader(_read(config["data-path"], range(TEST, TEST + config["test-images"])), 100)


def client_loaders(config: Mapping[str, Any], node: Mapping[str, Any]) -> list[DataLoader]:
    """Return a node's training images, and a tenth as many to evaluate on."""
    count, clients = config["train-images"], node["num-partitions"]
    own = range(TRAIN + node["partition-id"], TRAIN + count + count // 10, clients)
    train, held_out = own[: count // clients], own[count // clients :]
    return [
        DataLoader(_read(config["data-path"], train), 32, shuffle=True),
        DataLoader(_read(config["data-path"], held_out), 100),
    ]


@cache
def _read(path: str, places: range) -> TensorDataset:
    with ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        classes = sorted({name.split("/")[-2] for name in names})
        random.Random(0).shuffle(names)
        names = [names[place] for place in places]
        pixels = np.stack([np.asarray(Image.open(archive.open(name))) for name in names])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.38) / 0.15
    return TensorDataset(images, torch.tensor([classes.index(n.split("/")[-2]) for n in names]))
