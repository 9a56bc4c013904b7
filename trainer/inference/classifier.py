"""`trainer.Classifier`, which loads a model once. The `predict` command is built on it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from trainer.config import Config
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.pictures import resolve_reading
from trainer.datasets.samples import Fault
from trainer.errors import UsageError
from trainer.inference.given_images import one_by_one
from trainer.runs import trained_model
from trainer.runtime import machine, process
from trainer.runtime.imports import failed_import_explained

BATCH = 32


class Answer(NamedTuple):
    file: str | None
    pixels: np.ndarray
    outputs: dict[str, np.ndarray]

    @property
    def probabilities(self) -> np.ndarray:
        if "probabilities" in self.outputs:
            return self.outputs["probabilities"]
        return softmax(self.outputs["logits"]) if "logits" in self.outputs else np.zeros(0)


def check_top(top: int) -> None:
    if top < 1:
        raise UsageError("top must be at least 1.")


class Classifier:
    """A run's folder, weights or a config, ready to predict.

    `images` is a picture or several: paths, encoded bytes, Pillow images or uint8 arrays.
    """

    @failed_import_explained()
    def __init__(self, model: Config | str | os.PathLike[str], *, needs_head: bool = False) -> None:
        config = trained_model.config_of(model)
        process.leave_tpu_chips_alone()  # A run may be training on them.
        if on_gpu := config.runtime.device == "gpu":
            _take_an_idle_gpu()
        self.trained = trained_model.locate(config, needs_head)
        self.classes = list(self.trained.classes)

        import tensorflow as tf

        from trainer.inference.network import Network
        from trainer.runtime.devices import gpus_or_cpu, hide_gpus

        if on_gpu:
            gpus_or_cpu(config.runtime)  # Says why, if there is none.
        else:
            hide_gpus()
        self._device = "GPU:0" if on_gpu else "CPU:0"
        with process.callers_random_state_kept(), tf.device(self._device):
            self._network = Network(self.trained)
        self._function = self._network.from_pixels if on_gpu else self._network.on_a_cpu

    def predict(self, images: Any, top: int = 5) -> list[dict[str, Any]]:
        """For each picture, what the `predict` command lists in `predictions`."""
        check_top(top)
        if not self.classes:
            raise UsageError("These weights have no head. Use `embed`, or fine-tune them first.")
        return [self.described(answer, top) for answer in self._all_readable(images)]

    def embed(self, images: Any) -> np.ndarray:
        """For each picture, a row of the features before the last layer."""
        rows = [answer.outputs["embeddings"] for answer in self._all_readable(images)]
        return np.stack(rows) if rows else np.zeros((0, 0), np.float32)

    def _all_readable(self, images: Any) -> Iterator[Answer]:
        upright = resolve_reading(self.trained.config.input).upright
        for answer in self.answers(one_by_one(images, upright)):
            if isinstance(answer, Fault):
                raise UsageError(f"{answer} Leave it out.")
            yield answer

    def answers(
        self, images: Iterable[str | bytes], batch: int = BATCH
    ) -> Iterator[Answer | Fault]:
        numbered, network = enumerate(images, 1), self._network
        while some := list(itertools.islice(numbered, batch)):
            read = [
                network.read(one) if isinstance(one, str) else network.decode(one, f"number {n}")
                for n, one in some
            ]
            readable = [one for one in read if not isinstance(one, Fault)]
            outputs, rows = self._compute(np.array(readable)) if readable else {}, itertools.count()
            for (_, given), pixels in zip(some, read, strict=True):
                if isinstance(pixels, Fault):
                    yield pixels
                    continue
                row, file = next(rows), given if isinstance(given, str) else None
                yield Answer(file, pixels, {name: all_[row] for name, all_ in outputs.items()})

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self._compute(pixels)["logits"]

    def _compute(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        import tensorflow as tf

        with tf.device(self._device):
            outputs = self._function(pixels.astype(np.float32))
        return {name: value.numpy() for name, value in outputs.items()}

    def described(self, answer: Answer, top: int) -> dict[str, Any]:
        """With several labels to a picture, `top` hides none that counts as a yes."""
        probabilities, marks = answer.probabilities, answer.outputs.get("labels")
        order = (-probabilities).argsort(kind="stable").tolist()
        chosen = [] if marks is None else [n for n in order if marks[n]]
        shown = {*order[:top], *chosen}
        guesses = [
            {
                "class": self.classes[n],
                "name": readable_name(self.classes[n]),
                "probability": float(probabilities[n]),
            }
            for n in order
            if n in shown
        ]
        labels = {} if marks is None else {"labels": [self.classes[n] for n in chosen]}
        unfamiliar = bool(answer.outputs["unfamiliar"]) if self.trained.trust else None
        return {"file": answer.file, "top": guesses, **labels, "unfamiliar": unfamiliar}


def _take_an_idle_gpu() -> None:
    if idle := machine.idle_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = idle[0]
    elif machine.gpu_ids():
        raise UsageError(
            "Every GPU is in use, perhaps by a run. Remove Runtime.device = 'gpu' to predict on "
            "the CPU, or wait for the run to end."
        )
