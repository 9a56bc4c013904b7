"""Labels loose image files from the tables that lie with them, and checks each against the rest."""

from __future__ import annotations

import dataclasses
import logging
import posixpath
import re
from collections.abc import Iterable, Sequence

from trainer import storage
from trainer.config import Input
from trainer.datasets import listing, split_names
from trainer.datasets.labels import devkit
from trainer.datasets.labels.classes import (
    are_numbers,
    folded,
    spelt_as,
    standard_label,
    standard_number,
    wordnet_id,
)
from trainer.datasets.labels.numbering import Numbering
from trainer.datasets.labels.rows import ImageNames, Row, labelled_rows, stem
from trainer.datasets.labels.table import rows_of
from trainer.errors import LayoutError, UsageError, printable, some_of

log = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
"""xmin, ymin, xmax, ymax, in pixels."""
_USUAL = re.compile(
    r"(loc )?(solution|annotations?|map|list|labels?|metadata|gt|set|data|images)?|.* labels"
)
_NO_LABELS = re.compile(r"pred|submission|boxes|readme|loc_train|train_(cls|loc)|blacklist")
_META_FOLDERS = ("meta", "lists", "splits", "labels", "annotations")


def with_meta_folders(places: Iterable[str]) -> list[str]:
    found = []
    for place in dict.fromkeys(places):
        folders = (entry.name for entry in listing.visible(place) if entry.is_dir)
        found += [place, *(storage.join(place, f) for f in folders if f.lower() in _META_FOLDERS)]
    return found


@dataclasses.dataclass(frozen=True)
class LabelFile:
    """A table that may label images, by its name."""

    path: str
    role: str | None
    is_usual: bool

    @classmethod
    def all_in(cls, places: Iterable[str]) -> list[LabelFile]:
        found = []
        for path in listing.files_in(places):
            name, _, suffix = posixpath.basename(path).rpartition(".")
            if suffix.lower() not in ("csv", "tsv", "txt") or _NO_LABELS.search(name.lower()):
                continue
            if split := split_names.parsed(name):
                found.append(cls(path, split.role, _USUAL.fullmatch(split.rest) is not None))
            elif name.lower() in ("labels", "metadata", "annotations", "data", "synset_labels"):
                found.append(cls(path, None, is_usual=True))
            elif "label" in name.lower():
                found.append(cls(path, None, is_usual=False))
        return found


@dataclasses.dataclass
class Answer:
    """What one source says of each image."""

    source: str
    labels: list[str]


