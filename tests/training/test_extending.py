"""A user's own code, much of it taken from docs/python.md as it stands."""

import json
import random
import re
import sys
from pathlib import Path

import gin
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

import trainer
from tests.support import networks, runs
from tests.support.processes import ROOT, flags
from tests.support.rig import Rig
from trainer.config import Input, Recipe
from trainer.errors import TrainerError, UsageError
from trainer.models.footprint import Footprint
from trainer.planning.memory import largest_micro_batch
from trainer.planning.plan import checkpoint_copies
from trainer.runtime import health
from trainer.runtime.choices import Choices, Hardware, PlannedDevices

PAGE = (ROOT / "docs/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(# (\w+)\.py\n.*?)```(?:\n\n```gin\n(.*?)```)?", PAGE, re.S)
GIN = {name: lines for _, name, lines in EXAMPLES}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    for code, name, lines in EXAMPLES:
        (folder / f"{name}.py").write_text(code)
        (folder / f"{name}.gin").write_text(lines)
    return folder


def configured(data_dir, model_dir, settings, files=()):
    paths = {"Input.data_dir": data_dir, "Run.model_dir": model_dir}
    builder = {} if files else {"Model.builder": "@tests.support.networks.tiny"}
    return trainer.load_config(files, runs.SMALL | paths | builder | settings)


@pytest.mark.slow
def test_the_examples_train_stop_and_resume_to_the_same_bits(page, folders, tmp_path):
    files = [page / f"my_{name}.gin" for name in ("net", "loss", "augment", "optimizer")]
    both = {"Runtime.num_devices": 2, "Runtime.accumulation_steps": 2, "Input.mixup_alpha": 0.3}
    both["Recipe.scale_learning_rate"] = True  # The short run has a rate of its own.
    whole = trainer.train(configured(folders, tmp_path / "a", both, files))
    stopped = trainer.train(
        configured(folders, tmp_path / "b", both, [*files, page / "my_stop.gin"])
    )
    assert (stopped["status"], stopped["step"]) == ("stopped", 6)
    assert stopped["stop_reason"] == "top-1 reached 30%"
    resumed = trainer.train(
        trainer.load_config([tmp_path / "b/operative_config.gin"], {"Run.callbacks": []})
    )
    assert (resumed["weights_sha256"], resumed["stop_reason"]) == (whole["weights_sha256"], None)
    stored = runs.tensors(tmp_path / "b")
    assert stored["trend/conv2d/kernel"].shape == (3, 3, 3, 8)
    assert not any(name.startswith("momentum/") for name in stored)
    with pytest.raises(UsageError, match="Recipe.loss: was '@my_loss.focal'"):
        trainer.train(
            configured(folders, tmp_path / "b", both | {"Recipe.loss": "cross_entropy"}, files)
        )
    operative = tmp_path / "b/operative_config.gin"
    operative.write_text(operative.read_text().replace("my_loss", "long_gone"))
    scores = trainer.evaluate(trainer.load_config([], {"Run.model_dir": tmp_path / "b"}))
    assert scores["top_1"] == whole["top_1"]


