"""TFRecord shards in the classic ImageNet format, with or without a manifest."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets import shard_scan, tfrecord
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import (
    IMAGENET_IMAGES,
    ClassMapping,
    are_imagenets,
    imagenet_classes,
    name_labels,
    with_wordnet_ids,
)
from trainer.datasets.samples import Fault, HashingReader, Item, Sample
from trainer.datasets.shard_scan import Scan, damaged_record, stored_label
from trainer.datasets.source import Request, ShardedSource, check_complete
from trainer.datasets.split import Catalogue, ShardedSplit
from trainer.datasets.tfrecord import BOX_KEYS, CLASSIC_KEYS, RecordKeys
from trainer.datasets.viewer import Reading
from trainer.datasets.workers import in_threads
from trainer.errors import LayoutError, UsageError, abridge
from trainer.monitor import Monitor
from trainer.records.manifest import MANIFEST_NAME, Manifest
from trainer.storage.store import Stat

log = logging.getLogger(__name__)

_STANDARD_SHARDS = {"train": 1024, "validation": 128}
_LABEL_KEYS = ("label", "class", "labels", "image/label", "original_label")


class ClassicShards(ShardedSource):
    SHARD = re.compile(
        r"(.*\d-of-\d+(\.(tf)?rec(ords?)?)?|.*\.(tf)?rec(ords?)?(-\d+-of-\d+)?)(\.gz)?"
    )
    form = "classic TFRecords"
    keys = CLASSIC_KEYS
    label_base = 1

    def index(self, request: Request) -> ImageSet:
        splits = [split for split in request.splits if split in self.shards]
        for split in splits:
            check_complete(*self.shards[split])
        manifest = Manifest.read_if_present(storage.join(self.root, MANIFEST_NAME))
        if manifest and not (request.options.train_path or request.options.validation_path):
            return self._from_manifest(manifest, request)
        notes = self._find_keys(splits, request.options)
        stats = {split: self._stats(split, request) for split in splits}
        scans = {split: self._scan(split, request, stats[split]) for split in splits}
        if (
            self.test_split
            and "validation" in scans
            and len(scans["validation"].labels) < 2
            and not self._is_partly_read(scans["validation"])
        ):
            del scans["validation"]
            notes.append(f"{self.test_split} has no labels, so it cannot serve for validation.")
        everything = shard_scan.combine(list(scans.values()))
        partly_read = self._is_partly_read(everything)
        names, source = self._class_names(list(scans.values()), request, partly_read)
        naming = self._map_classes(everything, names, request, partly_read)
        images = ImageSet.named(self.form, self.root, naming)
        images.labels_from, images.damaged_records = source, everything.damage
        images.notes += notes
        images.problems += everything.damage
        if everything.zipped:
            images.cannot_read_in_place = "its shards are compressed"
        for split, scan in scans.items():
            images.splits[split] = RecordSplit(
                *self.shards[split],
                scan.counts,
                self.keys,
                naming.label_map,
                scan.with_boxes > 0,
                {},
                stats[split],
                scan.zipped,
            )
            if not partly_read:
                per_label = {int(label): count for label, count in scan.per_label.items()}
                images.check_classes({split: naming.per_class(per_label)})
        # A split that fits the buffer is shuffled whole, in whatever order it lies.
        train, buffer = scans.get("train"), request.options.shuffle_buffer
        if train and sum(train.counts) > buffer:
            images.check_order(train.in_class_order)
            images.check_mix(train.few_classes_each)
            if train.in_class_order or train.few_classes_a_batch:
                images.cannot_read_in_place = images.cannot_read_in_place or (
                    f"its {sum(train.counts):,} training images are in class order and exceed "
                    f"Input.shuffle_buffer = {buffer}, so batches would hold few classes"
                )
        return images

    @staticmethod
    def _is_partly_read(scan: Scan) -> bool:
        """Whether the scan's counts include records that it has not read."""
        return sum(scan.per_label.values()) + len(scan.damage) < sum(scan.counts)

    def _find_keys(self, splits: list[str], options: Input) -> list[str]:
        """Sets the names of the image and label features, and returns notes for the user.

        They are the user's, or the format's own, or else those that the first record clearly shows.
        """
        features: dict[str, Any] = {}
        for path in self.paths(splits[0])[:1] if splits else ():
            with contextlib.suppress(tfrecord.BadRecord), tfrecord.open_shard(path) as file:
                features = tfrecord.parse_example(next(tfrecord.read_records(file), None))
        stated = (options.image_column, options.label_column)
        image, label = (str(key or own) for key, own in zip(stated, self.keys, strict=False))
        if features and image not in features and not stated[0]:
            pictures = [key for key, values in features.items() if _is_picture(values)]
            image = pictures[0] if len(pictures) == 1 else image
        if features and label not in features and not stated[1]:
            label = next(
                (key for key in (CLASSIC_KEYS.label, *_LABEL_KEYS) if key in features), label
            )
        if (
            features
            and not {image, label} <= set(features)
            and (splits[0] == "train" or not self.test_split)
        ):
            raise LayoutError(
                f"The records in {self.root} have the features {abridge(features, 20)}, and not "
                f"{abridge({image, label} - set(features))}."
            )
        if label == self.keys.label:
            self.keys = self.keys._replace(image=image)
            return []
        self.keys = self.keys._replace(image=image, label=label)
        self.label_base = 1 if label == CLASSIC_KEYS.label else 0
        return [] if stated[1] else [f"The labels are the records' feature {label}."]

    def _from_manifest(self, manifest: Manifest, request: Request) -> ImageSet:
        label_map = [-1] * manifest.label_base + list(range(len(manifest.classes)))
        images = ImageSet.from_manifest(self.form, self.root, manifest)
        for split, listed in manifest.splits.items():
            if split not in request.splits:
                continue
            folder, present = self.shards.get(split, (self.root, []))
            names = [shard.name for shard in listed.shards]
            if odd := sorted(set(names) ^ set(present)):
                raise UsageError(
                    f"The shards in {folder} are not those that {MANIFEST_NAME} lists: see "
                    f"{abridge(odd)}. Copy the data set again, whole."
                )
            stats = self._stats(split, request)
            images.problems += [
                f"{storage.join(folder, shard.name)} has {size:,} bytes, and {MANIFEST_NAME} "
                f"says {shard.bytes:,}. Copy this shard again."
                for shard, (size, _) in zip(listed.shards, stats, strict=True)
                if size != shard.bytes
            ]
            checksums = {shard.name: shard.sha256 for shard in listed.shards}
            counts = [shard.images for shard in listed.shards]
            images.splits[split] = RecordSplit(
                folder,
                names,
                counts,
                self.keys,
                label_map,
                listed.images_with_boxes > 0,
                checksums,
                stats,
            )
            images.note_skipped(split, listed.skipped)
            images.check_classes({split: listed.per_class})
        return images

    def _stats(self, split: str, request: Request) -> list[Stat]:
        return in_threads(
            request.monitor, "Listing", storage.store_for(self.root).stat, self.paths(split)
        )

    @property
    def _has_standard_names(self) -> bool:
        return all(len(names) == _STANDARD_SHARDS[s] for s, (_, names) in self.shards.items())

    def _expected_counts(self, split: str, request: Request) -> tuple[int | None, int | None]:
        """Returns the numbers of images and classes that settings or standard shard names imply."""
        options = request.options
        bound = options.train_images if split == "train" else options.validation_images
        if self._has_standard_names:
            return bound or IMAGENET_IMAGES[split], options.num_classes or (None if bound else 1000)
        return bound, options.num_classes

    def _scan(self, split: str, request: Request, stats: list[Stat]) -> Scan:
        paths = self.paths(split)
        images, classes = self._expected_counts(split, request)
        if request.options.scan or not classes:
            images = None
        full_key = ["shards", paths, stats, self.keys]
        key = [*full_key, images]
        if cached := request.cache.get([*full_key, None]) or request.cache.get(key):
            return Scan(**cached)

        scan = None
        if images:
            scan = shard_scan.probe(
                images, len(paths), lambda shard: shard_scan.scan_shard(paths[shard], self.keys)
            )
        if scan is None:
            log.info("Counting the records of %d %s shards, once.", len(paths), split)
            scan = shard_scan.combine(
                in_threads(
                    request.monitor,
                    "Counting",
                    lambda path: shard_scan.scan_shard(path, self.keys),
                    paths,
                )
            )
        request.cache.put(key, dataclasses.asdict(scan))
        return scan

    def _class_names(
        self, scans: list[Scan], request: Request, partly_read: bool
    ) -> tuple[Mapping[int, str], str]:
        """Returns the name of each stored label, and where the names come from."""
        everything, options = shard_scan.combine(scans), request.options
        names = self._one_name_per_label(everything.synsets)
        for kind in ("texts", "ids_in_file_names"):
            # Captions and the like differ within a split, and name no class.
            per_split = (own for scan in scans for own in getattr(scan, kind).values())
            if not (names or request.numbers_only) and all(
                len(own) == 1 and own[0] for own in per_split
            ):
                found = getattr(everything, kind)
                if len({own[0] for own in found.values()}) > len(found) / 2:
                    names = with_wordnet_ids(
                        self._one_name_per_label(found, repeats=kind == "texts")
                    )
        listed = class_lists.find([] if request.numbers_only else self.label_places, options)
        if not listed or not everything.labels:
            return names, "the names in the records" if names else "the numbers in the records"
        try:
            # A user's own list may count from 0 even where ImageNet's classic shards count from 1.
            is_plain = not self.label_base or options.class_list == "imagenet"
            base = (
                self.label_base if options.label_base is None and is_plain else options.label_base
            )
            stated = listed.for_labels(everything.labels, base)
        except LayoutError:
            if names and not options.class_list:
                return names, "the names in the records"
            raise
        class_lists.check_agree("the records", names, listed.path, stated)
        if (
            names
            and not options.class_list
            and not (partly_read and set(names.items()) <= set(stated.items()))
        ):
            return names, "the names in the records"
        return with_wordnet_ids(stated), f"the records, numbered by {listed.path}"

    def _one_name_per_label(
        self, names: dict[str, list[str]], repeats: bool = False
    ) -> Mapping[int, str]:
        distinct = {name for own in names.values() for name in own}
        if any(len(own) > 1 for own in names.values()) or (
            len(distinct) != len(names) and not repeats
        ):
            raise UsageError(
                f"The shards in {self.root} do not give each class one label, as if the splits had "
                "been numbered separately. Convert the original images with "
                "`resnet-trainer prepare`."
            )
        return {int(label): own[0] for label, own in names.items()}

    def _map_classes(
        self, scan: Scan, names: Mapping[int, str], request: Request, partly_read: bool
    ) -> ClassMapping:
        options = request.options
        if not partly_read:
            standard = self._has_standard_names and len(scan.labels) == 1000
            return name_labels(self.root, scan.labels, options, self.label_base, names, standard)

        # Classes that the shards read so far do not hold must be provided for.
        count = options.num_classes or len(imagenet_classes())
        options = dataclasses.replace(options, num_classes=count)
        known = names if len(names) == count else None
        # The files' names, the records' or their number show it to be ImageNet.
        is_imagenet = count == 1000 and (
            self._has_standard_names
            or are_imagenets(names.values())
            or sum(scan.counts) in (*IMAGENET_IMAGES.values(), sum(IMAGENET_IMAGES.values()))
        )
        naming = name_labels(
            self.root, known or scan.labels, options, self.label_base, known, is_imagenet
        )
        if not naming.numbered and any(
            naming.classes[naming.label_map[label]] != names[label]
            for label in scan.labels
            if label in names and not known
        ):
            raise UsageError(
                f"The classes in {self.root} are not ImageNet's in their usual order. "
                "Set Input.scan = True, so that every class's name is read."
            )
        return naming


