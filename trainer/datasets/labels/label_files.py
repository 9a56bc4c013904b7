"""Reads the labels of a flat validation folder from whatever file gives them."""

from __future__ import annotations

import csv
import logging
import posixpath
import re
import unicodedata
from collections.abc import Sequence

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.labels import devkit
from trainer.datasets.labels.classes import are_numbers, imagenet_classes, imagenet_names
from trainer.errors import UsageError, some_of
from trainer.storage.shipped import DATA_DIR
from trainer.storage.text import read_text

log = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
"""xmin, ymin, xmax, ymax, in pixels."""

_LABEL_FILE = re.compile(
    r"(loc_val_solution|val_annotations|val_map|synset_labels|.*val\w*_labels"
    r"|val|valid|validation|labels)\.(csv|tsv|txt)"
)
_LIKELY_FILE = re.compile(r"(?!.*(train|test|pred|submission)).*(val|label).*\.(csv|tsv|txt)")
_STANDARD_NAME = re.compile(r"ilsvrc2012_val_(\d{8})")
_WNID = re.compile(r"n\d{8}", re.IGNORECASE)


def _folded(text: str) -> str:
    """Whatever the letter case, and however macOS or a keyboard composed the accents."""
    return unicodedata.normalize("NFC", text).lower()


def stem(name: str) -> str:
    """What identifies an image in a label file: no folder, extension or letter case."""
    base = _folded(posixpath.basename(name.replace("\\", "/")))
    return base.rpartition(".")[0] if listing.is_image(base) else base


def validation_classes(
    names: Sequence[str],
    places: Sequence[str],
    known: Sequence[str],
    label_base: int | None,
    notes: list[str],
) -> list[str]:
    """The class of each image. `places` are the folders to look in, the images' own first."""
    stems = list(map(stem, names))
    answers = {
        path: _resolve(path, _labels_in(path, stems, known, notes), known, label_base)
        for path in _label_files(places, known, set(stems))
    }
    if kit := devkit.find(places):
        answers[kit] = _by_position(kit, devkit.validation_ids(kit), stems)
    if not answers:
        if not all(map(_STANDARD_NAME.fullmatch, stems)):
            raise UsageError(
                f"The images in {places[0]} have no labels. Move them into class folders, or add "
                "val_labels.csv there with a row for each: file name, class name."
            )
        log.info("Found no devkit or label file; using ImageNet's standard validation labels.")
        classes = imagenet_classes()
        labels = (DATA_DIR / "imagenet_validation_labels.txt").read_text().split()
        return _by_position("ImageNet's standard list", [classes[int(n)] for n in labels], stems)

    (first_path, first), *others = answers.items()
    for path, other in others:
        if differing := [n for n, a, b in zip(names, first, other, strict=True) if a != b]:
            raise UsageError(
                f"{first_path} and {path} give different labels to {some_of(differing, 3)}. "
                "Remove the one that is wrong."
            )
    return first


def _label_files(places: Sequence[str], known: Sequence[str], stems: set[str]) -> list[str]:
    """Those with a usual name, or else any likely file whose rows name the images."""
    files = {
        storage.join(place, entry.name): entry.name.lower()
        for place in places
        for entry in listing.visible(place)
        if not entry.is_dir
    }
    paths = [path for path, name in files.items() if _LABEL_FILE.fullmatch(name)] or [
        path
        for path, name in files.items()
        if _LIKELY_FILE.fullmatch(name) and _image_column(rows_of(path), stems) is not None
    ]

    def lists_classes(path: str) -> bool:
        """A labels.txt is as often a list of the classes as of the images' labels."""
        if not path.lower().endswith("/labels.txt"):
            return False
        first_words = [row[0].split()[0] for row in rows_of(path)]
        return set(first_words) in (set(known), set(imagenet_classes()))

    return [path for path in paths if not lists_classes(path)]


def rows_of(path: str) -> list[list[str]]:
    """The cells of each line that has any, whichever separator the line uses."""
    rows = []
    for line in read_text(path).split("\n"):
        if len(line) > csv.field_size_limit():
            raise UsageError(f"{path} has a line too long for a label file. Correct or remove it.")
        separator = next((mark for mark in "\t;|," if mark in line), None)
        if separator:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            # A file name may hold spaces, so cut after its extension.
            cut = re.match(r"\s*(.+?\.[a-z]{3,4})\s+(\S.*)", line, re.IGNORECASE)
            cells = list(cut.groups()) if cut else line.split(None, 1)
        if cells := [text for cell in cells if (text := cell.strip().strip("\"'"))]:
            rows.append(cells)
    return rows


def _image_column(rows: list[list[str]], stems: set[str]) -> int | None:
    """The column that names the most images, if any does."""
    width = max(map(len, rows), default=0)
    named = [len({stem(r[c]) for r in rows if len(r) > max(c, 1)} & stems) for c in range(width)]
    return named.index(max(named)) if any(named) else None


