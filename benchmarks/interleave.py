"""Takes turns between the sides, since a machine's speed drifts more than they differ."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

Measure = Callable[[], dict[str, float]]

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = str(ROOT / ".venv-peers/bin/python")


def compare(sides: dict[str, Measure], rounds: int) -> None:
    """Prints each side's medians, and its median ratio to the first side with the range."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            results[name].append(measure())
    reference = next(iter(results.values()))
    for name, measured in results.items():
        cells = []
        for key in measured[0]:
            values = [result[key] for result in measured]
            cell = f"{statistics.median(values):,.2f} {key}"
            if len(sides) > 1 and key in reference[0]:
                values = [mine / other[key] for mine, other in zip(values, reference, strict=True)]
                cell += f", {statistics.median(values):.2f}×"
            cells.append(f"{cell} ({min(values):.2f}–{max(values):.2f})")
        print(f"{name:<44} {' | '.join(cells)}", flush=True)


def start(
    *arguments: object, python: str = sys.executable, core: int | None = None, **environment: str
) -> subprocess.Popen[str]:
    """A Python process that prints its result as JSON."""
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    return subprocess.Popen(
        [*pinned, python, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
        cwd=ROOT,
        text=True,
    )


def result_of(process: subprocess.Popen[str]) -> dict:
    output, log = process.communicate()
    if process.returncode:
        sys.exit(f"{process.args} failed:\n{log}")
    return json.loads(output)


def apart(*arguments: object, core: int | None = None, **environment: str) -> dict:
    return result_of(start(*arguments, core=core, **environment))


def peer(script: str, *arguments: object) -> dict:
    """Runs a script of benchmarks/peers/ in the peers' environment."""
    return result_of(start(ROOT / "benchmarks/peers" / script, *arguments, python=PEERS_PYTHON))
