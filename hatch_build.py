"""A build hook that reports an old interpreter before pip resolves any dependency.

The pip releases bundled with old interpreters check `requires-python` last. They first download
gigabytes, or fail on a dependency such as NumPy and report that as the cause.
"""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PythonVersionCheck(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.version_info < (3, 14):
            sys.exit(
                f"fedx-flower requires a different Python: {sys.version.split()[0]} is not in "
                f"'{self.metadata.core.requires_python}'. The README's commands install with 3.14."
            )
