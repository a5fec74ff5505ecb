"""Reading a folder's files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedx_flower.errors import FedXError, check_version
from fedx_flower.parsing import MAX_JSON_BYTES, parse_json, read_text

Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    """Part of a file. Keys that a later release adds are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64")


@contextmanager
def reading(file: Path) -> Iterator[Path]:
    try:
        yield file
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its content"
        raise FedXError(f"{file} is damaged, at {where}: {first['msg']}.") from None


def read_json[Model: BaseModel](
    file: Path, model: type[Model], max_bytes: int = MAX_JSON_BYTES
) -> Model:
    text = read_text(file, max_bytes)
    content = parse_json(text, file)
    check_version(content.get("format_version") if isinstance(content, dict) else None, file)
    with reading(file):
        return model.model_validate_json(text)
