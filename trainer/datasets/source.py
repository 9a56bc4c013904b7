"""The interface of a data format (`Source`), and what a command asks of it (`Request`)."""

from __future__ import annotations

import abc
import dataclasses
import fnmatch
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets import listing, split_names
from trainer.datasets.cache import IndexCache
from trainer.datasets.image_set import ImageSet
from trainer.errors import LayoutError, UsageError, abridge
from trainer.monitor import Monitor
from trainer.records.pictures import NO_ROWS
from trainer.storage import Entry

SPLITS = ("train", "validation")


@dataclasses.dataclass(frozen=True)
class Request:
    """Which splits a command wants, and how to read them."""

    options: Input = dataclasses.field(default_factory=Input)
    splits: tuple[str, ...] = SPLITS
    cache: IndexCache = dataclasses.field(default_factory=IndexCache)
    monitor: Monitor = dataclasses.field(default_factory=Monitor)
    unsplit_as: str = "train"
    """The split that a data set without splits counts as, if nothing is to be held out."""
    numbers_only: bool = False
    """Whether to ignore the records' class names, for a run that knows its classes by number."""
    scores_test: bool = False
    """Whether the test split takes the place of validation."""
    reads_often: bool = False
    """Whether the pictures are read often enough to be worth converting and shrinking once."""
    earlier: np.ndarray = dataclasses.field(default_factory=lambda: NO_ROWS)
    """The rows of the pictures that the weights have trained on or held out, which stay so."""
    index: Callable[[Source, Request], ImageSet] | None = None
    """It takes the place of the source's own `index`, for a run whose table decides."""


class Source(abc.ABC):
    """A data set whose format has been recognised and whose contents have not been read."""

    form: str
    root: str
    packed: str | None = None
    """Why training cannot read this format in place, or None if it can."""
    memory_mapped = False
    """Whether the files are mapped into memory, and so must lie on a local disk."""

    test_split: str | None = None
    """The name of the test split that serves as validation, if one does."""
    named_folder: str | None = None
    """The folder at or above the root that the user named."""

    @classmethod
    def stated(cls, root: str, paths: dict[str, str], found: Source | None) -> Source | None:
        """Builds a source from the user's split paths, or returns None if they have another format.

        `found` supplies the split that the user did not name.
        """
        return None

    @classmethod
    @abc.abstractmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> Source | None:
        """Returns a source if the folder has this format, judging mostly by its entries' names."""

    @property
    @abc.abstractmethod
    def split_names(self) -> set[str]: ...

    @property
    def label_places(self) -> list[str]:
        """The folders in which the label files and class lists may lie."""
        return [self.root]

    def with_test_for_validation(self) -> Source:
        if not self.test_split:
            raise UsageError(
                f"{self.root} ({self.form}) has no test split that can be scored. Leave out "
                "--split test, or for prepared data name its source as --data_dir."
            )
        return self

    def boxes(self, split: str) -> dict[str, list[tuple[float, float, float, float]]]:
        """Returns the bounding boxes that are stored apart from the images, by file stem."""
        return {}

    @abc.abstractmethod
    def index(self, request: Request) -> ImageSet: ...

    def check_contents(self, images: ImageSet, request: Request) -> None:  # noqa: B027
        """Refuses damage that the pipeline would not notice as it reads."""

    def is_needed(self, name: str, splits: Iterable[str]) -> bool:
        """Whether a copy of these splits must have this file."""
        return True


