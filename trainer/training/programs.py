"""XLA programs that are traced once, and that every replica then calls with its own variables.

Left to itself, a strategy traces a function again for each replica, one after the other.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer import tf_internals
from trainer.models import cpu_kernels
from trainer.runtime.devices import Devices

# A trace with such an operation knows which replica it is, and can serve no other.
_OF_ONE_REPLICA = re.compile(r"^Collective|^Nccl|replica_id_in_sync_group")


def compiled(function: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    # TPUStrategy compiles all that it runs by itself.
    by_us = devices.choices.xla and devices.choices.strategy != "tpu"
    if by_us:
        return Program(function)
    return cpu_kernels.enabled()(function) if devices.hardware.kind == "cpu" else function


def calling_programs(devices: Devices) -> contextlib.AbstractContextManager[None]:
    """Around the call of a loop. Grappler would search XLA's programs for seconds, to no gain.

    It would also change them a little, so every caller must skip it for a compile to serve all.
    """
    skips = devices.hardware.kind == "gpu" and devices.choices.xla
    return tf_internals.without_grappler() if skips else contextlib.nullcontext()


class Program:
    """A function of tensors. As a bare tf.function, a strategy would join its replicas in one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = tf.function(function, jit_compile=True, autograph=False)
        self._traces: dict[str, Any] = {}
        self._is_shared = True
        self._new_traces: list[Any] = []

    def new_traces(self) -> list[Any]:
        """The concrete functions for all replicas that were traced since the last time."""
        traces, self._new_traces = self._new_traces, []
        return traces

    def __call__(self, *arguments: Any) -> Any:
        signature = repr(tf.nest.map_structure(_spec, arguments))
        if self._is_shared and signature not in self._traces:
            trace = self._traces[signature] = self._function.get_concrete_function(*arguments)
            self._is_shared = not _knows_its_replica(trace)
            if self._is_shared:
                self._new_traces.append(trace)
        if not self._is_shared:
            return self._function(*arguments)
        tensors = [tensor for tensor in tf.nest.flatten(arguments) if tensor is not None]
        return tf_internals.call_with_copies(self._traces[signature], tensors)


def _spec(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


def _knows_its_replica(trace: Any) -> bool:
    graph = trace.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return any(_OF_ONE_REPLICA.search(f"{node.op} {node.name}") for node in nodes)
