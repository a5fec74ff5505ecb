"""A map's class names and colours."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

_GOLDEN_TURN = 0.381966


def colours(count: int) -> dict[int, tuple[int, ...]]:
    """Return a colour for each class, far in hue from those of its neighbours."""
    shades = [(0.65, 0.95), (0.85, 0.6), (0.35, 0.8)]
    mixed = (colorsys.hsv_to_rgb(n * _GOLDEN_TURN % 1, *shades[n % 3]) for n in range(count))
    return {n: (*(round(255 * part) for part in rgb), 255) for n, rgb in enumerate(mixed)}


def sidecar_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.aux.xml")


def write_categories(path: Path, classes: Sequence[str]) -> None:
    """Write the file beside a map from which GDAL, and so a GIS, takes the legend's names."""
    sidecar = sidecar_of(path)  # GDAL has put the CRS there, if a GeoTIFF cannot hold it
    root = ElementTree.fromstring(sidecar.read_bytes() if sidecar.exists() else "<PAMDataset/>")
    if (band := root.find("PAMRasterBand")) is None:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in classes:
        ElementTree.SubElement(categories, "Category").text = name
    ElementTree.ElementTree(root).write(sidecar, "utf-8")
