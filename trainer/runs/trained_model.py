"""Finds out what model a run folder or `--weights` holds, and the settings that it needs."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import re
from typing import cast

import numpy as np

from trainer import storage
from trainer.config import Config, Role, defaults, keys, operative
from trainer.config.resolution import Brought, resolve
from trainer.errors import UsageError
from trainer.models import positions, pretrained
from trainer.records.run import (
    Credit,
    DataDescription,
    Progress,
    RunDescription,
    RunFolder,
    TrainedAs,
)
from trainer.records.trust import Trust
from trainer.runs import migrations, stored_code
from trainer.runs.checkpoints import AVERAGE, MODEL, Checkpoints
from trainer.runtime.process import prepare_process
from trainer.storage import hub
from trainer.trust.calibration import Calibration

log = logging.getLogger(__name__)

_INHERITED = ("Model.", "Recipe.", "Input.")


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    config: Config
    """The model's own settings, under whatever the user has set now."""
    classes: list[str]
    source: RunFolder | pretrained.Pretrained
    progress: Progress | None = None
    """The progress at the checkpoint, if the model is a run's."""
    overridden: frozenset[str] = frozenset()
    """The settings by which it predicts otherwise than it did when it was saved."""
    own_data: DataDescription | None = None
    """What the run trained on, unless other data is named."""
    credits: tuple[Credit, ...] = ()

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

    def load(self) -> tuple[dict[str, np.ndarray], Progress | None]:
        """The tensors of a `ModelState`, and a run's progress. This imports TensorFlow."""
        if isinstance(self.source, pretrained.Pretrained):
            return {MODEL + name: value for name, value in self.source.variables.items()}, None
        assert self.progress
        checkpoints, step = Checkpoints(self.source.checkpoints), self.progress.step
        is_best = self.config.run.checkpoint == "best"
        checkpoint = checkpoints.load(step) if is_best else checkpoints.newest()
        if checkpoint is None or checkpoint.progress.step == 0:
            raise _untrained(self.source)
        # The newest may turn out damaged, or a job that is running may have saved since.
        if checkpoint.progress.trained_as not in (None, self.progress.trained_as):
            raise UsageError(
                f"The checkpoint of step {step:,} in {self.source.path} is damaged or no longer "
                "the last, and the one in its place has other settings. Try again, or if it is "
                "damaged remove its files."
            )
        wanted = (MODEL, AVERAGE) if self.config.recipe.ema_decay else MODEL
        tensors = {name: v for name, v in checkpoint.tensors.items() if name.startswith(wanted)}
        own = {"trained_as": self.progress.trained_as}
        return positions.resampled(tensors, self.config), checkpoint.progress.model_copy(update=own)

    def final_weights(self) -> tuple[dict[str, np.ndarray], Progress | None]:
        """The variables that predict, with any calibration in the head, and a run's progress."""
        tensors, progress = self.load()
        prefix = AVERAGE if self.config.recipe.ema_decay else MODEL
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        if self.trust and progress and self.progress and progress.step == self.progress.step:
            own["fc/kernel"] = own["fc/kernel"] * np.float32(self.calibration.scale)
            own["fc/bias"] = self.calibration.applied(own["fc/bias"])
        return own, progress

    @functools.cached_property
    def trust(self) -> Trust | None:
        if not (isinstance(self.source, RunFolder) and self.progress):
            return None
        return Checkpoints(self.source.checkpoints).trust(self.progress.step)

    @functools.cached_property
    def calibration(self) -> Calibration:
        if trust := self.trust:
            return Calibration(trust.scale, np.array(trust.shifts), np.array(trust.thresholds))
        none, own = Calibration.none(len(self.classes)), getattr(self.source, "thresholds", ())
        return none._replace(thresholds=np.array(own)) if own else none


def _untrained(folder: RunFolder) -> UsageError:
    return UsageError(f"The run in {folder.path} has saved no training yet. Train first.")


