"""The layers that a GPU gets give the values and gradients of TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.config import Config, Model, Runtime
from trainer.models.factory import build_model
from trainer.models.lean_layers import BitMaskedRelu, PoolThenRelu
from trainer.runtime.choices import Hardware, choose
from trainer.runtime.cluster import Cluster


def value_and_gradient(function, x, compiled):
    @tf.function(jit_compile=compiled)
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        weights = tf.cast(tf.reshape(tf.range(tf.size(y)) % 7 - 3, y.shape), y.dtype)
        return y, tape.gradient(y, x, weights)

    return [tf.cast(tensor, tf.float32).numpy() for tensor in both(x)]


def pooled(x):
    return tf.nn.relu(tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID"))


@pytest.mark.parametrize(("layer", "plain"), [(PoolThenRelu, pooled), (BitMaskedRelu, tf.nn.relu)])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 8, 7, 16), "float32"), ((1, 1, 2, 8), "float16"), ((3, 5, 6, 24), "bfloat16")],
)
def test_equal_even_with_ties_and_zeros(layer, plain, shape, dtype):
    x = tf.constant(np.random.default_rng(0).integers(-3, 3, shape), tf.float32)
    lean = layer(dtype=dtype)
    found = value_and_gradient(lambda x: lean(x, training=True), tf.cast(x, dtype), True)
    np.testing.assert_equal(found, value_and_gradient(plain, x, False))


@pytest.mark.slow
def test_a_resnet_keeps_its_variables_and_its_gradients():
    config = Config(model=Model(name="resnet18", zero_gamma=False))
    images, results = tf.random.stateless_normal((4, 40, 40, 3), (0, 0)), []
    for compiled_for in (None, "gpu"):
        model = build_model(config, 10, compiled_for=compiled_for)

        @tf.function(jit_compile=True)
        def gradient(images, model=model):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(images, training=True) ** 2)
            return tape.gradient(loss, model.get_layer("conv1").kernel)

        lean = sum(isinstance(layer, PoolThenRelu | BitMaskedRelu) for layer in model.layers)
        results.append(([v.name for v in model.variables], gradient(images).numpy(), lean))
    (names, expected, none), (same_names, found, some) = results
    assert (same_names, none, some) == (names, 0, 9)
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("kind", "xla", "expected"), [("gpu", "auto", "gpu"), ("gpu", False, None), ("cpu", True, None)]
)
def test_only_a_gpu_with_xla_gets_them(kind, xla, expected):
    hardware = Hardware(kind, "device", 1, 2**34, (7, 0))
    assert choose(Runtime(xla=xla), hardware, Cluster()).compiled_for == expected
