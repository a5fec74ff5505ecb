"""EuroSAT (Helber et al. 2019), RGB or 13 bands, with the standard split of Neumann et al. 2019."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.cache import cache_dir
from fedx_flower.data.dataset import SPLITS, Dataset, Indices, count_of, seeded_splits, split_sizes
from fedx_flower.data.decode import decode
from fedx_flower.data.limits import MAX_SPLIT_LIST_BYTES
from fedx_flower.data.names import choose
from fedx_flower.data.source import Source
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages
from fedx_flower.errors import FedXError
from fedx_flower.files import make_private_directory

CLASSES = (
    *("AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial"),
    *("Pasture", "PermanentCrop", "Residential", "River", "SeaLake"),
)
TILES = 27_000
SIZE = 64


@dataclass(frozen=True)
class Variant:
    title: str
    ending: str
    dtype: str
    archive: str
    bands: dict[str, tuple[float, float]]
    """Each band's mean and deviation, in the files' order."""


COLOUR = Variant(
    *("EuroSAT RGB", "jpg", "uint8", "EuroSAT.zip"),
    {"red": (88.0, 51.9), "green": (97.1, 35.3), "blue": (104.0, 29.9)},  # of the training split
)
MULTISPECTRAL = Variant(
    *("EuroSAT MS", "tif", "uint16", "EuroSATallBands.zip"),
    {  # TorchGeo's figures. B8A is stored last, not ninth.
        "B01": (1354.41, 245.72),
        "B02": (1118.24, 333.01),
        "B03": (1042.93, 395.09),
        "B04": (947.63, 593.75),
        "B05": (1199.47, 566.42),
        "B06": (1999.79, 861.18),
        "B07": (2369.22, 1086.63),
        "B08": (2296.83, 1117.98),
        "B09": (732.08, 404.92),
        "B10": (12.11, 4.78),
        "B11": (1819.01, 1002.59),
        "B12": (1118.92, 761.30),
        "B8A": (2594.14, 1231.59),
    },
)

_HUB = "https://huggingface.co/datasets/torchgeo/eurosat/resolve"
_RGB = f"{_HUB}/c877bcd43f099cd0196738f714544e355477f3fd"
_BASE = f"{_HUB}/1ce6f1bfb56db63fd91b6ecc466ea67f2509774c"
DOWNLOADS = {
    "eurosat-train.txt": (_BASE, "md5:908f142e73d6acdf3f482c5e80d851b1"),
    "eurosat-val.txt": (_BASE, "md5:95de90f2aa998f70a3b2416bfe0687b4"),
    "eurosat-test.txt": (_BASE, "md5:7ae5ab94471417b6e315763121e67c5f"),
    "EuroSAT.zip": (_RGB, "md5:c8fa014336c82ac7804f0398fcb19387"),
    "EuroSATallBands.zip": (_BASE, "md5:5ac12b3b2557aa56e1826e981e8e200e"),
}

_LABELS = {name.lower(): label for label, name in enumerate(CLASSES)}
TILE = re.compile(rf"(?:^|/)(({'|'.join(CLASSES)})_\d+)\.(jpe?g|tiff?)$", re.IGNORECASE)


@dataclass(frozen=True)
class _Tiles:
    source: Source
    dtype: str
    stored: int
    chosen: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return SIZE, SIZE, len(self.chosen)

    def files(self, name: str) -> list[str]:
        return [name]

    def read(self, name: str) -> NDArray[Any]:
        pixels, shape = decode(self.source.read(name)).pixels, (SIZE, SIZE, self.stored)
        if pixels.shape != shape:
            raise ValueError(f"its shape is {pixels.shape}, and EuroSAT's is {shape}")
        return pixels.take(self.chosen, 2)


def load_eurosat(
    path: Path | None, seed: int, variant: Variant = COLOUR, bands: Sequence[str] | None = None
) -> Dataset:
    """Find the tiles in a folder or an archive, or download them if there is no `path`."""
    stored = list(variant.bands)
    chosen = choose("band", bands or stored, stored)
    source = Source.at(path or _download(variant))
    names = source.names()
    files = _find_tiles(source.path, names, variant)
    tiles = sorted(files)
    labels = np.array([_LABELS[tile.partition("_")[0]] for tile in tiles])
    if lists := _find_lists(source, names, files[tiles[0]]):
        folder, contents = lists
        splits, how = _listed_splits(contents, tiles), f"the split lists in {folder}"
    else:
        splits = seeded_splits(labels, seed)
        how = f"no split lists beside them, so a 60/20/20 split made with seed {seed}"
    how += f" ({split_sizes(splits)})"
    if unlisted := len(tiles) - sum(map(len, splits.values())):
        how += f"; {unlisted:,} tiles are in no list and UNUSED"
    reader = _Tiles(source, variant.dtype, len(stored), tuple(chosen))
    bands = tuple(stored[band] for band in chosen)
    mean, std = zip(*(variant.bands[band] for band in bands), strict=True)
    description = f"{variant.title}: {count_of(len(tiles), TILES)} tiles; {how}"
    images = ValidatedImages(StoredImages(reader, [files[tile] for tile in tiles]), mean, std)
    return Dataset(images, labels, splits, CLASSES, mean, std, description, bands)


def _download(variant: Variant) -> Path:
    import pooch

    folder = cache_dir() / "eurosat"
    make_private_directory(folder.parent)
    make_private_directory(folder)
    for name in *(f"eurosat-{split}.txt" for split in SPLITS), variant.archive:
        base, checksum = DOWNLOADS[name]
        try:
            pooch.retrieve(f"{base}/{name}", checksum, name, folder, progressbar=True)
        except (OSError, ValueError) as error:
            raise FedXError(
                f"Could not download {base}/{name}: {error}\n"
                "If you have EuroSAT already, set data.path to its folder or zip."
            ) from error
    return folder / variant.archive


def _find_tiles(path: Path, names: list[str], variant: Variant) -> dict[str, str]:
    """Map tiles, such as `forest_1`, to their files."""
    files: dict[str, str] = {}
    for name in names:
        match = TILE.search(name)
        if not match or match[3][0].lower() != variant.ending[0]:
            continue
        if (first := files.setdefault(match[1].lower(), name)) != name:
            raise FedXError(
                f"{path} holds a tile twice, as {first} and {name}. Point data.path at one copy."
            )
    if not files:
        raise FedXError(
            f"{path} holds no {variant.title} tiles, such as Forest/Forest_1.{variant.ending}. "
            "Set data.path to their folder or to the zip itself, and data.name to eurosat for "
            "JPEG tiles or eurosat-ms for GeoTIFFs."
        )
    return files


def _find_lists(
    source: Source, names: list[str], tile_file: str
) -> tuple[Path, dict[Path, bytes]] | None:
    """Look for the split lists from the class folders up to the folder that holds the source."""
    lists = [f"eurosat-{split}.txt" for split in SPLITS]
    places = [(source, f"{up}/".removeprefix("./")) for up in PurePosixPath(tile_file).parents]
    for place, prefix in [*places, (Source.at(source.path.parent), "")]:
        folder = place.path / prefix
        missing = [
            name
            for name in lists
            if not (prefix + name in names if place is source else (folder / name).is_file())
        ]
        if not missing:
            return folder, {
                folder / name: place.read(prefix + name, MAX_SPLIT_LIST_BYTES) for name in lists
            }
        if len(missing) < len(lists):
            raise FedXError(f"{folder} has some of the split lists, but not {', '.join(missing)}.")
    return None


def _listed_splits(lists: dict[Path, bytes], tiles: list[str]) -> dict[str, Indices]:
    owner: dict[str, str] = {}
    for split, file in zip(SPLITS, lists, strict=True):
        for line in lists[file].decode("utf-8-sig", errors="replace").split():
            if not (match := TILE.search(line)):
                raise FedXError(f"{file} lists {line[:100]!r}, which is no EuroSAT tile.")
            if (other := owner.setdefault(match[1].lower(), split)) != split:
                raise FedXError(f"{line} is in both the {other} and the {split} list.")
    return {split: np.flatnonzero([owner.get(tile) == split for tile in tiles]) for split in SPLITS}
