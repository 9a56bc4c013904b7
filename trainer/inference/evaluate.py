"""`evaluate`, from start to end. TensorFlow is imported only after the checks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.config import Config, Recipe, operative
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import are_numbers, labels_in
from trainer.datasets.source import Request
from trainer.errors import UsageError
from trainer.inference import score_files
from trainer.models.footprint import count_footprints
from trainer.monitor import Monitor
from trainer.planning.memory import largest_micro_batch
from trainer.planning.plan import BatchLayout, evaluation_label
from trainer.records.pictures import exact_digests
from trainer.records.run import MULTI_LABEL_MEASURES, RunFolder, Scores
from trainer.runs.checkpoints import weights_sha256
from trainer.runs.known_pictures import KnownPictures
from trainer.runs.trained_model import TrainedModel, locate
from trainer.runtime.worker import Worker, start_worker
from trainer.training.job import name_read_faults, open_data

_STEPS_PER_LOOP = 4
_WITH_TRAINED = "The score includes any images that the model has trained on, so it is no accuracy."


def evaluate(config: Config, monitor: Monitor) -> dict[str, Any]:
    with start_worker(config.runtime, monitor) as worker:
        trained = locate(config)
        config = trained.config
        if worker.is_chief:
            score_files.check_destinations(config)
        _check_flags(config)
        worker.join()  # Staging the data may take longer than the others wait to be joined.
        images = open_validation(trained, worker)
        trained = trained.named_after(images.outputs)
        outputs = []
        if config.run.subset_outputs:
            outputs = labels_in(trained.classes, images.classes, images.numbered)
            if len(outputs) == len(trained.classes):
                raise UsageError(
                    f"{images.root} has all the model's classes, so it is no subset. Leave out "
                    "--subset_outputs, or name data that lists only its own classes."
                )
        images = images.for_model(trained.classes)
        worker.enter_context(name_read_faults(images, worker.abort))
        count = {"images": images.splits["validation"].images}
        remedy = "Give all the same configuration and data."
        worker.peers.require_same(operative.shared_settings(config) | count, remedy)
        return _score(trained, images, outputs, worker)


def _check_flags(config: Config) -> None:
    run = config.run
    flags = {
        "--confusion": run.confusion_file,
        "--subset_outputs": run.subset_outputs,
    }
    for flag, is_given in flags.items():
        if is_given and config.input.multi_label:
            raise UsageError(
                f"{flag} is for classes that compete, and this model gives several labels to a "
                "picture. Leave it out; --per_class has each label's scores."
            )


def open_validation(trained: TrainedModel, monitor: Monitor) -> ImageSet:
    """Opens the images that the model is to be scored on."""
    config, folder = trained.config, trained.source
    request = Request(
        config.input,
        ("validation",),
        monitor=monitor,
        numbers_only=isinstance(folder, RunFolder) and are_numbers(trained.classes),
        scores_test=config.run.eval_split == "test",
    )
    known = KnownPictures.for_scoring(trained, request)
    images = known.open(open_data(config.runtime), request)
    if images.multi_label and not config.input.multi_label:
        raise UsageError(
            f"{images.root} has several labels to a picture, and the model gives one. Score it on "
            "data with one label to a picture."
        )
    return images


def _score(
    trained: TrainedModel, images: ImageSet, outputs: Sequence[int], worker: Worker
) -> dict[str, Any]:
    """If `outputs` are given, only they compete."""
    from trainer.runtime.devices import open_devices
    from trainer.training.evaluator import Evaluator, MultiLabelPass
    from trainer.training.failures import out_of_memory_explained
    from trainer.training.state import ModelState

    config, split = trained.config, images.splits["validation"]
    devices = open_devices(config, worker.peers)
    tensors, progress = trained.load()
    worker.peers.require_same(
        {"the weights": weights_sha256(tensors)[:12]}, "Give all the same model."
    )
    replicas = devices.choices.replicas
    # No larger than the data needs, and unlike in training it need not divide evenly.
    per_replica = -(-min(config.recipe.batch_size, split.images) // replicas)
    if config.runtime.accumulation_steps != "auto":
        per_replica = -(-per_replica // config.runtime.accumulation_steps)
    size = max(config.input.image_size, config.input.eval_size)
    footprint = count_footprints(config, len(trained.classes), [size])[size]
    at_size = dataclasses.replace(config.input, image_size=size)
    most = largest_micro_batch(footprint, devices, at_size, Recipe())
    layout = BatchLayout(replicas, 1, min(worker.peers.exchange(min(per_replica, most))))
    with out_of_memory_explained(layout):
        state = ModelState(config, devices, len(trained.classes))
        state.write(tensors)
        answers = functools.partial(_answers, trained, images)
        evaluator = Evaluator(
            config, devices, state, split, layout.replica_batch, outputs, images, answers
        )
        scores, plain = evaluator.run(worker, _STEPS_PER_LOOP, worker.stop.check)
        images.check_unchanged()
        if isinstance(main := evaluator.main, MultiLabelPass):
            if worker.peers.is_chief:
                logits = trained.calibration.applied(main.logits)
                _write_label_files(config, images, scores, logits, main.truth, main.yes)
        elif score_files.destinations(config):
            own = main.per_image(worker, worker.stop.check, trained.calibration.scale)
            parts = worker.peers.exchange(own)
            if worker.peers.is_chief:
                predictions = [score_files.Prediction(*row) for part in parts for row in part]
                _write_files(config, images, predictions)
    subset = outputs and f"over the outputs of its {len(outputs):,} classes alone"
    return {
        "top_1": scores.top_1,
        "top_5": scores.top_5,
        **{key: value and list(value) for key, value in scores.intervals.items()},
        "plain_interval": list(plain.main_interval or ()) if plain else None,
        "loss": scores.loss,
        "eval_images": scores.images,
        "split": config.run.eval_split,
        "evaluation": ", ".join(filter(None, [evaluation_label(config), subset or None])) or None,
        "plain_top_1": plain.top_1 if plain else None,
        "plain_top_5": plain.top_5 if plain else None,
        "step": progress.step if progress else None,
        "mean_class_top_1": scores.mean_class_top_1,
        **scores.model_dump(include={*MULTI_LABEL_MEASURES, "per_label"}),
        "plain_mean_average_precision": plain.mean_average_precision if plain else None,
        "classes": len(outputs or trained.classes),
        "trained_images_left_out": images.trained_images,
        "caveats": images.caveats,
        "notes": images.notes + [_WITH_TRAINED] * config.run.score_training_images,
        "files": score_files.destinations(config),
    }


def _answers(trained: TrainedModel, images: ImageSet, logits: np.ndarray, *_: Any) -> np.ndarray:
    """No picture is scored by a threshold that was fitted on it."""
    cuts, rows = trained.calibration.cuts, images.identities.get("validation")
    if trained.trust and rows is not None:
        cuts = trained.trust.cuts_for(exact_digests(rows), cuts)
    return logits > cuts


def _write_files(
    config: Config, images: ImageSet, predictions: list[score_files.Prediction]
) -> None:
    from trainer.inference import confusion, mistakes

    run, classes, split = config.run, images.classes, images.splits["validation"]
    if run.per_class_file:
        score_files.write_per_class(run.per_class_file, predictions, classes)
    if run.predictions_file:
        score_files.write_predictions(run.predictions_file, predictions, classes, split)
    if run.confusion_file:
        confusion.write(run.confusion_file, predictions, classes)
    if run.mistakes_file:
        mistakes.write(run.mistakes_file, predictions, classes, split, config.input)


def _write_label_files(
    config: Config,
    images: ImageSet,
    scores: Scores,
    logits: np.ndarray,
    truth: np.ndarray,
    yes: np.ndarray,
) -> None:
    from trainer.inference import mistakes

    run, names, split = config.run, images.outputs, images.splits["validation"]
    if run.per_class_file:
        score_files.write_per_label(run.per_class_file, scores.per_label or {})
    if run.predictions_file:
        score_files.write_label_predictions(run.predictions_file, logits, truth, yes, names, split)
    if run.mistakes_file:
        mistakes.write_for_labels(run.mistakes_file, logits, truth, yes, names, split, config.input)
