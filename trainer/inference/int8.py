"""`export --int8`: quantises a written model, and keeps it only if it scores nearly as well."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import Input
from trainer.datasets import separation
from trainer.datasets.samples import Fault
from trainer.datasets.split import Split
from trainer.errors import Stopped, UsageError
from trainer.inference.int8_data import Int8Data
from trainer.inference.network import Network
from trainer.inference.quantisers import QUANTISERS, STATIC, Quantiser
from trainer.monitor import Monitor, counted, format_bytes
from trainer.pipeline import batches, diagnosis
from trainer.pipeline.iterators import iterate
from trainer.records.run import MEASURES, Scores
from trainer.training.failures import input_errors_named
from trainer.trust.scores import multi_hot, of_labels, of_logits

log = logging.getLogger(__name__)

_MOST_CALIBRATED, _MOST_SCORED = 200, 2000
_AIM, _LIMIT = 0.01, 0.03
"""The loss of score within which no other scheme is tried, and beyond which a file is refused."""
_FEW = 10
"""With fewer pictures than this, not even one may tip over."""


class Int8Export:
    def __init__(self, network: Network, options: Input, data: Int8Data, monitor: Monitor) -> None:
        self._network, self._data, self._monitor = network, data, monitor
        self._measure = "mean_average_precision" if options.multi_label else "top_1"
        if isinstance(data.calibration, Split):
            self._calibration, _ = _sample(data.calibration, _MOST_CALIBRATED, options)
        else:
            files = np.array(data.calibration)[_spread(len(data.calibration), _MOST_CALIBRATED)]
            read = list(map(network.read, files.tolist()))
            if fault := next((one for one in read if isinstance(one, Fault)), None):
                raise UsageError(f"{fault} Remove it or replace it.")
            self._calibration = np.array(read)
        scored = data.scored.splits["validation"]
        self._pixels, self._labels = _sample(scored, _MOST_SCORED, options)
        self._units = separation.units_of(data.scored, "validation")[_chosen(scored, _MOST_SCORED)]
        logits = self._logits("float32", lambda pixels: network.from_pixels(pixels)["logits"])
        self._float_scores = self._score(logits)

    def write(self, kind: str, original: Path) -> dict[str, Any]:
        """Writes the first scheme that is within the aim, or else the best, beside `original`."""
        quantiser, before = QUANTISERS[kind], self._float_scores
        tried, failures = self._try_schemes(quantiser, original)
        if not tried:
            raise UsageError(
                f"{quantiser.runtime} cannot run this model in int8 ({[*failures.values()][-1]}). "
                "Leave out --int8, or try the other format."
            )
        scheme = min(tried, key=lambda scheme: self._lost(tried[scheme][0]))
        measure = self._measure
        (after, content), count = tried.pop(scheme), len(self._labels)
        scores = (
            f"{MEASURES[measure]} {after.shown(measure)} in {quantiser.runtime}, against "
            f"{before.shown(measure)} in float32, on {counted(count, 'validation image')}"
        )
        # Among few pictures, a single one that tips over is worth more than the limit.
        if self._lost(after) > max(_LIMIT, 1.01 / count if count >= _FEW else 0):
            raise UsageError(
                f"In int8, {original.name} has {scores}, so nothing was exported. Leave out "
                "--int8, try the other format, or calibrate on pictures that are more like those "
                "with --data_dir."
            )
        path, float_bytes = original.with_suffix(f".int8{original.suffix}"), original.stat().st_size
        path.write_bytes(content)
        images = counted(len(self._calibration), f"{self._data.calibrated_on} image")
        sentences = [
            f"{format_bytes(len(content))}, {len(content) / float_bytes:.0%} of {original.name}; "
            f"{scores}.",
            f"It has {scheme}{f', calibrated on {images}' * (scheme == STATIC)}.",
            *(f"With {one} it scored {own.shown(measure)}." for one, (own, _) in tried.items()),
            *(f"With {other} it did not run." for other in failures),
            *["It has lost more than one point."] * (self._lost(after) > _AIM),
        ]
        return {
            "file": path.name,
            "bytes": len(content),
            "float_bytes": float_bytes,
            "scheme": scheme,
            "measure": measure,
            "score": getattr(after, measure),
            "float_score": getattr(before, measure),
            "eval_images": count,
            "summary": " ".join(sentences),
        }

    def _lost(self, scores: Scores) -> float:
        before, after = (getattr(one, self._measure) or 0 for one in (self._float_scores, scores))
        return round(before - after, 9)

    def _try_schemes(
        self, quantiser: Quantiser, original: Path
    ) -> tuple[dict[str, tuple[Scores, bytes]], dict[str, str]]:
        """The score and the file of each scheme that ran, and why each other one did not."""
        tried, failures = {}, {}
        for scheme in quantiser.schemes:
            log.info("Quantising %s: %s.", original.name, scheme)
            try:
                content = quantiser.quantise(self._network, original, scheme, self._calibration)
                logits = self._logits(f"int8 in {quantiser.runtime}", quantiser.load(content))
            except (Stopped, OSError, MemoryError):
                raise
            except Exception as error:  # The runtimes' errors have no base class of their own.
                failures[scheme] = " ".join(str(error).split())[:200]
                log.info("That did not run: %s", failures[scheme])
                continue
            tried[scheme] = self._score(logits), content
            if self._lost(tried[scheme][0]) <= _AIM:
                break
        return tried, failures

    def _logits(self, name: str, run: Callable[[np.ndarray], Any]) -> np.ndarray:
        """One image at a time, as on a device: dynamic ranges would depend on the batch."""
        rows = []
        with self._monitor.task(f"Scoring {name}", len(self._pixels)) as update:
            for done, pixels in enumerate(self._pixels):
                update(done, "")
                rows.append(np.array(run(pixels[None].astype(np.float32))))
        return np.concatenate(rows)

    def _score(self, logits: np.ndarray) -> Scores:
        images = self._data.scored
        if not images.multi_label:
            return of_logits(logits, self._labels, self._units)
        sets = images.label_sets
        truth = multi_hot([sets[label] for label in self._labels], logits.shape[1])
        return of_labels(logits, truth, images.outputs, units=self._units)


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _chosen(split: Split, most: int) -> np.ndarray:
    """Pictures from all over a split, or from the start of one that cannot skip."""
    return np.arange(split.images)[:most] if split.read_in_sequence else _spread(split.images, most)


def _sample(split: Split, most: int, options: Input) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels of the chosen pictures."""
    if split.images > most and not split.read_in_sequence:
        split = split.keep(np.isin(np.arange(split.images), _chosen(split, most)))
    count = min(split.images, most)
    with input_errors_named(lambda: diagnosis.fault_in_validation(split)):
        iterator = iterate(batches.validation_batches(split, range(count), options, 1, True))
        rows = [next(iterator) for _ in range(count)]
    pixels, labels = (np.concatenate([row[key] for row in rows]) for key in ("image", "label"))
    return pixels, labels
