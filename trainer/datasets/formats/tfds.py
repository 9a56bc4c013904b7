"""TensorFlow Datasets' shards, whose labels count from 0."""

from __future__ import annotations

import dataclasses
import json
import re

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.formats.tfrecords import ClassicShards
from trainer.datasets.labels.classes import IMAGENET_IMAGES, Naming, name_labels
from trainer.datasets.shard_scan import Scan
from trainer.datasets.source import Request, files_by_split
from trainer.datasets.tfrecord import RecordKeys
from trainer.errors import UsageError
from trainer.storage import Entry
from trainer.storage.text import read_text

_SHARD = re.compile(r".+-(?P<split>train|validation)\.tfrecord-\d+-of-\d+")


@dataclasses.dataclass
class TfdsShards(ClassicShards):
    form: str = "TFDS"
    keys: RecordKeys = RecordKeys("image", "label", "file_name")  # noqa: RUF009
    label_base: int = 0

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> TfdsShards | None:
        files = files_by_split(entries, _SHARD)
        return cls(folder, {split: (folder, n) for split, n in files.items()}) if files else None

    @property
    def _is_imagenet(self) -> bool:
        return all(names[0].startswith("imagenet2012") for _, names in self.shards.values())

    def _expected(self, split: str, request: Request) -> tuple[int | None, int | None]:
        return None, None

    def _scan(self, split: str, request: Request) -> Scan:
        path = storage.join(self.root, "dataset_info.json")
        try:
            listed = {item["name"]: item for item in json.loads(read_text(path))["splits"]}
            counts = list(map(int, listed[split]["shardLengths"]))
        except FileNotFoundError:
            return super()._scan(split, request)
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{path} does not give the lengths of the {split} shards. "
                "Remove it, and the shards will be counted instead."
            ) from None
        whole = self._is_imagenet and sum(counts) == IMAGENET_IMAGES[split]
        if whole and len(counts) == len(self.shards[split][1]) and not request.options.scan:
            return Scan(counts)
        # Of anything less, only a scan can tell which classes are there.
        scan = super()._scan(split, request)
        if scan.counts != counts and not scan.damage:
            raise UsageError(
                f"The {split} shards hold {sum(scan.counts):,} records, which does not fit the "
                f"{sum(counts):,} that {path} lists. Copy the data set again, whole."
            )
        return scan

    def _naming(self, scan: Scan, request: Request, partly_read: bool) -> Naming:
        names = None
        if file := listing.child(listing.visible(self.root), "label.labels.txt"):
            lines = read_text(storage.join(self.root, file)).split("\n")
            names = dict(enumerate(line.strip() for line in lines if line.strip()))
        stored = range(1000) if partly_read else scan.labels
        return name_labels(self.root, stored, request.options, 0, names, self._is_imagenet)
