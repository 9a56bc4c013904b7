"""An indexed data set: which images there are, where they lie and what their labels are."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets.labels.classes import (
    IMAGENET_IMAGES,
    ClassMapping,
    are_imagenets,
    in_label_order,
    labels_in,
)
from trainer.datasets.labels.label_sets import LabelSet, all_members, members, renamed
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.pictures import Traits, resolve_reading
from trainer.datasets.split import IndexedSplit, Split
from trainer.datasets.viewer import Reading
from trainer.errors import LayoutError, UsageError, abridge
from trainer.records.manifest import MANIFEST_NAME, Manifest
from trainer.records.pictures import exact_digests
from trainer.records.run import DataDescription

READING_VERSION = 3
_SIZES_IN_A_FINGERPRINT = 16
_STRONG_IMBALANCE = 10
FEW_CLASSES_A_SHARD = (
    "Each training shard holds few of the classes, so batches will too. `resnet-trainer prepare` "
    "shuffles them."
)


@dataclasses.dataclass
class ImageSet:
    """The classes and splits of a data set, and what indexing it has found out."""

    form: str
    root: str
    classes: list[str]
    """What each number in the splits stands for: with several labels to a picture, a `LabelSet`."""
    splits: dict[str, Split]
    problems: list[str] = dataclasses.field(default_factory=list)
    """Errors, which stop a run."""
    doubts: list[str] = dataclasses.field(default_factory=list)
    """Warnings about faults that let a run go on and spoil its result."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Facts that a reader of the result needs to know."""
    caveats: list[str] = dataclasses.field(default_factory=list)
    """The notes that bear on a score, without the names of files."""
    numbered: bool = False
    """Whether the classes are named by their numbers, because the data has no names."""
    cannot_read_in_place: str | None = None
    damaged_records: list[str] = dataclasses.field(default_factory=list)
    """The entries of `problems` that `prepare --skip_damaged` ignores."""
    labels_from: str = ""
    table: Mapping[str, SplitRows] = dataclasses.field(default_factory=dict)
    """Each split's paths, labels and groups, if the images are loose files."""
    test_images: int = 0
    per_class: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """The number of images in each class, for each split where that is known."""
    is_settled: bool = False
    """Whether a run's table gave its labels and splits, which then stay as they are."""
    manifest: Manifest | None = None
    pixel_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values that inspecting the pictures gave to settings that were left at `auto`."""
    inspected: dict[str, Traits] = dataclasses.field(default_factory=dict)
    """The traits of each loose file, by its path."""
    identities: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Each split's rows for a run's table of pictures, if a score could leak."""
    trained_images: int = 0
    """How many images were left out of validation because the weights have trained on them."""
    model_labels: list[str] | None = None
    """The labels of the model that is to score these sets, which may be more than they hold."""

    @classmethod
    def named(cls, form: str, root: str, naming: ClassMapping) -> ImageSet:
        return cls(form, root, naming.classes, {}, numbered=naming.numbered)

    @classmethod
    def from_manifest(cls, form: str, root: str, manifest: Manifest) -> ImageSet:
        images = cls(form, root, manifest.classes, {}, notes=list(manifest.notes))
        images.labels_from, images.manifest = MANIFEST_NAME, manifest
        images.caveats += manifest.caveats
        if manifest.multi_label:
            images.read_as_label_sets()
        return images

    def read_as_label_sets(self) -> None:
        self.classes = [LabelSet.from_class(name) for name in self.classes]

    @property
    def multi_label(self) -> bool:
        return bool(self.classes) and isinstance(self.classes[0], LabelSet)

    @property
    def outputs(self) -> list[str]:
        """The name of each output of a network for this data."""
        if not self.multi_label:
            return self.classes
        return self.model_labels or in_label_order(all_members(self.classes))

    @property
    def label_sets(self) -> list[list[int]]:
        """The outputs that are true of each class. It is empty with one label to a picture."""
        places = {name: place for place, name in enumerate(self.outputs)}
        return [[places[m] for m in members(one)] for one in self.classes if self.multi_label]

    def per_output(self, per_class: list[int]) -> dict[str, int]:
        """Turns the number of images in each class into the number that have each label."""
        counts = dict.fromkeys(self.outputs, 0)
        for name, count in zip(self.classes, per_class, strict=False):
            for label in members(name):
                counts[label] += count
        return counts

    @property
    def is_imagenet(self) -> bool:
        return are_imagenets(self.outputs)

    @property
    def has_imagenets_classes(self) -> bool:
        return len(self.classes) == 1000 and self.is_imagenet

    @property
    def is_full_imagenet(self) -> bool:
        usual = (
            0.99 * count < self.splits[name].images <= count
            for name, count in IMAGENET_IMAGES.items()
            if name in self.splits
        )
        return any(usual) and self.has_imagenets_classes

    @property
    def is_official_imagenet(self) -> bool:
        """Whether it has ImageNet's own split, which keeps its copies as published results do."""
        return "validation" in self.splits and self.is_full_imagenet

    @property
    def is_converted(self) -> bool:
        """Whether `prepare` has already applied the pixel settings to the stored images."""
        return bool(self.manifest and self.manifest.pixels)

    @property
    def is_imbalanced(self) -> bool:
        counts = self.per_class.get("train") or [0]
        return not self.multi_label and max(counts) >= _STRONG_IMBALANCE * min(counts) > 0

    def reading(self, options: Input) -> Reading:
        """Returns how the files become pixels under these settings."""
        settled = {key.removeprefix("Input."): value for key, value in self.pixel_settings.items()}
        return resolve_reading(dataclasses.replace(options, **settled), self.is_imagenet)

    def check_classes(self, per_class: dict[str, list[int]] | None = None) -> None:
        """Records each split's class counts, and reports the classes that a split lacks.

        Without `per_class`, the counts come from the splits' labels.
        """
        per_class = per_class or {
            name: cast(IndexedSplit, split).per_class(len(self.classes))
            for name, split in self.splits.items()
        }
        self.per_class |= per_class
        for split, counts in per_class.items():
            missing = [name for name, n in self.per_output(counts).items() if n == 0]
            if missing and sum(counts) and "train" in self.splits:
                (self.problems if split == "train" else self.doubts).append(
                    f"The {split} split of {self.root} has no image of {abridge(missing, 20)}. "
                    "Add the missing images, or remove these classes from both splits."
                )

    def add_caveat(self, text: str, examples: str = "") -> None:
        self.caveats.append(f"{text}.")
        self.notes.append(f"{text}: {examples}." if examples else f"{text}.")

    def keep(self, name: str, kept: np.ndarray) -> None:
        """Leaves out of a split the images that the mask does not have."""
        split = self.splits[name]
        if counts := self.per_class.get(name):
            lost = collections.Counter(split.labels_at(np.flatnonzero(~kept)))
            self.per_class[name] = [count - lost[label] for label, count in enumerate(counts)]
        if name in self.table:
            self.table = {**self.table, name: self.table[name].keep(kept.tolist())}
        self.splits[name], self.identities[name] = split.keep(kept), self.identities[name][kept]

    def note_skipped(self, split: str, count: int) -> None:
        if count:
            self.notes.append(
                f"`prepare` left out {count:,} damaged {split} images; {MANIFEST_NAME} names them."
            )

    @property
    def mapped_bytes(self) -> int:
        return sum(split.mapped_bytes for split in self.splits.values())

    def check_unchanged(self) -> None:
        for split in self.splits.values():
            if change := split.change():
                raise UsageError(change)

    @property
    def class_order_doubt(self) -> str:
        return (
            f"The training shards in {self.root} are in class order, so batches would hold few "
            f"classes. Shuffle them: resnet-trainer prepare {shlex.quote(self.root)} NEW_FOLDER"
        )

    def check_mix(self, few_classes_each: bool) -> None:
        if few_classes_each and self.class_order_doubt not in self.doubts:
            self.notes.append(FEW_CLASSES_A_SHARD)

    def check_order(self, in_class_order: bool) -> None:
        if in_class_order:
            self.doubts.append(self.class_order_doubt)

    def require(self, *splits: str) -> None:
        """Raises the first problem, if there is one, or else refuses a missing or empty split."""
        if self.problems:
            raise UsageError(self.problems[0])
        for split in splits:
            if split not in self.splits or not self.splits[split].images:
                can_hold_out = "train" in self.splits and self.splits["train"].loose_files
                raise LayoutError(
                    f"{self.root} ({self.form}) has no {split} images. "
                    + "".join(f"{note} " for note in self.notes)
                    + (
                        "Add a val/ folder, or hold some out with --holdout_fraction 0.1."
                        if split == "validation" and can_hold_out
                        else f"Add the {split} split beside the other, in the same format."
                    )
                )

    def for_model(self, classes: list[str]) -> ImageSet:
        """Returns the same images with the labels that a model gives their classes."""
        labels = labels_in(classes, self.outputs, self.numbered)
        if self.multi_label:
            names = {own: classes[label] for own, label in zip(self.outputs, labels, strict=True)}
            sets = [renamed(one, names) for one in self.classes]
            return dataclasses.replace(self, classes=sets, model_labels=classes)
        splits = {name: split.relabelled(labels) for name, split in self.splits.items()}
        return dataclasses.replace(self, classes=classes, splits=splits)

    def describe(self) -> DataDescription:
        return DataDescription(
            form=self.form,
            classes=self.outputs,
            train_images=self.splits["train"].images,
            validation_images=self.splits["validation"].images,
            fingerprint=self.fingerprint(),
            notes=self.notes,
            labels_from=self.labels_from.replace(f"{self.root}/", "") or None,
            caveats=self.caveats,
            reading_version=READING_VERSION,
            test_images=self.test_images,
            validation_fingerprint=self.fingerprint("validation"),
        )

    def fingerprint(self, *only: str) -> str:
        """Hashes each picture and its label, in order, but not where the data lies.

        Pictures that have not been identified count by their names.
        """
        digest = hashlib.sha256(os.fsencode("\0".join(self.classes)))
        for name in only or sorted(self.splits):
            split, rows = self.splits[name], self.identities.get(name)
            if rows is not None:
                digest.update(exact_digests(rows).tobytes() + rows["label"].tobytes())
            if rows is None or not split.loose_files:
                # The sizes tell the same pictures at another resolution.
                some = split.names[:: len(split.names) // _SIZES_IN_A_FINGERPRINT + 1]
                digest.update(
                    split.contents() + repr([_size(split.folder, n) for n in some]).encode()
                )
        return digest.hexdigest()[:16]


def _size(folder: str, name: str) -> int:
    with suppress(FileNotFoundError):  # It is reported when it is met.
        return storage.store_for(folder).stat(storage.join(folder, name)).size
    return 0
