"""The files of `evaluate`: where they go, the scores by class, and each image's prediction."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from trainer.config import Config
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.labels.label_sets import LabelSet
from trainer.datasets.split import Split
from trainer.errors import UsageError
from trainer.records.run import LabelScores
from trainer.storage import outputs
from trainer.storage.text import path_cell

_OF_CLASSES = ["class", "name", "images", "top_1", "top_5", "precision", "f1"]
CONFUSION_CORNER = "label \\ predicted"
OF_PAIRS = ["label", "predicted", "images"]
_OF_IMAGES = ["file", "label", "predicted", "name", "probability", "top_logit", "rank_of_label"]
_OF_LABELS = ["class", "name", "images", "average_precision", "precision", "recall", "f1"]
_OF_LABELLED_IMAGES = ["file", "labels", "predicted"]


class Prediction(NamedTuple):
    number: int
    """The image's place in its split."""
    label: int
    predicted: int
    rank: int
    """How many classes beat the true one."""
    probability: float
    top_logit: float


def picture_beside(table: str) -> str:
    return f"{os.path.splitext(table)[0]}.png"


def destinations(config: Config) -> list[str]:
    return [path for path, _, _ in _files(config)]


def _files(config: Config) -> list[tuple[str, str, str]]:
    """Each file's path, flag and kind."""
    run = config.run
    files = [
        (run.per_class_file, "--per_class", outputs.PER_CLASS),
        (run.predictions_file, "--predictions", outputs.PER_IMAGE),
        (run.confusion_file, "--confusion", outputs.CONFUSION),
        (run.confusion_file and picture_beside(run.confusion_file), "--confusion", outputs.PICTURE),
        (run.mistakes_file, "--mistakes", outputs.PICTURE),
    ]
    return [(path, flag, mark) for path, flag, mark in files if path]


def check_destinations(config: Config) -> None:
    """Only an earlier file of the same kind is ever replaced."""
    run = config.run
    if (run.confusion_file or "").lower().endswith(".png"):
        raise UsageError("--confusion takes a FILE.csv, and draws FILE.png beside it.")
    if not (run.mistakes_file or ".png").lower().endswith(".png"):
        raise UsageError("--mistakes draws a PNG. Give it a name that ends in .png.")
    for (path, flag, _), (other, other_flag, _) in itertools.combinations(_files(config), 2):
        if path == other:
            raise UsageError(f"{flag} and {other_flag} name the same file. Give each its own.")
    for path, _, kind in _files(config):
        outputs.check_replaceable(path, kind)


def write_per_class(path: str, predictions: Sequence[Prediction], classes: list[str]) -> None:
    ranks = collections.defaultdict(list)
    for prediction in predictions:
        ranks[prediction.label].append(prediction.rank)
    rows, guessed = [], collections.Counter(prediction.predicted for prediction in predictions)
    for label, own in sorted(ranks.items()):
        hits, name = own.count(0), classes[label]
        recalls = [hits / len(own), sum(rank < 5 for rank in own) / len(own)]
        precision = hits / guessed[label] if guessed[label] else None
        f1 = 2 * hits / (len(own) + guessed[label])
        rows.append([name, readable_name(name), len(own), *recalls, precision, f1])
    write_table(path, _OF_CLASSES, rows)


def write_predictions(
    path: str, predictions: Sequence[Prediction], classes: list[str], split: Split
) -> None:
    rows = []
    for file, p in zip(split.file_names(), sorted(predictions), strict=True):
        guess, figures = classes[p.predicted], (round(p.probability, 6), round(p.top_logit, 6))
        names = path_cell(file), classes[p.label], guess, readable_name(guess)
        rows.append([*names, *figures, p.rank + 1])
    write_table(path, _OF_IMAGES, rows)


def write_per_label(path: str, per_label: Mapping[str, LabelScores]) -> None:
    rows = [
        [name, readable_name(name), *(getattr(scores, title) for title in _OF_LABELS[2:])]
        for name, scores in per_label.items()
    ]
    write_table(path, _OF_LABELS, rows)


def write_label_predictions(
    path: str,
    logits: np.ndarray,
    truth: np.ndarray,
    yes: np.ndarray,
    names: list[str],
    split: Split,
) -> None:
    rows = (
        [
            path_cell(file),
            *(LabelSet.of(itertools.compress(names, marks)) for marks in (true, said)),
            *expit(own.astype(float)).round(6).tolist(),
        ]
        for file, own, true, said in zip(split.file_names(), logits, truth, yes, strict=True)
    )
    write_table(path, [*_OF_LABELLED_IMAGES, *probability_titles(names)], rows)


def probability_titles(names: Sequence[str]) -> list[str]:
    """The prefix keeps a label that is named `file` apart from that column."""
    return [f"probability of {name}" for name in names]


def write_table(path: str, titles: list[str], rows: Iterable[Sequence[object]]) -> None:
    with outputs.table(path, titles) as write:
        for row in rows:
            write(row)
