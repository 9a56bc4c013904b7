"""Crops, resizes and flips on the host; normalising on the device."""

from __future__ import annotations

import tensorflow as tf

from trainer.config import Input
from trainer.pipeline.decoding import decode, whole
from trainer.pipeline.order import Draw, seed_for
from trainer.pipeline.reading import Sample


def centre_window(shape: tf.Tensor, fraction: float) -> tf.Tensor:
    short_side = tf.cast(tf.minimum(shape[0], shape[1]), tf.float32)
    side = tf.maximum(tf.cast(short_side * fraction, tf.int32), 1)
    return tf.concat([(shape[:2] - side + 1) // 2, [side, side]], 0)


def random_window(shape: tf.Tensor, seed: tf.Tensor, options: Input) -> tf.Tensor:
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        seed=seed,
        min_object_covered=options.crop_min_cover,
        aspect_ratio_range=options.crop_aspect_ratio,
        area_range=options.crop_area,
        max_attempts=options.crop_attempts,
        use_image_if_no_bounding_boxes=True,
    )
    window = tf.concat([corner[:2], size[:2]], 0)
    if options.crop_fallback == "whole":
        return window
    # The sampler returns the whole image when it gives up.
    gave_up = tf.reduce_all(window == whole(shape))
    return tf.cond(
        gave_up, lambda: centre_window(shape, options.eval_crop_fraction), lambda: window
    )


def resize(image: tf.Tensor, size: int, options: Input) -> tf.Tensor:
    """Back to uint8, which is a quarter of the bytes to batch and to send to the device."""
    pixels = tf.image.resize(image, [size, size], options.resize_method) + 0.5
    if options.resize_method == "bicubic":
        pixels = tf.clip_by_value(pixels, 0, 255)
    return tf.cast(pixels, tf.uint8)


def training_image(
    sample: Sample, position: tf.Tensor, seed: int, size: int, options: Input
) -> tf.Tensor:
    """`position` counts images from the start of the run, over all workers."""
    crop_seed = seed_for(seed, Draw.CROP, position)
    crop = decode(sample["encoded"], lambda shape: random_window(shape, crop_seed, options))
    image = resize(crop, size, options)
    if not options.flip:
        return image
    flip = tf.random.stateless_uniform([], seed_for(seed, Draw.FLIP, position)) < 0.5
    return tf.cond(flip, lambda: tf.reverse(image, [1]), lambda: image)


def evaluation_image(encoded: tf.Tensor, options: Input) -> tf.Tensor:
    crop = decode(encoded, lambda shape: centre_window(shape, options.eval_crop_fraction))
    return resize(crop, options.image_size, options)


def normalise(images: tf.Tensor, options: Input) -> tf.Tensor:
    scale = [1 / (255 * std) for std in options.std]
    shift = [mean / std for mean, std in zip(options.mean, options.std, strict=True)]
    return tf.cast(images, tf.float32) * scale - shift
