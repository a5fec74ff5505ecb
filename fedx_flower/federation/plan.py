"""All that is settled before round 1: the cutter, and the wire that the options ask for."""

import hashlib
import math

from torch import nn

from fedx_flower.errors import FedXError
from fedx_flower.federation import inner
from fedx_flower.federation.allowance import Allowance, Outlook
from fedx_flower.federation.cut import Cutter
from fedx_flower.federation.link import Link
from fedx_flower.federation.options import LOSSLESS, Options
from fedx_flower.federation.reference import Reference
from fedx_flower.federation.reference_evaluator import ReferenceEvaluator
from fedx_flower.wire.reading import NOTHING
from fedx_flower.wire.snapshot import Snapshot, Tensors
from fedx_flower.wire.sync import History, least_size

USUAL_ROUNDS = 20
"""Assumed where the length of the run is not told."""


class Plan:
    """Building one checks the model and the reference set. `strategy` samples and aggregates."""

    def __init__(
        self, model: nn.Module, reference: Reference, options: Options, strategy: object
    ) -> None:
        if options.budget is not None and inner.is_private(strategy):
            raise FedXError(
                "A budget cannot be used with differential privacy: clients that are catching up "
                "would be missing from the mean that the noise is sized for. Give a ratio."
            )
        self.options, self.strategy = options, strategy
        self.cutter = Cutter(model, reference, options) if options.prunes else None
        # `reference` may be an iterator that the cutter has consumed.
        batches = self.cutter.labelled_batches if self.cutter else reference
        self.evaluator = ReferenceEvaluator(model, batches)
        self.shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        self.parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        self.dense_bytes = 4 * sum(math.prod(shape) for shape in self.shapes.values())
        outline = hashlib.sha256(repr(self.shapes).encode()).hexdigest()[:16]
        self.settings = options.fixed() | inner.fixed_settings(strategy) | {"model": outline}

    def cut_round(self, rounds: int | None) -> int | None:
        """Return how many trained rounds come before the cut."""
        if self.cutter is None:
            return None
        warmup = self.options.warmup
        if warmup is not None and rounds is not None and warmup >= rounds:
            raise FedXError(
                f"The warm-up ({warmup}) must be below num_rounds ({rounds}), "
                "so that training follows the cut."
            )
        return (rounds or USUAL_ROUNDS) // 2 if warmup is None else warmup

    def link(
        self, kind: type[Link], tensors: Tensors, rounds: int | None, share: float, evaluates: bool
    ) -> Link:
        """Set up the wire for a run that starts from `tensors`."""
        start, options = Snapshot.dense(tensors), self.options
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        if odd := sorted({key for key, _ in shapes.items() ^ self.shapes.items()}):
            raise FedXError(f"The arrays differ from the model's state dict in {odd[:5]}.")
        cutter = self.cutter
        run = Outlook(
            rounds=rounds or USUAL_ROUNDS,
            share=share,
            evaluates=evaluates,
            cut_round=self.cut_round(rounds),
            dense_bytes=self.dense_bytes,
            least=least_size(start, None),
            least_cut=least_size(start, cutter.sample_layout(start.layout)) if cutter else 0,
        )
        if options.budget is not None:
            allowance = Allowance.for_budget(int(options.budget), run)
        elif options.ratio is None:
            allowance = Allowance.by_default(run)
        elif options.ratio == LOSSLESS:
            allowance = Allowance()
        else:
            allowance = Allowance.for_ratio(options.ratio, run)
        is_long = allowance.step is not None and allowance.step < self.dense_bytes
        is_rounded = is_long and not allowance.budget and not options.start_is_shared
        history = History(start, allowance.budget, self.parameters if is_rounded else ())
        first = start.digest if options.start_is_shared else NOTHING
        if not history.can_reach(first):
            raise FedXError(
                f"The start model does not fit in a budget of {allowance.budget} bytes. Let "
                "clients build it, with FedX(start_is_shared=True) and FedXMod(start=...)."
            )
        return kind(history, allowance, first)
