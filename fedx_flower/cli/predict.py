"""`fedx predict`, and what it shares with `fedx explain` and `fedx export`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedx_flower.cli.common import failures_as_messages, say, warn
from fedx_flower.cli.imports import heavy_imports
from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home, stage_files
from fedx_flower.inference.outputs import check_output
from fedx_flower.inference.paths import TIFF_ENDINGS, check_inputs, model_file
from fedx_flower.spreadsheets import encoding_for

if TYPE_CHECKING:
    from fedx_flower.inference.card import Card
    from fedx_flower.inference.inputs import Inputs
    from fedx_flower.inference.model import TrainedModel

Run = Annotated[Path, typer.Argument(metavar="RUN")]
Bands = Annotated[
    str | None,
    typer.Option(
        metavar="LIST", help="The file's band for each of the model's: 4,3,2 or B04,B03,B02."
    ),
]
Scale = Annotated[
    float | None, typer.Option(help="Multiply pixel values by this, to get training's units.")
]
Offset = Annotated[float | None, typer.Option(help="Then add this.")]
NoData = Annotated[
    float | None, typer.Option(help="A value that means no-data, if the files do not declare it.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]


def predict(
    run: Run,
    files: Annotated[list[Path], typer.Argument(metavar="FILES...")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv of labels or a .tif map. By default, labels are printed, and a large "
            "GeoTIFF is mapped to ./NAME-map.tif.",
        ),
    ] = None,
    bands: Bands = None,
    scale: Scale = None,
    offset: Offset = None,
    nodata: NoData = None,
    window: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="PIXELS",
            help="A training tile's height in the scene's pixels. By default, the model's.",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Label tiles into a CSV, or a scene into a georeferenced map.

    RUN is a run folder, an export folder or a .safetensors file.
    FILES are tiles, folders or archives; or one scene.
    """
    with failures_as_messages():
        run = model_file(expand_home(run))
        files, out = list(map(expand_home, files)), out and expand_home(out)
        check_inputs(files)
        if out and out.suffix.lower() not in (".csv", *TIFF_ENDINGS):
            raise FedXError(f"--out is a .csv for tiles or a .tif for a map, not {out}.")
        if out:
            check_output(out, run, files, overwrite=overwrite)

        from fedx_flower.inference.scene import is_scene

        inputs = inputs_of(run, bands, scale, offset, nodata)
        if out is None and (window or any(is_scene(file, inputs.card.tile_size) for file in files)):
            out = Path(f"{files[0].stem}-map.tif")
            check_output(out, run, files, overwrite=overwrite)
        if out is None or out.suffix.lower() == ".csv":
            if window:
                raise FedXError("--window is for maps, so --out must be a .tif.")
            _label(run, files, inputs, out)
            return
        if len(files) > 1:
            raise FedXError("Map one scene at a time. To label tiles, give --out LABELS.csv.")

        from fedx_flower.inference.maps import write_map

        load = partial(_ready, run)
        write_map(load, files[0], inputs, out, warn, side=window)
        say(f"Wrote the map {out}")


def inputs_of(
    file: Path, bands: str | None, scale: float | None, offset: float | None, nodata: float | None
) -> "Inputs":
    from fedx_flower.inference.inputs import Inputs

    picked = tuple(band.strip() for band in bands.split(",")) if bands else ()
    return Inputs(read_card_and_warn(file), picked, scale, offset, nodata)


def read_card_and_warn(model_path: Path) -> "Card":
    """Read the model's card, and warn if the run that trained it failed."""
    from fedx_flower.inference.card import read_card

    card = read_card(model_path)
    if card.failure:
        warn(f"The run that trained this model failed. {card.failure}")
    return card


def _label(run: Path, files: list[Path], inputs: "Inputs", out: Path | None) -> None:
    from fedx_flower.inference.tiles import find_tiles, read_tiles

    tiles = find_tiles(files)
    images = zip(tiles, read_tiles(tiles, inputs, warn), strict=True)
    model = _ready(run)

    from fedx_flower.inference.table import write_table

    if out is None:
        failed = write_table(model, images, sys.stdout, warn)
        sys.stdout.flush()
    else:
        encoding = encoding_for([*model.classes, *(str(tile.path) for tile in tiles)])
        with (
            stage_files(out.parent, [out.name]) as staging,
            (staging / out.name).open("w", -1, encoding) as table,
        ):
            failed = write_table(model, images, table, warn)
        say(f"Wrote {out}, with {len(tiles) - failed:,} of {len(tiles):,} tiles")
    if failed:
        raise FedXError(f"{failed:,} of {len(tiles):,} tiles cannot be used, and have no row.")


def _ready(run: Path) -> "TrainedModel":
    with heavy_imports():
        from fedx_flower.inference.folding import fold_batch_norms
        from fedx_flower.inference.model import load_model
        from fedx_flower.training.hardware import Hardware

    # Once glibc has freed so large a block, it keeps each batch's memory for the next.
    bytes(31 * 2**20)
    model = load_model(run)
    Hardware.choose().prepare(model)
    fold_batch_norms(model, model.shift.expand(1, -1, *model.size))
    return model
