"""Brings up a TPU: this VM's own, or a pod over the network."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from trainer.config import Runtime
from trainer.errors import UsageError
from trainer.runtime import machine, process
from trainer.runtime.choices import Hardware

# TensorFlow does not tell a core's memory. This is the smallest, that of a TPU v2.
_CORE_MEMORY = 8 * machine.GIB


class Tpu:
    @staticmethod
    def is_present(runtime: Runtime) -> bool:
        # Without chips the TPU build still lists a TPU_SYSTEM, but no TPU.
        return bool(process.tpu_name(runtime.tpu) or tf.config.list_physical_devices("TPU"))

    def __init__(self, runtime: Runtime) -> None:
        name = process.tpu_name(runtime.tpu)
        resolver_class = tf.distribute.cluster_resolver.TPUClusterResolver
        try:
            if name is None:
                self._resolver = resolver_class("local")
            else:
                self._resolver = resolver_class(
                    name, zone=runtime.tpu_zone, project=runtime.tpu_project
                )
                tf.config.experimental_connect_to_cluster(self._resolver)
            self._topology = tf.tpu.experimental.initialize_tpu_system(self._resolver)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot start the TPU {name or 'of this machine'}: {error}. Check that no other "
                "process holds it, and for a pod Runtime.tpu, tpu_zone and tpu_project."
            ) from None
        cores = len(tf.config.list_logical_devices("TPU"))
        self.hardware = Hardware("tpu", "TPU core", cores, _CORE_MEMORY)

    def strategy(self, cores: int) -> Any:
        if cores == self.hardware.count:
            return tf.distribute.TPUStrategy(self._resolver)
        some = tf.tpu.experimental.DeviceAssignment.build(self._topology, num_replicas=cores)
        return tf.distribute.TPUStrategy(self._resolver, experimental_device_assignment=some)
