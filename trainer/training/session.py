"""Assembles the parts of a run or an evaluation, once the cheap checks have passed."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from trainer import storage
from trainer.errors import UsageError
from trainer.records.run import Progress, RunFolder, Summary
from trainer.runtime import health
from trainer.runtime.devices import Devices
from trainer.storage.lock import FolderLock
from trainer.training import assembly, continuity
from trainer.training.checkpoints import Checkpoint, Checkpoints
from trainer.training.evaluation import Evaluator
from trainer.training.failures import out_of_memory_explained
from trainer.training.feed import Feed, noise
from trainer.training.job import Job
from trainer.training.journal import Journal
from trainer.training.ledger import Ledger
from trainer.training.loop import TrainingLoop
from trainer.training.pacing import Pacer
from trainer.training.plan import BatchLayout, Plan
from trainer.training.profiler import ProfilerWindow
from trainer.training.state import ModelState, TrainState, model_tensors, weights_sha256
from trainer.training.step import TrainStep
from trainer.training.timeline import Timeline
from trainer.training.trained_model import TrainedModel

log = logging.getLogger(__name__)

_EVALUATION_STEPS_PER_LOOP = 4


def dry_run(job: Job) -> dict[str, Any]:
    plan = _plan(job, Devices(job.config.runtime, job.peers.cluster))
    job.monitor.facts("Plan", plan.rows())
    return {"format_version": Summary.VERSION, "status": "dry_run", **plan.to_json()}


def train(job: Job, folder: RunFolder, lock: FolderLock) -> tuple[dict[str, Any], int | None]:
    """Returns the summary, and the signal that stopped the run if one did."""
    config, peers = job.config, job.peers
    devices = assembly.open_devices(config, job.peers)
    plan = _plan(job, devices)
    job.monitor.facts("Plan", plan.rows())
    checks = list(health.host(plan.choices.local_devices * (plan.hardware.kind == "gpu")))
    if peers.is_chief:
        keep = config.run.keep_checkpoints
        checks.append(health.checkpoint_room(folder.path, plan.footprint.parameters, keep))
    health.enforce(checks)
    peers.require_same(dataclasses.asdict(plan.layout), "Set Runtime.accumulation_steps.")

    with out_of_memory_explained(plan.layout):
        state = TrainState(config, devices, len(job.images.classes))
        checkpoints = Checkpoints(folder.checkpoints)
        plan, progress, is_new = _restore(job, plan, state, folder, checkpoints)
        journal = Journal(folder, checkpoints, lock, plan) if peers.is_chief else None
        images, replica_batch = job.images, plan.layout.replica_batch
        loop = TrainingLoop(
            plan,
            state,
            TrainStep(config, devices, state, plan.layout, plan.timeline),
            Feed(config, devices.strategy, images.in_place("train"), plan.layout),
            Evaluator(config, devices, state, images.in_place("validation"), replica_batch),
            Ledger(plan, progress, job.launched_at),
            Pacer(config, plan.timeline, peers, job.stop),
            ProfilerWindow(
                config.run.profile_steps if journal else None,
                storage.join(journal.tensorboard_dir, "train") if journal else "",
            ),
            job.monitor,
            journal,
        )
        log.info("Compiling, and trying a training step, an evaluation batch and a save.")
        loop.train_step.rehearse(noise(devices.strategy, replica_batch, config.input.image_size))
        loop.evaluator.rehearse()
        summary = _run(job, loop, devices, folder, is_new)
    stopped = loop.pacer.signal if summary.status == "stopped" else None
    return peers.exchange(summary.to_json())[0], stopped


def evaluate(job: Job, trained: TrainedModel) -> dict[str, Any]:
    config, split = job.config, job.images.in_place("validation")
    devices = assembly.open_devices(config, job.peers)
    checkpoint = load_checkpoint(trained)
    replicas = devices.choices.replicas
    # No larger than the data needs, and unlike in training it need not divide evenly.
    per_replica = -(-min(config.recipe.batch_size, split.images) // replicas)
    if config.runtime.accumulation_steps != "auto":
        per_replica = -(-per_replica // config.runtime.accumulation_steps)
    fitting = assembly.fitting(assembly.footprint_of(config, len(trained.classes)), devices)
    layout = BatchLayout(replicas, 1, min(job.peers.exchange(min(per_replica, fitting))))
    with out_of_memory_explained(layout):
        state = ModelState(config, devices, len(trained.classes))
        state.write(model_tensors(checkpoint.tensors))
        evaluator = Evaluator(config, devices, state, split, layout.replica_batch)
        scores = evaluator.run(job.monitor, _EVALUATION_STEPS_PER_LOOP, job.stop.check)
    return {
        "top_1": scores.top_1,
        "top_5": scores.top_5,
        "loss": scores.loss,
        "eval_images": scores.images,
        "step": checkpoint.progress.step,
    }


def load_checkpoint(trained: TrainedModel) -> Checkpoint:
    checkpoints = Checkpoints(trained.folder.checkpoints)
    newest = checkpoints.newest()
    if newest is None or newest.progress.step == 0:
        raise UsageError(
            f"The run in {trained.folder.path} has saved no training yet. Train first."
        )
    best = newest.progress.best
    if trained.config.run.checkpoint == "latest":
        return newest
    if best is None:
        raise UsageError("The run has not been evaluated yet, so it has no best checkpoint.")
    return newest if best.step == newest.progress.step else checkpoints.load(best.step)


def _plan(job: Job, devices: Devices) -> Plan:
    config, data = job.config, job.images.describe()
    footprint = assembly.footprint_of(config, len(data.classes))
    layout = assembly.layout_of(config, devices, footprint)
    timeline = Timeline.of(config.recipe, data.train_images)
    return Plan(config, devices.hardware, devices.choices, layout, timeline, data, footprint)


def _restore(
    job: Job, plan: Plan, state: TrainState, folder: RunFolder, checkpoints: Checkpoints
) -> tuple[Plan, Progress, bool]:
    checkpoint = checkpoints.newest()
    job.peers.require_same(
        {
            "the restored step": checkpoint and checkpoint.progress.step,
            "the restored weights": checkpoint and weights_sha256(checkpoint.tensors)[:12],
        },
        "Check that all of them can read the whole run folder.",
    )
    if checkpoint is None:
        continuity.check_nothing_was_lost(folder, checkpoints.steps(complete=False))
        return plan, Progress(steps_per_epoch=plan.timeline.steps_per_epoch), True
    state.write(checkpoint.tensors)
    progress = checkpoint.progress
    timeline = plan.timeline.continuing(progress.step, progress.origin, progress.steps_per_epoch)
    progress.origin, progress.steps_per_epoch = timeline.origin, timeline.steps_per_epoch
    log.info("Resuming from step %d of %d.", progress.step, timeline.total_steps)
    return dataclasses.replace(plan, timeline=timeline), progress, False


def _run(
    job: Job, loop: TrainingLoop, devices: Devices, folder: RunFolder, is_new: bool
) -> Summary:
    journal = loop.journal
    picture = None
    if journal and is_new:
        picture = loop.feed.sample_picture(job.images.classes, job.config.input.image_size)
    job.stop.defer()
    if journal is None:
        return loop.run()
    job.peers.last_words = lambda error: continuity.record_failure(folder, error)
    try:
        journal.begin(loop.ledger.progress, loop.summary("running"), devices.describe())
        if picture:
            journal.picture("augmented_images", picture)
        loop.save("running", wait=True)
        return loop.run()
    except BaseException as error:
        journal.settle()
        continuity.record_failure(folder, error)
        raise
