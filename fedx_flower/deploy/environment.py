"""What Flower's programs are told through the environment."""

import os
import sysconfig

from fedx_flower.app.environment import turn_off_telemetry
from fedx_flower.deploy.address import LOOPBACK

# Flower drops an upload when no chunk of it arrives for 180 s, and sends two at a time. Its own
# 5 MiB need 470 kbit/s.
_CHUNK_BYTES = 512 * 1024


def configure() -> None:
    """Set this process's environment, before Flower is imported, and so that of its children."""
    turn_off_telemetry()
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ.update(
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE=str(_CHUNK_BYTES),
        PYTHONUNBUFFERED="1",
        no_proxy=direct if direct == "*" else ",".join(filter(None, [direct, LOOPBACK])),
        # Flower starts its programs by name, and Debian keeps nginx off a user's path.
        PATH=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"]),
    )
