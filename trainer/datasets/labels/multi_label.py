"""Reads a table's sets of labels: separated or listed in a cell, or from several columns."""

from __future__ import annotations

import ast
import collections
import contextlib
import json
import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from trainer.datasets.labels.cells import FALSE, TRUE, are_flags, interpret_cells
from trainer.datasets.labels.columns import GROUP, ONE_HOT, Column, Table, is_named
from trainer.datasets.labels.label_sets import LabelSet
from trainer.errors import UsageError, abridge, printable

_NUMBERED = re.compile(r"(label|class|tag|category)\d+")
_FOLD = re.compile(r"k?fold(id)?")
_VERDICT = re.compile(r"confidence|(is)?present|presence|value|answer|positive")
_NO_FRACTION = re.compile(r"(?<=\d)([.,]0+)?(e[-+]?0+)?$")
_BRACKETED = re.compile(r"\[.*]|\{.*}|\((['\"].*|[\d\s,]*)\)", re.DOTALL)
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'""")
_SEPARATORS = "\n;|,"
_NAME_THE_CLASSES = "If it is one name, list the classes in a file and set Input.class_list."


def read_label_sets(
    table: Table, stated: Any, known: Collection[str], notes: list[str]
) -> Column | None:
    """Returns each row's `LabelSet`, or "" where it is unlabelled, if the table has labels.

    The `known` names are labels whatever they look like.
    """
    columns = [c for c in table.others if any(c.cells) and c.cells is not table.groups]
    # Folds count from 0 too, and go further.
    flags = [
        c for c in columns if _is_mostly_flags(c) and (are_flags(c.cells) or not c.is_titled(_FOLD))
    ]
    if isinstance(stated, tuple):
        if len(chosen := [c for c in table.others if is_named(c, stated)]) != len(stated):
            raise table.ambiguity(f"not all of {abridge(stated)} are among them", table.others)
        return Column(0, ONE_HOT, _from_flags(table, chosen, notes))
    has_titled = any(c.is_titled_label and c not in flags for c in columns)
    if stated == ONE_HOT or not (stated or has_titled):
        numbered = [column for column in columns if column.is_titled(_NUMBERED)]
        if len(numbered) > 1 and not all(map(_is_mostly_flags, numbered)):
            rows = zip(*(column.cells for column in numbered), strict=True)
            meaning = interpret_cells({cell for c in numbered for cell in c.cells}, known)
            sets = [LabelSet.of(filter(None, map(meaning.get, row))) for row in rows]
            return Column(0, numbered[0].title, sets)
        if len(flags) > 1 or (
            flags and flags == columns and flags[0].title and not flags[0].is_titled_label
        ):
            if not stated:
                _check_no_rival(table, flags, [column for column in columns if column not in flags])
            return Column(0, ONE_HOT, _from_flags(table, flags, notes))
    if (column := table.label_column(stated, known, [])) is None:
        return None
    if stated and column.title and not column.is_titled_label and _is_mostly_flags(column):
        return column._replace(cells=_from_flags(table, [column], notes))
    _check_no_denials(table, columns)
    return column._replace(cells=_from_cells(table, column.cells, known, notes))


def check_no_flags(path: str, lists: Collection[Sequence[object]]) -> None:
    """Refuses lists with a 0 or 1 for each label, which would pass for the labels 0 and 1."""
    items = {str(item).removesuffix(".0").lower() for own in lists for item in own}
    are_flags = items <= {"0", "1", "true", "false"} and len(set(map(len, lists))) == 1
    if are_flags and any(len(set(own)) < len(own) for own in lists):
        raise UsageError(
            f"{path} lists a 0 or a 1 for each label, and not the labels themselves. List only "
            "the names or numbers of those that a picture has."
        )


def _check_no_rival(table: Table, flags: list[Column], others: list[Column]) -> None:
    """Refuses columns of 0 and 1 that need not all be labels, or need not be the labels at all."""
    for column in flags:
        if column.is_titled_label or column.is_titled(GROUP) or column.is_titled(_FOLD):
            rest = [other.name for other in flags if other is not column]
            raise UsageError(
                f"In {table.path}, {abridge([column.name])} may be a label like the other columns "
                f"of 0 and 1, or what its title says. If it is a label, set Input.label_column = "
                f"{ONE_HOT!r}. Otherwise set Input.label_column = "
                f"{column.name if column.is_titled_label else rest!r}."
            )
    for column in others:
        cells = set(column.cells)
        parts = [part for cell in cells for part in re.findall(r"[^\W\d][^;|,\]'\"]*", cell)]
        has_sets = any(re.search(r"[;|,]", cell) for cell in cells)
        if has_sets and 0 < len(set(parts)) <= 0.6 * len(parts):
            raise UsageError(
                f"In {table.path}, the labels may be in {abridge([column.name])} "
                "or in the columns of 0 and 1. Set Input.label_column = "
                f"{column.name!r}, or to {ONE_HOT!r}."
            )


def _check_no_denials(table: Table, columns: list[Column]) -> None:
    """Some tables, as Open Images' do, have rows for labels that a picture does not have."""
    for column in columns:
        said = set(_flags(column).values())
        if column.is_titled(_VERDICT) and said <= TRUE | FALSE and said & (FALSE - {""}):
            raise UsageError(
                f"In {table.path}, the column {abridge([column.title])} seems to say that some "
                "rows' labels are absent. Remove those rows, or the column if it does not."
            )


def _flags(column: Column) -> dict[str, str]:
    """Returns each distinct cell in lower case, with whole numbers spelt plainly."""
    return {cell: _NO_FRACTION.sub("", cell.lower()) for cell in set(column.cells)}


