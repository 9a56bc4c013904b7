"""The confusion matrix, as a CSV file and a picture."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from trainer.datasets.labels.classes import readable_name
from trainer.errors import printable
from trainer.training import breakdown
from trainer.training.breakdown import Prediction

_MOST_NAMED, _MOST_COUNTED, _LONGEST_NAME = 60, 25, 24


def write(path: str, predictions: Sequence[Prediction], classes: list[str]) -> None:
    """Of the classes that occur, as labels or as predictions."""
    pairs = np.array([(prediction.label, prediction.predicted) for prediction in predictions])
    used, places = np.unique(pairs, return_inverse=True)
    counts = np.zeros((len(used), len(used)), np.int32)
    np.add.at(counts, tuple(places.reshape(-1, 2).T), 1)
    names = [classes[label] for label in used]
    rows = [[name, *row] for name, row in zip(names, counts.tolist(), strict=True)]
    breakdown.write_table(path, [breakdown.CONFUSION_CORNER, *names], rows)
    # A dollar sign in a name is text, and a letter that the font lacks is no cause for alarm.
    with (
        matplotlib.rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        breakdown.write_picture(breakdown.picture_beside(path), _picture(counts, names))


def _picture(counts: np.ndarray, names: list[str]) -> Image.Image:
    side = min(4 + 0.3 * len(names), 13)
    figure = Figure((side + 1, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    drawn = axes.imshow(shares, "Blues", vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(drawn, label="% of the label's images", shrink=0.7)
    axes.set(xlabel="Predicted", ylabel="Label", title=f"{counts.sum():,} validation images")
    if len(names) <= _MOST_NAMED:
        shown = [printable(readable_name(name)) for name in names]
        shown = [n if len(n) <= _LONGEST_NAME else f"{n[: _LONGEST_NAME - 1]}…" for n in shown]
        axes.set_xticks(range(len(names)), shown, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), shown)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_COUNTED else ():
        colour = "white" if shares[row, column] > 55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=9)
    figure.savefig(content := io.BytesIO(), format="png")
    return Image.open(content)
