"""Finds out what model a run folder or `--weights` holds, and the settings that it needs."""

from __future__ import annotations

import dataclasses

import numpy as np

from trainer import storage
from trainer.config import Config, loader
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.records.run import RunDescription, RunFolder

_INHERITED = ("Model.", "Recipe.", "Input.")
# These describe the data that the run trained on, and do not carry over to other data.
_OF_ITS_DATA = {
    "Input.train_images",
    "Input.validation_images",
    "Input.num_classes",
    "Input.label_base",
    "Input.holdout_fraction",
}
_OF_TRAINING_ALONE = {
    "Model.weights": None,
    "Model.cross_replica_batch_norm": False,
    "Input.start_image_size": None,
}


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    config: Config
    """Its model and preprocessing, under whatever the user has set now."""
    classes: list[str]
    source: RunFolder | pretrained.Pretrained

    def load(self) -> tuple[dict[str, np.ndarray], int | None]:
        """The tensors of a `ModelState`, and a run's step. This imports TensorFlow."""
        from trainer.training.checkpoints import Checkpoints
        from trainer.training.state import AVERAGE, MODEL

        if isinstance(self.source, pretrained.Pretrained):
            return {MODEL + name: value for name, value in self.source.variables.items()}, None
        checkpoints = Checkpoints(self.source.checkpoints)
        checkpoint = checkpoints.newest()
        if checkpoint is None or checkpoint.progress.step == 0:
            raise UsageError(
                f"The run in {self.source.path} has saved no training yet. Train first."
            )
        if self.config.run.checkpoint == "best":
            best = checkpoint.progress.best
            if best is None:
                raise UsageError(
                    "The run has not been evaluated yet, so it has no best checkpoint."
                )
            if best.step != checkpoint.progress.step:
                checkpoint = checkpoints.load(best.step)
        wanted = (MODEL, AVERAGE) if self.config.recipe.ema_decay else MODEL
        tensors = {name: v for name, v in checkpoint.tensors.items() if name.startswith(wanted)}
        return tensors, checkpoint.progress.step


def locate(config: Config) -> TrainedModel:
    weights = config.model.weights
    if config.run.model_dir is None:
        if weights is None:
            raise UsageError(
                "No model was named. Pass --model_dir with the folder of a run, or --weights."
            )
        found = pretrained.load(weights)
        config = found.configure(config).updated(_OF_TRAINING_ALONE | {"Recipe.ema_decay": 0})
        return TrainedModel(config, found.classes, found)

    folder = RunFolder(storage.absolute(config.run.model_dir))
    description = RunDescription.read_if_present(folder.description)
    # A fine-tuned run's own operative config names both.
    started_from = description and description.settings.get("Model.weights")
    if weights and pretrained.canonical(weights) != started_from:
        raise UsageError("Both --model_dir and --weights name a model. Pass only one of them.")
    if description is None:
        raise UsageError(f"There is no run in {folder.path}. Pass the --model_dir of `train`.")

    stored = {
        key: value for key, value in description.settings.items() if key.startswith(_INHERITED)
    }
    if stored.get("Model.builder") and config.model.builder is None:
        stored["Model.builder"] = loader.load([folder.config], []).model.builder
    if config.input.data_dir not in (None, stored["Input.data_dir"]):
        stored = {key: value for key, value in stored.items() if key not in _OF_ITS_DATA}
    config = Config().updated(stored | config.chosen() | _OF_TRAINING_ALONE)
    return TrainedModel(config, description.data.classes, folder)
