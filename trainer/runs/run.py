"""One run: its folder, and its steps, scores, time and money across all its launches."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import functools
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainer import storage
from trainer.config import Config, operative
from trainer.datasets.image_set import READING_VERSION
from trainer.errors import TrainerError, UsageError
from trainer.planning.plan import BatchLayout, EarlierLayout, Plan
from trainer.records.pictures import PictureRecord
from trainer.records.run import (
    Epoch,
    History,
    Launch,
    Progress,
    Reliability,
    RunDescription,
    RunFolder,
    Scores,
    Summary,
    TrainedAs,
)
from trainer.records.trust import Trust
from trainer.runs import migrations, ownership, resuming, stored_code
from trainer.runs.bill import Bill
from trainer.runs.checkpoints import Checkpoint, Checkpoints, Tensors, weights_sha256, with_average
from trainer.runs.forecast import Forecast
from trainer.runtime import amx, machine
from trainer.runtime.worker import Worker
from trainer.storage.lock import FolderLock, held

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoopResult:
    """What one compiled loop of steps did."""

    steps: int
    sums: Sequence[float]
    """The loss, top-1 hits, top-5 hits and images."""
    seconds: float
    input_wait_seconds: float
    skipped_images: int
    """The damaged images, which the pipeline replaced with padding."""


class Run:
    """Every worker keeps the progress, and the chief alone writes it to the folder.

    It has a `plan`, a `progress` and a `forecast` once `restore` has been called.
    """

    plan: Plan
    progress: Progress
    forecast: Forecast

    def __init__(self, config: Config, worker: Worker, launched_at: float) -> None:
        self.folder = RunFolder(config.run.model_dir or "")
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        self.lock = FolderLock(self.folder.path)
        self.bill = Bill(launched_at, config.runtime.price_per_hour)
        self.skipped_steps = 0
        self._worker = worker
        self._saver = ThreadPoolExecutor(1)
        self._saving: collections.deque[Future[None]] = collections.deque()
        self._last_saved: Checkpoint | None = None
        self._reliability: Reliability | None = None

    def take_folder(self, config: Config) -> None:
        """Meets the other workers, and has the chief lock the folder."""
        worker = self._worker
        worker.join()
        self.require_same_settings(config)
        if worker.is_chief:
            self.lock = worker.enter_context(held(self.folder.path))
        if config.run.shared_folder:
            resuming.check_folder_is_shared(self.folder, self.lock.token, worker.peers)

    @functools.cached_property
    def stored(self) -> RunDescription | None:
        """The run.json that this launch found, once it had taken the folder."""
        return migrations.read_description(self.folder) if self.folder.path else None

    def migrate(self, pictures: PictureRecord) -> None:
        """An earlier release's run takes the fingerprints that its table of pictures has."""
        if (
            self.stored
            and self.stored.data.reading_version < READING_VERSION
            and pictures.fingerprint
        ):
            own = pictures.model_dump(include={"fingerprint", "validation_fingerprint"})
            data = self.stored.data.model_copy(update=own | {"reading_version": READING_VERSION})
            self.stored = self.stored.model_copy(update={"data": data})

    def require_same_settings(self, config: Config) -> None:
        settings = operative.shared_settings(config)
        self._worker.peers.require_same(settings, "Give all the same configuration.")

    @property
    def against_amx(self) -> str | None:
        """Why a CPU is not to train this run in bfloat16 unasked."""
        for first in self.stored.launches[:1] if self.stored else ():
            if (first.hardware["devices"]["kind"], first.plan["precision"]) == ("cpu", "float32"):
                return amx.obstacle() or "the run began in it"
        return amx.obstacle()

    @property
    def earlier_layout(self) -> EarlierLayout | None:
        stored = self.stored
        if (
            not (stored and stored.launches)
            or stored.settings["Runtime.accumulation_steps"] != "auto"
        ):
            return None
        last = stored.launches[-1].plan
        replicas, steps = last["replicas"], last["accumulation_steps"]
        layout = BatchLayout(replicas, steps, last["batch_size"] // replicas // steps)
        return EarlierLayout(layout, last["device"])

    def restore(self, plan: Plan) -> Tensors | None:
        """Takes up the newest sound checkpoint, and returns its tensors if there is one."""
        is_probe, peers = plan.config.recipe.is_probe, self._worker.peers
        checkpoint = None if is_probe else self.checkpoints.newest()  # A probe is fitted anew.
        peers.require_same(
            {
                "the restored step": checkpoint and checkpoint.progress.step,
                "the restored weights": checkpoint and weights_sha256(checkpoint.tensors)[:12],
            },
            "Check that all of them can read the whole run folder.",
        )
        if checkpoint and self.stored:
            progress = migrations.with_settings(checkpoint.progress, self.folder, self.stored)
            schedule = resuming.continue_schedule(plan, progress, self.stored)
            plan = dataclasses.replace(plan, schedule=schedule)
            resuming.reset_foreign_momentum(checkpoint.tensors, progress, plan.config)
            log.info("Resuming from step %d of %d.", progress.step, schedule.total_steps)
        else:
            if not is_probe:
                resuming.check_nothing_was_lost(self.folder, self.checkpoints.steps(complete=False))
            progress = Progress(steps_per_epoch=plan.schedule.steps_per_epoch)
        self.plan, self.progress, self.forecast = plan, progress, Forecast(plan, self.bill)
        self.skipped_steps = int(checkpoint.tensors["guard/skipped_steps"]) if checkpoint else 0
        self._description = _describe(plan, self.stored)
        self._continue_under(peers.exchange(self._description.validation_version)[0])
        has_average = bool(plan.config.recipe.ema_decay)
        return with_average(checkpoint.tensors, has_average) if checkpoint else None

    def _continue_under(self, validation_version: int) -> None:
        """Fits the restored progress to this launch's settings, price and validation data."""
        config, progress = self.plan.config, self.progress
        self._trains_as = TrainedAs(
            settings=operative.result_settings(self._description.settings),
            data=self.plan.data,
            builder=operative.builder_gin(config),
        )
        if not progress.step:
            progress.trained_as = self._trains_as
        clock, price = progress.clock, config.runtime.price_per_hour
        self.bill.add_earlier(clock)
        if price is None:
            clock.train_dollars = None
        elif clock.train_dollars is None:
            clock.train_dollars = clock.train_seconds * price / 3600
        if validation_version != progress.validation_version:
            log.warning(
                "The validation data or its classes changed, so the best score starts anew."
            )
            progress.validation_version = validation_version
            progress.outdated_epochs = len(progress.history)
        if not self.can_score and progress.step >= self.plan.schedule.total_steps:
            if self.evaluation_is_pending:
                raise UsageError(
                    "The run has no steps left, so its weights would be scored under settings that "
                    "they never trained with. Raise Recipe.epochs, or go back to the run's own "
                    "settings."
                )
            log.info(
                "The run has no steps left, so its checkpoints keep the settings that they have."
            )

    def begin(
        self, hardware: dict[str, Any], pictures: PictureRecord, teacher_sha256: str | None
    ) -> None:
        """Writes this launch into the folder."""
        if not self._worker.is_chief:
            return
        config, folder = self.plan.config, self.folder
        # This comes first, so that a finished run that is being extended never looks finished.
        self.bill.write(self.summary("running"))
        pictures.write(folder.pictures)
        if self.stored:
            migrations.give_checkpoints_their_settings(folder, self.stored)
        storage.store_for(folder.config).write(folder.config, operative.to_gin(config).encode())
        launch = Launch(
            started_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            step=self.progress.step,
            plan=self.plan.to_json(),
            hardware=hardware,
            versions=machine.library_versions(),
        )
        added = {
            "launches": [*self._description.launches, launch],
            "teacher_sha256": teacher_sha256,
        }
        description = self._description.model_copy(update=added)
        description.write(folder.description)
        stored_code.remember_as_own(folder, config)
        ownership.claim(config, description)
        History(epochs=self.progress.history).write(folder.history)

    @property
    def can_score(self) -> bool:
        """Whether the weights have trained under this launch's classes and preprocessing."""
        return self.predicts_as(self.progress)

    def predicts_as(self, progress: Progress) -> bool:
        own, now = progress.trained_as, self._trains_as
        if own is None or own is now:
            return True
        was, is_now = (operative.prediction_settings(one.settings) for one in (own, now))
        return was == is_now and own.data.classes == now.data.classes

    @property
    def evaluation_is_pending(self) -> bool:
        """Whether an epoch has been trained to its end but not yet evaluated and recorded."""
        step, history = self.progress.step, self.progress.history
        last = history[-1] if history else None
        if last and last.step == step:
            # A run can end at an epoch that has no score only after changes.
            unscored = last.validation is None or not self.progress.current_epochs
            return unscored and step >= self.plan.schedule.total_steps
        return self.plan.schedule.ends_epoch(step)

    @property
    def learning_rate(self) -> float:
        """The rate of the last step."""
        return float(self.plan.schedule.learning_rate(self.progress.step - 1))

    def record_steps(self, result: LoopResult, skipped_steps: int) -> None:
        progress, clock = self.progress, self.progress.clock
        progress.step, self.skipped_steps = progress.step + result.steps, skipped_steps
        self.forecast.after_steps(progress.step, result.steps, result.seconds)
        progress.epoch_sums = [a + b for a, b in zip(progress.epoch_sums, result.sums, strict=True)]
        progress.cross_validation = None
        clock.skipped_images += result.skipped_images
        clock.input_wait_seconds += result.input_wait_seconds
        self._record_training(result.steps * self.plan.layout.global_batch, result.seconds)

    def record_fit(self, seconds: float) -> None:
        """A probe's one step. Any epochs that are added later begin after it."""
        self.progress.step = self.progress.origin = 1
        self._record_training(self.plan.data.train_images, seconds)

    def record_trust(self, step: int, trust: Trust | None) -> None:
        """The checkpoint of this step has been saved. Only the chief has a record."""
        if trust:
            self.checkpoints.write_trust(step, trust)
            self._reliability = (
                trust.reliability if step == self.progress.step else self._reliability
            )

    def _record_training(self, images: int, seconds: float) -> None:
        progress, clock = self.progress, self.progress.clock
        progress.trained_as = self._trains_as
        progress.classes_version = self._description.classes_version
        clock.train_images += images
        clock.train_seconds += seconds
        if (price := self.plan.config.runtime.price_per_hour) is not None:
            clock.train_dollars = (clock.train_dollars or 0) + price * seconds / 3600
        clock.billed_seconds, clock.dollars = self.bill.total()
        # The folder may be another job's by now, and the last save may have failed.
        self.lock.check()
        while self._saving and self._saving[0].done():
            self._saving.popleft().result()

    def record_epoch(
        self, validation: Scores | None, plain: Scores | None, seconds: float | None
    ) -> Epoch:
        """`seconds` is how long the evaluation took, if there was one."""
        progress = self.progress
        self.forecast.after_epoch(progress.step, seconds)
        progress.clock.billed_seconds, progress.clock.dollars = self.bill.total()
        epoch = Epoch(
            epoch=self.plan.schedule.epoch_at(progress.step),
            step=progress.step,
            learning_rate=self.learning_rate,
            skipped_steps=self.skipped_steps,
            train=Scores.from_sums(progress.epoch_sums, self.plan.config.input.multi_label),
            validation=validation,
            evaluation=self.plan.evaluation if validation else None,
            plain_validation=plain,
            **progress.clock.model_dump(),
        )
        if progress.history and progress.history[-1].step == epoch.step:
            epoch.train = progress.history.pop().train
            progress.outdated_epochs = min(progress.outdated_epochs, len(progress.history))
        best, measure = progress.best, self.plan.best_by
        to_beat = best.validation.rank(measure) if best and best.validation else ()
        is_best = validation and validation.rank(measure) > to_beat
        progress.best_step = epoch.step if is_best else best.step if best else None
        progress.history.append(epoch)
        progress.epoch_sums = [0.0] * len(progress.epoch_sums)
        if self._worker.is_chief:
            History(epochs=progress.history).write(self.folder.history)
        return epoch

    def summary(self, status: Any, stop_reason: str | None = None) -> Summary:
        plan, progress, clock = self.plan, self.progress, self.progress.clock
        clock.billed_seconds, clock.dollars = self.bill.total()
        last, best = progress.last_evaluated, progress.best
        scores, plain = (last.validation, last.plain_validation) if last else (None, None)
        seconds, best_scores = clock.train_seconds, best.validation if best else None
        return Summary(
            status=status,
            step=progress.step,
            total_steps=plan.schedule.total_steps,
            epoch=plan.schedule.epoch_at(progress.step),
            top_1=scores.top_1 if scores else None,
            top_5=scores.top_5 if scores else None,
            eval_images=scores.images if scores else None,
            evaluation=last.evaluation if last else None,
            plain_top_1=plain.top_1 if plain else None,
            plain_top_5=plain.top_5 if plain else None,
            best_by=plan.best_by,
            best_top_1=best_scores.top_1 if best_scores else None,
            best_mean_class_top_1=best_scores.mean_class_top_1 if best_scores else None,
            best_step=best.step if best else None,
            images_per_second=clock.train_images / seconds if seconds else None,
            input_wait_share=clock.input_wait_seconds / seconds if seconds else None,
            train_seconds=seconds,
            billed_seconds=clock.billed_seconds,
            price_per_hour=plan.config.runtime.price_per_hour,
            dollars=clock.dollars,
            skipped_steps=self.skipped_steps,
            skipped_images=clock.skipped_images,
            batch_norm_images=plan.batch_norm_images,
            notes=[*plan.notes, *self._notes_on_skipping()],
            mean_class_top_1=scores.mean_class_top_1 if scores else None,
            mean_average_precision=scores.mean_average_precision if scores else None,
            mean_f1=scores.mean_f1 if scores else None,
            per_label=scores.per_label if scores else None,
            plain_mean_average_precision=plain.mean_average_precision if plain else None,
            best_mean_average_precision=best_scores.mean_average_precision if best_scores else None,
            best_mean_f1=best_scores.mean_f1 if best_scores else None,
            classes=len(plan.data.classes),
            stop_reason=stop_reason,
            hours_left=self.forecast.hours_left,
            dollars_left=self.forecast.dollars_left,
            **(scores.intervals if scores else {}),
            best_interval=best_scores.intervals[f"{plan.best_by}_interval"]
            if best_scores
            else None,
            plain_interval=plain.main_interval if plain else None,
            cross_validation=progress.cross_validation,
            suspect_labels=progress.suspect_labels,
            reliability=self._reliability,
        )

    def _notes_on_skipping(self) -> Iterator[str]:
        # A few steps overflow in any float16 run, which matters only to a short one.
        if self.skipped_steps > self.plan.schedule.total_steps / 10:
            yield (
                f"float16 overflowed in {self.skipped_steps:,} of {self.progress.step:,} steps, "
                "which changed no weight. Raise Recipe.epochs, or use a wider Runtime.precision."
            )

    def save(self, summary: Summary, read_tensors: Callable[[], Tensors]) -> Summary:
        """Saves in the background, once any earlier step is saved. `wait` raises the errors."""
        if not self._worker.is_chief:
            return summary
        progress = self.progress.model_copy(deep=True)
        if self._last_saved and self._last_saved.progress.step == progress.step:
            checkpoint = Checkpoint(progress, self._last_saved.tensors)
        else:
            self._last_saved = None  # This frees its memory before the next is read.
            checkpoint = Checkpoint(progress, read_tensors())
            self.wait()
        self._last_saved = checkpoint

        def write() -> None:
            self.checkpoints.save(checkpoint, self.plan.config.run.keep_checkpoints)
            summary.weights_sha256 = weights_sha256(checkpoint.tensors)
            self.bill.write(summary)

        self.lock.check()
        self._saving.append(self._saver.submit(write))
        return summary

    def wait(self) -> None:
        while self._saving:
            self._saving.popleft().result()

    def fail(self, error: BaseException) -> None:
        """Lets the saves that have begun finish, and then marks the summary."""
        while self._saving:
            with contextlib.suppress(OSError, TrainerError):
                self.wait()
        self.bill.fail(error)

    def copy_to(self, output_dir: str) -> None:
        """The copy is a run folder with the last and the best checkpoint, and no logs."""
        folder = self.folder
        summary, store = Summary.read(folder.summary), storage.store_for(folder.path)
        steps = f"{summary.step}|{summary.best_step or summary.step}"
        wanted = re.compile(rf"checkpoint|ckpt-0*({steps})\.(data-\d+-of-\d+|index|(trust\.)?json)")
        names = [entry.name for entry in store.entries(folder.checkpoints)]
        # Markers come after their tensors in name order, and the summary comes last of all.
        paths = [storage.join(folder.checkpoints, name) for name in names if wanted.fullmatch(name)]
        paths += filter(store.exists, [folder.pictures, folder.suspects])
        for path in [*paths, folder.config, folder.description, folder.history, folder.summary]:
            target = output_dir + path.removeprefix(folder.path)
            storage.store_for(target).write(target, storage.read_bytes(path))
        ownership.release(output_dir)


def _describe(plan: Plan, earlier: RunDescription | None) -> RunDescription:
    config, data = plan.config, plan.data
    new = RunDescription(
        settings=operative.to_json(config),
        data=data,
        run_id=uuid.uuid4().hex,
        sources=dict(config.sources),
        credits=list(plan.credits),
    )
    if earlier is None:
        return new
    before = earlier.data
    has_other_validation = (
        before.fingerprint != data.fingerprint
        and before.validation_fingerprint != data.validation_fingerprint
    )
    changed = resuming.settings_changed(earlier, config)
    sources = {k: v for k, v in (earlier.sources or {}).items() if k not in changed}
    sources |= {key: source for key, source in config.sources.items() if key in changed}
    return new.model_copy(
        update={
            "run_id": earlier.identity,
            "launches": earlier.launches,
            "classes_version": earlier.classes_version + (before.classes != data.classes),
            "validation_version": earlier.validation_version + has_other_validation,
            "sources": None if earlier.sources is None else sources,
            "ignored": earlier.ignored,
        }
    )
