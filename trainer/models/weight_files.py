"""Finds and reads a safetensors file, and says what any other file is. No pickle is ever loaded."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors

from trainer import storage
from trainer.errors import UsageError
from trainer.storage import hub

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_FROM_ELSEWHERE = (
    "which does not name its tensors as timm or Transformers do. If this program exported it, name "
    "the run's folder, or export that with --format safetensors. Load any other in a Model.builder."
)
# By the ends of their names, and what they start with.
_OTHER_KINDS = {
    (".safetensors.index.json",): (
        "is split over several files. Save it as one, with save_pretrained(FOLDER, "
        "max_shard_size='50GB')."
    ),
    hub.PICKLES: (
        "is a pickle, which can run code and is never loaded. If you trust it, load it in "
        "Transformers and call save_pretrained(FOLDER), or give its state_dict to "
        "safetensors.torch.save_file."
    ),
    (".h5", ".hdf5", ".keras"): f"is a Keras file, {_FROM_ELSEWHERE}",
    (".pb", ".onnx", ".tflite"): f"is a graph for serving, {_FROM_ELSEWHERE}",
}
_SIGNATURES = {b"\x89HDF": ".h5", b"PK\x03\x04": ".pt", b"\x80\x02": ".pt", b"\x80\x04": ".pt"}


class WeightFiles(NamedTuple):
    tensors: str
    folder: str | None
    """The folder whose config.json and README.md describe these tensors, if any does."""


def files_at(source: str) -> WeightFiles:
    store = storage.store_for(source)
    if store.is_dir(source):
        require_tensors(source, [entry.name for entry in store.entries(source)])
        return WeightFiles(storage.join(source, hub.TENSORS), source)
    if not store.exists(source):
        raise UsageError(
            f"There is no file {source}. Name a safetensors file, a run folder, or a Hugging Face "
            "model such as timm/resnet50.a1_in1k."
        )
    folder, name = posixpath.split(source)
    # Among several models, the description is of the one with the usual name.
    is_alone = sum(entry.name.endswith(".safetensors") for entry in store.entries(folder)) == 1
    return WeightFiles(source, folder if name == hub.TENSORS or is_alone else None)


def require_tensors(source: str, names: Sequence[str]) -> None:
    """Refuses a folder or a repository with these files, if they lack model.safetensors."""
    if hub.TENSORS in names:
        return
    if own := [name for name in names if name.endswith(".safetensors") and "-of-" not in name]:
        raise UsageError(f"{source} has no {hub.TENSORS}. Name the file itself, such as {own[0]}.")
    for suffixes, explanation in _OTHER_KINDS.items():
        # Transformers' Trainer saves its arguments and its state beside the model.
        found = (n for n in sorted(names, key=lambda n: "model" not in n) if n.endswith(suffixes))
        if name := next(found, None):
            raise UsageError(f"{source} has no {hub.TENSORS}. Its {name} {explanation}")
    raise UsageError(f"There is no file {hub.TENSORS} in {source}, and no run. Check the path.")


def read(path: str, source: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the metadata."""
    content = storage.read_bytes(path)
    try:
        stored = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{source} {_what_it_is(path, content, error)}") from None
    tensors = {}
    for key, tensor in stored:
        if tensor["dtype"] not in _DTYPES:
            raise UsageError(f"{source} holds {key} as {tensor['dtype']}. Use unquantised weights.")
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":
            import ml_dtypes  # It takes a second to import, which every command would pay.

            values = values.view(ml_dtypes.bfloat16).astype(np.float32)
        tensors[key] = values.reshape(tensor["shape"])
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def _what_it_is(path: str, content: bytes, error: Exception) -> str:
    if content.startswith(b"version https://git-lfs"):
        return "is only Git LFS's pointer to the weights. Fetch them with `git lfs pull`."
    for name in (path, *(end for start, end in _SIGNATURES.items() if content.startswith(start))):
        for suffixes, explanation in _OTHER_KINDS.items():
            if name.endswith(suffixes):
                return explanation
    return f"is not a whole safetensors file ({error}). Fetch it again."
