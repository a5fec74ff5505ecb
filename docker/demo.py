"""Write the Compose demo's folders, and share the SYNTHETIC demo scenes out as PNG files."""

from pathlib import Path

from PIL import Image

from fedx_flower.data.demo import load_demo
from fedx_flower.deploy.address import Address
from fedx_flower.deploy.scaffold import init

SITES = ["north", "south", "east"]

if not Path("deployment").exists():
    data, holders = load_demo(seed=0), ["server", *SITES]
    for number, label in enumerate(data.labels):
        folder = Path("tiles", holders[number % len(holders)], data.classes[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images[number]).save(folder / f"{number}.png")
    init(Path("deployment"), Address.parse("server"), SITES, "demo")
