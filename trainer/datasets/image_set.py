"""An indexed data set: which images there are, where they lie and what their labels are."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.datasets.classes import labels_in
from trainer.errors import UsageError, some_of
from trainer.records.run import DataDescription

_FINGERPRINTED_FILES = 8


class RecordKeys(NamedTuple):
    image: str
    label: str
    name: str


CLASSIC_KEYS = RecordKeys("image/encoded", "image/class/label", "image/filename")
SYNSET_KEY = "image/class/synset"
BOX_KEYS = tuple(f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax"))


@dataclasses.dataclass(frozen=True, eq=False)
class FileSplit:
    """One file an image."""

    folder: str
    names: list[str]
    labels: np.ndarray

    @property
    def images(self) -> int:
        return len(self.names)

    def relabelled(self, new_labels: list[int]) -> FileSplit:
        return dataclasses.replace(self, labels=np.array(new_labels, np.int32)[self.labels])

    def contents(self) -> bytes:
        return os.fsencode("\0".join(self.names)) + self.labels.tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class RecordSplit:
    """TFRecord shards."""

    folder: str
    names: list[str]
    counts: list[int]
    keys: RecordKeys
    label_map: list[int]
    """The class of each stored label; -1 for one that must not occur."""
    has_boxes: bool = False

    @property
    def images(self) -> int:
        return sum(self.counts)

    def relabelled(self, new_labels: list[int]) -> RecordSplit:
        label_map = [new_labels[label] if label >= 0 else -1 for label in self.label_map]
        return dataclasses.replace(self, label_map=label_map)

    def contents(self) -> bytes:
        return repr((self.names, self.counts, self.label_map)).encode()


Split = FileSplit | RecordSplit


@dataclasses.dataclass
class ImageSet:
    form: str
    root: str
    classes: list[str]
    splits: dict[str, Split]
    problems: list[str] = dataclasses.field(default_factory=list)
    """What would stop a run."""
    doubts: list[str] = dataclasses.field(default_factory=list)
    """What would let it run and spoil its result."""

    def check_classes(self, per_class: dict[str, list[int]]) -> None:
        """Notes the classes that a split lacks, given its count of each."""
        for split, counts in per_class.items():
            missing = [name for name, n in zip(self.classes, counts, strict=True) if n == 0]
            if missing and sum(counts):
                (self.problems if split == "train" else self.doubts).append(
                    f"The {split} split of {self.root} has no image of {some_of(missing)}. "
                    "Add the missing images, or remove these classes from both splits."
                )

    def require(self, *splits: str) -> None:
        if self.problems:
            raise UsageError(self.problems[0])
        for split in splits:
            if split not in self.splits or not self.splits[split].images:
                raise UsageError(
                    f"{self.root} ({self.form}) has no {split} images. It needs train/ and val/ "
                    "folders of class folders, or train-* and validation-* shards."
                )

    def for_model(self, classes: list[str]) -> ImageSet:
        """The same images under a model's labels."""
        labels = labels_in(classes, self.classes)
        splits = {name: split.relabelled(labels) for name, split in self.splits.items()}
        return dataclasses.replace(self, classes=classes, splits=splits)

    def describe(self) -> DataDescription:
        return DataDescription(
            form=self.form,
            classes=self.classes,
            train_images=self.splits["train"].images,
            validation_images=self.splits["validation"].images,
            fingerprint=self._fingerprint(),
        )

    def _fingerprint(self) -> str:
        """Covers every name and label and a sample of the bytes, but not where the data lies."""
        digest = hashlib.sha256(os.fsencode("\0".join(self.classes)))
        for _, split in sorted(self.splits.items()):
            digest.update(split.contents())
            for name in split.names[:: len(split.names) // _FINGERPRINTED_FILES + 1]:
                path = storage.join(split.folder, name)
                with storage.store_for(path).open(path) as file:
                    digest.update(file.read(1 << 14))
        return digest.hexdigest()[:16]
