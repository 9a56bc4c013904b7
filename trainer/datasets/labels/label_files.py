"""The files beside the images that may be tables of them."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from trainer import storage
from trainer.datasets import listing, split_names
from trainer.datasets.labels.image_names import stem
from trainer.datasets.labels.table import SUFFIXES, read_rows
from trainer.storage import outputs

Box = tuple[float, float, float, float]
"""xmin, ymin, xmax, ymax, in pixels."""
# These name images and give them no label. ImageNet's would also take seconds to read.
_NO_LABELS = re.compile(r"submission|\d_boxes|readme|loc_train|train_(cls|loc)|blacklist")
_META_FOLDERS = ("meta", "metadata", "lists", "splits", "labels", "annotations", "imagesets")
# A folder with more than this has a file for each image, as for detection or captions.
_MOST_IN_A_FOLDER = 100


def with_meta_folders(places: Iterable[str]) -> list[str]:
    """Returns these folders, and their subfolders that usually hold labels, such as meta/."""
    found = []
    for place in dict.fromkeys(places):
        folders = (entry.name for entry in listing.visible(place) if entry.is_dir)
        found += [place, *(storage.join(place, f) for f in folders if f.lower() in _META_FOLDERS)]
    return found


class LabelFile(NamedTuple):
    path: str
    role: str | None
    """The split that the file's name indicates, or `trainval`."""
    family: str = ""
    """The rest of its name, which fold1_train.csv shares with fold1_val.csv."""

    @classmethod
    def at(cls, path: str) -> LabelFile:
        name = posixpath.basename(path).rpartition(".")[0]
        if re.search(r"train[-_]?val(?![a-z])", name.lower()):
            return cls(path, "trainval")
        split = split_names.parse_name(name)
        # "eval" and "dev" stand in many other names, such as eval_results.
        if not split or (split.word in ("eval", "evaluation", "dev") and not split.is_plain):
            return cls(path, None)
        return cls(path, split.role, split.rest)

    @classmethod
    def all_in(cls, places: Iterable[str]) -> list[LabelFile]:
        found = []
        for place in dict.fromkeys(places):
            names = [e.name for e in listing.visible(place) if not e.is_dir]
            texts = [
                n
                for n in names
                if n.lower().endswith(SUFFIXES) and not _NO_LABELS.search(n.lower())
            ]
            stems = {stem(name) for name in names if listing.is_image(name)} if texts else ()
            files = [
                cls.at(storage.join(place, n))
                for n in texts
                if n.lower().rpartition(".")[0] not in stems
            ]
            found += [f for f in files if len(files) <= _MOST_IN_A_FOLDER or f.has_label_file_name]
        return [file for file in found if not _is_our_table(file.path)]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def has_label_file_name(self) -> bool:
        return bool(self.role or re.search("label|data|annotations|split|truth", self.name.lower()))


def _is_our_table(path: str) -> bool:
    with contextlib.suppress(OSError):
        return path.lower().endswith(".csv") and outputs.is_of_kind(path, outputs.TABLES)
    return False


def keep_same_family(files: list[LabelFile], chosen: Iterable[str]) -> list[LabelFile]:
    """Drops the lists that belong to other folds or variants than the chosen files."""
    families = {file.family for file in map(LabelFile.at, chosen) if file.role}
    served = {file.role for file in files if file.family in families}
    return [f for f in files if not f.role or f.role not in served or f.family in families]


def read_boxes(path: str) -> dict[str, list[Box]]:
    """Reads rows of an image's name and then numbers in fours, with or without class names."""
    boxes: dict[str, list[Box]] = {}
    for name, *rest in read_rows(path):
        numbers = [
            float(word) for word in " ".join(rest).split() if re.fullmatch(r"\d+\.?\d*", word)
        ]
        if numbers and len(numbers) % 4 == 0:
            boxes.setdefault(stem(name), []).extend(zip(*[iter(numbers)] * 4, strict=True))
    return boxes
