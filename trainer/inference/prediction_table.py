"""The file of `predict --csv`, with a row for each picture."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trainer import storage
from trainer.datasets.labels.label_sets import LabelSet
from trainer.errors import UsageError
from trainer.inference.score_files import probability_titles
from trainer.storage import outputs
from trainer.storage.text import path_cell


def checked_path(path: str) -> str:
    """Only an earlier table of this kind is ever replaced."""
    if not path.lower().endswith(".csv"):
        raise UsageError("--csv writes a table. Give it a name that ends in .csv.")
    path = storage.absolute(path)
    outputs.check_replaceable(path, outputs.PREDICT_TABLE)
    return path


@contextlib.contextmanager
def opened(
    path: str | None, classes: list[str], top: int, several: bool, marks_unfamiliar: bool
) -> Iterator[Callable[[Mapping[str, Any], np.ndarray], None]]:
    """Yields a function that writes a prediction, given all its probabilities."""
    if path is None:
        yield lambda prediction, probabilities: None
        return
    places = ["", *(f"_{place}" for place in range(2, min(top, len(classes)) + 1))]
    of_classes = [
        title + place for place in places for title in ("predicted", "name", "probability")
    ]
    titles = ["predicted", *probability_titles(classes)] if several else of_classes

    def write(prediction: Mapping[str, Any], probabilities: np.ndarray) -> None:
        if several:
            cells = [
                LabelSet.of(prediction["labels"]),
                *probabilities.astype(float).round(6).tolist(),
            ]
        else:
            guesses = (
                (g["class"], g["name"], round(g["probability"], 6)) for g in prediction["top"]
            )
            cells = [cell for guess in guesses for cell in guess]
        write_row([path_cell(prediction["file"]), *cells, *(prediction[key] for key in last)])

    last = ["unfamiliar"] if marks_unfamiliar else []
    with outputs.table(path, ["file", *titles, *last]) as write_row:
        yield write
