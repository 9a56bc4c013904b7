"""A run of no epochs, whose one step is the fit of its head."""

from __future__ import annotations

import time

from trainer.config import operative
from trainer.extending import Callback
from trainer.records.run import Summary
from trainer.runs.callbacks import Callbacks, EpochLog
from trainer.runs.run import Run
from trainer.runs.tensorboard import TensorBoard
from trainer.runtime.worker import Worker
from trainer.training import variables
from trainer.training.assessment import Assessment
from trainer.training.job import Job
from trainer.training.state import TrainState


class Probe:
    """It is used as a `TrainingLoop` is."""

    stop_signal = None

    def __init__(
        self, job: Job, run: Run, worker: Worker, state: TrainState, assessment: Assessment
    ) -> None:
        self._job, self._run, self._state, self._assessment = job, run, state, assessment
        callbacks: list[Callback] = [EpochLog(run)]
        if worker.is_chief:
            callbacks += [TensorBoard(run, None), *job.callbacks]
        self.callbacks = Callbacks(callbacks)

    def warm_up(self) -> None:
        """All the work precedes any change to the folder. After a stop, the cache has it."""
        began = time.monotonic()
        self._assessment.before_training()
        self._seconds = time.monotonic() - began
        self._scores, self._plain, self._trust = self._assessment.of_probe()

    def train(self) -> Summary:
        run, state = self._run, self._state
        start = {"step": 0, "settings": operative.to_json(self._job.config)}
        self.callbacks.call("on_start", run.plan.to_json() | start)
        self._assessment.write_suspects()
        run.record_fit(self._seconds)
        variables.from_host(state.strategy, state.step, state.value(state.step) + 1)
        self.callbacks.call("on_epoch", run.record_epoch(self._scores, self._plain, None).to_json())
        self._job.images.check_unchanged()
        self.callbacks.call("on_save", 1)
        run.save(run.summary("running"), state.read)
        run.wait()
        run.record_trust(1, self._trust)
        summary = run.save(run.summary("completed"), state.read)
        run.wait()
        return summary
