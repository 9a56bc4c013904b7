"""Hugging Face parquet files, with the columns `image` and `label`."""

from __future__ import annotations

import collections
import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer import storage
from trainer.datasets.classes import name_labels
from trainer.datasets.image_set import ImageSet, ParquetSplit
from trainer.datasets.source import Request, Source, check_complete, files_by_split
from trainer.errors import UsageError
from trainer.storage import Entry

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


@dataclasses.dataclass
class ParquetFiles(Source):
    root: str
    files: dict[str, list[str]]
    form: str = "Hugging Face parquet"
    packed: str | None = "its images are packed in parquet files"

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ParquetFiles | None:
        files = files_by_split(entries, _FILE)
        return cls(folder, files) if files else None

    def index(self, request: Request) -> ImageSet:
        counts, per_label, names = {}, {}, None
        for split, files in self.files.items():
            check_complete(self.root, files)
            paths = [storage.join(self.root, name) for name in files]
            read = request.each("Listing", _labels_and_names, paths)
            counts[split] = [len(labels) for labels, _ in read]
            per_label[split] = collections.Counter(n for labels, _ in read for n in labels)
            names = names or read[0][1]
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
        images = ImageSet(self.form, self.root, naming.classes, {}, numbered=naming.numbered)
        for split, files in self.files.items():
            images.splits[split] = ParquetSplit(self.root, files, counts[split], naming.label_map)
        images.check_classes({split: naming.per_class(n) for split, n in per_label.items()})
        return images
