"""Finds which columns of a table hold the images, splits, groups and labels."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from trainer.config import Input
from trainer.datasets import listing, split_names
from trainer.datasets.labels.cells import (
    FALSE,
    SEVERAL_LABELS,
    TRUE,
    are_flags,
    distinct_labels,
    interpret_cells,
    is_true,
)
from trainer.datasets.labels.classes import are_numbers, fold_case
from trainer.datasets.labels.table import read_rows
from trainer.errors import LayoutError, UsageError, abridge, printable

_LABEL = re.compile(r"(label|class|target|category)(name|id|index)?|labels|tags|predictionstring")
_SPLIT = re.compile(r"split|set|subset|dataset|partition|isvalid")
_SPLIT_FLAG = re.compile(r"is(train|training|val|valid|validation|test)(image)?")
_ID = "(id|no|nr|num|number|code)"
GROUP = re.compile(rf"(group|patients?|subject|participant)({_ID}|name)?|(case|lesion){_ID}")
_IMAGE = re.compile(r"file(name|path)?|path|image(id)?|id|name")
_NUMBERS_IMAGES = re.compile(r"|.*(id|im|file|name|path|pic|photo|index|sample|number).*")
_MEASUREMENT = re.compile(r"|.*(width|height).*|(roi)?[xy](\d|min|max)|[whxy]")
_PREDICTION = re.compile(r".*(predict|guess).*|pred")
ONE_HOT = "one-hot"
_ROWS_TRIED, _MIN_ROWS_TO_JUDGE = 2000, 30
_FEWEST_NUMBERED_GROUPS, _FEWEST_NAMED_GROUPS = 5, 20


class Column(NamedTuple):
    number: int
    """The position from 1, or 0 for a column that is made of one-hot columns."""
    title: str | None
    cells: Sequence[str]

    def is_titled(self, pattern: re.Pattern[str]) -> bool:
        return (
            self.title is not None and pattern.fullmatch(_normalise_title(self.title)) is not None
        )

    @property
    def is_titled_label(self) -> bool:
        return self.is_titled(_LABEL)

    @property
    def name(self) -> str | int:
        """What a setting calls it."""
        return self.title or self.number


@dataclasses.dataclass
class Table:
    """A label file, with its image, split and group columns picked out."""

    path: str
    images: Sequence[str]
    splits: Sequence[str]
    """Each row's split. Like `groups`, it is empty if the table has no such column."""
    groups: Sequence[str]
    others: list[Column]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @classmethod
    def read(cls, path: str, is_known: Callable[[str], bool], options: Input) -> Table | None:
        """Reads a table, or returns None if no column names images.

        `is_known` tells whether a bare id belongs to an image.
        """
        rows = read_rows(path)
        if (at := _image_column(rows, is_known, options)) is None:
            return None
        names = (row[at] if len(row) > at else "" for row in rows)
        first = next(
            (n for n, one in enumerate(names) if listing.is_image(one) or is_known(one)), 0
        )
        header, rows = _header_and_rows(rows, first)
        rows = [row for row in rows if row != header]
        widths = collections.Counter(map(len, rows))
        width = len(header) or widths.most_common(1)[0][0]
        if not header and len(widths) > 1 and are_numbers(c for row in rows for c in row[at + 1 :]):
            width, rows = at + 2, [[*row[: at + 1], " ".join(row[at + 1 :])] for row in rows]
        if wide := next((row for row in rows if any(row[width:])), None):
            raise LayoutError(
                f"The row of {abridge(wide[:1])} in {path} has more cells than the others. Put "
                f"quotes around a name that holds the delimiter. {ignore_hint(path)}"
            )
        padded = itertools.zip_longest(*rows, [""] * width, fillvalue="")
        columns = [
            Column(n + 1, header[n] if header else None, c[:-1])
            for n, c in enumerate(padded)
            if n < width
        ]
        if at >= width:
            return None
        images = columns.pop(at)
        # A log's epochs, or any other count, may be the names of numbered images by chance.
        is_a_count = header and not images.is_titled(_NUMBERS_IMAGES) and are_numbers(images.cells)
        if is_a_count and not options.image_column:
            return None
        table = cls(path, images.cells, (), (), columns)
        free = [column for column in columns if not is_named(column, options.label_column)]
        for column in sorted(free, key=lambda column: not column.is_titled(_SPLIT)):
            if not table.splits and (roles := _parse_splits(column, path)):
                table.splits = roles
                columns.remove(column)
        if of_groups := table._group_column([c for c in free if c in columns], options):
            table.groups = of_groups.cells
            # Ids may still show that the folders are patients, and not classes.
            if options.group_column != "auto":
                columns.remove(of_groups)
        return table

    def _group_column(self, columns: list[Column], options: Input) -> Column | None:
        """Of nested ids, such as patients and their lesions, the widest serve."""
        if options.group_column != "auto":
            return next((c for c in columns if is_named(c, options.group_column)), None)
        titled = [column for column in columns if column.is_titled(GROUP) and any(column.cells)]
        of_ids = list(filter(_are_ids, titled))
        for column in of_ids:
            if all(_keeps_together(column.cells, other.cells) for other in of_ids):
                return column
        if of_ids:
            raise UsageError(
                f"In {self.path}, several columns may hold groups. To keep one's on one side of "
                f"the split, set {' or '.join(f'Input.group_column = {c.name!r}' for c in of_ids)}."
            )
        # Among other columns of 0 and 1, it is for the choice of the labels to decide.
        has_flags = bool(titled) and sum(are_flags(c.cells) for c in self.others) > 1
        for column in titled:
            if not (has_flags and are_flags(column.cells)):
                raise UsageError(
                    f"In {self.path}, the column {abridge([column.title])} has only "
                    f"{abridge(sorted(set(column.cells) - {''}))}. If it holds no ids of patients "
                    "or objects, set Input.group_column = None. To keep each of these on one side "
                    f"of the split, set Input.group_column = {column.name!r}."
                )
        return None

    def label_column(
        self, stated: Any, known: Collection[str], folders: Sequence[str | None]
    ) -> Column | None:
        """Returns the one column that can hold the labels, and refuses to choose among several.

        `folders` has each row's class folder, where that is likely to be its class.
        """
        if stated is None and len(self.others) == 1 and self.others[0].is_titled_label:
            return self.others[0]
        columns = _join_one_hot([column for column in self.others if any(column.cells)])
        titled = [column for column in columns if column.is_titled_label]
        if stated is not None:
            joined = [column for column in columns if not column.number]
            found = [column for column in (*self.others, *joined) if is_named(column, stated)]
            if len(found) != 1 and (found or titled or len(columns) > 1):
                raise self.ambiguity(f"Input.label_column = {stated!r} is not one of them", columns)
            return found[0] if found else None
        columns = self._possible_labels(columns, known, has_folders=any(folders) and not titled)
        if any(folders) and not titled and (of_folders := _like_folders(columns, known, folders)):
            return of_folders
        if any(folders) and not titled:
            columns = [c for c in columns if _repeats(c) or _are_classes(c, known)]
        of_classes = [column for column in columns if _are_classes(column, known)]
        return self._only_reading(titled or of_classes or columns, of_classes)

    def _possible_labels(
        self, columns: list[Column], known: Collection[str], has_folders: bool
    ) -> list[Column]:
        """Leaves out a column for what it holds, and for its title only if that agrees."""
        nested = [
            column for column in columns if any(cell.startswith("[{") for cell in column.cells)
        ]
        if nested and not (has_folders or any(column.is_titled_label for column in columns)):
            raise UsageError(
                f"{self.path} keeps its labels nested in {abridge([nested[0].name])}, which is not "
                "read here. Export it as CSV, or write a table of path and label, and put that in "
                "its place."
            )

        # Without an x, y is what many programs call the label.
        by_title = {_normalise_title(column.title or ""): column for column in columns}
        lone_y = None if "x" in by_title else by_title.get("y")

        def is_something_else(column: Column) -> bool:
            are_figures = all(re.fullmatch(r"[-+.\de]*", cell) for cell in set(column.cells))
            return (
                column in nested
                or column.cells is self.groups
                or (column.is_titled(_MEASUREMENT) and are_figures and column is not lone_y)
                or (column.is_titled(_PREDICTION) and has_folders)
            )

        columns = [column for column in columns if not is_something_else(column)]
        if len(self.images) < _MIN_ROWS_TO_JUDGE:
            return columns
        # Ids, captions and measurements seldom repeat.
        return [c for c in columns if _repeats(c) or _are_classes(c, known)] or columns

    def _only_reading(self, fitting: list[Column], of_classes: list[Column]) -> Column | None:
        """Columns that sort the pictures alike are one reading, which is taken in its words."""
        if not fitting:
            return None
        alike = [c for c in (*fitting, *of_classes) if _are_equivalent(fitting[0].cells, c.cells)]
        words = [c for c in alike if not are_numbers(distinct_labels(c.cells) - {""})]
        are_one = all(column in alike for column in fitting)
        if are_one and (words or len({tuple(column.cells) for column in fitting}) == 1):
            return (words or fitting)[0]
        if all(are_flags(column.cells) for column in fitting):
            raise self.ambiguity(SEVERAL_LABELS, fitting)
        odd = [cell for column in fitting for cell in column.cells if not are_flags([cell])]
        if len(fitting) > 2 and len(odd) <= len(fitting) < len(self.images):
            raise self.ambiguity(f"they would be one-hot but for {abridge(odd, 3)}", fitting)
        fitting = sorted(fitting, key=lambda column: not _repeats(column))
        raise self.ambiguity("it is unclear which holds the labels", fitting)

    def ambiguity(self, cause: str, columns: Sequence[Column]) -> UsageError:
        settings = " or ".join(f"Input.label_column = {column.name!r}" for column in columns[:8])
        return UsageError(
            f"{self.path} has the columns {abridge((c.name for c in columns), 20)}, and {cause}. "
            f"To choose one, set {settings}. {ignore_hint(self.path)}"
        )


