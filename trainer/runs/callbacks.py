"""What follows a run between its loops of steps: limits, patience and the log."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

from trainer.errors import TrainerError, UsageError, suggest, users_code
from trainer.extending import Callback
from trainer.monitor import counted, format_dollars
from trainer.records.run import MEASURES, MULTI_LABEL_MEASURES, Epoch, Scores
from trainer.runs.bill import limit_reached
from trainer.runs.run import Run

log = logging.getLogger(__name__)

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]
_COLUMNS = 100


def create_callbacks(given: Iterable[Any]) -> list[Callback]:
    """Takes callbacks, or the classes and functions that make them."""
    callbacks = []
    for one in given:
        with users_code("Making a callback failed"):
            callback = one() if callable(one) and not isinstance(one, Callback) else one
        kind = type(callback)
        if not isinstance(callback, Callback):
            raise UsageError(
                f"{kind.__module__}.{kind.__name__} is no callback. Subclass trainer.Callback."
            )
        for name in dir(kind):
            if name.startswith("on_") and name not in _EVENTS:
                hint = suggest(name, _EVENTS) or f" The events are {', '.join(_EVENTS)}."
                raise UsageError(f"{kind.__name__}.{name} would never be called.{hint}")
        callback.stop_reason = None
        callbacks.append(callback)
    return callbacks


class Callbacks:
    """Calls each in turn, and keeps the first error for the loop to raise once it has saved."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self.error: TrainerError | None = None

    def call(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            what = f"{type(callback).__name__}.{event} failed"
            try:
                with users_code(what, "The run is saved.", TrainerError):
                    # None of them may change what the others see.
                    getattr(callback, event)(*copy.deepcopy(arguments))
            except TrainerError as error:
                self.error = self.error or error

    @property
    def stop_reason(self) -> str | None:
        reasons = (callback.stop_reason for callback in self._callbacks)
        return str(self.error) if self.error else next(filter(None, reasons), None)


class Limits(Callback):
    """Stops the run at `Run.max_dollars` or `Run.max_hours`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_start(self, plan: dict[str, Any]) -> None:
        self._check()

    def on_steps(self, step: int, metrics: dict[str, float]) -> None:
        self._check()

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        self._check()

    def _check(self) -> None:
        self.stop_reason = limit_reached(self._run.plan.config, *self._run.bill.total())


class Patience(Callback):
    """Stops the run after `Run.patience` evaluations without a better score, over all launches."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_start(self, plan: dict[str, Any]) -> None:
        self._check()

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        self._check()

    def _check(self) -> None:
        plan, waited = self._run.plan, self._run.progress.evaluations_since_best
        if waited >= (plan.config.run.patience or math.inf):
            self.request_stop(
                f"no better {MEASURES[plan.best_by]} in {counted(waited, 'evaluation')}, which is "
                "Run.patience"
            )


class EpochLog(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        run, plan = self._run, self._run.plan
        left = run.forecast.time_left if run.progress.step < plan.schedule.total_steps else None
        epochs, classes = plan.config.recipe.epochs, len(plan.data.classes)
        log.info(epoch_lines(run.progress.history[-1], epochs, classes, left))


def epoch_lines(epoch: Epoch, epochs: float, classes: int, left: str | None = None) -> str:
    def describe(name: str, scores: Scores) -> str:
        loss = "not finite" if scores.loss is None else f"{scores.loss:.3f}"
        return ", ".join([f"{name} loss {loss}", *figures(scores)])

    def figures(scores: Scores) -> list[str]:
        shown = ("top_1", *MULTI_LABEL_MEASURES)
        known = (measure for measure in shown if getattr(scores, measure) is not None)
        return [f"{MEASURES[measure]} {scores.shown(measure)}" for measure in known]

    parts = [describe("train", epoch.train)] if epoch.train else []
    if scores := epoch.validation:
        top_5 = (
            f", top-5 {scores.shown('top_5')}" if classes > 5 and scores.top_5 is not None else ""
        )
        parts.append(describe("validation", scores) + top_5)
        if scores.mean_class_top_1 and f"{scores.mean_class_top_1:.1%}" != f"{scores.top_1:.1%}":
            parts.append(f"mean per class {scores.shown('mean_class_top_1')}")
    if epoch.plain_validation:
        parts.append(f"({epoch.evaluation}); plain {figures(epoch.plain_validation)[0]}")
    if epoch.skipped_images:
        parts.append(f"{epoch.skipped_images:,} damaged images skipped so far")
    if epoch.dollars is not None:
        parts.append(format_dollars(epoch.dollars))
    if left:
        parts.append(left)
    lines = [f"Epoch {epoch.epoch:.4g}/{epochs:g}" if epochs else "Fitted the head"]
    for part in parts:
        if len(joined := f"{lines[-1]} | {part}") <= _COLUMNS:
            lines[-1] = joined
        else:
            lines.append(f"  {part}")
    return "\n".join(lines)
