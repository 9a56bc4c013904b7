"""Lets a run from an earlier release go on as it began: its settings, checkpoints and data."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping

from trainer import storage
from trainer.config import Config, Layer, operative
from trainer.config.migrations import BEFORE_THEY_EXISTED, upgraded
from trainer.config.resolution import Brought, load, resolve
from trainer.config.settings import USER
from trainer.datasets import listing, split_names
from trainer.datasets.discovery import discover, index_and_check
from trainer.datasets.image_set import READING_VERSION, ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import are_imagenets, are_numbers
from trainer.datasets.labels.label_files import LabelFile
from trainer.datasets.labels.table import SUFFIXES
from trainer.datasets.source import SPLITS, Request
from trainer.errors import UsageError
from trainer.records.digests import PictureRecord
from trainer.records.run import (
    Credit,
    DataDescription,
    Progress,
    RunDescription,
    RunFolder,
    TrainedAs,
)
from trainer.runs.checkpoints import Checkpoints
from trainer.storage.shipped import GIN_DIR

log = logging.getLogger(__name__)

_MAX_DEPTH, _MAX_SUBFOLDERS = 6, 50
# The first finetune.gin is more like the recipes for ImageNet than like today's.
_FIRST_FINETUNE = {
    "Recipe.optimizer": "sgd",
    "Recipe.weight_decay": 1e-4,
    "Recipe.head_rate_factor": 1,
    "Recipe.class_weights": None,
    "Recipe.scale_learning_rate": True,
}


def read_description(folder: RunFolder) -> RunDescription | None:
    """The folder's run.json, with a value for every field and setting that has been added since."""
    run = RunDescription.read_if_present(folder.description)
    if run is None:
        return None
    settings = operative.to_json(Config()) | upgraded(run.settings)
    bound = (key for key, source in (run.sources or {}).items() if source == USER)
    replaced = {key: run.settings[key] for key in bound if run.settings[key] != settings[key]}
    named = {"weights": settings["Model.weights"], "teacher": settings["Recipe.teacher"]}
    credits = [Credit.of(source, role=role) for role, source in named.items() if source]
    added = {"settings": settings, "ignored": run.ignored | replaced}
    return run.model_copy(update=added | ({"credits": credits} if run.credits is None else {}))


def sources(stored: RunDescription, given: Config, brought: Brought) -> Mapping[str, str]:
    """A run that did not store its gin files began with these, unless others fit far better."""
    if stored.sources is not None:
        return stored.sources
    today = resolve(given.given, brought)
    shipped = {key: source for key, source in today.sources.items() if source != USER}
    ignored = {*BEFORE_THEY_EXISTED, *brought.weights, *(today.sources.keys() - shipped.keys())}

    def differences(candidate: Config) -> int:
        settings = operative.result_settings(operative.to_json(candidate))
        return sum(settings[key] != stored.settings[key] for key in settings.keys() - ignored)

    # --weights did not always bring finetune.gin.
    own = [today, resolve([*given.given, Layer({"Recipe.fine_tuning": False})], brought)]
    own += [today.updated(_FIRST_FINETUNE)] * ("finetune.gin" in shipped.values())
    recipes = [load([f], ()) for f in (GIN_DIR / "finetune.gin", *GIN_DIR.glob("recipes/*.gin"))]
    return shipped if min(map(differences, own)) <= 2 * min(map(differences, recipes)) else {}


def with_settings(progress: Progress, folder: RunFolder, run: RunDescription) -> Progress:
    """A checkpoint without settings has the run's, unless that has other classes by now."""
    if progress.trained_as or progress.classes_version != run.classes_version:
        return progress
    settings = operative.result_settings(run.settings)
    if not Checkpoints(folder.checkpoints).has_average(progress.step):
        settings["Recipe.ema_decay"] = 0
    return progress.model_copy(update={"trained_as": TrainedAs(settings=settings, data=run.data)})


def give_checkpoints_their_settings(folder: RunFolder, run: RunDescription) -> None:
    """Old checkpoints rely on the settings in run.json, which a launch is about to replace."""
    checkpoints = Checkpoints(folder.checkpoints)
    for progress in checkpoints.sound_progress():
        if (migrated := with_settings(progress, folder, run)) is not progress:
            checkpoints.write_progress(migrated)


