"""Works out the row of each picture of a split, and caches that, since it takes a decoding."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Mapping
from typing import IO

import numpy as np

from trainer import storage
from trainer.datasets import likeness, pictures
from trainer.datasets.image_set import ImageSet
from trainer.datasets.pictures import Traits
from trainer.datasets.samples import Part, Sample
from trainer.datasets.source import Request
from trainer.datasets.split import FileSplit, Split
from trainer.datasets.workers import in_batches, in_parallel, in_threads
from trainer.records.pictures import (
    NO_ROWS,
    ROW,
    SPLIT_CODES,
    content_digest,
    file_digest,
    packed,
    rows_of_files,
    unpacked,
)


def identify(images: ImageSet, name: str, request: Request) -> np.ndarray:
    """The rows of a split, in order. Prepared data has those of its source."""
    split, listed = images.splits[name], images.manifest and images.manifest.splits[name]
    # Decoding these would delay a run on the largest sets by many minutes.
    decodes = not (listed or images.is_full_imagenet)
    if listed and (listed.pictures or listed.digests):
        old = rows_of_files(unpacked(listed.digests, "<u8"))
        rows = unpacked(listed.pictures).copy() if listed.pictures else old
    elif isinstance(split, FileSplit):
        table = images.table.get(name)
        rows = inspect_files(images, split.folder, split.names, request, decodes)
        rows["label"], rows["group"] = (
            split.labels,
            _groups(split.names, table.groups if table else {}),
        )
    else:
        rows = _rows_of_packed(split, name, request, decodes)
    rows["split"] = SPLIT_CODES[name]
    return rows


def identify_test(images: ImageSet, request: Request) -> np.ndarray:
    """The rows of loose test pictures, which are not among the splits that a command reads."""
    table = images.table["test"]
    rows = inspect_files(images, table.folder, table.names, request)
    rows["group"], rows["split"] = _groups(table.names, table.groups), SPLIT_CODES["test"]
    return rows


def _groups(names: list[str], groups: Mapping[str, str]) -> list[int]:
    digests = {name: content_digest(os.fsencode(name)) for name in set(groups.values()) if name}
    return [digests.get(groups.get(name, ""), 0) for name in names]


def inspect_files(
    images: ImageSet, folder: str, names: list[str], request: Request, decodes: bool = True
) -> np.ndarray:
    """Returns the files' rows, and notes their traits. Only new or changed ones are opened."""
    paths, remote = [storage.join(folder, name) for name in names], storage.is_remote(folder)
    stamps = (
        in_threads(request.monitor, "Checking", _stamp, paths) if remote else map(_stamp, paths)
    )
    keys, cache_key = np.fromiter(stamps, "<u8", len(paths)), ["pictures", folder, decodes]
    cached = request.cache.get(cache_key) or {"keys": "", "rows": "", "traits": []}
    known, rows, traits = (
        unpacked(cached["keys"], "<u8"),
        unpacked(cached["rows"]),
        cached["traits"],
    )
    if len(new := np.flatnonzero(~np.isin(keys, known))):
        work, tasks = functools.partial(_inspect, decodes=decodes), [paths[n] for n in new]
        found = list(in_batches(request.monitor, "Identifying pictures", work, tasks, remote, 4))
        known = np.concatenate([known, keys[new]])
        rows = np.concatenate([rows, np.frombuffer(b"".join(row for row, _ in found), ROW)])
        traits = traits + [one for _, one in found]
        # Lists may share a folder, so others stay, up to a bound. A decoder may yet be installed.
        is_kept = np.isin(known, keys) | (np.arange(len(known)) >= len(known) - 20 * len(keys))
        kept = np.flatnonzero(is_kept & np.array([not Traits(*one).needs_heic for one in traits]))
        entries = {"keys": packed(known[kept]), "rows": packed(rows[kept])}
        request.cache.put(cache_key, entries | {"traits": [traits[n] for n in kept]})
    order = np.argsort(known)
    places = order[np.searchsorted(known, keys, sorter=order)].tolist()
    images.inspected |= {path: Traits(*traits[n]) for path, n in zip(paths, places, strict=True)}
    return rows[places]


def _stamp(path: str) -> int:
    """A digest of the path, and of values that change whenever the file does."""
    facts: tuple[object, ...] = ()
    with contextlib.suppress(OSError):
        if storage.is_remote(path):
            facts = storage.store_for(path).stat(path)
        else:  # Unlike the modification time, tar and rsync cannot set the time of change back.
            stat = os.stat(path)
            facts = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return content_digest(ascii((path, facts)).encode())


def _inspect(path: str, decodes: bool) -> tuple[bytes, Traits]:
    try:
        with storage.store_for(path).open(path) as stored:
            file = io.BytesIO(stored.read()) if decodes else stored
            traits, (row, found) = pictures.inspect_picture(file), _row(file, decodes)
    except OSError:  # The run reports it when it reads it.
        traits, (row, found) = Traits(), _row(io.BytesIO(os.fsencode(path)), False)
    return row.tobytes(), traits._replace(digest=found.pixels, is_flat=bool(found.is_flat))


def _row(file: IO[bytes], decodes: bool) -> tuple[np.ndarray, likeness.Identity]:
    row, found = rows_of_files(np.array([file_digest(file)], "<u8")), likeness.Identity()
    if decodes:
        file.seek(0)
        with contextlib.suppress(pictures.BadImage):
            found = likeness.identify(file.read())
    row["pixels"], row["likeness"] = found.pixels, found.likeness
    return row, found


def _rows_of_packed(split: Split, name: str, request: Request, decodes: bool) -> np.ndarray:
    stats = [storage.store_for(path).stat(path) for path in split.paths]
    key = ["rows", split.folder, stats, content_digest(split.contents()), decodes]
    if (text := request.cache.get(key)) is None:
        found, done, remote = [NO_ROWS], 0, storage.is_remote(split.folder)
        work = functools.partial(_rows_of_part, decodes=decodes)
        with request.monitor.task(f"Identifying {name}", split.images) as update:
            for rows in in_parallel(work, split.parts(), split.images, remote):
                found.append(rows)
                update(done := done + len(rows), "")
        request.cache.put(key, text := packed(np.concatenate(found)))
    return unpacked(text).copy()


def _rows_of_part(part: Part, decodes: bool) -> np.ndarray:
    """An unreadable record is like no other, and is reported when the run reads it."""
    rows = rows_of_files(np.zeros(part.images, "<u8"))
    for number, sample in zip(range(part.images), part.samples(), strict=False):
        if isinstance(sample, Sample):
            rows[number] = _row(io.BytesIO(sample.content), decodes)[0][0]
            rows["label"][number] = sample.label
    return rows
