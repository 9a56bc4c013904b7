"""`tune`: tries one setting at a time, and keeps a change only if it beats the noise."""

from __future__ import annotations

import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from trainer import storage
from trainer.benchmark import cells, sweep
from trainer.benchmark.runner import Task, run_cell
from trainer.config import Benchmark, Config
from trainer.errors import TrainerError, UsageError
from trainer.monitor import Monitor
from trainer.records.benchmark import Result
from trainer.runs.starting_point import for_timing
from trainer.runtime import machine
from trainer.runtime.choices import GPU_THREADS, gpu_threads
from trainer.runtime.cluster import read_cluster
from trainer.runtime.peers import Peers

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.02
_ACCUMULATION = "Runtime.accumulation_steps"
_FUSED = "Runtime.fused_layers"
_LONGEST_LOOP_SECONDS = 6  # A run must still stop within 10 s of a signal.
_OTHER_PLACE = {"host": "device", "device": "host"}
_HEADING = "# Written by `resnet-trainer tune`"


@dataclasses.dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    result: Result
    accumulation_steps: int | None
    seconds: float

    @property
    def rate(self) -> float:
        return self.result.images_per_second or 0

    @property
    def error(self) -> float:
        """The standard error, as a share of the rate."""
        runs = len(self.result.run_seconds)
        return (self.result.stdev or 0) / self.rate / math.sqrt(runs) if runs else 0


Measure = Callable[[dict[str, Any], float], Trial]
"""Times these settings, or gives up after that many seconds."""


