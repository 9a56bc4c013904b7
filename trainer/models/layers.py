"""Pieces that the networks share."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf
import tf_keras as keras

from trainer.config import Model
from trainer.models import cpu_kernels


class _Seeds(NamedTuple):
    of_batch: Callable[[], tf.Tensor]
    of_images: tf.Tensor | None
    uses: Iterator[int]


_seeds: contextvars.ContextVar[_Seeds | None] = contextvars.ContextVar("seeds", default=None)


def image_input(size: int | None) -> tf.Tensor:
    return keras.Input((size, size, 3), dtype=keras.mixed_precision.global_policy().compute_dtype)


def classifier(config: Model, num_classes: int) -> keras.layers.Layer:
    """The last layer. It is always float32, since half-precision logits tie and overflow."""
    kernel = keras.initializers.RandomNormal(stddev=0.01)
    if config.kernel_init == "fan_in":
        kernel = kaiming_normal(config)
    if config.network.family and config.weights:
        kernel = "zeros"  # A few pictures are fitted long before a random start is unlearnt.
    # A sigmoid then starts near one in `num_classes`, where a half would swamp a summed loss.
    bias = keras.initializers.Constant(-math.log(num_classes))
    bias = bias if config.head_bias == "log_prior" else "zeros"
    return keras.layers.Dense(
        num_classes, kernel_initializer=kernel, bias_initializer=bias, dtype="float32", name="fc"
    )


def kaiming_normal(config: Model) -> keras.initializers.Initializer:
    return keras.initializers.VarianceScaling(2, config.kernel_init, "untruncated_normal")


def with_head(
    images: tf.Tensor, features: tf.Tensor, config: Model, num_classes: int
) -> keras.Model:
    """The whole network, from the features of its backbone: dropout, and then the classifier."""
    if config.dropout_rate:
        features = SeededDropout(config.dropout_rate)(features)
    return keras.Model(images, classifier(config, num_classes)(features), name=config.name)


def small_normal() -> keras.initializers.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)


def layer_norm(config: Model, name: str) -> keras.layers.Layer:
    return LayerNormalization(epsilon=config.layer_norm_epsilon, name=name)


def residual(x: tf.Tensor, branch: tf.Tensor, drop_rate: float) -> tf.Tensor:
    if drop_rate:
        branch = SeededDropout(drop_rate, whole=True)(branch)
    return keras.layers.Add()([x, branch])


class LayerNormalization(keras.layers.LayerNormalization):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        if cpu_kernels.suit(x):
            return cpu_kernels.layer_norm(self.epsilon)(x, self.gamma, self.beta)
        return super().call(x)


class Dense(keras.layers.Dense):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        if not cpu_kernels.suit(x):
            return super().call(x)
        # Given a matrix, oneDNN adds the bias as it multiplies.
        rows = super().call(tf.reshape(x, [-1, x.shape[-1]]))
        return tf.reshape(rows, [-1, *x.shape[1:-1], self.units])


class Conv2D(keras.layers.Conv2D):
    def convolution_op(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.kernel_size == self.strides == (1, 1) and cpu_kernels.suit(x):
            return cpu_kernels.pointwise(x, tf.convert_to_tensor(kernel))
        return super().convolution_op(x, kernel)


@cpu_kernels.with_gradient
def _gelu(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


class Gelu(keras.layers.Layer):
    """The exact GELU. TensorFlow's own goes through Erfc, which ONNX lacks."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _gelu(x)


class LayerScale(keras.layers.Layer):
    """A learnt factor for each channel. It starts so small that a new block changes nothing."""

    def build(self, shape: tf.TensorShape) -> None:
        start = keras.initializers.Constant(1e-6)
        self.gamma = self.add_weight("gamma", shape[-1:], initializer=start)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gamma


class PositionEmbedding(keras.layers.Layer):
    """Adds a learnt row to each token."""

    def build(self, shape: tf.TensorShape) -> None:
        self.table = self.add_weight("table", shape[1:], initializer=small_normal())

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


