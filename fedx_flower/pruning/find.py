"""From the flow of filters through a model to the groups of units that are safe to cut."""

import copy
from collections import Counter, defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from fedx_flower.pruning.flow import Flow, varying_dims
from fedx_flower.pruning.graph import Graph, image_axes, trace
from fedx_flower.pruning.ops import Op
from fedx_flower.pruning.ties import FIXED
from fedx_flower.pruning.trial import Trial
from fedx_flower.pruning.units import Axis, Group, Units


def find_units(model: nn.Module, example: Tensor) -> Units:
    """Watch a copy of `model` run on the batch `example`, and sort its filters into groups."""
    model, example = copy.deepcopy(model).cpu().eval(), example.cpu()
    with torch.random.fork_rng(devices=[]):
        graph = trace(model, example)
        flow = Flow(model, graph)
        seeing = image_axes(model, example)
        for key in flow.layers.keys() - seeing.keys():
            flow.ties.block(flow.axes[key, 1], "does not depend on the image")
        unit_of = flow.ties.units()
        found = _groups(flow, unit_of)
        blockers = _unsafe(flow, graph, unit_of, found)
        candidates = {group: units for group, units in found.items() if units[0] not in blockers}
        groups = Trial(model, example, graph, flow, candidates).passing()

    reason = "has a size that the model's code fixes"
    whole = {
        g.name: blockers.get(units[0], reason) for g, units in found.items() if g not in groups
    }
    parameters = {key: tuple(value.shape) for key, value in model.named_parameters()}
    for key, shape in parameters.items():
        if key.endswith("weight") and len(shape) > 1 and (key, 0) not in flow.axes:
            whole[key.removesuffix(".weight")] = "is shared, unused, or of a kind that is not cut"
    return Units(groups, whole, parameters, flow.layers)


def _groups(flow: Flow, unit_of: Tensor) -> dict[Group, list[int]]:
    """Gather the units that own as many places as each other on the same axes."""
    places: dict[int, dict[tuple[str, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for axis, ids in flow.axes.items():
        for place, (member, unit) in enumerate(
            zip(ids.tolist(), unit_of[ids].tolist(), strict=True)
        ):
            if member != FIXED:
                places[unit][axis].append(place)
    alike = defaultdict(list)
    for unit in sorted(places):
        alike[tuple((axis, len(owned)) for axis, owned in places[unit].items())].append(unit)

    groups, names = {}, Counter[str]()
    for signature, units in alike.items():
        axes = [
            Axis(*axis, len(flow.axes[axis]), np.array([places[unit][axis] for unit in units]))
            for axis, _ in signature
        ]
        names[name := axes[0].key.removesuffix(".weight")] += 1
        groups[Group(name if names[name] == 1 else f"{name}#{names[name]}", len(units), axes)] = (
            units
        )
    return groups


def _unsafe(
    flow: Flow, graph: Graph, unit_of: Tensor, groups: dict[Group, list[int]]
) -> dict[int, str]:
    """Give the reason for each unit that cannot go. One such unit keeps its whole group."""
    blockers, mixers = flow.ties.blockers(), flow.ties.mixers()
    for group, units in groups.items():
        if group.size == 1:
            blockers.setdefault(units[0], mixers.get(units[0], "is a single unit"))
        elif all(axis.dim == 0 for axis in group.axes):
            blockers.setdefault(units[0], "is read by no layer")
    while True:
        for units in groups.values():
            if reason := next((blockers[unit] for unit in units if unit in blockers), None):
                blockers |= dict.fromkeys(units, reason)
        free = unit_of.where(~torch.isin(unit_of, torch.tensor(list(blockers))), FIXED)
        if not (more := _split_up(flow, graph, free)):
            return blockers
        blockers |= more


def _split_up(flow: Flow, graph: Graph, unit_of: Tensor) -> dict[int, str]:
    """Find the units that a reshape spreads over two axes, or of which a slice takes only some."""
    blockers: dict[int, str] = {}
    for (call, _), (before, after) in zip(graph.steps, flow.shadows, strict=True):
        if call.op is Op.LAYOUT and after:
            units = {unit for ids in before for unit in unit_of[ids].unique().tolist()} - {FIXED}
            for result in (unit_of[ids] for ids in after):
                if len(varying_dims(result)) > 1 or units - set(result.unique().tolist()):
                    blockers = dict.fromkeys(units, f"is split up by {call.name}") | blockers
    return blockers
