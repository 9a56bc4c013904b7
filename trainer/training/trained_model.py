"""Finds out what model a run folder holds, and with which settings it must be used."""

from __future__ import annotations

import dataclasses

from trainer.config import Config, loader
from trainer.errors import UsageError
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


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    config: Config
    """The run's model and preprocessing, under whatever the user has set now."""
    classes: list[str]
    folder: RunFolder


def locate(config: Config) -> TrainedModel:
    if config.run.model_dir is None:
        raise UsageError("No model was named. Pass --model_dir with the folder of a run.")
    folder = RunFolder(config.run.model_dir)
    description = RunDescription.read_if_present(folder.description)
    if description is None:
        raise UsageError(f"There is no run in {folder.path}. Pass the --model_dir of `train`.")

    stored = {
        key: value for key, value in description.settings.items() if key.startswith(_INHERITED)
    }
    if stored.get("Model.builder") and config.model.builder is None:
        stored["Model.builder"] = loader.load([folder.config], []).model.builder
    if config.input.data_dir not in (None, stored["Input.data_dir"]):
        stored = {key: value for key, value in stored.items() if key not in _OF_ITS_DATA}
    return TrainedModel(
        Config().updated(stored | config.chosen()), description.data.classes, folder
    )
