"""Scores every validation image exactly once, on any number of replicas and workers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from orbit.utils import loop_fns

from trainer.config import Config
from trainer.datasets.image_set import Split
from trainer.errors import TrainerError
from trainer.monitor import Monitor
from trainer.pipeline import batches, diagnosis
from trainer.pipeline.transforms import normalise
from trainer.records.run import Scores
from trainer.runtime.devices import Devices
from trainer.training import scoring
from trainer.training.failures import input_errors_named
from trainer.training.state import ModelState
from trainer.training.step import compiled


class Evaluator:
    def __init__(
        self, config: Config, devices: Devices, state: ModelState, split: Split, replica_batch: int
    ) -> None:
        self._config, self._state, self._split = config, state, split
        self._strategy = devices.strategy
        self._hosts = 1

        def host_batches(host: int, hosts: int) -> tf.data.Dataset:
            self._hosts = hosts
            part = batches.share(split.images, host, hosts)
            return batches.validation_batches(split, part, config.input, replica_batch)

        self._dataset = batches.distribute(self._strategy, host_batches)
        host_batch = replica_batch * devices.choices.replicas // self._hosts
        # All take as many steps as the host with the most images, and the others pad.
        self._steps = math.ceil(math.ceil(split.images / self._hosts) / host_batch)
        self._score = compiled(self._score_batch, devices)
        self.loop = tf.function(loop_fns.create_tf_while_loop_fn_with_state(self._step))

    def rehearse(self) -> None:
        self._run(iter(self._dataset), 1)

    def run(
        self, monitor: Monitor, steps_per_loop: int, between_loops: Callable[[], None]
    ) -> Scores:
        """`between_loops` may raise, to give the evaluation up."""
        iterator, sums = iter(self._dataset), np.zeros(scoring.SUMS)
        with monitor.task("Evaluating", self._steps) as update:
            for done in range(0, self._steps, steps_per_loop):
                between_loops()
                update(done, "")
                sums += self._run(iterator, min(steps_per_loop, self._steps - done))
        scores = scoring.to_scores(sums.tolist())
        if scores is None or scores.images != self._split.images:
            raise TrainerError(
                f"Evaluation saw {sums[-1]:,.0f} of {self._split.images:,} images. "
                "Check that the data did not change during the run."
            )
        return scores

    def _run(self, iterator: Any, steps: int) -> np.ndarray:
        with input_errors_named(lambda: diagnosis.fault_in_validation(self._split)):
            return self.loop(iterator, tf.constant(steps), tf.zeros(scoring.SUMS), tf.add).numpy()

    def _step(self, iterator: Any) -> tf.Tensor:
        sums = self._strategy.run(self._score, (next(iterator),))
        return self._strategy.reduce("SUM", sums, axis=None)

    def _score_batch(self, batch: batches.Batch) -> tf.Tensor:
        images = normalise(batch["image"], self._config.input)
        logits = tf.cast(self._state.model(images, training=False), tf.float32)
        losses = scoring.cross_entropy(logits, batch["label"])
        return scoring.score_sums(logits, batch["label"], losses)