class Search:
    def __init__(self, config: Config, measure: Measure, seconds: float) -> None:
        self._config, self._measure, self._left = config, measure, seconds
        self.trials: list[Trial] = []
        self.untried: list[dict[str, Any]] = []

    def run(self) -> dict[str, Any]:
        baseline = self._first_that_fits()
        # Processes differ by more than the runs within one, so the baseline is timed twice.
        again = self._try_if_time(baseline.settings, baseline, reserve=0)
        baselines = [baseline, again] if again else [baseline]
        drift = abs(baselines[-1].rate / baseline.rate - 1)
        best, noise = max(baselines, key=lambda trial: trial.rate), max(drift, _LEAST_GAIN)
        for change in self._candidate_changes(baseline):
            trial = self._try_if_time(best.settings | change, baseline, reserve=2)
            if trial is None:
                self.untried.append(change)
            elif trial.rate / best.rate - 1 > max(noise, 2 * math.hypot(trial.error, best.error)):
                best = trial

        before = after = statistics.mean(trial.rate for trial in baselines if trial.rate)
        settings = baseline.settings
        if best.settings != baseline.settings:
            # The best of several tries is partly luck, so the gain is measured afresh.
            old, new = (self._try(trial.settings, self._left) for trial in (baseline, best))
            noise = max(noise, 2 * math.hypot(old.error, new.error))
            if old.rate and new.rate / old.rate - 1 > noise:
                before, after, settings = old.rate, new.rate, best.settings
        fitted = [trial.result.batch_size for trial in self.trials if trial.rate]
        return {
            "bindings": settings,
            "images_per_second_before": before,
            "images_per_second": after,
            "gain": after / before - 1,
            "noise": noise,
            "largest_batch_that_fitted": max(fitted),
            "trials": [{"bindings": t.settings, **t.result.to_json()} for t in self.trials],
            "untried": self.untried,
        }

    def _try(self, settings: dict[str, Any], limit: float) -> Trial:
        trial = self._measure(settings, max(min(limit, self._left), 1))
        self._left -= trial.seconds
        self.trials.append(trial)
        log.info("%s: %s", _one_line(settings) or "As configured", sweep.outcome(trial.result))
        return trial

    def _try_if_time(self, settings: dict[str, Any], like: Trial, reserve: int) -> Trial | None:
        """Runs a trial, unless that would leave no time for `reserve` more as long as `like`."""
        spare = self._left - reserve * like.seconds * 1.2
        return self._try(settings, min(spare, 4 * like.seconds)) if spare > like.seconds else None

    def _first_that_fits(self) -> Trial:
        trial = self._try({}, self._left)
        while trial.result.status == "out_of_memory" and (more := self._accumulations(trial, True)):
            trial = self._try({_ACCUMULATION: more[0]}, self._left)
        if not trial.rate:
            kind = UsageError if trial.result.status == "unsupported" else TrainerError
            more_time = " Raise --minutes." if self._left <= 0 else ""
            raise kind(f"Cannot time the run as configured: {trial.result.reason}{more_time}")
        return trial

    def _accumulations(self, trial: Trial, more: bool) -> list[int]:
        """Lists the other accumulation steps that divide the same batch, nearest first."""
        now, batch = trial.accumulation_steps, trial.result.batch_size
        if now is None or batch == "auto":
            return []
        others = range(now + 1, now * batch + 1) if more else range(now - 1, 0, -1)
        return [steps for steps in others if now * batch % steps == 0]

    def _candidate_changes(self, baseline: Trial) -> Iterator[dict[str, Any]]:
        result, cores = baseline.result, machine.cpu_count()
        step_seconds = self._config.recipe.batch_size / baseline.rate
        devices: list[dict[str, Any]] = []
        # A device refuses a batch that is too large; a host would be killed for it.
        if not baseline.settings and (result.peak_device_bytes or self._host_has_room(result)):
            for steps in self._accumulations(baseline, more=False)[:3]:
                devices.append({_ACCUMULATION: steps})
        may_fuse = result.xla and self._config.model.can_fuse
        if may_fuse:
            devices.append({_FUSED: not result.fused_layers})
        if result.strategy not in ("tpu", "central_storage"):
            unfuse = may_fuse or self._config.runtime.fused_layers is True
            devices.append({"Runtime.xla": not result.xla} | ({_FUSED: False} if unfuse else {}))
        if result.peak_device_bytes and result.strategy != "tpu":
            private = gpu_threads(
                self._config.runtime, int(result.devices) // (result.workers or 1)
            )
            devices.append({"Runtime.gpu_threads": None if private else GPU_THREADS})
        if result.peak_device_bytes or result.strategy == "tpu":
            devices.append({"Runtime.resize_on": _OTHER_PLACE[result.resize_on or "host"]})
            if self._config.model.is_resnet:
                devices.append({"Runtime.space_to_depth": not self._config.runtime.space_to_depth})
        if (steps := int(_LONGEST_LOOP_SECONDS / step_seconds)) > 1:
            devices.append({"Runtime.steps_per_loop": steps})
        inputs: list[dict[str, Any]] = [
            {"Input.threads": cores},
            {"Input.read_parallelism": 4 * cores},
            {"Input.prefetch": 4 * int(result.devices)},
            *([{"Input.threads": cores * 3 // 4}] if cores > 1 else []),
        ]
        starved = (result.input_wait_share or 0) > 0.05
        for change in inputs + devices if starved else devices + inputs:
            too_large = (t for t in self.trials if t.result.status == "out_of_memory")
            if not (_ACCUMULATION in change and any(too_large)):
                yield change

    def _host_has_room(self, result: Result) -> bool:
        return 4 * (result.peak_host_bytes or 0) < machine.memory_bytes()


def tune(config: Config, output: str, minutes: float, monitor: Monitor) -> dict[str, Any]:
    config = for_timing(config)
    [cell] = cells.expand(dataclasses.replace(config, benchmark=Benchmark(data=("real",))))
    sweep.check_data(config, [cell], monitor)
    output = storage.absolute(output)
    storage.check_writable(output)
    if storage.store_for(output).exists(output) and not storage.read_bytes(output).startswith(
        _HEADING.encode()
    ):
        raise UsageError(f"{output} exists, and `tune` did not write it. Choose another --output.")
    method = sweep.timing_method(config)
    peers = Peers(read_cluster(), config.runtime.worker_timeout_seconds)

    def measure(settings: dict[str, Any], limit: float) -> Trial:
        started, tried = time.monotonic(), config.updated(settings)
        axes = {"input_threads": tried.input.threads, "fused_layers": tried.runtime.fused_layers}
        task = Task(tried, cell.model_copy(update=axes), method, minutes * 60 / 50, True, limit)
        result, found = run_cell(task, peers.cluster)
        seconds = time.monotonic() - started
        # The chief's figures steer every worker's search.
        shared = peers.exchange([result.to_json(), found.get("accumulation_steps"), seconds])[0]
        return Trial(settings, Result(**shared[0]), shared[1], shared[2])

    with peers.joined(monitor.abort):
        found = Search(config, measure, minutes * 60).run()
    if peers.is_chief:
        storage.store_for(output).write(output, overlay(found).encode())
    return {"output": output, **found}


def overlay(found: dict[str, Any]) -> str:
    speed = f"{found['images_per_second']:,.1f} images/s"
    lines = [f"{_HEADING} on {machine.cpu_count()} cores of {machine.cpu_name()}."]
    if found["gain"]:
        lines.append(
            f"# Measured gain: {found['gain']:+.1%}, from {found['images_per_second_before']:,.1f} "
            f"to {speed} (noise {found['noise']:.1%})."
        )
    else:
        lines.append(f"# No gain on {speed} was larger than the noise of {found['noise']:.1%}.")
    lines.append(f"# Largest batch that fitted a device: {found['largest_batch_that_fitted']}.")
    if found["untried"]:
        lines.append(f"# No time was left for: {'; '.join(map(_one_line, found['untried']))}.")
    return "\n".join([*lines, *(f"{key} = {v!r}" for key, v in found["bindings"].items())]) + "\n"


def _one_line(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in settings.items())
