"""Recognises a data set's format from its root or from a folder above it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import posixpath
import shlex
from collections.abc import Sequence
from typing import Any

from trainer import storage
from trainer.config import Input
from trainer.datasets import conversion, listing, sanity, separation
from trainer.datasets.formats.archives import OfficialArchives
from trainer.datasets.formats.decoded import DecodedPixels
from trainer.datasets.formats.folders import ImageFolders
from trainer.datasets.formats.parquet import ParquetFiles
from trainer.datasets.formats.tfds import TfdsShards
from trainer.datasets.formats.tfrecords import ClassicShards
from trainer.datasets.formats.webdataset import WebDataset
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.table import SUFFIXES
from trainer.datasets.source import Request, Source
from trainer.datasets.staging import stage
from trainer.errors import LayoutError, UsageError, abridge
from trainer.records.manifest import MANIFEST_NAME, PREPARING
from trainer.storage import Entry

log = logging.getLogger(__name__)

# Where a folder holds several formats, such as archives and their contents, the first is used.
FORMATS: tuple[type[Source], ...] = (
    DecodedPixels,
    TfdsShards,
    ClassicShards,
    ImageFolders,
    OfficialArchives,
    ParquetFiles,
    WebDataset,
)
HOW_TO_READ = (
    "train_path",
    "validation_path",
    "class_list",
    "image_column",
    "label_column",
    "group_column",
    "multi_label",
    "class_depth",
    "label_base",
    "holdout_fraction",
    "num_classes",
    "ignore_files",
    "upright",
    "transparency",
    "sample_range",
)
"""The settings of `Input` that decide which images and labels a data set has."""
_MAX_DEPTH = 5
_MAX_SUBFOLDERS = 50


def discover(path: str | None, options: Input | None = None) -> Source:
    """Finds the data set at or below `path`, or at the split paths that `options` gives."""
    options = options or Input()
    stated = {"train": options.train_path, "validation": options.validation_path}
    paths = {
        s: listing.stated_path(given, path, f"Input.{s}_path")
        for s, given in stated.items()
        if given
    }
    if path is None and not paths:
        raise UsageError("No data set was named. Pass --data_dir, or bind Input.data_dir.")
    root = storage.absolute(path or posixpath.dirname(next(iter(paths.values()))))
    try:
        look_for_the_other = bool(path and not options.holdout_fraction)
        source = (
            _discover_stated(root, paths, options, look_for_the_other)
            if paths
            else _discover(root, options)
        )
        source.named_folder = root
        return source
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or root}: {error.strerror}. Check the access to it."
        ) from None


def _discover_stated(
    root: str, paths: dict[str, str], options: Input, look_for_the_other: bool
) -> Source:
    """Builds a source from `Input.train_path` and `Input.validation_path`."""
    found = None
    if len(paths) == 1 and look_for_the_other:
        with contextlib.suppress(LayoutError):
            found = _discover(root, options)
    root = root if storage.store_for(root).is_dir(root) else posixpath.dirname(root)
    for kind in FORMATS:
        if source := kind.stated(root, paths, found):
            return source
    raise LayoutError(
        f"Cannot read {' and '.join(paths.values())} as the splits of one data set. Name folders "
        "of images or lists of them, or else shards of one format: their folder, or a pattern "
        "with *."
    )


def _discover(root: str, options: Input) -> Source:
    store = storage.store_for(root)
    if not store.is_dir(root):
        folder, name = posixpath.split(root)
        if store.exists(root) and (one := OfficialArchives.recognise(folder, [Entry(name, False)])):
            return one
        if store.exists(root) and name.lower().endswith(SUFFIXES):
            return ImageFolders.named(root, options)
        raise UsageError(f"There is no folder {root}. Name the folder that holds the data set.")
    if store.is_dir(storage.join(root, PREPARING)) and not store.exists(
        storage.join(root, MANIFEST_NAME)
    ):
        raise UsageError(f"{root} is only partly prepared. Run the same `prepare` command again.")
    if source := _search(root) or ImageFolders.unsplit(root):
        return source
    entries = listing.visible(root)
    holds = f"holds {abridge(entry.name for entry in entries)}" if entries else "is empty"
    if listing.has_images(root, depth=4):
        raise UsageError(
            f"Cannot tell where the classes are in {root}, which {holds}. If those are the "
            "classes, set Input.train_path = '.'. If they are splits, name them as "
            "Input.train_path and Input.validation_path. Otherwise name the classes' own folder."
        )
    raise LayoutError(
        f"Found no data set in {root}, which {holds}. It needs train/ and val/ folders of class "
        "folders, train-* and validation-* TFRecord shards, or another format in docs/data.md."
    )


def _search(root: str) -> Source | None:
    """Searches breadth first for a data set, and refuses a folder that holds several."""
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
    # A stray folder named test does not count as a data set beside a real one.
    found = [s for s in found if s.split_names != {"validation"} or not s.test_split] or found
    if len(found) > 1:
        listed = abridge(f"{source.root} ({source.form})" for source in found)
        raise LayoutError(f"{root} holds several data sets: {listed}. Name the one you mean.")
    return found[0] if found else None


def _most_complete(sources: Sequence[Source]) -> Source:
    """Chooses the format that has the most splits, where one folder holds several formats."""

    def named_splits(source: Source) -> set[str]:
        return source.split_names - ({"validation"} if source.test_split else set())

    best = max(sources, key=lambda source: (len(named_splits(source)), len(source.split_names)))
    for other in sources:
        if lacking := named_splits(other) - best.split_names:
            raise LayoutError(
                f"{best.root} holds the {min(best.split_names)} split as {best.form} and the "
                f"{min(lacking)} split as {other.form}. Keep both in one format, or to use one "
                "split alone, name its own folder or archive."
            )
    return best


def check_readable_in_place(root: str, reason: str | None, options: Input) -> None:
    """If there is a `reason` why training cannot read the data, gives the `prepare` command."""
    if reason:
        usual = Input()
        stated = options.train_path or options.validation_path or options.class_list
        named = storage.absolute(options.data_dir or root)
        named = named if stated or not storage.store_for(named).is_dir(named) else root
        words = ["resnet-trainer", "prepare", named, f"{root}-prepared"]
        for name in HOW_TO_READ:
            if getattr(options, name) != getattr(usual, name):
                words += ["--gin_param", f"Input.{name}={getattr(options, name)!r}"]
        raise UsageError(
            f"{root} cannot be read in place, as {reason}. Convert it, and pass the new folder "
            f"as --data_dir{' alone' if stated else ''}:\n  {shlex.join(words)}"
        )


def index_and_check(source: Source, request: Request) -> ImageSet:
    """Indexes the source, and runs the checks that every format gets."""
    source = source.with_test_for_validation() if request.scores_test else source
    images = request.index(source, request) if request.index else source.index(request)
    if request.options.multi_label:
        images.read_as_label_sets()
    # Packed data is separated once it has been prepared.
    if not (images.problems or source.packed or images.cannot_read_in_place):
        separation.separate(images, request)
    sanity.check_labels(images, source, request)
    if not images.problems:
        conversion.resolve_pixel_settings(images, request)
    if not images.problems:
        sanity.check_pictures(images, request)
    return images


def open_images(source: Source, request: Request) -> ImageSet:
    """Indexes the requested splits for reading in place, and refuses what a run would fail on."""
    options = request.options
    check_readable_in_place(source.root, source.packed, options)
    if source.memory_mapped and storage.is_remote(source.root):
        # Bad data is refused before hours of copying.
        source.index(request).require(*request.splits)
        needed = functools.partial(source.is_needed, splits=request.splits)
        source = discover(stage(source.root, request, needed))
    elif source.root.startswith("s3://"):
        source, request = _stage_from_s3(source, request)
    request = dataclasses.replace(request, reads_often="train" in request.splits)
    images = index_and_check(source, request)
    images.require()
    check_readable_in_place(source.root, images.cannot_read_in_place, options)
    images.require(*request.splits)
    found = {f"{split}_images": images.splits[split].images for split in request.splits}
    if "train" in request.splits:
        found["num_classes"] = len(images.outputs)
    for name, count in found.items():
        if getattr(options, name) not in (None, count):
            raise UsageError(
                f"Input.{name} = {getattr(options, name)}, but {images.root} has {count:,}. "
                "Correct the binding or remove it."
            )
    source.check_contents(images, request)
    conversion.convert(images, request)
    # The notes are shown with a run's plan, or with a score.
    for doubt in images.doubts if "train" in request.splits else ():
        log.warning(doubt)
    return images


def _stage_from_s3(source: Source, request: Request) -> tuple[Source, Request]:
    """Copies the whole named folder to a local disk, since label files may lie above the root."""
    options = request.options
    named = storage.absolute(options.data_dir or source.root)
    url = named if storage.store_for(named).is_dir(named) else source.root
    copy = stage(url, request)
    paths = {"train_path": options.train_path, "validation_path": options.validation_path}
    paths |= {"class_list": options.class_list} if isinstance(options.class_list, str) else {}
    local: dict[str, Any] = {
        k: path and path.replace(url, copy, 1) for k, path in (paths | {"data_dir": named}).items()
    }
    if outside := [
        k for k, path in local.items() if k != "class_list" and storage.is_remote(path or "")
    ]:
        raise LayoutError(f"On s3://, Input.{outside[0]} must lie within --data_dir.")
    options = dataclasses.replace(options, **local)
    return discover(options.data_dir, options), dataclasses.replace(request, options=options)
