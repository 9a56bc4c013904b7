"""Times the all-reduce of the model's own gradients against the passes that compute them."""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer.config import Config
from trainer.datasets.cache import IndexCache
from trainer.models.footprint import count_footprint
from trainer.monitor import format_bytes
from trainer.planning.plan import BatchLayout, plan_batch, race_is_due
from trainer.planning.schedule import Schedule
from trainer.runtime import network
from trainer.runtime.choices import Choices
from trainer.runtime.devices import Devices
from trainer.runtime.health import Check
from trainer.runtime.peers import Peers
from trainer.training import race
from trainer.training.failures import out_of_memory_explained
from trainer.training.feed import noise
from trainer.training.state import TrainState
from trainer.training.step import TrainStep

_ROUNDS = 3
# A whole micro-batch would take a CPU minutes, and its time grows in step with the images.
_IMAGES_ON_A_CPU = 4
_HIGH_SHARE = 0.25
_TCP = "TCP"
_NCCL_TRANSPORTS = {"P2P": "NVLink or PCIe", "SHM": "shared memory", "NET/Socket": _TCP}


def should_check(devices: Devices) -> bool:
    """Whether gradients cross links that could be set up wrongly, which a TPU's cannot."""
    return devices.choices.replicas > 1 and devices.choices.all_reduce is not None


def check(config: Config, devices: Devices, peers: Peers) -> Check:
    """Times the all-reduce. All workers must call this, and all get the same figures."""
    classes = config.input.num_classes or 1000
    footprint = count_footprint(config, classes)
    if race_is_due(config, devices.choices):
        micro_batch = plan_batch(config, devices, footprint).replica_batch
        devices = race.choose_layers(config, devices, peers, micro_batch, IndexCache())
    layout = plan_batch(config, devices, footprint)
    with out_of_memory_explained(layout):
        size, all_reduce, passes = _measure(config, devices, peers, layout, classes)
    used = links_used(devices.choices)
    everyones = sorted({link for links in peers.exchange(used) for link in links})
    share = all_reduce / (all_reduce + passes)
    detail = (
        f"{format_bytes(size)} take {all_reduce * 1e3:,.1f} ms by {' and '.join(everyones)}, "
        f"which is {share:.1%} of a step of {(all_reduce + passes) * 1e3:,.0f} ms at batch "
        f"{layout.global_batch:,}."
    )
    remedy = remedy_for_tcp(used)
    if share > _HIGH_SHARE and not remedy:
        remedy = "Use a faster link, fewer devices, or a recipe with a larger batch."
    return Check("gradients", "warning" if remedy else "ok", detail, remedy or "")


def _measure(
    config: Config, devices: Devices, peers: Peers, layout: BatchLayout, classes: int
) -> tuple[int, float, float]:
    """Returns one replica's gradient bytes, and a step's seconds of all-reduce and of passes."""
    strategy, images = devices.strategy, layout.replica_batch
    if devices.hardware.kind == "cpu":
        images = min(images, _IMAGES_ON_A_CPU)
    state, schedule = TrainState(config, devices, classes), Schedule(config.recipe, 1)
    step = TrainStep(config, devices, state, BatchLayout(layout.replicas, 1, images), schedule)
    batch = next(noise(config, devices, images, config.input.image_size))

    def all_reduce(packs: list[tf.Tensor]) -> list[tf.Tensor]:
        packs = list(map(tf.identity, packs))  # A function's arguments do not name their device.
        return tf.distribute.get_replica_context().all_reduce("SUM", packs, devices.communication)

    def timed(on_replica: Callable[[Any], list[tf.Tensor]], argument: Any) -> tuple[Any, float]:
        program = tf.function(lambda one: strategy.run(on_replica, (one,)), autograph=False)
        seconds = []
        for _ in range(1 + _ROUNDS):  # The first compiles and connects.
            peers.exchange("ready")
            started = time.perf_counter()
            outputs = program(argument)
            for output in strategy.experimental_local_results(outputs[-1]):
                output[:1].numpy()  # Waits for that device.
            seconds.append(time.perf_counter() - started)
        return outputs, max(peers.exchange(statistics.median(seconds[1:])))

    (*packs, _), passes = timed(step.forward_backward, batch)
    own = strategy.experimental_local_results(packs)[0]
    size = sum(pack.shape.num_elements() * pack.dtype.size for pack in own)
    per_replica = layout.global_batch / layout.replicas
    return size, timed(all_reduce, packs)[1], passes * per_replica / images


def links_used(choices: Choices) -> list[str]:
    """Names the links of this worker's last all-reduce. NCCL tells its choice only to its log."""
    if choices.all_reduce != "nccl":
        return [f"gRPC over {_TCP}" if choices.workers > 1 else "copies between the devices"]
    file = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    log = file.read_text(errors="replace") if file.is_file() else ""
    rdma = " or ".join(sorted(network.rdma_links())) or "RDMA"
    names = _NCCL_TRANSPORTS | {"NET/IB": rdma}
    found = re.findall(r" via (P2P|SHM|NET/[^/\n]+)", log)
    named = {names.get(kind, kind.removeprefix("NET/")) for kind in found}
    return [f"NCCL over {name}" for name in sorted(named) or ["a link that its log does not name"]]


def remedy_for_tcp(used: list[str]) -> str | None:
    """Returns a remedy if NCCL took TCP on a machine that has something faster."""
    if f"NCCL over {_TCP}" not in used or not (idle := network.rdma_links()):
        return None
    remedy = network.rdma_remedy() or (
        "Add libfabric and the aws-ofi-nccl plug-in to the image"
        if "EFA" in idle
        else "Check NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET"
    )
    return f"NCCL does not use this machine's {' or '.join(sorted(idle))}. {remedy}."