def _is_mostly_flags(column: Column) -> bool:
    """A column with a few odd cells counts, so that its label is refused and not lost."""
    flags = _flags(column)
    odd = {flag for flag in flags.values() if flag not in TRUE | FALSE | {"-1"}}
    filled = [flags[cell] for cell in column.cells if cell]
    return 2 * sum(flag in odd for flag in filled) < len(filled)


def _from_flags(table: Table, columns: list[Column], notes: list[str]) -> list[str]:
    titles = [column.title or "" for column in columns]
    if "" in titles or len(set(titles)) < len(titles):
        raise UsageError(
            f"{table.path} has columns of 0 and 1 that lack a title of their own. Name each "
            "column's label in a first row."
        )
    flags = list(map(_flags, columns))
    # Beside 1 alone, -1 means no. Beside 0 or a blank, it means that nobody knows.
    false = FALSE if any(set(own.values()) & FALSE for own in flags) else {"-1"}
    for column, own in zip(columns, flags, strict=True):
        if odd := sorted(cell for cell, flag in own.items() if flag not in TRUE | false):
            raise UsageError(
                f"In {table.path}, the column {abridge([column.title])} says neither yes nor no of "
                f"{printable(table.images[column.cells.index(odd[0])])}: {printable(odd[0])}. "
                "Write 1 or 0, or remove the row. If the column is no label, remove that."
            )
    if unused := [t for t, own in zip(titles, flags, strict=True) if not set(own.values()) & TRUE]:
        notes.append(f"No picture in {table.name} has the label {abridge(unused)}.")
    return [
        LabelSet.of(t for t, own, cell in zip(titles, flags, row, strict=True) if own[cell] in TRUE)
        for row in zip(*(column.cells for column in columns), strict=True)
    ]


def _from_cells(
    table: Table, cells: Sequence[str], known: Collection[str], notes: list[str]
) -> list[str]:
    distinct = set(cells)
    missing = {cell for cell, label in interpret_cells(distinct, known).items() if not label}
    missing -= {"", "[]"}
    whole = {cell: [cell] for cell in distinct if cell in known}
    lists = {c: _items(c) for c in distinct - set(whole) if _BRACKETED.fullmatch(c)}
    plain = distinct - missing - set(lists) - set(whole) - {""}
    has_repeats = len(set(zip(table.images, cells, strict=True))) > len(set(table.images))
    alone = {*known, *(label for own in lists.values() for label in own)}
    separator = _choose_separator(plain, alone, has_repeats)
    parts = {cell: _split(cell, separator) if separator else [cell] for cell in plain}
    check_no_flags(table.path, [*parts.values(), *lists.values()])
    labels = {label for own in parts.values() for label in own}
    _check_one_separator(table.path, labels - set(known), labels | alone)
    if separator == " ":
        notes.append(
            f"Spaces separate the labels in {table.name}. If a name has several words, separate "
            "the labels with semicolons."
        )
    meaning = interpret_cells(labels, known)
    parts = {cell: [meaning[label] for label in own] for cell, own in parts.items()}
    sets = {c: LabelSet.of(filter(None, own)) for c, own in (parts | lists | whole).items()}
    labelled = {image for image, cell in zip(table.images, cells, strict=True) if cell}
    if sets and (blank := [image for image in table.images if image not in labelled]):
        notes.append(
            f"{len(blank):,} rows of {table.name} are blank, and count as having none of the "
            f"labels: {abridge(blank, 3)}. If they are yet to be labelled, write unlabelled."
        )
        sets[""] = LabelSet.of(())
    return [sets.get(cell, "") for cell in cells]


def _items(cell: str) -> list[str]:
    """Parses a list as JSON, Python, NumPy or SQL prints it."""
    inside = cell[1:-1]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        # NumPy leaves out the commas, without which Python would join the names.
        if not re.search(r"""['"]\s+['"]""", inside):
            with warnings.catch_warnings(action="ignore"):
                items = json.loads(cell) if cell.startswith('["') else ast.literal_eval(cell)
            return [str(int(i) if isinstance(i, float) and i % 1 == 0 else i) for i in items]
    if "," not in _QUOTED.sub("", inside) and (quoted := _QUOTED.findall(inside)):
        return ["".join(pair) for pair in quoted]
    return _split(
        inside, " " if re.fullmatch(r"[\d\s]+", inside) else ";" if ";" in inside else ","
    )


def _split(cell: str, separator: str) -> list[str]:
    parts = (part.strip() for part in cell.split(None if separator == " " else separator))
    return [part[1:-1] if _QUOTED.fullmatch(part) else part for part in parts if part]


def _choose_separator(cells: set[str], alone: set[str], has_repeats: bool) -> str | None:
    """Names hold spaces too, so those separate only if the cells share the words between them."""
    for separator in _SEPARATORS.removesuffix("," * has_repeats):
        if any(separator in cell for cell in cells):
            return separator
    for separator in "" if has_repeats else "+ ":
        parts = [own for cell in cells if len(own := _split(cell, separator)) > 1]
        uses = collections.Counter([*alone, *cells, *(part for own in parts for part in set(own))])
        if any(uses[part] > 1 or part.isdigit() for own in parts for part in own):
            return separator
    return None


def _check_one_separator(path: str, doubtful: set[str], labels: set[str]) -> None:
    """Refuses a label that looks like other labels with another separator between them."""
    for label in sorted(doubtful):
        for separator in f"{_SEPARATORS}+/ ":
            is_label = [part in labels for part in _split(label, separator)]
            if len(is_label) > 1 and (any if separator in _SEPARATORS else all)(is_label):
                raise UsageError(
                    f"In {path}, {label!r} may be one label or several. Separate the labels in "
                    f"one way throughout, such as with semicolons. {_NAME_THE_CLASSES}"
                )
