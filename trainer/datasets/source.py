"""What each form of data set provides, and what it is given to work with."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trainer.config import Input
from trainer.datasets.cache import IndexCache
from trainer.datasets.image_set import ImageSet
from trainer.monitor import Monitor

SPLITS = ("train", "validation")
SPLIT_FOLDERS = {"train": ("train", "training"), "validation": ("val", "valid", "validation")}

_READER_THREADS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Request:
    options: Input = dataclasses.field(default_factory=Input)
    splits: tuple[str, ...] = SPLITS
    cache: IndexCache = dataclasses.field(default_factory=IndexCache)
    monitor: Monitor = dataclasses.field(default_factory=Monitor)

    def each(
        self, task: str, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Maps in threads, which hides the latency of network storage, and shows progress."""
        results = []
        pool = ThreadPoolExecutor(_READER_THREADS)
        try:
            with self.monitor.task(task, len(items)) as update:
                for result in pool.map(work, items):
                    results.append(result)
                    update(len(results), "")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return results


class Source(abc.ABC):
    """A data set whose form has been recognised and whose contents have not been read."""

    form: str
    root: str

    @abc.abstractmethod
    def index(self, request: Request) -> ImageSet: ...
