"""`predict`: the likeliest classes of image files."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Config
from trainer.datasets.samples import Fault
from trainer.errors import UsageError
from trainer.inference import heat_maps, prediction_table
from trainer.inference.classifier import BATCH, Classifier, check_top
from trainer.inference.given_images import images_at
from trainer.monitor import Monitor
from trainer.planning.plan import evaluation_label
from trainer.storage import outputs
from trainer.version import VERSION


def predict(
    config: Config, paths: Sequence[str], top: int, monitor: Monitor, listed: bool = True
) -> dict[str, Any]:
    """An image that cannot be read is named among the `problems`, and the others go on.

    Unless they are `listed`, the predictions keep only their files, and take little memory.
    """
    check_top(top)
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
    classifier = Classifier(config, needs_head=bool(csv_file or maps or not embeddings_file))
    predictions, problems, embeddings = [], list[str](), []
    trained = classifier.trained
    options, classes = trained.config.input, trained.classes
    table = prediction_table.opened(
        csv_file, classes, top, options.multi_label, bool(trained.trust)
    )
    with monitor.task("Predicting", len(files)) as update, table as write_row:
        # A map takes seconds, and the progress should show each.
        for done, answer in enumerate(classifier.answers(files, batch=1 if maps else BATCH)):
            update(done, "")
            if isinstance(answer, Fault):
                problems.append(answer)
                continue
            prediction = classifier.described(answer, top)
            predictions.append(prediction if listed else {"file": prediction["file"]})
            embeddings += [answer.outputs["embeddings"]] if embeddings_file else []
            write_row(prediction, answer.probabilities)
            if maps:
                shown = prediction.get("labels") or [prediction["top"][0]["class"]]
                places = [classes.index(name) for name in shown]
                grids = heat_maps.occlusion(classifier.logits, answer.pixels, places, options)
                prediction["heat_maps"] = maps.write(prediction["file"], shown, grids, options)
    if embeddings_file and embeddings:
        named = np.array([prediction["file"] for prediction in predictions])
        archive, vectors = io.BytesIO(), np.stack(embeddings)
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
