"""The update and the evaluation are the same in every arrangement, and equal NumPy's."""

import pytest

from tests.support import by_hand, runs

ARRANGEMENTS = {
    "one device": {},
    "two replicas": {"Runtime.num_devices": 2, "Runtime.all_reduce": "hierarchical_copy"},
    # The last batch holds 5 of 37 images, two to a replica, which leaves the fourth empty.
    "four replicas with XLA": {"Runtime.num_devices": 4, "Runtime.xla": True},
    "accumulation": {"Runtime.accumulation_steps": 4},
    "accumulation on replicas with XLA": {
        "Runtime.num_devices": 2,
        "Runtime.accumulation_steps": 2,
        "Runtime.xla": True,
    },
    "central storage with accumulation": {
        "Runtime.strategy": "central_storage",
        "Runtime.num_devices": 2,
        "Runtime.accumulation_steps": 2,
    },
}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return by_hand.write_data(tmp_path_factory.mktemp("colours"))


def check(model_dir, expected):
    by_hand.assert_run_matches(model_dir, expected)
    by_hand.assert_validation_matches(runs.history(model_dir)[-1]["validation"], expected[-1])


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_equals_numpy(colours, tmp_path, arrangement):
    runs.train(colours, tmp_path, by_hand.SETTINGS | ARRANGEMENTS[arrangement], "perceptron")
    check(tmp_path, list(by_hand.sgd()))


@pytest.mark.slow
def test_equals_numpy_on_two_workers(colours, tmp_path, processes):
    settings = by_hand.SETTINGS | {"Runtime.accumulation_steps": 2}
    bindings = runs.bindings(colours, tmp_path, settings, "perceptron")
    chief, other = (worker.result() for worker in processes.workers(bindings, bindings))
    assert chief == other == runs.read_json(tmp_path / "summary.json")
    check(tmp_path, list(by_hand.sgd()))
    assert len(list(tmp_path.rglob("events.*"))) == 2, "only the chief writes logs"


def test_plain_momentum_and_decay_on_kernels_alone(colours, tmp_path):
    settings = {"Recipe.nesterov": False, "Recipe.weight_decay_on": "kernels"}
    runs.train(colours, tmp_path, by_hand.SETTINGS | settings, "perceptron")
    check(tmp_path, list(by_hand.sgd(nesterov=False, decay_biases=False)))


def test_float16_undoes_its_loss_scale(colours, tmp_path):
    settings = {"Runtime.precision": "mixed_float16", "Runtime.num_devices": 2}
    runs.train(colours, tmp_path, by_hand.SETTINGS | settings, "perceptron")
    by_hand.assert_run_matches(tmp_path, list(by_hand.sgd()), tolerance=3e-3)
