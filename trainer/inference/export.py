"""`export`: a SavedModel for TensorFlow Serving, and safetensors for torchvision."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.numpy

from trainer import storage
from trainer.config import Config, Model
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.models.blueprint import WITHOUT_BOTTLENECKS
from trainer.models.torch_format import to_torch
from trainer.runs import trained_model
from trainer.runtime import process
from trainer.training.plan import evaluation_label

_GRAPH = "saved_model.pb"


def export(config: Config, output: str) -> dict[str, Any]:
    output = storage.absolute(output)
    store = storage.store_for(output)
    if store.entries(output) if store.is_dir(output) else store.exists(output):
        raise UsageError(f"{output} is not an empty folder. Export to a new one.")
    process.leave_tpu_chips_alone()  # A run may be training on them.
    trained = trained_model.locate(config)
    config = trained.config
    # Beside it: TensorFlow Serving would take an empty folder for a new version.
    storage.check_writable(storage.join(output, _GRAPH) if store.is_dir(output) else output)

    import tensorflow as tf

    from trainer.inference.classifier import Classifier
    from trainer.runtime.devices import hide_gpus

    hide_gpus()
    obstacle = _unlike_torchvision(config.model)
    with tempfile.TemporaryDirectory() as scratch, tf.device("CPU:0"):
        classifier = Classifier(trained)
        classifier.save(scratch)
        if not obstacle:
            tensors = to_torch(config.model.name, classifier.tensors)
            content = safetensors.numpy.save(tensors, pretrained.metadata(config, trained.classes))
            Path(scratch, pretrained.FILE_NAME).write_bytes(content)
        # The graph comes last, so that half an export cannot be loaded.
        files = [path for path in Path(scratch).rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == _GRAPH):
            store.write(storage.join(output, os.path.relpath(path, scratch)), path.read_bytes())

    label = evaluation_label(config)
    notes = [f"It predicts as the recipe evaluates: {label}."] if label else []
    if obstacle:
        notes.append(f"No safetensors were written, since torchvision has no {obstacle}.")
    return {
        "saved_model": output,
        "safetensors": None if obstacle else storage.join(output, pretrained.FILE_NAME),
        "classes": len(trained.classes),
        "step": classifier.step,
        "evaluation": label,
        "notes": notes,
    }


def _unlike_torchvision(model: Model) -> str | None:
    """It would load some of these without complaint, and then compute something else."""
    differences = {
        "such model": not model.is_resnet,
        "blur before strides": model.blur,
        "ResNet v1": model.version == "v1" and model.name not in WITHOUT_BOTTLENECKS,
        "ResNet with this batch-norm epsilon": model.batch_norm_epsilon != 1e-5,
    }
    return next((words for words, differs in differences.items() if differs), None)
