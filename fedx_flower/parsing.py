"""TOML and JSON readers with size and nesting limits. docs/formats.md states the limits.

Every failure is a `FedXError` that names the file.
"""

import json
import re
import stat
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedx_flower.errors import FedXError

MAX_TOML_BYTES = 2**20
MAX_JSON_BYTES = 16 * 2**20
MAX_DEPTH = 32
_MAX_TOKEN_LENGTH = 1000
_TOML_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*",
    re.DOTALL,
)
_DEEP_DOTTED_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")
_BACKSLASH_PATH = re.compile(r'"([^"]*\\[^"]*)"|=\s*([^\s"\'\[][^"\'#]*)')


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES)
    # tomllib takes quadratic time and memory in the number of parts of a dotted key.
    syntax = _TOML_STRING_OR_COMMENT.sub("_", text)
    if max(map(len, re.findall(r"\w+", syntax)), default=0) > _MAX_TOKEN_LENGTH:
        raise FedXError(f"{path} has a key or number of over {_MAX_TOKEN_LENGTH:,} characters.")
    if _DEEP_DOTTED_KEY.search(syntax):
        raise _make_depth_error(path)
    try:
        return dict(_parse_nested(tomllib.loads, text, path))
    except ValueError as error:
        location = re.search(r"at line (\d+)", str(error))
        line = text.rstrip("\n").split("\n")[: int(location[1]) if location else None][-1][:500]
        paths = (quoted or bare.strip() for quoted, bare in _BACKSLASH_PATH.findall(line))
        hint = next((f"\n{format_windows_path_hint(each)}" for each in paths if "\\" in each), "")
        raise FedXError(
            f"{path} is damaged or is not valid TOML: {error}\n    {line}{hint}"
        ) from None


def format_windows_path_hint(path: str) -> str:
    """Show how to write `path`, which has single backslashes, in TOML."""
    forward_slashes = path.replace("\\", "/")
    literal = "" if "'" in path else f"'{path}' or "
    return (
        "In TOML, a backslash between double quotes starts an escape sequence. "
        f'Write a Windows path as {literal}"{forward_slashes}".'
    )


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), path)


def parse_json(text: str | bytes, source: Path | str) -> Any:
    """Parse `text`, whose size the caller has limited. Errors name `source`."""
    try:
        return _parse_nested(json.loads, text, source)
    except ValueError as error:
        raise FedXError(f"{source} is damaged: {error}") from None


def read_json_lines(path: Path, max_bytes: int) -> Iterator[Any]:
    """Yield each line's value. A last line without a newline is incomplete, and is skipped."""
    check_file_size(path, max_bytes)
    with _convert_read_errors(path), path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_BYTES + 1), b""), 1):
            if len(line) > MAX_JSON_BYTES:
                raise FedXError(f"Line {number} of {path} is over {MAX_JSON_BYTES:,} bytes long.")
            if line.endswith(b"\n"):
                yield parse_json(line, f"Line {number} of {path}")


def read_text(path: Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a byte-order mark."""
    check_file_size(path, max_bytes)
    with _convert_read_errors(path):
        return path.read_text("utf-8-sig")


def check_file_size(path: Path, max_bytes: int) -> None:
    """Refuse a file over `max_bytes`, and a pipe or device, whose size is unknown."""
    with _convert_read_errors(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise FedXError(f"{path} is not a regular file.")
    if status.st_size > max_bytes:
        raise FedXError(
            f"{path} is too large: it has {status.st_size:,} bytes, and the limit is {max_bytes:,}."
        )


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedXError(f"Cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        raise FedXError(f"Cannot read {path} as UTF-8: {error}") from None


def _parse_nested(parse: Callable[[Any], Any], text: str | bytes, source: Path | str) -> Any:
    try:
        content = parse(text)
    except RecursionError:
        raise _make_depth_error(source) from None
    containers: list[Any] = [[content]]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if containers:
        raise _make_depth_error(source)
    return content


def _make_depth_error(source: Path | str) -> FedXError:
    return FedXError(f"{source} is nested too deeply: the limit is {MAX_DEPTH} levels.")
