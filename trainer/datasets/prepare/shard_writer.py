"""Writes one shard. Its bytes depend on its items alone, whichever process does it and when."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import os
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.datasets import pictures, samples, tfrecord
from trainer.datasets.formats.decoded import file_sha256
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.labels.image_names import stem
from trainer.datasets.labels.label_files import Box
from trainer.datasets.pixel_files import PixelIndex, to_stored
from trainer.datasets.samples import Item
from trainer.datasets.tfrecord import BOX_KEYS, CLASSIC_KEYS, SYNSET_KEY
from trainer.datasets.viewer import Reading
from trainer.errors import UsageError, printable
from trainer.records.manifest import PREPARING, FinishedShard, Shard
from trainer.records.pictures import packed
from trainer.storage.local import errors_naming


@dataclasses.dataclass(frozen=True)
class ShardTask:
    destination: str
    name: str
    items: list[Item]
    records: samples.Records | None
    boxes: dict[str, list[Box]]
    classes: list[str]
    short_side: int | None
    skip_damaged: bool
    decoded: bool
    reading: Reading
    pictures: np.ndarray
    """The items' rows, if they have been identified."""
    expected: Shard | None = None
    """The shard's entry in a finished manifest. If it is set, only a damaged shard is replaced."""


def receipt_path(destination: str, name: str) -> str:
    return storage.join(destination, PREPARING, f"{name}.json")


def index_path(destination: str, name: str) -> str:
    return storage.join(destination, PREPARING, f"{name}.npz")


class _Stored(NamedTuple):
    content: bytes
    label: int
    has_boxes: bool
    entry: PixelIndex | None = None


def write_shard(task: ShardTask) -> FinishedShard:
    remote = storage.is_remote(task.destination)
    scratch = tempfile.gettempdir() if remote else storage.join(task.destination, PREPARING)
    partial = os.path.join(scratch, f"{task.name}.{os.getpid() if remote else 0}.partial")
    digest, per_class, skipped, with_boxes = hashlib.sha256(), [0] * len(task.classes), [], 0
    convert, entries, kept = _encode_pixels if task.decoded else _encode_record, [], []
    path = storage.join(task.destination, task.name)
    store = storage.store_for(path)
    sound = bool(task.expected and store.exists(path) and file_sha256(path) == task.expected.sha256)
    with (
        errors_naming(path),
        open(partial, "wb") as file,
        store.open(path) if sound else io.BytesIO() as earlier,
    ):
        for number, item in enumerate(task.items):
            sample = _read_sample(item, task)
            stored = sample if isinstance(sample, samples.Fault) else convert(sample, task)
            if isinstance(stored, samples.Fault):
                if not task.skip_damaged:
                    raise UsageError(f"{stored} To leave such images out, pass --skip_damaged.")
                skipped.append(str(stored))
                continue
            if sound and earlier.read(len(stored.content)) != stored.content:
                raise _source_changed_error(task, printable(item.name or item.path))
            file.write(stored.content)
            digest.update(stored.content)
            per_class[stored.label] += 1
            with_boxes += stored.has_boxes
            kept.append(number)
            entries += [stored.entry] if stored.entry else []
        size = file.tell()
    if task.expected and digest.hexdigest() != task.expected.sha256:
        raise _source_changed_error(task, "an image")
    if task.decoded:
        index = PixelIndex.joined(entries).to_bytes()
        store.write(index_path(task.destination, task.name), index)
    if sound:
        os.remove(partial)
    else:
        store.move_in(partial, path)
    shard = Shard(name=task.name, images=sum(per_class), bytes=size, sha256=digest.hexdigest())
    finished = FinishedShard(
        shard=shard,
        per_class=per_class,
        with_boxes=with_boxes,
        skipped=skipped,
        mended=bool(task.expected and not sound),
        pictures=packed(task.pictures[kept]) if len(task.pictures) else "",
    )
    finished.write(receipt_path(task.destination, task.name))
    return finished


def _read_sample(item: Item, task: ShardTask) -> samples.Sample | samples.Fault:
    """Returns the image as a viewer shows it."""
    sample = samples.read_item(item, task.records)
    if isinstance(sample, samples.Fault):
        if not task.records:  # The file is gone or forbidden, which --skip_damaged must not hide.
            raise UsageError(f"{sample} Restore it, and run the same command again.")
        return sample
    with contextlib.suppress(pictures.BadImage):  # Encoding it then reports the fault.
        shown = pictures.as_shown(sample.content, task.reading)
        sample = dataclasses.replace(sample, content=shown)
    return sample


def _source_changed_error(task: ShardTask, which: str) -> UsageError:
    return UsageError(
        f"{task.destination} differs from its source: {which} in {task.name} has changed since, or "
        "another release of Pillow converted it. Prepare into a new DEST."
    )


def _encode_pixels(sample: samples.Sample, task: ShardTask) -> _Stored | samples.Fault:
    try:
        picture, original = pictures.decode_shrunk(sample.content, task.short_side)
    except pictures.BadImage as error:
        return samples.unreadable(sample.place, error)
    boxes = list(zip(*_box_sides(sample, task, original), strict=False))
    shape = picture.height, picture.width
    entry = PixelIndex.for_image(shape, sample.label, boxes, os.fsencode(sample.file_name))
    return _Stored(to_stored(picture), sample.label, bool(boxes), entry)


def _encode_record(sample: samples.Sample, task: ShardTask) -> _Stored | samples.Fault:
    try:
        content, (width, height), original = pictures.for_shard(sample.content, task.short_side)
    except pictures.BadImage as error:
        return samples.unreadable(sample.place, error)
    name = task.classes[sample.label]
    features: dict[str, tfrecord.Values] = {
        CLASSIC_KEYS.image: [content],
        CLASSIC_KEYS.label: [sample.label + 1],
        CLASSIC_KEYS.name: [os.fsencode(sample.file_name)],
        SYNSET_KEY: [os.fsencode(name)],
        "image/class/text": [os.fsencode(readable_name(name))],
        "image/format": [b"JPEG" if content.startswith(b"\xff\xd8") else b"PNG"],
        "image/colorspace": [b"RGB"],
        "image/channels": [3],
        "image/height": [height],
        "image/width": [width],
    }
    if sides := _box_sides(sample, task, original):
        features |= dict(zip(BOX_KEYS, sides, strict=True))
        features["image/object/bbox/label"] = [sample.label + 1] * len(sides[0])
    return _Stored(tfrecord.frame(tfrecord.serialise_example(features)), sample.label, bool(sides))


def _box_sides(
    sample: samples.Sample, task: ShardTask, size: tuple[int, int]
) -> Sequence[Sequence[float]]:
    """Returns the ymin, xmin, ymax and xmax lists of the image's boxes, as fractions."""
    if sample.boxes:
        return sample.boxes
    boxes, (width, height) = task.boxes.get(stem(sample.file_name), []), size
    scaled = (
        [min(side, 1.0) for side in (top / height, left / width, bottom / height, right / width)]
        for left, top, right, bottom in boxes
    )
    return list(zip(*(box for box in scaled if box[0] < box[2] and box[1] < box[3]), strict=True))
