"""What a run writes into its folder about each round, and at its end."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from fedx_flower.app.personal import personal_scores
from fedx_flower.app.run_folder import RunFolder
from fedx_flower.app.sampling import SeededSampling
from fedx_flower.app.survey import client_name
from fedx_flower.app.workload import Workload
from fedx_flower.data.dataset import spread
from fedx_flower.errors import FedXError
from fedx_flower.federation.base import FramedStrategy
from fedx_flower.federation.outcome import MIN_IMAGE_COUNT, diagnose_collapse, diagnose_predictions
from fedx_flower.federation.payload import to_state_dict
from fedx_flower.wire.snapshot import Tensors

_DIAGNOSIS_IMAGE_COUNT = 1000


class Recorder:
    def __init__(
        self, work: Workload, folder: RunFolder, strategy: FramedStrategy, sampling: SeededSampling
    ) -> None:
        self._work, self._folder = work, folder
        self._strategy, self._sampling = strategy, sampling
        self._parameters = dict(work.start_model.named_parameters())

    def record_round(self, server_round: int, began: float) -> dict[str, Any]:
        nodes = self._strategy.traffic_by_node
        row = {
            "round": server_round,
            "trained": server_round in self._strategy.trained_rounds,
            **self._work.round_scores(to_state_dict(self._strategy.snapshot.tensors)),
            **self._sizes(),
            "cut": self._strategy.verdict,
            "seconds": round(time.monotonic() - began, 2),
            "left_out": self._strategy.rejections,
            "nodes": {
                str(node): {
                    "name": self._name_of(node),
                    "bytes_up": sent.bytes_up,
                    "bytes_down": sent.bytes_down,
                }
                for node, sent in nodes.items()
            },
        }
        self._folder.add_round(row)
        return row

    def _name_of(self, node: int) -> str:
        if (client := self._sampling.partitions.get(node)) is not None:
            return client_name(self._work, client)
        before = self._folder.rows[-1].get("nodes", {}) if self._folder.rows else {}
        return str(before.get(str(node), {}).get("name", f"node {node}"))

    def finish(self, began: float, description: str) -> dict[str, Any]:
        """Write the model and the summary. Raise `FedXError` after that if the run has failed."""
        mask = self._strategy.mask or {}
        of_files = {
            "nodata": self._work.settings.data_nodata,
            "stored_size": self._work.data.stored_size,
        }
        failure = {"failure": cause} if (cause := self._diagnose_failure()) else {}
        about = {
            "model": self._work.settings.model_name,
            **self._work.schema.model_dump(exclude={"format_version"}, exclude_none=True),
            **{key: value for key, value in of_files.items() if value is not None},
            "kept_units": {name: kept.nonzero()[0].tolist() for name, kept in mask.items()},
            **failure,
        }
        summary = {
            "model_sha256": self._folder.save_model(self._strategy.snapshot.tensors, about),
            **self._work.final_scores(to_state_dict(self._strategy.snapshot.tensors)),
            **self._sizes(),
            **self._strategy.findings(self._judge),
            "rounds_trained": len(self._strategy.trained_rounds),
            "replies_left_out": sum(len(row["left_out"]) for row in self._folder.rows),
            "seconds": round(time.monotonic() - began, 2),
            "cut": self._strategy.verdict,
            "data": description,
            "hardware": str(self._work.hardware),
            **failure,
        }
        self._folder.save_summary(summary)
        if cause:
            raise FedXError(cause)
        return summary

    def _diagnose_failure(self) -> str | None:
        """Return why the final model is useless, if it is at chance or has diverged."""
        work, rows = self._work, self._folder.rows
        held_out = np.concatenate([work.validation, work.data.splits["test"]])
        sample = held_out[spread(len(held_out), _DIAGNOSIS_IMAGE_COUNT)]
        model = work.model_with(to_state_dict(self._strategy.snapshot.tensors))
        key = "val_map_micro" if work.data.multi_label else "val_accuracy"
        # What pruning costs is not divergence.
        scores = {r["round"]: r[key] for r in rows if r["params_kept"] == rows[-1]["params_kept"]}
        cause = diagnose_predictions(*work.answers(model, work.data, sample))
        if not cause and len(work.validation) >= MIN_IMAGE_COUNT:
            cause = diagnose_collapse(scores)
        return cause and f"{cause} Check train.lr, num-server-rounds and the labels."

    def _sizes(self) -> dict[str, int]:
        kept = self._strategy.kept_sizes
        return {
            **asdict(self._strategy.traffic),
            "params_dense": sum(value.numel() for value in self._parameters.values()),
            "params_kept": sum(kept[key] for key in self._parameters),
        }

    def _judge(self, clients: list[int], model_of: Callable[[int], Tensors]) -> dict[str, float]:
        known = [client for client in clients if client < self._work.settings.clients]
        return personal_scores(self._work, known, model_of)
