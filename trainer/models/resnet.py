"""ResNet v1 and v1.5, with torchvision's padding and layer names so that its weights fit."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tf_keras as keras

from trainer.config import Model
from trainer.models.layers import classifier, image_input

BLOCKS_PER_STAGE = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
_WITHOUT_BOTTLENECKS = ("resnet18", "resnet34")


def resnet(config: Model, num_classes: int) -> keras.Model:
    images = image_input(None)
    x = _norm(_conv(images, 64, 7, 2, "conv1"), config, "bn1")
    # Zeros do for padding here, as nothing is negative after the ReLU.
    x = keras.layers.ZeroPadding2D(1)(keras.layers.ReLU()(x))
    x = keras.layers.MaxPool2D(3, strides=2)(x)
    for stage, blocks in enumerate(BLOCKS_PER_STAGE[config.name]):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _block(x, config, 64 << stage, stride, f"layer{stage + 1}.{block}")
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, classifier(num_classes)(x), name=config.name)


def _block(x: tf.Tensor, config: Model, width: int, stride: int, name: str) -> tf.Tensor:
    # Each entry is a convolution's filters, kernel size and stride.
    if config.name in _WITHOUT_BOTTLENECKS:
        layers = [(width, 3, stride), (width, 3, 1)]
    elif config.version == "v1":
        layers = [(width, 1, stride), (width, 3, 1), (4 * width, 1, 1)]
    else:
        layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]

    shortcut = x
    filters = layers[-1][0]
    if stride > 1 or x.shape[-1] != filters:
        shortcut = _conv(x, filters, 1, stride, f"{name}.downsample.0")
        shortcut = _norm(shortcut, config, f"{name}.downsample.1")
    for number, layer in enumerate(layers, start=1):
        last = number == len(layers)
        x = _conv(x, *layer, f"{name}.conv{number}")
        x = _norm(x, config, f"{name}.bn{number}", zero_gamma=last and config.zero_gamma)
        x = keras.layers.ReLU()(keras.layers.Add()([x, shortcut]) if last else x)
    return x


def _conv(x: tf.Tensor, filters: int, size: int, stride: int, name: str) -> tf.Tensor:
    # With a stride, "same" pads more on one side than the other, and torchvision does not.
    if stride > 1 and size > 1:
        x = keras.layers.ZeroPadding2D(size // 2)(x)
    return keras.layers.Conv2D(
        filters,
        size,
        stride,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal"),
        name=name,
    )(x)


def _norm(x: tf.Tensor, config: Model, name: str, zero_gamma: bool = False) -> Any:
    return keras.layers.BatchNormalization(
        momentum=config.batch_norm_momentum,
        epsilon=config.batch_norm_epsilon,
        gamma_initializer="zeros" if zero_gamma else "ones",
        name=name,
    )(x)