def check_complete(folder: str, names: list[str]) -> None:
    """Refuses a set of `-00000-of-00128` files that has a gap."""
    numbered = [match for name in names if (match := re.search(r"(\d+)-of-(\d+)", name))]
    totals = {int(match[2]) for match in numbered}
    if len(totals) > 1:
        raise UsageError(
            f"{folder} mixes sets of {abridge(sorted(totals))} shards. Keep one set in a folder."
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
            raise UsageError(f"{folder} lacks the shards {abridge(missing)}. Copy them there.")


@dataclasses.dataclass
class PackedFiles(Source):
    """A format whose splits are files in one folder, told apart by their names."""

    PATTERN: ClassVar[re.Pattern[str]]
    """Matches the lower-case name of each file, with the split in the group `split`."""

    root: str
    files: dict[str, list[str]]

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> Self | None:
        files: dict[str, list[str]] = {}
        for entry in entries:
            if not entry.is_dir and (match := cls.PATTERN.fullmatch(entry.name.lower())):
                split = "train" if match["split"] == "train" else "validation"
                files.setdefault(split, []).append(entry.name)
        return cls(folder, files) if files else None

    @property
    def split_names(self) -> set[str]:
        return set(self.files)


Shards = dict[str, tuple[str, list[str]]]
"""Each split's folder and file names."""


class ShardedSource(Source):
    """A format of numbered files, whose split shows in their names or their folders' names."""

    SHARD: ClassVar[re.Pattern[str]]
    """Matches the lower-case name of every shard."""

    _test: tuple[str, tuple[str, list[str]]] | None = None

    def __init__(self, root: str, shards: Shards) -> None:
        self.root, self.shards = root, shards

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> Self | None:
        found: dict[split_names.Name, tuple[str, list[str]]] = {}
        for name, inner in split_names.find_split_folders(
            e.name for e in entries if e.is_dir
        ).items():
            if files := cls._files(listing.visible(place := storage.join(folder, inner))):
                own = [
                    f for f in files if (split_names.parse_shard_name(f) or name).role == name.role
                ]
                # A folder named training may hold a whole data set, splits and all.
                if len(own) == len(files):
                    found[name] = (place, files)
        beside: dict[split_names.Name, list[str]] = {}
        for file in cls._files(entries):
            if shard_name := split_names.parse_shard_name(file):
                beside.setdefault(shard_name, []).append(file)
        found |= {name: (folder, files) for name, files in beside.items()}
        roles = split_names.choose_by_role(found, folder)
        test = roles.pop("test", None)
        if not (roles or test):
            return None
        source = cls(folder, {role: found[name] for role, name in roles.items()})
        source._test = test and (test.word, found[test])
        return source if "validation" in roles or not test else source.with_test_for_validation()

    def with_test_for_validation(self) -> Self:
        if self._test:
            self.test_split, self.shards["validation"] = self._test
        super().with_test_for_validation()
        return self

    @classmethod
    def stated(cls, root: str, paths: dict[str, str], found: Source | None) -> Self | None:
        shards = dict(found.shards) if isinstance(found, cls) else {}
        for split, path in paths.items():
            whole = storage.store_for(path).is_dir(path)
            folder, pattern = (path, "*") if whole else posixpath.split(path)
            files = [
                f
                for f in cls._files(listing.visible(folder))
                if f == pattern or fnmatch.fnmatchcase(f, pattern)
            ]
            if not files:
                return None
            if len({split_names.parse_shard_name(file) for file in files}) > 1 and whole:
                raise LayoutError(
                    f"{path} holds the shards of several splits. Name those of one with a *, as in "
                    f"{posixpath.join(path, files[-1][:5])}*."
                )
            shards[split] = (folder, files)
        source = cls(root, shards)
        source.test_split = found.test_split if found and "validation" not in paths else None
        return source

    @classmethod
    def _files(cls, entries: list[Entry]) -> list[str]:
        return [e.name for e in entries if not e.is_dir and cls.SHARD.fullmatch(e.name.lower())]

    @property
    def split_names(self) -> set[str]:
        return set(self.shards)

    @property
    def files(self) -> dict[str, list[str]]:
        return {split: names for split, (_, names) in self.shards.items()}

    def paths(self, split: str) -> list[str]:
        folder, names = self.shards[split]
        return [storage.join(folder, name) for name in names]

    @property
    def label_places(self) -> list[str]:
        folders = [self.root, *(folder for folder, _ in self.shards.values())]
        return [*folders, *([posixpath.dirname(self.root)] if self.root.endswith("/data") else [])]
