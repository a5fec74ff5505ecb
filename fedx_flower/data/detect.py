"""Which data set a path holds."""

from pathlib import Path

from fedx_flower.data import bigearthnet, eurosat
from fedx_flower.data.folder.labels import TABLE
from fedx_flower.data.folder.paths import IMAGE
from fedx_flower.data.source import Source


def data_name_of(path: Path) -> str:
    """Return the value of `data.name` that reads `path`."""
    if TABLE.search(path.name):
        return "folder"
    names = [path.name] if path.name == "data.mdb" else Source.at(path).names(bigearthnet.CLOSED)
    images = list(filter(IMAGE.search, names))
    only_lists = not images and any(name.endswith("metadata.parquet") for name in names)
    if only_lists or any(map(bigearthnet.IMAGES.search, names)):
        return "bigearthnet"
    tiles = [match for name in images if (match := eurosat.TILE.search(name))]
    all_classes = len({tile[2].lower() for tile in tiles}) == len(eurosat.CLASSES)
    if tiles and (all_classes or "eurosat" in f"{path.name}/{tiles[0].string}".lower()):
        return "eurosat" if any(tile[3][0] in "jJ" for tile in tiles) else "eurosat-ms"
    return "folder"
