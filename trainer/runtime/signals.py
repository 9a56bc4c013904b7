"""SIGTERM, SIGHUP, SIGUSR1, Ctrl-C and bus errors.

TensorFlow's own pre-emption handlers are no use here: they query a metadata server on any
machine, and ignore SIGTERM on Google Cloud.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from trainer.errors import Stopped
from trainer.runtime import process

_SECONDS_TO_NOTICE = 5


class _Interrupt(BaseException):
    """Unwinds the main thread. gin, Keras and AutoGraph would wrap or swallow an `Exception`."""


class StopRequest:
    """A signal ends the watched block with `Stopped`, unless there is work to save first."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.received: int | None = None
        """The signal's number, set at once even while the main thread is inside TensorFlow."""
        self._deferred = self._raised = False
        self.when_stuck: list[Callable[[Stopped], None]] = []
        """Callbacks, run last first if the main thread is compiling or the signal was lost."""
        self.on_bus_error: Callable[[], None] | None = None

    def defer(self) -> None:
        """From now on a signal is only noted, for the caller to act on."""
        self._deferred = True
        self.check()

    def check(self) -> None:
        if self.signal:
            raise Stopped(self.signal)

    def _run_stuck_callbacks(self, number: int) -> None:
        if not (self._raised or self._deferred):
            for callback in reversed(self.when_stuck):
                callback(Stopped(number))

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal = number
            if not self._deferred:
                raise _Interrupt

    def _raise_if_signalled(self) -> None:
        if self.signal and not self._deferred:
            self._raised = True
            raise Stopped(self.signal) from None


_current: StopRequest | None = None


def _may_handle_signals() -> bool:
    return process.is_ours() and threading.current_thread() is threading.main_thread()


def _stopping_signals() -> list[int]:
    """Lists the signals that stop a run.

    SIGHUP is left out under nohup. SIGUSR1 is Slurm's warning, unless the caller has a use for it.
    """
    wanted = {
        signal.SIGINT: True,
        signal.SIGTERM: True,
        signal.SIGHUP: signal.getsignal(signal.SIGHUP) != signal.SIG_IGN,
        signal.SIGUSR1: signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL,
    }
    return [number for number, stops in wanted.items() if stops]


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """After a signal the block ends with `Stopped`, whatever a library made of the interrupt."""
    request = _current if _may_handle_signals() else None
    try:
        yield
    finally:
        if request:
            request._raise_if_signalled()


@contextmanager
def watch_signals() -> Iterator[StopRequest]:
    global _current
    if _current or not _may_handle_signals():
        with stopped_by_signals():
            yield _current or StopRequest()
        return
    request = _current = StopRequest()
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    handled = _stopping_signals()
    threading.Thread(target=_watch, args=(read_end, request, handled), daemon=True).start()
    earlier_pipe = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    earlier = {number: signal.signal(number, request._handle) for number in handled}
    # Python prints and drops what is raised in a destructor.
    show = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is _Interrupt else show(lost)
    try:
        with stopped_by_signals():
            yield request
    finally:
        _current, sys.unraisablehook = None, show
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(write_end)


@contextmanager
def bus_errors_handled(end_process: Callable[[], None]) -> Iterator[None]:
    """Calls `end_process` instead of crashing when a mapped file is cut short or its disk fails.

    With a handler that does nothing, the reading thread keeps trying, and `_watch` can act.
    """
    if not _may_handle_signals():
        yield
        return
    with watch_signals() as request:
        request.on_bus_error = end_process
        earlier = signal.signal(signal.SIGBUS, lambda *_: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGBUS, earlier or signal.SIG_DFL)
            request.on_bus_error = None


def _watch(pipe: int, request: StopRequest, handled: list[int]) -> None:
    """Notices signals in a thread, as Python runs no handler while it is inside TensorFlow."""
    asked_once = False
    while received := os.read(pipe, 1):
        if received[0] == signal.SIGBUS and request.on_bus_error:
            request.on_bus_error()
        if received[0] == signal.SIGINT and asked_once and not process.in_notebook():
            os._exit(128 + signal.SIGINT)
        if received[0] in handled and not asked_once:
            asked_once, request.received = True, received[0]
            timer = threading.Timer(_SECONDS_TO_NOTICE, request._run_stuck_callbacks, received[:1])
            timer.daemon = True
            timer.start()
    os.close(pipe)
