"""The update rules, as the published recipes define them, and their use on a whole model.

Keras's SGD differs twice: its weight decay bypasses the momentum, which makes it ten times weaker,
and it keeps the learning rate inside the velocity, which matters whenever the rate changes.
Model Garden's LARS adds the decay before taking the gradient's norm; MLPerf's, and this, after.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
import tf_keras as keras
from tensorflow import Tensor

from trainer.config import Recipe
from trainer.extending import Optimizer, create_user_optimizer
from trainer.models import cpu_kernels
from trainer.models.factory import batch_norm_layers, find_head
from trainer.registry import OPTIMIZERS
from trainer.training.variables import get, put_if, zeros_like

Slots = dict[str, Tensor]


class SGD(Optimizer):
    """It updates in place with one fused kernel, which matters wherever XLA is off."""

    def update_in_place(
        self,
        weight: Any,
        gradient: Tensor,
        slots: Slots,
        rate: Tensor,
        decay: float,
        enabled: Tensor | None,
    ) -> None:
        gradient, rate = self._gradient_and_rate(get(weight), gradient, rate, decay)
        momentum = tf.constant(self.recipe.momentum, tf.float32)
        if enabled is not None:
            gradient, rate = tf.where(enabled, gradient, 0.0), tf.where(enabled, rate, 0.0)
            momentum = tf.where(enabled, momentum, 1.0)
        tf.raw_ops.ResourceApplyMomentum(
            var=weight.handle,
            accum=slots["momentum"].handle,
            lr=rate,
            grad=gradient,
            momentum=momentum,
            use_nesterov=self.recipe.nesterov,
        )

    def _gradient_and_rate(
        self, weight: Tensor, gradient: Tensor, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensor]:
        return gradient + decay * weight if decay else gradient, rate


class SGDW(SGD):
    """Its decay is decoupled: a weight shrinks by `decay` times the rate's share of its peak."""

    def update_in_place(
        self,
        weight: Any,
        gradient: Tensor,
        slots: Slots,
        rate: Tensor,
        decay: float,
        enabled: Tensor | None,
    ) -> None:
        if decay and (peak := self.recipe.scaled_rate(self.recipe.learning_rate)):
            put_if(enabled, weight, get(weight) * (1 - rate * (decay / peak)))
        super().update_in_place(weight, gradient, slots, rate, 0.0, enabled)


class LARS(SGD):
    """Unlike SGD, it keeps the rate inside the velocity."""

    def _gradient_and_rate(
        self, weight: Tensor, gradient: Tensor, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensor]:
        trust = 1.0
        if weight.shape.rank > 1:
            weight_norm, gradient_norm = tf.norm(weight), tf.norm(gradient)
            ratio = self.recipe.lars_trust * weight_norm / (gradient_norm + decay * weight_norm)
            trust = tf.where((weight_norm > 0) & (gradient_norm > 0), ratio, 1.0)
        decayed, _ = super()._gradient_and_rate(weight, gradient, rate, decay)
        return decayed * (rate * trust), tf.ones_like(rate)


class AdamW(Optimizer):
    """The decay is multiplied by the rate, and stays out of the moments."""

    _EPSILON = 1e-8

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: Slots,
        rate: Tensor,
        decay: float,
        step: Tensor,
    ) -> tuple[Tensor, Slots]:
        def corrected(moment: Tensor, beta: float) -> Tensor:
            # 1 - beta ** step would keep only four digits of the first steps' 0.001.
            return moment / -tf.math.expm1(step * math.log(beta)) if beta else moment

        (beta_1, beta_2), epsilon = self.recipe.adam_betas, self.recipe.adam_epsilon
        first = beta_1 * state["momentum"] + (1 - beta_1) * gradient
        second = beta_2 * state["second_moment"] + (1 - beta_2) * tf.square(gradient)
        root = tf.sqrt(corrected(second, beta_2))
        root += self._EPSILON if epsilon == "auto" else epsilon
        direction = corrected(first, beta_1) / root + decay * weight
        weight -= rate * self._trust(weight, direction) * direction
        return weight, {"momentum": first, "second_moment": second}

    def _trust(self, weight: Tensor, direction: Tensor) -> Tensor | float:
        return 1.0


class LAMB(AdamW):
    """As in timm, each kernel moves by the rate times its own norm."""

    clip_norm = 1.0
    _EPSILON = 1e-6

    def _trust(self, weight: Tensor, direction: Tensor) -> Tensor | float:
        if weight.shape.rank <= 1:
            return 1.0
        weight_norm, direction_norm = tf.norm(weight), tf.norm(direction)
        return tf.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)


def create_optimizer(recipe: Recipe) -> Optimizer:
    if callable(recipe.optimizer):
        return create_user_optimizer(recipe)
    rule = OPTIMIZERS[recipe.optimizer]
    optimizer = globals()[rule.name](recipe)
    optimizer.slots = rule.slots
    return optimizer


class ModelOptimizer:
    """Applies the recipe's optimizer to every weight of a model, and holds the slots."""

    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        self._optimizer = create_optimizer(recipe)
        update = self._optimizer.update  # XLA may not be able to compile a user's.
        self._update = update if callable(recipe.optimizer) else cpu_kernels.in_one_pass(update)
        clip_norm = recipe.clip_norm
        self._clip_norm = self._optimizer.clip_norm if clip_norm == "auto" else clip_norm
        self.weights = model.trainable_variables
        self.slots = [{name: zeros_like(w) for name in self._optimizer.slots} for w in self.weights]
        in_batch_norm = {id(v) for layer in batch_norm_layers(model) for v in layer.variables}
        is_decayed = {
            "kernels": lambda weight: weight.shape.rank > 1,
            "all_but_batch_norm": lambda weight: id(weight) not in in_batch_norm,
            "all": lambda weight: True,
        }[recipe.weight_decay_on]
        self._decays = [recipe.weight_decay if is_decayed(w) else 0.0 for w in self.weights]
        in_head = {id(weight) for weight in find_head(model).weights}
        self._factors = [recipe.head_rate_factor if id(w) in in_head else 1 for w in self.weights]

    def apply(
        self,
        gradients: list[tf.Tensor],
        rate: tf.Tensor,
        enabled: tf.Tensor | None,
        step: tf.Tensor | int = 1,
    ) -> None:
        """If `enabled` is false nothing changes. A branch would make a GPU wait for the host."""
        rule, step = self._optimizer, tf.cast(step, tf.float32)
        if self._clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        for weight, gradient, slots, decay, factor in zip(
            self.weights, gradients, self.slots, self._decays, self._factors, strict=True
        ):
            own_rate = rate if factor == 1 else rate * factor
            if isinstance(rule, SGD):
                rule.update_in_place(weight, gradient, slots, own_rate, decay, enabled)
            else:
                state = {name: get(slot) for name, slot in slots.items()}
                value, state = self._update(get(weight), gradient, state, own_rate, decay, step)
                put_if(enabled, weight, value)
                for name, slot in slots.items():
                    put_if(enabled, slot, state[name])
            if weight.constraint:
                put_if(enabled, weight, weight.constraint(get(weight)))
