"""The slim model as ONNX and safetensors. docs/using-the-model.md describes the folder."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedx_flower.data.extras import require
from fedx_flower.errors import FedXError
from fedx_flower.files import stage_files
from fedx_flower.inference.model import TrainedModel
from fedx_flower.inference.model_file import format_checksums, serialize_model
from fedx_flower.inference.paths import ABOUT_FILE, EXPORT_FILES, ONNX_FILE
from fedx_flower.run_files import CHECKSUMS, METADATA_KEY, MODEL

EXPORT_VERSION = 1
INPUT, OUTPUT = "pixels", "logits"
OPSET = 18
_TOLERANCE = 1e-3
"""Of the largest logit."""


def export_model(model: TrainedModel, out: Path) -> float:
    """Write the folder, once ONNX Runtime agrees with torch. Return their largest difference."""
    runtime()
    about = json.dumps(_about(model), indent=2)
    with stage_files(out, EXPORT_FILES) as staging:
        write_onnx(model, staging / ONNX_FILE, about)
        difference = check_onnx(model, staging / ONNX_FILE)
        tensors = {key: value.numpy() for key, value in model.network.state_dict().items()}
        (staging / MODEL).write_bytes(serialize_model(tensors, model.card.model_dump(mode="json")))
        (staging / ABOUT_FILE).write_text(f"{about}\n")
        (staging / CHECKSUMS).write_text(format_checksums(sorted(staging.iterdir())))
    return difference


def write_onnx(model: TrainedModel, file: Path, about: str = "") -> None:
    require("onnxscript", "onnx", "Exporting")
    try:
        with _quiet():
            program = torch.onnx.export(
                model,
                (_probes(model, 2),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FedXError(f"{model.card.model} cannot be written as ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props[METADATA_KEY] = about
    program.save(file, external_data=False)


def check_onnx(model: TrainedModel, file: Path) -> float:
    """Compare the logits, at other batch sizes than the one that was traced."""
    probes, ort = [_probes(model, count) for count in (1, 7)], runtime()
    try:
        session = ort.InferenceSession(file, providers=["CPUExecutionProvider"])
        answers = [session.run([OUTPUT], {INPUT: pixels.numpy()})[0] for pixels in probes]
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise FedXError(f"ONNX Runtime cannot run the exported model: {error}") from error
    with torch.no_grad():
        return max(map(_difference, map(torch.from_numpy, answers), map(model, probes)))


def _difference(found: Tensor, expected: Tensor) -> float:
    same_shape = found.shape == expected.shape
    difference = float((found - expected).abs().max()) if same_shape else float("inf")
    if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise FedXError(
            f"The ONNX model's logits differ from torch's by {difference:.2g}, so nothing "
            "was exported."
        )
    return difference


def runtime() -> Any:
    """Import ONNX Runtime, which would otherwise report to its maker."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", "onnx", "Exporting")


def _probes(model: TrainedModel, count: int) -> Tensor:
    """Return noisy images of various colours, the last with some no-data."""
    generator, bands = torch.Generator().manual_seed(count), len(model.bands)
    colours = torch.randn(count, bands, 1, 1, generator=generator)
    noise = torch.randn(count, bands, *model.size, generator=generator)
    pixels = model.shift + model.scale * (colours + noise / 2)
    pixels[-1, :, : model.size[0] // 4] = torch.nan
    return pixels


def _about(model: TrainedModel) -> dict[str, Any]:
    return {
        **model.card.model_dump(exclude={"kept_units"}),
        "format_version": EXPORT_VERSION,
        "onnx": {
            "input": INPUT,
            "input_shape": ["batch", len(model.bands), *model.size],
            "includes_normalisation": True,
            "output": OUTPUT,
            "activation": "sigmoid" if model.multi_label else "softmax",
        },
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and its result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
