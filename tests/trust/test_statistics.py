"""Intervals, heads, calibration and familiarity, on data whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from trainer.monitor import Monitor, format_score
from trainer.training.suspects import Suspects
from trainer.trust import calibration, familiarity, head, scores


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_of_independent_pictures_is_wilsons(count, share):
    hits = round(count * share)
    ranks = np.repeat([0, 9], [hits, count - hits])
    found = scores.of_ranks(ranks, ranks, np.zeros(count, int), np.arange(count))
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert found.top_1_interval == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("hits", "count", "text"),
    [(50, 61, "82% (71–90%)"), (38_200, 50_000, "76.4% (76.0–76.8%)"), (0, 3, "0% (0–56%)")],
)
def test_a_score_has_the_digits_that_it_deserves(hits, count, text):
    assert format_score(hits / count, scores.wilson(hits / count, count)) == text


def test_the_interval_covers_the_truth_although_a_groups_pictures_fail_together():
    random, units, covered = np.random.default_rng(0), np.repeat(np.arange(30), 10), []
    for _ in range(300):
        ranks = random.random(300) > random.beta(0.8, 0.2, 30)[units]
        found = (scores.of_ranks(ranks, ranks, units % 2, u) for u in (units, np.arange(300)))
        covered.append([low <= 0.8 <= high for low, high in (one.top_1_interval for one in found)])
    by_group, as_independent = np.mean(covered, 0)
    assert 0.92 < by_group < 0.99 and as_independent < 0.7


@pytest.mark.parametrize("groups", [2, 4])
def test_a_few_groups_that_agree_by_chance_narrow_no_interval(groups):
    random, units, covered = np.random.default_rng(0), np.repeat(np.arange(groups), 40), []
    for _ in range(300):
        ranks = random.random(len(units)) > random.beta(4, 1, groups)[units]
        low, high = scores.of_ranks(ranks, ranks, units % 2, units).top_1_interval
        covered.append(low <= 0.8 <= high)
    assert np.mean(covered) > 0.93


def test_repeating_each_picture_in_its_group_narrows_no_interval_of_several_labels():
    random = np.random.default_rng(0)
    logits = random.normal(size=(60, 4))
    truth, again = random.random((60, 4)) < expit(2 * logits), np.repeat(np.arange(60), 8)
    once = scores.of_labels(logits, truth, "abcd")
    repeated = scores.of_labels(logits[again], truth[again], "abcd", units=again)
    assert repeated.mean_f1_interval == pytest.approx(once.mean_f1_interval)
    assert 0.05 < np.ptp(once.mean_average_precision_interval) < 0.25


def test_several_labels_without_a_mistake_still_leave_doubt():
    truth = np.eye(4, dtype=bool).repeat(5, 0)
    found = scores.of_labels(np.where(truth, 3.0, -3.0), truth, "abcd")
    # Wilson's lower end for twenty right of twenty is 20 / (20 + 1.96²).
    for interval in (found.mean_average_precision_interval, found.mean_f1_interval):
        assert interval == pytest.approx((0.8389, 1), abs=1e-4)


def clusters(seed, count=200, classes=5, noise=1.6):
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    centres = np.random.default_rng(99).normal(size=(classes, 40))
    return np.float32(3 + centres[labels] + random.normal(0, noise, (count, 40))), labels


def fitted(features, labels, units=None, weights=None):
    units = np.arange(len(labels)) if units is None else units
    weights = np.ones(len(labels)) if weights is None else weights
    examples = head.Examples(features, labels, labels, units, labels.max() + 1, weights)
    return head.fit(examples, Monitor())


@pytest.mark.parametrize("classes", [2, 5])
def test_a_head_is_as_often_right_as_it_is_sure(classes):
    fit = fitted(*clusters(0, 400, classes, noise=3.5))
    features, labels = clusters(1, 5000, classes, noise=3.5)
    chances = softmax(fit.head.logits(features), 1)
    accuracy = np.mean(chances.argmax(1) == labels)
    assert 1 / classes + 0.3 < accuracy == pytest.approx(chances.max(1).mean(), abs=0.04)


def test_folds_keep_groups_whole():
    random, units = np.random.default_rng(0), np.repeat(np.arange(40), 5)
    features = np.float32(random.normal(size=(40, 60))[units] + random.normal(0, 0.1, (200, 60)))
    by_group, by_picture = (fitted(features, units % 2, u).out_of_fold for u in (units, None))
    assert (
        np.mean(by_group.argmax(1) == units % 2) < 0.7 < np.mean(by_picture.argmax(1) == units % 2)
    )


def test_class_weights_move_the_boundary():
    features, labels = clusters(0, 300, 2, noise=6)
    plain, weighted = (fitted(features, labels, None, 1 + extra * labels) for extra in (0, 9))
    said = [one.head.logits(features).argmax(1).mean() for one in (plain, weighted)]
    assert said[1] > said[0] + 0.1


def test_one_picture_a_class_gets_a_fixed_penalty():
    features, labels = clusters(0, 5)
    fit = fitted(features, labels)
    assert fit.out_of_fold is None and fit.head.logits(features).argmax(1).tolist() == [*range(5)]


def test_a_set_beyond_the_bound_is_fitted_on_some_of_every_class(monkeypatch):
    monkeypatch.setattr(head, "MOST_VALUES", 40 * 100)
    features, labels = clusters(0, 1000)
    rare = np.flatnonzero(labels == 4)[10:]
    fit = fitted(*(np.delete(one, rare, 0) for one in (features, labels)))
    assert fit.pictures == 100 and len(fit.out_of_fold) == 810
    assert np.mean(fit.head.logits(features[rare]).argmax(1) == 4) > 0.7


def test_swapped_labels_come_first():
    found = []
    for seed in range(5):
        features, labels = clusters(seed)
        labels[:6] = (labels[:6] + 1 + seed % 4) % 5
        logits = fitted(features, labels).out_of_fold
        ranked = Suspects.among(np.arange(200), logits, labels, list("abcde")).numbers
        found += [number in ranked[:30] for number in range(6)]
    assert np.mean(found) >= 0.9


def timid(count, seed):
    """Logits that rank well, from a model that has hardly begun to say yes."""
    random = np.random.default_rng(seed)
    true_logits = random.normal(np.linspace(-7, 0, 8), 2.5, (count, 8))
    return true_logits / 3 - 2, random.random((count, 8)) < expit(true_logits)


def test_rare_labels_are_predicted_and_their_probabilities_are_calibrated():
    found, (logits, truth) = calibration.fit(*timid(150, 0)), timid(5000, 1)
    np.testing.assert_allclose(expit(found.applied(logits)).mean(0), truth.mean(0), atol=0.05)
    yes = logits > found.cuts
    assert yes.any(0).all() and np.array_equal(yes, expit(found.applied(logits)) > found.thresholds)
    before, after = (f1_score(truth, one, average="macro") for one in (logits > 0, yes))
    assert before < 0.1 and after > 0.5


def test_no_pictures_own_labels_decide_its_answers():
    (logits, truth), units = timid(40, 0), np.arange(40) // 2
    before = calibration.cross_fitted_answers(logits, truth, units)
    truth[:2] = ~truth[:2]
    after = calibration.cross_fitted_answers(logits, truth, units)
    assert np.array_equal(before[:2], after[:2]) and not np.array_equal(before, after)


def test_few_of_its_own_pictures_are_unfamiliar_and_all_of_another_set():
    (train, labels), (held, _), (own, _) = (clusters(n, 300, noise=0.7) for n in range(3))
    centres, least = familiarity.fit(train, labels[:, None] == np.arange(5), held, False)
    other = np.random.default_rng(0).permuted(own, axis=1)
    shares = [
        np.mean((one @ centres.T).max(1) < least * np.linalg.norm(one, axis=1))
        for one in (own, other)
    ]
    assert centres.shape == (5, 40) and 0 < shares[0] < 0.06 and shares[1] > 0.95
