"""This process's part in a job: its peers, its signals, and a watchdog over its progress."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from trainer.config import Runtime
from trainer.errors import Stopped, TrainerError, WorkerLost
from trainer.monitor import Monitor, Update
from trainer.runtime import choices, health, process
from trainer.runtime.cluster import read_cluster
from trainer.runtime.peers import Peers
from trainer.runtime.signals import StopRequest, watch_signals

log = logging.getLogger(__name__)

_SHARE_BEFORE_A_WARNING = 1 / 6
_SECONDS_TO_OBEY, _SECONDS_BEFORE_ABORT = 15, 5


@contextlib.contextmanager
def start_worker(runtime: Runtime, monitor: Monitor) -> Iterator[Worker]:
    process.prepare_process(runtime.tpu)
    health.enforce(health.libraries(uses_gpus=runtime.device != "cpu"))
    cluster = read_cluster()
    choices.check_cluster(runtime, cluster)
    peers = Peers(cluster, runtime.worker_timeout_seconds)
    with watch_signals() as stop, Worker(runtime, stop, peers, monitor) as worker:
        yield worker


class Worker(Monitor, contextlib.ExitStack):
    """A monitor that takes each report for a heartbeat, and ends the process if they cease.

    A hung read, device or collective would otherwise idle at full price. A worker has not stalled
    while it waits for a living peer, or while a peer makes progress. As an exit stack, it holds
    whatever must last as long as the job does.
    """

    def __init__(self, runtime: Runtime, stop: StopRequest, peers: Peers, display: Monitor) -> None:
        contextlib.ExitStack.__init__(self)
        self.stop, self.peers, self.is_chief = stop, peers, peers.is_chief
        self.before_abort: Callable[[TrainerError], None] = lambda error: None
        self._timeout = runtime.stall_timeout_seconds or math.inf
        self._display, self._tasks = display, ["The job"]
        self._alive_at, self._next_in = time.monotonic(), 0.0
        self._done = threading.Event()
        self.callback(self._done.set)
        threading.Thread(target=self._watch, daemon=True).start()

    def join(self) -> None:
        """Meets the other workers. From then on, whatever ends one of them ends them all."""
        self.enter_context(self.peers.joined(self.abort))
        self.stop.when_stuck.append(self.peers.announce)

    def heartbeat(self, next_in: float | None = None) -> None:
        """`next_in` is how long the work ahead may take, for which a signal then waits too."""
        self._alive_at = time.monotonic()
        self._next_in = self._next_in if next_in is None else next_in
        self.peers.report_progress()

    def facts(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        self._display.facts(title, rows)

    def abort(self, error: TrainerError) -> None:
        self.peers.announce(error)
        # The disk that it writes to may be what hangs.
        hook = threading.Thread(target=self.before_abort, args=(error,), daemon=True)
        hook.start()
        hook.join(_SECONDS_BEFORE_ABORT)
        self._display.abort(error)
        self._done.set()

    @contextlib.contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Update]:
        def update(now_done: float, note: str, time_left: str | None = None) -> None:
            self.heartbeat()
            show(now_done, note, time_left)

        self._tasks.append(name)
        self.heartbeat()
        try:
            with self._display.task(name, total, done) as show:
                yield update
        finally:
            self._tasks.pop()
            self.heartbeat()

    def _watch(self) -> None:
        warned_at, signalled_at = None, None
        while not self._done.wait(0.5):
            now, since, doing = time.monotonic(), self._alive_at, self._tasks[-1]
            if self.stop.received and not process.in_notebook():
                signalled_at = signalled_at or now
                if now - max(since, signalled_at) > _SECONDS_TO_OBEY + self._next_in:
                    log.warning("%s, so nothing more is saved.", _stalled(doing, now - since))
                    self.abort(Stopped(self.stop.received))
            since = max(since, self.peers.busy_at)
            stalled = _stalled(doing, now - since)
            if now - since > self._timeout:
                self.abort(
                    WorkerLost(
                        f"{stalled}: a read, a device or the network hangs. Start the job again to "
                        "continue from the last checkpoint, or if it is only slow, raise "
                        "Runtime.stall_timeout_seconds."
                    )
                )
            if now - since > _SHARE_BEFORE_A_WARNING * self._timeout and warned_at != since:
                log.warning("%s. After %g s the job ends.", stalled, self._timeout)
                warned_at = since


def _stalled(task: str, seconds: float) -> str:
    return f"{task} has made no progress for {seconds:,.0f} s"
