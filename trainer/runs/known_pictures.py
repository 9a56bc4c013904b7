"""What runs know of their pictures, and the opening of data in the light of that."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np

from trainer import storage
from trainer.config import Config
from trainer.datasets import separation
from trainer.datasets.image_set import ImageSet
from trainer.datasets.source import Request
from trainer.errors import UsageError, abridge
from trainer.models.pretrained import Pretrained
from trainer.records.pictures import (
    NO_ROWS,
    SPLIT_CODES,
    PictureRecord,
    distinct,
    exact_digests,
    packed,
    unpacked,
)
from trainer.records.run import Credit, DataDescription, RunFolder
from trainer.runs import migrations, picture_migration, recorded_data
from trainer.runs.bill import stored_summary
from trainer.runs.trained_model import TrainedModel, is_run

_IMAGENET_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class KnownPictures:
    own: PictureRecord | None = None
    """The table of the run whose own data is to be opened."""
    own_data: DataDescription | None = None
    others: np.ndarray = dataclasses.field(default_factory=lambda: NO_ROWS)
    """What the runs behind the weights and the teacher add to that."""
    unknown: tuple[str, ...] = ()
    lost: tuple[RunFolder, ...] = ()
    """The runs of an earlier release that held pictures out, and can no longer tell which."""

    @classmethod
    def for_training(cls, config: Config, request: Request, run: RunFolder | None) -> KnownPictures:
        """What a teacher has trained on reaches its student, so that cannot be scored either."""
        models = [config.recipe.teacher] if run else [config.model.weights, config.recipe.teacher]
        return cls._of(request, run, list(filter(None, models)))

    @classmethod
    def for_scoring(cls, trained: TrainedModel, request: Request) -> KnownPictures:
        config, source = trained.config, trained.source
        if config.run.score_training_images and not config.input.holdout_fraction:
            return cls()
        if not isinstance(source, RunFolder):
            return cls._of(request, None, [source.source])
        if not trained.own_data or request.scores_test:
            return cls._of(request, None, [source.path])
        known = cls._of(request, source, [])
        with contextlib.suppress(OSError):  # The folder may be for reading only.
            known.keep_migration(source)
        return known

    @classmethod
    def _of(cls, request: Request, run: RunFolder | None, models: list[str]) -> KnownPictures:
        folders = [*filter(None, [run]), *(RunFolder(one) for one in models if is_run(one))]
        records = {one: picture_migration.read_record(one, request, one is run) for one in folders}
        unknown = [Credit.of(one).name for one in models if not is_run(one)]
        for folder, record in records.items():
            has_none = folder is not run and not (len(record.rows) or record.unknown)
            unknown += [Credit.of(folder.path).name] if has_none else record.unknown
        own, stored = (records[run], migrations.read_description(run)) if run else (None, None)
        others = distinct((one.rows for one in records.values()), own.rows if own else NO_ROWS)
        lost = tuple(f for f, one in records.items() if one.unknown and not len(one.rows))
        return cls(
            own, stored.data if stored else None, others, tuple(dict.fromkeys(unknown)), lost
        )

    def keep_migration(self, folder: RunFolder) -> None:
        """Stores the table that an earlier release's run has just been given."""
        if self.own and self.own.fingerprint and not picture_migration.is_current(folder):
            self.own.write(folder.pictures)

    def added_to(self, request: Request) -> Request:
        rows = np.concatenate([self.own.rows if self.own else NO_ROWS, self.others])
        request = dataclasses.replace(request, earlier=rows)
        if self.own and self.own_data and not len(self.others):
            return recorded_data.by_table_if_unchanged(request, self.own, self.own_data)
        return request

    def open(self, open_data: Callable[[Request], ImageSet], request: Request) -> ImageSet:
        images = open_data(self.added_to(request))
        for folder in self.lost:
            picture_migration.refuse_if_of_these_classes(folder, images.outputs)
        if self.unknown and not images.is_official_imagenet:
            images.add_caveat(
                f"It is not known which pictures trained {abridge(self.unknown)}. If these were "
                "among them, the score is too high"
            )
        if self.own and "train" in images.splits:
            _restore_order(images, unpacked(self.own.own))
        elif self.own and _validation_has_changed(images, self.own):
            images.add_caveat("The validation pictures or their labels have changed since the run")
        return images

    def has_other_groups(self, images: ImageSet) -> bool:
        now = np.concatenate([NO_ROWS, *images.identities.values()])
        return not np.array_equal(now["group"], unpacked(self.own.own if self.own else "")["group"])

    def with_data(self, images: ImageSet) -> PictureRecord:
        """The table of a run on this data."""
        own = np.concatenate([NO_ROWS, *images.identities.values()])
        fingerprint = images.fingerprint()
        return PictureRecord(
            own=packed(own),
            classes=images.classes,
            earlier=packed(distinct([self.own.rows if self.own else NO_ROWS, self.others], own)),
            unknown=list(self.unknown),
            fingerprint=fingerprint,
            validation_fingerprint=images.fingerprint("validation"),
            files=self.own.files if self.own and self.own.fingerprint == fingerprint else "",
        )


