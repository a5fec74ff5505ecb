"""A tile beside its heat maps, as `fedx explain` draws them."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fedx_flower.app.report.pictures import heat_picture, tile_picture
from fedx_flower.data.extras import require

_SIDE, _MARGIN, _CAPTION = 320, 8, 56


def heat_sheet(
    pixels: NDArray[Any], bands: Sequence[str], maps: Sequence[tuple[str, NDArray[Any]]]
) -> Image.Image:
    """Put the tile and its maps in a row, each map above its caption."""
    tile = ImageOps.contain(tile_picture(pixels, bands), (_SIDE, _SIDE), Image.Resampling.NEAREST)
    panels = [("Red: for the class. Blue: against.", tile)]
    panels += [(caption, heat_picture(heat, tile)) for caption, heat in maps]
    fonts = Path(require("matplotlib", "report", "A heat map").get_data_path(), "fonts")
    font = ImageFont.truetype(fonts / "ttf" / "DejaVuSans.ttf", 13)  # Pillow's own has only ASCII
    step, foot = _SIDE + _MARGIN, tile.height + 2 * _MARGIN
    sheet = Image.new("RGB", (_MARGIN + step * len(panels), foot + _CAPTION), "white")
    for place, (caption, picture) in enumerate(panels):
        left = _MARGIN + step * place
        sheet.paste(picture, (left, _MARGIN))
        ImageDraw.Draw(sheet).text((left, foot), textwrap.fill(caption, 42), "black", font)
    return sheet
