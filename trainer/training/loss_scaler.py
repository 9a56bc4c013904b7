"""Dynamic loss scaling, and the verdict on steps whose numbers are not finite.

Keras's LossScaleOptimizer lets a skipped step spoil batch norm, and skips for ever without a word.
"""

from __future__ import annotations

import tensorflow as tf

from trainer.training.variables import add, get, new_variable, put

INITIAL_SCALE = 2.0**15
GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24


class LossScaler:
    """Has the same variables in every precision, so that a checkpoint fits them all."""

    def __init__(self, precision: str, max_skipped_steps: int) -> None:
        self.scales_loss = precision == "mixed_float16"
        self._patience = max_skipped_steps if self.scales_loss else 1
        self.scale = new_variable(INITIAL_SCALE)
        self.good_steps = new_variable(0, tf.int64)
        self.skipped_steps = new_variable(0, tf.int64)
        self.streak = new_variable(0, tf.int64)
        self.failed_at = new_variable(0, tf.int64)
        """The step that ended the run, counting from 1; 0 while there is none."""

    def record(self, finite: tf.Tensor, step: tf.Tensor) -> None:
        zero = tf.zeros([], tf.int64)
        streak = tf.where(finite, zero, get(self.streak) + 1)
        put(self.streak, streak)
        failed_at = get(self.failed_at)
        put(
            self.failed_at, tf.where((failed_at == 0) & (streak >= self._patience), step, failed_at)
        )
        if not self.scales_loss:
            return
        add(self.skipped_steps, tf.cast(~finite, tf.int64))
        good_steps = tf.where(finite, get(self.good_steps) + 1, zero)
        put(self.good_steps, good_steps % GROWTH_INTERVAL)
        factor = tf.where(finite, tf.where(good_steps == GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        put(self.scale, tf.clip_by_value(get(self.scale) * factor, 1.0, _LARGEST_SCALE))

    def explain(self, step: int, rate: float) -> str:
        cause = (
            f"The likely cause is too high a learning rate (it was {rate:.4g}): lower "
            "Recipe.learning_rate or raise Recipe.warmup_epochs"
        )
        if self.scales_loss:
            return (
                f"float16 overflowed in {self._patience} steps in a row, up to step {step:,}: the "
                f"loss or its gradients are not finite. {cause}, or use a wider precision."
            )
        return f"The loss or a batch-norm statistic is not finite at step {step:,}. {cause}."
