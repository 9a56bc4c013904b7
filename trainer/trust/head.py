"""Fits a linear head on frozen features, with the penalty that cross-validation by group prefers.

One label to a picture gets logistic regression. Several get ridge regression, which fits
thousands of labels as fast as one.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from trainer.monitor import Monitor
from trainer.trust import calibration

# These are scikit-learn's C, the strongest penalty first.
_STRENGTHS, _FIXED = (1e-3, 1e-2, 1e-1, 1.0, 10.0), 1e-1
_RIDGE_STRENGTHS, _FIXED_RIDGE = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1), 3e-3
_MOST_TO_CHOOSE_BY, _WORTH_THREADS = 2000, 1 << 23
MOST_VALUES = 1 << 26
"""A fit takes no more features than this, so its memory is bounded."""
_UNSEEN = -30.0


class Head(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(features) @ self.kernel + self.bias


class Fit(NamedTuple):
    head: Head
    """It is calibrated, if there were folds."""
    thresholds: np.ndarray
    out_of_fold: np.ndarray | None
    """Each picture's calibrated logits, from a head that has not seen it or its group."""
    pictures: int
    is_judged: np.ndarray
    """Whether each picture's class is in other folds too, without which those say nothing."""


class Examples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    """Each picture's class, which with several labels stands for a set of them."""
    truth: np.ndarray
    units: np.ndarray
    outputs: int
    weights: np.ndarray

    def at(self, rows: np.ndarray) -> Examples:
        arrays = ("features", "labels", "truth", "units", "weights")
        own: dict[str, Any] = {name: np.asarray(getattr(self, name)[rows]) for name in arrays}
        return self._replace(**own)


def fit(every: Examples, monitor: Monitor) -> Fit:
    importlib.import_module("sklearn.linear_model")  # Only loaded libraries can be limited.
    with _threads_for(every):
        return _fit(every, monitor)


def _threads_for(examples: Examples) -> threadpool_limits:
    """On small matrices, threads spend many times longer waiting for each other than working."""
    return threadpool_limits(1 if examples.features.size < _WORTH_THREADS else None)


def _fit(every: Examples, monitor: Monitor) -> Fit:
    several, width = every.truth.ndim == 2, max(every.features.shape[1], every.outputs)
    taken = spread_over_classes(every.labels, MOST_VALUES // width)
    examples = every if len(taken) == len(every.labels) else every.at(taken)
    few = examples.at(spread_over_classes(examples.labels, _MOST_TO_CHOOSE_BY))
    strengths, folds = _RIDGE_STRENGTHS if several else _STRENGTHS, _folds(examples)
    fair = _is_fair(examples, folds)
    if fair.mean() <= 0.5:
        [head] = _heads(examples, [_FIXED_RIDGE if several else _FIXED])
        return Fit(head, np.full(every.outputs, 0.5), None, len(taken), fair)

    with monitor.task("Fitting the head", 2 * (folds.max() + 1)) as update:
        done = iter(range(1, 100))

        def tick() -> None:
            update(next(done), "")

        with _threads_for(few):
            tried = _out_of_fold(few, strengths, tick)
        is_fair = _is_fair(few, _folds(few))
        losses = [_calibrated_loss(logits[is_fair], few.truth[is_fair]) for logits in tried]
        best = int(np.argmin(losses))
        is_whole = len(few.labels) == len(taken)
        [own] = tried[best:][:1] if is_whole else _out_of_fold(examples, [strengths[best]], tick)
        [head] = _heads(examples, [strengths[best]])
    found = calibration.fit(own[fair], examples.truth[fair])
    logits = head.logits(every.features)
    logits[taken] = own
    head = Head(head.kernel * np.float32(found.scale), found.applied(head.bias))
    is_judged = np.ones(len(logits), bool)
    is_judged[taken] = fair
    return Fit(head, found.thresholds, found.applied(logits), len(taken), is_judged)


def spread_over_classes(labels: np.ndarray, most: int) -> np.ndarray:
    """The numbers of up to `most` pictures, of which the largest classes give up the most."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    places = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(places, kind="stable")[:most]])


def _folds(examples: Examples) -> np.ndarray:
    """Deals the groups out class by class. A small set gets more folds, to lose less in each."""
    _, firsts, own = np.unique(examples.units, return_index=True, return_inverse=True)
    places = np.argsort(np.argsort(examples.labels[firsts], kind="stable"))
    return places[own] % (10 if len(own) <= 500 else 5)


def _is_fair(examples: Examples, folds: np.ndarray) -> np.ndarray:
    """Whether the other folds have each picture's class, without which it says nothing."""
    labels = examples.labels if examples.truth.ndim == 1 else np.zeros_like(folds)
    return np.bincount(np.unique(np.stack([labels, folds]), axis=1)[0])[labels] > 1


def _out_of_fold(
    examples: Examples, strengths: Sequence[float], tick: Callable[[], None]
) -> np.ndarray:
    folds = _folds(examples)
    logits = np.zeros((len(strengths), len(folds), examples.outputs), np.float32)
    for fold in np.unique(folds) if folds.any() else ():
        held = examples.features[folds == fold]
        for own, head in zip(logits, _heads(examples.at(folds != fold), strengths), strict=True):
            own[folds == fold] = head.logits(held)
        tick()
    return logits


def _calibrated_loss(logits: np.ndarray, truth: np.ndarray) -> float:
    logits = calibration.fit(logits, truth).applied(logits)
    if truth.ndim == 2:
        return float(np.logaddexp(0, np.where(truth, -logits, logits)).sum())
    return float(-log_softmax(logits, 1)[np.arange(len(truth)), truth].sum())


def _heads(examples: Examples, strengths: Sequence[float]) -> Iterator[Head]:
    """A head for each strength, with the features' standardisation folded into it."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    mean, variance = examples.features.mean(0), examples.features.var(0)
    # A feature that hardly varies here must not swamp the others when it does.
    spread = np.sqrt(variance + 0.01 * variance.mean() + np.float32(1e-12))
    standard = np.asarray(examples.features - mean)
    standard /= spread
    logistic, seen = LogisticRegression(max_iter=300, warm_start=True), np.unique(examples.truth)
    weights = examples.weights if examples.weights.any() else None
    for strength in strengths:
        kernel = np.zeros((len(mean), examples.outputs), np.float32)
        bias = np.full(examples.outputs, _UNSEEN, np.float32)
        if examples.truth.ndim == 2:
            signs = np.where(examples.truth, np.float32(4), np.float32(-4))
            ridge = Ridge(1 / strength).fit(standard, signs, weights)
            kernel[:], bias[:] = ridge.coef_.reshape(examples.outputs, -1).T, ridge.intercept_
        elif len(seen) == 1:
            bias[seen] = 0
        else:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                # It also warns that so many classes might be numbers to regress on.
                warnings.simplefilter("ignore", UserWarning)
                logistic.set_params(C=strength).fit(standard, examples.truth, weights)
            halves = np.array([-0.5, 0.5]) if len(seen) == 2 else 1  # Two classes share one logit.
            kernel[:, seen], bias[seen] = logistic.coef_.T * halves, logistic.intercept_ * halves
        kernel /= spread[:, None]
        yield Head(kernel, bias - mean @ kernel)
