"""Gives random access to the images of any split, which a global shuffle needs."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.datasets import samples, tfrecord
from trainer.datasets.image_set import (
    DecodedSplit,
    FileSplit,
    Item,
    MemberSplit,
    ParquetSplit,
    RecordSplit,
    StoredSplit,
)
from trainer.datasets.source import Request
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Catalogue:
    images: int
    items: Callable[[Sequence[int]], list[Item]]
    records: RecordSplit | None = None


def catalogue(split: StoredSplit, scratch: str, request: Request) -> Catalogue:
    if isinstance(split, FileSplit | MemberSplit | DecodedSplit):
        return Catalogue(split.images, lambda indices: samples.items_of(split, indices))
    found: list[Item] = []
    if isinstance(split, RecordSplit):
        paths = [storage.join(split.folder, name) for name in split.names]
        for items in request.each("Finding records", _record_items, paths):
            found += items
    else:
        tasks = [(part, scratch) for part in samples.parts_of(split)]
        with request.monitor.task("Unpacking", split.images) as update:
            for items in in_parallel(_unpack, tasks, split.images, storage.is_remote(split.folder)):
                found += items
                update(len(found), "")
    records = split if isinstance(split, RecordSplit) else None
    return Catalogue(len(found), lambda indices: [found[index] for index in indices], records)


def _record_items(path: str) -> list[Item]:
    store = storage.store_for(path)
    with store.open(path) as file:
        try:
            spans = list(tfrecord.record_spans(file, store.stat(path).size))
        except tfrecord.BadRecord as error:
            # Not even --skip_damaged passes over this: there is no telling how much is lost.
            raise UsageError(f"{path} cannot be read: {error}. Replace this shard.") from None
    return [Item(path, *span, "", number) for number, span in enumerate(spans, start=1)]


def _unpack(task: tuple[samples.Part, str]) -> list[Item]:
    """Parquet can only be read a row group at a time, so its images are copied out once."""
    part, scratch = task
    assert isinstance(part.file, ParquetSplit)
    path = os.path.join(scratch, f"{part.file.names[0]}.images")
    if not os.path.exists(f"{path}.json"):
        rows = []
        with open(path, "wb") as file:
            for sample in part.samples():
                if isinstance(sample, samples.Fault):
                    raise UsageError(sample)
                rows.append([file.tell(), len(sample.content), sample.file_name, sample.label])
                file.write(sample.content)
            file.flush()
            os.fsync(file.fileno())
        storage.store_for(path).write(f"{path}.json", json.dumps(rows).encode())
    origin = storage.join(part.file.folder, part.file.names[0])
    listed = json.loads(storage.read_bytes(f"{path}.json"))
    return [Item(path, offset, size, name, label, origin) for offset, size, name, label in listed]
