"""Chooses which part of an image to take. A window is [top, left, height, width].

Encoded images get their windows one at a time, since the size is known only from the file. Decoded
data gets them for a whole batch at once. The two give the same distribution of windows, but not the
same windows.
"""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from trainer.config import Input
from trainer.datasets.pixel_files import PixelIndex
from trainer.pipeline.decoding import whole

DRAWS_PER_ATTEMPT = 4


def centre_window(shape: tf.Tensor, fraction: float) -> tf.Tensor:
    short_side = tf.cast(tf.minimum(shape[0], shape[1]), tf.float32)
    side = tf.maximum(tf.cast(short_side * fraction, tf.int32), 1)
    return tf.concat([(shape[:2] - side + 1) // 2, [side, side]], 0)


def random_window(
    shape: tf.Tensor, seed: tf.Tensor, options: Input, boxes: tf.Tensor | None = None
) -> tf.Tensor:
    if options.crop_sampler == "squeezed":
        return _window_uniform_in_area(shape, seed, options)
    # Both samplers return the whole image when they give up.
    if options.crop_sampler == "torchvision":
        window = _window_uniform_in_area(shape, seed, options)
    else:
        window = _window_uniform_in_height(shape, seed, options, boxes)
    if options.crop_fallback == "whole":
        return window
    gave_up = tf.reduce_all(window == whole(shape))
    return tf.cond(
        gave_up, lambda: centre_window(shape, options.eval_crop_fraction), lambda: window
    )


def _window_uniform_in_height(
    shape: tf.Tensor, seed: tf.Tensor, options: Input, boxes: tf.Tensor | None
) -> tf.Tensor:
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]) if boxes is None else boxes[None],
        seed=seed,
        min_object_covered=options.crop_min_cover,
        aspect_ratio_range=options.crop_aspect_ratio,
        area_range=options.crop_area,
        max_attempts=options.crop_attempts,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], size[:2]], 0)


def _window_uniform_in_area(shape: tf.Tensor, seed: tf.Tensor, options: Input) -> tf.Tensor:
    """Samples as torchvision, DALI and FFCV do, making all attempts at once. The first fit wins."""
    draws = tf.random.stateless_uniform([options.crop_attempts, 4], seed)
    area_draw, ratio_draw, place_draw = tf.split(draws, [1, 1, 2], 1)
    full = tf.cast(shape[:2], tf.float32)
    smallest, largest = options.crop_area
    tallest, widest = map(math.log, options.crop_aspect_ratio)
    area = tf.reduce_prod(full) * (smallest + (largest - smallest) * area_draw)
    shaping = tf.exp((tallest + (widest - tallest) * ratio_draw) * [-1.0, 1.0])
    if options.crop_sampler == "squeezed":  # Crops are squeezed about as much as the picture is.
        shaping *= full / full[::-1]
    sizes = tf.round(tf.sqrt(area * shaping))
    room = full - sizes
    windows = tf.concat([tf.minimum(tf.floor(place_draw * (room + 1)), room), sizes], 1)
    fits = tf.reduce_all((sizes > 0) & (room >= 0), 1)
    candidates = tf.concat([tf.cast(windows, tf.int32), [whole(shape)]], 0)
    return tf.gather(candidates, tf.argmax(tf.concat([fits, [True]], 0)))


class Boxes:
    """The annotated boxes of a split, in pixels. An image without any is its own box."""

    def __init__(self, index: PixelIndex) -> None:
        counts = np.maximum(index.box_counts, 1)
        fractions = np.tile(np.array([0, 0, 1, 1], np.float32), (counts.sum(), 1))
        fractions[np.repeat(index.box_counts > 0, counts)] = index.boxes
        sides = np.tile(np.repeat(index.shapes, counts, 0), 2).astype(np.float32)
        self._corners = tf.constant(np.floor(fractions * sides))
        self._starts = tf.constant(np.cumsum(np.append(0, counts)), tf.int64)

    def gather(self, numbers: tf.Tensor) -> tf.RaggedTensor:
        """Returns the boxes of the images with these numbers."""
        starts, ends = tf.gather(self._starts, numbers), tf.gather(self._starts, numbers + 1)
        return tf.gather(self._corners, tf.ragged.range(starts, ends))


