"""Converts the loose files that TensorFlow would not read as a viewer does, once, into the cache.

A converted picture keeps its name, label and place in the order, so only its pixels change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from trainer import storage
from trainer.config import Input
from trainer.config.sections import AS_STORED
from trainer.config.validation import frozen
from trainer.datasets import identities, pictures
from trainer.datasets.cache import cache_folder, keep_in_use
from trainer.datasets.formats.tfrecords import RecordSplit
from trainer.datasets.image_set import ImageSet
from trainer.datasets.pictures import Traits
from trainer.datasets.samples import Sample
from trainer.datasets.source import Request
from trainer.datasets.split import FileSplit, Split
from trainer.datasets.viewer import Reading
from trainer.datasets.workers import in_batches
from trainer.errors import UsageError, abridge
from trainer.records.manifest import Manifest

log = logging.getLogger(__name__)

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
    for split in images.splits.values():
        if split.loose_files:
            names = split.names
            if as_stored and images.is_imagenet:  # Opening a million files would take minutes.
                names = [one for one in names if not one.endswith(_PLAIN_SUFFIXES)]
            if new := [n for n in names if storage.join(split.folder, n) not in images.inspected]:
                identities.inspect_files(images, split.folder, new, request)
        elif not as_stored:
            some = [
                pictures.inspect_picture(io.BytesIO(one.content))
                for one in read_first_samples(split)
            ]
            traits, saw_all = traits + some, saw_all and len(some) == split.images
    inspected = _inspected(images)
    if heic := [path for path, one in inspected.items() if one.needs_heic]:
        images.problems.append(f"{abridge(heic, 3)} cannot be read: {pictures.NEEDS_HEIC}.")
        images.damaged_records.append(images.problems[-1])
    loose = list(inspected.values())
    _resolve_sample_range(images, options, traits + loose)
    side = max(2 * options.image_size, 2 * options.eval_size, _LEAST_SHORT_SIDE)
    may_shrink = request.reads_often and options.shrink_to == "auto" and not images.is_imagenet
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


def _resolve_sample_range(images: ImageSet, options: Input, traits: Sequence[Traits]) -> None:
    """Sets an `auto` sample range to the extremes of the pictures with more than 8 bits."""
    deep = [one for one in traits if one.sample_range]
    if deep and pictures.resolve_reading(options, images.is_imagenet).sample_range == "auto":
        if len({one.is_float for one in deep}) > 1:
            raise UsageError(
                f"{images.root} has both float and integer pictures of more than 8 bits. Save them "
                "alike, or set Input.sample_range to the values for black and white."
            )
        low, high = _outermost([one.sample_range for one in deep])
        usual_low, usual_high = _outermost([one.usual_range for one in deep])
        # A few hot pixels must not leave the rest a handful of grey levels.
        if 0 < usual_high - usual_low < (high - low) / 2:
            low, high = usual_low, usual_high
        if low < high:
            images.pixel_settings["Input.sample_range"] = (low, high)


def _outermost(ranges: Sequence[Any]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _inspected(images: ImageSet) -> dict[str, Traits]:
    loose = [split for split in images.splits.values() if split.loose_files and images.inspected]
    paths = (path for split in loose for path in split.paths)
    return {path: images.inspected[path] for path in paths if path in images.inspected}


def convert(images: ImageSet, request: Request) -> None:
    """Makes each split read a converted copy in place of each file that needs one.

    Pictures that are read once are converted as they are read, unless they have a copy already.
    """
    reading, folder = images.reading(request.options), os.path.join(cache_folder(), "converted")
    copies = {
        path: os.path.join(
            folder, hashlib.sha256(ascii([one.digest or path, reading]).encode()).hexdigest()
        )
        for path, one in _inspected(images).items()
        if one.need_converting(reading)
    }
    if not copies:
        return
    try:
        keep_in_use(folder, set(copies.values()))
        missing = {copy: path for path, copy in copies.items() if not os.path.exists(copy)}
        if missing and request.reads_often:
            log.info("Converting %d pictures once, into %s.", len(missing), folder)
            tasks = [(path, copy, reading) for copy, path in missing.items()]
            remote = storage.is_remote(images.root)
            list(in_batches(request.monitor, "Converting", _convert_file, tasks, remote, 20))
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}. Set RESNET_TRAINER_CACHE to a "
            "writable folder of your own, with room for the converted pictures."
        ) from None
    for name, split in images.splits.items():
        if isinstance(split, FileSplit):
            own = (
                (n, copies[p]) for n, p in zip(split.names, split.paths, strict=True) if p in copies
            )
            made = {one: copy if os.path.exists(copy) else None for one, copy in own}
            images.splits[name] = dataclasses.replace(split, copies=made, reading=reading)


def _convert_file(task: tuple[str, str, Reading]) -> None:
    """If the original is damaged or missing, the run reports it when it reads it."""
    path, copy, reading = task
    with contextlib.suppress(pictures.BadImage, FileNotFoundError):
        storage.store_for(copy).write(copy, pictures.converted(storage.read_bytes(path), reading))
        os.chmod(copy, 0o600)
