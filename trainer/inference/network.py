"""A trained model in float32 with its preprocessing and class names: encoded images to classes."""

from __future__ import annotations

import contextlib
import functools
import io
import os

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.datasets import pictures, samples
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.pictures import resolve_reading
from trainer.models import cpu_kernels
from trainer.models.factory import build_model, named_variables, with_embeddings
from trainer.pipeline.as_shown import window_as_shown
from trainer.pipeline.diagnosis import why_undecodable
from trainer.pipeline.transforms import evaluation_crop, evaluation_image
from trainer.records.pictures import unpacked
from trainer.runs.checkpoints import check_fit
from trainer.runs.trained_model import TrainedModel
from trainer.training.evaluator import evaluation_logits

_TOP = 5


class Network:
    def __init__(self, trained: TrainedModel) -> None:
        config = trained.config
        self.tensors, self.progress = trained.final_weights()
        self.step = self.progress.step if self.progress else None
        self._options, self._classes, self._trust = config.input, trained.classes, trained.trust
        self._thresholds = trained.calibration.thresholds.astype(np.float32)
        # A backbone gets a head all the same, since the embeddings are what a head takes.
        self.model = build_model(config, len(trained.classes) or 1)
        named = named_variables(self.model).items()
        variables = {k: v for k, v in named if trained.classes or not k.startswith("fc/")}
        check_fit(variables, self.tensors)
        for name, variable in variables.items():
            variable.assign(self.tensors[name])
        self._image = tf.TensorSpec([config.input.eval_size] * 2 + [3], tf.uint8)
        self.prepare = tf.function(self._prepare, [tf.TensorSpec([], tf.string)], autograph=False)
        """From a plain JPEG or PNG."""
        images = tf.TensorSpec([None, *self._image.shape], tf.uint8)
        self.pixels = tf.TensorSpec(images.shape, tf.float32, "pixels")
        self.from_pixels = tf.function(self._from_pixels, [self.pixels], autograph=False)
        """This is what exports hold."""
        self.on_a_cpu = tf.function(
            cpu_kernels.enabled()(self._from_pixels), [self.pixels], autograph=False
        )

    def read(self, file: str) -> np.ndarray | samples.Fault:
        """The pixels of a picture file as evaluation sees them, or why it cannot be read."""
        sample = samples.read_item(samples.Item(storage.absolute(file), 0, -1, file, 0))
        return sample if isinstance(sample, samples.Fault) else self.decode(sample.content, file)

    def decode(self, original: bytes, name: str) -> np.ndarray | samples.Fault:
        content, reading = original, resolve_reading(self._options)
        with contextlib.suppress(pictures.BadImage):  # Decoding it says why.
            if pictures.inspect_picture(io.BytesIO(content)).need_converting(reading):
                content = pictures.converted(content, reading)
        try:
            with tf.device("CPU:0"):
                return self.prepare(content).numpy()
        except tf.errors.OpError:
            return samples.unreadable(name, why_undecodable(original))

    def _prepare(self, encoded: tf.Tensor) -> tf.Tensor:
        return evaluation_image(encoded, self._options)

    def _prepare_as_shown(self, encoded: tf.Tensor) -> tf.Tensor:
        read = functools.partial(window_as_shown, encoded, resolve_reading(self._options))
        return evaluation_crop(read, self._options)

    def _logits(self, images: tf.Tensor) -> tf.Tensor:
        return evaluation_logits(self.model, images, self._options)

    def _from_pixels(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, embeddings = with_embeddings(self.model, lambda: self._logits(pixels))
        if not self._classes:
            return {"embeddings": embeddings}
        outputs = {"logits": logits, "embeddings": embeddings}
        if self._options.multi_label:
            outputs["probabilities"] = tf.sigmoid(logits)
            outputs["labels"] = outputs["probabilities"] > self._thresholds
        if self._trust:
            centres = unpacked(self._trust.centres, "<f4").reshape(-1, embeddings.shape[1])
            cosines = tf.matmul(tf.math.l2_normalize(embeddings, 1), centres.T)
            outputs["unfamiliar"] = tf.reduce_max(cosines, 1) < self._trust.least_cosine
        return outputs

    def save(self, folder: str) -> None:
        """Only the variables and graphs are saved, so loading needs no Keras and no code."""
        classes, names = (
            [os.fsencode(name) for name in names]
            for names in (self._classes, map(readable_name, self._classes))
        )

        @tf.function(
            input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False
        )
        def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
            images = tf.map_fn(self._prepare_as_shown, image_bytes, fn_output_signature=self._image)
            outputs = self._from_pixels(images)
            if not classes:
                return outputs
            logits = outputs["logits"]
            probabilities = outputs.get("probabilities", tf.nn.softmax(logits))
            best = tf.math.top_k(logits, min(_TOP, len(classes))).indices
            return {
                **{name: value for name, value in outputs.items() if name != "embeddings"},
                "classes": tf.gather(classes, best),
                "names": tf.gather(names, best),
                "scores": tf.gather(probabilities, best, batch_dims=1),
            }

        module = tf.Module()
        module.weights, module.__call__ = list(self.model.variables), serve
        module.from_pixels = self.from_pixels
        module.classes = tf.Variable(classes, trainable=False, dtype=tf.string)
        tf.saved_model.save(module, folder, {"serving_default": serve, "pixels": self.from_pixels})
