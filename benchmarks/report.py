"""Merge finished runs into results.csv, then draw the plot and print the tables from that file."""

import csv
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import typer

from benchmarks.cases import CASES

RESULTS = Path(__file__).with_name("results.csv")
PLOT = Path(__file__).parents[1] / "docs" / "accuracy-against-bytes.png"
_KEYS = ("accuracy", "val_accuracy", "bytes_up", "bytes_down", "params_kept")
_TITLES = {"P": "Workload P", "quick": "Quick P: a quarter of the data, 10 rounds"}


@dataclass(frozen=True)
class Result:
    """One case, over its seeds."""

    name: str
    runs: list[dict[str, str]]

    def values(self, key: str) -> list[float]:
        return [float(run[key]) for run in self.runs]

    def mean(self, key: str) -> float:
        return statistics.mean(self.values(key))

    @property
    def sent(self) -> float:
        return self.mean("bytes_up") + self.mean("bytes_down")


def main(runs: Path = Path("runs/benchmarks"), results: Path = RESULTS, plot: Path = PLOT) -> None:
    workloads = merge(runs, results)
    for workload, found in workloads.items():
        print(table(workload, found))
    draw({name: workloads[name] for name in _TITLES if name in workloads}, plot)


def figure(summary: dict[str, float], key: str) -> float:
    """Read a summary. For multi-label data, micro mAP stands in for accuracy."""
    return summary[key if key in summary else key.replace("accuracy", "map_micro")]


def merge(runs: Path, results: Path) -> dict[str, list[Result]]:
    """Lay the runs over the file's rows, and return the results by workload."""
    lines = results.read_text().splitlines() if results.exists() else []
    rows = {(row["case"], row["seed"]): row for row in csv.DictReader(lines)}
    for file in runs.glob("*/*/seed*/summary.json"):
        case, seed = file.parents[1].relative_to(runs).as_posix(), file.parent.name[4:]
        summary = json.loads(file.read_text())
        rows[case, seed] = {"case": case, "seed": seed} | {
            key: str(round(figure(summary, key), 5)) for key in _KEYS
        }
    with results.open("w", newline="") as out:
        writer = csv.DictWriter(out, ["case", "seed", *_KEYS], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))
    workloads = defaultdict(list)
    for name in CASES:
        if found := [row for (case, _), row in sorted(rows.items()) if case == name]:
            workloads[name.partition("/")[0]].append(Result(name, found))
    return workloads


def table(workload: str, results: list[Result]) -> str:
    dense = {result.name: result.sent for result in results}.get(f"{workload}/fedavg")
    score = "micro mAP" if workload == "M" else "accuracy"
    lines = [f"| Case | Test {score} | Validation | Parameters | Bytes | Fewer |", "|---" * 6 + "|"]
    for result in results:
        scores = [100 * value for value in result.values("accuracy")]
        spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
        fewer = f"{dense / result.sent:,.0f}x" if dense and result.sent else ""
        lines.append(
            f"| `{result.name}` | {statistics.mean(scores):.2f}{spread} "
            f"| {100 * result.mean('val_accuracy'):.2f} | {result.mean('params_kept') / 1e6:.2f} M "
            f"| {result.sent / 1e6:,.1f} MB | {fewer} |"
        )
    return "\n".join(lines) + "\n"


def draw(workloads: dict[str, list[Result]], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    methods = list(dict.fromkeys(case.method for case in CASES.values()))
    figure = Figure(figsize=(12, 5), layout="constrained")
    lines = {}
    for number, (workload, results) in enumerate(workloads.items(), start=1):
        axes = figure.add_subplot(1, len(workloads), number, xscale="log", title=_TITLES[workload])
        axes.set(xlabel="Total bytes, up and down (MB)", ylabel="Test accuracy (%)")
        axes.grid(alpha=0.3)
        for index, method in enumerate(methods):
            points = [
                (result.sent / 1e6, 100 * result.mean("accuracy"))
                for result in results
                if CASES[result.name].method == method
            ]
            style = {"color": colormaps["tab20"](2 * index % 20 + index // 10), "label": method}
            if points and points[0][0] == 0:
                lines[method] = axes.axhline(points[0][1], linestyle=":", **style)
            elif points:
                marker = "osD^vPX<>ph*"[index % 12]
                lines[method] = axes.scatter(*zip(*points, strict=True), marker=marker, **style)
    figure.legend(handles=[lines[m] for m in methods if m in lines], loc="outside right center")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    typer.run(main)
