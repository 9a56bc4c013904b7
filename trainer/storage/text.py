"""Text files as people save them."""

import codecs
import csv
import io
from collections.abc import Iterable

from trainer import storage


def read_text(path: str) -> str:
    return decode_text(storage.read_bytes(path))


def decode_text(content: bytes) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252, with or without a BOM, and unifies line ends."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def csv_text(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A spreadsheet will take no name in it for a formula."""

    def as_text(value: object) -> object:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if runs else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(titles)
    writer.writerows(map(as_text, row) for row in rows)
    return text.getvalue()