def _chosen_checkpoint(folder: RunFolder, run: RunDescription, which: str) -> Progress:
    checkpoints = Checkpoints(folder.checkpoints)
    progress = next(checkpoints.sound_progress(), None)
    if progress is None and checkpoints.steps():
        checkpoints.newest()  # Says how each is damaged.
    if progress is None or progress.step == 0:
        raise _untrained(folder)
    if which == "best":
        if progress.best is None:
            raise UsageError("The run has not been evaluated yet, so it has no best checkpoint.")
        progress = checkpoints.progress(progress.best.step)
    progress = migrations.with_settings(progress, folder, run)
    if progress.trained_as is None:
        raise UsageError(
            f"The checkpoint of step {progress.step:,} in {folder.path} was trained on other "
            "classes than the run has now. Train on with the new ones first."
        )
    return progress


def config_of(model: Config | str | os.PathLike[str]) -> Config:
    """A run's folder, or whatever else `--weights` takes, stands for a config that names it."""
    if isinstance(model, Config):
        return model
    prepare_process()
    name = os.fspath(model)
    return Config().updated({"Run.model_dir" if is_run(name) else "Model.weights": name})


def locate(given: Config, needs_head: bool = True) -> TrainedModel:
    weights, path = given.model.weights, given.run.model_dir
    if not (weights or path):
        raise UsageError(
            "No model was named. Pass --model_dir with the folder of a run, or --weights."
        )
    if weights and not path and not is_run(weights):
        found = pretrained.load(weights)
        if needs_head:
            found.require_head()
        own = found.brings(given, Role.PREPROCESSING | Role.HEAD)
        config = resolve(given.given, Brought("weights", own, found.source))
        return TrainedModel(
            config, found.classes, found.at_image_size(config), credits=found.credits
        )

    folder = RunFolder(storage.absolute(path or weights or ""))
    description = migrations.read_description(folder)
    # A fine-tuned run's own operative config names both.
    started_from = description and description.settings.get("Model.weights")
    if path and weights and hub.canonical(weights) != started_from:
        raise UsageError("Both --model_dir and --weights name a model. Pass only one of them.")
    if description is None:
        raise UsageError(f"There is no run in {folder.path}. Pass the --model_dir of `train`.")

    progress = _chosen_checkpoint(folder, description, given.run.checkpoint)
    saved = cast(TrainedAs, progress.trained_as)
    # The run knows where its data is now, and the checkpoint knows the rest.
    stored = {k: value for k, value in description.settings.items() if k.startswith(_INHERITED)}
    stored |= {key: value for key, value in saved.settings.items() if key not in keys(Role.DATA)}
    # The user's code for training need not be at hand any more.
    stored = operative.without_training_code(stored) | defaults(Role.TRAINING)
    if stored.get("Model.builder"):
        stored["Model.builder"] = given.model.builder or stored_code.stored_builder(
            folder, saved.builder, given.run.trust_code
        )
    data_dir = given.input.data_dir and storage.absolute(given.input.data_dir)
    own_data = description.data if data_dir in (None, stored["Input.data_dir"]) else None
    if not own_data:
        stored = {key: value for key, value in stored.items() if key not in keys(Role.DATA)}
    brought = Brought("run", stored | {"Run.model_dir": folder.path}, f"The run in {folder.path}")
    trained, config = resolve([], brought), resolve(given.given, brought)
    if config.recipe.ema_decay and not trained.recipe.ema_decay:
        raise UsageError(
            f"The checkpoint of step {progress.step:,} in {folder.path} has no averaged weights. "
            "Leave out Recipe.ema_decay or its gin file: a checkpoint knows its settings."
        )
    was, now = (operative.prediction_settings(operative.to_json(one)) for one in (trained, config))
    overridden = frozenset(key for key in now if was[key] != now[key])
    classes, credits = saved.data.classes, tuple(description.credits or ())
    return TrainedModel(config, classes, folder, progress, overridden, own_data, credits)


def is_run(weights: str) -> bool:
    folder = RunFolder(storage.absolute(weights))
    store = storage.store_for(folder.path)
    return store.is_dir(folder.path) and store.exists(folder.description)
