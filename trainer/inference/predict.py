"""`predict`: the likeliest classes of image files."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Config
from trainer.datasets import listing
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.samples import Fault
from trainer.errors import UsageError
from trainer.inference import heat_maps, prediction_table
from trainer.monitor import Monitor
from trainer.planning.plan import evaluation_label
from trainer.runs import trained_model
from trainer.runtime import machine, process
from trainer.storage import outputs
from trainer.version import VERSION

_BATCH = 32


def predict(
    config: Config, paths: Sequence[str], top: int, monitor: Monitor, listed: bool = True
) -> dict[str, Any]:
    """An image that cannot be read is named among the `problems`, and the others go on.

    Unless they are `listed`, the predictions keep only their files, and take little memory.
    """
    if top < 1:
        raise UsageError("top must be at least 1.")
    files = [file for path in paths for file in images_at(path)]
    if embeddings_file := config.run.embeddings_file:
        if not embeddings_file.endswith(".npz"):
            raise UsageError(
                "--embeddings writes NumPy's format. Give it a name that ends in .npz."
            )
        embeddings_file = storage.absolute(embeddings_file)
        outputs.check_replaceable(embeddings_file, outputs.EMBEDDINGS)
    csv_file = config.run.csv_file and prediction_table.checked_path(config.run.csv_file)
    maps = heat_maps.HeatMaps(folder, files) if (folder := config.run.heat_maps_dir) else None
    process.leave_tpu_chips_alone()  # A run may be training on them.
    on_gpu = config.runtime.device == "gpu"
    if on_gpu:
        _take_an_idle_gpu()
    trained = trained_model.locate(config, needs_head=bool(csv_file or maps or not embeddings_file))

    import tensorflow as tf

    from trainer.inference.classifier import Classifier
    from trainer.runtime.devices import gpus_or_cpu, hide_gpus

    if on_gpu:
        gpus_or_cpu(config.runtime)  # Says why, if there is none.
    else:
        hide_gpus()
    predictions, problems, embeddings = [], [], []
    options, classes = trained.config.input, trained.classes
    batch = 1 if maps else _BATCH  # A map takes seconds, and the progress should show each.
    with (
        tf.device("GPU:0" if on_gpu else "CPU:0"),
        monitor.task("Predicting", len(files)) as update,
        prediction_table.opened(csv_file, classes, top, options.multi_label) as write_row,
    ):
        classifier = Classifier(trained)
        for start in range(0, len(files), batch):
            update(start, "")
            read = [(file, classifier.read(file)) for file in files[start : start + batch]]
            problems += [one for _, one in read if isinstance(one, Fault)]
            readable = [(file, one) for file, one in read if not isinstance(one, Fault)]
            if not readable:
                continue
            computed = classifier.from_pixels(np.array([one for _, one in readable], np.float32))
            logits = computed["logits"] if classes else tf.zeros([len(readable), 0])
            probabilities = classifier.probabilities(logits).numpy()
            embeddings += [computed["embeddings"].numpy()] if embeddings_file else []
            for (file, pixels), row in zip(readable, probabilities, strict=True):
                prediction = _prediction(file, row, classes, top, options.multi_label)
                predictions.append(prediction if listed else {"file": file})
                write_row(prediction, row)
                if maps:
                    shown = prediction.get("labels") or [prediction["top"][0]["class"]]
                    places = [classes.index(name) for name in shown]
                    grids = heat_maps.occlusion(classifier.logits, pixels, places, options)
                    prediction["heat_maps"] = maps.write(file, shown, grids, options)
    if embeddings_file and embeddings:
        named = np.array([prediction["file"] for prediction in predictions])
        archive, vectors = io.BytesIO(), np.concatenate(embeddings)
        np.savez(archive, written_by_resnet_trainer=VERSION, embeddings=vectors, files=named)
        storage.store_for(embeddings_file).write(embeddings_file, archive.getvalue())
    return {
        "predictions": predictions,
        "problems": problems,
        "evaluation": evaluation_label(trained.config),
        "embeddings": embeddings_file if embeddings else None,
        "csv": csv_file,
        "heat_maps": maps.folder if maps and predictions else None,
    }


def _prediction(
    file: str, probabilities: np.ndarray, classes: list[str], top: int, several: bool
) -> dict[str, Any]:
    """With several labels to a picture, `top` hides none that is likelier than not."""
    order = (-probabilities).argsort(kind="stable").tolist()
    labels = [classes[i] for i in order if probabilities[i] > 0.5]
    guesses = [
        {
            "class": classes[i],
            "name": readable_name(classes[i]),
            "probability": float(probabilities[i]),
        }
        for i in order[: max(top, len(labels))]
    ]
    return {"file": file, "top": guesses} | ({"labels": labels} if several else {})


def _take_an_idle_gpu() -> None:
    if idle := machine.idle_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = idle[0]
    elif machine.gpu_ids():
        raise UsageError(
            "Every GPU is in use, perhaps by a run. Remove Runtime.device = 'gpu' to predict on "
            "the CPU, or wait for the run to end."
        )


def images_at(path: str) -> list[str]:
    absolute = storage.absolute(path)
    store = storage.store_for(absolute)
    if store.is_dir(absolute):
        if names := sorted(filter(listing.is_image, listing.walk(absolute))):
            return [storage.join(path, name) for name in names]
        raise UsageError(f"There is no image in or below {path}. Name image files or their folder.")
    if not store.exists(absolute):
        raise UsageError(f"There is no file or folder {path}. Check the path.")
    return [path]
