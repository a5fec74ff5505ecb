"""Importing torch and timm sooner."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Exclude the libraries' objects from garbage collection, from their import until exit."""
    # Frozen cycles would outlive the final collection, and nanobind reports those as leaks.
    atexit.register(gc.unfreeze)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