class SelfAttention(keras.layers.Layer):
    """Attention with timm's weights: one projection for queries, keys and values, and one out."""

    def __init__(self, heads: int, name: str) -> None:
        super().__init__(name=name)
        self.heads = heads

    def build(self, shape: tf.TensorShape) -> None:
        width = shape[-1]
        self.qkv, self.qkv_bias, self.proj, self.proj_bias = (
            self.add_weight(name, size, initializer=small_normal() if len(size) > 1 else "zeros")
            for name, size in (
                ("qkv/kernel", [width, 3 * width]),
                ("qkv/bias", [3 * width]),
                ("proj/kernel", [width, width]),
                ("proj/bias", [width]),
            )
        )

    def call(self, x: tf.Tensor) -> tf.Tensor:
        _, tokens, width = x.shape
        per_head = width // self.heads
        projected = tf.nn.bias_add(tf.reshape(x, [-1, width]) @ self.qkv, self.qkv_bias)
        by_head = tf.reshape(projected, [-1, tokens, 3 * self.heads, per_head])
        queries, keys, values = tf.split(tf.transpose(by_head, [0, 2, 1, 3]), 3, 1)
        scores = tf.matmul(queries * per_head**-0.5, keys, transpose_b=True)
        if cpu_kernels.suit(scores) and x.dtype != tf.float16:
            shares = cpu_kernels.softmax(scores)
        else:
            shares = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), x.dtype)
        mixed = tf.reshape(tf.transpose(shares @ values, [0, 2, 1, 3]), [-1, width])
        return tf.reshape(tf.nn.bias_add(mixed @ self.proj, self.proj_bias), [-1, tokens, width])


@contextlib.contextmanager
def dropout_seeded_by(
    seed: Callable[[], tf.Tensor], image_seeds: tf.Tensor | None = None
) -> Iterator[None]:
    """`seed` gives two int64 values, and is called only for a dropout with a `stream`."""
    token = _seeds.set(_Seeds(seed, image_seeds, itertools.count()))
    try:
        yield
    finally:
        _seeds.reset(token)


class SeededDropout(keras.layers.Layer):
    """Dropout that resumes exactly. Keras's keeps a random state that no checkpoint holds.

    What is dropped follows from the image's own seed, so not from the device or the micro-batch.
    With `whole` it drops an image's whole branch, which is stochastic depth. With a `stream` it
    draws from the micro-batch's seed, as stored runs of VGG and AlexNet have.
    """

    def __init__(self, rate: float, whole: bool = False, stream: int | None = None) -> None:
        super().__init__()
        self.rate, self.whole, self.stream = rate, whole, stream

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training and self.rate):
            return x
        seeds = _seeds.get()
        if self.stream is not None and seeds:
            seed = seeds.of_batch() + tf.constant([self.stream << 40, 0], tf.int64)
            return tf.nn.experimental.stateless_dropout(x, self.rate, seed)
        return x * drop_factors(x, self.rate, 1 if self.whole else x.shape[-1])


def drop_factors(x: tf.Tensor, rate: float, count: int) -> tf.Tensor:
    """For each image of x, `count` factors that drop or make up for what is dropped."""
    seeds = _seeds.get()
    if seeds and seeds.of_images is not None:
        draws = _uniform(seeds.of_images, next(seeds.uses), count)
    else:  # In a training loop of the user's.
        draws = tf.random.uniform([tf.shape(x)[0], count])
    factors = tf.cast(tf.where(draws < rate, 0.0, 1 / (1 - rate)), x.dtype)
    return tf.reshape(factors, [-1, *[1] * (x.shape.rank - 2), count])


def _uniform(seeds: tf.Tensor, use: int, count: int) -> tf.Tensor:
    """`count` numbers for each row of `seeds`. TensorFlow's generators take one seed a call."""

    def scrambled(bits: tf.Tensor) -> tf.Tensor:  # With MurmurHash3's constants.
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * factor
        return bits

    first, second = tf.split(tf.cast(seeds, tf.uint32), 2, 1)
    bits = scrambled(scrambled(first + use) + second)
    bits = scrambled(bits ^ scrambled(tf.constant(list(range(count)), tf.uint32)))
    return tf.cast(tf.bitwise.right_shift(bits, 8), tf.float32) / 2**24
