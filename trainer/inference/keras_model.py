"""The network as plain Keras 3 layers, or else in the format that `tf_keras` opens."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from trainer.config import Config
from trainer.models.layers import Gelu, LayerScale, PositionEmbedding, SeededDropout, SelfAttention
from trainer.models.resnet import Blur

_TOLERANCE = 1e-3  # Of the logits' size.
_LIKE_KERAS = ("tf_keras.", Gelu.__module__)
_OF_TRAINING = ("_initializer", "_regularizer", "_constraint", "dtype", "trainable")


class Untranslatable(Exception):
    """Its text says what Keras 3 lacks."""


def from_pixels(model: tf_keras.Model, config: Config) -> tf_keras.Model:
    pixels = tf_keras.Input(_shape(config), name="pixels")
    images = tf_keras.layers.Rescaling(**_rescaling(config))(pixels)
    logits = model(images)
    if config.input.eval_flip:
        logits = tf_keras.layers.Average()([logits, model(tf.reverse(images, [2]))])
    return tf_keras.Model(pixels, logits)


def in_keras_3(model: tf_keras.Model, config: Config) -> keras.Model:
    """Translates the model layer by layer, and checks that the two compute the same."""
    pixels = keras.Input(_shape(config), name="pixels")
    normalised = keras.layers.Rescaling(**_rescaling(config), name="normalise")(pixels)
    logits = _applied(model, normalised, taken={"pixels", "normalise"})
    flips = config.input.eval_flip
    translated = keras.Model(pixels, logits, name="one_view" if flips else model.name)
    if flips:
        pixels = keras.Input(_shape(config), name="pixels")
        views = [translated(pixels), translated(keras.ops.flip(pixels, 2))]
        translated = keras.Model(pixels, keras.layers.Average()(views), name="with_flipped")
    size = config.input.eval_size
    trial = np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype(np.float32)
    expected, found = (np.array(m(trial)) for m in (from_pixels(model, config), translated))
    if not np.abs(found - expected).max() <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise Untranslatable("layers that compute the same")
    return translated


def _shape(config: Config) -> tuple[int | None, int | None, int]:
    size = None if config.model.network.takes_any_size else config.input.eval_size
    return size, size, 3


def _rescaling(config: Config) -> dict[str, list[float]]:
    mean, std = np.array(config.input.mean), np.array(config.input.std)
    return {"scale": (1 / (255 * std)).tolist(), "offset": (-mean / std).tolist()}


def _unique(name: str, taken: set[str]) -> str:
    """Nested models become one graph, in which Keras 3 allows no name twice."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    free = next(one for one in itertools.chain([name], numbered) if one not in taken)
    taken.add(free)
    return free


def _applied(layer: Any, inputs: Any, taken: set[str]) -> Any:
    if isinstance(layer, tf_keras.Sequential):
        for inner in layer.layers:
            inputs = _applied(inner, inputs, taken)
        return inputs
    if isinstance(layer, tf_keras.Model) and layer.inputs and len(layer.inputs) == 1:
        return _graph(layer, inputs, taken)
    name = _unique(layer.name, taken)
    if isinstance(layer, SeededDropout):
        noise_shape = (None, *[1] * (len(inputs.shape) - 1)) if layer.whole else None
        return keras.layers.Dropout(layer.rate, noise_shape, name=name)(inputs)
    if isinstance(layer, Blur):
        blur = keras.layers.DepthwiseConv2D(
            3, layer.stride, use_bias=False, trainable=False, name=name
        )
        padding = keras.layers.ZeroPadding2D(1, name=_unique(f"{name}_padding", taken))
        outputs = blur(padding(inputs))
        blur.set_weights([Blur.kernel(inputs.shape[-1])])
        return outputs
    if isinstance(layer, Gelu):
        return keras.layers.Activation("gelu", name=name)(inputs)
    if isinstance(layer, LayerScale):
        return _scaled(inputs, name, *layer.get_weights())
    if isinstance(layer, PositionEmbedding):
        return _scaled(inputs, name, np.ones(inputs.shape[-1]), *layer.get_weights())
    if isinstance(layer, SelfAttention):
        return _attention(layer, inputs, name)
    return _standard(layer, inputs, name)


def _scaled(inputs: Any, name: str, factors: np.ndarray, table: np.ndarray | None = None) -> Any:
    """A factor for each channel, and then any table that is added to each image."""
    axes = "abcd"[: len(inputs.shape)]
    layer = keras.layers.EinsumDense(
        f"{axes},{axes[-1]}->{axes}",
        inputs.shape[1:],
        bias_axes=None if table is None else axes[1:],
        name=name,
    )
    outputs = layer(inputs)
    layer.set_weights([factors] if table is None else [factors, table])
    return outputs


def _attention(layer: SelfAttention, inputs: Any, name: str) -> Any:
    attention = keras.layers.MultiHeadAttention(
        layer.heads, inputs.shape[-1] // layer.heads, name=name
    )
    outputs = attention(inputs, inputs)
    kernels, biases, *of_output = layer.get_weights()
    pairs = zip(np.split(kernels, 3, -1), np.split(biases, 3), strict=True)
    values = zip([*itertools.chain(*pairs), *of_output], attention.weights, strict=True)
    attention.set_weights([value.reshape(weight.shape) for value, weight in values])
    return outputs


def _graph(model: tf_keras.Model, inputs: Any, taken: set[str]) -> Any:
    made = {id(model.inputs[0]): inputs}
    for layer in model.layers[1:]:
        node = layer.inbound_nodes[0]
        given = node.input_tensors
        sources = given if isinstance(given, list) else [given]
        if isinstance(node.outputs, list | dict) or any(id(one) not in made for one in sources):
            raise Untranslatable(f"counterpart of {layer.name}")
        ours = [made[id(one)] for one in sources]
        made[id(node.outputs)] = _applied(
            layer, ours if isinstance(given, list) else ours[0], taken
        )
    if id(model.outputs[0]) not in made:
        raise Untranslatable("counterpart of a layer that is used twice")
    return made[id(model.outputs[0])]


def _standard(layer: Any, inputs: Any, layer_name: str) -> Any:
    name = type(layer).__name__
    kind = getattr(keras.layers, name, None)
    if kind is None or name == "Lambda" or not type(layer).__module__.startswith(_LIKE_KERAS):
        raise Untranslatable(f"{name} layer")
    accepted = {"name", *inspect.signature(kind.__init__).parameters}
    settings = {
        k: v
        for k, v in layer.get_config().items()
        if k in accepted and not k.endswith(_OF_TRAINING)
    }
    if name == "BatchNormalization":
        [settings["axis"]] = settings["axis"]
    if name == "LayerNormalization" and settings["axis"] == [len(inputs.shape) - 1]:
        settings["axis"] = -1
    try:
        counterpart = kind(**settings | {"name": layer_name})
        outputs = counterpart(inputs)
        counterpart.set_weights(layer.get_weights())
    except (ValueError, TypeError) as error:
        raise Untranslatable(f"{name} layer like {layer.name}") from error
    return outputs
