"""The model file's metadata, checksums and limits. docs/formats.md describes them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from fedx_flower.errors import FedXError, check_version
from fedx_flower.parsing import MAX_JSON_BYTES, check_file_size, parse_json, read_json, read_text
from fedx_flower.run_files import CHECKSUMS, METADATA_KEY, MODEL, SUMMARY

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_MODEL_BYTES = 8 * 2**30
_CHECKSUM_KEY = "sha256"
_PLACEHOLDER = "0" * 64
_SHA256 = re.compile("[0-9a-f]{64}")


def serialize_model(tensors: Mapping[str, "NDArray[Any]"], metadata: Mapping[str, Any]) -> bytes:
    """Return a safetensors file whose metadata starts with the file's own checksum."""
    import safetensors.numpy  # a third of the command line's start

    row_major = {key: tensor.copy(order="C") for key, tensor in tensors.items()}
    text = json.dumps({_CHECKSUM_KEY: _PLACEHOLDER, **metadata})
    data = safetensors.numpy.save(row_major, {METADATA_KEY: text})
    return data.replace(_PLACEHOLDER.encode(), hashlib.sha256(data).hexdigest().encode(), 1)


def format_checksums(paths: list[Path]) -> str:
    """Return the output of `sha256sum` for `paths`, run in their directory."""
    return "".join(f"{_hash_file(path)}  {path.name}\n" for path in paths)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return a model file's metadata, once the file matches every checksum recorded for it.

    It includes the `failure` of the run's summary, if there is one.
    """
    check_file_size(path, MAX_MODEL_BYTES)
    metadata = _parse_header(path)
    if _CHECKSUM_KEY in metadata:
        is_intact = metadata[_CHECKSUM_KEY] == _hash_file(path, str(metadata[_CHECKSUM_KEY]))
    else:  # an older file, unless the damage is in the key's name
        is_intact = not _SHA256.fullmatch(str(next(iter(metadata.values()), "")))
    if not is_intact:
        raise FedXError(f"{path} is damaged: it does not match its own SHA-256 checksum.")
    check_version(metadata.get("format_version"), path)
    for record_path, checksum, failure in _find_records(path):
        if checksum != _hash_file(path):
            raise FedXError(
                f"{path} is damaged or was replaced: it does not match the SHA-256 checksum in "
                f"{record_path}."
            )
        if failure:
            metadata["failure"] = failure
    return metadata


def _parse_header(path: Path) -> dict[str, Any]:
    advice = f"Name a run directory, an export or their {MODEL}; other formats are never opened."
    try:
        with path.open("rb") as file:
            header_length = int.from_bytes(file.read(8), "little")
        if header_length > MAX_JSON_BYTES:
            raise SafetensorError(f"its header is over the limit of {MAX_JSON_BYTES:,} bytes")
        with safe_open(path, "numpy") as opened:
            text = (opened.metadata() or {}).get(METADATA_KEY)
    except SafetensorError as error:
        raise FedXError(
            f"{path} is no safetensors file, or is damaged ({error}). {advice}"
        ) from None
    except OSError as error:
        raise FedXError(f"Cannot read {path}: {error.strerror or error}") from None
    if text is None or not isinstance(metadata := parse_json(text, path), dict):
        raise FedXError(
            f"{path} was not written by fedx-flower, or is damaged: it names no classes or bands."
        )
    return metadata


def _find_records(path: Path) -> Iterator[tuple[Path, object, object]]:
    """Yield each file beside `path` that has its checksum, the checksum, and the run's failure."""
    for location in {path.parent.resolve() / path.name, path.resolve()}:
        summary_path, checksums_path = location.with_name(SUMMARY), location.with_name(CHECKSUMS)
        if location.name == MODEL and summary_path.exists():
            summary = read_json(summary_path)
            if isinstance(summary, dict) and "model_sha256" in summary:
                yield summary_path, summary["model_sha256"], summary.get("failure")
        if checksums_path.exists():
            for line in read_text(checksums_path, MAX_JSON_BYTES).splitlines():
                if line[66:] == location.name:
                    yield checksums_path, line[:64].lower(), None


def _hash_file(path: Path, own_checksum: str = _PLACEHOLDER) -> str:
    """Return the SHA-256 of `path`, with zeros for the first `own_checksum` in its header."""
    with path.open("rb") as file:
        start = file.read(8 + MAX_JSON_BYTES)
        start = start.replace(own_checksum.encode(errors="replace"), _PLACEHOLDER.encode(), 1)
        digest = hashlib.sha256(start)
        return hashlib.file_digest(file, lambda: digest).hexdigest()
