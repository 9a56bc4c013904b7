"""Gathers what training starts from: the weights, the stored run, and the settings that follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainer import storage
from trainer.config import Config, Role, keys
from trainer.config.resolution import Brought, resolve
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.models.pretrained import Pretrained
from trainer.records.run import RunDescription, RunFolder
from trainer.runs import migrations, stored_code
from trainer.runs.bill import stored_summary
from trainer.runs.teacher import Teacher, find_teacher
from trainer.runs.trained_model import is_run, locate


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    given: Config
    brought: Brought
    config: Config
    """The settings as far as they are known yet."""
    pretrained: Pretrained | None = None
    teacher: Teacher | None = None
    """It is here if the settings depend on it."""

    @classmethod
    def of(cls, given: Config, machine: Mapping[str, Any] | None = None) -> StartingPoint:
        """Reads no weights and no data. `machine` is what the rented machine brings."""
        brought = Brought("time", last_launch=stored_code.last_launch(given), machine=machine or {})
        return cls(given, brought, resolve(given.given, brought))

    def with_weights(
        self, stored: RunDescription | None = None, trains: bool = True
    ) -> StartingPoint:
        """`stored` is the run in the folder, which reads its weights only until it has saved."""
        config, facts, weights, teacher = self.config, dict[str, Any](), None, None
        source, folder = config.model.weights, RunFolder(config.run.model_dir or "")
        if source == folder.path:
            raise UsageError(
                "--weights and --model_dir name the same run. Choose a new --model_dir, or to "
                "continue the run pass that alone."
            )
        stored = stored if stored and stored.settings["Model.weights"] == source else None
        has_saved = stored and (summary := stored_summary(folder)) and summary.step
        if source and (config.recipe.is_probe or not has_saved):
            weights = _load(config, stored.pinned(source) if stored else source)
        if source and stored:
            own = {key: stored.settings[key] for key in keys(Role.NETWORK | Role.PREPROCESSING)}
            facts = {"weights": own, "source": source}
        elif weights:
            own = weights.brings(self.given, Role.PREPROCESSING)
            if config.model.keep_head:  # It goes on seeing deep samples on its own scale.
                own["Input.sample_range"] = weights.settings.get("Input.sample_range", "auto")
            teacher = find_teacher(config)
            size = teacher.config.input.image_size if teacher else None
            facts = {"weights": own, "source": source, "teacher_size": size}
        train_images = stored.data.train_images if stored else None
        brought = dataclasses.replace(self.brought, train_images=train_images, **facts)
        if stored:
            sources = migrations.sources(stored, self.given, brought)
            facts = {
                "stored": stored.settings,
                "stored_sources": sources,
                "ignored": stored.ignored,
            }
        brought = dataclasses.replace(brought, use="train" if trains else "time", **facts)
        config = resolve(self.given.given, brought)
        weights = weights.at_image_size(config) if weights else None
        return StartingPoint(self.given, brought, config, weights, teacher)

    def with_data(self, settings: Mapping[str, Any], train_images: int) -> Config:
        """The final settings, with those that the data brings."""
        return resolve(
            self.given.given,
            dataclasses.replace(self.brought, data=settings, train_images=train_images),
        )


def for_timing(given: Config, machine: Mapping[str, Any] | None = None) -> Config:
    """The settings of a new run, for a command that only times or estimates it."""
    brought = Brought("time", machine=machine or {})
    start = StartingPoint(given, brought, resolve(given.given, brought))
    return start.with_weights(trains=False).config


def _load(config: Config, source: str) -> Pretrained:
    if not is_run(source):
        weights = pretrained.load(source, new_head=not config.model.keep_head)
        if config.model.keep_head:
            weights.require_head()
        return weights
    source = storage.absolute(source)
    if RunDescription.read(RunFolder(source).description).settings.get("Model.builder"):
        raise UsageError(
            f"The run in {source} has a model of Model.builder, whose head cannot be replaced "
            "here. In a new builder, start from trainer.load_model."
        )
    run = {"Run.model_dir": source, "Run.checkpoint": config.run.checkpoint}
    trained = locate(Config().updated(run))
    name, settings = trained.config.model.name, trained.config.settings()
    variables, _ = trained.final_weights()
    return Pretrained(source, name, variables, trained.classes, True, settings, trained.credits)
