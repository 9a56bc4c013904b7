"""Starts `train` and `evaluate`. All that can be checked without TensorFlow is checked first."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import Any

from trainer import storage
from trainer.config import Config, operative
from trainer.datasets.cache import IndexCache
from trainer.datasets.discovery import open_images
from trainer.datasets.source import Request
from trainer.errors import Stopped, UsageError
from trainer.models import pretrained
from trainer.monitor import Monitor
from trainer.records.run import RunFolder
from trainer.runtime import choices, health, process
from trainer.runtime.cluster import Cluster, read_cluster
from trainer.runtime.peers import Peers
from trainer.runtime.signals import watch_signals
from trainer.storage.lock import FolderLock, held
from trainer.training import breakdown, continuity, delivery, plan, trained_model
from trainer.training.data_access import find_data, read_faults_named
from trainer.training.job import Job
from trainer.training.timeline import Timeline

log = logging.getLogger(__name__)


def train(config: Config, dry_run: bool = False, monitor: Monitor | None = None) -> dict[str, Any]:
    launched_at, monitor = time.monotonic(), monitor or Monitor()
    cluster = _check_runtime(config)
    if config.runtime.num_devices != "auto":
        replicas = config.runtime.num_devices * cluster.size
        plan.check_divides(config.recipe.batch_size, replicas, config.runtime.accumulation_steps)
    config = _with_absolute_paths(config)
    peers = Peers(cluster, config.runtime.worker_timeout_seconds)

    with watch_signals() as stop, contextlib.ExitStack() as stack:
        source = find_data(config.input, config.runtime)
        config, start_from = trained_model.starting_point(config)
        if dry_run:
            images = open_images(source, Request(config.input, monitor=monitor))
            Timeline.of(config.recipe, images.splits["train"].images)
            from trainer.training import session

            return session.dry_run(Job(config, images, peers, stop, monitor, launched_at))

        if config.run.model_dir is None:
            raise UsageError("No run folder was named. Pass --model_dir, or bind Run.model_dir.")
        folder = RunFolder(config.run.model_dir)
        stack.enter_context(peers.joined(monitor.abort))
        stop.when_stuck.append(peers.announce)
        peers.require_same(operative.shared_settings(config), "Give all the same configuration.")
        lock = stack.enter_context(held(folder.path)) if peers.is_chief else FolderLock(folder.path)
        if config.run.shared_folder:
            continuity.check_folder_is_shared(folder, lock.token, peers)
        output_dir = config.run.output_dir if peers.is_chief else None
        for other in (output_dir, config.run.tensorboard_dir) if peers.is_chief else ():
            if other:
                storage.check_writable(storage.join(other, "summary.json"))

        cache = IndexCache(folder.data_index, write_run_copy=peers.is_chief)
        images = open_images(source, Request(config.input, cache=cache, monitor=monitor))
        stack.enter_context(read_faults_named(images, peers, monitor.abort))
        Timeline.of(config.recipe, images.splits["train"].images)
        data = images.describe()
        facts = {f"data {key}": value for key, value in data.to_json().items() if key != "classes"}
        peers.require_same(facts, "Give all the same data set.")
        same_run = continuity.check_same_run(folder, config, data)
        summary = continuity.stored_summary(folder) if same_run else None
        finished = summary.to_json() if summary and summary.status == "completed" else None
        result, signal = peers.exchange(finished)[0], None
        if result:
            log.info("The run in %s has already finished.", folder.path)
        else:
            from trainer.training import session

            job = Job(config, images, peers, stop, monitor, launched_at, start_from)
            result, signal = session.train(job, folder, lock)
        if output_dir and output_dir != folder.path and not signal:
            delivery.deliver(folder, output_dir)
    if signal:
        raise Stopped(signal, result)
    return result


def evaluate(config: Config, monitor: Monitor | None = None) -> dict[str, Any]:
    launched_at, monitor = time.monotonic(), monitor or Monitor()
    cluster = _check_runtime(config)
    peers = Peers(cluster, config.runtime.worker_timeout_seconds)
    with watch_signals() as stop:
        trained = trained_model.locate(_with_absolute_paths(config))
        config = trained.config
        if peers.is_chief:
            breakdown.check_destinations(config.run)
        request = Request(config.input, ("validation",), monitor=monitor)
        images = open_images(find_data(config.input, config.runtime), request)
        trained = trained.named_after(images.classes)
        images = images.for_model(trained.classes)
        with peers.joined(monitor.abort), read_faults_named(images, peers, monitor.abort):
            facts = {
                **operative.shared_settings(config),
                "images": images.splits["validation"].images,
            }
            peers.require_same(facts, "Give all the same configuration and data.")
            from trainer.training import session

            return session.evaluate(Job(config, images, peers, stop, monitor, launched_at), trained)


def _check_runtime(config: Config) -> Cluster:
    process.prepare_process(config.runtime.tpu)
    health.enforce(health.libraries(uses_gpus=config.runtime.device != "cpu"))
    cluster = read_cluster()
    choices.check_cluster(config.runtime, cluster)
    return cluster


def _with_absolute_paths(config: Config) -> Config:
    """So that the operative config works from any folder."""
    settings = config.settings()
    paths = (
        "Input.data_dir",
        "Run.model_dir",
        "Run.output_dir",
        "Run.tensorboard_dir",
        "Run.per_class_file",
        "Run.predictions_file",
    )
    absolute = {key: storage.absolute(settings[key]) for key in paths if settings[key]}
    if config.model.weights:
        absolute["Model.weights"] = pretrained.canonical(config.model.weights)
    return config.updated(absolute)
