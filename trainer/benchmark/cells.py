"""Expands the Benchmark settings into cells, and turns a cell into the Config that it runs."""

from __future__ import annotations

import itertools
from typing import Any

from trainer.config import Config
from trainer.config.sections import AXES
from trainer.config.user_code import network_name
from trainer.records.benchmark import Cell

_SETTINGS_OF_UPDATE: dict[str, dict[str, str]] = {
    "auto": {},
    "central_storage_cpu": {"strategy": "central_storage", "parameter_device": "cpu"},
    "central_storage_gpu": {"strategy": "central_storage", "parameter_device": "gpu"},
    "mirrored_nccl": {"strategy": "mirrored", "all_reduce": "nccl"},
    "mirrored_hierarchical_copy": {"strategy": "mirrored", "all_reduce": "hierarchical_copy"},
    "mirrored_one_device": {"strategy": "mirrored", "all_reduce": "reduction_to_one_device"},
    "multi_worker": {"strategy": "multi_worker_mirrored"},
}


def is_sweep(config: Config) -> bool:
    return any(getattr(config.benchmark, name) for name in (*AXES.values(), "cells"))


def expand(config: Config) -> list[Cell]:
    """Lists the cells. An open axis comes from the sweep, or else from the other settings."""
    data = ["synthetic", "real", "input_only"]
    if config.input.data_dir is None:
        data = ["synthetic"] if is_sweep(config) else ["synthetic", "input_only"]
    defaults: dict[str, Any] = {
        "model": [network_name(config.model)],
        "batch_size": ["auto"],
        "precision": [config.runtime.precision],
        "devices": ["auto"],
        "update": ["auto"],
        "data": data,
        "input_threads": [config.input.threads],
        "fused_layers": [config.runtime.fused_layers],
    }
    cells: list[Cell] = []
    for given in config.benchmark.cells or [{}]:
        axes = [
            given[axis]
            if given.get(axis) not in (None, (), [])
            else getattr(config.benchmark, plural) or defaults[axis]
            for axis, plural in AXES.items()
        ]
        for values in itertools.product(*(a if isinstance(a, list | tuple) else [a] for a in axes)):
            cell = Cell(**dict(zip(AXES, values, strict=True)))
            if cell not in cells:
                cells.append(cell)
    return cells


def configure(config: Config, cell: Cell, workers: int) -> Config:
    """Applies the cell's settings, except the batch size, which depends on the devices."""
    settings: dict[str, Any] = {
        **({} if cell.model.startswith("@") else {"Model.name": cell.model, "Model.builder": None}),
        "Runtime.precision": cell.precision,
        "Input.threads": cell.input_threads,
        "Runtime.fused_layers": cell.fused_layers,
        **{f"Runtime.{name}": value for name, value in _SETTINGS_OF_UPDATE[cell.update].items()},
    }
    if "Input.image_size" in config.automatic and not config.model.weights:
        settings["Input.image_size"] = "auto"  # Each network has its own.
    if cell.devices != "auto":
        settings["Runtime.num_devices"] = cell.devices // workers
    return config.updated(settings)
