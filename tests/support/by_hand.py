"""Training worked out in NumPy, on images of one colour, which no crop or flip can change."""

import numpy as np

from tests.support import data, runs
from tests.support.networks import perceptron_weights

COLOURS = np.random.default_rng(3).integers(0, 256, (8, 3))
LABELS = np.arange(8) % 3
NAMES = ["hidden/kernel", "hidden/bias", "fc/kernel", "fc/bias"]
RATE, MOMENTUM, DECAY, SMOOTHING, STEPS = 0.5, 0.8, 0.05, 0.1, 3
SETTINGS = {
    "Recipe.epochs": STEPS,
    "Recipe.warmup_epochs": 0,
    "Recipe.schedule": "linear",
    "Recipe.learning_rate": RATE * 256 / 8,
    "Recipe.momentum": MOMENTUM,
    "Recipe.weight_decay": DECAY,
    "Recipe.label_smoothing": SMOOTHING,
    "Run.keep_checkpoints": STEPS + 1,
}
VALIDATION_COLOURS = np.random.default_rng(4).integers(0, 256, (37, 3))
VALIDATION_LABELS = np.arange(37) % 3


def write_data(root):
    splits = {"train": (COLOURS, LABELS), "val": (VALIDATION_COLOURS, VALIDATION_LABELS)}
    return data.write_folders(
        root,
        {
            name: zip(map(data.solid, c), labels, strict=True)
            for name, (c, labels) in splits.items()
        },
    )


def forward(weights, colours):
    w1, b1, w2, b2 = weights
    inputs = (colours / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    hidden = np.tanh(inputs @ w1 + b1)
    exponentials = np.exp(hidden @ w2 + b2)
    return inputs, hidden, exponentials / exponentials.sum(1, keepdims=True)


def gradients(weights, image_weights=1):
    inputs, hidden, probabilities = forward(weights, COLOURS)
    at_logits = (probabilities - (np.eye(3)[LABELS] * (1 - SMOOTHING) + SMOOTHING / 3)) / 8
    at_logits *= image_weights
    at_hidden = at_logits @ weights[2].T * (1 - hidden**2)
    return [inputs.T @ at_hidden, at_hidden.sum(0), hidden.T @ at_logits, at_logits.sum(0)]


def initial_weights():
    return [weight.astype(float) for weight in perceptron_weights(3)]


def sgd(nesterov=True, decay_biases=True):
    """The weights after each step. The rate falls at every step, and stays out of the velocity."""
    weights = initial_weights()
    velocities = [0] * 4
    for step in range(STEPS):
        for i, gradient in enumerate(gradients(weights)):
            gradient = gradient + DECAY * weights[i] * (decay_biases or weights[i].ndim > 1)
            velocities[i] = MOMENTUM * velocities[i] + gradient
            direction = gradient + MOMENTUM * velocities[i] if nesterov else velocities[i]
            weights[i] = weights[i] - RATE * (1 - step / STEPS) * direction
        yield list(weights)


def assert_run_matches(model_dir, expected_steps, tolerance=2e-6):
    for step, weights in enumerate(expected_steps, start=1):
        saved = runs.tensors(model_dir, step)
        for name, weight in zip(NAMES, weights, strict=True):
            np.testing.assert_allclose(saved[f"model/{name}"], weight, atol=tolerance, err_msg=name)


def assert_validation_matches(result, weights):
    probabilities = forward(weights, VALIDATION_COLOURS)[2]
    assert result["images"] == 37
    assert result["top_1"] == np.mean(probabilities.argmax(1) == VALIDATION_LABELS)
    loss = -np.log(probabilities[np.arange(37), VALIDATION_LABELS]).mean()
    np.testing.assert_allclose(result["loss"], loss, rtol=1e-5)
