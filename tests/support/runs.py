"""Short runs in the test's own process."""

import hashlib
import json
import os
import signal
from pathlib import Path

import pytest
import tensorflow as tf

import trainer
from trainer.errors import Stopped
from trainer.runs.trained_model import locate

SMALL = {
    "Input.image_size": 16,
    "Recipe.batch_size": 8,
    "Recipe.epochs": 2,
    "Recipe.warmup_epochs": 0.5,
    "Recipe.learning_rate": 3.2,
    "Recipe.schedule": "cosine",
}


def bindings(data_dir, model_dir, settings=None, network="tiny"):
    paths = {"Input.data_dir": data_dir, "Run.model_dir": model_dir}
    values = SMALL | {key: str(path) for key, path in paths.items() if path} | (settings or {})
    builder = [f"Model.builder = @tests.support.networks.{network}"] if network else []
    return builder + [f"{key} = {value!r}" for key, value in values.items()]


def config(*arguments, **options):
    # The pipeline for TensorBoard's images takes a seventh of a short run's time.
    return trainer.load_config([], ["Run.log_images = False", *bindings(*arguments, **options)])


def bound(config):
    return {key: config.settings()[key] for key in config.bound}


def with_weights(weights, settings=None):
    """The settings under which `predict` and `evaluate` would use them."""
    return locate(trainer.load_config([], {"Model.weights": weights} | (settings or {}))).config


def train(*arguments, **options):
    return trainer.train(config(*arguments, **options))


class Crash(BaseException):
    """Not an `Exception`, after which a callback's run would be saved."""


class AtStep(trainer.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_steps(self, step, metrics):
        if step == self.step:
            self.action()


class StopAfterAnEpoch(trainer.Callback):
    def on_epoch(self, epoch):
        self.request_stop()


def crash():
    raise Crash


def interrupted(at_step, *arguments):
    """Sends this process SIGTERM after a step, and returns the summary."""
    stop = AtStep(at_step, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped) as stopped:
        trainer.train(config(*arguments), callbacks=[stop])
    return stopped.value.result


def crashed(at_step, *arguments):
    with pytest.raises(Crash):
        trainer.train(config(*arguments), callbacks=[AtStep(at_step, crash)])


def read_json(path):
    return json.loads(Path(path).read_text())


def history(model_dir):
    return read_json(model_dir / "history.json")["epochs"]


def checkpoint_steps(model_dir):
    return sorted(
        int(path.stem[5:]) for path in (model_dir / "checkpoints").glob("ckpt-*[0-9].json")
    )


def edit_checkpoints(model_dir, edit):
    """Changes what each checkpoint says of itself, and keeps its checksum right."""
    for path in (model_dir / "checkpoints").glob("ckpt-*[0-9].json"):
        marker = read_json(path)
        edit(marker["progress"])
        text = json.dumps(marker["progress"], sort_keys=True)
        checksum = {"progress_sha256": hashlib.sha256(text.encode()).hexdigest()}
        path.write_text(json.dumps(marker | checksum))


def tensors(model_dir, step=None):
    """Through TensorFlow's own reader."""
    folder = model_dir / "checkpoints"
    prefix = tf.train.latest_checkpoint(folder) if step is None else f"{folder}/ckpt-{step:08}"
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def curves(model_dir, run):
    """Every scalar in the event files, unfiltered, as tag: [(step, value)]."""
    found = {}
    for path in sorted((model_dir / "tensorboard" / run).glob("events.*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found
