import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from trainer.training.losses import score_sums

ROWS = st.tuples(st.lists(st.integers(0, 2), min_size=7, max_size=7), st.integers(-1, 6))


@given(st.lists(ROWS, min_size=1, max_size=6))
def test_ties_go_to_the_lower_class_and_padding_counts_for_nothing(rows):
    logits, labels = (np.array(column) for column in zip(*rows, strict=True))
    ranked = np.argsort(-logits, axis=1, kind="stable")
    hits = [np.sum(ranked[:, :k] == labels[:, None]) for k in (1, 5)]
    losses = np.where(labels >= 0, 2, np.nan).astype(np.float32)
    sums = score_sums(tf.constant(logits, tf.float32), tf.constant(labels, tf.int32), losses)
    assert sums.numpy().tolist() == [2 * sum(labels >= 0), *hits, sum(labels >= 0)]


def test_nan_logits_are_never_right():
    sums = score_sums(tf.fill([1, 3], np.nan), tf.constant([0]), tf.zeros(1))
    assert sums.numpy().tolist() == [0, 0, 0, 1]
