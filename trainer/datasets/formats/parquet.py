"""Hugging Face parquet files, with the columns `image` and `label`."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer import storage
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import name_labels
from trainer.datasets.samples import Fault, Item, Sample
from trainer.datasets.source import PackedFiles, Request, check_complete
from trainer.datasets.split import Catalogue, ShardedSplit
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError

_FILE = re.compile(r"(?P<split>train|validation|valid|val)(?:[-_]\d.*)?\.parquet")
_IMAGENET_FILES = ("-of-00294.parquet", "-of-00014.parquet")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with storage.store_for(path).open(path) as file:
            table = pyarrow.parquet.ParquetFile(file)
            if not {"image", "label"} <= set(table.schema_arrow.names):
                raise UsageError(
                    f"{path} has the columns {', '.join(table.schema_arrow.names)}. "
                    "Name them image and label."
                )
            yield table
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Download it again.") from None


def rows(path: str) -> Iterator[tuple[bytes, str | None, int]]:
    """Each image's bytes, file name and stored label."""
    with _opened(path) as table:
        for batch in table.iter_batches(64, columns=["image", "label"], use_threads=False):
            for row in batch.to_pylist():
                image = row["image"] if isinstance(row["image"], dict) else {"bytes": row["image"]}
                yield image.get("bytes") or b"", image.get("path"), row["label"]


def _labels_and_names(path: str) -> tuple[list[int], list[str] | None]:
    with _opened(path) as table:
        labels = table.read(columns=["label"])["label"].to_pylist()
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    if not all(isinstance(label, int) for label in labels):
        raise UsageError(f"{path} has labels that are not whole numbers. Give every row one.")
    return labels, described.get("info", {}).get("features", {}).get("label", {}).get("names")


class ParquetFiles(PackedFiles):
    PATTERN = _FILE
    form = "Hugging Face parquet"
    packed = "its images are packed in parquet files"

    def index(self, request: Request) -> ImageSet:
        counts, per_label, names = {}, {}, None
        for split, files in self.files.items():
            check_complete(self.root, files)
            paths = [storage.join(self.root, name) for name in files]
            read = request.each("Listing", _labels_and_names, paths)
            counts[split] = [len(labels) for labels, _ in read]
            per_label[split] = collections.Counter(n for labels, _ in read for n in labels)
            for path, (_, own_names) in zip(paths, read, strict=True):
                if names and own_names and own_names != names:
                    raise UsageError(
                        f"{path} numbers its classes unlike the files before it. "
                        "Save all the splits with one list of class names."
                    )
                names = names or own_names
        # Hugging Face's ImageNet names its classes in English, and two of them alike.
        of_imagenet = (
            len(names) == 1000 and names[0].startswith("tench")
            if names
            else any(files[0].endswith(_IMAGENET_FILES) for files in self.files.values())
        )
        naming = name_labels(
            self.root,
            {label for counter in per_label.values() for label in counter},
            request.options,
            0,
            names=dict(enumerate(names)) if names and not of_imagenet else None,
            of_imagenet=of_imagenet,
        )
        images = ImageSet.named(self.form, self.root, naming)
        for split, files in self.files.items():
            images.splits[split] = ParquetSplit(self.root, files, counts[split], naming.label_map)
        images.check_classes({split: naming.per_class(n) for split, n in per_label.items()})
        return images


@dataclasses.dataclass(frozen=True, eq=False)
class ParquetSplit(ShardedSplit):
    folder: str
    names: list[str]
    counts: list[int]
    label_map: list[int]
    unpacked_to_prepare = True

    def samples(self) -> Iterator[Sample | Fault]:
        [path] = self.paths
        try:
            for number, (content, name, label) in enumerate(rows(path), start=1):
                place = f"{name + ' ' if name else ''}in row {number:,} of {path}"
                file_name = posixpath.basename(name or f"{path}_{number}")
                yield Sample(place, file_name, content, self.label_map[label])
        except UsageError as error:
            yield Fault(error)

    def catalogue(self, scratch: str, request: Request) -> Catalogue:
        tasks, found = [(part.file, scratch) for part in self.parts()], list[Item]()
        with request.monitor.task("Unpacking", self.images) as update:
            for items in in_parallel(_unpack, tasks, self.images, storage.is_remote(self.folder)):
                found += items
                update(len(found), "")
        return Catalogue.of(found)


def _unpack(task: tuple[Any, str]) -> list[Item]:
    """Parquet can only be read a row group at a time, so its images are copied out once."""
    one, scratch = task
    path = os.path.join(scratch, f"{one.names[0]}.images")
    if not os.path.exists(f"{path}.json"):
        listed = []
        with open(path, "wb") as file:
            for sample in one.samples():
                if isinstance(sample, Fault):
                    raise UsageError(sample)
                listed.append([file.tell(), len(sample.content), sample.file_name, sample.label])
                file.write(sample.content)
            file.flush()
            os.fsync(file.fileno())
        storage.store_for(path).write(f"{path}.json", json.dumps(listed).encode())
    listed = json.loads(storage.read_bytes(f"{path}.json"))
    return [Item(path, at, size, name, label, one.paths[0]) for at, size, name, label in listed]
