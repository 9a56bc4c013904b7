"""Scores every validation image exactly once, on any number of replicas and workers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras
from orbit.utils import loop_fns

from trainer.config import Config, Input
from trainer.datasets import separation
from trainer.datasets.image_set import ImageSet
from trainer.datasets.split import Split
from trainer.errors import TrainerError
from trainer.monitor import Monitor
from trainer.pipeline import batches, diagnosis
from trainer.pipeline.iterators import iterate
from trainer.pipeline.on_device import Batch, normalise, received
from trainer.pipeline.readers import PADDING
from trainer.planning.plan import evaluation_label
from trainer.records.run import Scores
from trainer.runtime.devices import Devices
from trainer.tf_internals import forward
from trainer.training import losses
from trainer.training.failures import input_errors_named
from trainer.training.programs import calling_programs, compiled
from trainer.training.state import ModelState
from trainer.training.warm_up import Trial
from trainer.trust.scores import multi_hot, of_labels, of_ranks, with_intervals

_LEFT_OUT = -1e30  # Not minus infinity, which times a target of zero would be NaN.
_HALF = 1 << 16
Answers = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From the logits, the true labels and the groups, to the labels that count as a yes."""


def validation_sums(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    sums = losses.score_sums(logits, labels, losses.cross_entropy(logits, labels))
    return tf.concat([sums, losses.class_sums(logits, labels)], 0)


def evaluation_logits(model: keras.Model, images: tf.Tensor, options: Input) -> tf.Tensor:
    images = normalise(images, options)
    views = [images, tf.reverse(images, [2])] if options.eval_flip else [images]
    logits = [tf.cast(forward(model, view, training=False), tf.float32) for view in views]
    return tf.add_n(logits) / len(views)


class Evaluator:
    """Evaluates as the recipe says, and also plainly where the recipe says more."""

    def __init__(
        self,
        config: Config,
        devices: Devices,
        state: ModelState,
        split: Split,
        replica_batch: int,
        outputs: Sequence[int] = (),
        images: ImageSet | None = None,
        answers: Answers | None = None,
    ) -> None:
        """If `outputs` are given, only they compete. `images` knows groups and sets of labels."""
        units = separation.units_of(images, "validation") if images else np.arange(split.images)

        def create(options: Input, model: keras.Model, outputs: Sequence[int] = ()) -> Pass:
            usual = options, devices, model, split, replica_batch, state.num_classes, outputs
            if images and images.multi_label:
                return MultiLabelPass(units, images, answers, *usual)
            return (
                GroupedPass(units, *usual) if len(np.unique(units)) < len(units) else Pass(*usual)
            )

        self.main = create(config.input, state.final_model, outputs)
        self._passes = [self.main]
        if evaluation_label(config) or outputs:
            plain = dataclasses.replace(config.input, eval_image_size=None, eval_flip=False)
            self._passes.append(create(plain, state.model))

    def trials(self) -> list[Trial]:
        return [one.trial() for one in self._passes]

    def run(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> tuple[Scores, Scores | None]:
        """`between_loops` may raise, to give the evaluation up."""
        scores, *plain = (one.run(monitor, steps_per_loop, between_loops) for one in self._passes)
        return scores, plain[0] if plain else None


class Pass:
    """One model on one view of the images."""

    _NUMBERED = False

    def __init__(
        self,
        options: Input,
        devices: Devices,
        model: keras.Model,
        split: Split,
        replica_batch: int,
        num_classes: int,
        outputs: Sequence[int] = (),
    ) -> None:
        self._classes, self._outputs = num_classes, outputs
        self._options, self._model, self._split = options, model, split
        self._devices, self._strategy = devices, devices.strategy
        self._replica_batch, self._hosts = replica_batch, 1
        self._dataset = self._distributed(self._NUMBERED)
        host_batch = replica_batch * devices.choices.replicas // self._hosts
        # All take as many steps as the host with the most images, and the others pad.
        self._steps = math.ceil(math.ceil(split.images / self._hosts) / host_batch)
        self._score = compiled(self._score_batch, devices)
        self.loop = tf.function(loop_fns.create_tf_while_loop_fn_with_state(self._step))

    def trial(self) -> Trial:
        iterator = iterate(self._dataset)
        trace = functools.partial(self.loop.get_concrete_function, *self._arguments(iterator, 0))
        return Trial("an evaluation", trace, functools.partial(self._run, iterator), [self._score])

    def run(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> Scores:
        iterator, sums = iterate(self._dataset), np.zeros(losses.SUMS + 2 * self._classes)
        with monitor.task("Evaluating", self._steps) as update:
            for done in range(0, self._steps, steps_per_loop):
                between_loops()
                update(done, "")
                sums += self._run(iterator, min(steps_per_loop, self._steps - done))
        sums, of_classes = sums[: losses.SUMS], sums[losses.SUMS :]
        scores = Scores.from_sums(sums.tolist())
        if scores is None or scores.images != self._split.images:
            raise self._miscount(sums[-1])
        return with_intervals(scores, *of_classes.reshape(2, -1))

    def per_image(
        self, monitor: Monitor, between_steps: Callable[[], None], scale: float = 1
    ) -> list[list[Any]]:
        """This worker's images as `score_files.Prediction`s, with the logits times `scale`."""
        self._scale = scale
        iterator = iterate(self._distributed(numbered=True))
        rows: list[tuple[Any, ...]] = []
        predict = compiled(self._predict_batch, self._devices)

        # A TPU's program is named after the function, and "<lambda>" is not a valid name.
        @tf.function(autograph=False)
        def step(iterator: Any) -> Any:
            return self._strategy.run(predict, (next(iterator),))

        with monitor.task("Listing predictions", self._steps) as update:
            for done in range(self._steps):
                between_steps()
                update(done, "")
                for columns in self._strategy.experimental_local_results(step(iterator)):
                    rows += zip(*(column.numpy().tolist() for column in columns), strict=True)
        return [list(row) for row in rows if row[1] != PADDING]

    def _miscount(self, seen: float) -> TrainerError:
        return TrainerError(
            f"Evaluation saw {seen:,.0f} of {self._split.images:,} images. "
            "Check that the data did not change during the run."
        )

    def _distributed(self, numbered: bool) -> Any:
        def host_batches(host: int, hosts: int) -> tf.data.Dataset:
            self._hosts = hosts
            part = batches.share(self._split.images, host, hosts)
            return batches.validation_batches(
                self._split, part, self._options, self._replica_batch, numbered
            )

        return batches.distribute(self._strategy, host_batches)

    def _run(self, iterator: Any, steps: int) -> np.ndarray:
        with self._errors_named(), calling_programs(self._devices):
            return self.loop(*self._arguments(iterator, steps)).numpy()

    def _errors_named(self) -> AbstractContextManager[None]:
        return input_errors_named(lambda: diagnosis.fault_in_validation(self._split))

    def _arguments(self, iterator: Any, steps: int) -> tuple[Any, ...]:
        return iterator, tf.constant(steps), tf.zeros(losses.SUMS + 2 * self._classes), tf.add

    @tf.autograph.experimental.do_not_convert
    def _step(self, iterator: Any) -> tf.Tensor:
        sums = self._strategy.run(self._score, (next(iterator),))
        return self._strategy.reduce("SUM", sums, axis=None)

    def _logits(self, batch: Batch) -> tf.Tensor:
        logits = evaluation_logits(self._model, batch["image"], self._options)
        if not self._outputs:
            return logits
        return tf.where(np.isin(range(self._classes), self._outputs), logits, _LEFT_OUT)

    def _score_batch(self, batch: Batch) -> tf.Tensor:
        return validation_sums(self._logits(batch), received(batch)["label"])

    def _predict_batch(self, batch: Batch) -> tuple[tf.Tensor, ...]:
        batch, logits = received(batch), self._logits(batch) * self._scale
        best = tf.math.top_k(logits).indices[:, 0]
        top_logit, probability = (tf.reduce_max(x, -1) for x in (logits, tf.nn.softmax(logits)))
        rank = losses.label_rank(logits, batch["label"])
        return batch["number"], batch["label"], best, rank, probability, top_logit


class RowsPass(Pass):
    """Every worker gathers some values for each image."""

    TITLE = "Evaluating"
    _NUMBERED = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows = compiled(self._rows_of_batch, self._devices)
        self._gather = tf.function(self._gather_step, autograph=False)

    def trial(self) -> Trial:
        iterator = iterate(self._dataset)
        trace = functools.partial(self._gather.get_concrete_function, iterator)

        def run(steps: int) -> None:
            for _ in range(steps):
                self._next_rows(iterator)

        return Trial("an evaluation", trace, run, [self._rows])

    def rows(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> Iterator[list[np.ndarray]]:
        """Yields each step's images: their numbers in the split, their labels and their values."""
        iterator, seen = iterate(self._dataset), 0
        with monitor.task(self.TITLE, self._steps) as update:
            for done in range(self._steps):
                if done % steps_per_loop == 0:
                    between_loops()
                    update(done, "")
                columns = self._next_rows(iterator)
                seen += (is_real := columns[1] != PADDING).sum()
                yield [column[is_real] for column in columns]
        if seen != self._split.images:
            raise self._miscount(seen)

    def _in_order(self, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        numbers, labels, values = map(np.concatenate, zip(*self.rows(*arguments), strict=True))
        return labels[order := np.argsort(numbers)], values[order]

    def _values(self, batch: Batch) -> tf.Tensor:
        return self._logits(batch)

    def _next_rows(self, iterator: Any) -> list[np.ndarray]:
        with self._errors_named(), calling_programs(self._devices):
            return [column.numpy() for column in self._gather(iterator)]

    def _gather_step(self, iterator: Any) -> tuple[tf.Tensor, ...]:
        rows = self._strategy.gather(self._strategy.run(self._rows, (next(iterator),)), axis=0)
        high, low = tf.cast(rows[:, :2], tf.int32), tf.cast(rows[:, 2:4], tf.int32)
        return *tf.unstack(high * _HALF + low, 2, axis=1), rows[:, 4:]

    def _rows_of_batch(self, batch: Batch) -> tf.Tensor:
        """One float32 tensor, which every device can send. It holds each integer in two halves."""
        whole = tf.stack([received(batch)[key] for key in ("number", "label")], 1)
        halves = tf.cast(tf.concat([whole // _HALF, whole % _HALF], 1), tf.float32)
        return tf.concat([halves, self._values(batch)], 1)


class GroupedPass(RowsPass):
    """The intervals depend on which groups the mistakes fall in."""

    def __init__(self, units: np.ndarray, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._units = units

    def run(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> Scores:
        labels, values = self._in_order(monitor, steps_per_loop, between_loops)
        return of_ranks(values[:, 0], values[:, 1], labels, self._units)

    def _values(self, batch: Batch) -> tf.Tensor:
        logits, labels = self._logits(batch), received(batch)["label"]
        ranks = tf.cast(losses.label_rank(logits, labels), tf.float32)
        return tf.stack([ranks, losses.cross_entropy(logits, labels)], 1)


class MultiLabelPass(RowsPass):
    """Average precision ranks all the images."""

    logits: np.ndarray
    truth: np.ndarray
    yes: np.ndarray
    """`run` leaves these with a row for each image, in the split's order."""

    def __init__(
        self, units: np.ndarray, images: ImageSet, answers: Answers | None, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._units, self._images, self._answers = units, images, answers

    def run(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> Scores:
        labels, self.logits = self._in_order(monitor, steps_per_loop, between_loops)
        self.truth = multi_hot(self._images.label_sets, self._classes)[labels]
        self.yes = self.logits > 0
        if self._answers and np.isfinite(self.logits).all():
            self.yes = self._answers(self.logits, self.truth, self._units)
        return of_labels(self.logits, self.truth, self._images.outputs, self.yes, self._units)
