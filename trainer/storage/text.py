"""Text files as people save them."""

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
    """With plain line ends. Left to choose among all encodings, the library garbles short files."""
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not found:
        raise UsageError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    return str(found.best()).replace("\r\n", "\n").replace("\r", "\n")


def csv_text(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A spreadsheet will take no name in it for a formula."""

    def as_text(value: object) -> object:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if runs else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_text, titles))
    writer.writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def markdown_text(text: str) -> str:
    """No name in it becomes a link, a tag or a cell's end."""
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    escaped = re.sub(r"[\\`*_\[\]|~$#!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
    return re.sub("[&<>]", lambda match: entities[match[0]], escaped)