@dataclasses.dataclass(frozen=True, eq=False)
class RecordSplit(ShardedSplit):
    folder: str
    names: list[str]
    counts: list[int]
    keys: RecordKeys
    label_map: list[int]
    has_boxes: bool = False
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    stats: Sequence[Stat] = ()
    zipped: bool = False
    reading: Reading | None = None
    """How the pipeline converts the pictures, or None if none of them needs it."""
    left_out: Mapping[str, frozenset[int]] = dataclasses.field(default_factory=dict)
    """The records to skip in each shard, counted from 0. `counts` does not include them."""
    read_in_sequence = True

    def keep(self, kept: np.ndarray) -> RecordSplit:
        by_shard = np.split(kept, np.cumsum(self.counts)[:-1])
        left_out = dict(self.left_out)
        for name, own in zip(self.names, by_shard, strict=True):
            if not own.all():
                earlier = left_out.get(name, frozenset())
                records = np.delete(np.arange(len(own) + len(earlier)), list(earlier))
                left_out[name] = earlier.union(records[~own].tolist())
        counts = [int(own.sum()) for own in by_shard]
        return dataclasses.replace(self, counts=counts, left_out=left_out)

    @property
    def needs_unpacking(self) -> bool:
        return self.zipped

    def catalogue(self, scratch: str, monitor: Monitor) -> Catalogue:
        if self.zipped:
            return super().catalogue(scratch, monitor)
        found = in_threads(monitor, "Finding records", _record_items, self.paths)
        by_shard = zip(self.names, found, strict=True)
        kept = [
            i
            for name, own in by_shard
            for i in own
            if i.label - 1 not in self.left_out.get(name, ())
        ]
        return Catalogue.from_items(kept, self)

    def parse_record(self, content: bytes, item: Item) -> Sample | Fault:
        record = next(tfrecord.read_records(io.BytesIO(content)))
        return from_record(record, item.path, item.label, self)

    def samples(self) -> Iterator[Sample | Fault]:
        [path], count, left_out = self.paths, 0, self.left_out.get(self.names[0], ())
        try:
            with tfrecord.open_shard(path) as file:
                hashing: Any = HashingReader(file)
                for count, record in enumerate(tfrecord.read_records(hashing), start=1):
                    if count - 1 not in left_out:
                        yield from_record(record, path, count, self)
        except tfrecord.BadRecord as error:
            yield Fault(damaged_record(path, count + 1, error))
            return
        if count != (expected := self.images + len(left_out)):
            yield Fault(
                f"{path} holds {count:,} records, not the {expected:,} expected. "
                "Replace it, or set Input.scan = True to count every shard."
            )
        elif self.checksums.get(self.names[0]) not in (None, hashing.digest.hexdigest()):
            yield Fault(f"{path} does not have the checksum in its manifest. Replace this shard.")


