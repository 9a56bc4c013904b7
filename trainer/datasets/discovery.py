"""Recognises a data set's format from its root or from a folder above it."""

from __future__ import annotations

import functools
import logging
import posixpath
import shlex
from collections.abc import Sequence

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.formats.archives import OfficialArchives, WebDataset
from trainer.datasets.formats.decoded import DecodedPixels
from trainer.datasets.formats.folders import ImageFolders
from trainer.datasets.formats.parquet import ParquetFiles
from trainer.datasets.formats.tfds import TfdsShards
from trainer.datasets.formats.tfrecords import ClassicShards
from trainer.datasets.image_set import ImageSet
from trainer.datasets.source import Request, Source
from trainer.datasets.staging import stage
from trainer.errors import UsageError, some_of
from trainer.records.manifest import MANIFEST_NAME, PREPARING
from trainer.storage import Entry

log = logging.getLogger(__name__)

# Where a folder holds several formats, such as archives and their contents, the first is used.
FORMATS = (
    DecodedPixels,
    ClassicShards,
    TfdsShards,
    ImageFolders,
    OfficialArchives,
    ParquetFiles,
    WebDataset,
)
_MAX_DEPTH = 5
_MAX_SUBFOLDERS = 50


def discover(path: str | None) -> Source:
    if path is None:
        raise UsageError("No data set was named. Pass --data_dir, or bind Input.data_dir.")
    root = storage.absolute(path)
    try:
        return _discover(root)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or root}: {error.strerror}. Check the access to it."
        ) from None


def _discover(root: str) -> Source:
    store = storage.store_for(root)
    if not store.is_dir(root):
        folder, name = posixpath.split(root)
        if store.exists(root) and (one := OfficialArchives.recognise(folder, [Entry(name, False)])):
            return one
        raise UsageError(f"There is no folder {root}. Name the folder that holds the data set.")
    if store.is_dir(storage.join(root, PREPARING)) and not store.exists(
        storage.join(root, MANIFEST_NAME)
    ):
        raise UsageError(f"{root} is only partly prepared. Run the same `prepare` command again.")
    if source := _search(root) or ImageFolders.unsplit(root):
        return source
    entries = listing.visible(root)
    holds = f"holds {some_of(entry.name for entry in entries)}" if entries else "is empty"
    raise UsageError(
        f"Found no data set in {root}, which {holds}. It needs train/ and val/ folders of class "
        "folders, train-* and validation-* TFRecord shards, or another format in docs/data.md."
    )


def _search(root: str) -> Source | None:
    level, found = [root], list[Source]()
    for _ in range(_MAX_DEPTH + 1):
        below = []
        for folder in level:
            entries = listing.visible(folder)
            if recognised := [s for kind in FORMATS if (s := kind.recognise(folder, entries))]:
                found.append(_most_complete(recognised))
                continue
            # Kaggle's Annotations has train/ and val/ too, with half a million XML files.
            names = [e.name for e in entries if e.is_dir and e.name.lower() != "annotations"]
            if len(names) <= _MAX_SUBFOLDERS:
                below += [storage.join(folder, name) for name in names]
        level = below
    if len(found) > 1:
        listed = some_of(f"{source.root} ({source.form})" for source in found)
        raise UsageError(f"{root} holds several data sets: {listed}. Name the one you mean.")
    return found[0] if found else None


def _most_complete(sources: Sequence[Source]) -> Source:
    best = max(sources, key=lambda source: len(source.split_names))
    for other in sources:
        if lacking := other.split_names - best.split_names:
            raise UsageError(
                f"{best.root} holds the {min(best.split_names)} split as {best.form} and the "
                f"{min(lacking)} split as {other.form}. Keep both in one format, or to use one "
                "split alone, name its own folder or archive."
            )
    return best


def check_readable_in_place(root: str, reason: str | None) -> None:
    if reason:
        command = shlex.join(["resnet-trainer", "prepare", root, f"{root}-prepared"])
        raise UsageError(
            f"{root} cannot be read in place, as {reason}. Convert it, and pass the new folder "
            f"as --data_dir:\n  {command}"
        )


def open_images(source: Source, request: Request) -> ImageSet:
    """Indexes the requested splits for reading in place, and refuses what a run would fail on."""
    check_readable_in_place(source.root, source.packed)
    if source.memory_mapped and storage.is_remote(source.root):
        source.index(request).require(*request.splits)  # Before hours of copying.
        needed = functools.partial(source.is_needed, splits=request.splits)
        source = discover(stage(source.root, request, needed))
    elif source.root.startswith("s3://"):
        # All that was named, as label files may lie above the root.
        source = discover(stage(storage.absolute(request.options.data_dir or source.root), request))
    images = source.index(request)
    check_readable_in_place(source.root, images.cannot_read_in_place)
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
    source.check_contents(images, request)
    # A run shows the notes in its plan.
    for doubt in images.doubts if "train" in request.splits else images.notes:
        log.warning(doubt)
    return images