@pytest.mark.slow
def test_the_script_and_the_mlflow_example(page, folders, tmp_path, processes):
    (tmp_path / "photos").symlink_to(folders)
    small = "".join(f"{key} = {value!r}\n" for key, value in runs.SMALL.items())
    (tmp_path / "my.gin").write_text(small + GIN["my_net"] + GIN["my_mlflow"])
    after = """
import json, mlflow, os, signal
run = mlflow.get_run(mlflow.last_active_run().info.run_id)
print(json.dumps([
    run.info.status, run.data.params["Recipe.epochs"], run.data.metrics["validation_top_1"],
    scores["top_1"], sum(g["top"][0]["class"] in g["file"] for g in guesses) / len(guesses),
    model.classes, "GCS_READ_CACHE_MAX_SIZE_MB" in os.environ,
]))
"""
    before = "import os, trainer; del os.environ['GCS_READ_CACHE_MAX_SIZE_MB']\n"
    before += "trainer.leave_process_alone()\n"
    (tmp_path / "script.py").write_text(before + (page / "my_script.py").read_text() + after)
    env = {
        "PYTHONPATH": str(page),
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    script = processes.program(sys.executable, "script.py", cwd=tmp_path, env=env).ends_with(0)
    printed, last = script.out.splitlines()
    top_1 = runs.history(tmp_path / "run")[0]["validation"]["top_1"]
    assert json.loads(last) == [
        "FINISHED",
        "1.0",
        top_1,
        top_1,
        top_1,
        ["blue", "green", "red"],
        False,
    ]
    assert printed.startswith("epoch 1.0 {") and (tmp_path / "exported/saved_model.pb").exists()


@pytest.mark.slow
def test_a_loss_gets_smoothed_and_mixed_targets(folders, tmp_path):
    def loss(logits, targets):
        return tf.nn.softmax_cross_entropy_with_logits(targets, logits)

    mixed = {"Recipe.label_smoothing": 0.2, "Input.cutmix_alpha": 1, "Recipe.epochs": 1}
    trainer.train(configured(folders, tmp_path / "ours", mixed))
    trainer.train(configured(folders, tmp_path / "theirs", mixed | {"Recipe.loss": loss}))
    ours, theirs = (runs.tensors(tmp_path / name)["model/fc/kernel"] for name in ("ours", "theirs"))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


class Counter(trainer.Optimizer):
    slots = ("steps", "rates", "decays")

    def update(self, weight, gradient, state, rate, decay, step):
        added = {"steps": step, "rates": rate, "decays": decay}
        return weight + 1, {name: state[name] + added[name] for name in self.slots}


def test_an_optimizer_sees_only_the_steps_that_are_not_skipped():
    settings = {"Recipe.optimizer": Counter, "Runtime.precision": "mixed_float16"}
    rig = Rig(settings | {"Recipe.weight_decay": 0.25}, "poisoned")
    rig.state.loss_scaler.scale.assign(1.0)
    rig.step.run(rig.feed(rig.batch(), rig.batch(white_rows=[0]), rig.batch()), 3)
    found = {name: value.flat[0] for name, value in rig.state.read().items()}
    assert (found["model/fc/bias"], found["steps/fc/bias"]) == (2, 1 + 2)
    assert found["rates/fc/bias"] == pytest.approx(0.2)
    assert (found["decays/fc/bias"], found["decays/bn/gamma"]) == (0.5, 0)


def test_slots_count_in_the_plans_for_memory_and_disk(tmp_path):
    recipe = trainer.load_config([], {"Recipe.optimizer": Counter}).recipe
    assert (
        "need 0.08 GB"
        in health.checkpoint_room(str(tmp_path), 10**6, 3, checkpoint_copies(recipe)).detail
    )
    choices = Choices("one_device", "float32", False, None, 1, 1)
    cpu = PlannedDevices(Hardware("cpu", "CPU", 1, 2 * 10**9), choices, 1e9)
    footprint, options = Footprint(16 * 10**6, 10**6, 0), Input(image_size=8)
    one, three = (largest_micro_batch(footprint, cpu, options, own) for own in (Recipe(), recipe))
    assert one - three == 10  # 128 MB of slots, at 12.8 MB an image.


class Recording(trainer.Callback):
    def __init__(self, fail_in=None):
        self.calls = []
        for event in ("on_start", "on_steps", "on_epoch", "on_end"):
            setattr(self, event, lambda *given, event=event: self.note(event, given, fail_in))

    def note(self, event, given, fail_in):
        self.calls.append((event, json.loads(json.dumps(given))))
        given[-1].clear()
        if event == fail_in:
            raise KeyError("no such dashboard")


@pytest.mark.slow
def test_callbacks_see_the_run_and_one_that_raises_loses_nothing(folders, tmp_path):
    config = configured(folders, tmp_path, {"Runtime.steps_per_loop": 4})
    with pytest.raises(TrainerError, match=r"on_steps failed \(KeyError.*test_extending.py, line"):
        trainer.train(config, callbacks=[first := Recording("on_steps")])
    summary = runs.read_json(tmp_path / "summary.json")
    assert (summary["status"], summary["step"], runs.checkpoint_steps(tmp_path)) == (
        "failed",
        4,
        [0, 4],
    )
    assert first.calls[-1][1][0]["status"] == "failed"
    summary = trainer.train(config, callbacks=[second := Recording()])
    events = ["start", "steps", "epoch", "steps", "steps", "epoch", "end"]
    assert [event for event, _ in second.calls] == [f"on_{event}" for event in events]
    assert (second.calls[0][1][0]["step"], second.calls[1][1][0]) == (4, 6)
    assert [given[0] for event, given in second.calls if event == "on_epoch"] == runs.history(
        tmp_path
    )
    assert second.calls[-1][1] == [summary]


class Misspelt(trainer.Callback):
    def on_epoch_end(self, epoch):
        pass


class Forgetful(Counter):
    def update(self, weight, *_):
        return weight, {}


def nested(activation):
    def build(num_classes):
        head = keras.Sequential([layers.Dense(num_classes, activation)])
        return keras.Sequential([layers.GlobalMaxPool2D(), keras.Sequential([head])])

    return build


def behind(first):
    return lambda num_classes: keras.Sequential(
        [keras.Sequential([first()]), networks.tiny(num_classes)]
    )


RESCALING = behind(lambda: layers.Rescaling(1 / 255))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("Recipe.loss", lambda logits, targets: tf.reduce_mean(logits), "one loss for each image"),
        (
            "Recipe.loss",
            lambda logits, targets: 1 / 0,
            r"ZeroDivision.*test_extending.py, line \d+",
        ),
        ("Input.augment", lambda images, seed: tf.image.random_hue(images, 0.1), "stateless"),
        ("Input.augment", lambda images, seed: images[:, 1:], "must return the images"),
        ("Recipe.optimizer", keras.optimizers.Adam, "subclass of trainer.Optimizer"),
        ("Recipe.optimizer", Forgetful, "KeyError: 'steps'"),
        ("Run.callbacks", [keras.callbacks.EarlyStopping()], "Subclass trainer.Callback"),
        ("Run.callbacks", [Misspelt], "never be called. Did you mean on_epoch?"),
        ("Model.builder", nested("softmax"), "Remove its softmax"),
        ("Model.builder", nested("sigmoid"), "Remove its sigmoid"),
        ("Model.builder", RESCALING, "normalised twice"),
        (
            "Model.builder",
            behind(lambda: layers.Lambda(keras.applications.resnet.preprocess_input)),
            "normalised twice",
        ),
        (
            "Model.builder",
            behind(lambda: layers.Lambda(keras.applications.xception.preprocess_input)),
            "normalised twice",
        ),
    ],
)
def test_wrong_code_is_refused_before_the_run(folders, key, value, message):
    with pytest.raises(UsageError, match=message):
        trainer.train(configured(folders, None, {key: value}), dry_run=True)


