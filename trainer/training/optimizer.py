"""Momentum SGD as the published recipes define it.

Keras's differs twice: its weight decay bypasses the momentum, which makes it ten times weaker,
and it keeps the learning rate inside the velocity, which matters whenever the rate changes.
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
        recipe = self._recipe
        momentum: Any = tf.constant(recipe.momentum, tf.float32)
        if enabled is not None:
            rate, momentum = tf.where(enabled, rate, 0.0), tf.where(enabled, momentum, 1.0)
        for weight, velocity, gradient, decayed in zip(
            self.weights, self.velocities, gradients, self._decayed, strict=True
        ):
            if decayed and recipe.weight_decay:
                gradient += recipe.weight_decay * variables.get(weight)
            if enabled is not None:
                gradient = tf.where(enabled, gradient, 0.0)
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=velocity.handle,
                lr=rate,
                grad=gradient,
                momentum=momentum,
                use_nesterov=recipe.nesterov,
            )
