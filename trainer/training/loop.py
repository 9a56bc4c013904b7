"""The outer loop: train a little, evaluate, save, and stop when asked."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

from trainer.errors import Stopped
from trainer.monitor import Monitor, Update, format_dollars
from trainer.records.run import Epoch, Scores, Summary
from trainer.runtime import machine
from trainer.training import scoring
from trainer.training.checkpoints import Checkpoint
from trainer.training.evaluation import Evaluator
from trainer.training.feed import Feed
from trainer.training.journal import Journal
from trainer.training.ledger import Ledger
from trainer.training.pacing import Pacer
from trainer.training.plan import Plan
from trainer.training.profiler import ProfilerWindow
from trainer.training.schedule import learning_rate
from trainer.training.state import TrainState
from trainer.training.step import TrainStep

log = logging.getLogger(__name__)


@dataclasses.dataclass
class TrainingLoop:
    plan: Plan
    state: TrainState
    train_step: TrainStep
    feed: Feed
    evaluator: Evaluator
    ledger: Ledger
    pacer: Pacer
    profiler: ProfilerWindow
    monitor: Monitor
    journal: Journal | None
    """Only the chief has one."""
    check_data: Callable[[], None] = lambda: None
    """Raises if what was read may not have been the data set, which no checkpoint must keep."""

    @property
    def step(self) -> int:
        return self.ledger.progress.step

    def run(self) -> Summary:
        """Ends with a checkpoint, whether the run is complete or a signal stopped it."""
        timeline, pacer = self.plan.timeline, self.pacer
        first_step, stage_end, batches = self.step, self.step, None
        with self.monitor.task("Training", timeline.total_steps, self.step) as update:
            while True:
                pacer.agree()
                closed_epoch = self.ledger.epoch_is_open and self._close_epoch()
                if self.step >= timeline.total_steps and not self.ledger.epoch_is_open:
                    status = "completed"
                    break
                if pacer.signal:
                    status = "stopped"
                    break
                if closed_epoch or (self.step > first_step and pacer.save_is_due(self.step)):
                    self.save("running")
                if self.step == stage_end:
                    stage = self.plan.stages_from(self.step)[0]
                    stage_end, batches = stage.steps.stop, None  # Frees the old buffers first.
                    batches = self.feed.start(self.step - timeline.origin, stage.image_size)
                self._train(batches, min(pacer.next_loop(self.step), stage_end - self.step), update)
        self.profiler.close()
        return self.save(status, wait=True)

    def save(self, status: str, wait: bool = False) -> Summary:
        self.check_data()
        summary = self.summary(status)
        if self.journal:
            progress = self.ledger.progress.model_copy(deep=True)
            self.journal.save(Checkpoint(progress, self.state.read()), summary)
            if wait:
                self.journal.wait()
        self.pacer.saved()
        return summary

    def summary(self, status: str) -> Summary:
        return self.ledger.summary(status, self._skipped_steps())

    def _train(self, batches: object, steps: int, update: Update) -> None:
        timeline = self.plan.timeline
        self.profiler.before_loop(self.step)
        with self.feed.errors_named(self.step - timeline.origin, steps):
            result = self.train_step.run(batches, steps)
        self.ledger.add_loop(steps, result)
        self.pacer.measured(steps, result.seconds)

        scores = scoring.to_scores(result.sums.tolist())
        speed = steps * self.plan.layout.global_batch / result.seconds
        loss = f", loss {scores.loss:.3f}" if scores else ""
        update(self.step, f"epoch {timeline.epoch_at(self.step):.2f}{loss}, {speed:,.1f} images/s")
        if self.journal:
            guard = self.state.guard
            gauges = {
                "optimizer/learning_rate": self._last_rate(),
                "optimizer/loss_scale": self.state.value(guard.scale) if guard.scales_loss else 1,
                "optimizer/skipped_steps": self._skipped_steps(),
                "system/images_per_second": speed,
                "system/input_wait_share": result.input_wait_seconds / result.seconds,
                "system/host_memory_gib": machine.memory_in_use() / machine.GIB,
                "system/dollars": self.ledger.progress.clock.dollars,
            }
            self.journal.loop(self.step, scores, gauges)  # type: ignore[arg-type]

    def _close_epoch(self) -> bool:
        """False if a signal cut the evaluation short; the next launch then makes it."""
        scores = plain = None
        if self.pacer.evaluation_is_due(self.step):
            batches_per_loop = self.pacer.steps_per_loop * self.plan.layout.accumulation_steps
            try:
                scores, plain = self.evaluator.run(
                    self.monitor, batches_per_loop, self._stop_if_asked
                )
            except Stopped:
                if not self.pacer.signal:
                    raise
                return False
        epoch = self.ledger.close_epoch(scores, plain, self._last_rate(), self._skipped_steps())
        log.info(_epoch_line(epoch, self.plan.config.recipe.epochs))
        if self.journal:
            self.journal.epoch(self.ledger.progress.history)
        return True

    def _stop_if_asked(self) -> None:
        self.pacer.agree()
        if self.pacer.signal:
            raise Stopped(self.pacer.signal)

    def _last_rate(self) -> float:
        return float(learning_rate(self.plan.timeline, self.step - 1))

    def _skipped_steps(self) -> int:
        return int(self.state.value(self.state.guard.skipped_steps))


def _epoch_line(epoch: Epoch, epochs: float) -> str:
    def describe(name: str, scores: Scores) -> str:
        loss = "not finite" if scores.loss is None else f"{scores.loss:.3f}"
        return f"{name} loss {loss}, top-1 {scores.top_1:.1%}, top-5 {scores.top_5:.1%}"

    parts = [f"Epoch {epoch.epoch:.4g}/{epochs:g}"]
    parts += [
        describe(n, s) for n, s in (("train", epoch.train), ("validation", epoch.validation)) if s
    ]
    if epoch.plain_validation:
        parts[-1] += f" ({epoch.evaluation}); plain top-1 {epoch.plain_validation.top_1:.1%}"
    if epoch.skipped_images:
        parts.append(f"{epoch.skipped_images:,} damaged images skipped so far")
    if epoch.dollars is not None:
        parts.append(format_dollars(epoch.dollars))
    return " | ".join(parts)
