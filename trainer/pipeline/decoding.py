"""Encoded bytes to RGB pixels."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

ChooseWindow = Callable[[tf.Tensor], tf.Tensor]
"""From an image's [height, width, channels] to the [top, left, height, width] that is wanted."""


def whole(shape: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0, 0], shape[:2]], 0)


def decode(encoded: tf.Tensor, choose: ChooseWindow = whole) -> tf.Tensor:
    """Of a JPEG, only the window is decoded. The bytes decide the format, not the file's name."""

    def jpeg() -> tf.Tensor:
        window = choose(tf.image.extract_jpeg_shape(encoded))
        return tf.image.decode_and_crop_jpeg(encoded, window, 3, dct_method="INTEGER_ACCURATE")

    def other() -> tf.Tensor:
        image = tf.io.decode_image(encoded, channels=3, expand_animations=False)
        top, left, height, width = tf.unstack(choose(tf.shape(image)), 4)
        return image[top : top + height, left : left + width]

    image = tf.cond(tf.strings.substr(encoded, 0, 2) == b"\xff\xd8", jpeg, other)
    image.set_shape([None, None, 3])
    return image
