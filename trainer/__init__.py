"""Train ResNet-50 on ImageNet. Importing this package does not import TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trainer.version import VERSION

if TYPE_CHECKING:
    from trainer.config import Config

__version__ = VERSION
__all__ = ["evaluate", "load_config", "train"]


def load_config(
    files: Iterable[str | os.PathLike[str]] | None = (), bindings: Iterable[str] | None = ()
) -> Config:
    """Reads gin files, then bindings; later ones win. Raises `trainer.errors.UsageError`."""
    from trainer.config.loader import load
    from trainer.runtime.process import prepare_process

    # A gin file may import a module that imports TensorFlow.
    prepare_process()
    return load(files or (), bindings or ())


def train(config: Config, *, dry_run: bool = False) -> dict[str, Any]:
    """Trains or continues a run and returns what `resnet-trainer train --json` prints.

    After SIGTERM or Ctrl-C it saves and raises `trainer.errors.Stopped`.
    """
    from trainer.training import launch

    return launch.train(config, dry_run=dry_run)


def evaluate(config: Config) -> dict[str, Any]:
    """Evaluates a run and returns what `resnet-trainer evaluate --json` prints."""
    from trainer.training import launch

    return launch.evaluate(config)
