"""Momentum SGD and LARS as the published recipes define them.

Keras's SGD differs twice: its weight decay bypasses the momentum, which makes it ten times weaker,
and it keeps the learning rate inside the velocity, which matters whenever the rate changes.
Model Garden's LARS adds the decay before taking the gradient's norm; MLPerf's, and this, after.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tf_keras as keras

from trainer.config import Recipe
from trainer.models.factory import batch_norm_layers
from trainer.training import variables


class Optimizer:
    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        self._recipe = recipe
        self.weights = model.trainable_variables
        self.velocities = [variables.zeros_like(weight) for weight in self.weights]
        in_batch_norm = {id(v) for layer in batch_norm_layers(model) for v in layer.variables}
        self._decayed = [
            {
                "kernels": weight.shape.rank > 1,
                "all_but_batch_norm": id(weight) not in in_batch_norm,
                "all": True,
            }[recipe.weight_decay_on]
            for weight in self.weights
        ]

    def apply(self, gradients: list[tf.Tensor], rate: tf.Tensor, enabled: tf.Tensor | None) -> None:
        """If `enabled` is false nothing changes. A branch would make a GPU wait for the host."""
        recipe, is_lars = self._recipe, self._recipe.optimizer == "lars"
        outer_rate = tf.ones_like(rate) if is_lars else rate
        momentum: Any = tf.constant(recipe.momentum, tf.float32)
        if enabled is not None:
            outer_rate = tf.where(enabled, outer_rate, 0.0)
            momentum = tf.where(enabled, momentum, 1.0)
        for weight, velocity, gradient, decayed in zip(
            self.weights, self.velocities, gradients, self._decayed, strict=True
        ):
            decay = recipe.weight_decay * decayed
            trust = 1.0
            if is_lars and weight.shape.rank > 1:
                trust = _trust(variables.get(weight), gradient, recipe.lars_trust, decay)
            if decay:
                gradient += decay * variables.get(weight)
            if is_lars:  # It does keep the rate inside the velocity.
                gradient *= rate * trust
            if enabled is not None:
                gradient = tf.where(enabled, gradient, 0.0)
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=velocity.handle,
                lr=outer_rate,
                grad=gradient,
                momentum=momentum,
                use_nesterov=recipe.nesterov,
            )


def _trust(weight: tf.Tensor, gradient: tf.Tensor, coefficient: float, decay: float) -> tf.Tensor:
    of_weight, of_gradient = tf.norm(weight), tf.norm(gradient)
    ratio = coefficient * of_weight / (of_gradient + decay * of_weight)
    return tf.where((of_weight > 0) & (of_gradient > 0), ratio, 1.0)