def _are_ids(column: Column) -> bool:
    title, values = _normalise_title(column.title or ""), set(column.cells) - {""}
    are_numbered = title.startswith("patient") or all(re.search(r"\d", one) for one in values)
    fewest = _FEWEST_NUMBERED_GROUPS if are_numbered else _FEWEST_NAMED_GROUPS
    return title.endswith("id") or len(values) >= fewest


def _keeps_together(groups: Sequence[str], others: Sequence[str]) -> bool:
    """Whether each of the other groups lies within one of these."""
    ids = interpret_cells(others)
    pairs = {(own, other) for own, other in zip(groups, others, strict=True) if ids[other]}
    return len(pairs) == len({other for _, other in pairs})


def _like_folders(
    columns: list[Column], known: Collection[str], folders: Sequence[str | None]
) -> Column | None:
    """The column that repeats the folders, or else one that would sort them into fewer classes."""
    # With one image to a folder, any column of distinct cells would seem to agree.
    is_informative = len(columns) == 1 or len(set(folders)) < len(folders)
    telling = (column for column in columns if is_informative or _are_classes(column, known))
    same = next((column for column in telling if _are_equivalent(column.cells, folders)), None)
    coarser = (c for c in columns if _repeats(c) and _is_coarser(c.cells, folders))
    return same and next(coarser, same)


