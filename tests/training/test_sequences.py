"""Seeded sequences of train, kill, change, resume, evaluate and export, against a model of the run.

Whatever happened before, a reported score must follow from what was stored: by NumPy, from the
checkpoint's tensors, under the settings that its step trained with, on pictures never trained on.
"""

import csv
import dataclasses
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from tests.support import data, runs

STD = np.array([0.229, 0.224, 0.225])
SETTINGS = {
    "Input.holdout_fraction": 0.3,
    "Input.mean": (0.5, 0.5, 0.5),
    "Recipe.ema_decay": 0,
    "Recipe.epochs": 1,
    "Recipe.batch_size": 8,
    "Recipe.learning_rate": 0.1,
    "Recipe.scale_learning_rate": False,
    "Runtime.steps_per_loop": 1,
    "Run.allow_changes": True,
    "Run.checkpoint_every_steps": 2,
}


class Killed(BaseException):
    """Passes every handler, so that nothing is saved."""


@dataclasses.dataclass
class Watcher(trainer.Callback):
    """Notes what each step trained with, and ends the launch after some."""

    world: "World"
    steps_left: float
    is_killed: bool

    def on_steps(self, step, metrics):
        self.world.trained_with[step] = dict(self.world.settings), sorted(self.world.names)
        self.world.names_at[step] = list(self.world.names)
        self.steps_left -= 1
        if self.steps_left == 0:
            if self.is_killed:
                raise Killed
            self.request_stop()


class World:
    """Pictures of one flat colour each, which no crop or resize changes, and a run on them."""

    def __init__(self, folder, seed):
        self.folder, self.run, self.random = folder, folder / "run", random.Random(seed)
        self.settings, self.names = dict(SETTINGS), ["a", "b", "c"]
        self.labels, self.trained_with, self.names_at = {}, {}, {}
        self.trained, self.held, self.root, self.made = set(), set(), None, 0
        self.add_pictures(30)

    def new_path(self):
        self.made += 1
        return self.folder / str(self.made)

    def add_pictures(self, count=9):
        for number in range(count):
            colour = [self.random.randrange(160) for _ in range(3)]
            colour[number % 3] += 60
            self.labels[tuple(colour)] = number % 3
        self.move()

    def move(self):
        if self.root:
            shutil.rmtree(self.root)
        samples = [(data.solid(colour), label) for colour, label in self.labels.items()]
        self.random.shuffle(samples)
        self.root = data.write_folders(self.new_path(), {"": samples}, self.names)

    def rename_a_class(self):
        self.names[self.random.randrange(3)] = f"{self.random.choice('az')}{self.made}"
        self.move()

    def change_the_mean(self):
        self.settings["Input.mean"] = tuple(round(self.random.random(), 2) for _ in range(3))

    def change_the_averaging(self):
        self.settings["Recipe.ema_decay"] = 0.9 - self.settings["Recipe.ema_decay"]

    def change_the_batch(self):
        self.settings["Recipe.batch_size"] = self.random.choice([4, 6, 8])

    def train(self, steps=np.inf, is_killed=False):
        self.settings["Recipe.epochs"] += 2
        config = runs.config(self.root, self.run, self.settings, "perceptron")
        try:
            summary = trainer.train(config, callbacks=[Watcher(self, steps, is_killed)])
        except Killed:
            summary = None
        held = self.evaluate_in_place()
        assert self.held <= held and not held & self.trained
        self.held, self.trained = held, set(self.labels) - held
        if summary and summary["status"] == "completed":
            top_1, _ = self.by_numpy(summary["step"], held)
            assert (summary["top_1"], summary["eval_images"]) == (pytest.approx(top_1), len(held))

    def stop(self):
        self.train(self.random.randint(1, 4))

    def kill(self):
        self.train(self.random.randint(1, 4), is_killed=True)

    def evaluate_in_place(self):
        """Returns the pictures that the run holds out."""
        listed = runs.read_json(self.run / "run.json")["data"]["validation_images"]
        held = self.evaluate("latest")
        assert len(held) == listed
        return held

    def evaluate(self, which):
        """On the pictures as the checkpoint knew their classes."""
        step, table = self.step_of(which), self.new_path().with_suffix(".csv")
        samples = [(data.solid(colour), label) for colour, label in self.labels.items()]
        root = data.write_folders(self.new_path(), {"": samples}, self.names_at[step])
        bound = {"Input.data_dir": root, "Run.predictions_file": table}
        result = trainer.evaluate(self.config(which, bound))
        with table.open() as file:
            paths = [Path(root, row["file"]) for row in csv.DictReader(file)]
        pictures = {Image.open(path).getpixel((0, 0)) for path in paths}
        assert result["step"] == step and not pictures & self.trained
        assert (result["top_1"], result["loss"]) == pytest.approx(
            self.by_numpy(step, pictures), rel=1e-4
        )
        return pictures

    def export(self, which):
        step, pictures = self.step_of(which), sorted(self.held)
        trainer.export(self.config(which), output := self.new_path(), "savedmodel")
        serve = tf.saved_model.load(str(output)).signatures["serving_default"]
        names = serve(image_bytes=tf.constant(list(map(data.solid, pictures))))["names"][:, 0]
        right = [self.names_at[step][self.labels[one]].encode() for one in pictures]
        assert np.mean(names.numpy() == right) == self.by_numpy(step, pictures)[0]
        card = (output / "README.md").read_text()
        if stated := re.search(r"On (\d+) validation images .*?top-1 ([\d.]+%)", card):
            if int(stated[1]) == len(pictures):
                assert stated[2] == f"{self.by_numpy(step, pictures)[0]:.0%}"
        else:
            assert "This checkpoint was not evaluated" in card

    def step_of(self, which):
        best = runs.read_json(self.run / "summary.json")["best_step"]
        return best if which == "best" else runs.checkpoint_steps(self.run)[-1]

    def config(self, which, bound=None):
        chosen = {"Run.model_dir": self.run, "Run.checkpoint": which}
        return trainer.load_config([], chosen | (bound or {}))

    def by_numpy(self, step, pictures):
        (settings, classes), tensors = self.trained_with[step], runs.tensors(self.run, step)
        of = "average" if settings["Recipe.ema_decay"] else "model"
        pixels = (np.array(list(pictures)) / 255 - settings["Input.mean"]) / STD
        hidden = np.tanh(pixels @ tensors[f"{of}/hidden/kernel"] + tensors[f"{of}/hidden/bias"])
        logits = hidden @ tensors[f"{of}/fc/kernel"] + tensors[f"{of}/fc/bias"]
        labels = [classes.index(self.names_at[step][self.labels[one]]) for one in pictures]
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
        return np.mean(logits.argmax(1) == labels), losses.mean()


CHANGES = [
    World.add_pictures,
    World.move,
    World.rename_a_class,
    World.change_the_mean,
    World.change_the_averaging,
    World.change_the_batch,
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
def test_every_reported_score_follows_from_what_was_stored(tmp_path, seed):
    world = World(tmp_path, seed)
    world.train()
    for _ in range(4):
        for change in world.random.sample(CHANGES, world.random.randint(0, 3)):
            change(world)
        world.random.choice([world.train, world.stop, world.kill, world.kill])()
        has_best = runs.read_json(world.run / "summary.json")["best_step"]
        world.random.choice([world.evaluate, world.export])("best" if has_best else "latest")
    world.train()
    world.export("best")
