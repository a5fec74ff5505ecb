"""`cut.json`: what the server saw at the cut. docs/reports.md describes it."""

import io
from typing import Literal, Self

from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fedx_flower.app.report.reading import Record, Share


class Group(Record):
    size: PositiveInt
    kept: list[NonNegativeInt]
    relevance: list[float]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len(self.relevance) not in (0, self.size) or max(self.kept, default=0) >= self.size:
            raise ValueError("its units do not match its size")
        return self


class Answer(Record):
    classes: dict[str, Share]
    heat: bytes


class Sample(Record):
    classes: list[str]
    tile: bytes
    before: Answer
    after: Answer | None


class CutFile(Record):
    format_version: Literal[1] = 1
    groups: dict[str, Group] = Field(default={})
    samples: list[Sample] = Field(default=[])
    problem: str = ""


def jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90, subsampling=0)
    return file.getvalue()
