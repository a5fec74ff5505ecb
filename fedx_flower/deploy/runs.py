"""Starting, stopping and taking up runs. The SuperLink's database is the record of them."""

from collections.abc import Mapping
from pathlib import Path

from flwr.common.constant import Status, SubStatus
from flwr.supercore.run import Run

from fedx_flower.app.run_folder import rounds_in
from fedx_flower.app.settings import Settings
from fedx_flower.deploy.control import Control
from fedx_flower.deploy.plan import RELEASE, Plan
from fedx_flower.deploy.supervisor import log
from fedx_flower.errors import FedXError
from fedx_flower.files import make_private_directory
from fedx_flower.parsing import read_json
from fedx_flower.run_files import SUMMARY, restrict_run_directory

MOST_CRASHES = 5
"""With no round finished in between."""
_ALL_RUNS = 2**31 - 1
LINK_FAILED = "The SuperLink failed:"
_RAISED = "ServerApp failed with exception: "


def begin(control: Control, settings: Settings, out: Path) -> None:
    nodes = control.register_sites()
    if dead := [name for node, name in control.revoked().items() if node in nodes]:
        raise FedXError(f"The key of {dead[0]} was once struck off. Revoke the site and add it.")
    with control.folder.lock():
        _refuse_second(control.runs())
        make_private_directory(out)
        control.start(Plan(settings=settings.as_keys(), out=out, nodes=nodes))


def resume(control: Control, out: Path, overrides: Mapping[str, str]) -> None:
    """Go on with a run that was stopped or failed, on the sites that it had."""
    with control.folder.lock():
        runs = control.runs()
        _refuse_second(runs)
        if (run := latest_in(runs, out)) is None:
            raise FedXError(f"This server has had no run in {out}.")
        if is_complete(out):
            raise FedXError(f"The run in {out} is complete.")
        settings = plan_of(run).checked_settings(overrides)
        _again(control, run, settings=settings.as_keys(), crashes=0)


def take_up(control: Control, *, after_restart: bool = False) -> list[Run]:
    """Go on with the latest run if it was cut off, and return the runs as they are then."""
    with control.folder.lock():
        runs = control.runs()
        orphans = list(filter(is_going, runs)) if after_restart else []
        crashes = _crashes(runs[0]) if runs else 0
        is_cut_off = orphans or 0 < crashes < MOST_CRASHES
        if is_cut_off and not is_complete(out := plan_of(runs[0]).out):
            log.info("Going on with the run in %s.", out)
            _again(control, runs[0], crashes=crashes)
        # Only now, so that a crash in between does not look like a wish to stop.
        for run in orphans:
            control.stop(run)
        return control.runs() if is_cut_off else runs


def restrict_runs(control: Control) -> None:
    """Make every run directory private, also those outside the server's directory."""
    for directory in {plan_of(run).out for run in control.runs(limit=_ALL_RUNS)}:
        restrict_run_directory(directory)


def stop(control: Control) -> Plan:
    if (run := _going(control.runs())) is None:
        raise FedXError("No run is going.")
    control.stop(run)
    return plan_of(run)


def plan_of(run: Run) -> Plan:
    return Plan.of(run.override_config)


def latest_in(runs: list[Run], out: Path | None) -> Run | None:
    """Return the newest run in the folder `out`, or in any."""
    return next((run for run in runs if out in (None, plan_of(run).out)), None)


def is_going(run: Run) -> bool:
    return run.status.status != Status.FINISHED


def is_complete(out: Path) -> bool:
    return (out / SUMMARY).exists()


def state_of(run: Run) -> str:
    """Return `running`, `completed`, `stopped`, or `failed` and why."""
    if is_going(run):
        return "running"
    if is_complete(out := plan_of(run).out):
        failure = read_json(out / SUMMARY).get("failure")
        return f"failed: {failure}" if failure else "completed"
    if run.status.sub_status == SubStatus.COMPLETED:
        return "completed"
    if run.status.sub_status == SubStatus.FAILED:
        return f"failed: {run.status.details.removeprefix(_RAISED)}"
    return "stopped"


def lacks_quorum(control: Control) -> bool:
    """Tell whether a run is going that has too few sites left for a round."""
    if (run := _going(control.runs())) is None:
        return False
    from fedx_flower.app.sampling import clients_needed  # brings torch

    plan = plan_of(run)
    return len(set(plan.nodes) - set(control.revoked())) < clients_needed(plan.checked_settings())


def _going(runs: list[Run]) -> Run | None:
    return next(filter(is_going, runs), None)


def _crashes(run: Run) -> int:
    if not _has_crashed(run):
        return 0
    plan = plan_of(run)
    return 1 if len(rounds_in(plan.out)) > plan.rounds else plan.crashes + 1


def _has_crashed(run: Run) -> bool:
    """Tell whether a run failed for a reason that is not its own, such as a killed process."""
    is_own = run.status.details.startswith(_RAISED) and LINK_FAILED not in run.status.details
    return run.status.sub_status == SubStatus.FAILED and not is_own


def _again(control: Control, run: Run, **changes: object) -> None:
    plan = plan_of(run)
    changes |= {"resume": True, "release": RELEASE, "rounds": len(rounds_in(plan.out))}
    control.start(plan.model_copy(update=changes), run.series_id)


def _refuse_second(runs: list[Run]) -> None:
    if run := _going(runs):
        raise FedXError(
            f"The run in {plan_of(run).out} is still going. Wait, or use `fedx deploy stop`."
        )
