"""`flower-supernode`, but ending when it can no longer work.

After a broken TLS handshake Flower's loop gives up, and after an unexpected answer its heartbeat
thread dies. Either way the process would stay, offline for good.
"""

import os
import sys
import threading
import traceback
from typing import NoReturn

from flwr.supernode.cli import flower_supernode

from fedx_flower.deploy.flower import hide_experimental_warning


def _give_up(error: BaseException | None) -> NoReturn:
    if error:
        traceback.print_exception(error)
    print("The SuperNode has given up.", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    hide_experimental_warning()
    threading.excepthook = lambda failure: _give_up(failure.exc_value)
    try:
        flower_supernode()
    except Exception as error:
        _give_up(error)
    _give_up(None)
