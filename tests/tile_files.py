"""Small tile directories for the tests of the cache, the limits and the generated files."""

from PIL import Image


def write_class_directories(root, tile_count=5):
    """Write the classes crop and water. A tile's pixels are its index in order of name."""
    for index in range(2 * tile_count):
        path = root / ("crop", "water")[index // tile_count] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(path)
    return root
