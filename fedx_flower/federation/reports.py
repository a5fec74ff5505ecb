"""What both strategies tell about their run."""

from fedx_flower.federation.coordinator import Coordinator
from fedx_flower.federation.link import Traffic
from fedx_flower.pruning.masks import Mask
from fedx_flower.wire.snapshot import Snapshot


class Reports:
    _run: Coordinator

    @property
    def mask(self) -> Mask | None:
        """For each group of coupled layers, the units that stay. None without a cut."""
        return self._run.mask

    @property
    def verdict(self) -> str:
        """In words, how deep the cut went and why. Empty until the warm-up is over."""
        return self._run.verdict

    @property
    def rejections(self) -> list[str]:
        """Why replies were left out of the latest training round."""
        return self._run.rejections

    @property
    def failure(self) -> str | None:
        """After the last round, why the model is useless on the reference set, if it is."""
        return self._run.failure

    @property
    def trained_rounds(self) -> list[int]:
        """The rounds that reached their quorum."""
        return self._run.trained

    @property
    def traffic_by_node(self) -> dict[int, Traffic]:
        return dict(self._run.link.traffic) if self._run.has_begun else {}

    @property
    def traffic(self) -> Traffic:
        """The bytes sent so far."""
        return sum(self.traffic_by_node.values(), Traffic())

    @property
    def snapshot(self) -> Snapshot:
        """The global model as clients decode it; its `tensors` fit `load_slim`."""
        return self._run.snapshot
