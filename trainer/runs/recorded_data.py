"""Reads data by a run's table alone, where the layout would now give other labels or splits."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import posixpath

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets import identities, listing
from trainer.datasets.discovery import HOW_TO_READ
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import are_numbers
from trainer.datasets.labels.label_files import LabelFile, with_meta_folders
from trainer.datasets.labels.label_sets import LabelSet
from trainer.datasets.source import Request, Source
from trainer.datasets.split import FileSplit
from trainer.errors import UsageError
from trainer.records.pictures import SPLIT_CODES, PictureRecord, exact_digests, unpacked
from trainer.records.run import DataDescription

_OF_PIXELS = ("upright", "transparency", "sample_range")


def files_digest(options: Input) -> str:
    """Covers the files' names, the tables and how they are to be read, but not where they lie."""
    root = _root(options)
    subfolders = [storage.join(root, e.name) for e in listing.visible(root, True) if e.is_dir]
    places = [root, *(one for one in subfolders if not listing.holds_only_our_output(one))]
    how = [getattr(options, name) for name in HOW_TO_READ if name not in _OF_PIXELS]
    digest = hashlib.sha256(
        ascii([how, list(filter(listing.is_image, listing.walk(root)))]).encode()
    )
    for file in LabelFile.all_in(with_meta_folders(places)):
        digest.update(storage.read_bytes(file.path))
    return digest.hexdigest()[:16]


def by_table_if_unchanged(
    request: Request, record: PictureRecord, data: DataDescription
) -> Request:
    options = request.options
    if not (record.files and record.files == files_digest(options)):
        return request
    if listing.has_images(root := _root(options), depth=4):
        # Any folder of images is then found, however it is laid out.
        options = dataclasses.replace(options, data_dir=root, train_path=".", validation_path=None)
    index = functools.partial(_index, record, data)
    return dataclasses.replace(request, options=options, index=index)


def _root(options: Input) -> str:
    path = storage.absolute(options.data_dir or posixpath.dirname(options.train_path or ""))
    return path if storage.store_for(path).is_dir(path) else posixpath.dirname(path)


def _index(
    record: PictureRecord, data: DataDescription, source: Source, request: Request
) -> ImageSet:
    rows = unpacked(record.own)
    wanted = {name: rows[rows["split"] == SPLIT_CODES[name]] for name in request.splits}
    if request.options.train_path == ".":
        images = ImageSet(data.form, _root(request.options), list(record.classes), {})
        images.splits = _loose_splits(images, wanted, request)
        images.check_classes()
    else:
        images = shards_under(record.classes, source, request)
        for name in images.splits if len(rows) else ():
            found = images.identities[name] = identities.identify(images, name, request)
            if not (kept := np.isin(exact_digests(found), exact_digests(wanted[name]))).all():
                images.keep(name, kept)
    images.notes, images.caveats = list(data.notes), list(data.caveats)
    images.labels_from, images.is_settled = data.labels_from or "", True
    return images


def shards_under(classes: list[str], source: Source, request: Request) -> ImageSet:
    """Indexes shards, in whatever order they lie, under a run's names for the classes."""
    options = dataclasses.replace(request.options, shuffle_buffer=2**31)
    own = dataclasses.replace(request, options=options, numbers_only=are_numbers(classes))
    images = source.index(own)
    if len(images.classes) == len(classes) and not images.multi_label:
        images.classes = list(classes)
    return images


def _loose_splits(images: ImageSet, wanted: dict[str, np.ndarray], request: Request) -> dict:
    names = list(filter(listing.is_image, listing.walk(images.root)))
    found = exact_digests(identities.inspect_files(images, images.root, names, request))
    files = collections.defaultdict(list)
    for digest, name in zip(found.tolist(), names, strict=True):
        files[digest].append(name)
    splits = {}
    for name, rows in wanted.items():
        if missing := sum(digest not in files for digest in exact_digests(rows).tolist()):
            raise UsageError(
                f"{missing:,} of the run's {name} pictures in {images.root} have changed. Restore "
                "them, or start a new run from this one with --weights."
            )
        own = [files[digest][0] for digest in exact_digests(rows).tolist()]
        splits[name] = FileSplit(images.root, own, rows["label"].astype(np.int32))
    if request.options.multi_label:
        images.classes = list(map(LabelSet.from_class, images.classes))
    return splits
