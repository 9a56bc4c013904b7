"""Reading and writing distributed variables without any collective.

Every replica holds the same values and makes the same update, so each writes only its own copy
and any one copy can be read for all. That lets XLA fuse the update, and the chief save alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf


def new_variable(value: Any, dtype: tf.DType = tf.float32) -> Any:
    return tf.Variable(value, dtype=dtype, trainable=False)


def zeros_like(variable: Any, per_replica: bool = False) -> Any:
    kinds = tf.VariableSynchronization
    return tf.Variable(
        lambda: tf.zeros(variable.shape),
        trainable=False,
        synchronization=kinds.ON_READ if per_replica else kinds.AUTO,
        aggregation=tf.VariableAggregation.SUM if per_replica else tf.VariableAggregation.NONE,
    )


def get(variable: Any) -> tf.Tensor:
    """This replica's copy, in a graph."""
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value


def put(variable: Any, value: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def put_if(enabled: tf.Tensor | None, variable: Any, value: tf.Tensor) -> None:
    put(variable, value if enabled is None else tf.where(enabled, value, get(variable)))


def add(variable: Any, value: tf.Tensor) -> None:
    tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=value)


def to_host(strategy: Any, variable: Any) -> np.ndarray:
    return np.asarray(strategy.experimental_local_results(variable)[0].numpy())


def from_host(strategy: Any, variable: Any, value: np.ndarray) -> None:
    tensor = tf.convert_to_tensor(value, variable.dtype)  # Once, since on a pod it is an upload.
    for copy in strategy.experimental_local_results(variable):
        with tf.device(copy.device):
            put(copy, tensor)
