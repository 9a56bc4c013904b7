"""Takes turns between the sides, since a machine's speed drifts more than they differ."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Measure = Callable[[], dict[str, float]]

ROOT = Path(__file__).parents[1]
FLOAT32 = "--gin_param=Runtime.precision=float32"
"""The peers train in it, and on a CPU with AMX our default is bfloat16."""
PEERS_PYTHON = str(ROOT / ".venv-peers/bin/python")


def compare(sides: dict[str, Measure], rounds: int) -> None:
    """For measurements that cannot be cut into short turns."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            results[name].append(measure())
    _report(results)


def take_turns(
    sides: dict[str, list["Player"]],
    columns: Sequence[str],
    rounds: int,
    turns_per_round: int = 1,
    first_over_each: bool = False,
) -> dict[str, list[dict[str, float]]]:
    """A side's processes run together for a few seconds, while all the others are suspended."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    # A suspended process would outlive this one, and keep its memory.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        for players in sides.values():
            for player in players:
                stack.callback(player.process.kill)
        for players in sides.values():
            _end_of_turn(players)
        for _ in range(rounds):
            played: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
            for _ in range(turns_per_round):
                for name, players in sides.items():
                    for player in players:
                        player.resume()
                    played[name].append(_end_of_turn(players))
            for name, turns in played.items():
                figures = turns[-1] | _rates(turns)
                results[name].append({key: figures[key] for key in columns if key in figures})
    _report(results, first_over_each)
    return results


class Player:
    """A process that uses `peers.turns`."""

    def __init__(self, *arguments: object, **options: Any) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = start(*arguments, log=self._log, **options)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `report` says that it has died.
            print(file=self.process.stdin, flush=True)

    def report(self) -> dict[str, float]:
        if not (line := self.process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self.process.args} ended with {self.process.wait()}:\n{self._log.read()}")
        return json.loads(line)


def _end_of_turn(players: list[Player]) -> dict[str, float]:
    """The slowest player's report."""
    reports = [player.report() for player in players]
    for player in players:
        # Or its threads would read ahead in another side's time.
        player.process.send_signal(signal.SIGSTOP)
    return max(reports, key=lambda report: report["seconds"])


def _rates(turns: list[dict[str, float]]) -> dict[str, float]:
    images, wall, cpu = (sum(t[key] for t in turns) for key in ("images", "seconds", "CPU seconds"))
    return {"images/s": images / wall, "images/CPU-s": images / cpu}


def _report(results: dict[str, list[dict[str, float]]], first_over_each: bool = False) -> None:
    """Prints each side's medians, and its median ratio to the first side with the range."""
    power = -1 if first_over_each else 1
    reference = next(iter(results.values()))
    for name, measured in results.items():
        cells = []
        for key in measured[0]:
            values = [result[key] for result in measured]
            cell = f"{statistics.median(values):,.2f} {key}"
            if measured is not reference and key in reference[0]:
                pairs = zip(values, reference, strict=True)
                values = [(value / first[key]) ** power for value, first in pairs]
                cell += f", {statistics.median(values):.2f}×"
            cells.append(f"{cell} ({min(values):.2f}–{max(values):.2f})")
        print(f"{name:<44} {' | '.join(cells)}", flush=True)


def start(
    *arguments: object,
    python: str = sys.executable,
    core: int | None = None,
    log: Any = subprocess.PIPE,
    **environment: str,
) -> subprocess.Popen[str]:
    """A Python process that prints its result as JSON."""
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    return subprocess.Popen(
        [*pinned, python, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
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