def picture_record(folder: RunFolder, request: Request) -> PictureRecord | None:
    """A run without a record has it worked out from its data, where it was or where it is now."""
    record = PictureRecord.read_if_present(folder.pictures)
    if record or not (run := read_description(folder)):
        return record
    if run.data.reading_version >= READING_VERSION:
        raise UsageError(
            f"{folder.pictures} is missing, and without it a score could be of pictures that the "
            "run has trained on. Restore it from a copy."
        )
    if len(run.data.classes) == 1000 and are_imagenets(run.data.classes):
        return PictureRecord()
    own = {k: v for k, v in run.settings.items() if k.startswith("Input.") and k != "Input.augment"}
    options, nearest = Config().updated(own).input, None
    for place in dict.fromkeys(filter(None, [options.data_dir, request.options.data_dir])):
        there = Request(dataclasses.replace(options, data_dir=place), SPLITS, request.cache)
        there = dataclasses.replace(there, monitor=request.monitor, keeps_earlier_splits=True)
        with contextlib.suppress(UsageError):
            images = opened_as_before(_indexed, there, run.data, quietly=True)
            if images.fingerprint() == run.data.fingerprint:
                return images.pictures
            nearest = nearest or (images.pictures if place == options.data_dir else None)
    log.warning(
        "The run in %s is from a release that kept no record of its pictures, and its data has "
        "moved or changed, so it is not certain which pictures it has trained on.",
        folder.path,
    )
    return nearest


def _indexed(request: Request) -> ImageSet:
    source = discover(request.options.data_dir, request.options)
    (images := index_and_check(source, request, look=False, in_place=True)).require(*SPLITS)
    return images


def opened_as_before(
    open_with: Callable[[Request], ImageSet],
    request: Request,
    stored: DataDescription | None,
    quietly: bool = False,
) -> ImageSet:
    """Today's reading, unless only another gives the very images and labels that the run knows."""
    if stored is None or not _may_differ(stored):
        return open_with(request)
    try:
        today: ImageSet | UsageError = open_with(request)
    except UsageError as error:
        today = error
    if isinstance(today, UsageError) or today.fingerprint() != stored.fingerprint:
        for other in _other_requests(request, stored):
            with contextlib.suppress(UsageError):
                if (images := open_with(other)).fingerprint() == stored.fingerprint:
                    log.log(
                        logging.DEBUG if quietly else logging.WARNING,
                        "The data is read as when this run began. A new run would read it "
                        "otherwise.",
                    )
                    images.read_as_before = True
                    return images
    if isinstance(today, UsageError):
        raise today
    return today


def scored_as_before(
    open_with: Callable[[Request], ImageSet], request: Request, stored: DataDescription | None
) -> ImageSet:
    """Opens a run's own validation images, and the training split only if those look different."""
    if stored is None or not _may_differ(stored) or request.scores_test:
        return open_with(request)
    with contextlib.suppress(UsageError):
        today = open_with(request)
        count = today.splits["validation"].images + today.trained_images
        same_count = count == stored.validation_images
        if same_count and set(today.classes) <= set(stored.classes):
            return today
    with contextlib.suppress(UsageError):
        whole = opened_as_before(open_with, dataclasses.replace(request, splits=SPLITS), stored)
        if whole.read_as_before:
            return whole
    return open_with(request)


def _may_differ(stored: DataDescription) -> bool:
    return stored.reading_version < READING_VERSION or stored.read_as_before


def _other_requests(request: Request, stored: DataDescription) -> Iterator[Request]:
    request = dataclasses.replace(request, keeps_earlier_splits=True)
    yield (request := dataclasses.replace(request, earlier_classes=tuple(stored.classes)))
    # The files that gave the labels, as in "train.csv and val.csv, numbered by classes.txt".
    sources = [one.partition(", ")[0] for one in (stored.labels_from or "").split(" and ")]
    used = [one.removeprefix("the folders in ") for one in sources if one.endswith(SUFFIXES)]
    with contextlib.suppress(UsageError):
        places = discover(request.options.data_dir, request.options).label_places
        files = (f.path for f in LabelFile.all_in(places) if not class_lists.is_one(f.path))
        unused = tuple(file for file in files if not file.endswith(tuple(used)))
        options = dataclasses.replace(request.options, ignore_files=unused)
        yield dataclasses.replace(request, options=options)
        if stored.form == "lists" and used:
            last = None if options.holdout_fraction else used[-1]
            options = dataclasses.replace(options, train_path=used[0], validation_path=last)
            yield dataclasses.replace(request, options=options)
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
    found = next((name for name in names if split_names.split_role(name) == "validation"), None)
    return storage.join(parent, found) if found and not request.options.holdout_fraction else None
