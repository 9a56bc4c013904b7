"""Joins the elementwise operations of a layer into one pass over memory, on a CPU without XLA.

There oneDNN multiplies matrices far faster than XLA does, but every operation between the products
reads and writes its whole tensor. So XLA compiles only those, once for each shape.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

# Below this, a compile takes longer than it would ever save.
_FEWEST_VALUES = 1 << 15
_is_enabled = contextvars.ContextVar("cpu_kernels", default=False)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """What is traced in this block uses them. An export must not, as it holds plain operations."""
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def suit(x: tf.Tensor) -> bool:
    return _is_enabled.get() and math.prod(filter(None, x.shape)) >= _FEWEST_VALUES


def in_one_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that needs no gradient."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return lambda x, *others: (compiled if suit(x) else function)(x, *others)


def with_gradient(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """For a function of a tensor, and of values for each of its channels, that keeps its shape.

    It is computed in float32, and again in the backward pass, so only its input is kept.
    """

    def in_float32(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        return tf.cast(function(*(tf.cast(one, tf.float32) for one in (x, *others))), x.dtype)

    def gradients(upstream: tf.Tensor, x: tf.Tensor, *others: tf.Tensor) -> list[tf.Tensor]:
        # XLA sums down columns slowly, so those sums are left to TensorFlow.
        inputs = [x, *(tf.broadcast_to(one, tf.shape(x)) for one in others)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = in_float32(*inputs)
        return tape.gradient(outputs, inputs, upstream)

    forward, backward = (
        tf.function(one, jit_compile=True, autograph=False) for one in (in_float32, gradients)
    )

    @tf.custom_gradient
    def joined(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            of_x, *of_others = backward(upstream, *inputs)
            return [of_x, *(tf.raw_ops.BiasAddGrad(out_backprop=one) for one in of_others)]

        return forward(*map(tf.stop_gradient, inputs)), gradient

    @tf.autograph.experimental.do_not_convert
    def call(x: tf.Tensor, *others: Any) -> tf.Tensor:
        return joined(x, *map(tf.convert_to_tensor, others)) if suit(x) else function(x, *others)

    return call


@functools.cache
def layer_norm(epsilon: float) -> Callable[..., tf.Tensor]:
    def normalised(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        centred = x - tf.reduce_mean(x, -1, True)
        variance = tf.reduce_mean(tf.square(centred), -1, True)
        return centred * tf.math.rsqrt(variance + epsilon) * gamma + beta

    return with_gradient(normalised)


@in_one_pass
def _softmax_gradient(shares: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    wide, upstream = tf.cast(shares, tf.float32), tf.cast(upstream, tf.float32)
    return tf.cast((upstream - tf.reduce_sum(upstream * wide, -1, True)) * wide, shares.dtype)


@tf.custom_gradient
def softmax(scores: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """oneDNN's is faster than XLA's, and sums in float32 whatever it is given."""
    shares = tf.nn.softmax(scores)
    return shares, functools.partial(_softmax_gradient, shares)


@tf.custom_gradient
def pointwise(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """A 1×1 convolution, whose kernel's gradient oneDNN computes faster as a matrix product."""

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = (tf.reshape(one, [-1, one.shape[-1]]) for one in (x, upstream))
        of_x = tf.nn.conv2d(upstream, tf.transpose(kernel, [0, 1, 3, 2]), 1, "VALID")
        return of_x, tf.matmul(*rows, transpose_a=True)[None, None]

    return tf.nn.conv2d(x, kernel, 1, "VALID"), gradient
