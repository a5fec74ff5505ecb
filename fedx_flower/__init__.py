"""Federated learning that prunes by relevance, for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedx_flower.errors import FedXError
    from fedx_flower.federation.legacy import LegacyFedX
    from fedx_flower.federation.mod import FedXMod, fedx_mod
    from fedx_flower.federation.strategy import FedX
    from fedx_flower.inference.model import load_model
    from fedx_flower.pruning.slim import load_slim

__all__ = ["FedX", "FedXError", "FedXMod", "LegacyFedX", "fedx_mod", "load_model", "load_slim"]

# Loaded on first use: the command line must switch Flower's telemetry off before Flower is
# imported, and should not wait for torch to print its help.
_HOMES = {
    "FedX": "federation.strategy",
    "FedXError": "errors",
    "FedXMod": "federation.mod",
    "LegacyFedX": "federation.legacy",
    "fedx_mod": "federation.mod",
    "load_model": "inference.model",
    "load_slim": "pruning.slim",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
