"""The frozen model that `Recipe.teacher` names, and what a student needs to know of it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json

from trainer.config import Config, Role, keys
from trainer.datasets.labels.classes import labels_in
from trainer.errors import UsageError
from trainer.models.footprint import Footprint, count_footprint
from trainer.records.run import Credit, RunDescription
from trainer.runs.checkpoints import MODEL, Tensors, weights_sha256
from trainer.runs.trained_model import TrainedModel, locate


@dataclasses.dataclass(frozen=True)
class Teacher:
    trained: TrainedModel
    outputs: tuple[int, ...] = ()
    """The teacher's output for each of the student's classes."""

    @functools.cached_property
    def config(self) -> Config:
        """Its network and preprocessing. Any averaged weights take the place of the others."""
        return self.trained.config.updated({"Recipe.ema_decay": 0, "Recipe.sam_rho": 0})

    @functools.cached_property
    def tensors(self) -> Tensors:
        return {MODEL + name: value for name, value in self.trained.final_weights()[0].items()}

    @functools.cached_property
    def footprint(self) -> Footprint:
        return count_footprint(self.config, len(self.trained.classes))

    @property
    def credits(self) -> list[Credit]:
        return [one.model_copy(update={"role": "teacher"}) for one in self.trained.credits]

    @functools.cached_property
    def sha256(self) -> str:
        """A hash of all that decides what it teaches, wherever its files lie."""
        settings = self.config.settings()
        deciding = ["Input.image_size", "Input.mean", "Input.std", *keys(Role.NETWORK)]
        defaults = Config().settings()  # They are left out, so that a new setting changes no hash.
        own = {key: settings[key] for key in sorted(deciding) if settings[key] != defaults[key]}
        facts = json.dumps([weights_sha256(self.tensors), own, self.outputs])
        return hashlib.sha256(facts.encode()).hexdigest()

    def for_classes(self, classes: list[str], numbered: bool) -> Teacher:
        source = self.trained.source
        if not getattr(source, "has_names", True):
            raise UsageError(
                "Recipe.teacher does not name its classes, so they cannot be matched with the "
                'data\'s. Put a config.json beside it that holds {"label_names": [...]} in output '
                "order."
            )
        try:
            outputs = labels_in(self.trained.classes, classes, numbered)
        except UsageError as error:
            raise UsageError(
                f"Recipe.teacher cannot teach these classes. {error.args[0]} Or fine-tune the "
                "teacher on this data first, and name that run."
            ) from None
        return dataclasses.replace(self, outputs=tuple(outputs))

    def for_timing(self, num_classes: int) -> Teacher:
        """Any outputs will do where nothing is learnt."""
        own = len(self.trained.classes)
        return dataclasses.replace(self, outputs=tuple(n % own for n in range(num_classes)))


def find_teacher(config: Config, stored: RunDescription | None = None) -> Teacher | None:
    name = config.recipe.teacher
    if name is None:
        return None
    if name == config.run.model_dir:
        raise UsageError("Recipe.teacher and --model_dir name the same run. Choose a new folder.")
    name = stored.pinned(name) if stored else name
    settings = {"Model.weights": name, "Run.trust_code": config.run.trust_code}
    try:
        trained = locate(Config().updated(settings | {"Run.checkpoint": config.run.checkpoint}))
    except UsageError as error:
        raise UsageError(f"Recipe.teacher cannot be used. {error}") from None
    return Teacher(trained)
