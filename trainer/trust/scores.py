"""Scores with their 95% intervals, from each picture's result.

`units` ties the pictures of a group or of copies together, which tend to be wrong together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, stdtrit

from trainer.records.run import Interval, LabelScores, Scores

_Z = 1.959964
_RESAMPLES, _MOST_VALUES_RESAMPLED = 400, 10**8


def wilson(share: float, pictures: float) -> Interval:
    centre = (share * pictures + _Z**2 / 2) / (pictures + _Z**2)
    half = _Z * math.sqrt(max(pictures * share * (1 - share), 0) + _Z**2 / 4) / (pictures + _Z**2)
    return max(min(centre - half, share), 0), min(max(centre + half, share), 1)


def _worth(hits: np.ndarray, units: np.ndarray) -> float:
    """What a picture is worth beside an independent one, by how the groups' scores vary."""
    own = np.unique(units, return_inverse=True)[1]
    sizes, share = np.bincount(own), hits.mean()
    least = len(hits) / np.sum(sizes**2.0)
    if share in (0, 1) or len(sizes) == 1:  # Nothing shows that a group is more than one picture.
        return least
    pictures, groups = len(hits), len(sizes)
    within = pictures * share * (1 - share) * pictures / (pictures - 1)
    between = np.sum((np.bincount(own, hits) - share * sizes) ** 2) * groups / (groups - 1)
    worth = within / max(between, within)
    # A few groups may score alike by chance. This is Korn and Graubard's allowance for that.
    few = (stdtrit(pictures - 1, 0.975) / stdtrit(groups - 1, 0.975)) ** 2
    return max(worth * few, least)


def with_intervals(
    scores: Scores, class_hits: np.ndarray, class_sizes: np.ndarray, worth: Sequence[float] = (1, 1)
) -> Scores:
    """Adds the mean per class too. `worth` is that of a picture for top-1 and for top-5."""
    hits, sizes = class_hits[class_sizes > 0], class_sizes[class_sizes > 0]
    mean = float(np.mean(hits / sizes))
    added = {
        "mean_class_top_1": mean,
        "mean_class_top_1_interval": wilson(mean, worth[0] * len(sizes) ** 2 / np.sum(1 / sizes)),
        "top_1_interval": wilson(scores.top_1 or 0, worth[0] * scores.images),
        "top_5_interval": wilson(scores.top_5 or 0, worth[1] * scores.images),
    }
    return Scores.model_validate(scores.model_dump() | added)


def of_ranks(
    ranks: np.ndarray, losses: np.ndarray, labels: np.ndarray, units: np.ndarray
) -> Scores:
    first, among_five = ranks < 1, ranks < 5
    scores = Scores.from_sums([losses.sum(dtype=float), first.sum(), among_five.sum(), len(ranks)])
    assert scores
    worth = [_worth(hits, units) for hits in (first, among_five)]
    return with_intervals(scores, np.bincount(labels, first), np.bincount(labels), worth)


def of_logits(logits: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Scores:
    """A tie goes to the lower class, as on the devices."""
    own = np.take_along_axis(logits, labels[:, None], 1)
    beats = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))
    losses = -np.take_along_axis(log_softmax(logits, 1), labels[:, None], 1)
    return of_ranks(beats.sum(1), losses, labels, units)


def multi_hot(label_sets: Sequence[Sequence[int]], labels: int) -> np.ndarray:
    truth = np.zeros((len(label_sets), labels), bool)
    for row, own in zip(truth, label_sets, strict=True):
        row[list(own)] = True
    return truth


def of_labels(
    logits: np.ndarray,
    truth: np.ndarray,
    names: Sequence[str],
    yes: np.ndarray | None = None,
    units: np.ndarray | None = None,
) -> Scores:
    """For several labels to a picture. Means are over the labels that occur.

    `yes` marks the labels that are predicted, if those are not the ones above a half.
    """
    with np.errstate(invalid="ignore"):
        loss = float(np.logaddexp(0, np.where(truth, -logits, logits)).mean(dtype=np.float64))
    logits = np.nan_to_num(logits, nan=-np.inf)
    yes = logits > 0 if yes is None else yes
    units = np.arange(len(truth)) if units is None else units
    weights = _resamples(units, int(truth.size))
    each = [_score_label(logits[:, n], truth[:, n], yes[:, n], weights) for n in range(len(names))]
    occurring = np.maximum(np.sum([occurs for _, _, occurs in each], 0), 1)
    means = np.sum([figures for _, figures, _ in each], 0) / occurring
    # Rare labels bias a resample, so only the resamples' spread is taken.
    ends = np.quantile(means[:, 1:] - np.median(means[:, 1:], 1)[:, None], [0.025, 0.975], 1)
    # Without a mistake all resamples agree, yet a few true labels do not prove a model perfect.
    marks = max(truth.sum() * len(np.unique(units)) / len(units), 1)
    of_precision, of_f1 = (
        _covering(np.clip(mean + own, 0, 1).tolist(), wilson(mean, marks))
        for mean, own in zip(means[:, 0].tolist(), ends.T, strict=True)
    )
    return Scores(
        loss=loss if math.isfinite(loss) else None,
        images=len(logits),
        mean_average_precision=means[0, 0],
        mean_average_precision_interval=of_precision,
        mean_f1=means[1, 0],
        mean_f1_interval=of_f1,
        per_label={name: scores for name, (scores, _, _) in zip(names, each, strict=True)},
    )


def _covering(one: Sequence[float], other: Interval) -> Interval:
    return min(one[0], other[0]), max(one[1], other[1])


def _resamples(units: np.ndarray, values: int) -> np.ndarray:
    """How often each picture counts: once in the first row, and then in draws of whole groups."""
    own, random = np.unique(units, return_inverse=True)[1], np.random.default_rng(0)
    count, draws = own.max() + 1, int(np.clip(_MOST_VALUES_RESAMPLED // values, 20, _RESAMPLES))
    drawn = [np.bincount(random.integers(count, size=count), None, count) for _ in range(draws)]
    return np.array([np.ones(count), *drawn], np.float32)[:, own]


def _score_label(
    logits: np.ndarray, truth: np.ndarray, yes: np.ndarray, weights: np.ndarray
) -> tuple[LabelScores, np.ndarray, np.ndarray]:
    """Its scores, its average precision and F1 in each resample, and whether it occurs there."""
    order = np.argsort(-logits)
    # Counting all that score at least as high as each true picture leaves ties no order to go by.
    last = np.searchsorted(-logits[order], -logits[truth], "right") - 1
    above, true_above = (
        np.cumsum(one[:, order], 1)[:, last].astype(float) for one in (weights, weights * truth)
    )
    images, predicted, hits = (weights[:, one].sum(1, float) for one in (truth, yes, truth & yes))
    precisions = np.sum(weights[:, truth] * true_above / np.maximum(above, 1), 1)
    figures = np.array(
        [precisions / np.maximum(images, 1), 2 * hits / (images + predicted).clip(1)]
    )
    scores = LabelScores(
        images=int(images[0]),
        average_precision=figures[0, 0] if images[0] else None,
        precision=hits[0] / predicted[0] if predicted[0] else None,
        recall=hits[0] / images[0] if images[0] else None,
        f1=figures[1, 0] if images[0] + predicted[0] else None,
    )
    return scores, figures, images > 0
