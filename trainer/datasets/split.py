"""The images of one split, whatever the format that holds them."""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer import storage
from trainer.datasets.pictures import AS_STORED
from trainer.datasets.samples import Fault, Item, Part, Records
from trainer.datasets.viewer import Reading
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError
from trainer.monitor import Monitor
from trainer.storage.local import errors_naming
from trainer.storage.store import Stat

_ITEMS_PER_PART = 250
_REMOTE_STATS = 8


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """Random access to a split's images, which a global shuffle needs."""

    images: int
    items: Callable[[Sequence[int]], list[Item]]
    records: Records | None = None

    @classmethod
    def from_items(cls, found: list[Item], records: Records | None = None) -> Catalogue:
        return cls(len(found), lambda indices: [found[index] for index in indices], records)


class Split(abc.ABC):
    """The base class of every format's split."""

    folder: str
    names: list[str]
    """The names of the split's files, relative to `folder`."""
    has_boxes = False
    loose_files = False
    """Whether each image is a file of its own."""
    read_in_sequence = False
    """Whether training depends on the order in which the images are stored."""
    stats: Sequence[Stat] = ()
    """The files' sizes and times at opening, where a change would otherwise go unnoticed."""

    @property
    @abc.abstractmethod
    def images(self) -> int: ...

    @property
    def paths(self) -> list[str]:
        return [storage.join(self.folder, name) for name in self.names]

    @abc.abstractmethod
    def contents(self) -> bytes:
        """Returns the split's share of the fingerprint. Stored runs depend on these bytes."""

    @abc.abstractmethod
    def relabelled(self, new_labels: list[int]) -> Self: ...

    def keep(self, kept: np.ndarray) -> Self:
        """Keeps only the images in the mask. Every split that is read in place supports this."""
        raise NotImplementedError

    @abc.abstractmethod
    def labels_at(self, indices: np.ndarray) -> list[int]: ...

    @abc.abstractmethod
    def parts(self) -> Iterator[Part]: ...

    @abc.abstractmethod
    def catalogue(self, scratch: str, monitor: Monitor) -> Catalogue: ...

    @property
    def mapped_bytes(self) -> int:
        """The size of the files that training maps into memory."""
        return 0

    def change(self) -> str | None:
        """Returns a message if a file has changed since the split was opened."""
        store = storage.store_for(self.folder)
        files = list(zip(self.names, self.stats, strict=False))
        if storage.is_remote(self.folder):
            # Each check is a request, for which the devices would wait, so only a few are made.
            stride = len(files) // _REMOTE_STATS + 1
            files = files[time.monotonic_ns() % stride :: stride]
        for name, before in files:
            path = storage.join(self.folder, name)
            if not store.exists(path) or store.stat(path) != before:
                return (
                    f"{path} was cut, changed or removed while it was being read. Restore it, and "
                    "run the same command again."
                )
        return None

    @property
    def needs_unpacking(self) -> bool:
        return False

    def file_names(self) -> Iterator[str]:
        """Yields the file name of each image."""
        for sample in (sample for part in self.parts() for sample in part.samples()):
            if isinstance(sample, Fault):
                raise UsageError(sample)
            yield sample.file_name


class IndexedSplit(Split):
    """A split that knows each image's location and label."""

    labels: np.ndarray

    @abc.abstractmethod
    def items_at(self, indices: Sequence[int]) -> list[Item]: ...

    @property
    def images(self) -> int:
        return len(self.labels)

    def labels_at(self, indices: np.ndarray) -> list[int]:
        return self.labels[indices].tolist()

    def per_class(self, classes: int) -> list[int]:
        return np.bincount(self.labels, minlength=classes).tolist()

    def relabelled(self: Any, new_labels: list[int]) -> Any:
        return dataclasses.replace(self, labels=np.array(new_labels, np.int32)[self.labels])

    def parts(self) -> Iterator[Part]:
        for start in range(0, self.images, _ITEMS_PER_PART):
            items = self.items_at(range(self.images)[start : start + _ITEMS_PER_PART])
            yield Part(len(items), items)

    def catalogue(self, scratch: str, monitor: Monitor) -> Catalogue:
        return Catalogue(self.images, self.items_at)


