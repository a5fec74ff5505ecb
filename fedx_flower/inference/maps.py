"""Labelling a scene, window by window, into a GeoTIFF on the scene's own grid."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from fedx_flower.data.decode import MAX_VALUES, Raster
from fedx_flower.data.store import is_blank
from fedx_flower.errors import FedXError
from fedx_flower.files import check_not_input
from fedx_flower.inference.inputs import SAMPLED, Inputs, Warn
from fedx_flower.inference.map_file import create_map, list_sidecars
from fedx_flower.inference.scene import Scene, open_scene

if TYPE_CHECKING:
    from fedx_flower.inference.model import TrainedModel

_READ_VALUES = 2**22
Size = tuple[int, int]


def write_map(
    load: Callable[[], "TrainedModel"],
    path: Path,
    inputs: Inputs,
    out: Path,
    warn: Warn,
    *,
    side: int | None = None,
) -> None:
    """Map the scene at `path`.

    Args:
        load: Is called once the scene has passed its checks, which need no torch.
        side: The height, in the scene's pixels, of the ground that a training tile covers.
    """
    height, width = window = inputs.card.tile_size
    if side:
        window = side, max(1, round(side * width / height))
    with open_scene(path) as scene:
        for output_path in out, *list_sidecars(out):
            check_not_input(output_path, scene.list_files())
        if scene.has_alpha and inputs.has_a_band_too_many(scene.descriptions):
            scene.drop_alpha()
        windows = _Windows(scene, inputs, window, warn)
        if not scene.place:
            warn("The scene has no coordinates, so neither has the map.")
        model = load()
        with create_map(out, scene, inputs.card, window) as writer:
            columns = np.arange(scene.shape[1]) // window[1]
            for top in tqdm(range(0, scene.shape[0], window[0]), "Rows", disable=None):
                scores, blank = windows.score_row(model, top)
                cells = np.rint(100 * scores.T) if model.multi_label else scores.argmax(1)[None]
                for band, row in enumerate(cells.astype(writer.dtype), 1):
                    writer.write_strip(band, top, np.where(blank, writer.nodata, row[columns]))
    if windows.black:
        warn(
            f"{windows.black:,} windows are 0 throughout, and were taken for no-data. To leave out "
            "the black parts of the others too, pass --nodata 0."
        )
    if windows.invalid_count:
        warn(f"{windows.invalid_count:,} windows have out-of-range values, treated as no-data.")
    if not windows.have_data:
        warn("The scene is wholly no-data, and so is the map.")


class _Windows:
    """A scene as a grid of windows. Making one checks a sample, before the long work begins.

    A window that would pass the scene's edge is moved back inside, so that it is all imagery.
    """

    def __init__(self, scene: Scene, inputs: Inputs, size: Size, warn: Warn) -> None:
        if size[0] > scene.shape[0] or size[1] > scene.shape[1]:
            raise FedXError(
                "its {}x{} pixels do not hold one window of {}x{}. Label it as a tile, or set a "
                "smaller --window".format(*scene.shape, *size)
            )
        if math.prod(size) * scene.count > MAX_VALUES:
            raise FedXError(f"a window has over {MAX_VALUES:,} values. Set a smaller --window")
        self._scene, self._inputs, self._size, self._warn = scene, inputs, size, warn
        self.black = self.invalid_count = 0
        down, across = scene.shape[0] // size[0], scene.shape[1] // size[1]
        places = np.random.default_rng(0).choice(down * across, min(down * across, SAMPLED), False)
        corners = (divmod(place, across) for place in sorted(places.tolist()))
        self._check(scene.read(row * size[0], column * size[1], *size) for row, column in corners)
        inputs.note_order(scene.read(0, 0, 1, 1), warn)

    def score_row(self, model: "TrainedModel", top: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return each window's probabilities, and which pixels from `top` on have no data."""
        scene, inputs, (height, width) = self._scene, self._inputs, self._size
        start = min(top, scene.shape[0] - height)
        lefts = [min(left, scene.shape[1] - width) for left in range(0, scene.shape[1], width)]
        scores = np.zeros((len(lefts), len(model.classes)), np.float32)
        blank = np.empty((height, scene.shape[1]), bool)
        at_once = max(1, _READ_VALUES // scene.count // max(height * width, math.prod(model.size)))
        for first in range(0, len(lefts), at_once):
            some = lefts[first : first + at_once]
            begin, end = some[0], some[-1] + width
            raster = scene.read(start, begin, height, end - begin)
            values = inputs.values(raster)
            blank[:, begin:end] = np.isnan(values).all(2)
            for left in some if inputs.nodata is None else ():
                window = np.s_[:, left - begin : left - begin + width]
                if not raster.pixels[window].any() and not blank[:, left : left + width].all():
                    blank[:, left : left + width] = True  # a fill value that nobody declared
                    self.black += 1
            tiles = {
                place: inputs.fitted(values[:, left - begin :][:, :width], scene.pixel_type)
                for place, left in enumerate(some, first)
                if not blank[:, left : left + width].all()
            }
            if tiles:
                if not self.have_data:  # the sample missed it all
                    self._check([raster])
                for index, tile in tiles.items():
                    if (is_invalid := inputs.find_invalid_values(tile)).any():
                        tiles[index] = np.where(is_invalid, np.nan, tile)
                        self.invalid_count += 1
                        if is_blank(tiles[index]):
                            blank[:, index * width : (index + 1) * width] = True
                scores[list(tiles)] = model.score(np.stack(list(tiles.values())))
        return scores, blank[top - start :]

    def _check(self, rasters: Iterable[Raster]) -> None:
        parts = list(map(self._inputs.thinned, rasters))
        self._inputs.check_units(parts, self._scene.pixel_type, self._warn)
        self.have_data = any(map(len, parts))
