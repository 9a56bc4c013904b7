"""The hours and dollars still to come, from this launch's own speed."""

from __future__ import annotations

import logging
import math
import time

from trainer.monitor import format_dollars, format_duration
from trainer.planning.plan import Plan
from trainer.runs.bill import Bill, limit_reached

log = logging.getLogger(__name__)

# Each loop counts this much less than the next, so that a slow start is soon forgotten.
_FADE = 0.98
_SECONDS_BEFORE_A_WARNING = 120


class Forecast:
    """Larger images count by their FLOPs."""

    def __init__(self, plan: Plan, bill: Bill) -> None:
        self.hours_left: float | None = None
        self.evaluation_seconds: float | None = None
        self._plan, self._bill = plan, bill
        self._flops = self._seconds = 0.0
        self._began, self._warned = time.monotonic(), False

    @property
    def dollars_left(self) -> float | None:
        price = self._plan.config.runtime.price_per_hour
        return None if price is None or self.hours_left is None else self.hours_left * price

    @property
    def time_left(self) -> str | None:
        if self.hours_left is None:
            return None
        cost = "" if self.dollars_left is None else f" and {format_dollars(self.dollars_left)}"
        return f"about {format_duration(self.hours_left * 3600)}{cost} left"

    def after_steps(self, step: int, steps: int, seconds: float) -> None:
        self._flops = self._flops * _FADE + self._flops_from(step - steps) - self._flops_from(step)
        self._seconds = self._seconds * _FADE + seconds
        self._update(step, evaluated_to=step - 1)

    def after_epoch(self, step: int, evaluation_seconds: float | None) -> None:
        if evaluation_seconds is not None:
            self.evaluation_seconds = evaluation_seconds
        if self._flops:
            self._update(step, evaluated_to=step)

    def _update(self, step: int, evaluated_to: int) -> None:
        plan, per_flop, each = self._plan, self._seconds / self._flops, self.evaluation_seconds
        if each is None:
            each = per_flop * plan.footprint.forward_flops * plan.data.validation_images
        seconds = per_flop * self._flops_from(step) + each * self._evaluations_after(evaluated_to)
        self.hours_left = seconds / 3600
        # This waits for the speed to settle, but the user must not learn it only at the limit.
        if not self._warned and time.monotonic() - self._began >= _SECONDS_BEFORE_A_WARNING:
            self._warn_of_a_limit(*self._bill.total(ahead=seconds))

    def _warn_of_a_limit(self, seconds: float, dollars: float | None) -> None:
        if limit_reached(self._plan.config, seconds, dollars):
            self._warned = True
            log.warning(
                "At this speed the whole run takes about %s%s, so Run.max_hours or "
                "Run.max_dollars will stop it before its end.",
                format_duration(seconds),
                f" and {format_dollars(dollars)}" if dollars else "",
            )

    def _flops_from(self, step: int) -> int:
        plan = self._plan
        return plan.layout.global_batch * sum(
            max(plan.footprints[stage.image_size].training_flops, 1)
            * (stage.steps.stop - max(stage.steps.start, step))
            for stage in plan.stages_from(step)
        )

    def _evaluations_after(self, step: int) -> int:
        schedule, every = self._plan.schedule, self._plan.config.run.eval_every_epochs
        if step >= schedule.total_steps:
            return 0
        last = math.ceil(schedule.epoch_at(schedule.total_steps) / every)
        return last - math.floor(schedule.epoch_at(step) / every)
