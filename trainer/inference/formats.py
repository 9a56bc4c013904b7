"""Writes a classifier into a local folder, in each format of `export`."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.numpy
import tensorflow as tf
import tf_keras
from tensorflow.lite.tools import flatbuffer_utils

from trainer.config import Model
from trainer.errors import UsageError
from trainer.inference.network import Network
from trainer.models import pretrained
from trainer.models.cards import weight_format
from trainer.models.torch_format import to_torch
from trainer.runs.trained_model import TrainedModel
from trainer.storage import hub

Written = tuple[str, list[str]]
"""The file or folder, and what its reader needs to know."""

_ONNX_OPSET = 17
# Many programs, such as OpenCV, take only the first.
_OUTPUTS = ["logits", "embeddings", "probabilities", "labels", "unfamiliar"]


def _saved_model(network: Network, _trained: TrainedModel, folder: Path) -> Written:
    network.save(str(folder))
    return "", []


def _safetensors(network: Network, trained: TrainedModel, folder: Path) -> Written:
    model, notes = trained.config.model, []
    if family := model.network.family:
        tensors = weight_format(family).for_timm(network.tensors, model)
        notes.append(f"The safetensors are for {_in_timm(trained)}.")
    else:
        tensors = to_torch(model.name, network.tensors)
    thresholds = trained.calibration.thresholds.tolist()
    metadata = pretrained.metadata(trained.config, trained.classes, trained.credits, thresholds)
    (folder / hub.TENSORS).write_bytes(safetensors.numpy.save(tensors, metadata))
    flip = "In torchvision or timm, average the safetensors' logits with the flipped image's."
    return hub.TENSORS, notes + [flip] * trained.config.input.eval_flip


def _in_timm(trained: TrainedModel) -> str:
    model = trained.config.model
    arguments = [repr(model.name), f"num_classes={len(trained.classes)}"]
    if not model.network.takes_any_size:
        arguments.append(f"img_size={trained.config.input.image_size}")
    if (epsilon := model.layer_norm_epsilon) != Model.layer_norm_epsilon:
        norm = f"norm_layer=functools.partial(torch.nn.LayerNorm, eps={epsilon})"
        arguments.append(f"norm_eps={epsilon}" if model.network.takes_any_size else norm)
    return f"timm.create_model({', '.join(arguments)})"


def _keras(network: Network, trained: TrainedModel, folder: Path) -> Written:
    import keras  # noqa: TID251

    from trainer.inference import keras_model

    def save(model: Any, library: Any, name: str, **options: str) -> None:
        if config.input.multi_label:
            sigmoid = library.layers.Activation("sigmoid", name="probabilities")
            model = library.Model(model.input, sigmoid(model.output), name=model.name)
        model.save(folder / name, **options)

    config = trained.config
    try:
        save(keras_model.in_keras_3(network.model, config), keras, "model.keras")
    except keras_model.Untranslatable as lack:
        model = keras_model.from_pixels(network.model, config)
        save(model, tf_keras, "tf_keras", save_format="tf")
        return "tf_keras", [
            f"There is no model.keras, since Keras 3 has no {lack}. Open the folder tf_keras with "
            "tf_keras.models.load_model."
        ]
    return "model.keras", []


def _onnx(network: Network, _trained: TrainedModel, folder: Path) -> Written:
    import tf2onnx
    from onnx.defs import has

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    model, _ = tf2onnx.convert.from_function(network.from_pixels, [network.pixels], _ONNX_OPSET)
    # It leaves an operation that it does not know in the graph, where no runtime knows it either.
    if unknown := {node.op_type for node in model.graph.node if not has(node.op_type)}:
        raise UsageError(
            f"ONNX has no {min(unknown)}, which this model uses. Choose another format."
        )
    model.graph.output.sort(key=lambda output: _OUTPUTS.index(output.name))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return "model.onnx", []


def _tflite(network: Network, _trained: TrainedModel, folder: Path) -> Written:
    (folder / "model.tflite").write_bytes(to_tflite(network))
    return "model.tflite", []


def to_tflite(network: Network, **converter_options: Any) -> bytes:
    module = tf.Module()
    module.weights, module.from_pixels = list(network.model.variables), network.from_pixels
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        tf.saved_model.save(module, scratch, network.from_pixels)
        try:
            converter = tf.lite.TFLiteConverter.from_saved_model(scratch)
            for name, value in converter_options.items():
                setattr(converter, name, value)
            content = converter.convert()
        except Exception as error:  # The class of its errors is private.
            reason = next(
                (line for line in str(error).splitlines() if "TF Select ops" in line), error
            )
            raise UsageError(
                f"LiteRT cannot run this model ({str(reason)[:200]}). Choose another format."
            ) from None
    model = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
    outputs = model.signatureDefs[0].outputs
    outputs.sort(key=lambda output: _OUTPUTS.index(output.name.decode()))
    model.subgraphs[0].outputs = [output.tensorIndex for output in outputs]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


WRITERS: dict[str, Callable[[Network, TrainedModel, Path], Written]] = {
    "savedmodel": _saved_model,
    "keras": _keras,
    "onnx": _onnx,
    "tflite": _tflite,
    "safetensors": _safetensors,
}
