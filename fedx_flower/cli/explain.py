"""`fedx explain`."""

from pathlib import Path
from typing import Annotated

import typer

from fedx_flower.cli.common import failures_as_messages, say, warn
from fedx_flower.cli.imports import heavy_imports
from fedx_flower.cli.predict import Bands, NoData, Offset, Overwrite, Run, Scale, inputs_of
from fedx_flower.errors import FedXError
from fedx_flower.files import PRIVATE_FILE_MODE, expand_home, stage_files
from fedx_flower.inference.outputs import check_output
from fedx_flower.inference.paths import check_inputs, model_file
from fedx_flower.run_files import SOFTWARE


def explain(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="TILE")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, ./NAME-relevance.png.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME", help="By default, the predicted. May be repeated."),
    ] = None,
    bands: Bands = None,
    scale: Scale = None,
    offset: Offset = None,
    nodata: NoData = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw where in a tile the model finds a class: red speaks for it, and blue against.

    RUN is a run folder, an export folder or a .safetensors file.
    """
    with failures_as_messages():
        run = model_file(expand_home(run))
        file, out = expand_home(file), expand_home(out or f"{file.stem}-relevance.png")
        if out.suffix.lower() != ".png":
            raise FedXError(f"--out must be a .png, not {out}.")
        check_inputs([file])
        check_output(out, run, [file], overwrite=overwrite)

        from PIL.PngImagePlugin import PngInfo

        from fedx_flower.data.names import choose
        from fedx_flower.inference.tiles import read_tile

        inputs = inputs_of(run, bands, scale, offset, nodata)
        asked = choose("class", classes or (), inputs.card.classes)
        pixels = read_tile(file, inputs, warn)

        with heavy_imports():
            from fedx_flower.app.report.sheet import heat_sheet
            from fedx_flower.inference.explain import explain_tile
            from fedx_flower.inference.model import load_model

        maps = explain_tile(load_model(run), pixels, asked)
        sheet = heat_sheet(pixels, inputs.card.bands, maps)
        png_info = PngInfo()
        png_info.add_text("Software", SOFTWARE)
        with stage_files(out.parent, [out.name], PRIVATE_FILE_MODE) as staging:
            sheet.save(staging / out.name, pnginfo=png_info)
        say("\n".join([*(caption for caption, _ in maps), f"Wrote {out}"]))
