"""Recognises a data set's form from its root or from a folder above it."""

from __future__ import annotations

import logging

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.folders import ClassFolders
from trainer.datasets.image_set import ImageSet
from trainer.datasets.shards import ClassicShards
from trainer.datasets.source import Request, Source
from trainer.errors import UsageError, some_of

log = logging.getLogger(__name__)

_FORMS = (ClassicShards, ClassFolders)


def discover(path: str | None) -> Source:
    if path is None:
        raise UsageError("No data set was named. Pass --data_dir, or bind Input.data_dir.")
    root = storage.absolute(path)
    if not storage.store_for(root).is_dir(root):
        raise UsageError(f"There is no folder {root}. Point --data_dir at the data set.")
    entries = listing.visible(root)
    for form in _FORMS:
        if source := form.recognise(root, entries):
            return source
    holds = f"holds {some_of(entry.name for entry in entries)}" if entries else "is empty"
    raise UsageError(
        f"Found no data set in {root}, which {holds}. It needs train/ and val/ folders of class "
        "folders, or train-* and validation-* TFRecord shards."
    )


def open_images(source: Source, request: Request) -> ImageSet:
    """Indexes the requested splits, and refuses data that a run would fail on."""
    images = source.index(request)
    images.require(*request.splits)
    options = request.options
    found = {f"{split}_images": images.splits[split].images for split in request.splits}
    if "train" in request.splits:
        found["num_classes"] = len(images.classes)
    for name, count in found.items():
        if getattr(options, name) not in (None, count):
            raise UsageError(
                f"Input.{name} = {getattr(options, name)}, but {images.root} has {count:,}. "
                "Correct the binding or remove it."
            )
    if "train" in request.splits:
        for doubt in images.doubts:
            log.warning(doubt)
    return images
