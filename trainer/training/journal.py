"""Everything that the chief writes to the run folder."""

from __future__ import annotations

import contextlib
import datetime
import textwrap
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from PIL import Image

from trainer import storage
from trainer.config import operative
from trainer.errors import TrainerError
from trainer.records.run import (
    Epoch,
    History,
    Launch,
    Progress,
    RunDescription,
    RunFolder,
    Scores,
    Summary,
)
from trainer.runtime import machine
from trainer.storage.lock import FolderLock
from trainer.training.checkpoints import Checkpoint, Checkpoints
from trainer.training.event_log import EventLog
from trainer.training.plan import Plan
from trainer.training.state import weights_sha256

_BY_EPOCH = "by_epoch/"
_BY_STEP = "by_step/"


def _curves(scores: Scores | None, prefix: str) -> dict[str, float | None]:
    names = ("loss", "top_1", "top_5") if scores else ()
    return {prefix + name: getattr(scores, name) for name in names}


class Journal:
    def __init__(
        self, folder: RunFolder, checkpoints: Checkpoints, lock: FolderLock, plan: Plan
    ) -> None:
        self._folder, self._checkpoints, self._lock, self._plan = folder, checkpoints, lock, plan
        self.tensorboard_dir = storage.absolute(
            plan.config.run.tensorboard_dir or folder.tensorboard
        )
        # Two TensorBoard runs with the same tags share their charts.
        self._train = EventLog(storage.join(self.tensorboard_dir, "train"))
        self._validation = EventLog(storage.join(self.tensorboard_dir, "validation"))
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def begin(self, progress: Progress, summary: Summary, hardware: dict[str, object]) -> None:
        plan, folder = self._plan, self._folder
        earlier = RunDescription.read_if_present(folder.description)
        launch = Launch(
            started_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            step=progress.step,
            plan=plan.to_json(),
            hardware=hardware,
            versions=machine.library_versions(),
        )
        # First, so that a finished run that is being extended never looks finished.
        summary.write(folder.summary)
        gin = operative.to_gin(plan.config)
        storage.store_for(folder.config).write(folder.config, gin.encode())
        RunDescription(
            settings=operative.to_json(plan.config),
            data=plan.data,
            launches=[*(earlier.launches if earlier else []), launch],
        ).write(folder.description)
        History(epochs=progress.history).write(folder.history)

        last_epoch = _epoch_number(progress.history[-1]) if progress.history else 0
        last_evaluated = progress.history[-1].step if progress.history else 0
        for log, last_step in ((self._train, progress.step), (self._validation, last_evaluated)):
            log.rewind(
                progress.step + 1,
                lambda tag, step, last_step=last_step: (  # type: ignore[misc]
                    step <= (last_epoch if tag.startswith(_BY_EPOCH) else last_step)
                    and (tag != "operative_config" or step < progress.step)
                ),
            )
        self._train.text(progress.step, "operative_config", textwrap.indent(gin, "    "))
        self._flush(now=True)

    def picture(self, tag: str, picture: Image.Image) -> None:
        self._train.image(0, tag, picture)

    def loop(self, step: int, scores: Scores | None, gauges: Mapping[str, float | None]) -> None:
        self._lock.check()
        if self._saving and self._saving.done():
            self.wait()
        self._train.scalars(step, {**_curves(scores, _BY_STEP), **gauges})
        self._train.flush()

    def epoch(self, history: list[Epoch]) -> None:
        epoch = history[-1]
        self._train.scalars(_epoch_number(epoch), _curves(epoch.train, _BY_EPOCH))
        if epoch.validation:
            self._validation.scalars(_epoch_number(epoch), _curves(epoch.validation, _BY_EPOCH))
            self._validation.scalars(epoch.step, _curves(epoch.validation, _BY_STEP))
            plain = _curves(epoch.plain_validation, f"{_BY_EPOCH}plain_")
            self._validation.scalars(_epoch_number(epoch), plain)
        History(epochs=history).write(self._folder.history)

    def save(self, checkpoint: Checkpoint, summary: Summary) -> None:
        """Returns at once, unless the last save is still going. `wait` raises what went wrong."""
        self.wait()
        self._lock.check()
        self._flush(now=True)

        def write() -> None:
            self._checkpoints.save(checkpoint, self._plan.config.run.keep_checkpoints)
            summary.weights_sha256 = weights_sha256(checkpoint.tensors)
            summary.write(self._folder.summary)

        self._saving = self._saver.submit(write)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def settle(self) -> None:
        """After a failure: lets a save that has begun finish, and keeps the curves up to here."""
        with contextlib.suppress(OSError, TrainerError):
            self.wait()
            self._lock.check()
            self._flush(now=True)

    def _flush(self, now: bool) -> None:
        self._train.flush(now)
        self._validation.flush(now)


def _epoch_number(epoch: Epoch) -> int:
    return -int(-epoch.epoch // 1)
