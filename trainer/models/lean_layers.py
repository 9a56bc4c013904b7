"""Parts of a ResNet, rewritten so that a GPU moves fewer bytes for the same function."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import tensorflow as tf
import tf_keras as keras

from trainer.tf_internals import optimization_barrier

_WINDOW = list(itertools.product(range(3), repeat=2))


class PoolThenRelu(keras.layers.Layer):
    """A 3×3 max pooling of stride 2 that remembers each winner's place in a byte.

    On a GPU, XLA's own gradient finds the winners again with four int32 tensors, and scatters.
    """

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training and x.shape[1:].is_fully_defined():
            return _pool_then_relu(x)
        return tf.nn.relu(tf.nn.max_pool2d(_padded(x), 3, 2, "VALID"))


def _padded(x: tf.Tensor) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])


@tf.custom_gradient
def _pool_then_relu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    padded, (_, height, width, _) = _padded(x), x.shape
    best, winner = tf.zeros([], x.dtype), tf.constant(-1, tf.int8)
    for place, (top, left) in enumerate(_WINDOW):
        candidate = padded[:, top : top + height : 2, left : left + width : 2]
        # Not found afterwards by ==, since XLA may keep more precision in one place than another.
        winner = tf.where(candidate > best, tf.constant(place, tf.int8), winner)
        best = tf.maximum(candidate, best)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        spread = [
            tf.raw_ops.StridedSliceGrad(
                shape=tf.shape(padded),
                begin=[0, top, left],
                end=[0, top + height, left + width],
                strides=[1, 2, 2],
                dy=tf.where(winner == place, upstream, tf.zeros([], upstream.dtype)),
                begin_mask=1,
                end_mask=1,
            )[:, 1:-1, 1:-1]
            for place, (top, left) in enumerate(_WINDOW)
        ]
        return tf.add_n(spread)

    return best, gradient


class BitMaskedRelu(keras.layers.Layer):
    """A ReLU that keeps one bit a value for its gradient. It runs only under XLA.

    After a block's sum, XLA would read both terms again, in a kernel of its own. From the bits it
    joins the gradient to batch norm's sums.
    """

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return _bit_masked_relu(x) if training and x.shape.is_fully_defined() else tf.nn.relu(x)


@tf.custom_gradient
def _bit_masked_relu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    # The barriers keep XLA from working the mask out afresh from what came before.
    [y] = optimization_barrier(tf.nn.relu(x))
    places, zero = [1 << bit for bit in range(8)], tf.constant(0, tf.uint8)
    eighths = zip(tf.split(y, 8, -1), places, strict=True)
    bits = tf.add_n([tf.where(part > 0, tf.constant(bit, tf.uint8), zero) for part, bit in eighths])
    y, bits = optimization_barrier(y, bits)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        picked = bits[..., None, :] & tf.constant([[bit] for bit in places], tf.uint8)
        return tf.where(tf.reshape(picked != 0, y.shape), upstream, tf.zeros([], upstream.dtype))

    return y, gradient
