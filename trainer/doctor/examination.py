"""Runs every check, and goes on after a failure so that one visit finds them all."""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from subprocess import PIPE

from trainer import storage
from trainer.config import Config, Input, Runtime, operative
from trainer.datasets import listing
from trainer.datasets.source import SPLITS, Request
from trainer.doctor.probe import SECONDS_FOR_TIMING, seconds_allowed
from trainer.errors import TrainerError, UsageError
from trainer.models.footprint import count_footprint
from trainer.monitor import Monitor
from trainer.planning.plan import checkpoint_copies
from trainer.runs.starting_point import for_timing
from trainer.runtime import health, network, process
from trainer.runtime.cluster import Cluster, read_cluster
from trainer.runtime.health import Check
from trainer.runtime.peers import Peers
from trainer.training.job import find_data

_PEER_SECONDS = 15


def examine(config: Config, monitor: Monitor) -> list[Check]:
    checks = list(health.libraries(config.runtime.device != "cpu"))
    can_import = all(check.status != "failed" for check in checks)
    peers = _attempt("peers", lambda: _check_peers(monitor))

    def take_weights() -> str:
        """Applies the weights, which decide the network to time and its checkpoints' size."""
        nonlocal config
        config = for_timing(config)
        return f"A {config.model.name}."

    weights = []
    if config.model.weights:  # The workers go on together, however long each one's download takes.
        cluster = read_cluster() if peers.status == "ok" else Cluster()
        with Peers(cluster, _PEER_SECONDS).joined(monitor.abort):
            weights.append(_attempt("weights", take_weights))
    if can_import:
        checks += _check_devices(config, alone=peers.status != "ok")
    checks.append(peers)
    if config.input.data_dir:
        checks.append(_attempt("data", lambda: _check_data(config.input, config.runtime)))
    else:
        checks.append(Check("data", "warning", "Not checked.", "Pass --data_dir."))
    checks += weights
    if config.run.model_dir:
        folder = storage.absolute(config.run.model_dir)
        checks.append(output := _attempt("output", lambda: _check_output(folder)))
        if output.status == "ok" and (can_import or config.model.is_resnet):
            checks.append(_check_free_space(config, folder))
    else:
        checks.append(Check("output", "warning", "Not checked.", "Pass --model_dir."))
    return checks


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", check())
    except TrainerError as error:
        return Check(name, "failed", str(error))
    except OSError as error:
        return Check(
            name, "failed", f"{error.filename}: {error.strerror}.", "Check the access to it."
        )


def _check_peers(monitor: Monitor) -> str:
    cluster = read_cluster()
    if cluster.size == 1:
        return "There is one machine."
    try:
        with Peers(cluster, _PEER_SECONDS).joined(monitor.abort):
            return f"All {cluster.size} workers answered."
    except TrainerError as error:
        raise TrainerError(
            f"{str(error).partition('. ')[0]}. Run `doctor` on all workers at the same time, and "
            f"open the ports in {cluster.source} between them."
        ) from None


def _check_data(options: Input, runtime: Runtime) -> str:
    """Checks the splits and opens one file. `verify` is the command that reads them all."""
    source = find_data(options, runtime)
    if source.memory_mapped:
        source.index(Request(options))
    present = source.split_names | ({"validation"} if options.holdout_fraction else set())
    if lacking := [split for split in SPLITS if split not in present]:
        raise UsageError(
            f"{source.root} has no {lacking[0]} split. Add it, or for class folders set "
            "Input.holdout_fraction."
        )
    folder, store = source.root, storage.store_for(source.root)
    while entries := listing.visible(folder):
        if files := [entry.name for entry in entries if not entry.is_dir]:
            with store.open(storage.join(folder, files[-1])) as file:
                file.read(1)
            if len(files) == len(entries):
                break
        folder = storage.join(folder, [entry.name for entry in entries if entry.is_dir][-1])
    return f"{source.root} is readable ({source.form})."


def _check_output(folder: str) -> str:
    storage.check_writable(storage.join(folder, "summary.json"))
    return f"{folder} is writable."


def _check_free_space(config: Config, folder: str) -> Check:
    # Counting any network but a ResNet builds it, which TensorFlow comments on.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        parameters = count_footprint(config, config.input.num_classes or 1000).parameters
    except TrainerError as error:
        return Check("model", "failed", str(error))
    keep, copies = config.run.keep_checkpoints, checkpoint_copies(config.recipe)
    return health.checkpoint_room(folder, parameters, keep, copies)


def _check_devices(config: Config, alone: bool) -> Iterator[Check]:
    environment = process.child_environment()
    if alone:  # The peers have been reported already.
        environment |= {"TF_CONFIG": "{}"}
        config = config.updated({"Runtime.strategy": "auto"})
    with tempfile.NamedTemporaryFile() as nccl_log:
        environment |= network.nccl_log_environment(nccl_log.name)
        checks, fault = _run_probe(config, environment)
    yield from checks
    if fault and _all_reduce_passed(checks):
        remedy = "Try `benchmark`. Between machines, run it with NCCL_DEBUG=INFO."
        yield Check("gradients", "failed", fault, remedy)
    elif fault:
        yield Check(
            "forward and backward",
            "failed",
            fault,
            "Stop other processes on the devices, check the driver, and use the versions in "
            "requirements/.",
        )


def _run_probe(config: Config, environment: dict[str, str]) -> tuple[list[Check], str | None]:
    """Runs the probe process. Returns its checks, and how it crashed or hung if it did."""
    seconds = seconds_allowed(config)
    gin = operative.to_gin(config, with_callbacks=False).encode()
    command = [sys.executable, "-m", "trainer.doctor.probe"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment) as child:
        try:
            try:
                out, err = child.communicate(gin, seconds)
            except subprocess.TimeoutExpired as timeout:
                if not _all_reduce_passed(_parse_checks(timeout.stdout)):
                    raise
                seconds += SECONDS_FOR_TIMING
                out, err = child.communicate(timeout=SECONDS_FOR_TIMING)
        except subprocess.TimeoutExpired as timeout:
            return _parse_checks(timeout.stdout), f"TensorFlow did not finish in {seconds} s."
        finally:
            child.kill()
    last = " ".join(map(str.strip, err.decode(errors="replace").strip().splitlines()[-3:]))
    fault = f"TensorFlow ended with code {child.returncode}: {last.rstrip('.')}."
    return _parse_checks(out), fault if child.returncode else None


def _parse_checks(out: bytes | None) -> list[Check]:
    lines = (out or b"").splitlines()
    return [Check(**json.loads(line)) for line in lines if line.startswith(b'{"name"')]


def _all_reduce_passed(checks: list[Check]) -> bool:
    return any((check.name, check.status) == ("all-reduce", "ok") for check in checks)
