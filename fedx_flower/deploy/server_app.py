"""The ServerApp of a deployment."""

from logging import INFO

import httpx
from flwr.app import Context
from flwr.common.logger import log
from flwr.serverapp import Grid, ServerApp

from fedx_flower.app.run_folder import log_to
from fedx_flower.app.server import Server
from fedx_flower.deploy.grid import SiteGrid
from fedx_flower.deploy.plan import Plan
from fedx_flower.deploy.runs import LINK_FAILED
from fedx_flower.deploy.sampling import RosterSampling
from fedx_flower.errors import FedXError

TRIES = 5
"""Of one round."""

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    plan = Plan.of(context.run_config)
    settings = plan.checked_settings()
    if not plan.out.is_dir():
        raise FedXError(f"{plan.out} is gone, or hidden from the server's service.")
    sampling = RosterSampling(settings, plan.nodes)
    server = Server(
        settings, plan.out, local=False, resume=plan.resume, sampling=sampling, tries=TRIES
    )
    server.work.site_names = plan.site_names()
    with log_to(plan.out / "flower.log"):
        log(INFO, "%s", server.description)  # names the server's tiles with invalid values
        try:
            server.run(SiteGrid(grid, plan.nodes))
        except httpx.HTTPError as error:
            raise FedXError(f"{LINK_FAILED} {error}") from error
        server.report()
