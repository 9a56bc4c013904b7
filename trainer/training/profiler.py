"""Records TensorFlow's profile over `Run.profile_steps`."""

from __future__ import annotations

import logging
import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

from trainer import storage

log = logging.getLogger(__name__)


class ProfilerWindow:
    def __init__(self, steps: tuple[int, int] | None, folder: str) -> None:
        self._steps = range(*steps) if steps else range(0)
        self._folder = folder
        self._scratch: str | None = None

    def before_loop(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._scratch is None:
            # TensorFlow cannot write to every kind of storage.
            self._scratch = tempfile.mkdtemp()
            tf.profiler.experimental.start(self._scratch)

    def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch is None:
            return
        tf.profiler.experimental.stop()
        for path in Path(scratch).rglob("*.pb"):
            target = storage.join(self._folder, str(path.relative_to(scratch)))
            storage.store_for(target).write(target, path.read_bytes())
        shutil.rmtree(scratch)
        log.info("Wrote a profile under %s.", self._folder)
