"""The `prepare` command, which indexes the source and writes the shards and the manifest."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.config.sections import AS_STORED
from trainer.datasets import pictures, sanity
from trainer.datasets.discovery import discover, index_and_check
from trainer.datasets.formats import decoded
from trainer.datasets.identities import identify
from trainer.datasets.image_set import FEW_CLASSES_A_SHARD, ImageSet
from trainer.datasets.labels.image_names import stem
from trainer.datasets.pixel_files import PixelIndex
from trainer.datasets.prepare import destination as dest
from trainer.datasets.prepare import download
from trainer.datasets.prepare.shard_writer import ShardTask, index_path, receipt_path, write_shard
from trainer.datasets.sanity import most_damaged
from trainer.datasets.source import SPLITS, Request, Source
from trainer.datasets.split import Catalogue
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError
from trainer.monitor import Monitor, format_bytes
from trainer.records.manifest import (
    MANIFEST_NAME,
    DecodedManifest,
    FinishedShard,
    Manifest,
    ManifestSplit,
    PrepareJob,
    Shard,
)
from trainer.records.pictures import NO_ROWS, packed, rows_of_files, unpacked

log = logging.getLogger(__name__)

# These give full ImageNet its usual 1,024 and 128 shards.
_IMAGES_PER_SHARD = {"train": 1252, "validation": 391}
# Decoding an image takes as long as copying this many.
_COPIES_PER_DECODING = 10


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = 0
    short_side: int | None = None
    url: str | None = None
    input: Input = dataclasses.field(default_factory=Input)
    decoded: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**31 or (self.short_side is not None and self.short_side < 1):
            raise UsageError("The seed must be from 0 to 2^31, and short_side at least 1.")


def prepare(
    source_path: str, destination: str, options: Options, monitor: Monitor
) -> dict[str, Any]:
    destination = storage.absolute(destination)
    begun = Manifest.read_if_present(storage.join(destination, MANIFEST_NAME))
    # Its pictures stay in their splits, whichever release chose those.
    earlier = [
        rows_of_files(unpacked(split.digests, "<u8"), name)
        for name, split in (begun.splits.items() if begun else ())
    ]
    request = Request(
        dataclasses.replace(options.input, data_dir=source_path)
        if options.input.class_list
        else options.input,
        monitor=monitor,
        unsplit_as="validation",
        earlier=np.concatenate([NO_ROWS, *earlier]),
    )
    named = source_path == "imagenette" and not os.path.exists(source_path)
    is_archive = os.path.isfile(source_path) and source_path.lower().endswith((".tgz", ".tar.gz"))
    source = images = None
    if not (named or is_archive):
        source = discover(source_path, options.input)
        images = index_and_check(source, request)
        taken = [split.folder for split in images.splits.values() if split.loose_files]
        dest.check_apart(destination, [source.root] if destination == source.root else taken)

    with dest.claim(destination) as scratch:
        if source is None or images is None:
            size = download.IMAGENETTE_BYTES if named else os.path.getsize(source_path)
            dest.check_room(scratch, 3 * size)
            path = (
                download.fetch_imagenette(scratch, options.url, monitor) if named else source_path
            )
            inner = dataclasses.replace(options.input, data_dir=download.unpack(path, scratch))
            source = discover(inner.data_dir, inner)
            request = dataclasses.replace(request, options=inner)
            images = index_and_check(source, request)
        manifest = _convert(source, images, destination, scratch, options, request)
    for message in manifest.skipped:
        log.warning("Skipped: %s", message)
    return {
        "destination": destination,
        "format": manifest.format,
        "classes": images.outputs,
        "splits": {
            name: {"images": split.images, "shards": len(split.shards), "skipped": split.skipped}
            for name, split in manifest.splits.items()
        },
        "bytes": sum(shard.bytes for split in manifest.splits.values() for shard in split.shards),
        "skipped": manifest.skipped,
    }


def _pixel_settings(images: ImageSet, options: Input) -> dict[str, Any]:
    own = {key: getattr(options, key.removeprefix("Input.")) for key in AS_STORED}
    return json.loads(json.dumps(own | images.pixel_settings | {"Input.shrink_to": None}))


def _convert(
    source: Source,
    images: ImageSet,
    destination: str,
    scratch: str,
    options: Options,
    request: Request,
) -> Manifest:
    """Writes the shards and their manifest, or checks them if the manifest already exists."""
    if options.input.skip_damaged:
        damaged = set(images.damaged_records)
        images.problems = [problem for problem in images.problems if problem not in damaged]
    images.require("validation")
    notes = [note for note in images.notes if note != FEW_CLASSES_A_SHARD]
    if images.test_images:
        log.info(
            "The %d test images are not prepared. Score them from the source.", images.test_images
        )
    for doubt in (*notes, *images.doubts):
        if doubt != images.class_order_doubt:
            log.warning(doubt)
    if not (images.identities or images.is_official_imagenet):
        images.identities = {name: identify(images, name, request) for name in images.splits}
        sanity.check_pictures(images, request)
        images.require()
    job = PrepareJob(
        source=images.fingerprint(),
        seed=options.seed,
        short_side=options.short_side,
        decoded=options.decoded,
        upright=images.reading(options.input).upright
        or bool(images.manifest and images.manifest.upright),
        pixels=_pixel_settings(images, options.input),
    )
    manifest_path = storage.join(destination, MANIFEST_NAME)
    if earlier := Manifest.read_if_present(manifest_path):
        _check_same_job(earlier, job, destination, images)
        for name, split in earlier.splits.items():
            listed = images.splits[name].catalogue(scratch, request.monitor)
            tasks = _shard_tasks(source, images, name, listed, destination, options)
            _check_split(name, split, tasks, images, destination, options, request.monitor)
        discover(destination).index(Request()).require()
        log.info("%s is already prepared, and matches its source.", destination)
        return earlier

    log.info("Preparing %s (%s).", images.root, images.form)
    if not storage.is_remote(images.root):
        source.check_contents(images, request)
    catalogues = _begin(images, job, destination, scratch, request.monitor)
    splits, skipped = {}, []
    for name, listed in catalogues.items():
        tasks = _shard_tasks(source, images, name, listed, destination, options)
        finished = _write_split(name, images, destination, tasks, options, request.monitor)
        shards = [one.shard for one in finished]
        skipped += [message for one in finished for message in one.skipped]
        left_out = sum(len(one.skipped) for one in finished)
        if left_out > most_damaged(listed.images, options.input):
            raise UsageError(
                f"{left_out:,} of the {listed.images:,} {name} images are damaged, which is more "
                f"than Input.max_damaged_share allows. {skipped[-1]} Restore them and use a new "
                "DEST, or raise that setting."
            )
        splits[name] = {
            "images": sum(shard.images for shard in shards),
            "images_with_boxes": sum(one.with_boxes for one in finished),
            "skipped": left_out,
            "per_class": np.sum([one.per_class for one in finished], 0).tolist(),
            "shards": shards,
        }
        splits[name]["pictures"] = packed(
            np.concatenate([unpacked(one.pictures) for one in finished])
        )
        if options.decoded:
            splits[name]["index"] = _write_index(name, shards, destination)
            if not storage.is_remote(destination):
                decoded.remember_as_checked(destination, shards, request.cache)
    fields = {
        "classes": images.classes,
        "multi_label": images.multi_label,
        "splits": splits,
        "skipped": skipped,
        "notes": notes,
        "caveats": images.caveats,
        **job.model_dump(),
    }
    manifest = DecodedManifest(format="decoded", **fields) if job.decoded else Manifest(**fields)
    manifest.write(manifest_path)
    return manifest


def _check_same_job(earlier: Manifest, job: PrepareJob, destination: str, images: ImageSet) -> None:
    made = earlier.model_dump() | {"decoded": earlier.format == "decoded"}
    differing = [
        name
        for name in ("seed", "short_side", "decoded", "upright", "pixels")
        if made[name] != getattr(job, name) and (name != "pixels" or earlier.pixels)
    ]
    # Converting each shard again shows any other change, and names the picture.
    counts = {name: split.images + split.skipped for name, split in earlier.splits.items()}
    now = images.classes, {name: split.images for name, split in images.splits.items()}
    if differing or (earlier.classes, counts) != now:
        how = (
            f"with {differing[0]} = {made[differing[0]]}"
            if differing
            else f"by its {MANIFEST_NAME} from other images or labels than the source has now"
        )
        raise UsageError(
            f"{destination} holds another prepared data set, made {how}. Choose another DEST."
        )


def _check_split(
    name: str,
    split: ManifestSplit,
    tasks: Iterator[ShardTask],
    images: ImageSet,
    destination: str,
    options: Options,
    monitor: Monitor,
) -> None:
    """Converts each shard again, which repairs a damaged one and reveals a changed source."""
    remote = storage.is_remote(images.root) or storage.is_remote(destination)
    checks = (dataclasses.replace(t, expected=s) for t, s in zip(tasks, split.shards, strict=True))
    with monitor.task(f"Checking {name}", len(split.shards)) as update:
        for done, finished in enumerate(in_parallel(write_shard, checks, split.images, remote)):
            if finished.mended:
                log.warning("%s was missing or damaged, and is written again.", finished.shard.name)
            update(done + 1, "")
    if options.decoded:
        _write_index(name, split.shards, destination)


def _begin(
    images: ImageSet, job: PrepareJob, destination: str, scratch: str, monitor: Monitor
) -> dict[str, Catalogue]:
    """Checks the space, and finds every image."""
    store = storage.store_for(destination)
    files = (entry.name for entry in store.entries(destination) if not entry.is_dir)
    written = sum(store.stat(storage.join(destination, name)).size for name in files)
    splits = {name: images.splits[name] for name in SPLITS if name in images.splits}
    if not job.decoded:
        needed = sum(
            dest.estimate_record_bytes(split, job.short_side, monitor) for split in splits.values()
        )
        dest.check_room(destination, needed - written)
        dest.begin(destination, job)
        return {name: split.catalogue(scratch, monitor) for name, split in splits.items()}

    dest.begin(destination, job)
    try:
        if not written:
            dest.check_room(
                scratch, sum(dest.estimate_unpacked_bytes(s, monitor) for s in splits.values())
            )
        catalogues = {name: split.catalogue(scratch, monitor) for name, split in splits.items()}
        needed = sum(
            dest.estimate_pixel_bytes(one, job.short_side, monitor) for one in catalogues.values()
        )
        log.info("Decoded, the images will take about %s.", format_bytes(needed))
        dest.check_room(destination, 1.02 * needed - written)
    except UsageError:
        if not written:  # This frees the folder for another --short_side.
            dest.abandon(destination)
        raise
    return catalogues


def _shard_tasks(
    source: Source,
    images: ImageSet,
    name: str,
    listed: Catalogue,
    destination: str,
    options: Options,
) -> Iterator[ShardTask]:
    """Shuffles a split, and yields the task of writing each of its shards."""
    boxes = source.boxes(name)
    rows = images.identities.get(name, NO_ROWS)
    # Even a small set gets a few shards, for several cores to write and several workers to read.
    fewest = min(listed.images // 100, 64 if options.decoded else 8)
    count = max(math.ceil(listed.images / _IMAGES_PER_SHARD[name]), fewest, 1)
    # Unlike the newer Generator, RandomState promises the same numbers in every NumPy release.
    order = np.random.RandomState(options.seed).permutation(listed.images)
    for number, indices in enumerate(np.array_split(order, count)):
        items = listed.items(indices.tolist())
        stems = (stem(item.name) for item in items if boxes)
        yield ShardTask(
            destination,
            f"{name}-{number:05}-of-{count:05}" + (".pixels" if options.decoded else ""),
            items,
            listed.records,
            {image: boxes[image] for image in stems if image in boxes},
            images.classes,
            options.short_side,
            options.input.skip_damaged,
            options.decoded,
            pictures.AS_STORED
            if images.is_converted
            else images.reading(options.input)._replace(shrink_to=None),
            rows[indices] if len(rows) else rows,
        )


def _write_split(
    name: str,
    images: ImageSet,
    destination: str,
    tasks: Iterator[ShardTask],
    options: Options,
    monitor: Monitor,
) -> list[FinishedShard]:
    total, finished, done = images.splits[name].images, [], 0
    remote = storage.is_remote(images.root) or storage.is_remote(destination)
    work = total * _COPIES_PER_DECODING if options.decoded else total
    with monitor.task(f"Writing {name}", total) as update:
        for shard in in_parallel(_write_unless_written, tasks, work, remote):
            finished.append(shard)
            done += shard.shard.images
            update(done, "")
    return finished


def _write_unless_written(task: ShardTask) -> FinishedShard:
    path = storage.join(task.destination, task.name)
    store = storage.store_for(path)
    earlier = FinishedShard.read_if_present(receipt_path(task.destination, task.name))
    if not earlier or not store.exists(path) or store.stat(path).size != earlier.shard.bytes:
        return write_shard(task)
    # A launch trusts the pixels that this machine has just prepared.
    unchecked = task.decoded and not storage.is_remote(path)
    if unchecked and decoded.file_sha256(path) != earlier.shard.sha256:
        return write_shard(task)
    return earlier


def _write_index(split: str, shards: list[Shard], destination: str) -> Shard:
    parts = (storage.read_bytes(index_path(destination, shard.name)) for shard in shards)
    index, name = PixelIndex.joined(list(map(PixelIndex.from_bytes, parts))), f"{split}.index.npz"
    content = index.to_bytes()
    storage.store_for(destination).write(storage.join(destination, name), content)
    digest = hashlib.sha256(content).hexdigest()
    return Shard(name=name, images=len(index.labels), bytes=len(content), sha256=digest)
