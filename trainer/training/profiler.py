"""Records TensorFlow's profile over `Run.profile_steps`."""

from __future__ import annotations

import logging

import tensorflow as tf

log = logging.getLogger(__name__)


class ProfilerWindow:
    def __init__(self, steps: tuple[int, int] | None, folder: str) -> None:
        self._steps = range(*steps) if steps else range(0)
        self._folder = folder
        self._recording = False

    def before_loop(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif not self._recording:
            tf.profiler.experimental.start(self._folder)
            self._recording = True

    def close(self) -> None:
        if self._recording:
            self._recording = False
            tf.profiler.experimental.stop()
            log.info("Wrote a profile under %s.", self._folder)