def _label(cell: str) -> str:
    return cell.split()[0] if _WNID.match(cell) else cell  # Kaggle's boxes follow in the cell.


def _label_column(
    path: str, rows: list[list[str]], header: list[str], image_column: int, class_names: set[str]
) -> int:
    others = [column for column in range(min(map(len, rows))) if column != image_column]
    values = {column: tuple(_folded(_label(row[column])) for row in rows) for column in others}
    of_names = [
        column
        for column in others
        if all(value in class_names or _WNID.fullmatch(value) for value in values[column])
    ]
    fitting = of_names or others
    if len({values[column] for column in fitting}) > 1:
        titles = dict(enumerate(map(_folded, header)))
        fitting = [column for column in fitting if titles.get(column) in ("label", "class")]
    if len({values[column] for column in fitting}) != 1:
        raise UsageError(
            f"Cannot tell which column of {path} holds the labels. Title that one `label`, or keep "
            "just two columns: file name, class name."
        )
    return fitting[0]


def _labels_in(path: str, stems: list[str], known: Sequence[str], notes: list[str]) -> list[str]:
    rows, wanted, class_names = rows_of(path), set(stems), set(map(_folded, known))
    column = _image_column(rows, wanted)
    if column is None:
        words = (" ".join(row) for row in rows)
        labels = [
            w for w in words if _WNID.fullmatch(w) or w.isdigit() or _folded(w) in class_names
        ]
        return _by_position(path, labels, stems)
    if len(wanted) < len(stems):
        raise UsageError(
            f"Some images that {path} labels differ only in extension or letter case, so its rows "
            "cannot tell them apart. Rename them."
        )

    rows = [row for row in rows if len(row) > max(column, 1)]
    ours = [row for row in rows if stem(row[column]) in wanted]
    before = rows[: rows.index(ours[0])]
    header = next((row for row in reversed(before) if not _names_an_image(row[column])), [])
    label_column, found = _label_column(path, ours, header, column, class_names), dict[str, str]()
    for row in ours:
        image, label = stem(row[column]), _label(row[label_column])
        if _folded(found.setdefault(image, label)) != _folded(label):
            raise UsageError(
                f"{path} labels {row[column]} as both {found[image]} and {label}. Keep one row."
            )
    if missing := [image for image in stems if image not in found]:
        raise UsageError(f"{path} has no label for {some_of(missing)}. Add a row for each.")
    listed = (row[column] for row in rows if _names_an_image(row[column]))
    if absent := [name for name in listed if stem(name) not in wanted]:
        notes.append(
            f"{posixpath.basename(path)} lists {len(absent):,} images that are not in the "
            f"validation split: {some_of(absent, 3)}."
        )
    return [found[image] for image in stems]


def _names_an_image(cell: str) -> bool:
    return listing.is_image(cell) or bool(_STANDARD_NAME.fullmatch(stem(cell)))


def _by_position(source: str, labels: list[str], stems: list[str]) -> list[str]:
    """For a list of one label a line, in the order of the images' names."""
    numbers = [int(match[1]) for image in stems if (match := _STANDARD_NAME.fullmatch(image))]
    if len(numbers) == len(stems) and 0 < min(numbers) <= max(numbers) <= len(labels):
        return [labels[number - 1] for number in numbers]
    if len(labels) != len(stems):
        raise UsageError(
            f"{source} has {len(labels):,} labels for {len(stems):,} images, and names none of "
            "them. Give each image a row: file name, class name."
        )
    by_number = sorted(stems, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    if by_number != sorted(stems):
        raise UsageError(
            f"{source} names no images, and their order is not plain: 10 may come before 2 or "
            "after it. Give each image a row: file name, class name."
        )
    in_name_order = dict(zip(sorted(stems), labels, strict=True))
    return [in_name_order[image] for image in stems]


def _resolve(path: str, labels: list[str], known: Sequence[str], base: int | None) -> list[str]:
    """Labels as class names, spelt as the training split spells them."""
    if not are_numbers(labels) or (known and set(labels) <= set(known)):
        spelling = {_folded(name): name for name in (*imagenet_classes(), *known)}
        return [x if x in known else spelling.get(_folded(x), x) for x in labels]
    numbers = list(map(int, labels))
    if base is None and min(numbers) > 0:
        raise UsageError(
            f"The labels in {path} are numbers from {min(numbers)} to {max(numbers)}, which may "
            "count from 0, count from 1 or be devkit ids. Write class names instead, or set "
            "Input.label_base if they are places in the sorted list of classes."
        )
    numbers = [number - (base or 0) for number in numbers]
    of_imagenet = all(name in imagenet_names() for name in known)
    classes = imagenet_classes() if of_imagenet and max(numbers) >= len(known) else known
    if min(numbers) < 0 or max(numbers) >= len(classes):
        raise UsageError(
            f"{path} has labels out of range for {len(classes):,} classes counted from "
            f"{base or 0}. Correct Input.label_base, or write class names instead."
        )
    return [classes[number] for number in numbers]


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
