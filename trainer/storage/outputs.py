"""Tells the files that our commands write from all others.

Only those are ever replaced, and the search for a data set passes over them.
"""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainer import storage
from trainer.errors import UsageError
from trainer.storage.text import escape_formula

if TYPE_CHECKING:
    from PIL import Image

MARK = "resnet-trainer"
FOLDER_MARK = ".resnet-trainer"
_OF_LABELS = r'(,"?probability of .*)'
# Each kind of file, by how it begins.
PREDICT_TABLE = (
    r"file,predicted,name,probability(,predicted_\d+,name_\d+,probability_\d+)*(,unfamiliar)?\r?\n"
    rf"|file,predicted{_OF_LABELS}"
)
PER_IMAGE = (
    r"file,label,predicted,name,probability,top_logit,rank_of_label\r?\n"
    rf"|file,labels,predicted{_OF_LABELS}"
)
PER_CLASS = (
    r"class,name,images,(top_1,top_5(,precision,f1)?|average_precision,precision,recall,f1)\r?\n"
)
CONFUSION = r"label \\ predicted,|label,predicted,images\r?\n"
PICTURE = rf"(?s:.PNG.*tEXtSoftware\0{MARK}|\xff\xd8.*\xff\xfe..{MARK})"
EMBEDDINGS = r"(?s:PK\x03\x04.{26}written_by_resnet_trainer\.npy)"
TABLES = "|".join([PREDICT_TABLE, PER_IMAGE, PER_CLASS, CONFUSION, "file,label,suggested,score"])
_HEAD_BYTES = 1 << 16


def is_of_kind(path: str, kind: str) -> bool:
    with storage.store_for(path).open(path) as file:
        head = file.read(_HEAD_BYTES if kind != PICTURE else 256)
    return re.match(kind, head.decode("latin-1")) is not None


def check_replaceable(path: str, kind: str) -> None:
    """Refuses to overwrite a file unless it is empty, or an earlier one of this kind."""
    storage.check_writable(path)
    store = storage.store_for(path)
    if store.exists(path) and store.stat(path).size and not is_of_kind(path, kind):
        raise UsageError(f"{path} exists and holds something else. Choose another name.")


def mark_folder(folder: str) -> None:
    storage.store_for(folder).write(storage.join(folder, FOLDER_MARK), b"")


def is_ours(entries: Iterable[storage.Entry]) -> bool:
    """Whether a folder with these entries is a run, an export, a report or heat maps."""
    own = {entry.name for entry in entries}
    is_starting = ".lock" in own and own <= {".lock", "summary.json", "data_index"}
    return is_starting or bool(own & {FOLDER_MARK, "operative_config.gin"})


def write_picture(path: str, picture: Image.Image) -> None:
    from PIL import PngImagePlugin

    (marked := PngImagePlugin.PngInfo()).add_text("Software", MARK)
    kind = "JPEG" if path.lower().endswith((".jpg", ".jpeg")) else "PNG"
    picture.save(content := io.BytesIO(), kind, pnginfo=marked, comment=MARK)
    storage.store_for(path).write(path, content.getvalue())


@contextlib.contextmanager
def table(path: str, titles: Iterable[str]) -> Iterator[Any]:
    """Yields a function that writes a row. The file appears once the block has ended well."""
    beside = None if storage.is_remote(path) else os.path.dirname(os.path.abspath(path))
    os.makedirs(beside or ".", exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=beside) as scratch:
        partial = os.path.join(scratch, "table")
        with open(partial, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(escape_formula, titles))
            yield lambda row: writer.writerow(map(escape_formula, row))
        storage.store_for(path).move_in(partial, path)
