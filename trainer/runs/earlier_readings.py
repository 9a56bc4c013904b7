"""Lets a run go on with its data as an earlier release read it, where that was not wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Callable, Iterator

from trainer import storage
from trainer.datasets import listing, split_names
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import are_numbers
from trainer.datasets.source import Request
from trainer.errors import UsageError
from trainer.records.run import DataDescription

log = logging.getLogger(__name__)

_MAX_DEPTH, _MAX_SUBFOLDERS = 6, 50


def opened_as_before(
    open_with: Callable[[Request], ImageSet], request: Request, stored: DataDescription | None
) -> ImageSet:
    """Today's reading, unless only another gives the very images and labels that the run knows."""
    if stored is None or (stored.labels_from is not None and not stored.read_as_before):
        return open_with(request)
    try:
        today: ImageSet | UsageError = open_with(request)
    except UsageError as error:
        today = error
    if isinstance(today, UsageError) or today.fingerprint() != stored.fingerprint:
        for other in _other_requests(request, stored):
            with contextlib.suppress(UsageError):
                if (images := open_with(other)).fingerprint() == stored.fingerprint:
                    log.warning(
                        "The data is read as when this run began. A new run would read it "
                        "otherwise."
                    )
                    images.read_as_before = True
                    return images
    if isinstance(today, UsageError):
        raise today
    return today


def _other_requests(request: Request, stored: DataDescription) -> Iterator[Request]:
    if are_numbers(stored.classes):
        yield dataclasses.replace(request, numbers_only=True)
    level = [storage.absolute(request.options.data_dir or ".")]
    for _ in range(_MAX_DEPTH if "TF" not in stored.form else 0):
        below = []
        for folder in level:
            names = [entry.name for entry in listing.visible(folder) if entry.is_dir]
            if sorted(names) == sorted(stored.classes):
                options = dataclasses.replace(
                    request.options, train_path=folder, validation_path=_beside(folder, request)
                )
                yield dataclasses.replace(request, options=options)
            elif len(names) <= _MAX_SUBFOLDERS:
                below += [storage.join(folder, name) for name in names]
        level = below


def _beside(train: str, request: Request) -> str | None:
    parent = posixpath.dirname(train)
    names = (entry.name for entry in listing.visible(parent) if entry.is_dir)
    found = next((name for name in names if split_names.role_of(name) == "validation"), None)
    return storage.join(parent, found) if found and not request.options.holdout_fraction else None