def test_what_a_model_brings_is_applied_or_noted(folders, tmp_path):
    def build(num_classes):
        extras = {"kernel_constraint": keras.constraints.NonNeg(), "kernel_regularizer": "l2"}
        head = layers.Dense(num_classes, name="head", **extras)
        return keras.Sequential([RESCALING(9), layers.Dropout(0.1), head])

    raw = {"Input.mean": (0, 0, 0), "Input.std": (1 / 255,) * 3, "Recipe.epochs": 1}
    notes = trainer.train(configured(folders, tmp_path, raw | {"Model.builder": build}))["notes"]
    assert ["add to Recipe.weight_decay" in notes[0], "random layers" in notes[1]] == [True, True]
    assert runs.tensors(tmp_path)["model/head/kernel"].min() == 0


def test_the_callers_state_is_kept(folders):
    gin.bind_parameter("tiny.width", marker := object())
    try:
        before = random.getstate(), np.random.get_state()[1].tolist()
        config = trainer.load_config([], [*runs.bindings(folders, None), "tiny.width = 2"])
        assert trainer.train(config, dry_run=True)["parameters"] == 27 * 2 + 4 + 9
        assert gin.query_parameter("tiny.width") is marker
        assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    finally:
        gin.clear_config()


def test_an_error_in_a_layer_shows_its_line_and_with_verbose_its_traceback(
    folders, tmp_path, capsys
):
    from trainer.cli.main import main

    lines = [
        "import tf_keras",
        "class Net(tf_keras.Model):",
        "    def call(self, images):",
        "        return images.no_such_thing",
        "def build(num_classes): return Net()",
    ]
    Path(tmp_path, "broken_net.py").write_text("\n".join(lines))
    sys.path.append(str(tmp_path))
    bindings = [*runs.bindings(folders, None), "Model.builder = @broken_net.build"]
    for verbose in ([], ["--verbose"]):
        assert main(["train", "--dry_run", *flags(bindings), *verbose]) == 2
        said = capsys.readouterr().err
        assert f"in {tmp_path}/broken_net.py, line 4." in said
        assert ("Traceback" in said) == bool(verbose)
