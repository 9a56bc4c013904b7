"""The training step, and the compiled loop that runs many of them, for every strategy."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from orbit.utils import loop_fns

from trainer.config import Config
from trainer.errors import TrainerError
from trainer.models.layers import dropout_seeded_by
from trainer.models.tracing import forward
from trainer.pipeline.on_device import Batch, augment, normalise
from trainer.runtime.devices import Devices
from trainer.training import scoring, variables
from trainer.training.packing import Packer
from trainer.training.plan import BatchLayout
from trainer.training.schedule import learning_rate
from trainer.training.state import TrainState
from trainer.training.timeline import Timeline
from trainer.training.variables import get, put

Parts = list[tf.Tensor]
"""The gradients, packed if they are to be all-reduced, followed by the score sums."""


def compiled(function: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    # TPUStrategy compiles all that it runs by itself.
    by_us = devices.choices.xla and devices.choices.strategy != "tpu"
    if not by_us:
        return function
    program = tf.function(function, jit_compile=True, autograph=False)
    # Given a bare tf.function, MirroredStrategy would compile all replicas into one program.
    return lambda *arguments: program(*arguments)


def _after(event: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([event]), tf.device(tensor.device):
        return tf.identity(tensor)


@dataclasses.dataclass(frozen=True)
class LoopResult:
    sums: np.ndarray
    seconds: float
    input_wait_seconds: float
    skipped_images: int
    """Damaged ones, which the pipeline replaced with padding."""


class TrainStep:
    def __init__(
        self,
        config: Config,
        devices: Devices,
        state: TrainState,
        layout: BatchLayout,
        timeline: Timeline,
    ) -> None:
        self._config, self._devices, self._state = config, devices, state
        self._layout, self._timeline = layout, timeline
        self._strategy = devices.strategy
        self._central = devices.choices.strategy == "central_storage"
        with self._strategy.scope():
            self._sums = variables.new_variable(tf.zeros(scoring.SUMS))
            accumulated = [*state.optimizer.weights, self._sums] * (layout.accumulation_steps > 1)
            self._accumulators = [variables.zeros_like(v, per_replica=True) for v in accumulated]
        halve = self._has_copies and devices.choices.half_precision_all_reduce
        self._packer = Packer(
            [weight.shape for weight in state.optimizer.weights],
            devices.choices.precision.removeprefix("mixed_") if halve else "float32",
            # On a TPU the compiler combines all-reduces by itself.
            join=self._has_copies and devices.choices.strategy != "tpu",
        )
        self.forward_backward = compiled(self._forward_backward, devices)
        self.update = compiled(self._update, devices)
        self._accumulate = compiled(self._add_to_accumulators, devices)
        self._statistics = compiled(self._packed_statistics, devices)
        self._drain = compiled(self._empty_accumulators, devices)
        self._count = compiled(self._images_so_far, devices)
        self.loop = tf.function(self._loop)

    def run(self, batches: Any, steps: int) -> LoopResult:
        """Returns once the devices have finished. Raises if the numbers have gone bad."""
        result = self._timed(batches, steps, self._layout.accumulation_steps)
        if failed_at := int(self._state.value(self._state.guard.failed_at)):
            rate = float(learning_rate(self._timeline, failed_at - 1))
            raise TrainerError(self._state.guard.explain(failed_at, rate))
        return result

    def rehearse(self, batches: Any) -> None:
        """Compiles the step and proves that it fits in memory, leaving the state as it was."""
        before = self._state.read()
        self._timed(batches, 1, passes=1)
        self._state.write(before)

    def _timed(self, batches: Any, steps: int, passes: int) -> LoopResult:
        started = time.perf_counter()
        skipped_before = self._state.value(self._state.guard.skipped_steps)
        variables.from_host(self._strategy, self._sums, np.zeros(scoring.SUMS, np.float32))
        waited = float(self.loop(batches, tf.constant(steps), tf.constant(passes)))
        sums = self._state.value(self._sums)
        skipped = self._state.value(self._state.guard.skipped_steps) - skipped_before
        padding = int((steps - skipped) * self._layout.global_batch - sums[-1])
        return LoopResult(sums, time.perf_counter() - started, waited, padding)

    def _loop(self, batches: Any, steps: tf.Tensor, passes: tf.Tensor) -> tf.Tensor:
        """Returns the seconds spent waiting for input."""

        def repeat(body: Callable[[Any], tf.Tensor], count: tf.Tensor) -> tf.Tensor:
            loop = loop_fns.create_tf_while_loop_fn_with_state(body)
            return loop(batches, count, tf.zeros([], tf.float64), tf.add)

        def step(_: Any) -> tf.Tensor:
            # A skipped step must undo what its forward passes did to batch norm.
            may_skip = self._state.guard.scales_loss
            before = self._beside_variables(self._statistics) if may_skip else None
            if not self._accumulators:
                return self._one_pass(batches, self._finish, before)
            waited = repeat(lambda _: self._one_pass(batches, self._accumulate), passes)
            self._beside_variables(lambda before: self._finish(self._drain(), before), before)
            return waited

        return repeat(step, steps)

    @tf.autograph.experimental.do_not_convert
    def _one_pass(self, batches: Any, then: Callable[..., None], *arguments: Any) -> tf.Tensor:
        asked = tf.timestamp()
        kind = self._devices.hardware.kind
        idle_since = tf.maximum(asked, self._time_of_last_pass()) if kind == "gpu" else asked
        with tf.control_dependencies([asked]):
            batch = next(batches)
        with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
            arrived = tf.timestamp()
        if kind == "cpu":  # The pass may take every thread, and the clock would be read after it.
            batch = tf.nest.map_structure(partial(_after, arrived), batch, expand_composites=True)

        if self._central:
            parts = self._strategy.run(self.forward_backward, (batch,))
            copies = map(self._strategy.experimental_local_results, parts)
            self._beside_variables(lambda: then([tf.add_n(part) for part in copies], *arguments))
        else:
            self._strategy.run(
                lambda batch, *rest: then(self.forward_backward(batch), *rest), (batch, *arguments)
            )
        return tf.maximum(arrived - idle_since, 0)

    def _time_of_last_pass(self) -> tf.Tensor:
        """When it ends. A GPU works through a queue, so it may be busy while the host waits."""
        images = self._strategy.experimental_local_results(self._beside_variables(self._count))[0]
        with tf.device("CPU:0"):
            # Always zero, but the host must have the count to know that.
            arrived = tf.cast(tf.minimum(images, 0), tf.float64)
            with tf.control_dependencies([arrived]):
                return tf.timestamp() + arrived

    def _images_so_far(self) -> tf.Tensor:
        return get((self._accumulators or [self._sums])[-1])[-1]

    @tf.autograph.experimental.do_not_convert
    def _beside_variables(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs once for each copy of the variables."""
        if not self._central:
            return self._strategy.run(function, arguments)
        with tf.device(self._devices.parameter_device):
            return function(*arguments)

    def _forward_backward(self, batch: Batch) -> Parts:
        state, layout = self._state, self._layout

        def seed() -> tf.Tensor:
            # The pixels tell replicas and passes apart, whatever the hardware.
            return tf.stack([get(state.step), tf.reduce_sum(tf.cast(batch["image"][0], tf.int64))])

        pixels, partners, shares = augment(
            batch, self._config.input, self._devices.choices.resize_by
        )
        images, labels = normalise(pixels, self._config.input), batch["label"]
        smoothing = self._config.recipe.label_smoothing
        with tf.GradientTape() as tape, dropout_seeded_by(seed):
            logits = tf.cast(forward(state.model, images, training=True), tf.float32)
            losses = scoring.cross_entropy(logits, labels, smoothing)
            if shares is not None:
                shares = tf.where(labels >= 0, shares, 0.0)
                losses += shares * (scoring.cross_entropy(logits, partners, smoothing) - losses)
                labels = tf.where(shares > 0.5, partners, labels)  # For the accuracy alone.
            penalties = [tf.cast(penalty, tf.float32) for penalty in state.model.losses]
            loss = tf.add_n([tf.reduce_mean(losses), *map(tf.reduce_sum, penalties)])
            loss /= layout.replicas * layout.accumulation_steps
            if state.guard.scales_loss:
                loss *= get(state.guard.scale)
        gradients = tape.gradient(loss, state.optimizer.weights, unconnected_gradients="zero")
        gradients = list(map(tf.convert_to_tensor, gradients))
        sums = scoring.score_sums(logits, labels, losses)
        return [*(gradients if self._accumulators else self._packer.pack(gradients)), sums]

    def _add_to_accumulators(self, parts: Parts) -> None:
        for accumulator, part in zip(self._accumulators, parts, strict=True):
            variables.add(accumulator, part)

    def _empty_accumulators(self) -> Parts:
        parts = [get(accumulator) for accumulator in self._accumulators]
        for accumulator, part in zip(self._accumulators, parts, strict=True):
            put(accumulator, tf.zeros_like(part))
        return [*self._packer.pack(parts[:-1]), parts[-1]]

    def _packed_statistics(self) -> tf.Tensor:
        # The leading zero gives a network without batch norm something to send.
        return tf.concat([[0.0], *(tf.reshape(get(v), [-1]) for v in self._state.statistics)], 0)

    @property
    def _has_copies(self) -> bool:
        return self._layout.replicas > 1 and not self._central

    def _finish(self, parts: Parts, statistics_before: tf.Tensor | None) -> None:
        statistics = self._statistics()
        if self._has_copies:
            # Averaging batch norm at every step keeps the replicas identical, so that evaluation
            # and a resumed run see exactly what the checkpoint holds.
            replica, options = tf.distribute.get_replica_context(), self._devices.communication
            packs = replica.all_reduce("SUM", parts[:-1], options)
            rest = [parts[-1], statistics / self._layout.replicas]
            sums, statistics = replica.all_reduce("SUM", rest, options)
            parts = [*packs, sums]
        self.update(parts, statistics, statistics_before)

    def _update(self, parts: Parts, statistics: tf.Tensor, before: tf.Tensor | None) -> None:
        state, guard = self._state, self._state.guard
        gradients, sums = self._packer.unpack(parts[:-1]), parts[-1]
        checked = [sums, statistics, *(gradients if guard.scales_loss else [])]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in checked])
        if guard.scales_loss:
            unscale = 1 / get(guard.scale)
            gradients = [gradient * unscale for gradient in gradients]
            statistics = tf.where(finite, statistics, before)

        step = get(state.step)
        rate = learning_rate(self._timeline, step)
        # Without XLA, the decay terms would be computed first and lie in memory all through the
        # step, and a weight that the backward pass still reads would be copied.
        with tf.control_dependencies([tf.group(gradients)]):
            state.optimizer.apply(gradients, rate, finite if guard.scales_loss else None)
        if guard.scales_loss or self._has_copies:
            sizes = [variable.shape.num_elements() for variable in state.statistics]
            values = tf.split(statistics, [1, *sizes])[1:]
            for variable, value in zip(state.statistics, values, strict=True):
                put(variable, tf.reshape(value, variable.shape))
        if state.averaged:
            # At first the average follows closely, or it would long remember the random start.
            early = 9 / (tf.cast(step, tf.float32) + 10)
            pace = tf.where(finite, tf.maximum(1 - self._config.recipe.ema_decay, early), 0.0)
            for variable, average in state.averaged:
                variables.add(average, pace * (get(variable) - get(average)))
        variables.add(self._sums, tf.where(finite, sums, 0.0))
        guard.record(finite, step + 1)
        put(state.step, step + 1)
