"""Flower's strategies inside FedX, and those that must not be around it. For both APIs."""

import inspect
import re
import traceback
from numbers import Real
from typing import Any

from fedx_flower.errors import FedXError
from fedx_flower.federation.payload import to_floating
from fedx_flower.federation.replies import NO_SECURE_AGGREGATION
from fedx_flower.wire.snapshot import Tensors

WRAP_THE_OTHER_WAY = (
    "FedX must be the outermost strategy, or clients would be sent the model as it was before "
    "any noise. Write FedX(..., strategy=Wrapper(FedAvg(...)))."
)
ONE_MODEL = "FedX sends every node the global model, and its inner strategy sends another."
_PRIVACY = re.compile(r"flwr\..*\.strategy\.dp")
"""The modules of Flower's privacy wrappers."""
_LEARNT = ("m_t", "v_t", "momentum_vector", "clipping_norm")
"""What FedAdam and its kin, FedAvgM and adaptive clipping carry from round to round."""


def adopt(outer: object, strategy: Any, fedavg: dict[str, Any], api: type) -> Any:
    """Give `outer` the FedAvg arguments of its inner strategy, if it has one. Return that."""
    if strategy is None:
        return None
    if not isinstance(strategy, api):
        raise FedXError(
            f"The strategy must be a {api.__module__}.Strategy. FedX takes those of "
            "flwr.serverapp, and LegacyFedX those of flwr.server."
        )
    core = chain(strategy)[-1]
    if twice := [name for name in fedavg if name != "weighted_by_key" or hasattr(core, name)]:
        raise FedXError(f"With a strategy of its own, give {', '.join(twice)} to that one.")
    if getattr(type(strategy), "start", None) is not getattr(api, "start", None):
        raise FedXError(
            f"{type(strategy).__name__} has a start() of its own, which FedX would never call. "
            "Move it to a subclass of FedX."
        )
    vars(outer).update({name: getattr(core, name) for name in vars(outer) if hasattr(core, name)})
    return strategy


def share(sampled: int, nodes: int, fraction: float) -> float:
    """Return the share of the nodes that train in a round, judging by round 1."""
    # FedAvg sizes its sample before it waits for nodes, so round 1's may be too small.
    return max(sampled, int(nodes * fraction)) / max(1, sampled, nodes)


def too_few_nodes(online: int, waited: float) -> FedXError:
    return FedXError(f"After {waited:g} s, too few nodes are online: {online}.")


def chain(strategy: Any) -> list[Any]:
    """List a strategy and those that it wraps, outermost first."""
    return [] if strategy is None else [strategy, *chain(getattr(strategy, "strategy", None))]


def is_private(strategy: Any) -> bool:
    return bool(_privacy_kinds(strategy))


def expects_malicious_replies(strategy: Any) -> bool:
    """Tell whether a rule such as Krum or Bulyan needs the outliers among its replies."""
    names = "num_malicious_nodes", "num_malicious_clients"
    return any(getattr(part, name, 0) for part in chain(strategy) for name in names)


def adapt_tensors(strategy: Any, tensors: Tensors) -> Tensors:
    """Return `tensors` as `strategy` can take them: privacy wrappers refuse integer arrays."""
    return to_floating(tensors) if is_private(strategy) else tensors


def clients_clip_to(strategy: Any) -> float | None:
    """Return the norm to which a privacy wrapper now trusts its clients to clip their changes."""
    for part, kind in _privacy_kinds(strategy):
        if "ClientSide" in kind or kind == "DPFedAvgFixed":
            return float(part.clip_norm if kind == "DPFedAvgFixed" else part.clipping_norm)
    return None


def fixed_settings(strategy: Any) -> dict[str, Any]:
    """Return the kinds and numbers that a resumed run's strategies must share with the first's."""
    found: dict[str, Any] = {"strategy": [type(part).__name__ for part in chain(strategy)]}
    for part in chain(strategy):
        for name, value in vars(part).items():
            if isinstance(value, Real) and not name.startswith(("_", "min_")):
                found[name] = float(value)
    return found


def state_of(strategy: Any) -> list[dict[str, Any]]:
    return [
        {"own": part.state_dict()}
        if hasattr(part, "state_dict")
        else {name: getattr(part, name) for name in _LEARNT if hasattr(part, name)}
        for part in _keepers(strategy)
    ]


def restore(strategy: Any, states: list[dict[str, Any]]) -> None:
    if len(states) != len(parts := _keepers(strategy)):
        raise FedXError("Cannot resume: a privacy accountant was added or taken away.")
    for part, state in zip(parts, states, strict=True):
        if "own" in state:
            part.load_state_dict(state["own"])
        else:
            vars(part).update(state)


def refuse_wrappers() -> None:
    """Fail if privacy or secure aggregation is calling. Neither gives a strategy any other sign."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("flwr.") and "secure_aggregation" in module:
            raise FedXError(NO_SECURE_AGGREGATION)
        if _PRIVACY.match(module):
            raise FedXError(WRAP_THE_OTHER_WAY)


def _privacy_kinds(strategy: Any) -> list[tuple[Any, str]]:
    kinds = [(part, kind) for part in chain(strategy) for kind in type(part).__mro__]
    return [(part, kind.__name__) for part, kind in kinds if _PRIVACY.match(kind.__module__)]


def _keepers(strategy: Any) -> list[Any]:
    parts = chain(strategy)
    return parts + [p.accountant for p in parts if getattr(p, "accountant", None) is not None]
