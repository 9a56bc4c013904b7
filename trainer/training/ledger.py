"""A run's account of itself: steps, scores, time and money, across all its launches."""

from __future__ import annotations

import time
from typing import Any

from trainer.records.run import Epoch, Progress, Scores, Summary
from trainer.training import scoring
from trainer.training.plan import Plan, evaluation_label
from trainer.training.step import LoopResult


class Ledger:
    def __init__(self, plan: Plan, progress: Progress, launched_at: float) -> None:
        self.progress = progress
        self._plan = plan
        self._billed_until = launched_at
        clock, price = progress.clock, plan.config.runtime.price_per_hour
        if price is None:
            clock.dollars = clock.train_dollars = None
        elif clock.dollars is None:
            clock.dollars = clock.billed_seconds * price / 3600
            clock.train_dollars = clock.train_seconds * price / 3600

    def add_loop(self, steps: int, result: LoopResult) -> None:
        progress, clock = self.progress, self.progress.clock
        progress.step += steps
        progress.epoch_sums = (result.sums.astype(float) + progress.epoch_sums).tolist()
        clock.train_images += steps * self._plan.layout.global_batch
        clock.skipped_images += result.skipped_images
        clock.train_seconds += result.seconds
        clock.input_wait_seconds += result.input_wait_seconds
        clock.train_dollars = self._charged(clock.train_dollars, result.seconds)
        self._bill()

    @property
    def epoch_is_open(self) -> bool:
        """Whether an epoch has been trained to its end but not yet evaluated and recorded."""
        step, history = self.progress.step, self.progress.history
        last = history[-1] if history else None
        if last and last.step == step:
            # Only after `epochs` was lowered can a run end at an epoch that was not evaluated.
            return last.validation is None and step >= self._plan.timeline.total_steps
        return self._plan.timeline.ends_epoch(step)

    def close_epoch(
        self, validation: Scores | None, plain: Scores | None, rate: float, skipped_steps: int
    ) -> Epoch:
        self._bill()
        progress = self.progress
        epoch = Epoch(
            epoch=self._plan.timeline.epoch_at(progress.step),
            step=progress.step,
            learning_rate=rate,
            skipped_steps=skipped_steps,
            train=scoring.to_scores(progress.epoch_sums),
            validation=validation,
            evaluation=evaluation_label(self._plan.config) if validation else None,
            plain_validation=plain,
            **progress.clock.model_dump(),
        )
        if progress.history and progress.history[-1].step == epoch.step:
            epoch.train = progress.history.pop().train
        progress.history.append(epoch)
        progress.epoch_sums = [0.0] * scoring.SUMS
        return epoch

    def summary(self, status: Any, skipped_steps: int) -> Summary:
        self._bill()
        plan, progress, clock = self._plan, self.progress, self.progress.clock
        last, best = progress.last_evaluated, progress.best
        scores, plain = (last.validation, last.plain_validation) if last else (None, None)
        seconds = clock.train_seconds
        return Summary(
            status=status,
            step=progress.step,
            total_steps=plan.timeline.total_steps,
            epoch=plan.timeline.epoch_at(progress.step),
            top_1=scores.top_1 if scores else None,
            top_5=scores.top_5 if scores else None,
            eval_images=scores.images if scores else None,
            evaluation=last.evaluation if last else None,
            plain_top_1=plain.top_1 if plain else None,
            plain_top_5=plain.top_5 if plain else None,
            best_top_1=best.validation.top_1 if best and best.validation else None,
            best_step=best.step if best else None,
            images_per_second=clock.train_images / seconds if seconds else None,
            input_wait_share=clock.input_wait_seconds / seconds if seconds else None,
            train_seconds=seconds,
            billed_seconds=clock.billed_seconds,
            price_per_hour=plan.config.runtime.price_per_hour,
            dollars=clock.dollars,
            skipped_steps=skipped_steps,
            skipped_images=clock.skipped_images,
            batch_norm_images=plan.batch_norm_images,
            notes=plan.notes,
        )

    def _bill(self) -> None:
        now, clock = time.monotonic(), self.progress.clock
        clock.billed_seconds += now - self._billed_until
        clock.dollars = self._charged(clock.dollars, now - self._billed_until)
        self._billed_until = now

    def _charged(self, dollars: float | None, seconds: float) -> float | None:
        price = self._plan.config.runtime.price_per_hour
        return None if price is None else (dollars or 0) + price * seconds / 3600