def ignore_hint(*paths: str) -> str:
    names = [path.rpartition("/")[2] for path in paths]
    return f"To read the data without {abridge(names)}, set Input.ignore_files = {names!r}."


def _normalise_title(title: str) -> str:
    return re.sub(r"[\W_]", "", fold_case(title))


def is_named(column: Column, stated: Any) -> bool:
    """Whether a setting names it, by its title or position, alone or in a list."""
    names = stated if isinstance(stated, tuple) else [] if stated is None else [stated]
    return any(
        n == column.number or fold_case(str(n)) == fold_case(column.title or "") for n in names
    )


def _image_column(
    rows: list[list[str]], is_known: Callable[[str], bool], options: Input
) -> int | None:
    """Returns the index of the column that names the images.

    File names beat bare ids, which a column of row numbers can match by chance.
    """
    columns = list(itertools.zip_longest(*rows[:_ROWS_TRIED], fillvalue=""))
    if (stated := options.image_column) is not None:
        numbered = enumerate(columns)
        named = (n for n, c in numbered for t in c[:20] if is_named(Column(n + 1, t, ()), stated))
        return next(named, None)
    # A lone column of numbers is one of labels.
    if len(columns) == 1 and are_numbers(columns[0][1:]):
        return None
    with_suffix = [sum(map(listing.is_image, column)) for column in columns]
    named_files = [
        n for n, count in enumerate(with_suffix) if count >= len(columns[n]) / 2 - 2 and count
    ]
    if len(named_files) == 1:
        return named_files[0]
    found = {n: sum(map(is_known, set(columns[n]))) for n in named_files or range(len(columns))}
    best = max(found, key=found.__getitem__, default=None)
    rows_each = 20 if options.multi_label else 4
    is_unique = best is not None and len(set(columns[best])) > len(columns[best]) / rows_each
    return best if named_files or (is_unique and found[best or 0]) else None


