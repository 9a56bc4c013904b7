"""The checks that need TensorFlow, in a process of their own, which may crash or hang."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from trainer.config import Config, resolution
from trainer.errors import TrainerError
from trainer.monitor import Monitor
from trainer.runtime import amx, health, machine, process
from trainer.runtime.cluster import read_cluster
from trainer.runtime.health import Check
from trainer.runtime.imports import failed_import_explained
from trainer.runtime.peers import Peers

SECONDS_FOR_TIMING = 600
"""The extra time for compiling and timing the model, once the devices have passed their checks."""


def seconds_allowed(config: Config) -> int:
    """Returns the time limit. Each GPU is opened and compiled for in turn; a TPU starts slowly."""
    on_tpu = process.tpu_name(config.runtime.tpu) or machine.has_tpu_chips()
    return 180 if on_tpu else 40 + 20 * len(machine.gpu_ids())


def _checks(config: Config, peers: Peers) -> Iterator[Check]:
    import tensorflow as tf

    from trainer.doctor import gradients
    from trainer.runtime.devices import open_devices
    from trainer.training.programs import compiled

    devices = open_devices(config, peers, amx.obstacle())
    hardware, choices = devices.hardware, devices.choices
    found = f"{choices.replicas} × {hardware.name} ({hardware.kind.upper()}), {choices.strategy}."
    yield Check("devices", "ok", found)
    bfloat16 = ""
    if capability := hardware.compute_capability:
        bfloat16 = f"; bfloat16 is {'not ' if capability < (8, 0) else ''}supported"
    yield Check("precision", "ok", f"{choices.precision}{bfloat16}.")
    yield from health.host(devices.gpus)

    dtype = choices.precision.removeprefix("mixed_")

    def gradient(pixel: tf.Tensor) -> tf.Tensor:
        images, kernel = tf.fill([2, 4, 4, 8], tf.cast(pixel, dtype)), tf.ones([3, 3, 8, 8], dtype)
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            loss = tf.reduce_sum(tf.cast(tf.nn.conv2d(images, kernel, 1, "VALID"), tf.float32) ** 2)
        return tf.reduce_mean(tf.cast(tape.gradient(loss, kernel), tf.float32))

    def on_replica(pixel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        replica = tf.distribute.get_replica_context()
        number = tf.cast(replica.replica_id_in_sync_group + 1, tf.float32)
        return backward(pixel), replica.all_reduce("SUM", number, devices.communication)

    backward, strategy = compiled(gradient, devices), devices.strategy

    # A TPU's program is named after the function, and "<lambda>" is not a valid name.
    @tf.function
    def on_all(pixel: tf.Tensor) -> Any:
        return strategy.run(on_replica, (pixel,))

    outputs = on_all(tf.constant(0.5))
    means, totals = ([float(v) for v in strategy.experimental_local_results(o)] for o in outputs)
    # Every output is 72 × 0.5, and each weight meets 8 of them: 8 × 2 × 36 × 0.5.
    total = choices.replicas * (choices.replicas + 1) / 2
    # cuDNN may convolve through a transform, which rounds even these numbers.
    for name, values, expected, tolerance in (
        ("forward and backward", means, 288, 0.02),
        ("all-reduce", totals, total, 0),
    ):
        if all(math.isclose(value, expected, rel_tol=tolerance) for value in values):
            yield Check(name, "ok", f"Right on {len(values)} of {len(values)} devices.")
        else:
            detail = f"The devices gave {values}, not {expected}."
            yield Check(name, "failed", detail, "The hardware is faulty. Use another machine.")
    if gradients.should_check(devices):
        yield gradients.check(config, devices, peers)


def main() -> None:
    config = resolution.load([], [sys.stdin.read()])
    process.prepare_process(config.runtime.tpu)
    peers = Peers(read_cluster(), timeout=seconds_allowed(config) / 2)
    stage = "devices"

    def send(check: Check) -> None:
        print(json.dumps(dataclasses.asdict(check)), flush=True)

    try:
        with peers.joined(Monitor().abort), failed_import_explained():
            for check in _checks(config, peers):
                send(check)
                stage = "gradients" if check.name == "all-reduce" else stage
    except TrainerError as error:
        send(Check(stage, "failed", str(error)))
    os._exit(0)


if __name__ == "__main__":
    main()
