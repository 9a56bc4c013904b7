"""A sheet of the validation images that the model gets wrong most confidently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit

from trainer.config import Input
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.split import Split
from trainer.inference.score_files import Prediction
from trainer.monitor import counted
from trainer.training import sheets


def write(
    path: str, predictions: Sequence[Prediction], classes: list[str], split: Split, options: Input
) -> None:
    wrong = sorted((p for p in predictions if p.rank), key=lambda p: (-p.probability, p.number))
    captions = {}
    for mistake in wrong[: sheets.SHOWN]:
        label, guess = (readable_name(classes[i]) for i in (mistake.label, mistake.predicted))
        captions[mistake.number] = [f"{mistake.probability:.0%} {guess}", f"label: {label}"]
    _draw(path, captions, len(wrong), split, options)


def write_for_labels(
    path: str,
    logits: np.ndarray,
    truth: np.ndarray,
    yes: np.ndarray,
    names: list[str],
    split: Split,
    options: Input,
) -> None:
    """Shows each picture with the label about which the model is most confidently wrong."""
    errors = np.where(yes == truth, -np.inf, np.where(truth, -logits, logits))
    [wrong], captions = np.nonzero((yes != truth).any(1)), {}
    for number in wrong[np.argsort(-errors[wrong].max(1), kind="stable")][: sheets.SHOWN].tolist():
        label = errors[number].argmax()
        captions[number] = [
            f"{expit(logits[number, label]):.0%} {readable_name(names[label])}",
            "labelled so" if truth[number, label] else "not labelled so",
        ]
    _draw(path, captions, len(wrong), split, options)


def _draw(
    path: str, captions: Mapping[int, list[str]], count: int, split: Split, options: Input
) -> None:
    title = f"{counted(count, 'mistake')}, the most confident first, as the network saw them"
    sheets.draw(path, title, captions, split, options)
