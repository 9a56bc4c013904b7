"""Reads single images in plain Python, for `prepare`, `verify` and error messages."""

from __future__ import annotations

import dataclasses
import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from trainer import storage
from trainer.datasets import pictures, pixel_files
from trainer.datasets.viewer import Reading
from trainer.errors import printable


class Item(NamedTuple):
    """Where one image's bytes lie. A size of -1 means the whole file."""

    path: str
    offset: int
    size: int
    name: str
    label: int
    origin: str | None = None
    """The file to name in a message, if `path` is only a copy."""
    shape: tuple[int, int] | None = None
    """The height and width, if the bytes are decoded pixels."""
    boxes: Sequence[Sequence[float]] = ()
    reading: Reading | None = None
    """How it is converted as it is read, if it is."""


@dataclasses.dataclass(frozen=True)
class Sample:
    place: str
    """Where the image lies, in words for a message."""
    file_name: str
    content: bytes
    label: int
    boxes: Sequence[Sequence[float]] = ()
    """A record's ymin, xmin, ymax and xmax lists, as fractions."""


class Fault(str):
    """A message that names an image or record that cannot be read."""


def unreadable(place: str, reason: object) -> Fault:
    return Fault(f"The image {printable(place)} cannot be read: {reason}.")


class Records(Protocol):
    """A split whose items are records, with an image somewhere inside."""

    def parse_record(self, content: bytes, item: Item) -> Sample | Fault: ...


def read_item(item: Item, records: Records | None = None) -> Sample | Fault:
    place = item.path if item.size < 0 else f"{item.name} in {item.origin or item.path}"
    try:
        with storage.store_for(item.path).open(item.path) as file:
            file.seek(item.offset)
            content = file.read(item.size)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        return unreadable(place, str(error.strerror).lower())
    if item.shape:
        return from_pixels(content, item)
    if records:
        return records.parse_record(content, item)
    if item.reading:
        content = pictures.converted_if_whole(content, item.reading)
    return Sample(place, posixpath.basename(item.name), content, item.label, item.boxes)


def from_pixels(stored: bytes, item: Item) -> Sample:
    assert item.shape
    content = pixel_files.to_ppm(stored, *item.shape)
    boxes = item.boxes if any(item.boxes) else ()
    return Sample(f"{item.name} in {item.path}", item.name, content, item.label, boxes)


class WholeFile(Protocol):
    """A file that yields its samples only from start to end."""

    def samples(self) -> Iterator[Sample | Fault]: ...


@dataclasses.dataclass(frozen=True)
class Part:
    """A piece of a split, which one worker reads from start to end."""

    images: int
    items: Sequence[Item] = ()
    file: WholeFile | None = None

    def samples(self) -> Iterator[Sample | Fault]:
        return self.file.samples() if self.file else map(read_item, self.items)


class HashingReader:
    """Wraps a file, and keeps the checksum of what has been read from it."""

    def __init__(self, file: Any) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        self.digest.update(content)
        return content
