"""The CPU's joined kernels compute what the plain layers do, and stay out of exports."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

import trainer
from trainer.models import cpu_kernels
from trainer.models.factory import build_model
from trainer.training.optimizers import ModelOptimizer


def built(name, size, precision):
    settings = {"Model.name": name, "Input.image_size": size, "Model.stochastic_depth": 0}
    return build_model(trainer.load_config([], settings), 5, precision)


def compiled_calls(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph
    return sum("_XlaMustCompile" in op.node_def.attr for op in graph.get_operations())


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("vit_tiny_patch16_224", "float32", 2e-4),
        ("convnext_atto", "float32", 2e-4),
        pytest.param("vit_tiny_patch16_224", "mixed_bfloat16", 0.08, marks=pytest.mark.slow),
    ],
)
def test_logits_and_gradients_equal_the_plain_layers(name, precision, tolerance):
    model = built(name, 96, precision)
    for variable in model.variables:  # A new ConvNeXt's blocks add next to nothing.
        if variable.shape.rank == 1:
            variable.assign_add(tf.random.stateless_normal(variable.shape, [1, 2], stddev=0.2))
    images = tf.random.stateless_normal([8, 96, 96, 3], [0, 0])

    def passes():
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_sum(tf.square(logits))
        return [logits, *tape.gradient(loss, model.trainable_variables)]

    joined = tf.function(cpu_kernels.enabled()(passes), autograph=False)
    assert compiled_calls(joined) > 10
    assert compiled_calls(tf.function(model), images) == 0
    for found, expected in zip(joined(), passes(), strict=True):
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("rule", ["adamw", "lamb"])
def test_the_joined_update_equals_the_plain_one(rule):
    def updated(wrap):
        model = keras.Sequential([keras.layers.Dense(200, input_shape=[200])])
        model.weights[0].assign(tf.random.stateless_normal([200, 200], [0, 0]))
        recipe = trainer.load_config([], {"Recipe.optimizer": rule}).recipe
        optimizer = ModelOptimizer(recipe, model)
        for step in (1, 2):
            gradients = [tf.random.stateless_normal(w.shape, [step, 0]) for w in model.weights]
            wrap(optimizer.apply)(gradients, tf.constant(0.1), None, step)
        return model.weights[0].numpy()

    np.testing.assert_allclose(updated(cpu_kernels.enabled()), updated(lambda f: f), atol=1e-5)