class Labeller:
    """For one data set. `known` are the training split's classes, if its folders name them."""

    def __init__(
        self, places: Sequence[str], known: Sequence[str], options: Input, notes: list[str]
    ):
        self._places, self._options, self._notes = places, options, notes
        self.known = known
        self.files = LabelFile.all_in(places)
        self.used: set[str] = set()
        self._taken: set[tuple[str, str]] = set()
        """The rows of shared tables that have labelled a training image."""
        self.numbering = Numbering(places, options, notes)

    def of_flat(
        self, role: str, folder: str, names: Sequence[str], any_role: bool = False
    ) -> list[Answer]:
        """What each source says of images that no folder labels. A source must label them all."""
        images = ImageNames([f"{posixpath.basename(folder)}/{name}" for name in names])
        files = [file for file in self.files if any_role or self._serves(file, role, folder)]
        answers = []
        for usual in (True, False):
            for file in (file for file in files if file.is_usual == usual):
                if labels := self._from_table(file, role, images, any_role):
                    self.used.add(file.path)
                    answers.append(Answer(file.path, labels))
            if answers:
                break
        stems = list(map(stem, names))
        if all(ids := list(map(wordnet_id, stems))) and not answers:
            answers.append(Answer("the WordNet ids in the file names", ids))
        of_imagenet = role == "validation" and (not answers or all(map(standard_number, stems)))
        if of_imagenet and (kit := devkit.find(self._places)):
            answers.append(Answer(kit, _by_position(kit, devkit.validation_ids(kit), stems)))
        if not answers and all(standard := list(map(standard_label, stems))):
            log.info("Found no devkit or label file; using ImageNet's standard validation labels.")
            answers.append(Answer("ImageNet's standard list", standard))
        for answer in answers:
            self.numbering.note_numbers(answer.labels)
        return answers

    def check_folders(
        self, role: str, folder: str, names: Sequence[str], classes: Sequence[str]
    ) -> None:
        """Refuses a table that contradicts the class folders, and learns its numbers from them."""
        files = [file for file in self.files if file.is_usual and self._serves(file, role, folder)]
        images = ImageNames(
            [f"{posixpath.basename(folder)}/{name}" for name in names] if files else []
        )
        for file in files:
            try:
                rows = self.rows(file.path, images, role)
            except LayoutError:
                continue  # The folders serve without it, and it is reported as unused.
            # Without a folder, a shared table's row may be of another split's image of that name.
            rows = [
                row for row in rows if row.label and (file.role or re.search(r"[/\\]", row.image))
            ]
            found = [
                (row.label or "", matches[0])
                for row in rows
                if len(matches := images.find(row.image)) == 1
            ]
            if self.numbering.learn(
                file.path, {(label, classes[number]) for label, number in found}, strict=True
            ):
                self.used.add(file.path)
                if len(found) < len(names):
                    self._notes.append(
                        f"{posixpath.basename(file.path)} lists {len(found):,} of the "
                        f"{len(names):,} images in {posixpath.basename(folder)}/, and all are "
                        "used. For those alone, name it as "
                        f"Input.{'train' if role == 'train' else 'validation'}_path."
                    )

    def rows(self, path: str, images: ImageNames, role: str | None) -> list[Row]:
        rows = labelled_rows(path, rows_of(path), images, self._options, self.known)
        return [row for row in rows if role is None or row.role in (None, role)]

    def classes(self, answers: list[Answer], names: Sequence[str]) -> Answer:
        """The class names that all the answers agree on."""
        first, *others = (self._named(answer, names) for answer in answers)
        for other in others:
            pairs = zip(names, first.labels, other.labels, strict=True)
            if differing := [name for name, one, another in pairs if one != another]:
                raise LayoutError(
                    f"{first.source} and {other.source} give different labels to "
                    f"{some_of(differing, 3)}. Remove the one that is wrong."
                )
        return first

    def _serves(self, file: LabelFile, role: str, folder: str) -> bool:
        inside = posixpath.dirname(file.path)
        of_another = (
            inside != folder
            and split_names.role_of(posixpath.basename(inside)) not in (None, role)
            and inside not in folder
        )
        return inside == folder or (file.role in (None, role) and not of_another)

    def _from_table(
        self, file: LabelFile, role: str, images: ImageNames, any_role: bool
    ) -> list[str] | None:
        path, rows = file.path, self.rows(file.path, images, None if any_role else role)
        if not rows:
            return self._in_name_order(file, images) if file.is_usual and role != "test" else None
        if not any(row.label for row in rows):
            return None
        rows = [row for row in rows if (path, row.image) not in self._taken]
        matched = [(row, images.find(row.image)) for row in rows]
        if not any(found for _, found in matched):  # The folder has been renamed since.
            own = (
                row
                for row in rows
                if {role, None} >= set(map(split_names.role_of, row.image.split("/")[:-1]))
            )
            matched = [(row, images.with_stem(row.image)) for row in own]
        labels: dict[int, str] = {}
        for row, found in matched:
            if len(found) > 1:
                raise LayoutError(
                    f"{printable(row.image)} in {path} may be any of "
                    f"{some_of(images.paths[n] for n in found)}. Write its whole name."
                )
            if (
                found
                and row.label
                and folded(labels.setdefault(found[0], row.label)) != folded(row.label)
            ):
                both = f"{printable(labels[found[0]])} and {printable(row.label)}"
                raise UsageError(
                    f"{path} labels {printable(row.image)} as both {both}. Keep one row."
                )
        if not labels and (not file.role or not file.is_usual or role == "test"):
            return None
        if missing := [stem(name) for n, name in enumerate(images.paths) if n not in labels]:
            raise LayoutError(
                f"{path} has no label for {some_of(missing)}. Add a row for each, or name that "
                "file as the split's path to use only the images that it lists."
            )
        if role == "train":
            self._taken |= {(path, row.image) for row, found in matched if found}
        if (file.role or any_role) and (
            absent := [row.image for row, found in matched if not found]
        ):
            self._notes.append(
                f"{posixpath.basename(path)} lists {len(absent):,} images that are not in the "
                f"{role} split: {some_of(absent, 3)}."
            )
        return [labels[number] for number in range(len(labels))]

    def _in_name_order(self, file: LabelFile, images: ImageNames) -> list[str] | None:
        """From a list of one label a line."""
        classes, lines = (
            set(map(folded, self.known)),
            [" ".join(row).strip() for row in rows_of(file.path)],
        )
        labels = [
            line
            for line in lines
            if line == wordnet_id(line) or line.isdigit() or folded(line) in classes
        ]
        if not file.role and (not labels or len(set(labels)) == len(labels)):
            return None  # It is a class list, or nothing of ours.
        return _by_position(file.path, labels, list(map(stem, images.paths)))

    def _named(self, answer: Answer, names: Sequence[str]) -> Answer:
        distinct, source = set(answer.labels), answer.source
        if not are_numbers(distinct):
            spelt = spelt_as(self.known or sorted(distinct))
            meaning = {label: spelt(label) for label in distinct}
        else:
            numbering, by = self.numbering.of(source, set(map(int, distinct)), names, self.known)
            meaning, source = {label: numbering[int(label)] for label in distinct}, source + by
        return Answer(source, [meaning[label] for label in answer.labels])


