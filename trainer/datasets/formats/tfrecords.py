"""TFRecord shards in the classic ImageNet format, with or without a manifest."""

from __future__ import annotations

import dataclasses
import io
import logging
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from trainer import storage
from trainer.datasets import listing, shard_scan, tfrecord
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import IMAGENET_IMAGES, Naming, imagenet_classes, name_labels
from trainer.datasets.samples import Fault, Hashing, Item, Sample
from trainer.datasets.shard_scan import Scan, damaged_record, stored_label
from trainer.datasets.source import SPLIT_FOLDERS, Request, Source, check_complete, files_by_split
from trainer.datasets.split import Catalogue, ShardedSplit
from trainer.datasets.tfrecord import BOX_KEYS, CLASSIC_KEYS, RecordKeys
from trainer.errors import UsageError, some_of
from trainer.records.manifest import MANIFEST_NAME, Manifest
from trainer.storage import Entry

log = logging.getLogger(__name__)

_STANDARD_SHARDS = {"train": 1024, "validation": 128}
_SHARD = re.compile(
    r"(?P<split>train|validation|valid|val)"
    r"(?:[-_.]?\d+-of-\d+(?:\.tfrecords?)?|(?:[-_.]?\d+)?\.tfrecords?(?:-\d+-of-\d+)?)"
)


