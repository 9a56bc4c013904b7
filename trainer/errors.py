"""Failures that a user can act on. The command prints their message and no traceback."""

from __future__ import annotations

import difflib
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_THE_USERS = {"trainer", "gin", "tensorflow", "tf_keras", *sys.stdlib_module_names}


class TrainerError(Exception):
    """Something failed while running."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class UsageError(TrainerError):
    """The arguments, the configuration or the data are wrong."""

    exit_code = 2


class LayoutError(UsageError):
    """It is not plain from the files which images and labels are meant."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} To say outright how the data is read, set Input.train_path, "
            "Input.validation_path, Input.class_list, Input.image_column or Input.label_column."
        )


class OutOfMemory(TrainerError):
    """The batch does not fit on the device."""

    exit_code = 2


class WorkerLost(TrainerError):
    """This worker or another hung, died or never came. A new start may well succeed."""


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


def printable(text: str, keep: str = "") -> str:
    """With escapes for what a terminal would obey, and for bytes that are no text."""
    return _UNPRINTABLE.sub(lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)


def abridge(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = [printable(str(name)) for name in names]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


@contextmanager
def users_code(what: str, hint: str = "", kind: type[TrainerError] = UsageError) -> Iterator[None]:
    """Turns an error in a user's code into one message that says where it was raised."""
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:
        # Keras and gin add paragraphs of their own around the reason.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        reason = next((line for line in lines[::-1] if re.match(r"\w+Error: ", line)), None)
        reason = reason or f"{type(error).__name__}: {' '.join(lines[:2])}".rstrip(": ")
        advice = f"{hint} Add --verbose for the traceback.".strip()
        raise kind(f"{what} ({reason}){_where(error)}. {advice}") from error


def _where(error: Exception) -> str:
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
    ]
    # AutoGraph runs a rewritten copy of a layer, and quotes the original's place.
    places += re.findall(r'File "(.+?)", line (\d+)', str(error))
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    places = [place for place in places if "__autograph" not in place[0]]
    own = [place for place in places if "-packages/" not in place[0]] or places[:1]
    return " in {}, line {}".format(*own[-1]) if own else ""
