"""`train` up to the loop. It refuses all that it can before TensorFlow's slow import."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config import Config, Recipe
from trainer.datasets.cache import IndexCache
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import class_matcher
from trainer.datasets.source import Request
from trainer.errors import Stopped, UsageError, abridge, suggest
from trainer.machines import Machine
from trainer.monitor import Monitor
from trainer.planning import memory, plan
from trainer.planning.schedule import Schedule
from trainer.records.run import MULTI_LABEL_MEASURES
from trainer.runs import migrations, ownership, resuming
from trainer.runs.bill import check_limits
from trainer.runs.callbacks import create_callbacks
from trainer.runs.known_pictures import KnownPictures, backbone_has_seen
from trainer.runs.run import Run
from trainer.runs.starting_point import StartingPoint
from trainer.runs.teacher import Teacher, find_teacher
from trainer.runtime.choices import ChosenDevices
from trainer.runtime.worker import Worker, start_worker
from trainer.training.job import Job, find_data, name_read_faults, open_data

log = logging.getLogger(__name__)

# The fingerprint covers the classes, and the others may hold paths.
_LOCAL_FACTS = ("classes", "notes", "caveats", "labels_from")


def train(
    start: StartingPoint,
    monitor: Monitor,
    callbacks: Sequence[Any] = (),
    machine: Machine | None = None,
    launched_at: float | None = None,
) -> dict[str, Any]:
    launched_at, stop_signal = launched_at or time.monotonic(), None
    with start_worker(start.config.runtime, monitor) as worker:
        run, peers = Run(start.config, worker, launched_at), worker.peers
        start = _open_run(start, run, worker)
        config, folder, stored = start.config, run.folder, run.stored
        # This comes before the data is read, which on a fresh machine can take long.
        summary = peers.ask_chief(lambda: resuming.summary_at_limit(folder, stored, config))
        if not summary:
            job = _read_data(start, callbacks, worker, run)
            summary = peers.ask_chief(lambda: job.resumes and resuming.finished_summary(folder))
            if summary:
                log.info("The run in %s has already finished.", folder.path)
        if not summary:
            run.bill.open()
            worker.before_abort = run.bill.fail
            from trainer.training import loop

            summary, stop_signal = loop.train(job, run, worker, machine)
        output_dir = config.run.output_dir
        has_result = not stop_signal and (stored or summary["total_steps"])
        if worker.is_chief and has_result and output_dir and output_dir != folder.path:
            run.copy_to(output_dir)
    if stop_signal:
        raise Stopped(stop_signal, summary)
    return summary


def dry_run(
    start: StartingPoint,
    monitor: Monitor,
    callbacks: Sequence[Any] = (),
    devices: ChosenDevices | None = None,
    host_memory_bytes: int | None = None,
) -> plan.Plan:
    """Plans for this machine or for `devices`. It joins no worker, and only reads a run folder."""
    with start_worker(start.config.runtime, monitor) as worker:
        run = Run(start.config, worker, time.monotonic())
        _check_before_the_folder(start.config, worker, run)
        start = start.with_weights(run.stored)
        ownership.check(start.config, run.stored, writes=False)
        job = _read_data(start, callbacks, worker, run, is_dry=True)
        if devices is None:
            from trainer.runtime.devices import Devices

            devices = Devices.from_config(job.config, worker.peers.cluster, run.against_amx)
        facts = {"earlier_layout": run.earlier_layout, "host_memory_bytes": host_memory_bytes}
        planned = job.make_plan(devices, worker, **facts)
        if run.stored:
            run.restore(planned)
        return planned


def _check_before_the_folder(config: Config, worker: Worker, run: Run) -> None:
    """These mistakes leave no folder behind, and wait for no other worker."""
    check_limits(config)
    memory.count_slots(config.recipe)  # This tries a user's optimizer.
    try:
        if (devices := config.runtime.num_devices) != "auto":
            replicas, steps = devices * worker.peers.cluster.size, config.runtime.accumulation_steps
            plan.check_divides(config.recipe.batch_size, replicas, steps)
        find_data(config.input, config.runtime)
    except UsageError:
        if not run.stored:  # A stored run may have its own batch, and reading of the data.
            raise


def _open_run(start: StartingPoint, run: Run, worker: Worker) -> StartingPoint:
    """Takes the folder, and finds the weights that the run starts from."""
    _check_before_the_folder(start.config, worker, run)
    # NFS remembers that a file was not there, so no worker looks before the chief has made it.
    if takes_folder_first := bool(run.folder.path) and worker.peers.cluster.size > 1:
        run.take_folder(start.config)
    start = start.with_weights(migrations.read_description(run.folder) if run.folder.path else None)
    if not run.folder.path:
        raise UsageError("No run folder was named. Pass --model_dir, or bind Run.model_dir.")
    if not takes_folder_first:
        run.take_folder(start.config)
    run.require_same_settings(start.config)
    if worker.is_chief:
        ownership.check(start.config, run.stored)
        worker.enter_context(run.bill.kept_in(run.folder, run.lock))
    return start


def _read_data(
    start: StartingPoint, callbacks: Sequence[Any], worker: Worker, run: Run, is_dry: bool = False
) -> Job:
    config, pretrained, stored = start.config, start.pretrained, run.stored
    cache = IndexCache() if is_dry else IndexCache(run.folder.data_index, worker.is_chief)
    callbacks = create_callbacks([*config.run.callbacks, *callbacks] if worker.is_chief else [])
    # A dry run is often on another machine, and converts nothing.
    options = dataclasses.replace(config.input, staged_form=None) if is_dry else config.input
    request = Request(options, cache=cache, monitor=worker)
    teacher = start.teacher or find_teacher(config, stored)
    known = KnownPictures.for_training(config, request, run.folder if stored else None)
    if known.own:
        run.migrate(known.own)
    stored, images = run.stored, known.open(open_data(config.runtime), request)
    brought = images.pixel_settings | {"Input.multi_label": images.multi_label}
    config = start.with_data(brought, images.splits["train"].images)
    if stored and not is_dry and worker.is_chief:
        known.keep_migration(run.folder)
    _check_kind_of_labels(config, images, teacher)
    Schedule.for_data(config.recipe, images.splits["train"].images)
    weights = _class_weights(config.recipe, images)
    if pretrained and config.model.keep_head:
        pretrained = pretrained.with_head_for(images.outputs, images.numbered)
    teacher = teacher.for_classes(images.outputs, images.numbered) if teacher else None

    data, taught_by = images.describe(), teacher.sha256 if teacher else None
    worker.peers.require_same({"the teacher": taught_by}, "Give all the same one.")
    worker.enter_context(name_read_faults(images, worker.abort))
    facts = {
        f"data {key}": value for key, value in data.to_json().items() if key not in _LOCAL_FACTS
    }
    worker.peers.require_same(facts, "Give all the same data set.")
    known_data = data if options == start.config.input else None
    resumes = bool(run.folder.path) and resuming.check_same_run(
        run.folder, stored, config, known_data, taught_by
    )
    if config.recipe.is_probe and known.has_other_groups(images):  # Its folds go by them.
        resumes = False
    sources = (one.credits or () for one in (stored, pretrained, teacher) if one)
    credits = {(one.name, one.role): one for own in sources for one in own}
    fitted_on = None if config.model.keep_head else pretrained  # A kept head needs no folds.
    return Job(
        config,
        images,
        known.with_data(images),
        cache,
        weights,
        pretrained,
        teacher,
        callbacks,
        tuple(credits.values()),
        resumes,
        bool(fitted_on and backbone_has_seen(fitted_on, request, images)),
    )


def _check_kind_of_labels(config: Config, images: ImageSet, teacher: Teacher | None) -> None:
    several, recipe, best_by = images.multi_label, config.recipe, config.run.best_by
    kind = "several labels" if several else "one label"
    if config.input.multi_label != several:
        raise UsageError(f"{images.root} has {kind} to a picture. Set Input.multi_label = True.")
    if best_by != "auto" and (best_by in MULTI_LABEL_MEASURES) != several:
        raise UsageError(
            f"Run.best_by = {best_by!r} is not measured with {kind} to a picture. Set it to 'auto'."
        )
    if teacher and teacher.config.input.multi_label != several:
        raise UsageError(
            f"Recipe.teacher was not trained with {kind} to a picture, so its probabilities mean "
            "something else. Fine-tune the teacher on this data first, and name that run."
        )
    if several and callable(recipe.loss) and isinstance(recipe.class_weights, Mapping):
        raise UsageError(
            "With several labels to a picture, Recipe.class_weights cannot reach into a loss of "
            "your own. Weigh the labels in that loss, and set Recipe.class_weights = None."
        )


def _class_weights(recipe: Recipe, images: ImageSet) -> tuple[float, ...]:
    """How much each class counts in the loss, in label order. It is empty if all count alike."""
    given, classes = recipe.class_weights, images.outputs
    # Binary cross-entropy asks about every label in every picture, so they count alike already.
    if not given or (given == "balanced" and images.multi_label):
        return ()
    if given == "balanced":
        if not (counts := images.per_class.get("train")):
            raise UsageError(
                f"Balanced class weights need each class's count, which {images.root} does not "
                "state. Set Input.scan = True."
            )
        return tuple(sum(counts) / (len(counts) * count) for count in counts)
    spelt = class_matcher(classes)
    for name in given:
        if spelt(name) not in classes:
            hint = suggest(name, classes) or f" The classes are {abridge(classes)}."
            raise UsageError(f"Recipe.class_weights names {name!r}, which is no class.{hint}")
    by_class = {spelt(name): weight for name, weight in given.items()}
    return tuple(by_class.get(name, 1.0) for name in classes)
