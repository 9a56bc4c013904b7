"""TensorFlow Datasets' shards, whose labels count from 0."""

from __future__ import annotations

import re
from collections.abc import Mapping

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.formats.tfrecords import ClassicShards
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import (
    IMAGENET_IMAGES,
    ClassMapping,
    name_labels,
)
from trainer.datasets.shard_scan import Scan
from trainer.datasets.source import Request
from trainer.datasets.tfrecord import RecordKeys
from trainer.errors import UsageError
from trainer.storage.store import Stat
from trainer.storage.text import read_json, read_text


class TfdsShards(ClassicShards):
    SHARD = re.compile(r".+-\w+\.(tfrecord|array_record|riegeli)-\d+-of-\d+(\.gz)?")
    form = "TFDS"
    keys = RecordKeys("image", "label", "file_name")
    label_base = 0

    def index(self, request: Request) -> ImageSet:
        for name in (names[0] for names in self.files.values()):
            if ".tfrecord-" not in name.lower():
                raise UsageError(
                    f"{storage.join(self.root, name)} is in TFDS's "
                    f"{name.split('.')[-1].partition('-')[0]} format, which cannot be read here. "
                    "Build it with --file_format tfrecord."
                )
        return super().index(request)

    @property
    def _is_imagenet(self) -> bool:
        return all(
            names[0].startswith(("imagenet2012", "imagenet_v2")) for names in self.files.values()
        )

    def _expected_counts(self, split: str, request: Request) -> tuple[int | None, int | None]:
        return None, None

    def _scan(self, split: str, request: Request, stats: list[Stat]) -> Scan:
        folder, names = self.shards[split]
        path = storage.join(folder, "dataset_info.json")
        own_name = names[0].split(".")[0].rpartition("-")[2]
        try:
            listed = {item["name"]: item for item in read_json(path)["splits"]}
            counts = list(map(int, listed[own_name]["shardLengths"]))
        except FileNotFoundError:
            return super()._scan(split, request, stats)
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{path} does not give the lengths of the {split} shards. "
                "Remove it, and the shards will be counted instead."
            ) from None
        whole = self._is_imagenet and sum(counts) == IMAGENET_IMAGES.get(own_name)
        if (
            whole
            and len(counts) == len(names)
            and not (request.options.scan or names[0].endswith(".gz"))
        ):
            return Scan(counts)
        # Unless this is all of ImageNet, only a scan can tell which classes it has.
        scan = super()._scan(split, request, stats)
        if scan.counts != counts and not scan.damage:
            raise UsageError(
                f"The {split} shards hold {sum(scan.counts):,} records, which does not fit the "
                f"{sum(counts):,} that {path} lists. Copy the data set again, whole."
            )
        return scan

    def _class_names(
        self, scans: list[Scan], request: Request, partly_read: bool
    ) -> tuple[Mapping[int, str], str]:
        file = listing.child(
            listing.visible(self.root), f"{self.keys.label.replace('/', '-')}.labels.txt"
        )
        if not file or request.options.class_list:
            return super()._class_names(scans, request, partly_read)
        lines = read_text(storage.join(self.root, file)).split("\n")
        return dict(enumerate(line.strip() for line in lines if line.strip())), file

    def _map_classes(
        self, scan: Scan, names: Mapping[int, str], request: Request, partly_read: bool
    ) -> ClassMapping:
        stored = range(1000) if partly_read else scan.labels
        return name_labels(
            self.root, stored, request.options, self.label_base, names, self._is_imagenet
        )
