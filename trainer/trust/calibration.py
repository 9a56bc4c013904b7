"""Makes probabilities mean what they say, and gives each of several labels a threshold.

`truth` is a label for each picture, or with several to a picture a row of marks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit, logit, softmax

from trainer.records.run import Reliability, ReliabilityBin

FOLDS = 5
_MOST_VALUES = 10**6
_LEAST_THRESHOLD = 0.05
_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97)


class Calibration(NamedTuple):
    scale: float
    shifts: np.ndarray
    thresholds: np.ndarray
    """The probability above which each of several labels counts as a yes."""

    @classmethod
    def none(cls, outputs: int) -> Calibration:
        return cls(1.0, np.zeros(outputs), np.full(outputs, 0.5))

    def applied(self, logits: np.ndarray) -> np.ndarray:
        return (logits * self.scale + self.shifts).astype(np.float32)

    @property
    def cuts(self) -> np.ndarray:
        """The thresholds, as logits before calibration."""
        return (logit(self.thresholds) - self.shifts) / self.scale


def probabilities(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return expit(logits) if truth.ndim == 2 else softmax(logits, 1)


def fit(logits: np.ndarray, truth: np.ndarray) -> Calibration:
    """One temperature, and with several labels a shift for each. Few pictures change little."""
    (count, outputs), several = logits.shape, truth.ndim == 2
    if not count:
        return Calibration.none(outputs)
    stride = logits.size // _MOST_VALUES + 1
    some, marks = logits[::stride].astype(float), truth[::stride]
    # As in Platt's scaling, so that no mistake among a few pictures is not taken for certainty.
    doubt = 1 / ((marks.size if several else len(some)) + 2)
    marks = marks if several else marks[:, None] == np.arange(outputs)
    targets = marks * (1 - 2 * doubt) + doubt * 2 / (2 if several else outputs)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, shifts = some * np.exp(values[0]), values[1:]
        own = scaled + shifts
        total = np.logaddexp(0, own).sum() if several else np.logaddexp.reduce(own, 1).sum()
        errors = probabilities(own, truth) - targets
        # Each shift is drawn towards the others, and the scale towards one.
        apart = np.append(values[0], shifts - 0.9 * shifts.mean())
        prior = values @ apart / 2
        slopes = np.append(np.sum(errors * scaled), errors.sum(0) * several)
        return total - np.sum(targets * own) + prior, slopes + apart

    bounds = [(-6, 6)] + [(None, None) if several else (0, 0)] * outputs
    best = optimize.minimize(loss, np.zeros(outputs + 1), jac=True, bounds=bounds).x
    found = Calibration.none(outputs)._replace(scale=float(np.exp(best[0])), shifts=best[1:])
    return found._replace(thresholds=_thresholds(expit(found.applied(some)))) if several else found


def _thresholds(chances: np.ndarray) -> np.ndarray:
    """Half of the best F1 that the probabilities expect, which is where F1 peaks.

    A search among the true labels would follow the luck of a rare label's few pictures.
    """
    hits = np.cumsum(-np.sort(-chances, 0), 0)
    expected = 2 * hits / (np.arange(1, len(hits) + 1)[:, None] + hits[-1])
    return np.clip(expected.max(0) / 2, _LEAST_THRESHOLD, 0.5).astype(float)


def folds_of(units: np.ndarray) -> np.ndarray:
    return np.unique(units, return_inverse=True)[1] % FOLDS


def cross_fitted(logits: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> list[Calibration]:
    """For each fold, what the other folds' pictures give."""
    return [fit(logits[folds != fold], truth[folds != fold]) for fold in range(FOLDS)]


def cross_fitted_answers(logits: np.ndarray, truth: np.ndarray, units: np.ndarray) -> np.ndarray:
    folds = folds_of(units)
    return logits > np.array([one.cuts for one in cross_fitted(logits, truth, folds)])[folds]


def reliability(logits: np.ndarray, truth: np.ndarray) -> Reliability:
    """How often the model is right when it is so sure: of its first class, or of each label."""
    chances = probabilities(logits, truth)
    if truth.ndim == 1:
        chances, truth = chances.max(1), chances.argmax(1) == truth
    places, bins = np.digitize(chances, _EDGES), []
    for place in np.unique(places):
        own = places == place
        said, was = float(chances[own].mean()), float(truth[own].mean())
        bins.append(ReliabilityBin(probability=said, right=was, answers=int(own.sum())))
    error = sum(abs(one.probability - one.right) * one.answers for one in bins) / chances.size
    return Reliability(error=error, bins=bins)
