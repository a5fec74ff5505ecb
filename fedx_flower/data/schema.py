"""What a model's inputs and outputs mean. The server's is the only one that counts."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedx_flower.data.dataset import Dataset, TileFormat
from fedx_flower.data.decode import MAX_VALUES
from fedx_flower.data.limits import MAX_BANDS, MAX_CLASSES, MAX_SCHEMA_CHARACTERS, check_limit
from fedx_flower.errors import FedXError
from fedx_flower.parsing import parse_json


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: Literal[1] = 1
    classes: tuple[str, ...]
    multi_label: bool
    bands: tuple[str, ...]
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tiles: TileFormat | None = None

    @classmethod
    def of(cls, data: Dataset) -> Self:
        return cls(
            classes=data.classes,
            multi_label=data.multi_label,
            bands=data.bands,
            size=(data.images.shape[1], data.images.shape[2]),
            mean=data.mean,
            std=data.std,
            tiles=data.tiles,
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        subject = "The server's description of the data"
        check_limit(subject, len(text), MAX_SCHEMA_CHARACTERS, "characters")
        try:
            schema = cls.model_validate(parse_json(text, subject))
        except ValidationError as error:
            first = error.errors()[0]
            raise FedXError(f"{subject} is invalid at {first['loc']}: {first['msg']}") from None
        check_limit(subject, len(schema.classes), MAX_CLASSES, "classes")
        check_limit(subject, len(schema.bands), MAX_BANDS, "bands")
        value_count = math.prod(schema.size) * len(schema.bands)
        check_limit(subject, value_count, MAX_VALUES, "values in a tile")
        return schema
