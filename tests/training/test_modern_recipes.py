"""The optimizers, loss and recipes of 2021 and later."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import by_hand, runs
from tests.support.rig import Rig
from tests.training.test_resume import EVERY_STEP
from trainer.config import Input, Runtime
from trainer.planning.schedule import Schedule
from trainer.runtime.choices import Hardware, choose
from trainer.runtime.cluster import Cluster
from trainer.storage.shipped import DATA_DIR, GIN_DIR

CURVES = Path(__file__).with_name("loss_curves.json")
RECIPES = sorted(path.stem for path in (GIN_DIR / "recipes").glob("*.gin"))
PEAK = 0.03
EVERYTHING = EVERY_STEP | {
    "Recipe.optimizer": "lamb",
    "Recipe.learning_rate": 0.05,
    "Recipe.scale_learning_rate": False,
    "Recipe.loss": "binary_cross_entropy",
    "Recipe.target_threshold": 0.2,
    "Input.augment": "rand_augment",
    "Input.color_jitter": (0.1, 0, 0, 0),
    "Input.erase_probability": 0.3,
    "Input.cutmix_alpha": 1,
    "Input.repeats": 2,
}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return by_hand.write_data(tmp_path_factory.mktemp("colours"))


def adam_by_hand(layerwise, clip_norm):
    weights, firsts, seconds = by_hand.initial_weights(), [0] * 4, [0] * 4
    for step in range(1, by_hand.STEPS + 1):
        gradients = by_hand.gradients(weights)
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
        assert clip_norm == np.inf or norm > clip_norm
        for i, gradient in enumerate(g * min(1, clip_norm / norm) for g in gradients):
            firsts[i] = 0.9 * firsts[i] + 0.1 * gradient
            seconds[i] = 0.999 * seconds[i] + 0.001 * gradient**2
            direction = (
                firsts[i] / (1 - 0.9**step) / (np.sqrt(seconds[i] / (1 - 0.999**step)) + 0.01)
            )
            if gradient.ndim > 1:
                direction += by_hand.DECAY * weights[i]
                if layerwise:
                    direction *= np.linalg.norm(weights[i]) / np.linalg.norm(direction)
            weights[i] = weights[i] - PEAK * (1 - (step - 1) / by_hand.STEPS) * direction
        yield list(weights)


@pytest.mark.parametrize(
    ("optimizer", "clip_norm", "arrangement"),
    [
        ("adamw", None, {"Runtime.strategy": "central_storage", "Runtime.num_devices": 2}),
        ("adamw", 0.1, {"Runtime.precision": "mixed_float16"}),
        (
            "lamb",
            0.1,
            {"Runtime.num_devices": 2, "Runtime.accumulation_steps": 2, "Runtime.xla": True},
        ),
    ],
)
def test_adamw_and_lamb_equal_numpy(colours, tmp_path, optimizer, clip_norm, arrangement):
    settings = by_hand.SETTINGS | {
        "Recipe.optimizer": optimizer,
        "Recipe.clip_norm": clip_norm,
        "Recipe.adam_epsilon": 0.01,  # Large, or Adam would hide the scale of the gradients.
        "Recipe.learning_rate": PEAK,
        "Recipe.scale_learning_rate": False,
        "Recipe.weight_decay_on": "kernels",
    }
    del settings["Recipe.momentum"]
    runs.train(colours, tmp_path, settings | arrangement, "perceptron")
    expected = list(adam_by_hand(optimizer == "lamb", clip_norm or np.inf))
    by_hand.assert_run_matches(
        tmp_path, expected, 3e-4 if "Runtime.precision" in arrangement else 2e-6
    )


def test_lamb_clips_to_one_unless_told_otherwise():
    norms = []
    for clip_norm in ("auto", None):
        settings = {
            "Recipe.optimizer": "lamb",
            "Recipe.clip_norm": clip_norm,
            "Input.std": (0.1,) * 3,
        }
        rig = Rig(settings, "perceptron")
        rig.step.run(rig.feed(rig.batch() | {"label": np.zeros(8, np.int32)}), 1)
        moments = [v for k, v in rig.state.read().items() if k.startswith("momentum/")]
        norms.append(np.linalg.norm(np.concatenate(moments, None)) / 0.1)
    assert norms[0] == pytest.approx(1) and norms[1] > 1.1


@pytest.mark.parametrize("threshold", [None, 0.2])
def test_binary_cross_entropy_is_a_mean_over_classes_of_mixed_targets(threshold):
    settings = {
        "Recipe.loss": "binary_cross_entropy",
        "Recipe.target_threshold": threshold,
        "Recipe.label_smoothing": 0.1,
        "Input.mixup_alpha": 1,
    }
    rig, partners = Rig(settings, "perceptron"), [1, 0, 3, 2, 5, 4, 7, 6]
    labels, shares = by_hand.LABELS.astype(np.int32), np.linspace(0, 1, 8, dtype=np.float32)
    images = np.tile(by_hand.COLOURS.astype(np.uint8)[:, None, None], (1, 16, 16, 1))
    batch = {"image": images, "label": labels, "blend": shares, "patch": np.zeros((8, 4), "f")}
    loss = rig.step.run(rig.feed(batch), 1).sums[0]

    mixing = np.diag(1 - shares) + shares[:, None] * np.eye(8)[partners]
    targets = mixing @ (np.eye(3)[labels] * 0.9 + 0.1 / 3)
    targets = targets > threshold if threshold else targets
    weights = by_hand.initial_weights()
    logits = by_hand.forward(weights, mixing @ by_hand.COLOURS)[1] @ weights[2] + weights[3]
    chances = 1 / (1 + np.exp(-logits))
    expected = -np.mean(targets * np.log(chances) + (1 - targets) * np.log(1 - chances), 1).sum()
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_all_parts_resume_exactly_and_on_two_workers(shards, tmp_path, processes):
    bindings = runs.bindings(shards, tmp_path / "workers", EVERYTHING, "dropping")
    workers = processes.workers(bindings, bindings)
    settings = EVERYTHING | {"Runtime.num_devices": 2}
    runs.interrupted(4, shards, tmp_path / "resumed", settings, "dropping")
    resumed = runs.train(shards, tmp_path / "resumed", settings, "dropping")
    assert workers[0].result()["weights_sha256"] == resumed["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arrangement",
    [
        {"Runtime.precision": "mixed_float16", "Runtime.xla": True, "Runtime.resize_on": "device"},
        {"Runtime.precision": "mixed_bfloat16", "Runtime.strategy": "central_storage"},
    ],
)
def test_all_parts_learn_together(folders, tmp_path, arrangement):
    layout = {"Runtime.num_devices": 2, "Runtime.accumulation_steps": 2, "Recipe.batch_size": 16}
    settings = EVERYTHING | layout | {"Recipe.epochs": 12, "Run.eval_every_epochs": 12}
    assert runs.train(folders, tmp_path, settings | arrangement, "dropping")["top_1"] > 0.9


@pytest.mark.parametrize(
    ("name", "rate_by_epoch"),
    [
        ("rsb_a1", {5: 5e-3, 302.5: 2.5e-3, 600: 0}),
        ("rsb_a2", {1: 1e-3, 5: 5e-3, 300: 0}),
        ("rsb_a3", {5: 8e-3, 100: 0}),
        ("torchvision_v2", {0: 0.005, 2.5: 0.2525, 5: 0.5, 600: 0}),
        ("lars_2024", {2: 7.4, 19.5: 1.850075, 37: 1e-4}),
        ("mosaic_mild", {4: 1.024, 8: 2.048, 20.2: 1.024, 32.4: 0}),
        ("resnet_rs50", {5: 1.6, 350: 0}),
    ],
)
def test_the_rates_are_the_published_ones(name, rate_by_epoch):
    schedule = Schedule(trainer.load_config([f"recipes/{name}.gin"]).recipe, steps_per_epoch=10)
    for epoch, rate in rate_by_epoch.items():
        assert float(schedule.learning_rate(round(epoch * 10))) == pytest.approx(rate, 1e-5, 1e-7)


def test_each_recipe_is_headed_by_the_figure_in_the_table():
    with (DATA_DIR / "published/recipes.csv").open() as file:
        published = {
            row["recipe"]: row["top_1"] for row in csv.DictReader(file) if not row["epochs"]
        }
    assert sorted([*published, "distill"]) == RECIPES
    for name, top_1 in published.items():
        first_line = (GIN_DIR / f"recipes/{name}.gin").read_text().splitlines()[0]
        assert first_line.startswith(f"# Published by its authors: {top_1}")


def in_miniature(name, shards, model_dir):
    recipe = trainer.load_config([f"recipes/{name}.gin"])
    small = {
        "Model.builder": "@tests.support.networks.tiny",
        **dict.fromkeys(("Model.stochastic_depth", "Model.dropout"), 0),
        **dict.fromkeys(("Model.blur", "Model.blur_pool", "Model.uniform_gamma"), False),
        "Model.kernel_init": "fan_out",
        "Model.head_bias": "zero",
        "Input.data_dir": shards,
        "Input.image_size": 16,
        "Input.start_image_size": recipe.input.start_image_size and 12,
        "Input.eval_image_size": None,
        "Recipe.batch_size": 16,
        "Recipe.epochs": 3,
        "Recipe.warmup_epochs": 1,
        "Recipe.learning_rate": 10 * recipe.recipe.learning_rate,
        "Runtime.steps_per_loop": 1,
        "Run.eval_every_epochs": 3,
        # Between them, these two use every kind of augmentation.
        "Run.log_images": name in ("mosaic_hot", "torchvision_v2"),
        "Run.model_dir": model_dir,
    }
    if name == "distill":
        small["Recipe.teacher"] = Path(__file__).parent / "stored_run_v1/run"
    if recipe.recipe.sam_rho:
        small["Recipe.sam_every_steps"] = recipe.recipe.sam_every_steps // 2
    return trainer.load_config([f"recipes/{name}.gin"], small)


def stop_and_resume(config):
    with pytest.raises(runs.Crash):
        often = config.updated({"Run.checkpoint_every_steps": 2})
        trainer.train(often, callbacks=[runs.AtStep(5, runs.crash)])
    assert runs.checkpoint_steps(Path(config.run.model_dir))
    return trainer.train(config)


@pytest.mark.parametrize(
    "name",
    [pytest.param(one, marks=() if one == "rsb_a2" else pytest.mark.slow) for one in RECIPES],
)
def test_a_recipe_resumes_on_its_stored_curve_and_can_be_evaluated(shards, tmp_path, name):
    summary = stop_and_resume(in_miniature(name, shards, tmp_path))
    curve = dict(runs.curves(tmp_path, "train")["by_step/loss"])
    np.testing.assert_allclose(list(curve.values()), runs.read_json(CURVES)[name], atol=5e-4)
    scores = trainer.evaluate(trainer.load_config([], {"Run.model_dir": tmp_path}))
    assert scores["top_1"] == summary["top_1"]


def own_binary_cross_entropy(logits, targets):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), -1)


def test_a_users_loss_with_a_threshold_resumes_and_can_be_evaluated(shards, tmp_path):
    own = {"Recipe.loss": own_binary_cross_entropy, "Recipe.target_threshold": 0.2}
    config = runs.config(shards, tmp_path, {"Runtime.steps_per_loop": 1})
    summary = stop_and_resume(config.updated(own))
    scores = trainer.evaluate(trainer.load_config([], {"Run.model_dir": tmp_path}))
    assert scores["top_1"] == summary["top_1"]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_loss_curve_is_the_stored_one(shards, tmp_path, name):
    """RECORD_CURVES=1 stores a new one, after a change that is meant to alter it."""
    trainer.train(in_miniature(name, shards, tmp_path))
    curve = [round(loss, 5) for _, loss in runs.curves(tmp_path, "train")["by_step/loss"]]
    stored = runs.read_json(CURVES)
    if os.getenv("RECORD_CURVES"):
        lines = (
            f'  "{key}": {json.dumps(value)}' for key, value in (stored | {name: curve}).items()
        )
        CURVES.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")
    else:
        np.testing.assert_allclose(curve, stored[name], atol=5e-4)


def test_a_tpu_leaves_the_operations_to_its_host():
    for kind, place in (("tpu", "host"), ("gpu", "device")):
        hardware, augments = Hardware(kind, "", 1, 2**34, (7, 0)), Input(augment="rand_augment")
        assert (
            choose(Runtime(), hardware, Cluster(), False, augments.has_operations).resize_on
            == place
        )


def test_the_plan_warns_of_sgds_rate_and_of_copies_in_one_micro_batch(folders):
    settings = {"Recipe.optimizer": "adamw", "Input.repeats": 3, "Runtime.accumulation_steps": 2}
    copies, rate = trainer.train(runs.config(folders, None, settings), dry_run=True)["notes"]
    assert "sees copies of an image together" in copies
    assert "A peak rate of 0.1 is far above" in rate
