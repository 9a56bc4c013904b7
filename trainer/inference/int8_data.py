"""Finds the pictures on which `export --int8` calibrates and scores, before TensorFlow starts."""

from __future__ import annotations

import dataclasses
from typing import Any

from trainer import storage
from trainer.config import Config, Role, keys
from trainer.datasets import listing
from trainer.datasets.discovery import discover
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.table import SUFFIXES
from trainer.datasets.source import Request
from trainer.datasets.split import Split
from trainer.errors import LayoutError, UsageError
from trainer.inference.evaluate import open_validation
from trainer.inference.given_images import images_at
from trainer.monitor import Monitor
from trainer.records.run import RunDescription, RunFolder
from trainer.runs.known_pictures import KnownPictures
from trainer.runs.trained_model import TrainedModel, locate
from trainer.training.job import open_data


@dataclasses.dataclass(frozen=True)
class Int8Data:
    calibration: Split | list[str]
    """A split, or files without labels."""
    calibrated_on: str
    """What those are, for the card."""
    scored: ImageSet
    """Its labels are the model's."""


def find(given: Config, trained: TrainedModel, monitor: Monitor) -> Int8Data:
    options = trained.config.input
    if not (options.data_dir or options.validation_path):
        raise UsageError(
            "--int8 needs labelled pictures to calibrate and score on. Pass --data_dir."
        )
    try:
        return _from_labelled(trained, monitor)
    except UsageError as error:
        if trained.own_data:
            raise UsageError(
                f"--int8 needs the run's pictures, or others with --data_dir. {error}"
            ) from None
        is_run, folder = isinstance(trained.source, RunFolder), options.data_dir or ""
        if not (is_run and isinstance(error, LayoutError) and _holds_only_pictures(folder)):
            raise
    try:
        scored = _scored(locate(given.updated(_of_own_data(trained))), monitor)
    except UsageError as error:
        raise UsageError(
            f"The pictures in {folder} have no labels, so --int8 must score on the run's own. "
            f"{error}"
        ) from None
    return Int8Data(images_at(folder), "unlabelled", scored)


def _scored(trained: TrainedModel, monitor: Monitor) -> ImageSet:
    images = open_validation(trained, monitor)
    return images.for_model(trained.named_after(images.outputs).classes)


def _from_labelled(trained: TrainedModel, monitor: Monitor) -> Int8Data:
    config, scored = trained.config, _scored(trained, monitor)
    options = config.input
    has_both = options.holdout_fraction or len(discover(options.data_dir, options).split_names) > 1
    if not has_both:
        return Int8Data(scored.splits["validation"], "validation", scored)
    request = Request(options, monitor=monitor)
    images = KnownPictures.for_scoring(trained, request).open(open_data(config.runtime), request)
    return Int8Data(images.splits["train"], "training", scored)


def _holds_only_pictures(folder: str) -> bool:
    if not storage.store_for(folder).is_dir(folder):
        return False
    entries = listing.visible(storage.absolute(folder))
    return not any(entry.is_dir or entry.name.lower().endswith(SUFFIXES) for entry in entries)


def _of_own_data(trained: TrainedModel) -> dict[str, Any]:
    assert isinstance(trained.source, RunFolder)
    stored = RunDescription.read(trained.source.description).settings
    return {key: stored[key] for key in ("Input.data_dir", *keys(Role.DATA)) if key in stored}
