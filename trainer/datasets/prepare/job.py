"""`prepare`, from start to end."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets import pictures, samples
from trainer.datasets.discovery import discover
from trainer.datasets.image_set import FileSplit, ImageSet, ParquetSplit, StoredSplit
from trainer.datasets.label_files import stem
from trainer.datasets.prepare import destination as dest
from trainer.datasets.prepare import download
from trainer.datasets.prepare.catalogue import catalogue
from trainer.datasets.prepare.shard_writer import ShardTask, receipt_path, write_shard
from trainer.datasets.source import SPLITS, Request, Source
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError
from trainer.monitor import Monitor
from trainer.records.manifest import (
    MANIFEST_NAME,
    FinishedShard,
    Manifest,
    ManifestSplit,
    PrepareJob,
)

log = logging.getLogger(__name__)

# These give full ImageNet its usual 1,024 and 128 shards.
_IMAGES_PER_SHARD = {"train": 1252, "validation": 391}
_RECORD_OVERHEAD_BYTES = 400


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = 0
    short_side: int | None = None
    url: str | None = None
    input: Input = dataclasses.field(default_factory=Input)


def prepare(
    source_path: str, destination: str, options: Options, monitor: Monitor
) -> dict[str, Any]:
    destination = storage.absolute(destination)
    request = Request(options.input, monitor=monitor)
    named = source_path == "imagenette" and not os.path.exists(source_path)
    packed = os.path.isfile(source_path) and source_path.lower().endswith((".tgz", ".tar.gz"))
    source = images = None
    if not (named or packed):
        source = discover(source_path)
        images = source.index(request)
        in_files = [
            split.folder for split in images.splits.values() if isinstance(split, FileSplit)
        ]
        dest.check_apart(destination, in_files + [source.root] * (destination == source.root))

    with dest.claimed(destination) as scratch:
        if source is None or images is None:
            size = download.IMAGENETTE_BYTES if named else os.path.getsize(source_path)
            dest.check_room(scratch, 3 * size)
            path = (
                download.fetch_imagenette(scratch, options.url, monitor) if named else source_path
            )
            source = discover(download.unpack(path, scratch))
            images = source.index(request)
        manifest = _convert(source, images, destination, scratch, options, request)
    for message in manifest.skipped:
        log.warning("Skipped: %s", message)
    return {
        "destination": destination,
        "classes": manifest.classes,
        "splits": {
            name: {"images": split.images, "shards": len(split.shards), "skipped": split.skipped}
            for name, split in manifest.splits.items()
        },
        "bytes": sum(shard.bytes for split in manifest.splits.values() for shard in split.shards),
        "skipped": manifest.skipped,
    }


def _convert(
    source: Source,
    images: ImageSet,
    destination: str,
    scratch: str,
    options: Options,
    request: Request,
) -> Manifest:
    if options.input.skip_damaged:
        images.problems = [
            problem for problem in images.problems if not problem.startswith("Record ")
        ]
    images.require("validation")
    for doubt in (*images.notes, *(text for text in images.doubts if "class order" not in text)):
        log.warning(doubt)
    job = PrepareJob(source=images.fingerprint(), seed=options.seed, short_side=options.short_side)
    manifest_path = storage.join(destination, MANIFEST_NAME)
    if earlier := Manifest.read_if_present(manifest_path):
        if (earlier.source, earlier.seed, earlier.short_side) != (
            job.source,
            job.seed,
            job.short_side,
        ):
            raise UsageError(f"{destination} holds another prepared data set. Choose another DEST.")
        log.info("%s is already prepared.", destination)
        return earlier

    log.info("Preparing %s (%s).", images.root, images.form)
    written = sum(
        storage.store_for(destination).stat(storage.join(destination, entry.name)).size
        for entry in storage.store_for(destination).entries(destination)
        if not entry.is_dir
    )
    needed = sum(_bytes_needed(split, options, request) for split in images.splits.values())
    dest.check_room(destination, needed - written)
    dest.begin(destination, job)

    manifest = Manifest(classes=images.classes, splits={}, **job.model_dump())
    for name in filter(images.splits.__contains__, SPLITS):
        tasks = _tasks(source, images, name, destination, scratch, options, request)
        finished = _write_split(name, images, destination, tasks, request.monitor)
        manifest.skipped += [message for one in finished for message in one.skipped]
        manifest.splits[name] = ManifestSplit(
            images=sum(one.shard.images for one in finished),
            images_with_boxes=sum(one.with_boxes for one in finished),
            skipped=sum(len(one.skipped) for one in finished),
            per_class=np.sum([one.per_class for one in finished], 0).tolist(),
            shards=[one.shard for one in finished],
        )
    manifest.write(manifest_path)
    return manifest


def _bytes_needed(split: StoredSplit, options: Options, request: Request) -> float:
    """The source's size, scaled by what conversion does to a few of its images."""
    store = storage.store_for(split.folder)

    def size(name: str) -> int:
        try:
            return store.stat(storage.join(split.folder, name)).size
        except FileNotFoundError:
            return 0

    chosen = split.names[:: len(split.names) // 5000 + 1]
    total = sum(request.each("Measuring", size, chosen)) * len(split.names) / max(len(chosen), 1)
    before = after = 1
    first_part = next(samples.parts_of(split), samples.Part(0))
    for _, sample in zip(range(16), first_part.samples(), strict=False):
        if isinstance(sample, samples.Sample):
            try:
                after += len(pictures.for_shard(sample.content, options.short_side)[0])
                before += len(sample.content)
            except pictures.BadImage:
                continue
    unpacked = total * isinstance(split, ParquetSplit)
    return 1.05 * total * after / before + unpacked + split.images * _RECORD_OVERHEAD_BYTES


def _tasks(
    source: Source,
    images: ImageSet,
    name: str,
    destination: str,
    scratch: str,
    options: Options,
    request: Request,
) -> Iterator[ShardTask]:
    listed, boxes = catalogue(images.splits[name], scratch, request), source.boxes(name)
    # Even a small set gets a few shards, for several cores to write and several workers to read.
    count = max(math.ceil(listed.images / _IMAGES_PER_SHARD[name]), min(listed.images // 100, 8), 1)
    # Unlike the newer Generator, RandomState promises the same numbers in every NumPy release.
    order = np.random.RandomState(options.seed).permutation(listed.images)
    for number, indices in enumerate(np.array_split(order, count)):
        items = listed.items(indices.tolist())
        stems = (stem(item.name) for item in items if boxes)
        yield ShardTask(
            destination,
            f"{name}-{number:05}-of-{count:05}",
            items,
            listed.records,
            {image: boxes[image] for image in stems if image in boxes},
            images.classes,
            options.short_side,
            options.input.skip_damaged,
        )


def _write_split(
    name: str, images: ImageSet, destination: str, tasks: Iterator[ShardTask], monitor: Monitor
) -> list[FinishedShard]:
    total, finished, done = images.splits[name].images, [], 0
    remote = storage.is_remote(images.root) or storage.is_remote(destination)
    with monitor.task(f"Writing {name}", total) as update:
        for shard in in_parallel(_write_unless_written, tasks, total, remote):
            finished.append(shard)
            done += shard.shard.images
            update(done, "")
    return finished


def _write_unless_written(task: ShardTask) -> FinishedShard:
    path = storage.join(task.destination, task.name)
    store = storage.store_for(path)
    earlier = FinishedShard.read_if_present(receipt_path(task.destination, task.name))
    whole = earlier and store.exists(path) and store.stat(path).size == earlier.shard.bytes
    return earlier if earlier and whole else write_shard(task)
