"""Loss and accuracy, kept as sums so that they add up over replicas, workers and steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from trainer.records.run import Scores

SUMS = 4
"""Loss, top-1 hits, top-5 hits and images."""


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0) -> tf.Tensor:
    classes = logits.shape[-1]
    targets = tf.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
    return tf.where(labels >= 0, -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1), 0.0)


def rank_of(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """How many classes beat the true one."""
    classes = tf.range(logits.shape[-1])
    is_label = classes == labels[:, None]
    own = tf.reduce_sum(tf.where(is_label, logits, 0.0), -1, keepdims=True)
    # Ties go to the lower class, as in argmax. tf.nn.in_top_k would count them all as correct.
    beats = (own > logits) | ((own == logits) & (classes >= labels[:, None]))
    rank = tf.reduce_sum(tf.cast(~beats, tf.int32), -1)
    return tf.where(tf.math.is_nan(own[:, 0]), max(logits.shape[-1], 5), rank)


def score_sums(logits: tf.Tensor, labels: tf.Tensor, losses: tf.Tensor) -> tf.Tensor:
    """Rows of padding count for nothing."""
    rank = rank_of(logits, labels)
    columns = [losses, rank < 1, rank < 5, labels >= 0]
    rows = tf.stack([tf.cast(column, tf.float32) for column in columns], -1)
    return tf.reduce_sum(tf.where(labels[:, None] >= 0, rows, 0.0), 0)


def to_scores(sums: Sequence[float]) -> Scores | None:
    loss, top_1, top_5, images = map(float, sums)
    if not images:
        return None
    return Scores(
        loss=loss / images if math.isfinite(loss) else None,
        top_1=top_1 / images,
        top_5=top_5 / images,
        images=round(images),
    )
