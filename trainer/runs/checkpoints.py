"""Checkpoints that count only once they are whole, on a disk or an object store.

`ckpt-N.index` and `ckpt-N.data-*` are a TensorFlow checkpoint. `ckpt-N.json` is written last.
Only reading and writing tensors imports TensorFlow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trainer import storage
from trainer.errors import TrainerError, UsageError, abridge
from trainer.records.document import Damaged
from trainer.records.run import CheckpointMarker, Progress
from trainer.records.trust import Trust

log = logging.getLogger(__name__)

Tensors = dict[str, np.ndarray]
MODEL = "model/"
AVERAGE = "average/"
_TENSOR_FILES = (".data-00000-of-00001", ".index")
_MARKER = ".json"
_TRUST = ".trust.json"
_SCRATCH = ".saving"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    tensors: Tensors


def _digest(progress: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(progress, sort_keys=True).encode()).hexdigest()


class Checkpoints:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._store = storage.store_for(folder)
        self._whole_step: int | None = None
        """The step whose tensors are known to be on storage and sound."""
        self._damaged: set[int] = set()

    def steps(self, complete: bool = True) -> list[int]:
        pattern = rf"ckpt-(\d+){re.escape(_MARKER) if complete else '[.].*'}"
        names = (entry.name for entry in self._store.entries(self.folder))
        return sorted({int(match[1]) for name in names if (match := re.fullmatch(pattern, name))})

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Saves, and then removes all earlier checkpoints but the last few and the best."""
        import tensorflow as tf

        progress, step = checkpoint.progress, checkpoint.progress.step
        for name, value in checkpoint.tensors.items():
            if not np.isfinite(value).all():
                raise TrainerError(
                    f"{name} is not finite at step {step:,}, so no checkpoint was written. The "
                    "likely cause is too high a learning rate: lower Recipe.learning_rate."
                )
        try:
            if step != self._whole_step:
                for suffix in (_MARKER, _TRUST):
                    self._store.remove(self._prefix(step) + suffix)
                self._write_tensors(step, checkpoint.tensors)
            self.write_progress(progress)
            self._whole_step = step
            self._damaged.discard(step)
            # For tf.train.latest_checkpoint.
            pointer = f'model_checkpoint_path: "{os.path.basename(self._prefix(step))}"\n'
            self._store.write(storage.join(self.folder, "checkpoint"), pointer.encode())
            self._prune(step, keep, progress.best.step if progress.best else None)
        except (OSError, tf.errors.OpError) as error:
            raise TrainerError(
                f"Cannot save step {step:,} in {self.folder}: {_reason(error)}. Earlier "
                "checkpoints are whole. Free space or restore access, and run the command again."
            ) from None

    def write_progress(self, progress: Progress) -> None:
        stored = progress.to_json()
        marker = CheckpointMarker(progress=stored, progress_sha256=_digest(stored))
        marker.write(self._prefix(progress.step) + _MARKER)

    def write_trust(self, step: int, trust: Trust) -> None:
        trust.write(self._prefix(step) + _TRUST)

    def trust(self, step: int) -> Trust | None:
        """Only the last and the best checkpoint of a run on pretrained weights have one."""
        return Trust.read_if_present(self._prefix(step) + _TRUST)

    def progress(self, step: int) -> Progress:
        """A checkpoint without its tensors, which takes no TensorFlow."""
        try:
            marker = CheckpointMarker.read(self._prefix(step) + _MARKER)
            if _digest(marker.progress) == marker.progress_sha256:
                return Progress(**marker.progress)
        except FileNotFoundError as error:
            raise Damaged(f"{self._prefix(step)} is damaged ({_reason(error)}).") from None
        except (Damaged, ValueError):
            pass
        raise Damaged(f"{self._prefix(step)} is damaged (its {_MARKER} file is).")

    def sound_progress(self) -> Iterator[Progress]:
        """The progress of each checkpoint that is not damaged, the newest first."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                yield self.progress(step)

    def has_average(self, step: int) -> bool:
        """The index lists the tensors in the order of their names, and the first one whole."""
        with contextlib.suppress(FileNotFoundError):
            return AVERAGE.encode() in storage.read_bytes(self._prefix(step) + _TENSOR_FILES[1])
        return False

    def load(self, step: int) -> Checkpoint:
        import tensorflow as tf

        try:
            checkpoint = Checkpoint(self.progress(step), self._read_tensors(step))
        except (
            FileNotFoundError,
            tf.errors.OpError,
            IndexError,
            RuntimeError,
            ValueError,
        ) as error:
            raise Damaged(f"{self._prefix(step)} is damaged ({_reason(error)}).") from None
        self._whole_step = max(step, self._whole_step or 0)
        return checkpoint

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is sound, or None if there is no checkpoint at all."""
        damage: list[str] = []
        for step in reversed(self.steps()):
            try:
                checkpoint = self.load(step)
            except Damaged as error:
                damage.append(str(error))
                self._damaged.add(step)
                continue
            if damage:
                log.warning("%s Falling back to step %d.", " ".join(damage), step)
            return checkpoint
        if damage:
            raise UsageError(
                f"Every checkpoint is damaged: {' '.join(damage)} Restore the folder from a copy, "
                "or start again with another --model_dir."
            )
        return None

    def _prefix(self, step: int) -> str:
        return storage.join(self.folder, f"ckpt-{step:08}")

    def _write_tensors(self, step: int, tensors: Tensors) -> None:
        import tensorflow as tf

        if storage.is_remote(self.folder):
            scratch = tempfile.mkdtemp()
        else:
            # On the same disk, for an atomic rename. A killed save's remains go with the next.
            scratch = storage.join(self.folder, _SCRATCH)
            os.makedirs(scratch, exist_ok=True)
        try:
            prefix = os.path.join(scratch, "ckpt")
            # On a pod, a plain CPU:0 may be the first host's, which cannot see this folder.
            with tf.device(None), tf.device("CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=prefix,
                    tensor_names=list(tensors),
                    shape_and_slices=[""] * len(tensors),
                    tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
                )
            for suffix in _TENSOR_FILES:
                self._store.move_in(prefix + suffix, self._prefix(step) + suffix)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _read_tensors(self, step: int) -> Tensors:
        import tensorflow as tf

        # Through a plain local name, since TensorFlow takes a checkpoint's path for a pattern.
        with tempfile.TemporaryDirectory() as scratch:
            prefix = os.path.join(scratch, "ckpt")
            for suffix in _TENSOR_FILES:
                source = self._prefix(step) + suffix
                if storage.is_remote(source):
                    with self._store.open(source) as file, open(prefix + suffix, "wb") as copy:
                        shutil.copyfileobj(file, copy, 1 << 24)
                else:
                    open(source, "rb").close()  # Tells "not allowed" from "damaged".
                    os.symlink(source, prefix + suffix)
            reader = tf.train.load_checkpoint(prefix)
            # Each read checks that tensor's checksum.
            return {
                name: np.asarray(reader.get_tensor(name))
                for name in reader.get_variable_to_shape_map()
            }

    def _prune(self, newest: int, keep: int, best: int | None) -> None:
        sound = [step for step in self.steps() if step <= newest and step not in self._damaged]
        kept = {*sound[-keep:], best}
        self._remove(s for s in self.steps(complete=False) if s < newest and s not in kept)

    def _remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            for suffix in (_MARKER, _TRUST, *_TENSOR_FILES):
                self._store.remove(self._prefix(step) + suffix)