def random_windows(
    shapes: tf.Tensor, draws: tf.Tensor, options: Input, boxes: tf.RaggedTensor | None = None
) -> tf.Tensor:
    """Draws a window for each of many images, distributed as those of `random_window` are.

    `draws` is uniform in [0, 1), with the shape [images, attempts, DRAWS_PER_ATTEMPT].
    """
    full = tf.cast(shapes, tf.float32)
    size_draw, ratio_draw, top_draw, left_draw = tf.unstack(draws, DRAWS_PER_ATTEMPT, axis=2)
    rows, columns = (side + tf.zeros_like(size_draw) for side in tf.split(full, 2, 1))
    squeezes = options.crop_sampler == "squeezed"
    by_area = squeezes or options.crop_sampler == "torchvision"
    sampler = _sizes_uniform_in_area if by_area else _sizes_uniform_in_height
    height, width, good = sampler(rows, columns, size_draw, ratio_draw, options)
    good &= (height > 0) & (width > 0) & (height <= rows) & (width <= columns)

    # TensorFlow's sampler never takes the last place.
    top, left = (
        tf.minimum(tf.floor(draw * (room + 1 if by_area else room)), room)
        for draw, room in ((top_draw, rows - height), (left_draw, columns - width))
    )
    if boxes is not None:
        good &= _covers_a_box(
            (top, left, top + height, left + width), boxes, options.crop_min_cover
        )
    elif not by_area:
        good &= height * width / (rows * columns) >= options.crop_min_cover

    whole = tf.concat([tf.zeros_like(full), full], 1)
    attempts = tf.concat([tf.stack([top, left, height, width], 2), whole[:, None]], 1)
    first_good = tf.argmax(tf.pad(good, [[0, 0], [0, 1]], constant_values=True), 1)
    windows = tf.gather(attempts, first_good, batch_dims=1)
    if options.crop_fallback == "centre" and not squeezes:
        side = tf.reduce_min(full, 1, keepdims=True)
        side = tf.maximum(tf.floor(side * options.eval_crop_fraction), 1)
        centre = tf.concat([(full - side + 1) // 2, side, side], 1)
        windows = tf.where(tf.reduce_all(windows == whole, 1, keepdims=True), centre, windows)
    return tf.cast(windows, tf.int32)


def _sizes_uniform_in_area(
    rows: tf.Tensor, columns: tf.Tensor, size_draw: tf.Tensor, ratio_draw: tf.Tensor, options: Input
) -> tuple[tf.Tensor, ...]:
    """Returns the heights, widths and validity of the attempts of torchvision's sampler."""
    smallest, largest = options.crop_area
    tallest, widest = map(math.log, options.crop_aspect_ratio)
    area = rows * columns * (smallest + (largest - smallest) * size_draw)
    ratio = tf.exp(tallest + (widest - tallest) * ratio_draw)
    if options.crop_sampler == "squeezed":
        ratio *= columns / rows
    return tf.round(tf.sqrt(area / ratio)), tf.round(tf.sqrt(area * ratio)), tf.constant(True)


def _sizes_uniform_in_height(
    rows: tf.Tensor, columns: tf.Tensor, size_draw: tf.Tensor, ratio_draw: tf.Tensor, options: Input
) -> tuple[tf.Tensor, ...]:
    """Returns the heights, widths and validity of the attempts of TensorFlow's sampler."""
    tallest, widest = options.crop_aspect_ratio
    ratio = tallest + (widest - tallest) * ratio_draw
    smallest, largest = (share * columns * rows for share in options.crop_area)
    low, high = (tf.round(tf.sqrt(area / ratio)) for area in (smallest, largest))
    high = tf.where(tf.round(high * ratio) > columns, tf.floor((columns + 0.5) / ratio), high)
    high = tf.minimum(high, rows)
    height = tf.minimum(low + tf.floor(size_draw * tf.maximum(high - low + 1, 0)), high)

    def area_at(height: tf.Tensor) -> tf.Tensor:
        return height * tf.round(height * ratio)

    # A row more or less may mend what rounding did to the area.
    height = tf.where(area_at(height) < smallest, height + 1, height)
    height = tf.where(area_at(height) > largest, height - 1, height)
    area = area_at(height)
    return height, tf.round(height * ratio), (area >= smallest) & (area <= largest)


def _covers_a_box(edges: tuple[tf.Tensor, ...], boxes: tf.RaggedTensor, share: float) -> tf.Tensor:
    """Whether each attempt covers at least `share` of one of its image's boxes."""
    owners = boxes.value_rowids()
    top, left, bottom, right = (tf.gather(edge, owners) for edge in edges)
    box_top, box_left, box_bottom, box_right = tf.split(boxes.values, 4, 1)
    down = tf.nn.relu(tf.minimum(bottom, box_bottom) - tf.maximum(top, box_top))
    across = tf.nn.relu(tf.minimum(right, box_right) - tf.maximum(left, box_left))
    area = (box_bottom - box_top) * (box_right - box_left)
    covered = (area >= 1) & (down * across / tf.maximum(area, 1) >= share)
    return tf.math.segment_max(tf.cast(covered, tf.int32), owners) > 0
