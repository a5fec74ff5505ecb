"""BigEarthNet-S2: v1 (Sumbul et al. 2019) and v2 (Clasen et al. 2024), as GeoTIFFs or an LMDB."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedx_flower.data.bigearthnet import metadata
from fedx_flower.data.bigearthnet.nomenclature import BANDS, CLASSES, COUNTRIES, DEFAULT_BANDS
from fedx_flower.data.bigearthnet.patches import Database, GeoTiffs, LabelFiles
from fedx_flower.data.dataset import SPLITS, Dataset, count_of, split_sizes
from fedx_flower.data.extras import require
from fedx_flower.data.names import choose
from fedx_flower.data.source import Source
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages
from fedx_flower.errors import FedXError

_V1 = r"S2[AB]_MSIL2A_\d{8}T\d{5,6}_\d+_\d+"
_V2 = r"S2[AB]_MSIL2A_\d{8}T\d{6}_N\d+_R\d+_T\w{5}_\d+_\d+"
CLOSED = rf"{_V1}|{_V2}|Reference_Maps|BigEarthNet-S1[^/]*"
"""Folders that are not entered: they hold millions of files."""
IMAGES = re.compile(rf"(?:^|/)(?:(?P<v1>{_V1})|(?P<v2>{_V2})|(?P<lmdb>data\.mdb))$")
_LAYOUTS = {"v1": "v1 GeoTIFFs", "v2": "v2 GeoTIFFs", "lmdb": "v2 LMDB"}


def load_bigearthnet(
    path: Path,
    bands: Sequence[str] | None = None,
    countries: Sequence[str] | None = None,
    seasons: Sequence[str] | None = None,
) -> Dataset:
    """Select patches from the official lists, and keep those that `path` holds."""
    require("pyarrow")
    bands = tuple(list(BANDS)[i] for i in choose("band", bands or DEFAULT_BANDS, list(BANDS)))
    countries = [COUNTRIES[i] for i in choose("country", countries or (), COUNTRIES)]
    source = Source.at(path.parent if path.name == "data.mdb" else path)
    layout, places, others = _find_images(source)
    reader: Database | GeoTiffs
    if layout == "lmdb":
        database = source.on_disk(places["data.mdb"])
        reader = Database(Source.at(database.parent), bands)
        places = {patch: patch for patch in reader.patches()}
    else:
        reader = GeoTiffs(source, bands)

    listed = (metadata.read_v1 if layout == "v1" else metadata.read_v2)(source, others)
    selected = metadata.select(listed, countries, seasons)
    here = metadata.among(selected, list(places)).sort_by("patch")
    names = [places[patch] for patch in here["patch"].to_pylist()]
    if layout == "v1":
        labels = StoredImages(LabelFiles(source), names)[np.arange(len(names))]
    else:
        labels = metadata.label_rows(here)
    split_of = here["split"].to_numpy()
    splits = {split: np.flatnonzero(split_of == split) for split in SPLITS}

    filters = "; ".join(", ".join(chosen) for chosen in (countries, seasons) if chosen)
    description = (
        f"BigEarthNet-S2 {_LAYOUTS[layout]}{f' ({filters})' if filters else ''}: "
        f"{count_of(len(names), len(selected))} patches; the official split ({split_sizes(splits)})"
    )
    if unlisted := len(places) - len(metadata.among(listed, list(places))):
        description += f"; {unlisted:,} left out for snow, cloud or being in no list"
    if len(listed) < (official := metadata.V1_PATCHES if layout == "v1" else metadata.V2_PATCHES):
        description += f"; the lists are {count_of(len(listed), official)} patches"
    _, mean, std = zip(*(BANDS[band] for band in bands), strict=True)
    images = ValidatedImages(StoredImages(reader, names), mean, std)
    return Dataset(
        *(images, labels, splits, CLASSES, mean, std, description, bands),
        countries=metadata.countries_of(here),
        details=_table(metadata.tally(selected), metadata.tally(here)),
    )


def _find_images(source: Source) -> tuple[str, dict[str, str], list[str]]:
    """Return the layout, where each patch (or the database) is, and the other files."""
    found: dict[str, dict[str, str]] = {layout: {} for layout in _LAYOUTS}
    others = []
    for name in source.names(CLOSED):
        if not (match := IMAGES.search(name)):
            others.append(name)
            continue
        layout = str(match.lastgroup)
        if (first := found[layout].setdefault(match[layout], name)) != name:
            raise FedXError(f"{source.path} holds both {first} and {name}. Point data.path at one.")
    present = [layout for layout, places in found.items() if places]
    if len(present) > 1:
        both = " and ".join(_LAYOUTS[layout] for layout in present)
        raise FedXError(f"{source.path} holds {both}. Point data.path at the folder of one.")
    if not present and not any(name.lower().endswith("metadata.parquet") for name in others):
        raise FedXError(
            f"{source.path} holds no BigEarthNet patches: no folders such as "
            "S2A_MSIL2A_20170613T101031_N9999_R022_T33UUP_26_57, and no data.mdb."
        )
    layout = present[0] if present else "v2"
    return layout, found[layout], others


def _table(selected: Counter[tuple[str, str]], here: Counter[tuple[str, str]]) -> tuple[str, ...]:
    def line(title: str, countries: list[str]) -> str:
        cells = (
            "{:,} of {:,}".format(*(sum(n[c, split] for c in countries) for n in (here, selected)))
            for split in SPLITS
        )
        return f"  {title:<12}" + "".join(f"{cell:>20}" for cell in cells)

    countries = sorted({country for country, _ in selected})
    return (
        "Patches on disk, of those selected (train, validation, test):",
        *(line(country, [country]) for country in countries if country),
        line("All", countries),
    )
