"""Recognition of this product's own output files, which are neither tiles nor labels."""

import io
import re
import struct
import zipfile
import zlib
from typing import IO

from PIL.PngImagePlugin import PngImageFile

from fedx_flower.data.folder.table import HEAD_BYTES, is_generated_table
from fedx_flower.data.source import Source
from fedx_flower.run_files import SOFTWARE

_PLOT_NAME = re.compile(r"(^|/)score-against-(bytes|round|rate)\.png$")
_IMAGE_HEAD_BYTES = 1024
_GDAL_METADATA_ENTRY = struct.pack("<HH", 42112, 2)
"""The tag and type of its entry in a little-endian TIFF directory."""
_MAX_METADATA_BYTES = 2**20
_SHEET_MARGIN, _SHEET_PANEL_WIDTH, _SHEET_HEIGHTS = 8, 328, range(73, 393)
"""The layout of `fedx explain`'s picture in version 0.1.0, which has no Software chunk."""


def is_generated_file(source: Source, name: str) -> bool:
    """Return whether `name` is a prediction or comparison table, a map, a heat map or a plot."""
    extension = name.rpartition(".")[2].lower()
    if extension not in ("csv", "tsv", "png", "tif", "tiff"):
        return False
    try:
        with source.open(name) as file:
            if extension in ("csv", "tsv"):
                return is_generated_table(file.read(HEAD_BYTES))
            if extension == "png":
                return bool(_PLOT_NAME.search(name)) or _is_generated_picture(file)
            return _is_map(file)
    # Reading it as a tile or a table will name the problem.
    except (OSError, RuntimeError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error):
        return False


def _is_generated_picture(file: IO[bytes]) -> bool:
    head = file.read(_IMAGE_HEAD_BYTES)
    if f"tEXtSoftware\0{SOFTWARE}".encode() in head:
        return True
    width, height = struct.unpack_from(">II", head, 16)
    panel_count, margin = divmod(width, _SHEET_PANEL_WIDTH)
    if margin != _SHEET_MARGIN or not 2 <= panel_count <= 100 or height not in _SHEET_HEIGHTS:
        return False
    picture = PngImageFile(io.BytesIO(head + file.read(4 * width * height))).convert("L")
    borders = (0, 0, width, margin), (0, 0, margin, height)
    return all(picture.crop(border).getextrema() == (255, 255) for border in borders)


def _is_map(file: IO[bytes]) -> bool:
    """Read the GDAL metadata alone. A site does this for all tiles, so tifffile is too slow."""
    head = file.read(_IMAGE_HEAD_BYTES)
    if not head.startswith(b"II") or (position := head.find(_GDAL_METADATA_ENTRY)) < 0:
        return False
    is_bigtiff = head[2] == 43
    size, offset = struct.unpack_from("<QQ" if is_bigtiff else "<II", head, position + 4)
    if max(size, offset) > 16 * _MAX_METADATA_BYTES:
        return False
    file.seek(offset)
    return b'"FEDX_FORMAT_VERSION"' in file.read(min(size, _MAX_METADATA_BYTES))
