"""A run's export against the dense model, and `fedx predict` on a scene of Sentinel-2's size."""

import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import torch
import typer
from safetensors.torch import save_file

from benchmarks.measure import measure
from fedx_flower import load_model
from fedx_flower.app.settings import load_settings
from fedx_flower.app.workload import BATCH_SIZE, Workload
from fedx_flower.data.eurosat import MULTISPECTRAL
from fedx_flower.inference.export import INPUT, export_model, runtime, write_onnx
from fedx_flower.inference.model import TrainedModel
from fedx_flower.inference.paths import ONNX_FILE
from fedx_flower.run_files import METADATA_KEY
from fedx_flower.training.batches import batches
from fedx_flower.training.loop import predict

PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 399_960, 0, -10, 5_800_020)}
BLOCK = 1024


def session(file: Path):
    options = runtime().SessionOptions()
    options.intra_op_num_threads = 1
    return runtime().InferenceSession(file, options, providers=["CPUExecutionProvider"])


def compare_answers(run: Path, model: TrainedModel, work: Workload, file: Path) -> None:
    """Give the test split to the export as stored, and to the run's model as the run does."""
    data, slim = work.data, session(file)
    test = data.prepare(data.splits["test"])
    own = work.model_with(model.network.state_dict(), frugal=True)
    expected, labels = predict(own, batches(data, test, BATCH_SIZE, work.hardware.device))
    parts = (data.images[part] for part in np.array_split(test, -(-len(test) // BATCH_SIZE)))
    pixels = (part.transpose(0, 3, 1, 2).astype(np.float32, "C") for part in parts)
    found = torch.from_numpy(np.concatenate([slim.run(None, {INPUT: x})[0] for x in pixels]))
    if model.multi_label:
        same = ((found >= 0) == (expected >= 0)).all(1)
    else:
        same = found.argmax(1) == expected.argmax(1)
    print(
        f"Same prediction as the run's model on {same.sum():,} of {len(test):,} test images; "
        f"logits within {(found - expected).abs().max():.1e}"
    )
    if not model.multi_label:
        reported = json.loads((run / "summary.json").read_text())["accuracy"]
        accuracy = (found.argmax(1) == labels).double().mean()
        print(f"Test accuracy: {accuracy:.2%} in ONNX Runtime, {reported:.2%} in summary.json")


def compare_costs(model: TrainedModel, slim: Path, dense: Path) -> None:
    sizes = [file.stat().st_size / 1e6 for file in (slim, dense)]
    print("ONNX file: {:.2f} MB, dense {:.2f} MB".format(*sizes), end="")
    print(f", {sizes[1] / sizes[0]:.1f}x smaller")
    sessions = [session(slim), session(dense)]
    for count, repeats in (1, 200), (64, 20):
        pixels = model.shift + model.scale * torch.randn(count, len(model.bands), *model.size)
        seconds = [], []
        for _ in range(repeats):
            for one, times in zip(sessions, seconds, strict=True):
                began = time.process_time()
                one.run(None, {INPUT: pixels.numpy()})
                times.append(time.process_time() - began)
        fast, slow = (1000 * statistics.median(times) / count for times in seconds)
        print(
            f"ONNX Runtime, one thread, batches of {count}: {fast:.2f} ms an image, "
            f"dense {slow:.2f} ms, {slow / fast:.2f}x faster"
        )


def widened(model: TrainedModel, file: Path) -> TrainedModel:
    """Save the model with its first layer repeated over 13 bands. Only its cost means anything."""
    state = {key: value.contiguous() for key, value in model.network.state_dict().items()}
    first = next(key for key, value in state.items() if value.ndim == 4)
    state[first] = state[first][:, torch.arange(13) % len(model.bands)].contiguous()
    mean, std = zip(*MULTISPECTRAL.bands.values(), strict=True)
    changes = {"bands": tuple(MULTISPECTRAL.bands), "mean": mean, "std": std, "tiles": None}
    save_file(state, file, {METADATA_KEY: model.card.model_copy(update=changes).model_dump_json()})
    return load_model(file)


def write_scene(file: Path, model: TrainedModel, side: int) -> str:
    """Write made-up pixels with the model's statistics, in large compressed blocks."""
    card = model.card
    dtype = card.tiles.pixel_type if card.tiles else "uint8" if card.is_8_bit else "uint16"
    noise = torch.randn(16, 16).repeat(BLOCK // 16, BLOCK // 16)
    block = (model.shift + model.scale * noise.clip(-1, 1)).clip(1).numpy().astype(dtype)
    layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "compress": "zstd"}
    profile = {"count": len(block), "dtype": dtype, "nodata": 0, "zstd_level": 1, **layout, **PLACE}
    with rasterio.open(file, "w", "GTiff", side, side, **profile) as scene:
        scene.descriptions = model.bands
        for _, window in scene.block_windows():
            scene.write(block[:, : window.height, : window.width], window=window)
    return f"{side:,} x {side:,} scene, {len(block)} bands of {dtype}"


def map_scene(source: Path, model: TrainedModel, folder: Path, side: int) -> None:
    scene, out = folder / "scene.tif", folder / "map.tif"
    title = write_scene(scene, model, side)
    seconds, peak = measure("fedx", "predict", source, scene, "--out", out, "--overwrite")
    with rasterio.open(scene) as given, rasterio.open(out) as made:
        same = all(getattr(made, k) == getattr(given, k) for k in ("crs", "transform", "shape"))
        labelled = (made.read(1) != made.nodata).mean()
    print(
        f"{title}: peak {peak / 1e9:.2f} GB, {seconds:.0f} s; "
        f"{labelled:.0%} labelled; {'the same' if same else 'ANOTHER'} CRS, transform and size"
    )


def main(run: Path, side: int = 10_980, export: bool = True, scenes: bool = True) -> None:
    model = load_model(run)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if export:
            work = Workload(load_settings(str(run / "settings.toml"), {}))
            export_model(model, folder)
            # With noise, or the exporter would drop the layers that start at zero.
            dense = work.build(pretrained=False)
            for parameter in dense.parameters():
                parameter.data += torch.randn_like(parameter) / 100
            write_onnx(TrainedModel(dense, model.card).eval(), folder / "dense.onnx")
            compare_answers(run, model, work, folder / ONNX_FILE)
            compare_costs(model, folder / ONNX_FILE, folder / "dense.onnx")
        if scenes:
            map_scene(run, model, folder, side)
            wide = folder / "wide.safetensors"
            map_scene(wide, widened(model, wide), folder, side)


if __name__ == "__main__":
    typer.run(main)
