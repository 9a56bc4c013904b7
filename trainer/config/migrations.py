"""Brings the settings that an earlier release stored, as JSON or as gin, into today's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainer.config.sections import AS_STORED

# What a run did that was stored before these settings existed. Any other has its default.
BEFORE_THEY_EXISTED = AS_STORED | {
    "Model.batch_norm_statistics": "batch",
    "Input.multi_label": False,
    "Run.best_by": "top_1",
    "Recipe.fine_tuning": False,
}
# Every release has written these into operative_config.gin, and nobody would write them all.
_IN_EVERY_OPERATIVE_FILE = {
    "Recipe.polynomial_power",
    "Input.read_parallelism",
    "Runtime.tpu_project",
    "Runtime.parameter_device",
    "Run.keep_checkpoints",
}


def are_stored(settings: Mapping[str, Any]) -> bool:
    return settings.keys() >= _IN_EVERY_OPERATIVE_FILE


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings = BEFORE_THEY_EXISTED | dict(stored)
    # Until Recipe.fine_tuning came, this transform also chose the training crops.
    if "Recipe.fine_tuning" not in stored and stored.get("Input.eval_transform") == "whole":
        settings["Input.crop_sampler"] = "squeezed"
    return settings
