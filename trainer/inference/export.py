"""`export`: the trained model in the formats that others open, with its model card."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.config import Config, Model
from trainer.errors import UsageError, suggest
from trainer.inference import int8_data, model_card, preprocess
from trainer.monitor import Monitor
from trainer.planning.plan import evaluation_label
from trainer.runs import trained_model
from trainer.runtime import process
from trainer.storage import outputs

FORMATS = ("savedmodel", "keras", "onnx", "tflite", "safetensors")
_GRAPH = "saved_model.pb"
_RUNTIMES = {"tflite": "ai_edge_litert", "onnx": "onnxruntime"}


def export(
    config: Config, output: str, formats: Sequence[str], int8: bool, monitor: Monitor
) -> dict[str, Any]:
    output = storage.absolute(output)
    store = storage.store_for(output)
    if store.entries(output) if store.is_dir(output) else store.exists(output):
        raise UsageError(f"{output} is not an empty folder. Export to a new one.")
    process.leave_tpu_chips_alone()  # A run may be training on them.
    trained = trained_model.locate(config, needs_head=int8)
    to_quantise = _to_quantise(formats) if int8 else []
    formats, notes = _possible(formats, trained.config.model, bool(trained.classes))
    formats = list(dict.fromkeys(formats + to_quantise))
    if label := evaluation_label(trained.config):
        notes.insert(0, f"It predicts as the recipe evaluates: {label}.")
    # Beside it: TensorFlow Serving would take an empty folder for a new version.
    storage.check_writable(storage.join(output, _GRAPH) if store.is_dir(output) else output)
    data = int8_data.find(config, trained, monitor) if int8 else None
    if data:  # Weights that name no classes were scored under the data's names.
        trained = dataclasses.replace(trained, classes=data.scored.outputs)

    import tensorflow as tf

    from trainer.inference.formats import WRITERS
    from trainer.inference.int8 import Int8Export
    from trainer.inference.network import Network
    from trainer.runtime.devices import hide_gpus

    hide_gpus()
    with tempfile.TemporaryDirectory() as scratch, tf.device("CPU:0"):
        network, names = Network(trained), {}
        for kind in formats:
            names[kind], its_notes = WRITERS[kind](network, trained, Path(scratch))
            notes += its_notes
        quantised = {}
        if data:
            int8_export = Int8Export(network, trained.config.input, data, monitor)
            quantised = {
                kind: int8_export.write(kind, Path(scratch, names[kind])) for kind in to_quantise
            }
        summaries = {one["file"]: one["summary"] for one in quantised.values()}
        for name, text in (
            (
                model_card.CARD,
                model_card.card(trained, network.progress, names, notes, summaries),
            ),
            (model_card.CLASSES, model_card.classes_table(trained)),
            ("classes.json", json.dumps(trained.classes, indent=1)),
            (preprocess.FILE_NAME, preprocess.script(trained.config.input)),
        ):
            Path(scratch, name).write_bytes(text.encode(errors="surrogateescape"))
        outputs.mark_folder(scratch)
        # The graph comes last, so that half an export cannot be loaded.
        files = [path for path in Path(scratch).rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == _GRAPH):
            store.write(storage.join(output, os.path.relpath(path, scratch)), path.read_bytes())

    paths = {kind: storage.join(output, name) if name else output for kind, name in names.items()}
    return {
        "saved_model": paths.get("savedmodel"),
        **{kind: paths.get(kind) for kind in FORMATS[1:]},
        "int8": {
            kind: one | {"file": storage.join(output, one["file"])}
            for kind, one in quantised.items()
        },
        "model_card": storage.join(output, model_card.CARD),
        "preprocess": storage.join(output, preprocess.FILE_NAME),
        "classes": len(trained.classes),
        "step": network.step,
        "evaluation": label,
        "notes": notes,
    }


def _to_quantise(asked: Sequence[str]) -> list[str]:
    kinds = [kind for kind in dict.fromkeys(asked or ["tflite"]) if kind in _RUNTIMES]
    if not kinds:
        raise UsageError("--int8 is for LiteRT and ONNX. Add --format tflite or --format onnx.")
    for kind in kinds:
        if not importlib.util.find_spec(_RUNTIMES[kind]):
            raise UsageError(
                f"--int8 scores the file in its runtime: pip install 'resnet-trainer[{kind}]'"
            )
    return kinds


def _possible(asked: Sequence[str], model: Model, has_head: bool) -> tuple[list[str], list[str]]:
    """The formats to write, and a note of any usual one that is left out."""
    for kind in asked:
        if kind not in FORMATS:
            hint = suggest(kind, FORMATS) or f" The formats are {', '.join(FORMATS)}."
            raise UsageError(f"There is no format {kind!r}.{hint}")
    if "onnx" in asked and not importlib.util.find_spec("tf2onnx"):
        raise UsageError("ONNX needs its converter: pip install 'resnet-trainer[onnx]'")
    if not has_head:
        if needing := [kind for kind in asked if kind in ("keras", "safetensors")]:
            raise UsageError(
                f"These weights have no head, and --format {needing[0]} holds a classifier. Choose "
                "savedmodel, onnx or tflite, which give the embeddings, or fine-tune them first."
            )
        asked = asked or ["savedmodel"]
    obstacle = _unlike_torchvision(model)
    if obstacle and "safetensors" in asked:
        raise UsageError(
            f"torchvision has no {obstacle}, so there can be no safetensors. Choose another format."
        )
    if obstacle and not asked:
        return ["savedmodel"], [
            f"No safetensors were written, since torchvision has no {obstacle}."
        ]
    return list(dict.fromkeys(asked or ("savedmodel", "safetensors"))), []


def _unlike_torchvision(model: Model) -> str | None:
    """What torchvision lacks. It would load some such weights, and compute something else."""
    differences = {
        "such model": not (model.is_resnet or model.network.family),
        "head on both the class token and the patches": model.pooling != "token",
        "blur before strides": model.blur or model.blur_pool,
        "ResNet v1": model.version == "v1" and model.network.options.get("bottlenecks"),
        "ResNet with this batch-norm epsilon": model.batch_norm_epsilon != 1e-5,
    }
    return next((words for words, differs in differences.items() if differs), None)