def _reason(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or getattr(error, "message", None) or str(error)
    return re.sub(r"\{\{.*?\}\}|\[Op:.*|/\S+;?", "", text.splitlines()[0]).strip(" .:")


def check_fit(wanted: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    problems = [f"{name} is not in the model" for name in tensors if name not in wanted]
    for name, variable in wanted.items():
        if name not in tensors:
            problems.append(f"{name} is missing")
        elif tensors[name].shape != tuple(variable.shape):
            problems.append(f"{name} is {tensors[name].shape}, not {tuple(variable.shape)}")
    if problems:
        raise UsageError(
            f"The checkpoint does not match the model: {abridge(problems, 3)}. Use the model, "
            "optimizer and classes that it was trained with, or another --model_dir."
        )


def model_tensors(tensors: Mapping[str, np.ndarray]) -> Tensors:
    return {name: value for name, value in tensors.items() if name.startswith(MODEL)}


def with_average(tensors: Tensors, wanted: bool) -> Tensors:
    """Lets a run that is allowed to change begin or end its moving average."""
    if not wanted:
        return {name: value for name, value in tensors.items() if not name.startswith(AVERAGE)}
    fresh = {AVERAGE + k.removeprefix(MODEL): v for k, v in model_tensors(tensors).items()}
    return fresh | tensors


def weights_sha256(tensors: Mapping[str, np.ndarray]) -> str:
    """Hashes the weights and batch-norm statistics, as raw bytes in the order of their names."""
    digest = hashlib.sha256()
    for _, value in sorted(model_tensors(tensors).items()):
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()
