"""`flower-superlink` behind `TokenMiddleware`, and with a longer database timeout.

This module starts the HTTP server itself and patches no authentication hook. So if Flower's
internals change, it fails to start, and never serves the application without the middleware.
"""

from pathlib import Path

import uvicorn
from flwr.supercore import sql_mixin
from flwr.supercore.http_logging import get_uvicorn_log_config
from flwr.supercore.logger import console_handler
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app

from fedx_flower.deploy.access import TOKEN_FILE, TokenMiddleware
from fedx_flower.deploy.flower import hide_experimental_warning

# After the default 5 s, which large models exceed on a busy machine, a blocked write ends the run.
_WAIT_MILLISECONDS = 25_000  # its callers wait for 30 s

if __name__ == "__main__":
    hide_experimental_warning()
    vars(sql_mixin)["SQLITE_PRAGMAS"] += (("busy_timeout", str(_WAIT_MILLISECONDS)),)
    token, config = Path("state", TOKEN_FILE).read_text(), _parse_superlink_lifespan_config()
    uvicorn.run(
        TokenMiddleware(create_app(config, SuperLinkLifespan), token),
        host=config.host,
        port=config.port,
        log_config=get_uvicorn_log_config(console_handler.level),
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        workers=1,
        ws="none",
    )
