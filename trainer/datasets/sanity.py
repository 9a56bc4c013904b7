"""What every data set is checked for, whatever its format, since a reader can guess wrongly."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import itertools
import os
import posixpath
from typing import IO

from trainer import storage
from trainer.config import Input
from trainer.datasets import pictures, split_names
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.label_files import LabelFile
from trainer.datasets.samples import Sample
from trainer.datasets.source import Request, Source
from trainer.datasets.split import Split
from trainer.errors import LayoutError, printable, some_of

_STRONG_IMBALANCE = 10
# At launch, a small split is looked at whole, and a large one in part. `verify` reads everything.
_FILES_LOOKED_AT, _PACKED_BYTES_READ = 10_000, 50 << 20
_HEAD_BYTES = 1 << 14
_RARE = (".gif", ".bmp", ".webp")


def check_labels(images: ImageSet, source: Source, request: Request) -> None:
    classes = images.classes
    if source.test_split and "validation" in images.splits and not request.options.holdout_fraction:
        images.notes.append(
            f"There is no validation split, so the labelled test split ({source.test_split}) "
            "serves for validation. Choosing a checkpoint by its score makes that score too high."
        )
    like_splits = [name for name in classes if split_names.role_of(name) and name != "dev"]
    # A model that knows the class by name can be scored on it alone.
    if len(classes) == 1 and request.splits != ("validation",):
        problem = (
            f"{images.root} has a single class, {printable(classes[0])}, so its labels were "
            "probably not found."
        )
        images.problems.append(str(LayoutError(problem)))
    elif len(like_splits) == len(classes) > 1:
        problem = f"The classes in {images.root} would be {some_of(classes)}, which are splits."
        images.problems.append(str(LayoutError(problem)))
    elif like_splits and (len(classes) < 50 or len(like_splits) > 1):
        images.notes.append(
            f"Some classes are named like splits: {some_of(like_splits)}. If they are splits, set "
            "Input.train_path and Input.validation_path."
        )
    if unused := _unused_label_files(images, source):
        images.notes.append(
            f"The labels do not come from {some_of(unused)}. To read such a list, name it as "
            "Input.train_path or Input.validation_path."
        )
    counts = dict(zip(classes, images.per_class.get("train", ()), strict=False))
    if counts and max(counts.values()) >= _STRONG_IMBALANCE * min(counts.values()) > 0:
        most, least = (pick(counts, key=counts.__getitem__) for pick in (max, min))
        images.notes.append(
            f"The training classes are imbalanced: {printable(most)} has {counts[most]:,} images "
            f"and {printable(least)} has {counts[least]:,}. Top-1 can hide that small classes "
            "fail, so go by the mean per class. Recipe.class_weights = 'balanced' helps them."
        )


def _unused_label_files(images: ImageSet, source: Source) -> list[str]:
    if not any(split.loose_files for split in images.splits.values()):
        return []
    roles = {None, *images.splits}
    files = [
        f
        for f in LabelFile.all_in(source.label_places)
        if f.role in roles and f.path not in images.used_files
    ]
    return [posixpath.basename(f.path) for f in files if not class_lists.is_one(f.path)]


@dataclasses.dataclass
class Survey:
    """What the images' own bytes show."""

    places: dict[str, dict[bytes, str]] = dataclasses.field(default_factory=dict)
    """For each split, an image's name by the digest of its bytes."""
    seen: int = 0
    sideways: int = 0
    for_prepare: str | None = None

    def add(self, split: str, name: str, file: IO[bytes], size: int, head: int = -1) -> None:
        """Two images of one size that begin alike for `head` bytes are taken for one."""
        digest = hashlib.blake2b(b"%d" % size + file.read(head), digest_size=10).digest()
        self.places.setdefault(split, {}).setdefault(digest, name)
        self.seen += 1
        with contextlib.suppress(pictures.BadImage):  # Reading it for training names it.
            sideways, kind = pictures.inspect(file)
            self.sideways += sideways
            self.for_prepare = self.for_prepare or (kind and f"{printable(name)} is {kind}")

    def merge(self, other: Survey) -> None:
        for split, places in other.places.items():
            self.places.setdefault(split, {}).update(places)
        self.seen, self.sideways = self.seen + other.seen, self.sideways + other.sideways
        self.for_prepare = self.for_prepare or other.for_prepare

    def report(self, images: ImageSet, options: Input) -> None:
        whole = self.seen == sum(split.images for split in images.splits.values())
        some = "" if whole else "At least "
        train = self.places.get("train", {})
        if both := [
            name for digest, name in self.places.get("validation", {}).items() if digest in train
        ]:
            images.notes.append(
                f"{some}{len(both):,} validation images are also in training, as links or copies, "
                f"which makes the score too high: {some_of(both, 3)}."
            )
        reason = self.for_prepare
        if options.upright and not images.is_upright and (self.sideways or not whole):
            reason = "only `prepare` turns images upright"
        elif self.sideways and not options.upright:
            images.notes.append(
                f"{some}{self.sideways:,} images are stored on their side or mirrored, as their "
                "EXIF orientation says, and are used so. Input.upright = True turns them upright."
            )
        images.cannot_read_in_place = images.cannot_read_in_place or reason


def look_at(images: ImageSet, request: Request) -> Survey:
    """Nothing is fetched from a bucket for this, and prepared data was looked at then."""
    survey = Survey()
    for name, split in images.splits.items():
        if storage.is_remote(split.folder) or images.is_prepared:
            continue
        if split.loose_files:
            _look_at_files(survey, name, split)
            continue
        left = _PACKED_BYTES_READ
        for sample in itertools.chain.from_iterable(part.samples() for part in split.parts()):
            if not isinstance(sample, Sample) or (left := left - len(sample.content)) < 0:
                break
            survey.add(name, sample.file_name, io.BytesIO(sample.content), len(sample.content))
    return survey


def _look_at_files(survey: Survey, split_name: str, split: Split) -> None:
    stride = split.images // _FILES_LOOKED_AT + 1
    rare = [name for name in split.names if stride > 1 and name.lower().endswith(_RARE)]
    for name in dict.fromkeys(
        [*split.names[:: stride if stride == 1 else 5 * stride], *rare[:_FILES_LOOKED_AT]]
    ):
        path = storage.join(split.folder, name)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                # Pictures without compression often begin alike.
                head = _HEAD_BYTES if name.lower().endswith((".jpg", ".jpeg")) else -1
                survey.add(split_name, name, file, os.path.getsize(path), head)


def most_damaged(images: int, options: Input) -> float:
    """How many of these `--skip_damaged` may pass over. A few always, for a tiny set's sake."""
    return max(options.max_damaged_share * images, 3)