@dataclasses.dataclass
class ClassicShards(Source):
    root: str
    shards: dict[str, tuple[str, list[str]]]
    """Each split's folder and file names."""
    form: str = "classic TFRecords"
    keys: RecordKeys = CLASSIC_KEYS
    label_base: int = 1

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ClassicShards | None:
        shards = {}
        for split, spellings in SPLIT_FOLDERS.items():
            own_folder = listing.child((entry for entry in entries if entry.is_dir), *spellings)
            for place in [folder, *([storage.join(folder, own_folder)] if own_folder else [])]:
                listed = entries if place == folder else listing.visible(place)
                if names := files_by_split(listed, _SHARD).get(split):
                    shards[split] = (place, names)
                    break
        return cls(folder, shards) if shards else None

    @property
    def split_names(self) -> set[str]:
        return set(self.shards)

    def index(self, request: Request) -> ImageSet:
        splits = [split for split in request.splits if split in self.shards]
        for split in splits:
            check_complete(*self.shards[split])
        manifest = Manifest.read_if_present(storage.join(self.root, MANIFEST_NAME))
        if manifest:
            return self._from_manifest(manifest, request)

        scans = {split: self._scan(split, request) for split in splits}
        everything = shard_scan.combine(list(scans.values()))
        seen = sum(everything.per_label.values()) + len(everything.damage)
        partly_read = seen < sum(everything.counts)
        naming = self._naming(everything, request, partly_read)
        images = ImageSet.named(self.form, self.root, naming)
        images.damaged_records = everything.damage
        images.problems += everything.damage
        for split, scan in scans.items():
            images.splits[split] = RecordSplit(
                *self.shards[split], scan.counts, self.keys, naming.label_map, scan.with_boxes > 0
            )
            if not partly_read:
                per_label = {int(label): count for label, count in scan.per_label.items()}
                images.check_classes({split: naming.per_class(per_label)})
        images.check_order("train" in scans and scans["train"].in_class_order)
        return images

    def _from_manifest(self, manifest: Manifest, request: Request) -> ImageSet:
        label_map = [-1] * manifest.label_base + list(range(len(manifest.classes)))
        images = ImageSet(self.form, self.root, manifest.classes, {})
        for split, listed in manifest.splits.items():
            if split not in request.splits:
                continue
            folder, present = self.shards.get(split, (self.root, []))
            names = [shard.name for shard in listed.shards]
            if odd := sorted(set(names) ^ set(present)):
                raise UsageError(
                    f"The shards in {folder} are not those that {MANIFEST_NAME} lists: see "
                    f"{some_of(odd)}. Copy the data set again, whole."
                )
            images.problems += [
                f"{storage.join(folder, shard.name)} has {size:,} bytes, and {MANIFEST_NAME} "
                f"says {shard.bytes:,}. Copy this shard again."
                for shard, (size, _) in zip(listed.shards, self._stats(split, request), strict=True)
                if size != shard.bytes
            ]
            checksums = {shard.name: shard.sha256 for shard in listed.shards}
            counts = [shard.images for shard in listed.shards]
            images.splits[split] = RecordSplit(
                folder, names, counts, self.keys, label_map, listed.images_with_boxes > 0, checksums
            )
            images.note_skipped(split, listed.skipped)
            images.check_classes({split: listed.per_class})
        return images

    def _paths(self, split: str) -> list[str]:
        folder, names = self.shards[split]
        return [storage.join(folder, name) for name in names]

    def _stats(self, split: str, request: Request) -> list[tuple[int, int]]:
        return request.each("Listing", storage.store_for(self.root).stat, self._paths(split))

    def _expected(self, split: str, request: Request) -> tuple[int | None, int | None]:
        """The images and classes that a binding or the standard shard names promise."""
        options = request.options
        bound = options.train_images if split == "train" else options.validation_images
        if all(len(names) == _STANDARD_SHARDS[s] for s, (_, names) in self.shards.items()):
            return bound or IMAGENET_IMAGES[split], options.num_classes or (None if bound else 1000)
        return bound, options.num_classes

    def _scan(self, split: str, request: Request) -> Scan:
        paths = self._paths(split)
        images, classes = self._expected(split, request)
        if request.options.scan or not classes:
            images = None
        full_key = ["shards", paths, self._stats(split, request)]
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
                request.each("Counting", lambda path: shard_scan.scan_shard(path, self.keys), paths)
            )
        request.cache.put(key, dataclasses.asdict(scan))
        return scan

    def _naming(self, scan: Scan, request: Request, partly_read: bool) -> Naming:
        named = {int(label): names for label, names in scan.synsets.items() if names}
        distinct = {name for names in named.values() for name in names}
        if len(distinct) != len(named) or any(len(names) > 1 for names in named.values()):
            raise UsageError(
                f"The shards in {self.root} do not give each class one label, as if the splits had "
                "been numbered apart. Convert the original images with `resnet-trainer prepare`."
            )
        options, names = request.options, {label: names[0] for label, names in named.items()}
        if not partly_read:
            return name_labels(self.root, scan.labels, options, self.label_base, names)

        # Classes that the shards read so far do not hold must be provided for.
        count = options.num_classes or len(imagenet_classes())
        options = dataclasses.replace(options, num_classes=count)
        known = names if len(names) == count else None
        naming = name_labels(self.root, scan.labels, options, self.label_base, known)
        if not naming.numbered and any(
            naming.classes[naming.label_map[label]] != name for label, name in names.items()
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
    read_in_sequence = True

    def catalogue(self, scratch: str, request: Request) -> Catalogue:
        found = request.each("Finding records", _record_items, self.paths)
        return Catalogue.of([item for items in found for item in items], self)

    def sample_in(self, content: bytes, item: Item) -> Sample | Fault:
        record = next(tfrecord.read_records(io.BytesIO(content)))
        return from_record(record, item.path, item.label, self)

    def samples(self) -> Iterator[Sample | Fault]:
        [path], count = self.paths, 0
        with storage.store_for(path).open(path) as file:
            hashing: Any = Hashing(file)
            try:
                for count, record in enumerate(tfrecord.read_records(hashing), start=1):
                    yield from_record(record, path, count, self)
            except tfrecord.BadRecord as error:
                yield Fault(damaged_record(path, count + 1, error))
                return
        if count != self.images:
            yield Fault(
                f"{path} holds {count:,} records, not the {self.images:,} expected. "
                "Replace it, or set Input.scan = True to count every shard."
            )
        elif self.checksums.get(self.names[0]) not in (None, hashing.digest.hexdigest()):
            yield Fault(f"{path} does not have the checksum in its manifest. Replace this shard.")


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


def _record_items(path: str) -> list[Item]:
    """Each has its number for a label."""
    store = storage.store_for(path)
    with store.open(path) as file:
        try:
            spans = list(tfrecord.record_spans(file, store.stat(path).size))
        except tfrecord.BadRecord as error:
            # Not even --skip_damaged passes over this: there is no telling how much is lost.
            raise UsageError(f"{path} cannot be read: {error}. Replace this shard.") from None
    return [Item(path, *span, "", number) for number, span in enumerate(spans, start=1)]
