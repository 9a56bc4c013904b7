"""Class lists: their order, ImageNet's own, and how two of them line up."""

from __future__ import annotations

import csv
import functools
from collections.abc import Iterable, Sequence

from trainer.errors import UsageError, some_of
from trainer.storage.shipped import DATA_DIR

IMAGENET_IMAGES = {"train": 1_281_167, "validation": 50_000}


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


def unnamed_classes(count: int) -> list[str]:
    """Names for labels that came without any. A thousand of them are taken for ImageNet's."""
    return imagenet_classes() if count == 1000 else [str(label) for label in range(count)]


def labels_in(model_classes: Sequence[str], data_classes: Sequence[str]) -> list[int]:
    """The model's label for each class of the data."""
    by_name = {name: label for label, name in enumerate(model_classes)}
    unknown = [name for name in data_classes if name not in by_name]
    if not unknown:
        return [by_name[name] for name in data_classes]
    numbered = [str(label) for label in range(len(model_classes))]
    # Only a full set of numbers is safe: folders 0 to 9 may be any ten of the model's classes.
    if are_numbers(data_classes) and [str(int(name)) for name in data_classes] == numbered:
        return list(range(len(numbered)))
    raise UsageError(
        f"The data has classes that the model does not know: {some_of(unknown)}. The model's "
        f"classes are {some_of(model_classes)}. Name the data's classes as the model does."
    )
