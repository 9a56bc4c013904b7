"""Finds the devices and builds the distribution strategy over them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from typing import Any

import tensorflow as tf

from trainer import tf_internals
from trainer.config import Config, Runtime
from trainer.errors import UsageError
from trainer.runtime import machine, network, process, slurm
from trainer.runtime.choices import Choices, Hardware, choose, gpu_threads, memory_per_replica
from trainer.runtime.cluster import Cluster
from trainer.runtime.peers import Peers
from trainer.runtime.tpu import Tpu

# The step packs its gradients itself, inside XLA. These keep TensorFlow from doing it again.
_PACKS = 0
_BYTES_PER_PACK = 2**20


class Devices:
    """Must be created before anything else runs a TensorFlow operation."""

    def __init__(
        self,
        runtime: Runtime,
        cluster: Cluster,
        cross_replica_batch_norm: bool = False,
        augments: bool = False,
        against_amx: str | None = "",
    ) -> None:
        if process.is_ours():
            quiet = os.getenv("TF_CPP_MIN_LOG_LEVEL") == "3"
            tf.get_logger().setLevel("ERROR" if quiet else "INFO")
        self.cluster = cluster
        self._runtime = runtime
        self._tpu = Tpu(runtime) if runtime.device == "auto" and Tpu.is_present(runtime) else None
        self.hardware = self._tpu.hardware if self._tpu else gpus_or_cpu(runtime)
        needs = cross_replica_batch_norm, augments, against_amx
        self.choices = choose(runtime, self.hardware, cluster, *needs)
        if not self.memory_per_replica:
            raise UsageError(
                f"Cannot tell how much memory the {self.hardware.name} has, which decides how the "
                "batch is split. Set Runtime.device_memory_gib to that of one device."
            )
        may_set = process.is_ours() and "TF_GPU_THREAD_MODE" not in os.environ
        if (threads := gpu_threads(runtime, self.gpus)) and (
            may_set or runtime.gpu_threads != "auto"
        ):
            os.environ["TF_GPU_THREAD_MODE"] = "gpu_private"
            os.environ["TF_GPU_THREAD_COUNT"] = str(threads)
        if not self._tpu:
            self._expose(self.choices.local_devices)

    @classmethod
    def from_config(cls, config: Config, cluster: Cluster, against_amx: str | None = "") -> Devices:
        needs = config.model.cross_replica_batch_norm, config.input.has_operations
        return cls(config.runtime, cluster, *needs, against_amx)

    def choosing(self, choices: Choices) -> Devices:
        """The same devices and strategy, with what a race or the plan has settled since."""
        settled = copy.copy(self)
        settled.choices, settled.strategy = choices, self.strategy
        return settled

    @functools.cached_property
    def strategy(self) -> Any:
        count, name = self.choices.local_devices, self.choices.strategy
        if self._tpu:
            return self._tpu.strategy(count)
        if name == "multi_worker_mirrored":
            return self._across_workers()
        devices = [f"/{self.hardware.kind.upper()}:{index}" for index in range(count)]
        if name == "one_device":
            return tf.distribute.OneDeviceStrategy(devices[0])
        if name == "central_storage":
            return tf.distribute.experimental.CentralStorageStrategy(devices, self.parameter_device)
        all_reduce = (
            {
                "nccl": functools.partial(tf.distribute.NcclAllReduce, _PACKS),
                "hierarchical_copy": functools.partial(
                    tf.distribute.HierarchicalCopyAllReduce, _PACKS
                ),
            }.get(self.choices.all_reduce or "")
            if count > 1
            else None
        )
        return tf.distribute.MirroredStrategy(
            devices, (all_reduce or tf.distribute.ReductionToOneDevice)()
        )

    @property
    def gpus(self) -> int:
        """In use on this worker."""
        return self.choices.local_devices if self.hardware.kind == "gpu" else 0

    @property
    def parameter_device(self) -> str:
        return f"/{self._runtime.parameter_device.upper()}:0"

    @property
    def memory_per_replica(self) -> float:
        return memory_per_replica(self._runtime, self.hardware, self.choices)

    def describe(self) -> dict[str, Any]:
        return {
            "devices": dataclasses.asdict(self.hardware),
            "gpu_driver": machine.gpu_driver(),
            "cpu": machine.cpu_name(),
            "cpu_cores": machine.cpu_count(),
            "memory_bytes": machine.memory_bytes(),
            "workers": self.cluster.size,
        }

    def _expose(self, count: int) -> None:
        gpus = tf.config.list_physical_devices("GPU")
        try:
            if gpus:
                tf.config.set_visible_devices(gpus[: self.gpus], "GPU")
            if self.hardware.kind == "cpu" and count > 1:
                tf.config.set_logical_device_configuration(
                    tf.config.list_physical_devices("CPU")[0],
                    [tf.config.LogicalDeviceConfiguration()] * count,
                )
        except RuntimeError:
            if len(tf.config.list_logical_devices(self.hardware.kind.upper())) < count:
                raise UsageError(
                    f"TensorFlow has already started in this process with fewer than {count} "
                    "devices, and cannot add any. Train in a new process."
                ) from None

    def _across_workers(self) -> Any:
        if tf_internals.has_started():
            raise UsageError(
                "TensorFlow has already started in this process, and can join a cluster only "
                "before that. Run each multi-worker job in a new process."
            )
        # TensorFlow's coordination service takes over SIGTERM, waits for an absent worker for ever
        # while holding the GIL, and aborts without naming a lost one. `Peers` does its job.
        tf_internals.turn_off_cluster_supervision()
        network.bypass_proxy(self.cluster.addresses)
        if self.choices.all_reduce == "nccl" and self.cluster.machines > 1:
            network.choose_nccl_interface(self.cluster)
            network.require_infiniband()
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(self.cluster.addresses)}),
            task_type="worker",
            task_id=self.cluster.index,
            num_accelerators={"GPU": self.gpus},
        )
        return tf.distribute.MultiWorkerMirroredStrategy(resolver, self.communication)

    @property
    def communication(self) -> Any:
        kinds = tf.distribute.experimental.CommunicationImplementation
        kind = {"nccl": kinds.NCCL, "ring": kinds.RING}.get(
            self.choices.all_reduce or "", kinds.AUTO
        )
        return tf.distribute.experimental.CommunicationOptions(_BYTES_PER_PACK, implementation=kind)


def open_devices(config: Config, peers: Peers, against_amx: str | None = "") -> Devices:
    """Together with the other workers. One without AMX keeps them all in float32."""
    if against_amx != "":
        against_amx = next(filter(None, peers.exchange(against_amx)), None)
    devices = Devices.from_config(config, peers.cluster, against_amx)
    if peers.cluster.from_slurm:
        in_use = peers.exchange(machine.gpu_ids()[: devices.gpus])
        slurm.check_gpus_are_apart(in_use)
        if devices.choices.all_reduce == "nccl":
            on_node = [gpu for index in peers.cluster.on_this_machine for gpu in in_use[index]]
            slurm.check_gpus_reach_each_other(on_node, machine.gpu_ids(hidden_too=True))
    if devices.choices.strategy == "multi_worker_mirrored":
        # Before any other operation, which would start TensorFlow without its cluster.
        devices.strategy  # noqa: B018
    # This also waits until every worker's TensorFlow is listening.
    remedy = "Use machines of one kind, or set these in Runtime."
    peers.require_same(dataclasses.asdict(devices.choices), remedy)
    peers.require_reachable()
    return devices


def hide_gpus() -> None:
    """TensorFlow takes nearly all the memory of each GPU that it can see."""
    if process.is_ours() and not process.in_notebook():  # A later cell may want to train on them.
        with contextlib.suppress(RuntimeError):  # The caller's TensorFlow has them already.
            tf.config.set_visible_devices([], "GPU")


def gpus_or_cpu(runtime: Runtime) -> Hardware:
    # Set by the Dockerfile: whoever starts the GPU or the TPU image expects that hardware.
    expected = os.environ.get("RESNET_TRAINER_ACCELERATOR") if runtime.device == "auto" else None
    on_cpu = "To train on the CPU instead, set Runtime.device = 'cpu'."
    if runtime.strategy == "tpu" or expected == "tpu":
        raise UsageError(
            "A TPU was asked for, but no TPU was found. Use the TPU image on a TPU VM with "
            "docker run --privileged --net=host, or name a pod with Runtime.tpu. "
            + ("Otherwise remove Runtime.strategy." if runtime.strategy == "tpu" else on_cpu)
        )
    cpu = Hardware("cpu", machine.cpu_name(), 1, machine.memory_bytes())
    if runtime.device == "cpu":
        return cpu
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return Hardware(
            "gpu",
            details[0].get("device_name", "GPU"),
            len(gpus),
            min(machine.gpu_memory_bytes(), default=0),
            min(detail.get("compute_capability", (0, 0)) for detail in details),
        )
    if machine.gpu_memory_bytes():
        raise UsageError(
            "This machine has an NVIDIA GPU, but TensorFlow cannot load its CUDA libraries. "
            f"Install resnet-trainer with the gpu extra. {on_cpu}"
        )
    if "gpu" in (runtime.device, expected):
        raise UsageError(
            "A GPU was asked for, but no GPU was found. Check nvidia-smi, and start a container "
            f"with docker run --gpus all. {on_cpu}"
        )
    if machine.has_tpu_chips():
        raise UsageError(
            "This machine has a TPU, but TensorFlow cannot use it. Install the tensorflow-tpu "
            f"wheel, and stop any other process that holds the TPU. {on_cpu}"
        )
    return cpu
