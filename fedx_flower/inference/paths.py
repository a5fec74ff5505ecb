"""What the verbs can tell from paths alone, before any library is loaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedx_flower.errors import FedXError
from fedx_flower.parsing import read_toml
from fedx_flower.run_files import CHECKSUMS, MODEL, SETTINGS, restrict_run_directory

TIFF_ENDINGS = (".tif", ".tiff")
ONNX_FILE, ABOUT_FILE = "model.onnx", "model.json"
EXPORT_FILES = (MODEL, ONNX_FILE, ABOUT_FILE, CHECKSUMS)


def check_inputs(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise FedXError(f"{path} does not exist.")


def read_run_settings(model_path: Path) -> dict[str, Any]:
    """Return the settings of the run that `model_path` is in, or none outside a run."""
    path = model_path.with_name(SETTINGS)
    return read_toml(path) if model_path.name == MODEL and path.is_file() else {}


def model_file(path: Path) -> Path:
    """Return the model of a run folder or an export folder, or the file itself.

    A run that other users can read is made private.
    """
    file = path / MODEL if path.is_dir() else path
    restrict_run_directory(file.parent)
    if file.is_file():
        return file
    if (path / SETTINGS).is_file():
        raise FedXError(
            f"The run in {path} has no {MODEL}, so it has not finished. "
            "If it was stopped, go on with `fedx run --resume`."
        )
    problem = f"holds no {MODEL}" if path.is_dir() else "does not exist"
    raise FedXError(f"{path} {problem}. Name a run folder, an export folder or a model file.")
