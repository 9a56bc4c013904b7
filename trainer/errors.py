"""Failures that a user can act on. The command prints their message and no traceback."""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable
from typing import Any


class TrainerError(Exception):
    """Something failed while running."""

    exit_code = 1


class UsageError(TrainerError):
    """The arguments, the configuration or the data are wrong."""

    exit_code = 2


class OutOfMemory(TrainerError):
    """The batch does not fit on the device."""

    exit_code = 2


class WorkerLost(TrainerError):
    """Another worker died, fell silent or never came. A new start may well succeed."""


class Stopped(TrainerError):
    """A signal ended the work, after saving whatever there was to save."""

    def __init__(self, signal_number: int, result: dict[str, Any] | None = None) -> None:
        where = f" at step {result['step']:,}" if result else ""
        super().__init__(
            f"Stopped by {signal.Signals(signal_number).name}{where}. "
            "Run the same command again to continue."
        )
        self.exit_code = 128 + signal_number
        self.result = result


def suggest(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest choice, or nothing when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.6)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
