"""Integrated Gradients for hidden units, or conductance (Dhamdhere et al. 2019), on captum."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from torch import Tensor, nn

from fedx_flower.errors import FedXError
from fedx_flower.pruning.depth import Batches
from fedx_flower.pruning.masks import Scores
from fedx_flower.pruning.units import Group
from fedx_flower.relevance.taps import Maps, Taps

STEPS = 20


def integrated_gradients(
    model: nn.Module, groups: Sequence[Group], batches: Batches, seed: int
) -> Scores:
    """Score a unit by its part in the true classes' rise from an all-zero image."""
    if find_spec("captum") is None:
        raise FedXError("The ig scorer needs captum. Install fedx-flower with its [ig] extra.")
    taps = Taps(model, groups, batches[0][0])
    return taps.scores(batches, partial(conductance, taps), passes=STEPS + 1)


def conductance(taps: Taps, images: Tensor, labels: Tensor, steps: int = STEPS) -> Maps:
    from captum.attr import LayerConductance

    collector, keys = _Collector(), list[str]()

    def forward(way: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        # The steps are densest near zero, where normalisation makes a model change fastest.
        logits, inputs = taps.run(way.square() * images, labels)
        keys[:] = inputs
        collector(*inputs.values())
        # In batches, captum drops its `grad_kwargs`, and fails on an input that leads nowhere.
        return logits.sum(1) + 0 * sum(x.sum() for x in inputs.values())

    maps = LayerConductance(forward, collector).attribute(
        images.new_ones(len(images), *[1] * (images.ndim - 1)),
        additional_forward_args=(images, labels),
        n_steps=steps,
        method="riemann_trapezoid",  # the one whose points include both ends of the path
        internal_batch_size=max(2 * len(images), taps.capacity(images)),
        attribute_to_layer_input=True,
    )
    return dict(zip(keys, [maps] if isinstance(maps, Tensor) else maps, strict=True))


class _Collector(nn.Module):
    """captum follows one layer's inputs at a time. Through this one it follows all in one go."""

    def forward(self, *_inputs: Tensor) -> None:
        return None