def backbone_has_seen(pretrained: Pretrained, request: Request, images: ImageSet) -> bool:
    """Whether the first weights have trained on these pictures, as far as can be told."""
    if not is_run(pretrained.source):  # A head for the user's own classes must have come from them.
        own = set(pretrained.trained_for)
        return len(own) < _IMAGENET_CLASSES and not own.isdisjoint(images.outputs)
    folder = RunFolder(pretrained.source)
    record, summary = picture_migration.read_record(folder, request, False), stored_summary(folder)
    was_frozen = summary and summary.cross_validation
    return separation.has_trained_on(
        unpacked(record.earlier) if was_frozen else record.rows, images
    )


def request_of_training(config: Config, request: Request) -> Request:
    """The request as `train` would make it, given the run, weights and teacher that are named."""
    weights, path = config.model.weights, config.run.model_dir
    if weights and "/" in Credit.of(weights).name:
        weights = None  # Nothing is known of the pictures behind a Hugging Face model.
    if weights and not (path and is_run(path)) and not storage.store_for(weights).exists(weights):
        raise UsageError(f"There is no file or run {weights}. Correct --weights.")
    run = RunFolder(path) if path and is_run(path) else None
    return KnownPictures.for_training(config, request, run).added_to(request)


def _restore_order(images: ImageSet, recorded: np.ndarray) -> None:
    """Loose files that have only been renamed or moved come in the order that they had."""
    for name, split in images.splits.items():
        then, now = recorded[recorded["split"] == SPLIT_CODES[name]], images.identities.get(name)
        if split.loose_files and now is not None and len(now) == len(then):
            before, after = (np.lexsort((r["label"], exact_digests(r))) for r in (then, now))
            if np.array_equal(exact_digests(then)[before], exact_digests(now)[after]):
                order = after[np.argsort(before)]
                images.splits[name], images.identities[name] = split.keep(order), now[order]


def _validation_has_changed(images: ImageSet, record: PictureRecord) -> bool:
    def labelled(rows: np.ndarray, classes: list[str]) -> set[tuple[int, str | None]]:
        pairs = zip(exact_digests(rows).tolist(), rows["label"].tolist(), strict=True)
        return {(digest, classes[label] if label >= 0 else None) for digest, label in pairs}

    own = unpacked(record.own)
    then, now = own[own["split"] == SPLIT_CODES["validation"]], images.identities.get("validation")
    if now is None or not len(then):
        return False
    before, today = labelled(then, record.classes), labelled(now, images.classes)
    # Those that the score has left out, as copies of training pictures, are still there.
    return bool(today - before) or len(before - today) > images.trained_images
