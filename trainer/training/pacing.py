"""Decides, alike on every worker, how long the next loop is and when to save or stop."""

from __future__ import annotations

import math
import time

from trainer.config import Config
from trainer.runtime.peers import Peers
from trainer.runtime.signals import StopRequest
from trainer.training.timeline import Timeline

# Long enough to hide the return to Python, short enough to act on a signal in time.
_SECONDS_PER_LOOP = 2.0
_MAX_GROWTH = 8


def steps_in_a_loop(step_seconds: float) -> int:
    return max(int(_SECONDS_PER_LOOP / step_seconds), 1)


class Pacer:
    def __init__(self, config: Config, timeline: Timeline, peers: Peers, stop: StopRequest) -> None:
        self._config, self._timeline, self._peers, self._stop = config, timeline, peers, stop
        fixed = config.runtime.steps_per_loop
        self.steps_per_loop = 1 if fixed == "auto" else fixed
        self.signal: int | None = None
        self.stop_reason: str | None = None
        self._saved_at = time.monotonic()
        self._save_is_overdue = False

    def sync(self, stop_reason: str | None = None) -> None:
        """Any worker's signal stops them all. For the rest, the chief decides."""
        minutes = self._config.run.checkpoint_every_minutes or math.inf
        overdue = time.monotonic() - self._saved_at >= minutes * 60
        votes = self._peers.exchange([self._stop.signal, overdue, self.steps_per_loop, stop_reason])
        self.signal = next((signal for signal, *_ in votes if signal), None)
        _, self._save_is_overdue, self.steps_per_loop, self.stop_reason = votes[0]

    def measured(self, steps: int, seconds: float) -> None:
        if self._config.runtime.steps_per_loop == "auto":
            longest = self.steps_per_loop * _MAX_GROWTH
            self.steps_per_loop = min(steps_in_a_loop(seconds / steps), longest)

    def next_loop(self, step: int) -> int:
        run = self._config.run
        ends = [step + self.steps_per_loop, self._timeline.next_epoch_end(step)]
        ends += [edge for edge in run.profile_steps or () if edge > step]
        if every := run.checkpoint_every_steps:
            ends.append((step // every + 1) * every)
        return min(ends) - step

    def save_is_due(self, step: int) -> bool:
        every = self._config.run.checkpoint_every_steps
        by_steps = every is not None and step % every == 0
        return by_steps or self._save_is_overdue or self._timeline.ends_epoch(step)

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def evaluation_is_due(self, step: int) -> bool:
        on_schedule = self._timeline.epoch_at(step) % self._config.run.eval_every_epochs == 0
        return on_schedule or step >= self._timeline.total_steps
