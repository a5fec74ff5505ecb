"""A round and a summary in words, for simulated and deployed runs alike."""

from typing import Any

from rich.filesize import decimal

from fedx_flower.app.report.words import METRICS


def round_lines(row: dict[str, Any], rounds: int, estimate: str = "") -> str:
    lines = [
        f"round {row['round']:>2}/{rounds}  validation {_scores(row, 'val_')}  "
        f"{_traffic(row)}{estimate}",
        *(f"Left out {reason}" for reason in row["left_out"]),
    ]
    if not row["trained"]:
        lines.append(f"Round {row['round']} was NOT TRAINED: too few good replies.")
    return "\n".join(lines)


def summary_lines(summary: dict[str, Any], rounds: int) -> str:
    lines = [
        f"Test {_scores(summary)}; {_traffic(summary)}; "
        f"{_parameters(summary)}; {summary['seconds']:.0f} s"
    ]
    if personal := _scores(summary, "personal_"):
        kept = f"{summary['personal_density']:.1%} of the weights kept"
        lines.append(f"The clients' own models: test {personal}; {kept}")
    if summary["replies_left_out"] or summary["rounds_trained"] < rounds:
        lines.append(
            f"{summary['rounds_trained']} of {rounds} rounds were trained, and "
            f"{summary['replies_left_out']} replies were left out."
        )
    return "\n".join(lines)


def _scores(row: dict[str, Any], prefix: str = "") -> str:
    return ", ".join(
        f"{name} {row[prefix + key]:.2%}" for key, name in METRICS.items() if prefix + key in row
    )


def _traffic(row: dict[str, Any]) -> str:
    sent, dense = row["bytes_up"] + row["bytes_down"], row["bytes_dense"]
    return f"sent {decimal(sent)} against {decimal(dense)} dense ({dense / max(1, sent):.2f}x)"


def _parameters(row: dict[str, Any]) -> str:
    kept, dense = row["params_kept"], row["params_dense"]
    return f"{kept:,} of {dense:,} parameters kept ({kept / dense:.1%})"
