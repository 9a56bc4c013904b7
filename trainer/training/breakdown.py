"""The CSV files of `evaluate`: accuracy by class, and the prediction for each image."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from trainer import storage
from trainer.config import Run
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.split import Split
from trainer.errors import UsageError
from trainer.storage.text import csv_text

_OF_CLASSES = ["class", "name", "images", "top_1", "top_5"]
_OF_IMAGES = ["file", "label", "predicted", "name", "probability", "top_logit", "rank_of_label"]


class Prediction(NamedTuple):
    number: int
    """The image's place in its split."""
    label: int
    predicted: int
    rank: int
    """How many classes beat the true one."""
    probability: float
    top_logit: float


def check_destinations(run: Run) -> None:
    """Only an earlier file of the same kind is ever replaced."""
    if run.per_class_file and run.per_class_file == run.predictions_file:
        raise UsageError("--per_class and --predictions name the same file. Give each its own.")
    for path, titles in ((run.per_class_file, _OF_CLASSES), (run.predictions_file, _OF_IMAGES)):
        if not path:
            continue
        storage.check_writable(path)
        if storage.store_for(path).exists(path):
            with storage.store_for(path).open(path) as file:
                if not ",".join(titles).encode().startswith(file.read(20)):
                    raise UsageError(
                        f"{path} exists and holds something else. Choose another name."
                    )


def write_per_class(path: str, predictions: Sequence[Prediction], classes: list[str]) -> None:
    ranks = collections.defaultdict(list)
    for prediction in predictions:
        ranks[prediction.label].append(prediction.rank)
    rows = []
    for label, own in sorted(ranks.items()):
        top_1, top_5 = (sum(rank < k for rank in own) / len(own) for k in (1, 5))
        rows.append([classes[label], readable_name(classes[label]), len(own), top_1, top_5])
    _write(path, _OF_CLASSES, rows)


def write_predictions(
    path: str, predictions: Sequence[Prediction], classes: list[str], split: Split
) -> None:
    rows = []
    for file, p in zip(split.file_names(), sorted(predictions), strict=True):
        guess, figures = classes[p.predicted], (round(p.probability, 6), round(p.top_logit, 6))
        rows.append([file, classes[p.label], guess, readable_name(guess), *figures, p.rank + 1])
    _write(path, _OF_IMAGES, rows)


def _write(path: str, titles: list[str], rows: Sequence[Sequence[object]]) -> None:
    storage.store_for(path).write(path, csv_text(titles, rows).encode(errors="surrogateescape"))
