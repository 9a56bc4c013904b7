"""Converts the loose files that TensorFlow would not read as a viewer does, once, into the cache.

A converted picture keeps its name, label and place in the order, so only its pixels change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from trainer import storage
from trainer.config import Input
from trainer.config.sections import AS_STORED
from trainer.config.validation import frozen
from trainer.datasets import pictures
from trainer.datasets.cache import cache_folder
from trainer.datasets.formats.tfrecords import RecordSplit
from trainer.datasets.image_set import ImageSet
from trainer.datasets.pictures import Traits
from trainer.datasets.samples import Sample
from trainer.datasets.source import Request
from trainer.datasets.split import FileSplit, Split
from trainer.datasets.viewer import Reading
from trainer.datasets.workers import in_parallel, in_threads
from trainer.errors import UsageError, abridge
from trainer.records.digests import content_digest, digest
from trainer.records.manifest import Manifest

log = logging.getLogger(__name__)

_FILES_PER_TASK = 16
_PLAIN_SUFFIXES = (".JPEG", ".jpeg", ".jpg", ".png")
# Shrunk to this, a photograph still has more pixels than ImageNet's usually do.
_LEAST_SHORT_SIDE = 512
_PACKED_BYTES_READ = 50 << 20


def resolve_pixel_settings(images: ImageSet, request: Request) -> None:
    """Inspects the pictures, and fills `images.pixel_settings` with the values that they need."""
    options, manifest = request.options, images.manifest
    if manifest and (manifest.pixels or manifest.format == "decoded"):
        _use_prepared_settings(manifest, images, request)
        return
    as_stored = images.reading(options) == pictures.AS_STORED
    traits: list[Traits] = []
    saw_all = True
    for name, split in images.splits.items():
        if split.loose_files:
            names = split.names
            if as_stored and images.is_imagenet:  # Opening a million files would take minutes.
                names = [one for one in names if not one.endswith(_PLAIN_SUFFIXES)]
            inspect_files(images, name, [storage.join(split.folder, one) for one in names], request)
        elif not as_stored:
            some = [
                pictures.inspect_picture(io.BytesIO(one.content))
                for one in read_first_samples(split)
            ]
            traits, saw_all = traits + some, saw_all and len(some) == split.images
    if heic := [path for path, (_, one) in images.inspected.items() if one.needs_heic]:
        images.problems.append(f"{abridge(heic, 3)} cannot be read: {pictures.NEEDS_HEIC}.")
        images.damaged_records.append(images.problems[-1])
    loose = [one for _, one in images.inspected.values()]
    _resolve_sample_range(images, options, traits + loose)
    side = max(2 * options.image_size, 2 * options.eval_size, _LEAST_SHORT_SIDE)
    may_shrink = request.may_shrink and options.shrink_to == "auto" and not images.is_imagenet
    if may_shrink and any(one.short_side > 2 * side for one in loose):
        images.pixel_settings["Input.shrink_to"] = side
    reading = images.reading(options)
    for name, split in images.splits.items():
        if isinstance(split, RecordSplit) and (
            not saw_all or any(t.changes_with(reading) for t in traits)
        ):
            images.splits[name] = dataclasses.replace(split, reading=reading)


def read_first_samples(split: Split) -> Iterator[Sample]:
    """Yields the first samples of a packed split, or none if it is in a bucket."""
    left = 0 if storage.is_remote(split.folder) else _PACKED_BYTES_READ
    for sample in (one for part in (split.parts() if left else ()) for one in part.samples()):
        if not isinstance(sample, Sample) or (left := left - len(sample.content)) < 0:
            break
        yield sample


def _use_prepared_settings(manifest: Manifest, images: ImageSet, request: Request) -> None:
    """Adopts the pixel settings that `prepare` applied, and refuses any that contradict them."""
    stored = manifest.pixels or AS_STORED | {"Input.upright": manifest.upright}
    for key in ("Input.upright", "Input.transparency", "Input.sample_range"):
        own, theirs = getattr(request.options, key.removeprefix("Input.")), frozen(stored[key])
        if own == "auto" and theirs != "auto" and manifest.pixels:
            images.pixel_settings[key] = theirs
        # A model may be scored on data that has a range of its own.
        elif (
            "train" in request.splits
            and "auto" not in (own, theirs)
            and own not in (theirs, AS_STORED[key])
        ):
            raise UsageError(
                f"{images.root} was prepared with {key} = {theirs!r}, so {own!r} cannot take "
                "effect. Remove the binding, or prepare the data again with it."
            )


def inspect_files(images: ImageSet, split: str, paths: list[str], request: Request) -> None:
    """Adds these files to `images.surveyed`. Only those that are new or changed are opened."""
    if all(path in images.inspected for path in paths):
        return
    key = ["pictures", images.splits[split].folder, split]
    remote, known = storage.is_remote(paths[0]), request.cache.get(key) or {}
    stamps = (
        in_threads(request.monitor, "Checking", _change_stamp, paths)
        if remote
        else list(map(_change_stamp, paths))
    )
    current = dict(zip(paths, stamps, strict=True))
    if new := [path for path in paths if known.get(path, [None])[0] != current[path]]:
        results = _map_in_batches("Looking at the pictures", _inspect_file, new, remote, request)
        known |= {path: [current[path], one] for path, one in zip(new, results, strict=True)}
        # Unreadable files are not cached, since a decoder may have been installed.
        request.cache.put(key, {p: known[p] for p in paths if Traits(*known[p][1]).short_side})
    images.inspected |= {path: (known[path][0], Traits(*known[path][1])) for path in paths}


def _resolve_sample_range(images: ImageSet, options: Input, traits: Sequence[Traits]) -> None:
    """Sets an `auto` sample range to the extremes of the pictures with more than 8 bits."""
    deep = [one for one in traits if one.sample_range]
    if deep and pictures.resolve_reading(options, images.is_imagenet).sample_range == "auto":
        if len({one.is_float for one in deep}) > 1:
            raise UsageError(
                f"{images.root} has both float and integer pictures of more than 8 bits. Save them "
                "alike, or set Input.sample_range to the values for black and white."
            )
        lows, highs = zip(*(cast(tuple, one.sample_range) for one in deep), strict=True)
        if min(lows) < max(highs):
            images.pixel_settings["Input.sample_range"] = (min(lows), max(highs))


def convert(images: ImageSet, request: Request) -> None:
    """Makes each split read a converted copy in place of each file that needs one."""
    reading, folder = images.reading(request.options), os.path.join(cache_folder(), "converted")
    copies = {
        path: os.path.join(
            folder, hashlib.sha256(ascii([path, stamp, reading]).encode()).hexdigest()
        )
        for path, (stamp, traits) in images.inspected.items()
        if traits.need_converting(reading)
    }
    if tasks := [
        (path, copy, reading) for path, copy in copies.items() if not os.path.exists(copy)
    ]:
        log.info("Converting %d pictures once, into %s.", len(tasks), folder)
        try:
            results = _map_in_batches(
                "Converting", _convert_file, tasks, storage.is_remote(images.root), request
            )
            damaged = [path for (path, _, _), done in zip(tasks, results, strict=True) if not done]
        except OSError as error:
            raise UsageError(
                f"Cannot write {error.filename}: {error.strerror}. Set RESNET_TRAINER_CACHE to a "
                "writable folder with room for the converted pictures."
            ) from None
        for path in damaged:  # The run then reads the original, and reports it.
            del copies[path]
    for name, split in images.splits.items():
        if copies and isinstance(split, FileSplit):
            paths = ((one, storage.join(split.folder, one)) for one in split.names)
            own = {one: copies[path] for one, path in paths if path in copies}
            images.splits[name] = dataclasses.replace(split, copies=own)


def _map_in_batches(
    task: str, work: Callable, items: list, remote: bool, request: Request
) -> Iterator[Any]:
    starts = range(0, len(items), _FILES_PER_TASK)
    tasks = ((work, items[start : start + _FILES_PER_TASK]) for start in starts)
    # A photograph takes some twenty times as long to convert as a small picture does to read.
    effort = len(items) * (20 if work is _convert_file else 1)
    with request.monitor.task(task, len(items)) as update:
        results = itertools.chain.from_iterable(in_parallel(_map_batch, tasks, effort, remote))
        for done, result in enumerate(results, 1):
            update(done, "")
            yield result


def _map_batch(task: tuple[Callable, list]) -> list:
    return list(map(*task))


def _change_stamp(path: str) -> list[int]:
    """Returns values that change whenever the file does, or an empty list if it is unreadable."""
    with contextlib.suppress(OSError):
        if storage.is_remote(path):
            return list(storage.store_for(path).stat(path))
        # Unlike the modification time, tar and rsync cannot set the time of change back.
        stat = os.stat(path)
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return []


def _inspect_file(path: str) -> Traits:
    with contextlib.suppress(OSError), storage.store_for(path).open(path) as file:
        return pictures.inspect_picture(file)._replace(digest=digest(file))
    return Traits(digest=content_digest(os.fsencode(path)))


def _convert_file(task: tuple[str, str, Reading]) -> bool:
    """Writes the converted copy. Returns False if the original is damaged or missing."""
    path, copy, reading = task
    try:
        content = pictures.converted(storage.read_bytes(path), reading)
    except (pictures.BadImage, FileNotFoundError):
        return False
    storage.store_for(copy).write(copy, content)
    return True
