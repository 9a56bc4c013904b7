"""The one table that every layout of loose files becomes: path, label, split and group."""

from __future__ import annotations

import collections
import posixpath
import unicodedata
from collections.abc import Collection, Mapping

import numpy as np

from trainer import storage
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import decode_folder_name, in_label_order
from trainer.datasets.labels.image_names import stem
from trainer.datasets.labels.label_sets import all_members, members, renamed
from trainer.datasets.labels.labelling import BY_FOLDER
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.split import FileSplit
from trainer.datasets.split_names import split_role
from trainer.errors import LayoutError, abridge, printable
from trainer.records.pictures import SPLIT_CODES
from trainer.storage.text import csv_text, path_cell

TITLES = ("path", "label", "split", "group")
PictureTable = dict[str, SplitRows]
"""The rows of each split, by the split's name."""


def require_labels(split: SplitRows, name: str, images: ImageSet) -> SplitRows:
    """Drops the training images whose rows give no label, and refuses other unlabelled images."""
    if split.names and not any(split.labels):
        return _as_one_class(split, name)
    if "" not in split.labels:
        if split.folder_note and split.source == BY_FOLDER:
            images.notes.append(split.folder_note)
        return split
    missing = [number for number, label in enumerate(split.labels) if not label]
    if split.source == BY_FOLDER:
        raise LayoutError(
            f"{printable(storage.join(split.folder, split.names[missing[0]]))} has no label. Move "
            "every image into a folder named after its class."
        )
    path, with_rows = (
        next(iter(split.labels_by_source)),
        set().union(*split.labels_by_source.values()),
    )
    # A table above folders of images may well list only some of them.
    may_choose = split.role is None and all("/" in split.names[n] for n in missing)
    unexplained = [n for n in missing if name != "train" or not (may_choose or n in with_rows)]
    if unexplained and not (may_choose and with_rows.isdisjoint(missing)):
        names = (one if "/" in (one := split.names[n]) else stem(one) for n in unexplained)
        raise LayoutError(
            f"{path} has no label for {abridge(names)}. Give "
            "each a row with its class, or leave them out with Input.ignore_files."
        )
    images.notes.append(
        f"{len(missing):,} images have no label in {posixpath.basename(path)}, and are left out: "
        f"{abridge((split.names[n] for n in missing), 3)}. If a value such as -1 or None is a "
        "class, list the classes in a file and set Input.class_list."
    )
    return split.keep(list(map(bool, split.labels)))


def _as_one_class(split: SplitRows, name: str) -> SplitRows:
    """Labels a split that has no labels with its folder's name, if that can be a class."""
    only = posixpath.basename(posixpath.dirname(split.names[0]))
    if split.list_path:
        raise LayoutError(
            f"{split.list_path} has no labels. Give each row a class name after its path."
        )
    if not only or split_role(only) or only.lower() in ("images", "data", "img"):
        folder = posixpath.dirname(storage.join(split.folder, split.names[0]))
        raise LayoutError(
            f"The images in {folder} have no labels. Move them into class folders, or add "
            f"{'train' if name == 'train' else 'val'}_labels.csv there with a row for each: file "
            "name, class name. If a table is there, check that it has the files' names."
        )
    split.labels, split.source = [decode_folder_name(only)] * len(split.names), BY_FOLDER
    return split


def unify_spellings(table: PictureTable, apart: Collection[str], images: ImageSet) -> None:
    """Makes one class of names that differ only in Unicode form or letter case.

    `A` and `a` stay two, as do the names in `apart`.
    """

    def key(name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        return name if len(name) < 3 or name in apart else name.lower()

    uses = [collections.Counter[str]() for _ in table]
    for own, split in zip(uses, table.values(), strict=True):
        for label, count in collections.Counter(split.labels).items():
            own.update(dict.fromkeys(members(label), count))
    spellings = collections.defaultdict(list)
    for name in sorted({label for split in table.values() for label in all_members(split.labels)}):
        spellings[key(name)].append(name)
    replaced: dict[str, str] = {}
    for alike in (names for names in spellings.values() if len(names) > 1):
        usual = max(alike, key=lambda name: [own[name] for own in uses])
        replaced |= {name: usual for name in alike if name != usual}
    for split in table.values() if replaced else ():
        split.labels = [renamed(label, replaced) for label in split.labels]
    if cased := [
        f"{a} as {b}"
        for a, b in replaced.items()
        if len({unicodedata.normalize("NFC", n) for n in (a, b)}) > 1
    ]:
        images.notes.append(
            f"Names that differ only in letter case are one class: {abridge(cased)}. To keep them "
            "apart, list the classes in a file and set Input.class_list."
        )


def divide(images: ImageSet, sides: Mapping[str, np.ndarray]) -> None:
    """Divides the training split into new splits, each given by a mask over its images."""
    listed, whole = images.table["train"], images.splits["train"]
    parts = {name: listed.keep(kept.tolist()) for name, kept in sides.items()}
    images.table = parts | {name: one for name, one in images.table.items() if name not in parts}
    images.splits |= {name: whole.keep(kept) for name, kept in sides.items()}
    rows = images.identities["train"]
    for name, kept in sides.items():
        images.identities[name] = rows[kept]
        images.identities[name]["split"] = SPLIT_CODES[name]
    images.check_classes()


def fill(images: ImageSet, table: PictureTable, class_folders: Collection[str]) -> None:
    """Gives `images` the table's classes and splits. The test split is only counted."""
    used = {name: split for name, split in table.items() if name != "test"}
    images.table, images.test_images = table, len(table["test"].names) if "test" in table else 0
    images.labels_from = " and ".join(dict.fromkeys(split.source for split in used.values()))
    images.classes = in_label_order(set(class_folders).union(*(s.labels for s in used.values())))
    label_by_class = {name: label for label, name in enumerate(images.classes)}
    for name, split in used.items():
        labels = np.fromiter(map(label_by_class.__getitem__, split.labels), np.int32)
        images.splits[name] = FileSplit(split.folder, split.names, labels)
    images.check_classes()


def write(table: Mapping[str, SplitRows], path: str) -> None:
    """Writes the table as CSV.

    Images below the file's own folder get relative paths, so that both can move together.
    """
    home = storage.join(posixpath.dirname(path), "")

    def listed_path(folder: str, name: str) -> str:
        return storage.direct(storage.join(folder, name)).removeprefix(home)

    rows = (
        (
            path_cell(listed_path(split.folder, image)),
            label,
            "test" if split.role == "test" else name,
            split.groups.get(image, ""),
        )
        for name, split in table.items()
        for image, label in zip(split.names, split.labels, strict=True)
    )
    storage.store_for(path).write(path, csv_text(TITLES, rows).encode(errors="surrogateescape"))
