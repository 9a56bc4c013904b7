"""The process that runs one cell. It reads its task from standard input and writes one file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import threading
from typing import Any

from trainer.benchmark import stand_in_images
from trainer.config import Config, resolution
from trainer.datasets.cache import IndexCache
from trainer.datasets.discovery import open_images
from trainer.datasets.source import Request
from trainer.datasets.split import Split
from trainer.errors import OutOfMemory, TrainerError, UsageError
from trainer.monitor import Monitor
from trainer.planning.memory import largest_micro_batch
from trainer.planning.plan import BatchLayout, plan_batch, race_is_due
from trainer.planning.schedule import Schedule
from trainer.records.benchmark import Cell, Method
from trainer.runs.teacher import find_teacher
from trainer.runtime import amx, process
from trainer.runtime.cluster import read_cluster
from trainer.runtime.imports import failed_import_explained
from trainer.runtime.peers import Peers
from trainer.training.job import find_data, name_read_faults

_USUAL_BATCH = {"cpu": 16, "gpu": 256, "tpu": 128}


def _split(
    config: Config, cell: Cell, peers: Peers, output: str, stack: contextlib.ExitStack
) -> tuple[Split | None, int]:
    if cell.data == "synthetic":
        return None, 1000
    if config.input.data_dir is None:
        return stand_in_images.generate(tempfile.mkdtemp(dir=os.path.dirname(output))), 1000
    images = open_images(find_data(config.input, config.runtime), Request(config.input, ("train",)))

    def abort(error: TrainerError) -> None:
        peers.announce(error)
        Monitor().abort(error)

    stack.enter_context(name_read_faults(images, abort))
    return images.splits["train"], max(len(images.outputs), 1000)


def _run(
    task: dict[str, Any], peers: Peers, found: dict[str, Any], stack: contextlib.ExitStack
) -> None:
    """Fills in `found` as it goes, so that a failure still tells how far it got."""
    cell = Cell(**task["cell"])
    config = resolution.load([], [task["gin"]])
    process.prepare_process(config.runtime.tpu)
    from trainer.benchmark.timing import CellTimer
    from trainer.models.footprint import count_footprint
    from trainer.runtime.devices import open_devices
    from trainer.training import race

    devices = open_devices(config, peers, amx.obstacle())
    choices = devices.choices
    found |= {
        "hardware": devices.describe(),
        "precision": choices.precision,
        "devices": choices.replicas,
        "workers": choices.workers,
        "strategy": choices.strategy,
        "xla": choices.xla,
        "resize_on": choices.resize_on,
        "image_size": config.input.image_size,
        "generated_images": cell.data != "synthetic" and config.input.data_dir is None,
    }
    split, num_classes = _split(config, cell, peers, task["output"], stack)
    teacher = find_teacher(config)
    teacher = teacher.for_timing(num_classes) if teacher else None
    taught = teacher.footprint if teacher else None

    def lay_out() -> BatchLayout:
        if task["recipe_batch"]:
            layout = plan_batch(config, devices, count_footprint(config, num_classes, taught))
            found["accumulation_steps"] = layout.accumulation_steps
            # More micro-batches would only repeat the second.
            return dataclasses.replace(layout, accumulation_steps=min(layout.accumulation_steps, 2))
        if cell.batch_size != "auto":
            return BatchLayout(choices.replicas, 1, cell.batch_size)
        most = largest_micro_batch(
            count_footprint(config, num_classes, taught), devices, config.input, config.recipe
        )
        batch = min(_USUAL_BATCH[devices.hardware.kind], 1 << most.bit_length() - 1)
        return BatchLayout(choices.replicas, 1, min(peers.exchange(batch)))

    if cell.data != "input_only" and race_is_due(config, choices):
        devices = race.choose_layers(config, devices, peers, lay_out().replica_batch, IndexCache())
    found["fused_layers"] = devices.choices.fused_layers and config.model.can_fuse
    layout = lay_out()
    found["batch_size"] = layout.replica_batch
    config = config.updated({"Recipe.batch_size": layout.global_batch})
    if split:
        Schedule.for_data(config.recipe, split.images)

    found["status"] = "failed"
    timer = CellTimer(config, cell, devices, layout, peers, split, num_classes, teacher)
    found |= timer.measure(Method(**task["method"]), task["seconds"]) | {"status": "ok"}
    found["method"] = found["method"].to_json()


def main() -> None:
    task = json.loads(sys.stdin.readline())
    # The parent holds the pipe open, so this ends with it even if it is killed.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    process.prepare_process()
    peers = Peers(read_cluster(), task["timeout"])
    found: dict[str, Any] = {"status": "unsupported"}
    try:
        with (
            peers.joined(Monitor().abort),
            failed_import_explained(),
            contextlib.ExitStack() as stack,
        ):
            _run(task, peers, found, stack)
    except Exception as error:
        if isinstance(error, OutOfMemory):
            found["status"] = "out_of_memory"
        elif not isinstance(error, UsageError):
            found["status"] = "failed"
        lines = str(error).strip().splitlines() or [type(error).__name__]
        found["reason"] = str(error) if isinstance(error, TrainerError) else " ".join(lines[-3:])
    with open(task["output"], "w") as file:
        json.dump(found, file)
    os._exit(0)


if __name__ == "__main__":
    main()
