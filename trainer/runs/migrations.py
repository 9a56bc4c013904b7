"""Lets a run from an earlier release go on as it began: its settings and its checkpoints."""

from __future__ import annotations

import re
from collections.abc import Mapping

from trainer.config import Config, Layer, operative
from trainer.config.migrations import BEFORE_THEY_EXISTED, upgraded
from trainer.config.resolution import Brought, load, resolve
from trainer.config.settings import USER
from trainer.datasets.image_set import READING_VERSION
from trainer.records.run import (
    Credit,
    Progress,
    RunDescription,
    RunFolder,
    TrainedAs,
)
from trainer.runs.checkpoints import Checkpoints
from trainer.storage.shipped import GIN_DIR

# An earlier release did not mark the notes that bear on a score.
_OF_A_SCORE = re.compile(r"\bscore\b|validation images|groups")
# The first finetune.gin is more like the recipes for ImageNet than like today's.
_FIRST_FINETUNE = {
    "Recipe.optimizer": "sgd",
    "Recipe.weight_decay": 1e-4,
    "Recipe.head_rate_factor": 1,
    "Recipe.class_weights": None,
    "Recipe.scale_learning_rate": True,
}


def read_description(folder: RunFolder) -> RunDescription | None:
    """The folder's run.json, with a value for every field and setting that has been added since."""
    run = RunDescription.read_if_present(folder.description)
    if run is None:
        return None
    settings = operative.to_json(Config()) | upgraded(run.settings)
    bound = (key for key, source in (run.sources or {}).items() if source == USER)
    replaced = {key: run.settings[key] for key in bound if run.settings[key] != settings[key]}
    named = {"weights": settings["Model.weights"], "teacher": settings["Recipe.teacher"]}
    credits = [Credit.of(source, role=role) for role, source in named.items() if source]
    if run.data.reading_version < READING_VERSION:
        about_scores = filter(_OF_A_SCORE.search, run.data.notes)
        run.data.caveats = [f"{note.partition(': ')[0].rstrip('.')}." for note in about_scores]
    added = {"settings": settings, "ignored": run.ignored | replaced}
    return run.model_copy(update=added | ({"credits": credits} if run.credits is None else {}))


def sources(stored: RunDescription, given: Config, brought: Brought) -> Mapping[str, str]:
    """A run that did not store its gin files began with these, unless others fit far better."""
    if stored.sources is not None:
        return stored.sources
    today = resolve(given.given, brought)
    shipped = {key: source for key, source in today.sources.items() if source != USER}
    ignored = {*BEFORE_THEY_EXISTED, *brought.weights, *(today.sources.keys() - shipped.keys())}

    def differences(candidate: Config) -> int:
        settings = operative.result_settings(operative.to_json(candidate))
        return sum(settings[key] != stored.settings[key] for key in settings.keys() - ignored)

    # --weights did not always bring finetune.gin.
    own = [today, resolve([*given.given, Layer({"Recipe.fine_tuning": False})], brought)]
    own += [today.updated(_FIRST_FINETUNE)] * ("finetune.gin" in shipped.values())
    recipes = [load([f], ()) for f in (GIN_DIR / "finetune.gin", *GIN_DIR.glob("recipes/*.gin"))]
    return shipped if min(map(differences, own)) <= 2 * min(map(differences, recipes)) else {}


def with_settings(progress: Progress, folder: RunFolder, run: RunDescription) -> Progress:
    """A checkpoint without settings has the run's, unless that has other classes by now."""
    if (own := progress.trained_as) and own.data.notes == run.data.notes:
        own.data.caveats = run.data.caveats
    if progress.trained_as or progress.classes_version != run.classes_version:
        return progress
    settings = operative.result_settings(run.settings)
    if not Checkpoints(folder.checkpoints).has_average(progress.step):
        settings["Recipe.ema_decay"] = 0
    return progress.model_copy(update={"trained_as": TrainedAs(settings=settings, data=run.data)})


def give_checkpoints_their_settings(folder: RunFolder, run: RunDescription) -> None:
    """Old checkpoints rely on the settings in run.json, which a launch is about to replace."""
    checkpoints = Checkpoints(folder.checkpoints)
    for progress in checkpoints.sound_progress():
        if (migrated := with_settings(progress, folder, run)) is not progress:
            checkpoints.write_progress(migrated)
