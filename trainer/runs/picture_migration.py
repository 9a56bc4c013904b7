"""Gives a run of an earlier release its table of pictures.

Such a run stored a fingerprint of its names, labels and order. Whichever reading of the data has
that fingerprint is the run's, and from then on the table stands for it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Config, Input
from trainer.datasets import identities, listing, picture_table
from trainer.datasets.discovery import discover, index_and_check
from trainer.datasets.formats.loose_files import rows_from_folder
from trainer.datasets.image_set import READING_VERSION, ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import are_imagenets, are_numbers, fold_case
from trainer.datasets.labels.columns import ONE_HOT
from trainer.datasets.labels.image_names import stem
from trainer.datasets.labels.label_files import LabelFile
from trainer.datasets.labels.label_sets import LabelSet, members
from trainer.datasets.labels.labelling import BY_FOLDER
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.prepare.local_copy import in_staged_form
from trainer.datasets.source import SPLITS, Request
from trainer.datasets.split_names import split_role
from trainer.errors import UsageError
from trainer.records.pictures import (
    NO_ROWS,
    PictureRecord,
    distinct,
    packed,
    rows_of_files,
    unpacked,
)
from trainer.records.run import Credit, DataDescription, RunFolder
from trainer.runs import migrations, recorded_data
from trainer.storage.text import read_text

log = logging.getLogger(__name__)

_MAX_DEPTH, _MAX_SUBFOLDERS = 6, 50
_ALIGNED = 2
"""The first of several columns that runs of spaces part."""


def is_current(folder: RunFolder) -> bool:
    record = PictureRecord.read_if_present(folder.pictures)
    return record is not None and record.format_version == PictureRecord.VERSION


def read_record(folder: RunFolder, request: Request, is_own_data: bool) -> PictureRecord:
    """The run's data is looked for where it was, and where the request has it."""
    old = PictureRecord.read_if_present(folder.pictures)
    if old and old.format_version == PictureRecord.VERSION:
        return old
    run = migrations.read_description(folder)
    assert run
    if not old and run.data.reading_version > 1:
        raise UsageError(
            f"{folder.pictures} is missing, and without it a score could be of pictures that the "
            "run has trained on. Restore it from a copy."
        )
    resumes = is_own_data and "train" in request.splits
    if len(run.data.classes) == 1000 and are_imagenets(run.data.classes) and not resumes:
        return PictureRecord()
    sides = {"train": old.trained, "validation": old.held_out} if old else {}
    files = {name: unpacked(text, "<u8") for name, text in sides.items()}
    known = np.concatenate([NO_ROWS, *(rows_of_files(own, name) for name, own in files.items())])
    own = {k: v for k, v in run.settings.items() if k.startswith("Input.") and k != "Input.augment"}
    options = Config().updated(own | ({} if resumes else {"Input.staged_form": None})).input
    places = [request.options.data_dir, options.data_dir]
    for place in dict.fromkeys(places if is_own_data else places[::-1]):
        there = dataclasses.replace(options, data_dir=place)
        asked = Request(there, SPLITS, request.cache, request.monitor)
        for images in _readings(asked, run.data, files):
            if _old_fingerprint(images) == run.data.fingerprint:
                return _record_of(images, asked, known)
    return PictureRecord(earlier=packed(known), unknown=[Credit.of(folder.path).name])


def refuse_if_of_these_classes(folder: RunFolder, classes: list[str]) -> None:
    """A new holdout would be drawn from pictures that the run has trained on."""
    run = migrations.read_description(folder)
    is_old = run and run.data.reading_version < READING_VERSION
    if (
        run
        and is_old
        and run.settings["Input.holdout_fraction"]
        and {*classes} & {*run.data.classes}
    ):
        raise UsageError(
            f"The run in {folder.path} is from a release that kept no record of its pictures, and "
            f"its data is no longer in {run.settings['Input.data_dir']} as it was, so it cannot "
            "tell which it has trained on. Put that data back, and run `evaluate` once, which "
            "records them. To go on without knowing, export the run and name that as --weights."
        )


