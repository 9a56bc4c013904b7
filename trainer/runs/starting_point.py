"""What `train --weights` starts from: the recipe, the network and its first weights."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from trainer import storage
from trainer.config import Config, Role, keys, loader
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.records.run import RunDescription, RunFolder
from trainer.registry import FAMILIES, NETWORKS, OPTIMIZERS
from trainer.runs import migrations
from trainer.runs.bill import stored_summary
from trainer.runs.trained_model import is_run, locate
from trainer.storage.shipped import GIN_DIR

log = logging.getLogger(__name__)

_DISTILL = f"{GIN_DIR / 'recipes/distill.gin'}, "
_FINETUNE = f"{GIN_DIR / 'finetune.gin'}, "
_OF_ADAMW = ("Recipe.learning_rate", "Recipe.weight_decay")
_TIMES_THE_USUAL_RATE = 10


def with_recipe(config: Config, stored: RunDescription | None = None) -> Config:
    """Lays finetune.gin under the user's settings, unless they name another shipped recipe.

    It goes over distill.gin, whose length and batch are for ImageNet. A family's own rates
    follow in `starting_point`, unless a stored run already tells the family.
    """
    config = _over_finetune_gin(config, stored)
    if stored and stored.settings["Model.weights"] == config.model.weights:
        return _with_defaults(config, _of_family(config, stored.settings["Model.name"]))
    return config


def _of_family(config: Config, network: str) -> dict[str, Any]:
    if not (family := NETWORKS[network].family):
        return {}
    own = FAMILIES[family].fine_tuning
    settings: dict[str, Any] = {"Recipe.epochs": own.epochs, "Recipe.batch_size": own.batch_size}
    if not config.recipe.is_adaptive:
        return settings
    is_default = _is_default(config, "Recipe.learning_rate")
    rate = own.rate if is_default else config.recipe.scaled_rate(config.recipe.learning_rate)
    # A new head needs its rate whatever the backbone's is.
    factor = round(max(own.head_rate / rate, 1), 2) if rate else 1
    return settings | {"Recipe.learning_rate": own.rate, "Recipe.head_rate_factor": factor}


def _is_default(config: Config, key: str) -> bool:
    return config.origins.get(key, "").startswith(_FINETUNE)


def _with_defaults(config: Config, settings: dict[str, Any]) -> Config:
    """Replaces those of the settings that finetune.gin gave, which still count as its own."""
    replaced = {key: value for key, value in settings.items() if _is_default(config, key)}
    return dataclasses.replace(config.updated(replaced), origins=config.origins)


def _over_finetune_gin(config: Config, stored: RunDescription | None) -> Config:
    own = {key: where for key, where in config.origins.items() if not where.startswith(_DISTILL)}
    has_one = any(own[key].startswith(f"{GIN_DIR}/") for key in own if key.startswith("Recipe."))
    began_without = stored and "finetune.gin" not in (stored.sources or {}).values()
    if not config.model.weights or has_one or began_without:
        return config
    shipped, chosen = loader.load([GIN_DIR / "finetune.gin"], ()), config.chosen()
    chosen = {key: chosen[key] for key in chosen if key in own or key not in config.origins}
    added = {key: value for key, value in shipped.chosen().items() if key not in chosen}
    if (rule := OPTIMIZERS.get(str(chosen.get("Recipe.optimizer")))) and not rule.adaptive:
        added = {key: value for key, value in added.items() if key not in _OF_ADAMW}
        if "Recipe.learning_rate" not in chosen:
            added.pop("Recipe.scale_learning_rate", None)
    origins = {**config.origins, **{key: shipped.origins[key] for key in added}}
    return dataclasses.replace(config.updated(added), origins=origins)


def starting_point(config: Config) -> tuple[Config, pretrained.Pretrained | None]:
    """The settings for training from `--weights`, and the weights if the run still needs them."""
    model = config.model
    if not model.weights:
        if model.freeze or model.keep_head:
            setting = "Model.freeze" if model.freeze else "Model.keep_head"
            raise UsageError(f"{setting} is for fine-tuning. Pass --weights, or remove it.")
        return config, None
    if config.run.model_dir:
        folder = RunFolder(config.run.model_dir)
        if folder.path == model.weights:
            raise UsageError(
                "--weights and --model_dir name the same run. Choose a new --model_dir, or to "
                "continue the run pass that alone."
            )
        run, summary = migrations.read_description(folder), stored_summary(folder)
        if run and run.settings.get("Model.weights") == model.weights:
            rates = _of_family(config, run.settings["Model.name"])
            config = _with_defaults(config, {key: run.settings[key] for key in rates})
            own = {key: run.settings[key] for key in keys(Role.NETWORK | Role.PREPROCESSING)}
            config = config.updated(own | config.chosen())
            if summary and summary.step:
                return config, None
    found = _load(config, new_head=not model.keep_head)
    config = _suited_to(found, config)
    return config, found.at_image_size(config)


def _suited_to(weights: pretrained.Pretrained, config: Config) -> Config:
    suited = _of_family(config, weights.name)
    config, usual = _with_defaults(config, suited), suited.get("Recipe.learning_rate")
    rate = config.recipe.scaled_rate(config.recipe.learning_rate)
    if usual and not config.model.freeze and rate > _TIMES_THE_USUAL_RATE * usual:
        log.warning(
            "A rate of %g may wipe out what a %s knows. Its usual Recipe.learning_rate is %g.",
            rate,
            weights.name,
            usual,
        )
    return weights.configure(config, new_head=True)


def for_timing(config: Config) -> Config:
    """The model and preprocessing that `--weights` implies, without the weights."""
    config = with_recipe(config)
    if not config.model.weights:
        return config
    return _suited_to(_load(config, new_head=True), config).updated({"Model.weights": None})


def _load(config: Config, new_head: bool) -> pretrained.Pretrained:
    weights = config.model.weights or ""
    return _weights_of_run(config) if is_run(weights) else pretrained.load(weights, new_head)


def _weights_of_run(config: Config) -> pretrained.Pretrained:
    source = storage.absolute(config.model.weights or "")
    if RunDescription.read(RunFolder(source).description).settings.get("Model.builder"):
        raise UsageError(
            f"The run in {source} has a model of Model.builder, whose head cannot be replaced "
            "here. In a new builder, start from trainer.load_model."
        )
    run = {"Run.model_dir": source, "Run.checkpoint": config.run.checkpoint}
    trained = locate(Config().updated(run))
    name, settings = trained.config.model.name, trained.config.settings()
    variables, _ = trained.final_weights()
    return pretrained.Pretrained(source, name, variables, trained.classes, True, settings)
