"""Finding and reading the tiles to label."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data import bigearthnet
from fedx_flower.data.bigearthnet.nomenclature import BANDS
from fedx_flower.data.bigearthnet.patches import GeoTiffs
from fedx_flower.data.dataset import RGB, spread
from fedx_flower.data.decode import MAX_VALUES, Raster, decode, usable_names
from fedx_flower.data.extras import MissingExtraError
from fedx_flower.data.folder.generated import is_generated_file
from fedx_flower.data.folder.paths import IMAGE
from fedx_flower.data.reading import read_all
from fedx_flower.data.source import Source
from fedx_flower.data.store import is_blank
from fedx_flower.data.validated import describe_invalid_values
from fedx_flower.errors import FedXError
from fedx_flower.inference.bands import find_bands
from fedx_flower.inference.inputs import SAMPLED, Inputs, Warn
from fedx_flower.inference.paths import TIFF_ENDINGS

_ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.\w+)?)$", re.IGNORECASE)


class Tile(NamedTuple):
    source: Source
    name: str

    @property
    def path(self) -> Path:
        return self.source.path / self.name


def find_tiles(paths: Sequence[Path]) -> list[Tile]:
    """List the files given, and the images in the folders and archives given."""

    def kind(path: Path) -> tuple[bool, str]:
        return bool(_ARCHIVE.search(path.name)) and not path.is_dir(), path.anchor

    tiles: list[Tile] = []
    for (are_archives, _), some in groupby(paths, kind):
        if are_archives:
            tiles += chain.from_iterable(map(_inside, some))
        else:
            tiles += _loose(some)
    return tiles


def _inside(path: Path) -> list[Tile]:
    source = Source.at(path)
    names = [n for n in source.names(bigearthnet.CLOSED) if IMAGE.search(n) or _is_patch(n)]
    names = [name for name in names if not is_generated_file(source, name)]
    if not names:
        raise FedXError(f"{path} holds no JPEG, PNG or TIFF files.")
    return [Tile(source, name) for name in names]


def _loose(paths: Iterable[Path]) -> list[Tile]:
    """Give files and folders one source, so that one pool of processes reads them all."""
    files = []
    for path in paths:
        is_folder = path.is_dir() and not _is_patch(path.name)
        files += [str(tile.path) for tile in _inside(path)] if is_folder else [str(path)]
    files = [file.replace("//", "/") for file in files]  # Path keeps a leading pair
    folder = posixpath.commonpath(list(set(map(posixpath.dirname, files))))
    source = Source.at(Path(folder))
    return [Tile(source, file.removeprefix(f"{folder}/")) for file in files]


def read_tiles(
    tiles: Sequence[Tile], inputs: Inputs, warn: Warn
) -> Iterator[NDArray[np.float32] | str]:
    """Check a sample now. Then yield each tile's pixels, or the reason that it cannot be used."""
    checked = _check_sample(tiles, inputs, warn)
    images = (
        image
        for source, group in groupby(tiles, lambda tile: tile.source)
        for image in read_all(_Reader(source, inputs, checked), [t.name for t in group], "Tiles")
    )
    return (
        image if isinstance(image, str) else _mask_and_warn(tile, image.pixels, inputs, warn)
        for tile, image in zip(tiles, images, strict=True)
    )


def _mask_and_warn(
    tile: Tile, pixels: NDArray[np.float32], inputs: Inputs, warn: Warn
) -> NDArray[np.float32]:
    if not (is_invalid := inputs.find_invalid_values(pixels)).any():
        return pixels
    warn(f"{tile.path} {describe_invalid_values(pixels, is_invalid, np.nan)}")
    return np.where(is_invalid, np.nan, pixels)


def read_tile(path: Path, inputs: Inputs, warn: Warn) -> NDArray[np.float32]:
    if len(tiles := find_tiles([path])) > 1:
        raise FedXError(f"{path} holds {len(tiles):,} tiles. Name one.")
    (pixels,) = read_tiles(tiles, inputs, warn)
    if isinstance(pixels, str):
        raise FedXError(pixels)
    if is_blank(pixels):
        raise FedXError(f"{path} is wholly no-data.")
    return pixels


