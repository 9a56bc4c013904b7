"""Reads text in the encodings that people use, and escapes text for CSV and Markdown."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import charset_normalizer

from trainer import storage
from trainer.errors import UsageError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Apostrophes before the sign count too, so that removing one always gives the text back.
_FORMULA = re.compile(r"'*\s*[-+=@]")
_NUMBER_OR_SIGNS = re.compile(r"[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[-+]+", re.ASCII)


def read_text(path: str) -> str:
    return decode_text(storage.read_bytes(path), path)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError):
        raise UsageError(
            f"{path} is damaged: it is not valid JSON. Correct it, or fetch it again."
        ) from None


def decode_text(content: bytes, source: str = "The file") -> str:
    """Decodes text, and normalises its line ends.

    Only a few encodings are tried, since with all of them the library garbles short files.
    """
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not found:
        raise UsageError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    return str(found.best()).replace("\r\n", "\n").replace("\r", "\n")


def csv_text(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Formats a CSV file.

    A cell that a spreadsheet would run as a formula gets an apostrophe, which `unescape_formula`
    removes.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_formula, titles))
    writer.writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def escape_formula(cell: object) -> object:
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER_OR_SIGNS.fullmatch(cell)
    return f"'{cell}" if runs else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def path_cell(path: str) -> str:
    """Writes a path so that it needs no apostrophe, and so can be opened as it stands."""
    return f"./{path}" if _FORMULA.match(path) else path


def markdown_text(text: str) -> str:
    """Escapes text so that no part of it becomes a link, a tag or the end of a table cell."""
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    escaped = re.sub(r"[\\`*_\[\]|~$#!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
    return re.sub("[&<>]", lambda match: entities[match[0]], escaped)