def no_labels(folder: str, split: str) -> LayoutError:
    return LayoutError(
        f"The images in {folder} have no labels. Move them into class folders, or add "
        f"{'train' if split == 'train' else 'val'}_labels.csv there with a row for each: file "
        "name, class name."
    )


def validation_classes(
    names: Sequence[str],
    places: Sequence[str],
    known: Sequence[str],
    label_base: int | None,
    notes: list[str],
) -> list[str]:
    """The class of each image. `places` are the folders to look in, the images' own first."""
    labeller = Labeller(places, known, Input(label_base=label_base), notes)  # type: ignore[arg-type]
    if answers := labeller.of_flat("validation", places[0], names):
        return labeller.classes(answers, names).labels
    raise no_labels(places[0], "validation")


def _by_position(source: str, labels: list[str], stems: list[str]) -> list[str]:
    """For a list of one label a line, in the order of the images' names."""
    numbers = list(map(standard_number, stems))
    if min(numbers) > 0 and max(numbers) <= len(labels):
        return [labels[number - 1] for number in numbers]
    if len(labels) != len(stems):
        raise LayoutError(
            f"{source} has {len(labels):,} labels for {len(stems):,} images, and names none of "
            "them. Give each image a row: file name, class name."
        )
    by_number = sorted(stems, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    if by_number != sorted(stems) or len(set(stems)) < len(stems):
        raise LayoutError(
            f"{source} names no images, and their order is not plain: 10 may come before 2 or "
            "after it. Give each image a row: file name, class name."
        )
    in_name_order = dict(zip(sorted(stems), labels, strict=True))
    return [in_name_order[image] for image in stems]


def boxes_in(path: str) -> dict[str, list[Box]]:
    """From rows of an image's name and then numbers in fours, with or without class names."""
    boxes: dict[str, list[Box]] = {}
    for name, *rest in rows_of(path):
        numbers = [
            float(word) for word in " ".join(rest).split() if re.fullmatch(r"\d+\.?\d*", word)
        ]
        if numbers and len(numbers) % 4 == 0:
            boxes.setdefault(stem(name), []).extend(zip(*[iter(numbers)] * 4, strict=True))
    return boxes
