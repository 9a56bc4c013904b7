"""Checks that every data set gets, whatever its format, since a reader can guess wrongly."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable

import numpy as np

from trainer import storage
from trainer.config import Input
from trainer.datasets import pictures, split_names
from trainer.datasets.conversion import read_first_samples
from trainer.datasets.image_set import ImageSet
from trainer.datasets.samples import Sample, read_item
from trainer.datasets.source import Request, Source
from trainer.datasets.split import IndexedSplit
from trainer.errors import LayoutError, abridge, printable
from trainer.monitor import counted
from trainer.records.pictures import NO_ROWS

_MAX_DECODED, _THUMBNAIL = 50, 128
_NEARLY_ALL, _FEWEST_FLAT = 0.9, 8
_RARE_SHARE = 0.03


def check_labels(images: ImageSet, source: Source, request: Request) -> None:
    """Reports class names and counts that suggest that the layout was misread."""
    classes = images.outputs
    if source.test_split and "validation" in images.splits and not request.scores_test:
        images.add_caveat(
            f"There is no validation split, so the labelled test split ({source.test_split}) "
            "serves for validation. Choosing a checkpoint by its score makes that score too high"
        )
    like_splits = [name for name in classes if split_names.split_role(name) and name != "dev"]
    # A model that knows the class by name can be scored on it alone.
    if len(images.classes) == 1 and request.splits != ("validation",):
        problem = (
            f"{images.root} has a single class, {printable(images.classes[0])}, so its labels were "
            "probably not found."
        )
        images.problems.append(str(LayoutError(problem)))
    elif len(like_splits) == len(classes) > 1:
        problem = f"The classes in {images.root} would be {abridge(classes)}, which are splits."
        images.problems.append(str(LayoutError(problem)))
    elif like_splits and (len(classes) < 50 or len(like_splits) > 1):
        images.notes.append(
            f"Some classes are named like splits: {abridge(like_splits)}. If they are splits, set "
            "Input.train_path and Input.validation_path."
        )
    if images.multi_label and all(len(own) == 1 for own in images.label_sets):
        images.notes.append(
            "Input.multi_label is set, but every picture has exactly one label. To give one "
            "several, separate them with semicolons in a table."
        )
    if images.is_imbalanced:
        counts = dict(zip(classes, images.per_class["train"], strict=True))
        most, least = (pick(counts, key=counts.__getitem__) for pick in (max, min))
        images.notes.append(
            f"The training classes are imbalanced: {printable(most)} has {counts[most]:,} images "
            f"and {printable(least)} has {counts[least]:,}. Top-1 can hide that small classes "
            "fail, so go by the mean per class. Recipe.class_weights = 'balanced' helps them."
        )


def check_pictures(images: ImageSet, request: Request) -> None:
    """Reports a set of one flat colour, and pictures that are in two classes.

    `prepare` has checked prepared data.
    """
    if images.manifest or images.is_settled:
        return
    if colour := _flat_colour(images, request):
        images.problems.append(
            f"Nearly all the pictures in {images.root} decode to one flat colour, {colour}, so "
            "nothing can be learnt from them. Open one in a viewer, and check "
            "Input.transparency and Input.sample_range."
        )
    places = collections.defaultdict[int, dict[int, str]](dict)
    known = {name: rows for name, rows in images.identities.items() if name in images.splits}
    digests, counts = np.unique(
        np.concatenate([NO_ROWS, *known.values()])["pixels"], return_counts=True
    )
    for name, rows in known.items():
        split = images.splits[name]
        for n in np.flatnonzero(np.isin(rows["pixels"], digests[(counts > 1) & (digests > 0)])):
            place = split.names[n] if split.loose_files else f"{name} image {n + 1}"
            places[rows["pixels"][n]].setdefault(rows["label"][n], place)
    twice = sorted(
        " and ".join(f"{place} ({images.classes[label]})" for label, place in own.items())
        for own in places.values()
        if len(own) > 1
    )
    if twice:
        is_rare = len(twice) <= max(_RARE_SHARE * counts.sum(), 1) or images.is_imagenet
        (images.notes if is_rare else images.problems).append(
            f"More than one class has the same picture, {counted(len(twice), 'time')}: "
            f"{abridge(twice, 3)}. Keep each in one class, or leave them out with "
            "Input.ignore_files."
        )


def _flat_colour(images: ImageSet, request: Request) -> object:
    """Decodes a few pictures from all over the local splits."""
    reading = images.reading(request.options)._replace(shrink_to=_THUMBNAIL)
    colours: list[object] = []
    for split in (one for one in images.splits.values() if not storage.is_remote(one.folder)):
        if isinstance(split, IndexedSplit):
            spread = range(0, split.images, split.images // _MAX_DECODED + 1)
            found: Iterable[object] = map(read_item, split.items_at(spread))
        else:
            found = itertools.islice(read_first_samples(split), _MAX_DECODED)
        for sample in (one for one in found if isinstance(one, Sample)):
            # Once enough of them have more than one colour, the rest need not be decoded.
            if colours.count(None) > (1 - _NEARLY_ALL) * 2 * _MAX_DECODED:
                return None
            with contextlib.suppress(pictures.BadImage):  # Training reports it when it reads it.
                only = pictures.decode(sample.content, reading).getcolors(1)
                colours.append(only[0][1] if only else None)
    [(colour, count)] = collections.Counter(colours or [None]).most_common(1)
    return colour if count >= max(_NEARLY_ALL * len(colours), _FEWEST_FLAT) else None


def most_damaged(images: int, options: Input) -> float:
    """Returns how many images `--skip_damaged` may skip. Even a tiny set is allowed a few."""
    return max(options.max_damaged_share * images, 3)
