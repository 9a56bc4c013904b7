"""What the network's head is given for each picture of a split, as evaluation sees it."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tf_keras as keras

from trainer.config import Input, Role, keys, operative
from trainer.config.settings import Config
from trainer.datasets.image_set import ImageSet
from trainer.models.factory import find_head, with_embeddings
from trainer.pipeline.on_device import Batch
from trainer.records.pictures import exact_digests, packed, unpacked
from trainer.runtime.devices import Devices
from trainer.runtime.worker import Worker
from trainer.training.evaluator import RowsPass
from trainer.training.feature_cache import FeatureCache

_MOST_IN_MEMORY, _MOST_IN_A_BATCH = 1 << 24, 64


class _FeaturePass(RowsPass):
    TITLE = "Finding features"

    def _values(self, batch: Batch) -> tf.Tensor:
        return tf.cast(with_embeddings(self._model, lambda: self._logits(batch))[1], tf.float32)


@dataclasses.dataclass(frozen=True)
class Features:
    config: Config
    images: ImageSet
    devices: Devices
    worker: Worker
    replica_batch: int

    def of(
        self,
        name: str,
        rows: np.ndarray,
        model: keras.Model,
        between_loops: Callable[[], None],
        frozen_sha256: str | None = None,
        options: Input | None = None,
    ) -> np.ndarray:
        """Of these pictures of the split. Only the chief's are whole, and cached if frozen."""
        options, split = options or self.config.input, self.images.splits[name]
        features = _table(len(rows), find_head(model).kernel.shape[0])
        identities, is_cached, cache = (
            self.images.identities.get(name),
            np.zeros(len(rows), bool),
            None,
        )
        if frozen_sha256 and identities is not None and self.worker.is_chief:
            cache, digests = (
                FeatureCache(self._kind(frozen_sha256, options)),
                exact_digests(identities),
            )
            is_cached = cache.fill(digests[rows], features) & (digests[rows] != 0)
        # Every worker must take the same pictures, whatever its own cache has.
        is_cached = unpacked(self.worker.peers.ask_chief(lambda: packed(is_cached)), bool)
        if not len(missing := np.flatnonzero(~is_cached)):
            return features
        if len(missing) < split.images:
            split = split.keep(np.isin(np.arange(split.images), rows[missing]))
        share = -(-len(missing) // self.devices.choices.replicas)
        batch = min(self.replica_batch, share, _MOST_IN_A_BATCH)
        one_pass = _FeaturePass(
            options, self.devices, model, split, batch, len(self.images.outputs)
        )
        for numbers, _, values in one_pass.rows(self.worker, 1, between_loops):
            features[missing[numbers]] = values
            if cache:
                cache.store(digests[rows[missing[numbers]]], values)
        return features

    def _kind(self, weights_sha256: str, options: Input) -> list[object]:
        settings = operative.to_json(dataclasses.replace(self.config, input=options))
        deciding = keys(Role.NETWORK | Role.PREPROCESSING | Role.HEAD)
        own = {key: settings[key] for key in deciding if key != "Input.multi_label"}
        # Prepared pictures have the digests of their source, whose pixels they need not have.
        manifest = self.images.manifest
        prepared = manifest and manifest.model_dump(include={"format", "short_side", "pixels"})
        reading = self.images.reading(options)
        return [weights_sha256, own, reading, prepared, self.devices.choices.precision]


def _table(rows: int, width: int) -> np.ndarray:
    """A large one lies in a file, whose pages the system can take back."""
    if rows * width <= _MOST_IN_MEMORY:
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(rows, width))
