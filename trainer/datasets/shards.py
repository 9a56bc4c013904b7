"""TFRecord shards in the classic ImageNet format, with or without a manifest."""

from __future__ import annotations

import dataclasses
import logging
import re

from trainer import storage
from trainer.datasets import listing, shard_scan
from trainer.datasets.classes import IMAGENET_IMAGES, imagenet_classes, unnamed_classes
from trainer.datasets.image_set import CLASSIC_KEYS, ImageSet, RecordKeys, RecordSplit
from trainer.datasets.shard_scan import Scan
from trainer.datasets.source import SPLIT_FOLDERS, Request, Source
from trainer.errors import UsageError, some_of
from trainer.records.manifest import MANIFEST_NAME, Manifest
from trainer.storage import Entry

log = logging.getLogger(__name__)

_STANDARD_SHARDS = {"train": 1024, "validation": 128}
_SHARD = re.compile(
    r"(?P<split>train|validation|valid|val)"
    r"(?:[-_.]?\d+-of-\d+(?:\.tfrecords?)?|(?:[-_.]?\d+)?\.tfrecords?(?:-\d+-of-\d+)?)"
)


def check_complete(folder: str, names: list[str]) -> None:
    """Refuses a set of `-00000-of-00128` files that has a gap."""
    numbered = [match for name in names if (match := re.search(r"(\d+)-of-(\d+)", name))]
    totals = {int(match[2]) for match in numbered}
    if len(totals) > 1:
        raise UsageError(
            f"{folder} mixes sets of {some_of(sorted(totals))} shards. Keep one set in a folder."
        )
    for total in totals:
        present = {int(match[1]) for match in numbered}
        first = int(total in present)
        one = numbered[0]
        missing = [
            one.string[: one.start()] + str(number).zfill(len(one[1])) + one.string[one.end(1) :]
            for number in range(first, first + total)
            if number not in present
        ]
        if missing:
            raise UsageError(f"{folder} lacks the shards {some_of(missing)}. Copy them there.")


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
                names = [
                    entry.name
                    for entry in (entries if place == folder else listing.visible(place))
                    if (match := _SHARD.fullmatch(entry.name)) and match["split"] in spellings
                ]
                if names:
                    shards[split] = (place, names)
                    break
        return cls(folder, shards) if shards else None

    def index(self, request: Request) -> ImageSet:
        splits = [split for split in request.splits if split in self.shards]
        for split in splits:
            check_complete(*self.shards[split])
        manifest = Manifest.read_if_present(storage.join(self.root, MANIFEST_NAME))
        if manifest:
            return self._from_manifest(manifest, request)

        scans = {split: self._scan(split, request) for split in splits}
        everything = shard_scan.combine(list(scans.values()))
        partly_read = sum(everything.per_label.values()) < sum(everything.counts)
        classes, label_map = self._classes(everything, request, partly_read)
        images = ImageSet(self.form, self.root, classes, {}, problems=everything.damage)
        for split, scan in scans.items():
            images.splits[split] = RecordSplit(
                *self.shards[split], scan.counts, self.keys, label_map, scan.with_boxes > 0
            )
            if sum(scan.per_label.values()) == sum(scan.counts):
                by_class = {label_map[int(label)]: n for label, n in scan.per_label.items()}
                images.check_classes({split: [by_class.get(i, 0) for i in range(len(classes))]})
        if "train" in scans and scans["train"].in_class_order:
            images.doubts.append(
                f"The training shards in {self.root} are in class order, so batches would hold few "
                f"classes. Shuffle them: resnet-trainer prepare {self.root} NEW_FOLDER"
            )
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
            counts = [shard.images for shard in listed.shards]
            images.splits[split] = RecordSplit(
                folder, names, counts, self.keys, label_map, listed.images_with_boxes > 0
            )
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

    def _classes(
        self, scan: Scan, request: Request, partly_read: bool
    ) -> tuple[list[str], list[int]]:
        """The class names, and the class of each stored label."""
        options, labels = request.options, scan.labels
        base = self.label_base if options.label_base is None else options.label_base
        if not labels:
            return [], []
        if labels[0] < base:
            raise UsageError(
                f"The shards in {self.root} hold the label {labels[0]}, but labels in this format "
                f"start at {base}. "
                + (
                    "If they count from 0, set Input.label_base = 0."
                    if labels[0] == 0
                    else "Remove the images that have no label."
                )
            )
        named = {int(label): names for label, names in scan.synsets.items() if names}
        distinct = {name for names in named.values() for name in names}
        if len(distinct) != len(named) or any(len(names) > 1 for names in named.values()):
            raise UsageError(
                f"The shards in {self.root} do not give each class one label: the splits were "
                "numbered apart. Convert the images again with `resnet-trainer prepare`."
            )
        if not partly_read and len(named) == len(labels):
            rank = {label: index for index, label in enumerate(labels)}
            classes = [named[label][0] for label in labels]
            return classes, [rank.get(label, -1) for label in range(labels[-1] + 1)]

        count = options.num_classes or (1000 if partly_read else labels[-1] + 1 - base)
        if labels[-1] >= base + count:
            raise UsageError(
                f"The shards in {self.root} hold the label {labels[-1]}, which is out of range for "
                f"{count:,} classes counted from {base}. Correct Input.num_classes or "
                "Input.label_base."
            )
        classes = unnamed_classes(count)
        if len(named) == count or (classes == imagenet_classes() and not distinct <= set(classes)):
            classes = [named.get(label + base, [str(label)])[0] for label in range(count)]
        elif classes == imagenet_classes() and any(
            classes[label - base] != names[0] for label, names in named.items()
        ):
            raise UsageError(
                f"The labels in {self.root} are not in ImageNet's usual order. "
                "Set Input.scan = True, so that every class's name is read."
            )
        return classes, [-1] * base + list(range(count))
