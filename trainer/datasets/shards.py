"""TFRecord shards in the classic ImageNet format, with or without a manifest."""

from __future__ import annotations

import dataclasses
import logging
import re

from trainer import storage
from trainer.datasets import listing, shard_scan
from trainer.datasets.classes import IMAGENET_IMAGES, Naming, imagenet_classes, name_labels
from trainer.datasets.image_set import CLASSIC_KEYS, ImageSet, RecordKeys, RecordSplit
from trainer.datasets.shard_scan import Scan
from trainer.datasets.source import SPLIT_FOLDERS, Request, Source, check_complete, files_by_split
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
