"""What a run on pretrained weights does before its first step and after its last.

Before, it fits a head on the frozen features, which also shows suspect labels. After, it
calibrates the model and learns what is familiar. All workers find features, and the chief fits.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable

import numpy as np

from trainer import storage
from trainer.datasets import separation
from trainer.models.factory import find_head
from trainer.planning.plan import evaluation_label
from trainer.records.pictures import exact_digests, packed, unpacked
from trainer.records.run import Scores
from trainer.records.trust import Trust
from trainer.runs.checkpoints import weights_sha256
from trainer.runs.run import Run
from trainer.runtime.devices import Devices
from trainer.runtime.worker import Worker
from trainer.training import variables
from trainer.training.features import Features
from trainer.training.job import Job
from trainer.training.state import TrainState
from trainer.training.suspects import Suspects
from trainer.trust import calibration, familiarity, head, scores
from trainer.trust.calibration import Calibration
from trainer.trust.head import Head

log = logging.getLogger(__name__)

_MOST_FOR_CENTRES = 2000


class Assessment:
    def __init__(
        self, job: Job, run: Run, worker: Worker, devices: Devices, state: TrainState
    ) -> None:
        self._job, self._run, self._worker, self._state = job, run, worker, state
        self._images, self._config = job.images, job.config
        batch = run.plan.layout.replica_batch
        self._features = Features(job.config, job.images, devices, worker, batch)
        self._suspects: Suspects | None = None
        self._earlier_list_is_stale = run.stored and (
            job.config.recipe.is_probe or run.stored.data.fingerprint != run.plan.data.fingerprint
        )

    def before_training(self) -> None:
        """Finds suspect labels, and gives the network the fitted head if the recipe says so."""
        self._frozen = self._frozen_features("train", self._readable)
        found = self._worker.peers.ask_chief(self._fit_on_the_chief)
        if self._config.recipe.fit_head:
            for model in dict.fromkeys([self._state.model, self._state.final_model]):
                for variable, text in zip(find_head(model).weights, found, strict=True):
                    value = unpacked(text, "<f4").reshape(variable.shape)
                    variables.from_host(self._state.strategy, variable, value)

    def _fit_on_the_chief(self) -> list[str]:
        rows, names, given = self._readable, self._images.outputs, self._job.class_weights
        labels, truth = self._labels("train", rows)
        by_output = np.array(given or np.ones(len(names)), np.float32)
        weights = by_output[truth] if truth.ndim == 1 else np.ones(len(rows), np.float32)
        if truth.ndim == 2 and given:  # A picture counts as much as its weightiest label.
            weights = np.where(truth.any(1), (truth * by_output).max(1), 1)
        units = separation.units_of(self._images, "train")[rows]
        examples = head.Examples(self._frozen, labels, truth, units, len(names), weights)
        self._fit = fit = head.fit(examples, self._worker)
        if fit.pictures < len(rows):
            log.info("To bound its memory, the head is fitted on %d of the pictures.", fit.pictures)
        if fit.out_of_fold is None:
            log.info("The classes are too small for folds, so the head's penalty is fixed.")
        elif self._job.backbone_has_seen:
            log.info("The weights have trained on these pictures, so folds cannot judge them.")
        else:
            if alone := len(rows) - int(fit.is_judged.sum()):
                log.info("Folds cannot judge the %d pictures whose class is in one only.", alone)
            rows, logits, truth, units = (
                one[fit.is_judged] for one in (rows, fit.out_of_fold, truth, units)
            )
            self._suspects = Suspects.among(rows, logits, truth, names)
            self._run.progress.suspect_labels = self._suspects.doubted
            if self._config.recipe.is_probe:
                self._run.progress.cross_validation = self._scores(logits, truth, units)
        return [packed(one.astype("<f4")) for one in fit.head]

    def write_suspects(self) -> None:
        if self._suspects:
            self._suspects.write(self._run.folder, self._images, self._config)
        elif self._earlier_list_is_stale:
            self._run.progress.suspect_labels, folder = None, self._run.folder
            for path in (folder.suspects, folder.suspects_sheet) if self._worker.is_chief else ():
                storage.store_for(path).remove(path)

    def of_probe(self) -> tuple[Scores, Scores | None, Trust | None]:
        """Its scores, any plain ones, and on the chief its record."""
        every = np.arange(self._images.splits["validation"].images)
        views = [self._frozen_features("validation", every)]
        if evaluation_label(self._config):
            views.append(self._frozen_features("validation", every, is_plain=True))
        truth, units = self._labels("validation", every)[1], self._validation_units

        def scored() -> list[dict]:
            cuts = self._of_the_fit.cuts if self._was_calibrated_by_folds else None
            logits = map(self._fit.head.logits, views)
            return [self._scores(one, truth, units, cuts).to_json() for one in logits]

        main, *plain = (Scores(**one) for one in self._worker.peers.ask_chief(scored))
        trust = None
        if self._worker.is_chief:
            found = self._fit.head.logits(views[0]), self._frozen[self._for_centres], views[0]
            is_fair = self._was_calibrated_by_folds
            trust = self._record(self._of_the_fit, *found) if is_fair else self._calibrate(*found)
        return main, plain[0] if plain else None, trust

    @property
    def _was_calibrated_by_folds(self) -> bool:
        return self._run.progress.cross_validation is not None

    @property
    def _of_the_fit(self) -> Calibration:
        return Calibration.none(len(self._images.outputs))._replace(thresholds=self._fit.thresholds)

    def of_trained(self, between_loops: Callable[[], None]) -> Trust | None:
        """For the weights that the state has now, which have seen every training picture."""
        model, every = self._state.final_model, np.arange(len(self._validation_units))
        train = self._features.of("train", self._readable[self._for_centres], model, between_loops)
        held = self._features.of("validation", every, model, between_loops)
        if not self._worker.is_chief:
            return None
        logits = Head(*map(self._state.value, find_head(model).weights)).logits(held)
        return self._calibrate(logits, train, held)

    def _calibrate(self, logits: np.ndarray, train: np.ndarray, held: np.ndarray) -> Trust:
        """Calibrates on the validation pictures, and judges each by the other folds."""
        truth = self._labels("validation", np.arange(len(held)))[1]
        folds = calibration.folds_of(self._validation_units)
        by_fold, fairly = calibration.cross_fitted(logits, truth, folds), np.empty_like(logits)
        for fold, one in enumerate(by_fold):
            fairly[folds == fold] = one.applied(logits[folds == fold])
        trust = self._record(calibration.fit(logits, truth), fairly, train, held)
        if self._images.multi_label and "validation" in self._images.identities:
            trust.fitted_on = packed(exact_digests(self._images.identities["validation"]))
            trust.folds, trust.fold_cuts = folds.tolist(), [one.cuts.tolist() for one in by_fold]
        return trust

    def _record(
        self, found: Calibration, logits: np.ndarray, train: np.ndarray, held: np.ndarray
    ) -> Trust:
        """`logits` are of the validation pictures, each calibrated without itself."""
        members = self._labels("train", self._readable[self._for_centres])[1]
        if members.ndim == 1:
            members = members[:, None] == np.arange(len(self._images.outputs))
        was_trained = self._job.backbone_has_seen or not self._config.recipe.is_probe
        centres, least = familiarity.fit(np.asarray(train), members, np.asarray(held), was_trained)
        truth = self._labels("validation", np.arange(len(held)))[1]
        return Trust(
            scale=found.scale,
            shifts=found.shifts.tolist(),
            thresholds=found.thresholds.tolist(),
            centres=packed(centres.astype("<f4")),
            least_cosine=least,
            reliability=calibration.reliability(logits, truth),
        )

    def _scores(
        self,
        logits: np.ndarray,
        truth: np.ndarray,
        units: np.ndarray,
        cuts: np.ndarray | None = None,
    ) -> Scores:
        if truth.ndim == 1:
            return scores.of_logits(logits, truth, units)
        yes = (
            calibration.cross_fitted_answers(logits, truth, units)
            if cuts is None
            else logits > cuts
        )
        return scores.of_labels(logits, truth, self._images.outputs, yes, units)

    def _frozen_features(self, name: str, rows: np.ndarray, is_plain: bool = False) -> np.ndarray:
        options = self._config.input
        if is_plain:
            options = dataclasses.replace(options, eval_image_size=None, eval_flip=False)
        check, model = self._worker.stop.check, self._state.model
        return self._features.of(name, rows, model, check, self._backbone_sha256, options)

    @functools.cached_property
    def _backbone_sha256(self) -> str:
        assert self._job.pretrained
        own = self._job.pretrained.variables.items()
        return weights_sha256({f"model/{k}": v for k, v in own if not k.startswith("fc/")})

    @functools.cached_property
    def _readable(self) -> np.ndarray:
        """The numbers of the training pictures, without those that --skip_damaged passes over."""
        rows, count = self._images.identities.get("train"), self._images.splits["train"].images
        skips = self._config.input.skip_damaged and not self._images.manifest
        return np.flatnonzero(rows["pixels"]) if skips and rows is not None else np.arange(count)

    @functools.cached_property
    def _for_centres(self) -> np.ndarray:
        labels = self._labels("train", self._readable)[0]
        return head.spread_over_classes(
            labels, max(_MOST_FOR_CENTRES, 5 * len(self._images.outputs))
        )

    @functools.cached_property
    def _validation_units(self) -> np.ndarray:
        return separation.units_of(self._images, "validation")

    def _labels(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each picture's class, and what is true of it: that again, or a mark for each label."""
        labels = np.array(self._images.splits[name].labels_at(rows))
        if not self._images.multi_label:
            return labels, labels
        return labels, scores.multi_hot(self._images.label_sets, len(self._images.outputs))[labels]
