"""Maps work over threads or processes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from trainer.monitor import Monitor
from trainer.runtime import machine

Task = TypeVar("Task")
Result = TypeVar("Result")

# Starting a process takes as long as reading this many images.
_IMAGES_WORTH_A_PROCESS = 500
_REMOTE_THREADS = 32
_READER_THREADS = 16
_TASKS_IN_A_BATCH = 16


def in_threads(
    monitor: Monitor, title: str, work: Callable[[Task], Result], tasks: Sequence[Task]
) -> list[Result]:
    """Maps in threads, which hides the latency of network storage, and shows progress."""
    results = []
    pool = ThreadPoolExecutor(_READER_THREADS)
    try:
        with monitor.task(title, len(tasks)) as update:
            for result in pool.map(work, tasks):
                results.append(result)
                update(len(results), "")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


def in_parallel(
    work: Callable[[Task], Result], tasks: Iterable[Task], images: int, remote: bool
) -> Iterator[Result]:
    """Yields the results in the order of the tasks, with only a few tasks in flight at a time.

    `images` is the amount of work, which decides how many processes are worth starting.
    """
    pool: Executor
    if remote:  # The network is the limit, and each process would have to import TensorFlow.
        count = _REMOTE_THREADS
        pool = ThreadPoolExecutor(count)
    elif (count := min(machine.cpu_count(), images // _IMAGES_WORTH_A_PROCESS)) > 1:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _serve_parent)
    else:
        yield from map(work, tasks)
        return
    waiting: collections.deque[Future[Result]] = collections.deque()
    try:
        for task in tasks:
            with _without_main_module():
                waiting.append(pool.submit(work, task))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(
    monitor: Monitor,
    title: str,
    work: Callable[[Task], Result],
    tasks: Sequence[Task],
    remote: bool,
    effort: int,
) -> Iterator[Result]:
    """Maps many small tasks, each as long as reading `effort` images, and shows progress."""
    starts = range(0, len(tasks), _TASKS_IN_A_BATCH)
    batches = ((work, tasks[start : start + _TASKS_IN_A_BATCH]) for start in starts)
    with monitor.task(title, len(tasks)) as update:
        results = in_parallel(_map_batch, batches, len(tasks) * effort, remote)
        for done, result in enumerate(itertools.chain.from_iterable(results), 1):
            update(done, "")
            yield result


def _map_batch(batch: tuple[Callable, Sequence]) -> list:
    return list(map(*batch))


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """Hides `__main__`, since a spawned process would otherwise run the caller's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve_parent() -> None:
    """Makes a worker leave Ctrl-C to its parent, and exit even if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
