"""An indexed data set: which images there are, where they lie and what their labels are."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from trainer import storage
from trainer.datasets.classes import Naming, labels_in
from trainer.datasets.pixel_files import SEGMENT_BYTES, PixelIndex, stored_bytes
from trainer.errors import UsageError, some_of
from trainer.records.manifest import MANIFEST_NAME, Shard
from trainer.records.run import DataDescription
from trainer.storage.store import Stat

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
    has_boxes: ClassVar[bool] = False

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
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def images(self) -> int:
        return sum(self.counts)

    def relabelled(self, new_labels: list[int]) -> RecordSplit:
        label_map = [new_labels[label] if label >= 0 else -1 for label in self.label_map]
        return dataclasses.replace(self, label_map=label_map)

    def contents(self) -> bytes:
        return repr((self.names, self.counts, self.label_map)).encode()


class Item(NamedTuple):
    """Where one image's bytes lie. A size of -1 means the whole file."""

    path: str
    offset: int
    size: int
    name: str
    label: int
    origin: str | None = None
    """The file to name in a message, if `path` is only a copy."""
    shape: tuple[int, int] | None = None
    """The height and width, if the bytes are decoded pixels."""
    boxes: Sequence[Sequence[float]] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedSplit:
    """Files of pixels."""

    folder: str
    files: list[Shard]
    index: PixelIndex
    labels: np.ndarray
    stats: list[Stat]
    """Of the files, when the split was opened."""

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def has_boxes(self) -> bool:
        return len(self.index.boxes) > 0

    @property
    def size(self) -> int:
        return sum(file.bytes for file in self.files)

    @functools.cached_property
    def image_names(self) -> list[str]:
        return os.fsdecode(self.index.names.tobytes()).split("\0")[:-1]

    @functools.cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The file that holds each image, and its first segment there."""
        counts = [file.images for file in self.files]
        numbers, segments = np.repeat(np.arange(len(counts)), counts), self.index.segments
        starts = np.cumsum([0, *(file.bytes // SEGMENT_BYTES for file in self.files)])
        return numbers, np.cumsum(segments) - segments - starts[numbers]

    @property
    def fits_its_files(self) -> bool:
        ends = np.cumsum([file.images for file in self.files])
        if not len(ends) or ends[-1] != self.images:
            return False
        stored = np.cumsum(np.append(0, self.index.segments))[ends] * SEGMENT_BYTES
        return np.array_equal(stored, np.cumsum([file.bytes for file in self.files]))

    @functools.cached_property
    def _box_ends(self) -> np.ndarray:
        return np.cumsum(self.index.box_counts)

    def item(self, number: int) -> Item:
        (file, first), (height, width) = (p[number] for p in self.places), self.index.shapes[number]
        end = self._box_ends[number]
        return Item(
            storage.join(self.folder, self.files[file].name),
            int(first) * SEGMENT_BYTES,
            stored_bytes(int(width), int(height)),
            self.image_names[number],
            int(self.labels[number]),
            shape=(int(height), int(width)),
            boxes=self.index.boxes[end - self.index.box_counts[number] : end].T.tolist(),
        )

    def change(self) -> str | None:
        """Names a file that is no longer as it was when the split was opened."""
        for name, before in zip(self.names, self.stats, strict=True):
            path = storage.join(self.folder, name)
            store = storage.store_for(path)
            if not store.exists(path) or store.stat(path) != before:
                return (
                    f"{path} was cut, changed or removed while it was being read. Restore it, and "
                    "run the same command again."
                )
        return None

    def relabelled(self, new_labels: list[int]) -> DecodedSplit:
        return dataclasses.replace(self, labels=np.array(new_labels, np.int32)[self.labels])

    def contents(self) -> bytes:
        return "".join(file.sha256 for file in self.files).encode() + self.labels.tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class MemberSplit:
    """Images inside tar files."""

    folder: str
    names: list[str]
    items: list[Item]

    @property
    def images(self) -> int:
        return len(self.items)

    @property
    def labels(self) -> np.ndarray:
        return np.fromiter((item.label for item in self.items), np.int32)

    def contents(self) -> bytes:
        return os.fsencode("\0".join(item.name for item in self.items)) + self.labels.tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class ParquetSplit:
    folder: str
    names: list[str]
    counts: list[int]
    label_map: list[int]

    @property
    def images(self) -> int:
        return sum(self.counts)

    def contents(self) -> bytes:
        return repr((self.names, self.counts, self.label_map)).encode()


Split = FileSplit | RecordSplit | DecodedSplit
"""One that the pipeline can read in place."""
StoredSplit = Split | MemberSplit | ParquetSplit


@dataclasses.dataclass
class ImageSet:
    form: str
    root: str
    classes: list[str]
    splits: dict[str, StoredSplit]
    problems: list[str] = dataclasses.field(default_factory=list)
    """What would stop a run."""
    doubts: list[str] = dataclasses.field(default_factory=list)
    """What would let it run and spoil its result."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What a reader of the result needs to know."""
    numbered: bool = False
    """Whether the classes are stored labels, for want of names."""
    cannot_read_in_place: str | None = None

    @classmethod
    def named(cls, form: str, root: str, naming: Naming) -> ImageSet:
        return cls(
            form, root, naming.classes, {}, notes=list(naming.notes), numbered=naming.numbered
        )

    def in_place(self, name: str) -> Split:
        split = self.splits[name]
        assert isinstance(split, Split)
        return split

    def check_classes(self, per_class: dict[str, list[int]] | None = None) -> None:
        """Notes the classes that a split lacks, given its count of each or else its labels."""
        per_class = per_class or {
            name: np.bincount(split.labels, minlength=len(self.classes)).tolist()
            for name, split in self.splits.items()
            if isinstance(split, FileSplit | MemberSplit)
        }
        for split, counts in per_class.items():
            missing = [name for name, n in zip(self.classes, counts, strict=True) if n == 0]
            if missing and sum(counts) and "train" in self.splits:
                (self.problems if split == "train" else self.doubts).append(
                    f"The {split} split of {self.root} has no image of {some_of(missing, 20)}. "
                    "Add the missing images, or remove these classes from both splits."
                )

    def note_skipped(self, split: str, count: int) -> None:
        if count:
            self.notes.append(
                f"`prepare` left out {count:,} damaged {split} images; {MANIFEST_NAME} names them."
            )

    @property
    def _mapped(self) -> list[DecodedSplit]:
        return [split for split in self.splits.values() if isinstance(split, DecodedSplit)]

    @property
    def mapped_bytes(self) -> int:
        return sum(split.size for split in self._mapped)

    def check_unchanged(self) -> None:
        """Memory-mapped pixels follow their file, and nothing checks them as they are read."""
        for split in self._mapped:
            if change := split.change():
                raise UsageError(change)

    def check_order(self, in_class_order: bool) -> None:
        if in_class_order:
            self.doubts.append(
                f"The training shards in {self.root} are in class order, so batches would hold few "
                f"classes. Shuffle them: resnet-trainer prepare {shlex.quote(self.root)} NEW_FOLDER"
            )

    def require(self, *splits: str) -> None:
        if self.problems:
            raise UsageError(self.problems[0])
        for split in splits:
            if split not in self.splits or not self.splits[split].images:
                can_hold_out = isinstance(self.splits.get("train"), FileSplit)
                raise UsageError(
                    f"{self.root} ({self.form}) has no {split} images. "
                    + (
                        "Add a val/ folder, or hold some out with --holdout_fraction 0.1."
                        if split == "validation" and can_hold_out
                        else f"Add the {split} split beside the other, in the same form."
                    )
                )

    def for_model(self, classes: list[str]) -> ImageSet:
        """The same images under a model's labels."""
        labels = labels_in(classes, self.classes, self.numbered)
        splits: dict[str, StoredSplit] = {
            n: self.in_place(n).relabelled(labels) for n in self.splits
        }
        return dataclasses.replace(self, classes=classes, splits=splits)

    def describe(self) -> DataDescription:
        return DataDescription(
            form=self.form,
            classes=self.classes,
            train_images=self.splits["train"].images,
            validation_images=self.splits["validation"].images,
            fingerprint=self.fingerprint(),
            notes=self.notes,
        )

    def fingerprint(self) -> str:
        """Covers every name and label and a sample of the bytes, but not where the data lies."""
        digest = hashlib.sha256(os.fsencode("\0".join(self.classes)))
        for _, split in sorted(self.splits.items()):
            digest.update(split.contents())
            for name in split.names[:: len(split.names) // _FINGERPRINTED_FILES + 1]:
                path = storage.join(split.folder, name)
                # A missing file is reported when it is met.
                with suppress(FileNotFoundError), storage.store_for(path).open(path) as file:
                    digest.update(file.read(1 << 14))
        return digest.hexdigest()[:16]
