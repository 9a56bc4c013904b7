"""Finds out what model a run folder or `--weights` holds, and the settings that it needs."""

from __future__ import annotations

import dataclasses
import logging
import re

import numpy as np

from trainer import storage
from trainer.config import Config, loader, user_code
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.records.run import RunDescription, RunFolder
from trainer.runs.checkpoints import AVERAGE, MODEL, Checkpoints
from trainer.runs.recorder import stored_summary

log = logging.getLogger(__name__)

_INHERITED = ("Model.", "Recipe.", "Input.")
# These describe the data that the run trained on, and do not carry over to other data.
_OF_ITS_DATA = {
    "Input.train_images",
    "Input.validation_images",
    "Input.num_classes",
    "Input.label_base",
    "Input.holdout_fraction",
    "Input.train_path",
    "Input.validation_path",
    "Input.class_list",
    "Input.image_column",
    "Input.label_column",
    "Input.class_depth",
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
    classes_version: int = 0

    def named_after(self, data_classes: list[str]) -> TrainedModel:
        """Weights without class names take the data's, if only one order is likely."""
        if not isinstance(self.source, pretrained.Pretrained) or self.source.has_names:
            return self
        # torchvision sorts folders as text, and timm sorts the numbers in them as numbers.
        natural = sorted(
            data_classes, key=lambda c: re.sub(r"\d+", lambda n: n[0].zfill(20), c.lower())
        )
        if len(data_classes) != len(self.classes) or natural != sorted(data_classes):
            raise UsageError(
                f"{self.source.source} does not name its {len(self.classes):,} classes, and the "
                f"data's {len(data_classes):,} do not settle them. Save it as model.safetensors "
                'beside a config.json that holds {"label_names": [...]} in output order.'
            )
        log.info("The weights name no classes. Taking them for the data's, in sorted order.")
        return dataclasses.replace(self, classes=natural)

    def load(self) -> tuple[dict[str, np.ndarray], int | None]:
        """The tensors of a `ModelState`, and a run's step. This imports TensorFlow."""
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
        if checkpoint.progress.classes_version != self.classes_version:
            raise UsageError(
                f"The checkpoint of step {checkpoint.progress.step:,} in {self.source.path} was "
                "trained on other classes than the run has now. Train on with the new ones first."
            )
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
    # The user's code for training need not be at hand any more.
    stored = {key: value for key, value in stored.items() if not _is_training_code(key, value)}
    if stored.get("Model.builder"):
        builder = config.model.builder or loader.model_builder(folder.config)
        stored["Model.builder"] = builder
    if config.input.data_dir not in (None, stored["Input.data_dir"]):
        stored = {key: value for key, value in stored.items() if key not in _OF_ITS_DATA}
    chosen = config.chosen()
    # Some of these change no tensor's shape, so nothing else would notice.
    for key in ("Model.name", "Model.version", "Model.blur", "Model.batch_norm_epsilon"):
        trained_with = stored.get(key, Config().settings()[key])
        if chosen.get(key, trained_with) != trained_with:
            raise UsageError(
                f"The run in {folder.path} was trained with {key} = {trained_with!r}, not "
                f"{chosen[key]!r}. Leave out the binding or its gin file: a run knows its model."
            )
    trained = Config().updated(stored | _OF_TRAINING_ALONE)
    size = chosen.get("Input.image_size", trained.input.image_size)
    if trained.model.takes_any_size and size != trained.input.image_size:
        # So that the result is labelled, with the plain one beside it.
        chosen = {"Input.eval_image_size": chosen.pop("Input.image_size")} | chosen
    config = trained.updated(chosen | _OF_TRAINING_ALONE)
    return TrainedModel(config, description.data.classes, folder, description.classes_version)


def _is_training_code(key: str, value: object) -> bool:
    return key in user_code.KEYS and key != "Model.builder" and str(value).startswith("@")


def starting_point(config: Config) -> tuple[Config, pretrained.Pretrained | None]:
    """The settings for training from `--weights`, and the weights if the run still needs them."""
    if not config.model.weights:
        return config, None
    if config.run.model_dir:
        folder = RunFolder(config.run.model_dir)
        run, summary = RunDescription.read_if_present(folder.description), stored_summary(folder)
        if (
            run
            and summary
            and summary.step
            and run.settings.get("Model.weights") == config.model.weights
        ):
            decided = {key: run.settings[key] for key in ("Model.name", *pretrained.OF_ANY_USE)}
            return config.updated(decided | config.chosen()), None
    found = pretrained.load(config.model.weights, new_head=True)
    return found.configure(config, new_head=True), found
