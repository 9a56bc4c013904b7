"""Tells pictures of something else, by their embedding's cosine to the nearest class's mean."""

from __future__ import annotations

import numpy as np

# This share of the set's own pictures is let look unfamiliar.
_OWN_SHARE = 0.025


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def fit(
    train: np.ndarray, members: np.ndarray, validation: np.ndarray, was_trained: bool
) -> tuple[np.ndarray, float]:
    """The classes' centres, and the least cosine that is familiar. `members` marks each class's."""
    members = np.column_stack([members, ~members.any(1)])  # Having no label is a class too.
    members, train = members[:, members.any(0)].astype(np.float32), _unit(train)
    sums = members.T @ train
    # A training picture is compared with its class's mean without itself.
    products = train @ sums.T
    squares = np.sum(sums**2, 1) - members * (2 * products - 1)
    own = ((products - members) / np.sqrt(np.maximum(squares, 1e-3))).max(1)
    held = (_unit(validation) @ _unit(sums).T).max(1)
    # A backbone draws the pictures that it has trained on closer than any others.
    sides = [own, held] if was_trained else [np.concatenate([own, held])]
    return _unit(sums), float(min(np.quantile(side, _OWN_SHARE) for side in sides))
