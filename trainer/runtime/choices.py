"""Settles every `auto` in Runtime against the hardware, and refuses what cannot work."""

from __future__ import annotations

import dataclasses
from typing import Literal, Protocol

from trainer.config import Runtime
from trainer.config.sections import unsupported
from trainer.errors import UsageError
from trainer.runtime.cluster import Cluster

GPU_THREADS = 2
"""One for kernels and one for copies, as in TensorFlow and Model Garden."""


@dataclasses.dataclass(frozen=True)
class Hardware:
    kind: Literal["cpu", "gpu", "tpu"]
    name: str
    count: int
    """Accelerators on this worker, or cores in the TPU. 1 for a CPU."""
    memory_bytes: int
    """Of one accelerator, or of the host. 0 if nothing tells."""
    compute_capability: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Choices:
    strategy: str
    precision: str
    xla: bool
    all_reduce: str | None
    local_devices: int
    workers: int
    automatic: tuple[str, ...] = ()
    """The settings that were left to `auto`."""
    resize_on: str = "host"
    resize_by: str = "gather"
    half_precision_all_reduce: bool = False
    fused_layers: bool = False
    """Under `auto` it is true wherever they might be used, until they have raced."""
    race: str | None = None
    """Why the fused layers won or lost."""
    cpu_precision: str | None = None
    """Why `auto` chose this precision for training on a CPU."""

    @property
    def replicas(self) -> int:
        return self.local_devices * self.workers


class ChosenDevices(Protocol):
    """Those of this machine, or of one that a plan is made for."""

    @property
    def hardware(self) -> Hardware: ...

    @property
    def choices(self) -> Choices: ...

    @property
    def memory_per_replica(self) -> float: ...


@dataclasses.dataclass(frozen=True)
class PlannedDevices:
    hardware: Hardware
    choices: Choices
    memory_per_replica: float


def memory_per_replica(runtime: Runtime, hardware: Hardware, choices: Choices) -> float:
    if runtime.device_memory_gib != "auto":
        return runtime.device_memory_gib * 2**30
    if hardware.kind == "cpu":
        # The other half is for the input pipeline and the rest of the machine.
        return hardware.memory_bytes / 2 / choices.local_devices
    return hardware.memory_bytes


def gpu_threads(runtime: Runtime, gpus: int) -> int | None:
    """Among several GPUs, a launch that queues behind decoding holds up all at the all-reduce."""
    if runtime.gpu_threads != "auto":
        return runtime.gpu_threads
    return GPU_THREADS if gpus > 1 else None


def check_cluster(runtime: Runtime, cluster: Cluster) -> None:
    if cluster.size > 1 and runtime.strategy not in ("auto", "multi_worker_mirrored"):
        raise UsageError(
            f"{cluster.source} lists {cluster.size} workers, but Runtime.strategy = "
            f"{runtime.strategy!r} trains on one machine. Use 'multi_worker_mirrored', or "
            f"{'unset TF_CONFIG' if cluster.source == 'TF_CONFIG' else 'ask for one task'}."
        )
    if runtime.strategy == "multi_worker_mirrored" and not cluster.addresses:
        raise UsageError(
            "Runtime.strategy = 'multi_worker_mirrored' needs TF_CONFIG, which is not set. "
            "Set it on every worker, start several tasks with srun, or use 'mirrored' on one "
            "machine."
        )


def choose(
    runtime: Runtime,
    hardware: Hardware,
    cluster: Cluster,
    cross_replica_batch_norm: bool = False,
    augments: bool = False,
    against_amx: str | None = "",
) -> Choices:
    """`against_amx` is None to train with AMX, says why not, or is empty if nothing trains."""
    check_cluster(runtime, cluster)
    devices = _device_count(runtime, hardware, cluster)
    strategy: str = runtime.strategy
    if hardware.kind == "tpu" and (strategy not in ("auto", "tpu") or cluster.size > 1):
        raise UsageError(
            "A TPU trains only under Runtime.strategy = 'tpu', without TF_CONFIG. "
            "Use that, or set Runtime.device = 'cpu'."
        )
    if strategy == "auto":
        on_one_machine = "mirrored" if devices > 1 else "one_device"
        strategy = "multi_worker_mirrored" if cluster.size > 1 else on_one_machine
        strategy = "tpu" if hardware.kind == "tpu" else strategy

    precision = _precision(runtime, hardware, strategy)
    shares_statistics = cross_replica_batch_norm and devices * cluster.size > 1
    xla = _xla(runtime, hardware, strategy, shares_statistics)
    cpu_precision = None
    if hardware.kind == "cpu" and runtime.precision == "auto" and against_amx != "":
        cpu_precision = against_amx or ("XLA does not use AMX" if xla else None)
        if not cpu_precision:
            precision, cpu_precision = "mixed_bfloat16", "the CPU multiplies it with AMX"
    fused = hardware.kind != "cpu" if runtime.fused_layers == "auto" else runtime.fused_layers
    if problem := unsupported(strategy, precision, xla, runtime.all_reduce):
        raise UsageError(problem)
    needs_gpu = {
        "Runtime.all_reduce = 'nccl'": runtime.all_reduce == "nccl",
        "Runtime.parameter_device = 'gpu'": runtime.parameter_device == "gpu",
    }
    for binding, asked in needs_gpu.items():
        if asked and hardware.kind != "gpu":
            raise UsageError(f"{binding} needs a GPU, and none is in use. Remove the binding.")

    all_reduce = _all_reduce(runtime, hardware, strategy, devices)
    halved = runtime.half_precision_all_reduce
    obstacle = _against_half_precision_all_reduce(strategy, precision, all_reduce)
    if halved == "auto":
        # Within a machine the all-reduce is too short to be worth the rounding.
        halved = cluster.size > 1 and not obstacle
    elif halved and obstacle:
        raise UsageError(
            f"Runtime.half_precision_all_reduce cannot be used with {obstacle}. Remove the binding."
        )
    resize_on = runtime.resize_on
    if resize_on == "auto":
        # Augmentation follows the resize, and is mostly gathers, at which a TPU is slow.
        suits = hardware.kind == "gpu" or (hardware.kind == "tpu" and not augments)
        resize_on = "device" if suits and xla else "host"
    resize_by = runtime.resize_by
    if resize_by == "auto":
        # On a GPU, XLA fuses the gathers into one small kernel. A TPU gathers slowly.
        resize_by = "matmul" if hardware.kind == "tpu" else "gather"

    automatic = ("strategy", "precision", "xla", "resize_on", "fused_layers")
    return Choices(
        strategy=strategy,
        precision=precision,
        xla=xla,
        all_reduce=all_reduce,
        local_devices=devices,
        workers=cluster.size,
        automatic=tuple(name for name in automatic if getattr(runtime, name) == "auto"),
        resize_on=resize_on,
        resize_by=resize_by,
        fused_layers=fused and xla and not shares_statistics,
        half_precision_all_reduce=halved,
        cpu_precision=cpu_precision,
    )


