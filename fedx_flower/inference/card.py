"""What a model file says about its model. docs/formats.md describes it."""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from fedx_flower.data import demo, eurosat
from fedx_flower.data.dataset import RGB
from fedx_flower.data.decode import MAX_VALUES
from fedx_flower.data.schema import Schema
from fedx_flower.errors import FedXError
from fedx_flower.inference.model_file import read_metadata
from fedx_flower.inference.paths import read_run_settings

_MAX_NAMES = 65_535


class Card(Schema):
    model: str
    nodata: float | None = None
    stored_size: tuple[PositiveInt, PositiveInt] | None = None
    kept_units: dict[str, tuple[int, ...]]
    failure: str | None = Field(None, exclude_if=lambda value: value is None)
    """Why the run that trained the model failed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.classes and self.bands):
            raise ValueError("it has no classes or no bands")
        if max(len(self.classes), len(self.bands)) > _MAX_NAMES:
            raise ValueError(f"it has over {_MAX_NAMES:,} classes or bands")
        if not len(self.bands) == len(self.mean) == len(self.std) or min(self.std) <= 0:
            raise ValueError("each band needs a mean and a positive deviation")
        if min(self.size) < 1 or math.prod(self.size) * len(self.bands) > MAX_VALUES:
            raise ValueError(f"no tile has the size {self.size}")
        return self

    @property
    def tile_size(self) -> tuple[int, int]:
        """The pixels of a training tile in its file, and so the ground that it covers."""
        return self.stored_size or self.size

    @property
    def is_8_bit(self) -> bool:
        """Whether training's pixels ran from 0 to 255. Without `tiles`, the statistics tell."""
        if self.tiles:
            return self.tiles.pixel_type == "uint8"
        return set(self.bands) <= set(RGB) and 10 < max(self.mean) <= 255 and max(self.std) < 128


def read_card(file: Path) -> Card:
    about = read_metadata(file)
    try:
        return Card.model_validate(_unstated(about, file) | about)
    except ValidationError as error:
        first = error.errors()[0]
        problem = " ".join([*map(str, first["loc"]), first["msg"]])
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        problem = repr(error)
    raise FedXError(f"Cannot read what {file} says about its model: {problem}")


def _unstated(about: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return what a file may leave out. The first releases had only the demo and EuroSAT RGB."""
    side = demo.SIZE if tuple(about["classes"]) == demo.CLASSES else eurosat.SIZE
    unstated = {"multi_label": False, "bands": RGB, "size": (side, side)}
    if "nodata" not in about:
        nodata = read_run_settings(file).get("data.nodata", math.nan)
        unstated["nodata"] = nodata if math.isfinite(nodata) else None
    return unstated
