"""`benchmark`: runs the cells one by one, and keeps the file up to date so that it can resume."""

from __future__ import annotations

import datetime
import logging
from typing import Any

from trainer import storage
from trainer.benchmark import cells
from trainer.benchmark.runner import Task, run_cell
from trainer.benchmark.verdict import input_advice, verdict
from trainer.config import Config, operative
from trainer.datasets.discovery import open_images
from trainer.datasets.image_set import ImageSet
from trainer.datasets.source import Request
from trainer.errors import UsageError, abridge
from trainer.monitor import Monitor
from trainer.records.benchmark import BenchmarkFile, Cell, Method, Result
from trainer.runs.starting_point import for_timing
from trainer.runtime import machine
from trainer.runtime.cluster import read_cluster
from trainer.runtime.peers import Peers
from trainer.training.job import find_data

log = logging.getLogger(__name__)

_QUICK_SECONDS_IN_ALL = 45


def benchmark(given: Config, output: str | None, monitor: Monitor) -> BenchmarkFile:
    asked = any(key.startswith("Benchmark.") for key in given.bound)
    config = for_timing(given)
    wanted, options = cells.expand(config), config.benchmark
    advice = input_advice(check_data(config, wanted, monitor), config.input, config.runtime.tpu)
    method = timing_method(config)
    seconds = options.seconds_per_cell
    if seconds == "auto":
        seconds = None if asked else _QUICK_SECONDS_IN_ALL / len(wanted)

    peers = Peers(read_cluster(), config.runtime.worker_timeout_seconds)
    with peers.joined(monitor.abort):
        facts = operative.shared_settings(config) | {"the sweep": repr(options)}
        peers.require_same(facts, "Give all the same configuration.")
        output = storage.absolute(output) if output and peers.is_chief else None
        file = _open_file(config, method, peers.cluster.size, output)
        with monitor.task("Benchmarking", len(wanted)) as update:
            for number, cell in enumerate(wanted):
                update(number, str(cell))
                done = any(r.cell == cell and r.status != "failed" for r in file.results)
                if peers.exchange(done)[0]:
                    log.info("%s: already measured", cell)
                else:
                    result, found = run_cell(Task(config, cell, method, seconds), peers.cluster)
                    log.info("%s: %s", cell, outcome(result))
                    file.results = [*(r for r in file.results if r.cell != cell), result]
                    file.hardware = found.get("hardware") or file.hardware
                file.verdict = verdict(file.results, machine.cpu_count(), advice)
                if output:
                    file.write(output)
        return BenchmarkFile(**peers.exchange(file.to_json())[0])


def timing_method(config: Config) -> Method:
    options = config.benchmark
    return Method(warmup_steps=options.warmup_steps, steps=options.steps, runs=options.runs)


def outcome(result: Result) -> str:
    if result.status != "ok":
        return f"{result.status.replace('_', ' ')}. {result.reason}"
    return f"{result.images_per_second:,.1f} ± {result.stdev:,.1f} images/s"


def check_data(config: Config, wanted: list[Cell], monitor: Monitor) -> ImageSet | None:
    if config.input.data_dir is not None:
        return open_images(
            find_data(config.input, config.runtime),
            Request(config.input, ("train",), monitor=monitor),
        )
    if any(cell.data == "real" for cell in wanted):
        raise UsageError("Timing real data needs a data set. Pass --data_dir.")
    return None


def _open_file(config: Config, method: Method, workers: int, output: str | None) -> BenchmarkFile:
    """Starts a benchmark file, or continues the one at `output` if its settings are the same."""
    settings: dict[str, Any] = operative.to_json(config) | {
        **{f"Benchmark.{name}": value for name, value in method.to_json().items()},
        "machine": f"{workers} × {machine.cpu_count()} cores of {machine.cpu_name()}",
        "GPU memory": machine.gpu_memory_bytes(),
    }
    price = settings.pop("Runtime.price_per_hour")
    file = BenchmarkFile(
        started_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        hardware={},
        versions=machine.library_versions(),
        settings=settings,
        price_per_hour=price,
        results=[],
    )
    if output is None:
        return file
    storage.check_writable(output)
    earlier = BenchmarkFile.read_if_present(output)
    if earlier is None:
        return file
    before, now = earlier.settings | earlier.versions, file.settings | file.versions
    if changed := [f"{k} was {before[k]!r}" for k in now if before.get(k, now[k]) != now[k]]:
        raise UsageError(
            f"{output} holds a benchmark that this one cannot continue: {abridge(changed)}. "
            "Choose another --output."
        )
    earlier.price_per_hour = price
    return earlier
