"""A Config written down: as a gin file that reruns the job, and as JSON for comparing runs."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

from trainer.config.sections import Config
from trainer.config.user_code import as_builder

# These say where the data is and how fast it is read, which may differ between machines.
_PER_MACHINE = {
    "Input.data_dir",
    "Input.train_images",
    "Input.validation_images",
    "Input.num_classes",
    "Input.scan",
    "Input.skip_damaged",
    "Input.staging_dir",
    "Input.threads",
    "Input.read_parallelism",
    "Input.prefetch",
    "Run.model_dir",
    "Run.output_dir",
    "Run.tensorboard_dir",
    "Run.per_class_file",
    "Run.predictions_file",
}
# These are answers for one launch; replayed, they would answer a question nobody asked.
_ONE_LAUNCH = {"Run.allow_changes"}


def _of_a_run(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("Benchmark.")}


def to_gin(config: Config, only_chosen: bool = False) -> str:
    settings = _of_a_run(config.chosen() if only_chosen else config.settings())
    settings = {key: value for key, value in settings.items() if key not in _ONE_LAUNCH}
    blocks = []
    if config.model.builder:
        builder = settings["Model.builder"] = as_builder(config.model.builder)
        blocks.append([*(f"import {module}" for module in builder.modules), *builder.bindings])
    for _, keys in itertools.groupby(settings, key=lambda key: key.partition(".")[0]):
        blocks.append([f"{key} = {settings[key]!r}" for key in keys])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def to_json(config: Config) -> dict[str, Any]:
    settings = _of_a_run(config.settings())
    if config.model.builder:
        builder = as_builder(config.model.builder)
        settings["Model.builder"] = "; ".join([repr(builder), *sorted(builder.bindings)])
    return json.loads(json.dumps(settings))


def result_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `to_json` that decide what a run computes. One added later has its default."""
    return {
        key: settings.get(key, default)
        for key, default in to_json(Config()).items()
        if key.partition(".")[0] in ("Model", "Recipe", "Input") and key not in _PER_MACHINE
    }


def shared_settings(config: Config) -> dict[str, Any]:
    """Those that all workers of one job must have in common."""
    return {key: value for key, value in to_json(config).items() if key not in _PER_MACHINE}
