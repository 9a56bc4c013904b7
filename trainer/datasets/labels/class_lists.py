"""Files that say which class each number stands for."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainer.config import Input
from trainer.datasets import listing
from trainer.datasets.labels.classes import fold_case, imagenet_classes
from trainer.errors import LayoutError, abridge
from trainer.storage.text import read_json, read_text

_FILE_NAME = re.compile(
    r"((imagenet_)?(class(es)?|labels?)[-_]?(names?|list|map|index|to_idx)|classes|categories|labels"
    r"|class_labels|id2label|label2id|synsets|synset_words|loc_synset_mapping)\.(txt|csv|tsv|json)"
)
_NUMBER_FIRST = re.compile(r'"?(?P<number>\d{1,9})"?(?:\s*[:,;|=]\s*|\s+)(?P<name>\S.*)')
_NUMBER_LAST = re.compile(r'(?P<name>.*?\S)(?:\s*[:,;|=]\s*|\s+)"?(?P<number>\d{1,9})"?')
_TITLES = {"class", "classes", "class_name", "name", "names", "label", "labels", "category"}
_NO_CLASS = {"background", "__background__", "dummy", "unused"}


@dataclasses.dataclass(frozen=True)
class ClassList:
    path: str
    names: dict[int, str]
    states_numbers: bool
    """Whether the file gives the numbers. Otherwise they are its line numbers, from 0."""

    def for_labels(self, labels: Collection[int], base: int | None) -> dict[int, str]:
        """Returns the names by stored label.

        Without a `base`, the labels must show whether they count from 0 or 1.
        """
        if self.states_numbers or (
            base is None and (0 in labels or self.names[0].lower() in _NO_CLASS)
        ):
            base = 0
        elif base is None and len(self.names) in labels:
            base = 1
        elif base is None:
            raise LayoutError(
                f"The labels from {min(labels)} to {max(labels)} may count the lines of "
                f"{self.path} from 0 or from 1. Set Input.label_base."
            )
        names = {number + base: name for number, name in self.names.items()}
        if unnamed := sorted(set(labels) - set(names)):
            raise LayoutError(
                f"{self.path} names {len(names):,} classes, and none for the labels "
                f"{abridge(unnamed)}. Correct it, or Input.label_base."
            )
        return names


def find(places: Sequence[str], options: Input, tables: Sequence[str] = ()) -> ClassList | None:
    """Returns the class list that the user names, or else one that lies with the data."""
    if options.class_list == "imagenet":
        return ClassList("ImageNet's list", dict(enumerate(imagenet_classes())), False)
    if isinstance(options.class_list, tuple):
        return ClassList("Input.class_list", dict(enumerate(options.class_list)), False)
    if options.class_list:
        path = listing.stated_path(options.class_list, options.data_dir, "Input.class_list")
        if found := _read(path):
            return found
        raise LayoutError(f"{path} is not a class list. Give each class a line, in label order.")
    paths = [path for path in listing.files_in(places) if _FILE_NAME.fullmatch(_base_name(path))]
    paths = [
        p for p in paths if p not in tables and not listing.is_ignored(p, options.ignore_files)
    ]
    lists = list(filter(None, map(_read, paths)))
    for other in lists[1:]:
        check_agree(lists[0].path, _from_zero(lists[0]), other.path, _from_zero(other))
    return lists[0] if lists else None


def stated_names(options: Input) -> list[str]:
    """Returns the names in `Input.class_list`, if that is set."""
    found = find((), options) if options.class_list else None
    return list(found.names.values()) if found else []


def is_one(path: str) -> bool:
    """Whether this file is a class list."""
    return _FILE_NAME.fullmatch(_base_name(path)) is not None and _read(path) is not None


def check_agree(
    source: str, names: Mapping[int, str], other_source: str, other_names: Mapping[int, str]
) -> None:
    """Refuses a name that two sources number differently. They may use different names."""
    numbers = {fold_case(name): number for number, name in names.items()}
    for number, name in other_names.items():
        key = fold_case(name)
        if numbers.get(key, number) != number and fold_case(names.get(number, "")) != key:
            raise LayoutError(
                f"{abridge([name])} is number {numbers[key]} by {source}, and {number} by "
                f"{other_source}. Correct or remove the one that is wrong."
            )


def _base_name(path: str) -> str:
    return posixpath.basename(path).lower()


def _from_zero(listed: ClassList) -> dict[int, str]:
    return {number - min(listed.names): name for number, name in listed.names.items()}


def _read(path: str) -> ClassList | None:
    """Parses a class list. Returns None for a file that labels images instead."""
    if path.lower().endswith(".json"):
        return _from_json(path, read_json(path))
    lines = [line.strip(" \t,;") for line in read_text(path).split("\n")]
    lines = [line for line in lines if line and not line.startswith(("# ", "sep="))]
    if not lines or any(re.search(listing.IMAGE_NAME, line) for line in lines[:3]):
        return None
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = list(map(pattern.fullmatch, lines))
        rows = matches[1:] if len(lines) > 2 and not matches[0] else matches
        names = {int(row["number"]): _clean_name(row["name"]) for row in rows if row}
        # "Route 66" on one line, or "class 1" and "class 2" on all, are names.
        if len(names) == len(rows) and len(set(names.values())) > len(names) / 2:
            return ClassList(path, names, states_numbers=True)
    listed = [_clean_name(line) for line in lines[1 if lines[0].lower() in _TITLES else 0 :]]
    # ImageNet has two cranes and two maillots. Labels of images repeat far more.
    if not listed or len(set(listed)) < 0.9 * len(listed):
        return None
    return ClassList(path, dict(enumerate(listed)), states_numbers=False)


def _clean_name(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1].replace('""', '"')
    return text[:9] if re.match(r"n\d{8}\s", text) else text


def _from_json(path: str, content: Any) -> ClassList | None:
    if isinstance(content, list) and content and all(isinstance(name, str) for name in content):
        return ClassList(path, dict(enumerate(content)), states_numbers=False)
    if not (isinstance(content, dict) and content) or listing.is_image(next(iter(content))):
        return None
    if all(isinstance(number, int) for number in content.values()):
        content = {str(number): name for name, number in content.items()}
    # Keras's index gives each number a WordNet id and a word.
    names = {k: name[0] if isinstance(name, list) and name else name for k, name in content.items()}
    if all(number.isdecimal() and isinstance(name, str) for number, name in names.items()):
        return ClassList(path, {int(k): name for k, name in names.items()}, states_numbers=True)
    return None
