"""Reads label files and lists into rows, with one delimiter for a file and blank cells kept."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from trainer.datasets import listing, split_names
from trainer.errors import UsageError
from trainer.storage.text import read_text, unescape_formula

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".ndjson", ".json", ".labels")
_DELIMITERS = "\t,;| "
_ROWS_TRIED = 500
_AFTER_A_FILE_NAME = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, listing.IMAGE_SUFFIXES))}))\s+(\S.*)", re.IGNORECASE
)


def read_rows(path: str) -> list[list[str]]:
    """Returns the cells of each line that is not blank."""
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")) and (records := _parse_json(text)):
        titles = list(dict.fromkeys(key for record in records for key in record))
        return [titles, *([record.get(title, "") for title in titles] for record in records)]
    # A tie goes to the earlier delimiter, so a space separates cells only if nothing else does.
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(text, delimiter))
    try:
        return list(_split_rows(text, delimiter))
    except csv.Error as error:
        raise UsageError(
            f"{path} cannot be read as a table ({error}). Close every quote, or save it as CSV."
        ) from None


def _parse_json(text: str) -> list[dict[str, str]]:
    """Returns the records of JSON or JSON Lines, or an empty list for other text."""
    for lines in ([text], text.split("\n")):
        with contextlib.suppress(ValueError, RecursionError):
            found = [json.loads(line) for line in lines if line.strip()]
            return list(map(_flatten, _find_records(found[0]) if len(found) == 1 else found))
    return []


def _find_records(content: Any) -> list[Any]:
    """Finds the records in a JSON document.

    It may be a list, a label for each image, a list for each split, or an object with a list under
    any key.
    """
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if any(map(listing.is_image, content)):
        return [{"file": name, "label": label} for name, label in content.items()]
    lists = {
        k: v for k, v in content.items() if v and isinstance(v, list) and not isinstance(v[0], str)
    }
    if lists and all(map(split_names.split_role, lists)):
        return [_flatten(one) | {"split": split} for split, own in lists.items() for one in own]
    return next(iter(lists.values()), [content])


def _flatten(record: Any) -> dict[str, str]:
    cells: dict[str, str] = {}
    if not isinstance(record, dict):
        record = dict(
            zip(("file", "label"), record if isinstance(record, list) else [record], strict=False)
        )
    for key, value in record.items():
        if isinstance(value, dict):
            cells |= _flatten(value)
        else:
            cells[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return cells


def _score_delimiter(text: str, delimiter: str) -> tuple[int, int]:
    """Counts the rows in which a delimiter sets an image's name apart, and those of equal width."""
    rows: list[list[str]] = []
    try:
        rows.extend(itertools.islice(_split_rows(text[: 1 << 20], delimiter), _ROWS_TRIED))
    except csv.Error:  # The right delimiter still shows in the rows before, or in the first line.
        rows = rows or [text.partition("\n")[0].split(delimiter)]
        if delimiter != " " and all(len(row) > 1 for row in rows):
            return _ROWS_TRIED, _ROWS_TRIED
    split_up = [row for row in rows if len(row) > 1]
    if delimiter == " " and not split_up:
        return 0, 1
    widths = collections.Counter(map(len, split_up))
    return sum(any(map(listing.is_image, row)) for row in split_up), max(widths.values(), default=0)


def _split_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        rows: Iterator[list[str]] = iter(_in_columns(list(map(_split_at_spaces, text.split("\n")))))
    else:
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
    for row in rows:
        cells = [_unquote(cell.strip()) for cell in row]
        if any(cells) and not cells[0].startswith("# "):
            yield cells


def _in_columns(rows: list[list[str]]) -> list[list[str]]:
    """No class's name holds a run of spaces, or starts with a fraction, so those part columns."""
    lasts = [row[-1] for row in rows if len(row) > 1]
    if not any(re.search(r"\s\s|^-?\d+\.\d+\s", last) for last in lasts):
        return rows
    are_words = len({len(row) + len(row[-1].split()) for row in rows if len(row) > 1}) == 1
    gap = r"\s+" if are_words else r"\s{2,}"
    return [[*row[:-1], *re.split(gap, row[-1])] if len(row) > 1 else row for row in rows]


def _split_at_spaces(line: str) -> list[str]:
    """Splits a line at spaces, although a file name and a class name may both contain some."""
    line = line.strip()
    if line.startswith('"'):
        return next(csv.reader([line], delimiter=" ", skipinitialspace=True))
    if named_first := _AFTER_A_FILE_NAME.fullmatch(line[: csv.field_size_limit()]):
        name, rest = named_first.groups()
        return [name, *(rest.split() if re.fullmatch(r"[-\d.\s]+", rest) else [rest])]
    if listing.is_image(line) and not re.match(r"\d+\s", line):
        return [line]
    return line.split() if re.fullmatch(r"\S+[-\d.\s]+", line) else line.split(None, 1)


def _unquote(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\""
    return cell[1:-1] if is_quoted else unescape_formula(cell)
