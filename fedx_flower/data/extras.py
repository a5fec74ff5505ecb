"""The readers that only some users need."""

import importlib
from types import ModuleType

from fedx_flower.errors import FedXError


class MissingExtraError(FedXError):
    """A fault of the installation, not of the file that was being read."""


def require(module: str, extra: str = "imagery", who: str = "This data") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{who} needs {module}. Install fedx-flower with its [{extra}] extra."
        ) from error