@dataclass(frozen=True)
class _Reader:
    source: Source
    inputs: Inputs
    checked: frozenset[np.dtype[Any]] = frozenset()
    """The pixel types whose units a sample has vouched for."""
    dtype = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.inputs.card.size, len(self.inputs.card.bands)

    def files(self, name: str) -> list[str]:
        return self._patches().files(name) if _is_patch(name) else [name]

    def read(self, name: str) -> NDArray[Any]:
        raster, inputs = self.open(name)
        pixel_type = raster.pixels.dtype
        if pixel_type not in self.checked:
            inputs.check_units([inputs.thinned(raster)], pixel_type, lambda _: None)
        return inputs.fitted(inputs.values(raster), pixel_type)

    def open(self, name: str) -> tuple[Raster, Inputs]:
        """Return a tile, and how to take it. Of a patch, only the chosen bands' files are read."""
        if not _is_patch(name):
            return self._file(name), self.inputs
        patches = self._patches()
        return Raster(patches.read(name), patches.bands), replace(self.inputs, bands=patches.bands)

    def _file(self, name: str) -> Raster:
        file = self.source.root / name
        if file.is_file() and file.stat().st_size > 4 * MAX_VALUES + 2**20:
            raise FedXError("it is too large for a tile. Map it by itself, with --out MAP.tif")
        raster = decode(self.source.read(name))
        pixels, missing, count = raster.pixels, raster.missing, raster.pixels.shape[2]
        if not name.lower().endswith(TIFF_ENDINGS):
            is_grey = count == 1 and set(self.inputs.card.bands) == set(RGB)
            return replace(raster, pixels=pixels.repeat(3, 2)) if is_grey else raster
        others = raster.before_alpha
        if others and self.inputs.has_a_band_too_many(raster.bands or (*others, None)):
            gaps = (pixels[..., -1:] == 0) | (False if missing is None else missing)
            gaps = np.broadcast_to(gaps, pixels.shape)
            return Raster(pixels[..., :-1], usable_names(others), gaps[..., :-1])
        return raster

    def _patches(self) -> GeoTiffs:
        known = list(BANDS)
        places = find_bands(self.inputs.card, known, len(known), self.inputs.bands)
        return GeoTiffs(self.source, tuple(known[place] for place in places))


def _check_sample(tiles: Sequence[Tile], inputs: Inputs, warn: Warn) -> frozenset[np.dtype[Any]]:
    """Refuse tiles that are all unfit, or in other units. Return the pixel types that passed."""
    parts, problems, notes = defaultdict(list), [], list[str]()
    height, width = inputs.card.size
    for tile in (tiles[place] for place in spread(len(tiles), SAMPLED)):
        try:
            raster, fitting = _Reader(tile.source, inputs).open(tile.name)
            part = fitting.thinned(raster)
        except MissingExtraError:
            raise
        except Exception as error:  # decoders raise all kinds on a damaged file
            problems.append(f"Cannot use {tile.path}: {str(error).rstrip('.')}.")
            continue
        parts[raster.pixels.dtype].append(part)
        inputs.note_order(raster, notes.append)
        if np.any(raster.pixels.shape[:2] >= 2 * np.array(inputs.card.tile_size)):
            notes.append(
                f"Each file is shrunk to {height}x{width} pixels and gets one answer. "
                "To map a scene, use `fedx predict` with --out MAP.tif."
            )
    for pixel_type in list(parts):
        try:
            inputs.check_units(parts[pixel_type], pixel_type, notes.append)
        except FedXError as error:
            problems.insert(0, f"Cannot use the {pixel_type} tiles: {error}.")
            del parts[pixel_type]  # so that each such tile is checked, and named
    if not parts:
        raise FedXError(problems[0])
    for note in dict.fromkeys(notes):
        warn(note)
    return frozenset(parts)


def _is_patch(name: str) -> bool:
    """Tell whether this is a BigEarthNet folder, with a file for each band."""
    match = bigearthnet.IMAGES.search(name)
    return match is not None and match.lastgroup != "lmdb"
