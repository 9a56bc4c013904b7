"""How LiteRT and ONNX Runtime each quantise a model to int8, and run the result."""

from __future__ import annotations

import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.inference import formats
from trainer.inference.network import Network
from trainer.runtime import machine

STATIC = "int8 weights and activations"
DYNAMIC = "int8 weights, and activations scaled as it runs"
WEIGHTS = "int8 weights and float32 activations"

Runner = Callable[[np.ndarray], np.ndarray]
"""From pixels to logits."""


class Quantiser(NamedTuple):
    runtime: str
    schemes: tuple[str, ...]
    """They go from the fastest to the most exact. Only `STATIC` is calibrated."""
    quantise: Callable[[Network, Path, str, np.ndarray], bytes]
    load: Callable[[bytes], Runner]


def _one_by_one(calibration: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({"pixels": pixels[None].astype(np.float32)} for pixels in calibration)


def _quantise_tflite(
    network: Network, _original: Path, scheme: str, calibration: np.ndarray
) -> bytes:
    with warnings.catch_warnings():
        # TensorFlow calibrates with its own interpreter, and then warns of that.
        warnings.filterwarnings("ignore", r"\s*Warning: tf.lite.Interpreter is deprecated")
        return formats.to_tflite(
            network,
            optimizations=[tf.lite.Optimize.DEFAULT],
            representative_dataset=(lambda: _one_by_one(calibration)) if scheme == STATIC else None,
        )


def _load_tflite(content: bytes) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(
        model_content=content, num_threads=machine.cpu_count()
    ).get_signature_runner()
    return lambda pixels: runner(pixels=pixels)["logits"]


def _quantise_onnx(
    _network: Network, original: Path, scheme: str, calibration: np.ndarray
) -> bytes:
    from onnxruntime import quantization

    batches = _one_by_one(calibration)
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    with tempfile.TemporaryDirectory() as scratch:
        folded, result = Path(scratch, "folded.onnx"), Path(scratch, "int8.onnx")
        quantization.quant_pre_process(original, folded, skip_symbolic_shape=True)
        if scheme == WEIGHTS:
            return _with_int8_weights(folded)
        quantization.quantize_static(folded, result, reader, per_channel=True)
        return result.read_bytes()


def _with_int8_weights(path: Path) -> bytes:
    """Stores each kernel with a scale for each output, which the runtime undoes as it loads.

    ONNX Runtime's own dynamic scheme has one range for a whole batch, and slow convolutions.
    """
    import onnx
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array, to_array

    model = onnx.load(path)
    graph, output_axes = model.graph, {}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            is_transposed = any(one.name == "transB" and one.i for one in node.attribute)
            output_axes[node.input[1]] = 0 if node.op_type == "Conv" or is_transposed else -1
    for stored in [one for one in graph.initializer if one.name in output_axes]:
        name, kernel = stored.name, to_array(stored)
        others = np.delete(np.arange(kernel.ndim), output_axes[name])
        scale = np.maximum(np.abs(kernel).max(tuple(others), keepdims=True) / 127, 1e-30)
        whole, cast, scales = (f"{name}/{part}" for part in ("int8", "cast", "scale"))
        stored.CopyFrom(from_array(np.round(kernel / scale).astype(np.int8), whole))
        graph.initializer.append(from_array(scale, scales))
        graph.node.insert(0, make_node("Mul", [cast, scales], [name]))
        graph.node.insert(0, make_node("Cast", [whole], [cast], to=onnx.TensorProto.FLOAT))
    return model.SerializeToString()


def _load_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.cpu_count()  # It would count a container's host's.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(["logits"], {"pixels": pixels})[0]


QUANTISERS = {
    "tflite": Quantiser("LiteRT", (STATIC, DYNAMIC), _quantise_tflite, _load_tflite),
    "onnx": Quantiser("ONNX Runtime", (STATIC, WEIGHTS), _quantise_onnx, _load_onnx),
}
