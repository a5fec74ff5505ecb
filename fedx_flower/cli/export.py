"""`fedx export`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from fedx_flower.cli.common import failures_as_messages, say
from fedx_flower.cli.imports import heavy_imports
from fedx_flower.cli.predict import Overwrite, Run, read_card_and_warn
from fedx_flower.errors import FedXError
from fedx_flower.files import expand_home
from fedx_flower.inference.outputs import check_output
from fedx_flower.inference.paths import EXPORT_FILES, model_file
from fedx_flower.run_files import SETTINGS, SUMMARY


def export(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, export/ beside the model.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the slim model as ONNX and safetensors, with its classes and preprocessing.

    RUN is a run folder, an export folder or a .safetensors file.
    """
    with failures_as_messages():
        file = model_file(expand_home(run))
        out = expand_home(out) if out else file.with_name("export")
        if any((out / name).exists() for name in (SETTINGS, SUMMARY)) or out.is_file():
            raise FedXError(f"{out} is a file or a run's own folder. Choose another --out.")
        for name in EXPORT_FILES:
            check_output(out / name, file, overwrite=overwrite)
        read_card_and_warn(file)

        with heavy_imports():
            from fedx_flower.inference.export import export_model
            from fedx_flower.inference.model import load_model

        difference = export_model(load_model(file), out)
        for name in EXPORT_FILES:
            say(f"Wrote {out / name} ({decimal((out / name).stat().st_size)})")
        say(f"ONNX Runtime's logits are within {difference:.1e} of torch's.")