def _is_picture(values: Sequence[Any]) -> bool:
    signatures = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF", b"BM")
    return len(values) == 1 and isinstance(values[0], bytes) and values[0].startswith(signatures)


def from_record(record: bytes | None, path: str, number: int, split: RecordSplit) -> Sample | Fault:
    try:
        features = tfrecord.parse_example(record)
        stored = stored_label(features, split.keys)
        if not 0 <= stored < len(split.label_map) or split.label_map[stored] < 0:
            raise tfrecord.BadRecord(f"its label {stored} is out of range")
    except tfrecord.BadRecord as error:
        return Fault(damaged_record(path, number, error))
    name = shard_scan.text_feature(features, split.keys.name)
    return Sample(
        f"{name + ' ' if name else ''}in record {number:,} of {path}",
        name or f"{posixpath.basename(path)}_{number}",
        features[split.keys.image][0],
        split.label_map[stored],
        [list(features.get(key, ())) for key in BOX_KEYS] if features.get(BOX_KEYS[0]) else (),
    )


def _record_items(path: str) -> list[Item]:
    """Returns an item for each record, whose `label` holds the record's number in the file."""
    store = storage.store_for(path)
    with store.open(path) as file:
        try:
            spans = list(tfrecord.record_spans(file, store.stat(path).size))
        except tfrecord.BadRecord as error:
            # Not even --skip_damaged passes over this: there is no telling how much is lost.
            raise UsageError(f"{path} cannot be read: {error}. Replace this shard.") from None
    return [Item(path, *span, "", number) for number, span in enumerate(spans, start=1)]
