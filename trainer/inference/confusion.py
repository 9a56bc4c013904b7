"""The confusion matrix, or with many classes its cells that are not zero, as CSV and a picture."""

from __future__ import annotations

import collections
import io
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from trainer.datasets.labels.classes import readable_name
from trainer.errors import printable
from trainer.inference import score_files
from trainer.inference.score_files import Prediction
from trainer.storage import outputs

_MOST_IN_A_MATRIX, _MOST_NAMED, _MOST_COUNTED, _MOST_BARS, _LONGEST_NAME = 2000, 60, 25, 40, 24

Pairs = collections.Counter[tuple[int, int]]
"""The images of each label and prediction."""


def write(path: str, predictions: Sequence[Prediction], classes: list[str]) -> None:
    """Writes the classes that occur, as labels or as predictions."""
    pairs = collections.Counter((p.label, p.predicted) for p in predictions)
    used = sorted({number for pair in pairs for number in pair})
    # A dollar sign in a name is text, and a letter that the font lacks is no cause for alarm.
    with (
        matplotlib.rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        if len(used) <= _MOST_IN_A_MATRIX:
            counts = np.zeros((len(used), len(used)), np.int32)
            counts[tuple(np.searchsorted(used, list(pairs)).T)] = list(pairs.values())
            names = [classes[label] for label in used]
            rows = [[name, *row] for name, row in zip(names, counts.tolist(), strict=True)]
            titles, figure = [score_files.CONFUSION_CORNER, *names], _matrix(counts, names)
        else:
            rows = [[classes[a], classes[b], images] for (a, b), images in sorted(pairs.items())]
            titles, figure = score_files.OF_PAIRS, _commonest_mistakes(pairs, classes)
        score_files.write_table(path, titles, rows)
        figure.savefig(content := io.BytesIO(), format="png")
    outputs.write_picture(score_files.picture_beside(path), Image.open(content))


def _shown(name: str) -> str:
    name = printable(readable_name(name))
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _commonest_mistakes(pairs: Pairs, classes: list[str]) -> Figure:
    wrong = collections.Counter(
        {(a, b): images for (a, b), images in sorted(pairs.items()) if a != b}
    )
    commonest = dict(wrong.most_common(_MOST_BARS))
    figure = Figure((10, 2 + 0.22 * len(commonest)), dpi=110, layout="constrained")
    axes, places = figure.subplots(), range(len(commonest))
    axes.bar_label(axes.barh(places, list(commonest.values())), padding=3)
    axes.set_yticks(places, [f"{_shown(classes[a])} → {_shown(classes[b])}" for a, b in commonest])
    axes.invert_yaxis()
    title = f"{wrong.total():,} of {pairs.total():,} images are wrong; the commonest mistakes"
    axes.set(xlabel="Images", ylabel="Label → predicted", title=title, xticks=[])
    return figure


def _matrix(counts: np.ndarray, names: list[str]) -> Figure:
    side = min(4 + 0.3 * len(names), 13)
    figure = Figure((side + 1, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    drawn = axes.imshow(shares, "Blues", vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(drawn, label="% of the label's images", shrink=0.7)
    axes.set(xlabel="Predicted", ylabel="Label", title=f"{counts.sum():,} validation images")
    if len(names) <= _MOST_NAMED:
        shown = list(map(_shown, names))
        axes.set_xticks(range(len(names)), shown, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), shown)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_COUNTED else ():
        colour = "white" if shares[row, column] > 55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=9)
    return figure
