"""Class names: their order, ImageNet's own, and how two sets of them line up."""

from __future__ import annotations

import collections
import csv
import dataclasses
import functools
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from trainer.config import Input
from trainer.datasets.labels.label_sets import members
from trainer.errors import LayoutError, abridge
from trainer.storage.shipped import DATA_DIR

log = logging.getLogger(__name__)

IMAGENET_IMAGES = {"train": 1_281_167, "validation": 50_000}
_MAX_CLASSES = 1_000_000
_MOST_NAMED_IN_A_MESSAGE = 20


@functools.cache
def imagenet_names() -> dict[str, str]:
    """Returns ImageNet's English class names by WordNet id, in label order."""
    with open(DATA_DIR / "imagenet_classes.csv", encoding="utf-8", newline="") as file:
        return {row["wnid"]: row["name"] for row in csv.DictReader(file)}


def imagenet_classes() -> list[str]:
    return list(imagenet_names())


def readable_name(name: str) -> str:
    return ", ".join(imagenet_names().get(label, label) for label in members(name))


def fold_case(text: str) -> str:
    """Normalises letter case and composed accents, which differ between macOS and keyboards."""
    return (
        text.lower()
        if text.isascii()
        else unicodedata.normalize("NFC", decode_folder_name(text)).lower()
    )


def decode_folder_name(name: str) -> str:
    """Returns a folder's name as text, even if an old system stored it in Latin-1."""
    return os.fsencode(name).decode("latin-1") if re.search("[\udc80-\udcff]", name) else name


def wordnet_id(name: str) -> str:
    """Returns the last WordNet id in the name, or "" if it has none."""
    return next(reversed(re.findall(r"(?<![a-z0-9])n\d{8}(?!\d)", name.lower())), "")


def are_imagenets(classes: Collection[str]) -> bool:
    """Whether every class is named by a WordNet id."""
    return bool(classes) and all(map(wordnet_id, classes))


def standard_number(stem: str) -> int:
    """Returns the number in the name of an ImageNet validation image, or 0 for another name."""
    return int(stem[-8:]) if re.fullmatch(r"ilsvrc2012_val_\d{8}", stem) else 0


@functools.cache
def _standard_labels() -> list[str]:
    classes = imagenet_classes()
    return [
        classes[int(n)] for n in (DATA_DIR / "imagenet_validation_labels.txt").read_text().split()
    ]


def standard_label(stem: str) -> str:
    """Returns the class of an ImageNet validation image, or "" for another name."""
    number = standard_number(stem)
    return _standard_labels()[number - 1] if 0 < number <= IMAGENET_IMAGES["validation"] else ""


