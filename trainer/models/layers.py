"""Pieces that the networks share."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf
import tf_keras as keras

_dropout_seed: contextvars.ContextVar[Callable[[], tf.Tensor]] = contextvars.ContextVar("seed")


def image_input(size: int | None) -> tf.Tensor:
    return keras.Input((size, size, 3), dtype=keras.mixed_precision.global_policy().compute_dtype)


def classifier(num_classes: int) -> keras.layers.Layer:
    """Computes in float32 under every policy, since half-precision logits tie and overflow."""
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return keras.layers.Dense(
        num_classes, kernel_initializer=initializer, dtype="float32", name="fc"
    )


@contextlib.contextmanager
def dropout_seeded_by(seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """`seed` gives two int64 values, and is called only if the network has dropout."""
    token = _dropout_seed.set(seed)
    try:
        yield
    finally:
        _dropout_seed.reset(token)


class SeededDropout(keras.layers.Layer):
    """Keras's dropout keeps a random state that no checkpoint holds, so it cannot be resumed."""

    def __init__(self, rate: float, stream: int) -> None:
        super().__init__()
        self.rate, self.stream = rate, stream

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training:
            return x
        seed = _dropout_seed.get()() + tf.constant([self.stream << 40, 0], tf.int64)
        return tf.nn.experimental.stateless_dropout(x, self.rate, seed)
