"""Assembles the parts of a run or an evaluation, once the cheap checks have passed."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from trainer import storage
from trainer.records.run import Progress, RunFolder, Summary
from trainer.runtime import health
from trainer.runtime.devices import Devices
from trainer.storage.lock import FolderLock
from trainer.training import assembly, breakdown, continuity
from trainer.training.checkpoints import Checkpoints
from trainer.training.evaluation import Evaluator
from trainer.training.failures import out_of_memory_explained
from trainer.training.feed import Feed
from trainer.training.job import Job
from trainer.training.journal import Journal
from trainer.training.ledger import Ledger
from trainer.training.loop import TrainingLoop
from trainer.training.pacing import Pacer
from trainer.training.plan import BatchLayout, Plan, evaluation_label
from trainer.training.profiler import ProfilerWindow
from trainer.training.state import ModelState, TrainState, weights_sha256, with_average
from trainer.training.step import TrainStep
from trainer.training.timeline import Timeline, training_sizes
from trainer.training.trained_model import TrainedModel

log = logging.getLogger(__name__)

_EVALUATION_STEPS_PER_LOOP = 4


def dry_run(job: Job) -> dict[str, Any]:
    config = job.config
    devices = Devices(config.runtime, job.peers.cluster, config.model.cross_replica_batch_norm)
    plan = _plan(job, devices)
    job.monitor.facts("Plan", plan.rows())
    return {"format_version": Summary.VERSION, "status": "dry_run", **plan.to_json()}


def train(job: Job, folder: RunFolder, lock: FolderLock) -> tuple[dict[str, Any], int | None]:
    """Returns the summary, and the signal that stopped the run if one did."""
    config, peers = job.config, job.peers
    devices = assembly.open_devices(config, job.peers)
    plan = _plan(job, devices)
    job.monitor.facts("Plan", plan.rows())
    gpus = plan.choices.local_devices if plan.hardware.kind == "gpu" else 0
    checks = list(health.host(gpus, decoded=bool(plan.decoded_bytes)))
    if peers.is_chief:
        keep = config.run.keep_checkpoints
        # A moving average adds half again to the weights and their momentum.
        values = plan.parameters * (3 if config.recipe.ema_decay else 2) // 2
        checks.append(health.checkpoint_room(folder.path, values, keep))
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
            Feed(config, devices, images.in_place("train"), plan.layout),
            Evaluator(config, devices, state, images.in_place("validation"), replica_batch),
            Ledger(plan, progress, job.launched_at),
            Pacer(config, plan.timeline, peers, job.stop),
            ProfilerWindow(
                config.run.profile_steps if journal else None,
                storage.join(journal.tensorboard_dir, "train") if journal else "",
            ),
            job.monitor,
            journal,
            images.check_unchanged,
        )
        log.info("Compiling, and trying a training step, an evaluation batch and a save.")
        for stage in reversed(plan.stages_from(progress.step)):
            loop.train_step.rehearse(loop.feed.noise(stage.image_size))
        loop.evaluator.rehearse()
        summary = _run(job, loop, devices, folder, is_new)
    stopped = loop.pacer.signal if summary.status == "stopped" else None
    return peers.exchange(summary.to_json())[0], stopped


def evaluate(job: Job, trained: TrainedModel) -> dict[str, Any]:
    config, split = job.config, job.images.in_place("validation")
    devices = assembly.open_devices(config, job.peers)
    tensors, step = trained.load()
    job.peers.require_same(
        {"the weights": weights_sha256(tensors)[:12]}, "Give all the same model."
    )
    replicas = devices.choices.replicas
    # No larger than the data needs, and unlike in training it need not divide evenly.
    per_replica = -(-min(config.recipe.batch_size, split.images) // replicas)
    if config.runtime.accumulation_steps != "auto":
        per_replica = -(-per_replica // config.runtime.accumulation_steps)
    size = max(config.input.image_size, config.input.eval_size)
    footprint = assembly.footprints_of(config, len(trained.classes), [size])[size]
    fitting = assembly.fitting(footprint, devices)
    layout = BatchLayout(replicas, 1, min(job.peers.exchange(min(per_replica, fitting))))
    with out_of_memory_explained(layout):
        state = ModelState(config, devices, len(trained.classes))
        state.write(tensors)
        evaluator = Evaluator(config, devices, state, split, layout.replica_batch)
        scores, plain = evaluator.run(job.monitor, _EVALUATION_STEPS_PER_LOOP, job.stop.check)
        job.images.check_unchanged()
        if config.run.per_class_file or config.run.predictions_file:
            parts = job.peers.exchange(evaluator.main.per_image(job.monitor, job.stop.check))
            if job.peers.is_chief:
                _write_breakdown(job, [breakdown.Prediction(*row) for p in parts for row in p])
    return {
        "top_1": scores.top_1,
        "top_5": scores.top_5,
        "loss": scores.loss,
        "eval_images": scores.images,
        "evaluation": evaluation_label(config),
        "plain_top_1": plain.top_1 if plain else None,
        "plain_top_5": plain.top_5 if plain else None,
        "step": step,
    }


def _write_breakdown(job: Job, predictions: list[breakdown.Prediction]) -> None:
    run, classes, split = job.config.run, job.images.classes, job.images.in_place("validation")
    if run.per_class_file:
        breakdown.write_per_class(run.per_class_file, predictions, classes)
    if run.predictions_file:
        breakdown.write_predictions(run.predictions_file, predictions, classes, split)


def _plan(job: Job, devices: Devices) -> Plan:
    config, data = job.config, job.images.describe()
    timeline = Timeline.of(config.recipe, data.train_images)
    footprints = assembly.footprints_of(config, len(data.classes), training_sizes(config.input))
    layout = assembly.layout_of(config, devices, footprints[config.input.image_size])
    boxes = job.images.in_place("train").has_boxes
    return Plan(
        config,
        devices.hardware,
        devices.choices,
        layout,
        timeline,
        data,
        footprints,
        boxes,
        job.images.mapped_bytes,
    )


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
        if job.start_from:
            state.start_from(job.start_from.variables)
            job.peers.require_same(
                {"the first weights": weights_sha256(state.read())[:12]},
                "Give all the same --weights.",
            )
        return plan, Progress(steps_per_epoch=plan.timeline.steps_per_epoch), True
    state.write(with_average(checkpoint.tensors, wanted=bool(job.config.recipe.ema_decay)))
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
        picture = loop.feed.sample_picture(
            job.images.classes, loop.plan.stages_from(0)[0].image_size
        )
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