class ShardedSplit(Split):
    """A split that knows only how many images each file holds."""

    counts: list[int]
    label_map: list[int]
    """The class of each stored label; -1 for one that must not occur."""

    @property
    def images(self) -> int:
        return sum(self.counts)

    @property
    def needs_unpacking(self) -> bool:
        return True

    def contents(self) -> bytes:
        return repr((self.names, self.counts, self.label_map)).encode()

    def relabelled(self: Any, new_labels: list[int]) -> Any:
        label_map = [new_labels[label] if label >= 0 else -1 for label in self.label_map]
        return dataclasses.replace(self, label_map=label_map)

    def labels_at(self, indices: np.ndarray) -> list[int]:
        """Reads only the files that hold these images, which come in rising order."""
        labels, start = [], 0
        for part in self.parts():
            own = set(
                (indices[(start <= indices) & (indices < start + part.images)] - start).tolist()
            )
            found = itertools.islice(enumerate(part.samples()), max(own, default=-1) + 1)
            labels += [one.label for n, one in found if n in own and not isinstance(one, Fault)]
            start += part.images
        return labels

    def catalogue(self, scratch: str, monitor: Monitor) -> Catalogue:
        """Copies the images out to `scratch`, since the files can be read only in sequence."""
        tasks, found = [(part.file, scratch) for part in self.parts()], list[Item]()
        with monitor.task("Unpacking", self.images) as update:
            for items in in_parallel(_unpack, tasks, self.images, storage.is_remote(self.folder)):
                found += items
                update(len(found), "")
        return Catalogue.from_items(found)

    def parts(self: Any) -> Iterator[Part]:
        """Yields a part for each file, which the subclass reads in its `samples` method."""
        for name, count in zip(self.names, self.counts, strict=True):
            yield Part(count, file=dataclasses.replace(self, names=[name], counts=[count]))


def _unpack(task: tuple[Any, str]) -> list[Item]:
    """Copies one file's images into a scratch file, unless an earlier attempt already has."""
    one, scratch = task
    [origin] = one.paths
    path = os.path.join(scratch, f"{hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]}.images")
    if not os.path.exists(f"{path}.json"):
        listed = []
        with errors_naming(path), open(path, "wb") as file:
            for sample in one.samples():
                if isinstance(sample, Fault):
                    raise UsageError(sample)
                listed.append(
                    [file.tell(), len(sample.content), sample.file_name, sample.label, sample.boxes]
                )
                file.write(sample.content)
            file.flush()
            os.fsync(file.fileno())
        storage.store_for(path).write(f"{path}.json", json.dumps(listed).encode())
    listed = json.loads(storage.read_bytes(f"{path}.json"))
    return [
        Item(path, at, size, name, label, origin, None, boxes)
        for at, size, name, label, boxes in listed
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class FileSplit(IndexedSplit):
    """A split in which each image is a file of its own."""

    folder: str
    names: list[str]
    labels: np.ndarray
    copies: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The pictures that need converting, each with its copy, or None if it has none."""
    reading: Reading = AS_STORED
    loose_files = True

    def keep(self, kept: np.ndarray) -> FileSplit:
        """`kept` may also be the numbers of the images, in a new order."""
        names = [self.names[number] for number in np.arange(self.images)[kept].tolist()]
        return dataclasses.replace(self, names=names, labels=self.labels[kept])

    def path_to_read(self, name: str) -> str:
        return self.copies.get(name) or storage.join(self.folder, name)

    def reading_of(self, name: str) -> Reading | None:
        """How to convert a picture as it is read, if it needs that."""
        return self.reading if self.copies.get(name, name) is None else None

    def items_at(self, indices: Sequence[int]) -> list[Item]:
        named = ((self.names[index], int(self.labels[index])) for index in indices)
        return [
            Item(self.path_to_read(name), 0, -1, name, label, reading=self.reading_of(name))
            for name, label in named
        ]

    def contents(self) -> bytes:
        return os.fsencode("\0".join(self.names)) + self.labels.tobytes()

    def file_names(self) -> Iterator[str]:
        return iter(self.names)
