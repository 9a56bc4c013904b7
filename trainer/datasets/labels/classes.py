"""Class lists: their order, ImageNet's own, and how two of them line up."""

from __future__ import annotations

import collections
import csv
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

from trainer.config import Input
from trainer.errors import UsageError, some_of
from trainer.storage.shipped import DATA_DIR

IMAGENET_IMAGES = {"train": 1_281_167, "validation": 50_000}
_MAX_CLASSES = 1_000_000


@functools.cache
def imagenet_names() -> dict[str, str]:
    """English names by WordNet id, in label order."""
    with open(DATA_DIR / "imagenet_classes.csv", encoding="utf-8", newline="") as file:
        return {row["wnid"]: row["name"] for row in csv.DictReader(file)}


def imagenet_classes() -> list[str]:
    return list(imagenet_names())


def readable_name(name: str) -> str:
    return imagenet_names().get(name, name)


def are_numbers(names: Iterable[str]) -> bool:
    return all(name.isascii() and name.isdigit() for name in names)


def in_label_order(names: Iterable[str]) -> list[str]:
    unique = sorted(set(names))
    return sorted(unique, key=int) if are_numbers(unique) else unique


@dataclasses.dataclass(frozen=True)
class Naming:
    classes: list[str]
    label_map: list[int]
    """The class of each stored label; -1 for one that must not occur."""
    numbered: bool = False
    """Whether the source gave numbers only."""
    notes: tuple[str, ...] = ()

    def per_class(self, per_label: Mapping[int, int]) -> list[int]:
        by_class = {self.label_map[label]: count for label, count in per_label.items()}
        return [by_class.get(index, 0) for index in range(len(self.classes))]


def name_labels(
    root: str,
    stored: Iterable[int],
    options: Input,
    base: int,
    names: Mapping[int, str] | None = None,
    of_imagenet: bool = False,
) -> Naming:
    """Classes for stored labels, so that a subset is numbered as its class folders would be.

    `base` is the format's own, and `names` are by stored label.
    """
    labels, base = sorted(stored), base if options.label_base is None else options.label_base
    if not labels:
        return Naming([], [])
    if labels[0] < base:
        hint = "If they count from 0, set Input.label_base = 0."
        raise UsageError(
            f"{root} holds the label {labels[0]}, but labels in this format start at {base}. "
            + (hint if labels[0] == 0 else "Remove the images that have no label.")
        )
    span = labels[-1] + 1 - base
    count = options.num_classes or (1000 if of_imagenet else _MAX_CLASSES)
    notes: tuple[str, ...] = ()
    if not (names and set(labels) <= set(names)):
        if span > count:
            raise UsageError(
                f"{root} holds the label {labels[-1]}, which is out of range for {count:,} classes "
                f"counted from {base}. Correct Input.num_classes or Input.label_base."
            )
        # A few labels scattered below 1,000 are a subset of ImageNet, and so are all 1,000.
        scattered = span <= 1000 and len(labels) < span / 2 and not options.num_classes
        if not (of_imagenet or scattered or 1000 in (options.num_classes, span)):
            numbers = list(range(options.num_classes or span))
            return Naming(list(map(str, numbers)), [-1] * base + numbers, numbered=True)
        if scattered and not of_imagenet:
            notes = (
                "The labels have no names, and are taken for a subset of ImageNet's. If they are "
                "not, set Input.num_classes.",
            )
        names = dict(enumerate(imagenet_classes(), start=base))
        labels = list(names) if options.num_classes == 1000 else labels
    uses = collections.Counter(names.values())
    names = {n: name if uses[name] == 1 else f"{name} ({n})" for n, name in names.items()}
    classes = in_label_order(names[label] for label in labels)
    rank = {name: index for index, name in enumerate(classes)}
    label_map = [rank.get(names.get(label, ""), -1) for label in range(labels[-1] + 1)]
    return Naming(classes, label_map, notes=notes)


def labels_in(
    model_classes: Sequence[str], data_classes: Sequence[str], numbered: bool
) -> list[int]:
    """The model's label for each class of the data."""
    by_name = {name: label for label, name in enumerate(model_classes)}
    unknown = [name for name in data_classes if name not in by_name]
    if not unknown:
        return [by_name[name] for name in data_classes]
    # Folders 0 to 9 may be any ten of the model's classes, so they count only as a full set.
    if are_numbers(data_classes):
        numbers = list(map(int, data_classes))
        if numbers == list(range(len(model_classes))) or (numbered and numbers[-1] < len(by_name)):
            return numbers
    raise UsageError(
        f"The data has classes that the model does not know: {some_of(unknown)}. The model's "
        f"classes are {some_of(model_classes)}. Name the data's classes as the model does."
    )
