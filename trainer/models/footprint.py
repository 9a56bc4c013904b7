"""What a network costs in arithmetic and memory, read from its graph."""

from __future__ import annotations

import dataclasses
import math

import tensorflow as tf
import tf_keras as keras

_PRODUCTS = ("Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2")


@dataclasses.dataclass(frozen=True)
class Footprint:
    parameters: int
    activations: int
    """Values that the convolutions and matrix products put out, for one image."""
    forward_flops: int
    """For one image, with a multiply-add counted as two."""


def measure(model: keras.Model, image_size: int) -> Footprint:
    forward = tf.function(lambda images: model(images, training=False), autograph=False)
    graph = forward.get_concrete_function(tf.TensorSpec((1, image_size, image_size, 3))).graph
    activations = flops = 0
    for operation in graph.get_operations():
        if operation.type in _PRODUCTS:
            outputs = operation.outputs[0].shape.num_elements() or 0
            activations += outputs
            flops += 2 * outputs * _inputs_per_output(operation)
    parameters = sum(variable.shape.num_elements() for variable in model.trainable_variables)
    return Footprint(parameters, activations, flops)


def _inputs_per_output(operation: tf.Operation) -> int:
    weights = [size or 0 for size in operation.inputs[1].shape]
    if operation.type == "Conv2D":
        return math.prod(weights[:3])
    if operation.type == "DepthwiseConv2dNative":
        return math.prod(weights[:2])
    transposed = operation.get_attr("transpose_b" if operation.type == "MatMul" else "adj_y")
    return weights[-1 if transposed else -2]
