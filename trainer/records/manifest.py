"""The manifest that lies beside prepared shards. docs/data.md describes the format."""

from __future__ import annotations

from typing import Literal

from trainer.records.document import Document, Record

MANIFEST_NAME = "manifest.json"


class Shard(Record):
    name: str
    images: int
    bytes: int
    sha256: str


class ManifestSplit(Record):
    images: int
    images_with_boxes: int = 0
    per_class: list[int]
    shards: list[Shard]


class Manifest(Document):
    REMEDY = "Remove it, and the shards will be scanned instead."

    classes: list[str]
    label_base: Literal[0, 1] = 1
    splits: dict[str, ManifestSplit]
    seed: int | None = None
    short_side: int | None = None
    skipped: list[str] = []
