"""The whole of training, top to bottom: plan, restore, warm up, and then the loop."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from typing import Any

from trainer.config import operative
from trainer.datasets.sanity import most_damaged
from trainer.errors import Stopped, TrainerError, UsageError
from trainer.extending import Callback
from trainer.machines import Machine
from trainer.monitor import Update
from trainer.planning.plan import Plan, checkpoint_copies, make_plan, race_is_due
from trainer.records.document import Damaged
from trainer.records.run import Scores, Summary
from trainer.runs.bill import limit_reached
from trainer.runs.callbacks import Callbacks, EpochLog, Limits, Patience
from trainer.runs.checkpoints import AVERAGE, MODEL, weights_sha256
from trainer.runs.run import LoopResult, Run
from trainer.runs.tensorboard import ProfilerWindow, TensorBoard
from trainer.runtime import health
from trainer.runtime.devices import Devices, open_devices
from trainer.runtime.machine import GIB, gpu_ids, memory_in_use
from trainer.runtime.worker import Worker
from trainer.training import race
from trainer.training.assessment import Assessment
from trainer.training.distillation import create_objective
from trainer.training.evaluator import Evaluator
from trainer.training.failures import out_of_memory_explained
from trainer.training.feed import Feed
from trainer.training.job import Job
from trainer.training.probe import Probe
from trainer.training.state import TrainState
from trainer.training.step import TrainStep
from trainer.training.warm_up import run_trials
from trainer.training.xla_caches import AutotuningCache, programs_shared
from trainer.trust.calibration import cross_fitted_answers

log = logging.getLogger(__name__)

# This is long enough to hide the return to Python, and short enough to act on a signal in time.
_SECONDS_PER_LOOP = 2.0
_MAX_LOOP_GROWTH = 8
_SECONDS_TO_SAVE = 105


def steps_in_a_loop(step_seconds: float) -> int:
    return max(int(_SECONDS_PER_LOOP / step_seconds), 1)


def train(
    job: Job, run: Run, worker: Worker, machine: Machine | None
) -> tuple[dict[str, Any], int | None]:
    """Returns the chief's summary, and any signal that stopped the run.

    `machine` is the one that the user says this is.
    """
    autotuning = AutotuningCache(job.cache)
    if gpu_ids():
        autotuning.restore()
        worker.enter_context(programs_shared())
    devices = open_devices(job.config, worker.peers, run.against_amx)
    cluster = worker.peers.cluster
    if machine:
        machine.check_is(devices.hardware, job.config, cluster.size // cluster.machines)
    plan = _plan(job, run, worker, devices)
    devices = devices.choosing(plan.choices)
    with out_of_memory_explained(plan.layout):
        loop = _restore(job, run, worker, devices, plan)
        loop.warm_up()
        autotuning.store()
        worker.stop.defer()
        try:
            run.begin(devices.describe(), job.pictures, job.teacher.sha256 if job.teacher else None)
            summary = loop.train()
        except BaseException as error:
            run.fail(error)
            loop.callbacks.call("on_end", run.summary("failed").to_json() | {"error": str(error)})
            raise
    loop.callbacks.call("on_end", summary.to_json())
    if loop.callbacks.error:
        raise loop.callbacks.error
    return worker.peers.ask_chief(summary.to_json), loop.stop_signal


def _plan(job: Job, run: Run, worker: Worker, devices: Devices) -> Plan:
    config = job.config
    if race_is_due(config, devices.choices):
        teacher = job.teacher.footprint if job.teacher else None
        as_fused = make_plan(config, devices, job.images.describe(), run.earlier_layout, teacher)
        if as_fused.fused_layers is None:
            micro_batch = as_fused.layout.replica_batch
            devices = race.choose_layers(
                config, devices, worker.peers, micro_batch, job.cache, worker
            )
    plan = job.make_plan(devices, worker, earlier_layout=run.earlier_layout)
    checks = list(health.host(devices.gpus, decoded=bool(plan.decoded_bytes)))
    if worker.is_chief:
        keep, copies = config.run.keep_checkpoints, checkpoint_copies(config.recipe)
        parameters = plan.footprint.parameters
        checks.append(health.checkpoint_room(run.folder.path, parameters, keep, copies))
    health.enforce(checks)
    worker.peers.require_same(dataclasses.asdict(plan.layout), "Set Runtime.accumulation_steps.")
    return plan


def _restore(
    job: Job, run: Run, worker: Worker, devices: Devices, plan: Plan
) -> TrainingLoop | Probe:
    config = job.config
    if config.recipe.is_probe:  # Its checkpoint needs no momentum for the backbone.
        config = dataclasses.replace(
            config, model=dataclasses.replace(config.model, freeze="backbone")
        )
    state = TrainState(config, devices, len(job.images.outputs), plan.frozen_statistics)
    if tensors := run.restore(plan):
        state.write(state.with_own_slots(tensors))
    elif job.pretrained:
        state.start_from(job.pretrained.variables, config.model.keep_head)
        first = {"the first weights": weights_sha256(state.read())[:12]}
        worker.peers.require_same(first, "Give all the same --weights.")
    assessment = Assessment(job, run, worker, devices, state)
    if config.recipe.is_probe:
        return Probe(job, run, worker, state, assessment)
    return TrainingLoop(job, run, worker, devices, state, assessment, is_new=not tensors)


class TrainingLoop:
    """Trains for a few seconds, evaluates, saves, and stops when asked, alike on every worker."""

    def __init__(
        self,
        job: Job,
        run: Run,
        worker: Worker,
        devices: Devices,
        state: TrainState,
        assessment: Assessment,
        is_new: bool,
    ) -> None:
        self._assessment, self._is_assessed = assessment, job.is_assessed
        wants_a_fit = (job.is_assessed and not job.backbone_has_seen) or job.config.recipe.fit_head
        self._fits_first = is_new and wants_a_fit and not job.config.model.keep_head
        self.images, self.run, self.worker, self.state = job.images, run, worker, state
        self.devices = devices
        self.config, self.schedule, layout = job.config, run.plan.schedule, run.plan.layout
        objective = create_objective(
            job.config, devices, job.teacher, job.class_weights, job.images.label_sets
        )
        splits = job.images.splits
        self.train_step = TrainStep(job.config, devices, state, layout, self.schedule, objective)
        self.feed = Feed(job.config, devices, splits["train"], layout)
        self.evaluator = Evaluator(
            job.config,
            devices,
            state,
            splits["validation"],
            layout.replica_batch,
            images=job.images,
            answers=cross_fitted_answers if job.is_assessed else None,
        )
        callbacks: list[Callback] = [EpochLog(run)]
        if worker.is_chief:
            size = run.plan.stages_from(0)[0].image_size
            shows = job.config.run.log_images and not run.checkpoints.steps()
            picture = self.feed.sample_picture(job.images.classes, size) if shows else None
            callbacks += [TensorBoard(run, picture), ProfilerWindow(run), *job.callbacks]
        self.callbacks = Callbacks([*callbacks, Patience(run), Limits(run)])
        self.stop_signal: int | None = None
        self._stop_reason: str | None = None
        fixed = job.config.runtime.steps_per_loop
        self._steps_per_loop = 1 if fixed == "auto" else fixed
        self._first_step, self._saved_at, self._save_is_overdue = self.step, time.monotonic(), False

    @property
    def step(self) -> int:
        return self.run.progress.step

    def warm_up(self) -> None:
        """Compiles every program, so that a lack of memory shows now and not hours later."""
        log.info("Compiling, and trying a training step, an evaluation batch and a save.")
        sizes = [stage.image_size for stage in reversed(self.run.plan.stages_from(self.step))]
        trials = [t for size in sizes for t in self.train_step.trials(self.feed.noise(size), size)]
        run_trials([*trials, *self.evaluator.trials()], self.state, self.devices, self.worker)
        if self._fits_first:
            self._assessment.before_training()

    def train(self) -> Summary:
        """Ends with a checkpoint, whether the run is complete or was stopped."""
        run, total_steps = self.run, self.schedule.total_steps
        start = {"step": self.step, "settings": operative.to_json(self.config)}
        self.callbacks.call("on_start", run.plan.to_json() | start)
        self._assessment.write_suspects()
        self._save("running", wait=True)
        stage_end, batches = self.step, None
        with self.worker.task("Training", total_steps, self.step) as update:
            self._agree(self.callbacks.stop_reason)  # Start-up may have spent the last dollar.
            while True:
                ended_epoch = (
                    run.evaluation_is_pending and not self._stop_reason and self._end_epoch()
                )
                self._agree(self.callbacks.stop_reason)
                complete = self.step >= total_steps and not run.evaluation_is_pending
                if complete or self.stop_signal or self._stop_reason:
                    break
                if ended_epoch or self._save_is_due():
                    self._save("running")
                if self.step == stage_end:
                    stage = run.plan.stages_from(self.step)[0]
                    stage_end, batches = stage.steps.stop, None  # This frees the old buffers.
                    batches = self.feed.start(self.step - self.schedule.origin, stage.image_size)
                self._train_steps(batches, self._next_pause(stage_end) - self.step, update)
        self.worker.heartbeat(next_in=_SECONDS_TO_SAVE)
        if error := self.callbacks.error:
            self._save("running", wait=True)
            raise error
        if complete:
            self.stop_signal = None
        is_spent = self.worker.peers.ask_chief(
            lambda: limit_reached(self.config, *run.bill.total())
        )
        has_ended = complete or not (self.stop_signal or is_spent or run.evaluation_is_pending)
        if self._is_assessed and has_ended and self.step and run.can_score:
            complete &= self._assess()
        return self._save("completed" if complete else "stopped", wait=True)

    def _assess(self) -> bool:
        """Calibrates the last checkpoint and the best. Returns False if a signal cut that short."""
        run, best = self.run, self.run.progress.best
        self._save("running", wait=True)  # The last save reuses these tensors.
        self.worker.peers.exchange("saved")
        try:
            run.record_trust(self.step, self._assessment.of_trained(self._stop_on_a_signal))
            if best and best.step != self.step and self._take_up(best.step):
                run.record_trust(best.step, self._assessment.of_trained(self._stop_on_a_signal))
        except Stopped:
            if not self.stop_signal:
                raise
        return not self.stop_signal

    def _take_up(self, step: int) -> bool:
        """Gives the model an earlier checkpoint's weights, if those predict as this launch's do."""
        checkpoint = None
        with contextlib.suppress(Damaged):
            checkpoint = self.run.checkpoints.load(step)
        is_alike = bool(checkpoint and self.run.predicts_as(checkpoint.progress))
        if not (all(self.worker.peers.exchange(is_alike)) and checkpoint):
            return False
        own = {k: v for k, v in checkpoint.tensors.items() if k.startswith((MODEL, AVERAGE))}
        self.state.write(self.state.read() | own)
        return True

    def _train_steps(self, batches: Any, steps: int, update: Update) -> None:
        run, state, scaler = self.run, self.state, self.state.loss_scaler
        with self.feed.errors_named(self.step - self.schedule.origin, steps):
            result = self.train_step.run(batches, steps)
        self.worker.heartbeat(next_in=2 * result.seconds)
        skipped = int(state.value(scaler.skipped_steps))
        self._check_damage(result)
        if skipped == self.step + steps == self.schedule.total_steps:
            raise TrainerError(
                f"float16 overflowed in every step of the run, {skipped} in all, so "
                "nothing was learnt. Its loss scale may take a dozen steps to settle. Raise "
                "Recipe.epochs, or use a wider Runtime.precision."
            )
        run.record_steps(result, skipped)
        if self.config.runtime.steps_per_loop == "auto":
            longest = self._steps_per_loop * _MAX_LOOP_GROWTH
            self._steps_per_loop = min(steps_in_a_loop(result.seconds / steps), longest)

        scores = Scores.from_sums(result.sums, self.config.input.multi_label)
        epoch = self.schedule.epoch_at(self.step)
        speed = steps * run.plan.layout.global_batch / result.seconds
        metrics = {
            **(scores.model_dump(exclude={"images"}) if scores else {}),
            "epoch": epoch,
            "learning_rate": run.learning_rate,
            "loss_scale": state.value(scaler.scale) if scaler.scales_loss else 1,
            "skipped_steps": run.skipped_steps,
            "images_per_second": speed,
            "input_wait_share": result.input_wait_seconds / result.seconds,
            "host_memory_gib": memory_in_use() / GIB,
            "dollars": run.progress.clock.dollars,
            "hours_left": run.forecast.hours_left,
            "dollars_left": run.forecast.dollars_left,
        }
        known = {name: float(value) for name, value in metrics.items() if value is not None}
        self.callbacks.call("on_steps", self.step, known)
        loss = f", loss {scores.loss:.3f}" if scores else ""
        update(self.step, f"epoch {epoch:.2f}{loss}, {speed:,.1f} images/s", run.forecast.time_left)

    def _end_epoch(self) -> bool:
        """Returns False if a signal cut the evaluation short. The next launch then makes it."""
        run, scores, plain, seconds = self.run, None, None, None
        is_due = self.schedule.epoch_at(self.step) % self.config.run.eval_every_epochs == 0
        if (is_due or self.step >= self.schedule.total_steps) and run.can_score:
            if self.step > self._first_step:
                # An evaluation that ends the process outright does so the first time.
                self._save("running", wait=run.forecast.evaluation_seconds is None)
            self._agree()  # All workers must evaluate in loops of one length.
            per_loop = self._steps_per_loop * run.plan.layout.accumulation_steps
            began = time.monotonic()
            try:
                scores, plain = self.evaluator.run(self.worker, per_loop, self._stop_on_a_signal)
            except Stopped:
                if not self.stop_signal:
                    raise
                return False
            seconds = time.monotonic() - began
        self.callbacks.call("on_epoch", run.record_epoch(scores, plain, seconds).to_json())
        return True

    def _save(self, status: str, wait: bool = False) -> Summary:
        self.images.check_unchanged()  # No checkpoint may have learnt from an altered file.
        self.callbacks.call("on_save", self.step)
        reason = self._stop_reason if status == "stopped" else None
        summary = self.run.save(self.run.summary(status, reason), self.state.read)
        if wait:
            self.run.wait()
        self._saved_at = time.monotonic()
        return summary

    def _agree(self, stop_reason: str | None = None) -> None:
        """Any worker's signal stops them all. The chief decides the rest."""
        minutes = self.config.run.checkpoint_every_minutes or math.inf
        overdue = time.monotonic() - self._saved_at >= minutes * 60
        own = [self.worker.stop.signal, overdue, self._steps_per_loop, stop_reason]
        votes = self.worker.peers.exchange(own)
        self.stop_signal = next((signal for signal, *_ in votes if signal), None)
        _, self._save_is_overdue, self._steps_per_loop, self._stop_reason = votes[0]

    def _stop_on_a_signal(self) -> None:
        self._agree()
        if self.stop_signal:
            raise Stopped(self.stop_signal)

    def _next_pause(self, stage_end: int) -> int:
        """The step at which the next compiled loop returns to Python."""
        options, step = self.config.run, self.step
        ends = [step + self._steps_per_loop, self.schedule.next_epoch_end(step), stage_end]
        ends += [edge for edge in options.profile_steps or () if edge > step]
        if every := options.checkpoint_every_steps:
            ends.append((step // every + 1) * every)
        return min(ends)

    def _save_is_due(self) -> bool:
        every = self.config.run.checkpoint_every_steps
        by_steps = every is not None and self.step % every == 0
        return self.step > self._first_step and (by_steps or self._save_is_overdue)

    def _check_damage(self, result: LoopResult) -> None:
        """This precedes the record of the steps, so that no checkpoint has learnt grey images."""
        plan, progress, skipped = self.run.plan, self.run.progress, result.skipped_images
        options = plan.config.input
        earlier = progress.history[-1].skipped_images if progress.history else 0
        in_epoch, images = (
            progress.clock.skipped_images - earlier + skipped,
            plan.data.train_images,
        )
        in_loop = result.steps * plan.layout.global_batch
        most_of_a_loop = skipped > max(max(options.max_damaged_share, 0.5) * in_loop, 7)
        if options.skip_damaged and (in_epoch > most_damaged(images, options) or most_of_a_loop):
            raise UsageError(
                f"{skipped:,} of the last {in_loop:,} images could not be decoded, and "
                f"{in_epoch:,} in this epoch, which is more than Input.max_damaged_share = "
                f"{options.max_damaged_share:g} allows. The checkpoints are whole. "
                "`resnet-trainer verify` lists those images."
            )
