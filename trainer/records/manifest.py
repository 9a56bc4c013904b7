"""The manifest that lies beside prepared data. docs/formats.md describes the format."""

from __future__ import annotations

from typing import Any, Literal

from trainer.records.document import Document, Record
from trainer.records.pictures import FileDigests, Rows

MANIFEST_NAME = "manifest.json"
PREPARING = ".preparing"
"""The folder in which an unfinished `prepare` keeps its state."""


class Shard(Record):
    name: str
    images: int
    bytes: int
    sha256: str


class ManifestSplit(Record):
    images: int
    images_with_boxes: int = 0
    skipped: int = 0
    per_class: list[int]
    shards: list[Shard]
    pictures: Rows = ""
    """The pictures that the split was made from, in the stored order."""
    digests: FileDigests = ""
    """An earlier release knew only their files."""


class Manifest(Document):
    REMEDY = "Remove it, and the shards will be scanned instead."

    format: Literal["tfrecord", "decoded"] = "tfrecord"
    classes: list[str]
    multi_label: bool = False
    """Whether each of the `classes` is a set of labels, written as a list in JSON."""
    label_base: Literal[0, 1] = 1
    splits: dict[str, ManifestSplit]
    source: str | None = None
    """The fingerprint of the data set that it was prepared from."""
    seed: int | None = None
    short_side: int | None = None
    skipped: list[str] = []
    upright: bool = False
    notes: list[str] = []
    """The notes about the source, which every run on this data repeats."""
    caveats: list[str] = []
    pixels: dict[str, Any] | None = None
    """The settings under which its pictures were converted; None if an earlier release did it."""


class DecodedManifestSplit(ManifestSplit):
    index: Shard


class DecodedManifest(Manifest):
    REMEDY = "Copy it again, or run `prepare --decoded` into a new folder."

    format: Literal["decoded"]
    label_base: Literal[0] = 0
    splits: dict[str, DecodedManifestSplit]  # type: ignore[assignment]


class PrepareJob(Document):
    REMEDY = "Remove the destination and prepare again."

    source: str
    seed: int
    short_side: int | None
    decoded: bool = False
    upright: bool = False
    pixels: dict[str, Any] | None = None


class FinishedShard(Document):
    REMEDY = PrepareJob.REMEDY

    shard: Shard
    per_class: list[int]
    with_boxes: int
    skipped: list[str]
    mended: bool = False
    pictures: Rows = ""
