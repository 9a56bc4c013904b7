"""What the device does to a batch: resize, flip, mix and normalise. All shapes are static."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from trainer.config import Input

Batch = dict[str, tf.Tensor]
"""`image` in uint8 and `label`, and in training either or both of these sets:

- `extent`, each crop's height and width within `image`; `centres`, of the pixels to make; `flip`
- `blend`, the partner's share of every pixel, and `patch`, the top, left, bottom and right of a
  rectangle that is all the partner's
"""

_CUBIC_STEPS = 1024  # TensorFlow's bicubic resize looks its weights up in a table of this size.


class Augmented(NamedTuple):
    pixels: tf.Tensor
    """From 0 to 255, in float32."""
    partner_labels: tf.Tensor | None = None
    partner_shares: tf.Tensor | None = None


def augment(batch: Batch, options: Input) -> Augmented:
    images = _resized(batch, options.resize_method) if "extent" in batch else batch["image"]
    pixels = tf.cast(images, tf.float32)
    return _mixed(pixels, batch) if "blend" in batch else Augmented(pixels)


def normalise(images: tf.Tensor, options: Input) -> tf.Tensor:
    scale = [1 / (255 * std) for std in options.std]
    shift = [mean / std for mean, std in zip(options.mean, options.std, strict=True)]
    return tf.cast(images, tf.float32) * scale - shift


def _resized(batch: Batch, method: str) -> tf.Tensor:
    """What the host's resize and a flip would give, to one level of rounding."""
    centres, (heights, widths) = batch["centres"], tf.split(batch["extent"], 2, 1)
    size = centres.shape[1]
    across = tf.where(batch["flip"][:, None], size - centres, centres)
    images = _resampled(batch["image"], 1, centres * (heights / size) - 0.5, heights, method)
    images = _resampled(images, 2, across * (widths / size) - 0.5, widths, method)
    return tf.clip_by_value(tf.floor(images + 0.5), 0, 255)


def _resampled(
    images: tf.Tensor, axis: int, positions: tf.Tensor, lengths: tf.Tensor, method: str
) -> tf.Tensor:
    before = tf.floor(positions)
    past = positions - before
    if method == "bilinear":
        taps = {0: 1 - past, 1: past}
    else:
        past = tf.round(past * _CUBIC_STEPS) / _CUBIC_STEPS
        taps = {offset: _keys_cubic(tf.abs(past - offset)) for offset in (-1, 0, 1, 2)}

    # Taps that fall outside the crop are dropped, and the others make up for them.
    indices = {offset: tf.clip_by_value(before + offset, 0, lengths - 1) for offset in taps}
    taps = {
        offset: tf.where(indices[offset] == before + offset, w, 0) for offset, w in taps.items()
    }
    total = tf.add_n(list(taps.values()))
    along_axis = [-1, positions.shape[1], 1, 1] if axis == 1 else [-1, 1, positions.shape[1], 1]
    terms = []
    for offset, weights in taps.items():
        lines = tf.gather(images, tf.cast(indices[offset], tf.int32), axis=axis, batch_dims=1)
        terms.append(tf.cast(lines, tf.float32) * tf.reshape(weights / total, along_axis))
    return tf.add_n(terms)


def _keys_cubic(distance: tf.Tensor) -> tf.Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return tf.where(distance < 1, near, far)


def _mixed(pixels: tf.Tensor, batch: Batch) -> Augmented:
    """Neighbouring rows are partners, so the pairs are the same in passes of any even size."""
    rows, size = pixels.shape[:2]
    partners = [min(row ^ 1, rows - 1) for row in range(rows)]
    partner_labels = tf.gather(batch["label"], partners)

    centres = tf.range(size, dtype=tf.float32) + 0.5
    top, left, bottom, right = tf.split(batch["patch"], 4, 1)
    down, across = (centres > top) & (centres < bottom), (centres > left) & (centres < right)
    shares = tf.where(down[:, :, None] & across[:, None, :], 1.0, batch["blend"][:, None, None])
    shares = tf.where(partner_labels[:, None, None] >= 0, shares, 0.0)
    mixed = pixels + shares[..., None] * (tf.gather(pixels, partners) - pixels)
    # A label's share is counted from the pixels, so a patch cut off by the edge counts for less.
    return Augmented(mixed, partner_labels, tf.reduce_mean(shares, [1, 2]))
