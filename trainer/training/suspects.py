"""Ranks the training pictures by how little a head that has not seen them believes their label."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from trainer import storage
from trainer.config import Config
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.labels.label_sets import LabelSet
from trainer.records.run import RunFolder
from trainer.storage import outputs
from trainer.storage.text import path_cell
from trainer.training import sheets
from trainer.trust.calibration import probabilities


@dataclasses.dataclass(frozen=True)
class Suspects:
    """The likeliest mistake comes first."""

    numbers: list[int]
    labels: list[str]
    suggested: list[str]
    scores: list[float]

    @classmethod
    def among(
        cls, rows: np.ndarray, logits: np.ndarray, truth: np.ndarray, names: list[str]
    ) -> Suspects:
        chances = probabilities(logits, truth)
        if truth.ndim == 1:
            scores = 1 - chances[np.arange(len(truth)), truth]
            given, believed = (
                [names[n] for n in one.tolist()] for one in (truth, logits.argmax(1))
            )
        else:
            scores = np.abs(chances - truth).max(1)
            given, believed = (
                [LabelSet.of(itertools.compress(names, marks)) for marks in one]
                for one in (truth, logits > 0)
            )
        order = np.argsort(-scores, kind="stable").tolist()
        words = ([one[n] for n in order] for one in (given, believed))
        return cls(rows[order].tolist(), next(words), next(words), scores[order].tolist())

    @property
    def doubted(self) -> int:
        """How many the head would label otherwise."""
        return sum(a != b for a, b in zip(self.labels, self.suggested, strict=True))

    def write(self, folder: RunFolder, images: ImageSet, config: Config) -> None:
        split = images.splits["train"]
        files = split.paths if split.loose_files else list(split.file_names())
        rows = list(zip(self.numbers, self.labels, self.suggested, self.scores, strict=True))
        with outputs.table(folder.suspects, ["file", "label", "suggested", "score"]) as write:
            for number, label, suggested, score in rows:
                file = storage.direct(files[number])
                write([path_cell(file), label, suggested, round(score, 6)])
        if not config.run.log_images:
            storage.store_for(folder.path).remove(folder.suspects_sheet)
            return
        captions = {
            number: [
                f"label: {readable_name(label)}",
                f"{score:.0%} doubt",
                f"maybe {readable_name(suggested)}" * (suggested != label),
            ]
            for number, label, suggested, score in rows[: sheets.SHOWN]
        }
        title = "The training pictures whose labels are likeliest to be wrong"
        sheets.draw(folder.suspects_sheet, title, captions, split, config.input)
