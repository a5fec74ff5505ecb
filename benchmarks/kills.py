"""Kill `fedx run` with SIGKILL at random moments and during the cut, and resume it each time."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import typer

PATIENCE = 600


def command(out: Path, rounds: int) -> list[str]:
    settings = [f"num-server-rounds={rounds}", "data.fraction=0.2", "prune.rate=0.5"]
    options = [f"--set={setting}" for setting in [*settings, "prune.repair=true"]]
    return [
        str(Path(sys.executable).with_name("fedx")),
        "run",
        *options,
        f"--out={out}",
        "--resume",
    ]


class Attempt:
    """One start of the run, followed through the lines that it adds to the log."""

    def __init__(self, out: Path, rounds: int) -> None:
        self._file = out / "flower.log"
        self._skip = self._file.stat().st_size if self._file.exists() else 0
        self.process = subprocess.Popen(command(out, rounds), stdout=subprocess.DEVNULL)

    def log(self) -> str:
        return self._file.read_bytes()[self._skip :].decode() if self._file.exists() else ""

    def resumed_after(self) -> int:
        return int(found[1]) if (found := re.search(r"on after round (\d+)", self.log())) else 0

    def round(self) -> int:
        """The round in progress."""
        return max(map(int, re.findall(r"\[ROUND (\d+)/", self.log())), default=0)

    def is_aggregating(self, number: int) -> bool:
        return "aggregate_train" in self.log().partition(f"[ROUND {number}/")[2]

    def wait_until(self, is_due: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not is_due():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The run ended or hung before it could be killed.")
            time.sleep(0.005)


def kill_and_resume(out: Path, rounds: int, kills: int, seed: int) -> list[int]:
    """Return how many finished rounds each kill cost."""
    rng, cut = random.Random(seed), rounds // 2
    others = [number for number in range(1, rounds - 2) if not cut - 3 < number <= cut]
    losses, attempt = [], Attempt(out, rounds)
    try:
        for due in sorted([cut, *rng.sample(others, kills - 1)]):
            if due == cut:
                attempt.wait_until(lambda now=attempt: now.is_aggregating(cut))
            else:
                attempt.wait_until(lambda now=attempt, due=due: now.round() >= due)
                time.sleep(rng.uniform(0, 0.5))
            attempt.process.kill()
            attempt.process.wait()
            reached = max(attempt.round(), attempt.resumed_after() + 1)
            if due == cut and "After round" in attempt.log():
                raise RuntimeError("The cut was over before the kill.")
            attempt = Attempt(out, rounds)
            attempt.wait_until(attempt.round)
            losses.append(max(0, reached - 1 - attempt.resumed_after()))
            when = " during the cut" * (due == cut)
            print(f"Killed in round {reached}{when}; went on after {attempt.resumed_after()}")
        if attempt.process.wait(PATIENCE):
            raise RuntimeError("The last resumed run failed.")
    finally:
        attempt.process.kill()
    return losses


def main(kills: int = 10, rounds: int = 30, seed: int = 0) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        losses = kill_and_resume(killed, rounds, kills, seed)
        subprocess.run(command(unbroken, rounds), stdout=subprocess.DEVNULL, check=True)
        first, second = (json.loads((f / "summary.json").read_text()) for f in (killed, unbroken))
    is_same = first["model_sha256"] == second["model_sha256"]
    print(f"Finished rounds lost: {sum(losses)}. The same model as an unbroken run: {is_same}")
    raise typer.Exit(int(any(losses) or not is_same))


if __name__ == "__main__":
    typer.run(main)
