"""What training minimises, and scores as sums that add up over replicas, workers and steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.config import Config, Recipe
from trainer.pipeline.on_device import Augmented, normalise

SUMS = 4
"""The sums are of the loss, top-1 hits, top-5 hits and images."""


class Losses(NamedTuple):
    per_image: tf.Tensor
    """Training minimises the mean of these."""
    logits: tf.Tensor
    labels: tf.Tensor
    """Accuracy is counted by these. A mixed image has the label of its larger share."""


Network = Callable[[tf.Tensor], tf.Tensor]
"""The model in training, from normalised images to logits."""
Objective = Callable[[Network, Augmented], Losses]
"""What the step minimises, as a function of the model and one micro-batch."""


def classification(config: Config, class_weights: Sequence[float] = ()) -> Objective:
    def objective(network: Network, batch: Augmented) -> Losses:
        logits = tf.cast(network(normalise(batch.pixels, config.input)), tf.float32)
        return label_losses(config.recipe, logits, batch, class_weights)

    return objective


def multi_label_classification(
    config: Config, label_sets: Sequence[Sequence[int]], class_weights: Sequence[float] = ()
) -> Objective:
    """Binary cross-entropy. A batch's labels are places in `label_sets`."""
    recipe, longest = config.recipe, max(map(len, label_sets))
    table = np.array([[*own, *[-1] * (longest - len(own))] for own in label_sets], np.int32)

    def objective(network: Network, batch: Augmented) -> Losses:
        logits = tf.cast(network(normalise(batch.pixels, config.input)), tf.float32)

        def multi_hot(labels: tf.Tensor) -> tf.Tensor:
            members = tf.gather(table, tf.maximum(labels, 0))
            return tf.reduce_sum(tf.one_hot(members, logits.shape[-1]), 1)

        # Each label is a choice between two, so smoothing draws it towards a half.
        targets = _mix(batch, multi_hot) * (1 - recipe.label_smoothing) + recipe.label_smoothing / 2
        if recipe.threshold is not None:
            targets = tf.cast(targets > recipe.threshold, tf.float32)
        if callable(recipe.loss):
            losses = tf.cast(recipe.loss(logits, targets), tf.float32)
        else:
            weights = tf.constant(class_weights or 1, tf.float32)
            present, absent = weights * tf.nn.softplus(-logits), tf.nn.softplus(logits)
            reduce = tf.reduce_sum if recipe.loss.startswith("summed") else tf.reduce_mean
            losses = reduce(targets * present + (1 - targets) * absent, -1)
        # There is no top-1 to count, so the labels only tell the images from the padding.
        return Losses(tf.where(batch.labels >= 0, losses, 0.0), logits, tf.minimum(batch.labels, 0))

    return objective


def _mix(batch: Augmented, of: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Blends what a function gives for an image's label and for its partner's."""
    own = of(batch.labels)
    if batch.partner_shares is None:
        return own
    shares = tf.where(batch.labels >= 0, batch.partner_shares, 0.0)
    shares = shares if own.shape.rank == 1 else shares[:, None]
    return own + shares * (of(batch.partner_labels) - own)


def label_losses(
    recipe: Recipe, logits: tf.Tensor, batch: Augmented, class_weights: Sequence[float] = ()
) -> Losses:
    mix = functools.partial(_mix, batch)

    def weight(labels: tf.Tensor) -> tf.Tensor | float:
        if not class_weights:
            return 1.0
        return tf.reduce_sum(tf.one_hot(labels, len(class_weights)) * class_weights, -1)

    _, labels, partners, shares = batch
    shares = shares if shares is None else tf.where(labels >= 0, shares, 0.0)
    if recipe.loss == "cross_entropy":  # It is linear in the targets, so its losses can be mixed.
        losses = mix(lambda one: weight(one) * cross_entropy(logits, one, recipe.label_smoothing))
    else:
        targets = mix(lambda one: _targets(tf.maximum(one, 0), logits, recipe.label_smoothing))
        if recipe.threshold is not None:
            targets = tf.cast(targets > recipe.threshold, tf.float32)
        loss = recipe.loss if callable(recipe.loss) else _BINARY[recipe.loss]
        losses = tf.where(labels >= 0, tf.cast(loss(logits, targets), tf.float32), 0.0)
        if class_weights:
            losses *= mix(weight)
    larger = labels if shares is None else tf.where(shares > 0.5, partners, labels)
    return Losses(losses, logits, larger)


def _targets(labels: tf.Tensor, logits: tf.Tensor, smoothing: float) -> tf.Tensor:
    classes = logits.shape[-1]
    return tf.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0) -> tf.Tensor:
    targets = _targets(labels, logits, smoothing)
    return tf.where(labels >= 0, -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1), 0.0)


def _binary_cross_entropy(
    reduce: Callable[..., tf.Tensor], logits: tf.Tensor, targets: tf.Tensor
) -> tf.Tensor:
    return reduce(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), -1)


_BINARY = {
    "binary_cross_entropy": functools.partial(_binary_cross_entropy, tf.reduce_mean),
    "summed_binary_cross_entropy": functools.partial(_binary_cross_entropy, tf.reduce_sum),
}


def label_rank(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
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
    rank = label_rank(logits, labels)
    columns = [losses, rank < 1, rank < 5, labels >= 0]
    rows = tf.stack([tf.cast(column, tf.float32) for column in columns], -1)
    return tf.reduce_sum(tf.where(labels[:, None] >= 0, rows, 0.0), 0)


def class_sums(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Each class's top-1 hits, followed by each class's images."""
    members = tf.one_hot(labels, logits.shape[-1])
    hits = tf.where(label_rank(logits, labels)[:, None] < 1, members, 0.0)
    return tf.concat([tf.reduce_sum(hits, 0), tf.reduce_sum(members, 0)], 0)
