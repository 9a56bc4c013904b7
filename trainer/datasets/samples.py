"""Reads the images of any split in plain Python, for `prepare` and `verify`."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from trainer import storage
from trainer.datasets import decoded, parquet, pixel_files, tfrecord
from trainer.datasets.image_set import (
    BOX_KEYS,
    DecodedSplit,
    FileSplit,
    Item,
    MemberSplit,
    ParquetSplit,
    RecordSplit,
    StoredSplit,
)
from trainer.datasets.shard_scan import damaged_record, stored_label
from trainer.errors import UsageError
from trainer.records.manifest import Shard

_ITEMS_PER_PART = 250


@dataclasses.dataclass(frozen=True)
class Sample:
    place: str
    """Where it lies, for a message."""
    file_name: str
    content: bytes
    label: int
    boxes: Sequence[Sequence[float]] = ()
    """A record's ymin, xmin, ymax and xmax lists, as fractions."""


class Fault(str):
    """A message that names an image or record that cannot be read."""


def unreadable(place: str, reason: object) -> Fault:
    return Fault(f"The image {place} cannot be read: {reason}.")


def items_of(split: FileSplit | MemberSplit | DecodedSplit, indices: Sequence[int]) -> list[Item]:
    if isinstance(split, DecodedSplit):
        return list(map(split.item, indices))
    if isinstance(split, MemberSplit):
        return [split.items[index] for index in indices]
    named = ((split.names[index], int(split.labels[index])) for index in indices)
    return [Item(storage.join(split.folder, name), 0, -1, name, label) for name, label in named]


def read_item(item: Item, records: RecordSplit | None = None) -> Sample | Fault:
    """With `records`, the item is a record of that split, with its number for a label."""
    place = item.path if item.size < 0 else f"{item.name} in {item.origin or item.path}"
    try:
        with storage.store_for(item.path).open(item.path) as file:
            file.seek(item.offset)
            content = file.read(item.size)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        return unreadable(place, str(error.strerror).lower())
    if item.shape:
        return _from_pixels(content, item)
    if records:
        record = next(tfrecord.read_records(io.BytesIO(content)))
        return from_record(record, item.path, item.label, records)
    return Sample(place, posixpath.basename(item.name), content, item.label)


def _from_pixels(stored: bytes, item: Item) -> Sample:
    assert item.shape
    content = pixel_files.to_ppm(stored, *item.shape)
    boxes = item.boxes if any(item.boxes) else ()
    return Sample(f"{item.name} in {item.path}", item.name, content, item.label, boxes)


def from_record(record: bytes | None, path: str, number: int, split: RecordSplit) -> Sample | Fault:
    try:
        features = tfrecord.parse_example(record)
        stored = stored_label(features, split.keys)
        if not 0 <= stored < len(split.label_map) or split.label_map[stored] < 0:
            raise tfrecord.BadRecord(f"its label {stored} is out of range")
    except tfrecord.BadRecord as error:
        return Fault(damaged_record(path, number, error))
    name = b"".join(features.get(split.keys.name, ())).decode(errors="replace")
    return Sample(
        f"{name + ' ' if name else ''}in record {number:,} of {path}",
        name or f"{posixpath.basename(path)}_{number}",
        features[split.keys.image][0],
        split.label_map[stored],
        [list(features.get(key, ())) for key in BOX_KEYS] if features.get(BOX_KEYS[0]) else (),
    )


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a split, to be read from start to end by one worker."""

    images: int
    items: Sequence[Item] = ()
    file: RecordSplit | ParquetSplit | None = None
    """The split, cut down to one file."""
    pixels: Shard | None = None
    """The file of decoded pixels that the items fill."""

    def samples(self) -> Iterator[Sample | Fault]:
        if self.pixels and self.items:
            return _pixel_samples(self.items, self.pixels)
        if self.file is None:
            return map(read_item, self.items)
        path = storage.join(self.file.folder, self.file.names[0])
        if isinstance(self.file, ParquetSplit):
            return _parquet_samples(path, self.file)
        return _record_samples(path, self.file)


def parts_of(split: StoredSplit) -> Iterator[Part]:
    if isinstance(split, FileSplit | MemberSplit):
        for start in range(0, split.images, _ITEMS_PER_PART):
            items = items_of(split, range(split.images)[start : start + _ITEMS_PER_PART])
            yield Part(len(items), items)
        return
    if isinstance(split, DecodedSplit):
        start = 0
        for file in split.files:
            yield Part(file.images, items_of(split, range(start, start + file.images)), pixels=file)
            start += file.images
        return
    for name, count in zip(split.names, split.counts, strict=True):
        yield Part(count, file=dataclasses.replace(split, names=[name], counts=[count]))


def _parquet_samples(path: str, split: ParquetSplit) -> Iterator[Sample | Fault]:
    try:
        for number, (content, name, label) in enumerate(parquet.rows(path), start=1):
            place = f"{name + ' ' if name else ''}in row {number:,} of {path}"
            file_name = posixpath.basename(name or f"{path}_{number}")
            yield Sample(place, file_name, content, split.label_map[label])
    except UsageError as error:
        yield Fault(error)


class _Hashing:
    def __init__(self, file: Any) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        self.digest.update(content)
        return content


def _pixel_samples(items: Sequence[Item], listed: Shard) -> Iterator[Sample | Fault]:
    path = items[0].path
    with storage.store_for(path).open(path) as file:
        hashing = _Hashing(file)
        for item in items:
            yield _from_pixels(hashing.read(item.size), item)
    if hashing.digest.hexdigest() != listed.sha256:
        yield Fault(decoded.altered(path))


def _record_samples(path: str, split: RecordSplit) -> Iterator[Sample | Fault]:
    count = 0
    with storage.store_for(path).open(path) as file:
        hashing: Any = _Hashing(file)
        try:
            for count, record in enumerate(tfrecord.read_records(hashing), start=1):
                yield from_record(record, path, count, split)
        except tfrecord.BadRecord as error:
            yield Fault(damaged_record(path, count + 1, error))
            return
    if count != split.counts[0]:
        yield Fault(
            f"{path} holds {count:,} records, not the {split.counts[0]:,} expected. "
            "Replace it, or set Input.scan = True to count every shard."
        )
    elif split.checksums.get(split.names[0]) not in (None, hashing.digest.hexdigest()):
        yield Fault(f"{path} does not have the checksum in its manifest. Replace this shard.")