def _header_and_rows(table: list[list[str]], first: int) -> tuple[list[str], list[list[str]]]:
    """Separates the header from the rows.

    Above `first`, the first row of a known image, there may be captions, the header, and rows of
    missing images.
    """
    full = [n for n in range(first) if sum(map(bool, table[n])) >= min(len(table[first]), 2)]
    titles = [map(_normalise_title, table[n]) for n in full]
    titled = [n for n, own in zip(full, titles, strict=True) if any(map(_is_usual_title, own))]
    if not full:
        return [], table[first:]
    at = titled[-1] if titled else full[0]
    below = {cell for row in table[at + 1 :] for cell in row}
    if not titled and any(cell in below or cell.isdigit() for cell in table[at] if cell):
        return [], table[at:]
    return table[at], table[at + 1 :]


def _is_usual_title(title: str) -> bool:
    return bool(_IMAGE.fullmatch(title) or _LABEL.fullmatch(title))


def _parse_splits(column: Column, path: str) -> list[str]:
    """Returns each row's split, or an empty list if this is not a column of splits."""
    title, distinct = _normalise_title(column.title or ""), set(column.cells) - {""}
    is_titled = column.is_titled(_SPLIT)
    if len(distinct) > len(column.cells) / 2 + 3:
        return []
    roles = {cell: (name := split_names.parse_name(cell)) and name.role for cell in distinct}
    if flag := _SPLIT_FLAG.fullmatch(title):
        yes = split_names.split_role(flag[1])
        no = "validation" if yes == "train" else "train"
        said = {cell: label.lower() for cell, label in interpret_cells(distinct).items()}
        roles = {c: yes if s in TRUE else no if s in FALSE else None for c, s in said.items()}
    elif not is_titled:  # One of its cells may be a class, such as train or test tube.
        named = {cell: name.role for name, cell in split_names.find_split_folders(distinct).items()}
        plain = {cell: role for cell in distinct if (role := split_names.split_role(cell))}
        roles = dict(named | plain)
        has_sides = "train" in roles.values() and len(set(roles.values())) > 1
        if len(distinct - set(roles)) > (has_sides and not column.is_titled_label):
            return []
    if title in ("split", "partition") and distinct and are_numbers(distinct):
        raise UsageError(
            f"{path} gives its splits as numbers, which do not say which is for training. Write "
            f"train, val and test in the column {printable(column.title or '')}. "
            + ignore_hint(path)
        )
    if not any(roles.values()):
        return []
    return [roles.get(cell) or cell or "no split" for cell in column.cells]


def _join_one_hot(columns: list[Column]) -> list[Column]:
    """Replaces one-hot columns, if there are any, with one column of their titles."""
    flags = [column for column in columns if column.title and are_flags(column.cells)]
    rows = zip(*(column.cells for column in flags), strict=True)
    marked = [
        [c.title or "" for c, cell in zip(flags, row, strict=True) if is_true(cell)] for row in rows
    ]
    counts = collections.Counter(map(len, marked))
    # Two unrelated flags seldom leave no row with both, or with neither.
    if len(flags) < 2 or max(counts) > 1 or counts[0] > (len(marked) / 10 if flags[2:] else 0):
        return columns
    joined = Column(0, ONE_HOT, [own[0] if own else "" for own in marked])
    return [joined, *(column for column in columns if column not in flags)]


def _are_equivalent(one: Sequence[str | None], other: Sequence[str | None]) -> bool:
    """Whether the values of two columns correspond one to one."""
    pairs = {pair for pair in zip(one, other, strict=True) if None not in pair}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _is_coarser(one: Sequence[str | None], other: Sequence[str | None]) -> bool:
    """Whether `one` merges the values of `other` into fewer classes."""
    return len(set(zip(one, other, strict=True))) == len(set(other)) > len(set(one))


def _repeats(column: Column) -> bool:
    return 1 < len(set(column.cells)) <= len(column.cells) / 2


def _are_classes(column: Column, known: Collection[str]) -> bool:
    names, labels = (
        set(map(fold_case, known)),
        set(map(fold_case, distinct_labels(column.cells))) - {""},
    )
    return all(label in names or re.fullmatch(r"n\d{8}", label) for label in labels)
