"""What lies beside a checkpoint to calibrate it. docs/formats.md describes the format."""

from __future__ import annotations

import numpy as np

from trainer.records.document import Document
from trainer.records.pictures import unpacked
from trainer.records.run import Reliability


class Trust(Document):
    REMEDY = "Restore it from a copy, or remove it to use the checkpoint uncalibrated."

    scale: float
    shifts: list[float]
    """Calibrated logits are the checkpoint's, times the scale, plus these."""
    thresholds: list[float]
    centres: str
    least_cosine: float
    """A picture is unfamiliar below this cosine to the nearest of the centres."""
    reliability: Reliability
    fitted_on: str = ""
    folds: list[int] = []
    fold_cuts: list[list[float]] = []
    """The pictures that the thresholds were fitted on are scored by those of the other folds."""

    def cuts_for(self, digests: np.ndarray, others: np.ndarray) -> np.ndarray:
        """For each picture, the logits above which its labels count as a yes."""
        folds = dict(zip(unpacked(self.fitted_on, "<u8").tolist(), self.folds, strict=True))
        return np.array([*self.fold_cuts, others])[[folds.get(one, -1) for one in digests.tolist()]]
