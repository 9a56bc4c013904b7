"""Code that follows a run: TensorBoard, and a user's own."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from trainer.errors import TrainerError, UsageError, suggest, users_code


class Callback:
    """Override what you need. Only the chief calls it, between compiled loops."""

    stop_reason: str | None = None

    def on_start(self, plan: dict[str, Any]) -> None:
        """At every launch: what `--dry_run --json` prints, with `step` and `settings`."""

    def on_steps(self, step: int, metrics: dict[str, float]) -> None:
        """After each loop of steps, which takes about two seconds."""

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        """With the new row of history.json."""

    def on_save(self, step: int) -> None:
        """Just before a checkpoint is written."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """With summary.json, whether the run completed, stopped or failed."""

    def request_stop(self, reason: str = "") -> None:
        """The run saves and ends as `stopped`. The same command continues it."""
        self.stop_reason = reason or f"{type(self).__name__} asked to stop"


_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def created(given: Iterable[Any]) -> list[Callback]:
    """From callbacks, or the classes and functions that make them."""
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
    """Keeps the first error for the caller to raise, once it has saved."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._callbacks = list(callbacks)
        self.error: TrainerError | None = None

    def call(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            what = f"{type(callback).__name__}.{event} failed"
            try:
                with users_code(what, "The run is saved.", TrainerError):
                    getattr(callback, event)(*copy.deepcopy(arguments))
            except TrainerError as error:
                self.error = self.error or error

    @property
    def stop_reason(self) -> str | None:
        reasons = (callback.stop_reason for callback in self._callbacks)
        return str(self.error) if self.error else next(filter(None, reasons), None)