def _record_of(images: ImageSet, request: Request, known: np.ndarray) -> PictureRecord:
    if not images.is_official_imagenet:
        for name in images.splits.keys() - images.identities.keys():
            images.identities[name] = identities.identify(images, name, request)
    own = np.concatenate([NO_ROWS, *(images.identities.get(name, NO_ROWS) for name in SPLITS)])
    same = (
        np.isin(known["file"], own["file"][own["split"] == code]) & (known["split"] == code)
        for code in (0, 1)
    )
    record = PictureRecord(
        own=packed(own),
        classes=images.classes,
        earlier=packed(distinct([known[~np.logical_or(*same)]])),
        fingerprint=images.fingerprint(),
        validation_fingerprint=images.fingerprint("validation"),
    )
    with contextlib.suppress(UsageError):
        staged = dataclasses.replace(in_staged_form(request), earlier=record.rows)
        today = index_and_check(discover(staged.options.data_dir, staged.options), staged)
        today.require(*SPLITS)
        if today.fingerprint() == record.fingerprint and not today.cannot_read_in_place:
            return record
    log.warning("The data is read as when the run began. A new run would read it otherwise.")
    return record.model_copy(update={"files": recorded_data.files_digest(request.options)})


def _old_fingerprint(images: ImageSet) -> str:
    digest = hashlib.sha256(os.fsencode("\0".join(images.classes)))
    for _, split in sorted(images.splits.items()):
        digest.update(split.contents())
        for name in split.names[:: len(split.names) // 8 + 1]:
            path = storage.join(split.folder, name)
            with contextlib.suppress(FileNotFoundError), storage.store_for(path).open(path) as file:
                digest.update(file.read(1 << 14))
    return digest.hexdigest()[:16]


def _readings(request: Request, data: DataDescription, files: dict) -> Iterator[ImageSet]:
    """`files` has the digests of the files in each split, if the run stored them."""
    for changes in _other_settings(request.options, data):
        with contextlib.suppress(UsageError):
            options = dataclasses.replace(request.options, **changes)
            staged = in_staged_form(dataclasses.replace(request, options=options))
            source = discover(staged.options.data_dir, staged.options)
            images = source.index(staged)
            if not images.table:
                yield (images := recorded_data.shards_under(data.classes, source, staged))
                yield _without_other_files(images, files, staged)
                return
            listed = {name: rows for name, rows in images.table.items() if name != "test"}
            if "holdout_fraction" in changes:
                listed = {"train": _as_one_split(list(images.table.values()))}
                staged = dataclasses.replace(staged, options=request.options)
            every_file = {name: _with_every_file(rows, options) for name, rows in listed.items()}
            if changes.get("label_column") == _ALIGNED:
                listed = {name: _with_rest_of_line(rows) for name, rows in listed.items()}
            for table in (listed, every_file):
                yield from _divided(images, table, data, files, staged)


def _other_settings(options: Input, data: DataDescription) -> Iterator[dict[str, Any]]:
    """Settings under which today's rules may read the data as the earlier ones did."""
    names = {} if are_numbers(data.classes) else {"class_list": tuple(data.classes)}
    yield from ({}, {"group_column": None}, names, {"label_base": 0})
    for column in (ONE_HOT, "label", "class", "target", _ALIGNED):
        yield {"label_column": column, "group_column": None}
    if options.holdout_fraction:
        yield {"holdout_fraction": None}
    level = [storage.absolute(options.data_dir or ".")]
    with contextlib.suppress(UsageError):
        found = LabelFile.all_in(discover(options.data_dir, options).label_places)
        tables, source = (
            [f for f in found if not class_lists.is_one(f.path)],
            data.labels_from or "",
        )
        used = sorted((f for f in tables if f.name in source), key=lambda f: source.index(f.name))
        yield {"ignore_files": tuple(file.path for file in tables if file not in used)}
        if data.form == "lists" and used:
            last = None if options.holdout_fraction else used[-1].path
            yield {"train_path": used[0].path, "validation_path": last}
    for _ in range(_MAX_DEPTH):
        inside = {
            f: [e.name for e in listing.visible(f) if e.is_dir]
            for f in level
            if storage.store_for(f).is_dir(f)
        }
        for folder, own in inside.items():
            if sorted(own) == sorted(data.classes):
                scored = None if options.holdout_fraction else _validation_beside(folder)
                yield {"train_path": folder, "validation_path": scored} | names
        level = [
            storage.join(f, n)
            for f, own in inside.items()
            if len(own) <= _MAX_SUBFOLDERS
            for n in own
        ]


def _validation_beside(folder: str) -> str | None:
    parent = posixpath.dirname(folder)
    names = [entry.name for entry in listing.visible(parent) if entry.is_dir]
    return next((storage.join(parent, n) for n in names if split_role(n) == "validation"), None)


def _as_one_split(splits: list[SplitRows]) -> SplitRows:
    """Some columns of splits were once passed over."""
    labels = {n: label for one in splits for n, label in zip(one.names, one.labels, strict=True)}
    rows = SplitRows(None, splits[0].folder, sorted(labels))
    rows.labels = [labels[name] for name in rows.names]
    return rows


def _with_every_file(rows: SplitRows, options: Input) -> SplitRows:
    """Class folders with their masks and their unlabelled folder, which were once trained on."""
    if rows.source != BY_FOLDER or rows.list_path:
        return rows
    names = list(filter(listing.is_image, listing.walk(rows.folder)))
    every = rows_from_folder(rows.role, rows.folder, names, [], options)
    return dataclasses.replace(
        every, labels=every.folder_labels or [""] * len(names), groups=rows.groups
    )


def _with_rest_of_line(rows: SplitRows) -> SplitRows:
    """Columns that spaces part were once one label."""
    tables = filter(storage.store_for(rows.folder).exists, rows.labels_by_source)
    lines = (line.split(None, 1) for path in tables for line in read_text(path).split("\n"))
    rest = {stem(cells[0]): cells[-1].strip() for cells in lines if cells}
    return dataclasses.replace(rows, labels=[rest.get(stem(name), "") for name in rows.names])


def _divided(
    today: ImageSet,
    table: dict[str, SplitRows],
    data: DataDescription,
    files: dict,
    request: Request,
) -> Iterator[ImageSet]:
    """The table under the run's classes, in each way in which a release has split it."""

    def filled(splits: dict[str, SplitRows]) -> ImageSet:
        images = ImageSet(today.form, today.root, [], {})
        picture_table.fill(images, splits, [] if today.multi_label else data.classes)
        return images

    classes = {
        label: _stored_class(label, data.classes)
        for rows in table.values()
        for label in set(rows.labels)
    }
    renamed = (
        dataclasses.replace(rows, labels=[classes[one] for one in rows.labels])
        for rows in table.values()
    )
    table = {
        name: rows.keep(list(map(bool, rows.labels)))
        for name, rows in zip(table, renamed, strict=True)
    }
    if fraction := request.options.holdout_fraction:
        whole = table["train"]
        is_held = _held_out_by_name(whole, fraction)
        yield filled(
            {"train": whole.keep([not one for one in is_held]), "validation": whole.keep(is_held)}
        )
        table = {"train": whole, "validation": whole}
    yield (images := filled(table))
    yield _without_other_files(images, files, request)


def _stored_class(label: str, classes: list[str]) -> str:
    """Earlier releases made one class of all spellings of a number, and dropped some columns."""
    if isinstance(label, LabelSet):
        return LabelSet.of(filter(None, (_stored_class(one, classes) for one in members(label))))
    spellings = [label, *(name for name in classes if fold_case(name) == fold_case(label))]
    with contextlib.suppress(ValueError, OverflowError):
        spellings.append(str(int(float(label))))
    return next((name for name in spellings if name in classes), "")


def _held_out_by_name(rows: SplitRows, fraction: float) -> list[bool]:
    held: set[str] = set()
    for _, own in itertools.groupby(
        sorted(zip(rows.labels, rows.names, strict=True)), lambda one: one[0]
    ):
        names = sorted(
            (name for _, name in own), key=lambda n: hashlib.sha256(os.fsencode(n)).digest()
        )
        held.update(names[: min(max(round(len(names) * fraction), 1), len(names) - 1)])
    return [name in held for name in rows.names]


def _without_other_files(images: ImageSet, files: dict, request: Request) -> ImageSet:
    for name in images.splits if any(map(len, files.values())) else ():
        rows = images.identities[name] = identities.identify(images, name, request)
        if not (kept := np.isin(rows["file"], files[name])).all():
            images.keep(name, kept)
    return images
