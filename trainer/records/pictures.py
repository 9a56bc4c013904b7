"""A run's table of pictures. docs/formats.md describes the format."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterable
from typing import IO, Annotated, Any, ClassVar

import numpy as np
import pydantic

from trainer.records.document import Document

ROW = np.dtype(
    [
        ("pixels", "<u8"),
        ("file", "<u8"),
        ("likeness", "<u8", 4),
        ("group", "<u8"),
        ("label", "<i4"),
        ("split", "u1"),
    ]
)
"""One picture. A digest that is not known is 0, and such a label -1."""
SPLIT_CODES = {"train": 0, "validation": 1, "test": 2}
NO_ROWS = np.zeros(0, ROW)
_END_BYTES = 1 << 14
_JPEG, _PNG = b"\xff\xd8", b"\x89P"
_JPEG_METADATA = {bytes([0xFF, marker]) for marker in (*range(0xE0, 0xF0), 0xFE)}


def file_digest(file: IO[bytes]) -> int:
    """Hashes a picture's file. Stored runs and prepared data hold this, so it never changes.

    A JPEG or PNG is known by its length and its two ends, since compression makes those depend
    on the rest. A JPEG's EXIF and other metadata do not count.
    """
    file.seek(0)
    kind, start = file.read(2), 0
    while kind == _JPEG and (header := file.read(4))[:2] in _JPEG_METADATA and len(header) == 4:
        start = file.seek(max(int.from_bytes(header[2:]) - 2, 0), os.SEEK_CUR)
    end, start = file.seek(0, os.SEEK_END), start or 2 * (kind == _JPEG)
    file.seek(min(start, end))
    if kind in (_JPEG, _PNG) and end - start > 2 * _END_BYTES:
        head = file.read(_END_BYTES)
        file.seek(end - _END_BYTES)
        return content_digest(b"%d " % (end - start) + head + file.read())
    return content_digest(file.read())


def content_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def exact_digests(rows: np.ndarray) -> np.ndarray:
    """The digest of each picture's pixels, or of its file where it has not been decoded."""
    return np.where(rows["pixels"], rows["pixels"], rows["file"])


def rows_of_files(digests: np.ndarray, split: str = "train") -> np.ndarray:
    rows = np.zeros(len(digests), ROW)
    rows["file"], rows["label"], rows["split"] = digests, -1, SPLIT_CODES[split]
    return rows


def packed(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def unpacked(text: str, dtype: Any = ROW) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)


def _packed_as(dtype: Any) -> Any:
    def check(text: str) -> str:
        unpacked(text, dtype)
        return text

    return pydantic.AfterValidator(check)


Rows = Annotated[str, _packed_as(ROW)]
FileDigests = Annotated[str, _packed_as("<u8")]


class PictureRecord(Document):
    VERSION: ClassVar[int] = 2
    format_version: int = 2

    own: Rows = ""
    """The pictures of the run's data, in the order in which it has them."""
    classes: list[str] = []
    earlier: Rows = ""
    """Those that it has had before, and those of the runs that its weights or teacher came from."""
    unknown: list[str] = []
    """The weights behind this run whose pictures are not known."""
    fingerprint: str = ""
    validation_fingerprint: str = ""
    files: str = ""
    """While the data's files have this digest, the table stands in for reading their layout."""
    trained: FileDigests = ""
    held_out: FileDigests = ""
    """Version 1 had only these two."""

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([unpacked(self.own), unpacked(self.earlier)])


def distinct(tables: Iterable[np.ndarray], known: np.ndarray = NO_ROWS) -> np.ndarray:
    """The rows of the tables, without those that say nothing new of a picture or a group."""
    rows = np.concatenate([known, *tables])
    facts = np.stack([exact_digests(rows), rows["group"], rows["split"].astype(np.uint64)], 1)
    firsts = np.unique(facts.view("V24"), return_index=True)[1]
    return rows[np.sort(firsts[firsts >= len(known)])]