def _xla(runtime: Runtime, hardware: Hardware, strategy: str, forward_communicates: bool) -> bool:
    # Only TPUStrategy compiles the replicas together; elsewhere each has a program of its own.
    blocked = forward_communicates and strategy != "tpu"
    if runtime.xla is True and blocked:  # On GPUs it would crash.
        raise UsageError(
            "TensorFlow cannot run Model.cross_replica_batch_norm inside XLA, except on a TPU. "
            "Set Runtime.xla = False."
        )
    if runtime.xla != "auto":
        return runtime.xla
    # On a CPU, oneDNN's convolutions are faster than XLA's.
    wanted = hardware.kind != "cpu" or runtime.fused_layers is True
    return wanted and strategy != "central_storage" and not blocked


def _against_half_precision_all_reduce(
    strategy: str, precision: str, all_reduce: str | None
) -> str | None:
    if precision == "float32" or strategy == "central_storage":
        return "float32" if precision == "float32" else "the central_storage strategy"
    if (precision, all_reduce) == ("mixed_bfloat16", "nccl"):
        return "mixed_bfloat16 and NCCL, through which TensorFlow cannot send bfloat16"
    return None


def _device_count(runtime: Runtime, hardware: Hardware, cluster: Cluster) -> int:
    asked = runtime.num_devices
    if asked == "auto":
        return 1 if runtime.strategy == "one_device" else hardware.count
    if asked > 1 and runtime.strategy == "one_device":
        raise UsageError(
            f"Runtime.strategy = 'one_device' cannot use Runtime.num_devices = {asked}. "
            "Use 'mirrored'."
        )
    if hardware.kind == "cpu":
        if asked > 1 and (cluster.size > 1 or runtime.strategy == "multi_worker_mirrored"):
            raise UsageError(
                "TensorFlow gives a worker without GPUs exactly one device. "
                "Remove Runtime.num_devices, or start more workers."
            )
    elif asked > hardware.count:
        raise UsageError(
            f"Runtime.num_devices = {asked}, but this machine has {hardware.count} × "
            f"{hardware.name}. Lower it, or remove the binding to use them all."
        )
    return asked


def _precision(runtime: Runtime, hardware: Hardware, strategy: str) -> str:
    capability = hardware.compute_capability or (0, 0)
    has_bfloat16 = hardware.kind == "tpu" or capability >= (8, 0)
    if runtime.precision == "mixed_bfloat16" and hardware.kind == "gpu" and not has_bfloat16:
        raise UsageError(
            f"The {hardware.name} has no bfloat16, which needs compute capability 8.0. "
            "Use Runtime.precision = 'mixed_float16'."
        )
    if runtime.precision != "auto":
        return runtime.precision
    if has_bfloat16:
        return "mixed_bfloat16"
    has_tensor_cores = capability >= (7, 0)
    return "mixed_float16" if has_tensor_cores and strategy != "central_storage" else "float32"


def _all_reduce(runtime: Runtime, hardware: Hardware, strategy: str, devices: int) -> str | None:
    on_cpu = {"mirrored": "reduction_to_one_device", "multi_worker_mirrored": "ring"}
    if strategy not in on_cpu:
        return None
    if runtime.all_reduce == "auto":
        return "nccl" if hardware.kind == "gpu" else on_cpu[strategy]
    # TensorFlow would leave the odd device's gradients out, without a word.
    if runtime.all_reduce == "hierarchical_copy" and devices % 2 and devices > 1:
        raise UsageError(
            f"'hierarchical_copy' needs an even number of devices, not {devices}. "
            "Choose another Runtime.all_reduce."
        )
    return runtime.all_reduce
