"""Runs a cell in a process of its own, so that a crash or a full device ends only that cell."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trainer.benchmark import cells
from trainer.config import Config, operative
from trainer.errors import UsageError
from trainer.records.benchmark import Cell, Method, Result
from trainer.runtime import machine, process
from trainer.runtime.cluster import Cluster, loopback_cluster


@dataclasses.dataclass(frozen=True)
class Task:
    config: Config
    cell: Cell
    method: Method
    seconds: float | None = None
    """If set, the method is shortened to about this long."""
    recipe_batch: bool = False
    """Whether to lay out the recipe's batch as `train` would, in place of the cell's."""
    deadline_seconds: float | None = None


def run_cell(task: Task, cluster: Cluster) -> tuple[Result, dict[str, Any]]:
    """Returns the result, and all else that the process found out, such as the hardware."""
    cell = task.cell
    try:
        environments = _environments(cell, cluster)
        config = cells.configure(task.config, cell, max(cluster.size, len(environments)))
    except UsageError as error:
        return Result.for_cell(cell, status="unsupported", reason=str(error)), {}

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        files = [Path(scratch, str(number)) for number in range(len(environments))]
        children = [
            _start(dataclasses.replace(task, config=config), environment, file, stack)
            for environment, file in zip(environments, files, strict=True)
        ]
        try:
            codes = [child.wait(task.deadline_seconds) for child in children]
        except subprocess.TimeoutExpired:
            return Result.for_cell(cell, status="failed", reason="It ran out of time."), {}
        if -signal.SIGKILL in codes:
            reason = "The system killed the process, as it does when memory runs out."
            return Result.for_cell(cell, status="out_of_memory", reason=reason), {}
        if not files[0].exists():
            log = files[0].with_suffix(".log").read_text(errors="replace")
            last = log.strip().splitlines()[-2:]
            reason = f"The process ended with code {codes[0]}. {' '.join(last)}"
            return Result.for_cell(cell, status="failed", reason=reason), {}
        found = json.loads(files[0].read_text())
    return Result.for_cell(cell, **found), found


def _start(
    task: Task, environment: dict[str, str], output: Path, stack: contextlib.ExitStack
) -> subprocess.Popen[str]:
    log = stack.enter_context(open(output.with_suffix(".log"), "w"))  # noqa: SIM115
    child = subprocess.Popen(
        [sys.executable, "-m", "trainer.benchmark.cell_process"],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=process.child_environment() | environment,
        text=True,
        start_new_session=True,
    )
    stack.enter_context(child)
    stack.callback(child.kill)
    message = {
        "gin": operative.to_gin(task.config, with_callbacks=False),
        "cell": task.cell.to_json(),
        "method": task.method.to_json(),
        "seconds": task.seconds,
        "recipe_batch": task.recipe_batch,
        "timeout": task.config.runtime.worker_timeout_seconds,
        "output": str(output),
    }
    print(json.dumps(message), file=child.stdin, flush=True)
    return child


def _environments(cell: Cell, cluster: Cluster) -> list[dict[str, str]]:
    """Returns one for each process. With no cluster, `multi_worker` runs a worker a device."""
    if cell.devices != "auto" and cell.devices % cluster.size:
        raise UsageError(f"{cell.devices} devices do not divide among {cluster.size} workers.")
    if cell.update != "multi_worker" or cluster.addresses:
        return [cluster.environment]
    gpus = machine.gpu_ids()
    count = (len(gpus) or 2) if cell.devices == "auto" else cell.devices
    if gpus and count > len(gpus):
        raise UsageError(
            f"This machine has {len(gpus)} GPUs. Set TF_CONFIG to use several machines."
        )
    return [
        environment | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {})
        for index, environment in enumerate(loopback_cluster(count))
    ]
