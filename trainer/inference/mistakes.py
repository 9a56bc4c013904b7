"""A sheet of the validation images that the model gets wrong most confidently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image
from scipy.special import expit

from trainer.config import Input
from trainer.datasets import contact_sheet
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.split import Split
from trainer.inference.score_files import Prediction
from trainer.monitor import counted
from trainer.pipeline.readers import create_reader
from trainer.pipeline.transforms import evaluation_crop
from trainer.storage import outputs

_SHOWN = 32


def write(
    path: str, predictions: Sequence[Prediction], classes: list[str], split: Split, options: Input
) -> None:
    wrong = sorted((p for p in predictions if p.rank), key=lambda p: (-p.probability, p.number))
    captions = {}
    for mistake in wrong[:_SHOWN]:
        label, guess = (readable_name(classes[i]) for i in (mistake.label, mistake.predicted))
        captions[mistake.number] = [f"{mistake.probability:.0%} {guess}", f"label: {label}"]
    _draw(path, captions, len(wrong), split, options)


def write_for_labels(
    path: str, logits: np.ndarray, truth: np.ndarray, names: list[str], split: Split, options: Input
) -> None:
    """Shows each picture with the label about which the model is most confidently wrong."""
    errors = np.where(truth, -logits, logits)
    [wrong], captions = np.nonzero(((logits > 0) != truth).any(1)), {}
    for number in wrong[np.argsort(-errors[wrong].max(1), kind="stable")][:_SHOWN].tolist():
        label = errors[number].argmax()
        captions[number] = [
            f"{expit(logits[number, label]):.0%} {readable_name(names[label])}",
            "labelled so" if truth[number, label] else "not labelled so",
        ]
    _draw(path, captions, len(wrong), split, options)


def _draw(
    path: str, captions: Mapping[int, list[str]], count: int, split: Split, options: Input
) -> None:
    reader, files, tiles = create_reader(split), list(split.file_names()), []
    with tf.device("CPU:0"):
        open_image = reader.opener()
        cropped = tf.function(lambda item: evaluation_crop(open_image(item)[0], options))
        for number, lines in captions.items():
            [item] = reader.in_order(number, number + 1)
            file = files[number].rpartition("/")[2]
            tiles.append((Image.fromarray(cropped(item).numpy()), [*lines, file]))
    title = f"{counted(count, 'mistake')}, the most confident first, as the network saw them"
    outputs.write_picture(path, contact_sheet.captioned(tiles, title))
