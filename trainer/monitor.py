"""How long work reports its progress. The command swaps in a progress bar on a terminal."""

from __future__ import annotations

import contextvars
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from trainer.errors import TrainerError

log = logging.getLogger(__name__)


class Update(Protocol):
    def __call__(self, now_done: float, note: str, time_left: str | None = None) -> None:
        """Without a `time_left`, the display draws a straight line through the progress so far."""


_SECONDS_BETWEEN_LINES = 15


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def format_dollars(amount: float) -> str:
    """Formats to the cent, unless that would round it to nothing."""
    return f"${amount:.2g}" if 1e-4 <= amount < 0.01 else f"${amount:,.2f}"


def decimals_deserved(interval: Sequence[float] | None) -> int:
    """Of a percentage. A digit that is far finer than the interval is noise."""
    points = 100 * (interval[1] - interval[0]) if interval else 1
    return 0 if points >= 3 else 1 if points >= 0.3 else 2


def format_score(score: float, interval: Sequence[float] | None) -> str:
    """Such as 82% (70–90%). A run of an earlier release has no intervals."""
    text = f"{score:.{decimals_deserved(interval)}%}"
    return f"{text} ({format_interval(interval)})" if interval else text


def format_interval(interval: Sequence[float]) -> str:
    places = decimals_deserved(interval)
    return f"{100 * interval[0]:.{places}f}–{interval[1]:.{places}%}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.6g} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


class Monitor:
    """Reports through `logging`, in plain lines."""

    def facts(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        width = max(len(name) for name, _ in rows)
        log.info("\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in rows)]))

    def abort(self, error: TrainerError) -> None:
        """Ends the process from any thread, when the main one is stuck for good."""
        log.error("%s", error)
        os._exit(error.exit_code)

    @contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Update]:
        started = last_line = time.monotonic()

        def update(now_done: float, note: str, time_left: str | None = None) -> None:
            nonlocal last_line
            now = time.monotonic()
            if now - last_line < _SECONDS_BETWEEN_LINES or now_done <= done:
                return
            last_line = now
            left = format_duration((now - started) * (total - now_done) / (now_done - done))
            parts = [f"{name} {now_done / total:.0%}", note, time_left or f"{left} left"]
            log.info(" | ".join(filter(None, parts)))

        yield update


MONITOR = contextvars.ContextVar[Monitor]("monitor")
"""The command puts its display here, for the Python interface to report to."""


def current_monitor() -> Monitor:
    return MONITOR.get(Monitor())
