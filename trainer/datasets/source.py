"""What each format of data set provides, and what it is given to work with."""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self, TypeVar

from trainer.config import Input
from trainer.datasets.cache import IndexCache
from trainer.datasets.image_set import ImageSet
from trainer.errors import UsageError, some_of
from trainer.monitor import Monitor
from trainer.storage import Entry

SPLITS = ("train", "validation")
SPLIT_FOLDERS = {
    "train": ("train", "training", "ilsvrc2012_img_train"),
    "validation": ("val", "valid", "validation", "ilsvrc2012_img_val"),
}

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
    """A data set whose format has been recognised and whose contents have not been read."""

    form: str
    root: str
    packed: str | None = None
    """Why it cannot be read in place, if it cannot."""
    memory_mapped = False
    """If so, it must lie on a disk of the machine that reads it."""

    @classmethod
    @abc.abstractmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> Source | None:
        """From the names of the folder's entries, and little more."""

    @property
    @abc.abstractmethod
    def split_names(self) -> set[str]: ...

    def boxes(self, split: str) -> dict[str, list[tuple[float, float, float, float]]]:
        """Annotated boxes that lie apart from the images, by file stem."""
        return {}

    @abc.abstractmethod
    def index(self, request: Request) -> ImageSet: ...

    def check_contents(self, images: ImageSet, request: Request) -> None:  # noqa: B027
        """Refuses damage that the pipeline would not notice as it reads."""

    def is_needed(self, name: str, splits: Iterable[str]) -> bool:
        """Whether a copy of these splits must have this file."""
        return True


def files_by_split(entries: list[Entry], pattern: re.Pattern[str]) -> dict[str, list[str]]:
    """The files whose lower-case names match, by the pattern's group `split`."""
    files: dict[str, list[str]] = {}
    for entry in entries:
        if not entry.is_dir and (match := pattern.fullmatch(entry.name.lower())):
            split = "train" if match["split"] == "train" else "validation"
            files.setdefault(split, []).append(entry.name)
    return files


def check_complete(folder: str, names: list[str]) -> None:
    """Refuses a set of `-00000-of-00128` files that has a gap."""
    numbered = [match for name in names if (match := re.search(r"(\d+)-of-(\d+)", name))]
    totals = {int(match[2]) for match in numbered}
    if len(totals) > 1:
        raise UsageError(
            f"{folder} mixes sets of {some_of(sorted(totals))} shards. Keep one set in a folder."
        )
    for total in totals:
        present = {int(match[1]) for match in numbered}
        first = int(total in present)
        one = numbered[0]
        missing = [
            one.string[: one.start()] + str(number).zfill(len(one[1])) + one.string[one.end(1) :]
            for number in range(first, first + total)
            if number not in present
        ]
        if missing:
            raise UsageError(f"{folder} lacks the shards {some_of(missing)}. Copy them there.")


@dataclasses.dataclass
class PackedFiles(Source):
    """A format whose splits are files in one folder, told apart by their names."""

    PATTERN: ClassVar[re.Pattern[str]]

    root: str
    files: dict[str, list[str]]

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> Self | None:
        files = files_by_split(entries, cls.PATTERN)
        return cls(folder, files) if files else None

    @property
    def split_names(self) -> set[str]:
        return set(self.files)
