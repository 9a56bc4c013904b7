"""Finds in a table the column that names the images, and that which labels them."""

from __future__ import annotations

import collections
import itertools
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trainer.config import Input
from trainer.datasets import listing, split_names
from trainer.datasets.labels.classes import are_numbers, folded
from trainer.errors import LayoutError, some_of

_LABEL_TITLES = {"label", "labels", "class", "classname", "labelname", "target", "predictionstring"}
_SPLIT_TITLES = {"split", "set", "subset", "dataset", "partition", "isvalid"}
_TITLES = {"file", "filename", "path", "filepath", "image", "imageid", "id", "name", *_LABEL_TITLES}
_IS_VALID = {"true": "validation", "1": "validation", "false": "train", "0": "train"}
_WITH_BOXES = re.compile(r"(n\d{8})( \d+){4}( .*)?", re.IGNORECASE)
_ROWS_TRIED = 2000


def stem(name: str) -> str:
    """An image's name with no folder, extension or letter case."""
    base = folded(name.replace("\\", "/").rpartition("/")[2])
    return base.rpartition(".")[0] if listing.is_image(base) else base


class ImageNames:
    """Finds images by what a table calls them. Whatever folders both name must be the same."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._by_stem: dict[str, list[int]] = collections.defaultdict(list)
        for number, path in enumerate(paths):
            self._by_stem[stem(path)].append(number)

    def with_stem(self, cell: str) -> list[int]:
        return self._by_stem.get(stem(cell), [])

    def find(self, cell: str) -> list[int]:
        *folders, name = _parts(cell)
        found = [
            number
            for number in self.with_stem(cell)
            if all(map(_same, reversed(folders), reversed(self.paths[number].split("/")[:-1])))
        ]
        for is_nearer in (
            lambda path: path.count("/") >= len(folders),
            lambda path: folded(posixpath.basename(path)) == folded(name),
            lambda path: f"/{path}".endswith("/".join(["", *folders, name])),
        ):
            if len(found) > 1:
                found = [number for number in found if is_nearer(self.paths[number])] or found
        return found


def _same(one: str, other: str) -> bool:
    return one == other or folded(one) == folded(other)


def _parts(cell: str) -> list[str]:
    return [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".", "..")] or [
        ""
    ]


class Row(NamedTuple):
    image: str
    label: str | None
    """None if the table has no column for it."""
    role: str | None
    """Its split, if the table has a column for that."""


def labelled_rows(
    path: str, table: list[list[str]], images: ImageNames, options: Input, known: Collection[str]
) -> list[Row]:
    """None at all if the table names no image."""
    column = _stated(path, table, options.image_column, "Input.image_column")
    column = _image_column(table, images) if column is None else column
    if column is None:
        return []

    def is_data(row: list[str]) -> bool:
        return len(row) > column and (
            listing.is_image(row[column]) or bool(images.with_stem(row[column]))
        )

    header, rows = _header_and_rows(table, next((n for n, r in enumerate(table) if is_data(r)), 0))
    rows = [row for row in rows if row != header]
    width = len(header) or collections.Counter(map(len, rows)).most_common(1)[0][0]
    if wide := next((row for row in rows if any(row[width:])), None):
        raise LayoutError(
            f"The row of {some_of(wide[:1])} in {path} has more cells than the others. Put quotes "
            "around a name that holds the delimiter."
        )
    columns = list(itertools.zip_longest(*rows, [""] * width, fillvalue=""))[:width]
    values = {number: cells[:-1] for number, cells in enumerate(columns)}
    if column not in values:
        return []
    names, titles = values.pop(column), dict(enumerate(map(_title, header)))
    roles = _roles(values, titles) or [None] * len(rows)
    chosen = _stated(path, table, options.label_column, "Input.label_column")
    if chosen is None:
        chosen = _label_column(path, values, titles, known)
    elif chosen not in values:
        raise LayoutError(f"Input.label_column is no column of labels in {path}.")
    labels = [None] * len(rows) if chosen is None else list(map(_label, values[chosen]))
    return list(map(Row, names, labels, roles))


def _title(cell: str) -> str:
    return re.sub(r"[\W_]", "", folded(cell))


def _label(cell: str) -> str:
    if with_boxes := _WITH_BOXES.fullmatch(cell):  # As in Kaggle's files.
        return with_boxes[1]
    return (
        cell[:-2] if re.fullmatch(r"\d+\.0", cell) else cell
    )  # pandas writes 3 so beside a blank.


def _stated(path: str, table: list[list[str]], column: str | int | None, key: str) -> int | None:
    if not isinstance(column, str):
        return None if column is None else column - 1
    for row in table[:20]:
        if folded(column) in (titles := list(map(folded, row))):
            return titles.index(folded(column))
    first = max(table[:3], key=len, default=[])
    raise LayoutError(f"{key} = {column!r}, but the columns of {path} are {some_of(first, 20)}.")


def _image_column(table: list[list[str]], images: ImageNames) -> int | None:
    """File names beat bare ids, which a column of row numbers can match by chance."""

    def fit(cells: Sequence[str]) -> tuple[bool, int]:
        found = {cell for cell in cells if images.with_stem(cell)}
        return sum(map(listing.is_image, cells[:_ROWS_TRIED])) >= min(
            len(cells), _ROWS_TRIED
        ) / 2, len(found)

    fits = list(map(fit, itertools.zip_longest(*table, fillvalue="")))
    # A lone column of numbers is one of labels.
    if len(fits) == 1 and are_numbers(row[0] for row in table[1:]):
        return None
    return fits.index(max(fits)) if any(map(any, fits)) else None


def _header_and_rows(table: list[list[str]], first: int) -> tuple[list[str], list[list[str]]]:
    """Above the first row of a known image lie titles, the header, and rows of missing images."""
    full = [n for n in range(first) if sum(map(bool, table[n])) >= min(len(table[first]), 2)]
    titled = [n for n in full if _TITLES & set(map(_title, table[n]))]
    if not full:
        return [], table[first:]
    at = titled[-1] if titled else full[0]
    below = {cell for row in table[at + 1 :] for cell in row}
    if not titled and any(cell in below or cell.isdigit() for cell in table[at] if cell):
        return [], table[at:]
    return table[at], table[at + 1 :]


def _roles(values: dict[int, tuple[str, ...]], titles: dict[int, str]) -> Sequence[str | None]:
    """Takes the column of splits out of `values`."""
    for number, cells in values.items():
        if titles.get(number) in _SPLIT_TITLES:
            role_of = _IS_VALID.get if titles[number] == "isvalid" else split_names.role_of
            roles = {cell: role_of(cell.lower()) for cell in set(cells)}
            if any(roles.values()):
                return [roles[cell] or cell or "no split" for cell in values.pop(number)]
    return []


def _label_column(
    path: str, values: dict[int, tuple[str, ...]], titles: dict[int, str], known: Collection[str]
) -> int | None:
    def alike(one: int, other: int) -> bool:
        pairs = set(zip(values[one], values[other], strict=True))
        return len(pairs) == len(set(values[one])) == len(set(values[other]))

    def holds_classes(number: int) -> bool:
        labels = {folded(_label(cell)) for cell in set(values[number]) if cell}
        return all(label in names or re.fullmatch(r"n\d{8}", label) for label in labels)

    names = set(map(folded, known))
    titled = [number for number in values if titles.get(number) in _LABEL_TITLES]
    # A column with no title among titled ones is a row number.
    filled = [number for number, cells in values.items() if any(cells) and titles.get(number) != ""]
    filled = [n for n in filled if n in titled or not re.search("pred|guess", titles.get(n, ""))]
    of_classes = [number for number in filled if holds_classes(number)]
    fitting = titled or of_classes or filled
    if not fitting:
        return None
    if all(alike(fitting[0], number) for number in fitting):
        words = [
            n
            for n in (*of_classes, *fitting)
            if alike(fitting[0], n) and not are_numbers(map(_label, values[n]))
        ]
        if fitting is titled and fitting[0] in words:
            return fitting[0]
        if words or len({values[number] for number in fitting}) == 1:
            return (words or fitting)[0]
    raise LayoutError(
        f"Cannot tell which column of {path} holds the labels. Title that one `label`, or keep "
        "just two columns: file name, class name."
    )