def class_matcher(classes: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that respells a label as the one class that it can mean, if any."""
    exact, candidates = set(classes), collections.defaultdict(set)
    for name in exact:
        for spelling in (fold_case(name).strip(), wordnet_id(name), fold_case(readable_name(name))):
            candidates[spelling].add(name)

    def match(label: str) -> str:
        found = candidates.get(fold_case(label)) or (
            candidates.get(wordnet_id(label)) if wordnet_id(label) else None
        )
        if label in exact or len(found or ()) != 1:
            return label.lower() if label.lower() in imagenet_names() else label
        return next(iter(found or ()))

    return match


def with_wordnet_ids(names: Mapping[int, str]) -> Mapping[int, str]:
    """Replaces English names with WordNet ids, if nearly all are numbered as in ImageNet."""
    for base in (0, 1):
        ids = dict(enumerate(imagenet_classes(), base))
        first_words = {
            n: fold_case(name).partition(",")[0].replace("_", " ") for n, name in names.items()
        }
        same = sum(
            fold_case(readable_name(ids.get(n, ""))) == word for n, word in first_words.items()
        )
        if same > 0.9 * len(names):
            return {number: ids.get(number, name) for number, name in names.items()}
    return names


def are_numbers(names: Iterable[str]) -> bool:
    """Beside 1, 01 is a name."""
    distinct = set(names)
    are_digits = all(name.isascii() and name.isdigit() and len(name) < 19 for name in distinct)
    return are_digits and len(set(map(int, distinct))) == len(distinct)


def name_the_classes(names: Iterable[str]) -> str:
    """The setting that makes these classes, whatever they look like."""
    listed = sorted(set(names))
    if len(listed) > _MOST_NAMED_IN_A_MESSAGE:
        return "list the classes in a file and set Input.class_list"
    return f"set Input.class_list = {listed!r}"


def in_label_order(names: Iterable[str]) -> list[str]:
    unique = sorted(set(names))
    return sorted(unique, key=int) if are_numbers(unique) else unique


@dataclasses.dataclass(frozen=True)
class ClassMapping:
    """A data set's classes, and how its stored labels map to them."""

    classes: list[str]
    label_map: list[int]
    """The class of each stored label; -1 for one that must not occur."""
    numbered: bool = False
    """Whether the source gave numbers only."""

    def per_class(self, per_label: Mapping[int, int]) -> list[int]:
        by_class = {self.label_map[label]: count for label, count in per_label.items()}
        return [by_class.get(index, 0) for index in range(len(self.classes))]


def name_labels(
    root: str,
    stored: Iterable[int],
    options: Input,
    base: int,
    names: Mapping[int, str] | None = None,
    is_imagenet: bool = False,
) -> ClassMapping:
    """Maps stored labels to classes, so that a subset is numbered as its class folders would be.

    `base` is the format's first label, and `names` gives the name of each stored label.
    """
    labels, base = sorted(stored), base if options.label_base is None else options.label_base
    if not labels:
        return ClassMapping([], [])
    named = bool(names) and set(labels) <= set(names or ()) and labels[0] >= 0
    if labels[0] < base and not named:
        hint = "If they count from 0, set Input.label_base = 0."
        raise LayoutError(
            f"{root} holds the label {labels[0]}, but labels in this format start at {base}. "
            + (hint if labels[0] == 0 else "Remove the images that have no label.")
        )
    span = labels[-1] + 1 - base
    count = options.num_classes or (1000 if is_imagenet else _MAX_CLASSES)
    if not (names and named):
        if span > count:
            raise LayoutError(
                f"{root} holds the label {labels[-1]}, which is out of range for {count:,} classes "
                f"counted from {base}. Correct Input.num_classes or Input.label_base."
            )
        if not is_imagenet:
            # Gaps in a run of numbers are missing images, but scattered numbers are a subset.
            scattered = span > 100 and len(labels) < span / 2 and not options.num_classes
            kept = labels if scattered else range(base, base + (options.num_classes or span))
            places = {label: place for place, label in enumerate(kept)}
            label_map = [places.get(label, -1) for label in range(kept[-1] + 1)]
            return ClassMapping([str(label - base) for label in kept], label_map, numbered=True)
        names = dict(enumerate(imagenet_classes(), start=base))
        labels = list(names) if options.num_classes == 1000 else labels
    uses = collections.Counter(names.values())
    names = {n: name if uses[name] == 1 else f"{name} ({n})" for n, name in names.items()}
    classes = in_label_order(names[label] for label in labels)
    rank = {name: index for index, name in enumerate(classes)}
    label_map = [rank.get(names.get(label, ""), -1) for label in range(labels[-1] + 1)]
    return ClassMapping(classes, label_map)


def labels_in(
    model_classes: Sequence[str], data_classes: Sequence[str], numbered: bool
) -> list[int]:
    """Returns the model's label for each class of the data."""
    by_name = {name: label for label, name in enumerate(model_classes)}
    match = class_matcher(model_classes)
    unknown = [name for name in data_classes if match(name) not in by_name]
    if not unknown:
        return [by_name[match(name)] for name in data_classes]
    # Only ImageNet has a standard numbering. Any other set's may be in any order.
    is_imagenet = list(model_classes) == imagenet_classes()
    if is_imagenet and are_numbers(data_classes) and [*map(int, data_classes)] == [*range(1000)]:
        log.info("The data's classes 0 to 999 are ImageNet's, in their standard order.")
        return list(range(1000))
    remedy = "Name the data's classes as the model does."
    if is_imagenet and numbered:
        remedy = "If the numbers are ImageNet's labels, set Input.class_list = 'imagenet'."
    elif are_numbers(data_classes):
        remedy = (
            "To say what the numbers mean, set Input.class_list to a file with a name a line"
            + (", or to 'imagenet' for its labels" if are_imagenets(model_classes) else "")
            + ". For prepared data, give that to `prepare`."
        )
    raise LayoutError(
        f"The data has classes that the model does not know: {abridge(unknown)}. The model's "
        f"classes are {abridge(model_classes)}. {remedy}"
    )
