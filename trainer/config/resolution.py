"""From the layers to the final Config. No other file decides which value a setting has.

Later ones win: the defaults, what the weights bring, a continued run's last launch, what the
machine and the data bring, the gin files in their order, and the bindings.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from trainer import storage
from trainer.config import loader, operative, recipe_checks
from trainer.config.sections import Input, Recipe, Role, defaults, keys
from trainer.config.settings import USER, Config, Layer, build
from trainer.errors import UsageError
from trainer.registry import FAMILIES, USUAL_FINE_TUNING
from trainer.storage import hub
from trainer.storage.shipped import GIN_DIR

log = logging.getLogger(__name__)

_LEFT_OPEN = dict.fromkeys(["Input.image_size", "Input.crop_sampler", "Recipe.fine_tuning"], "auto")
_ADAMS_DECAY = 0.05


@dataclasses.dataclass(frozen=True)
class Brought:
    """All that has a say in the settings apart from the user."""

    use: Literal["train", "time", "weights", "run"]
    """The last two use a model as it is, which comes from `--weights` or from a run."""
    weights: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: str = ""
    """Where the weights are from, for a message."""
    teacher_size: int | None = None
    train_images: int | None = None
    last_launch: Sequence[Layer] = ()
    machine: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data: Mapping[str, Any] | None = None
    """It is None until the data has been read."""
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stored_sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ignored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The `settings`, `sources` and `ignored` of the run that is being resumed."""


def load(
    files: Iterable[str | os.PathLike[str]], bindings: Iterable[str] | Mapping[str, Any]
) -> Config:
    return resolve(loader.read(files, bindings))


def resolve(layers: Sequence[Layer], brought: Brought | None = None) -> Config:
    """Without `brought` the result keeps its layers, for a command to resolve again with that."""
    outside = brought or Brought("time")
    stack = _stack(layers, outside)
    setters = {key: layer for layer in stack for key in layer.settings}
    values = {key: layer.settings[key] for key, layer in setters.items()}
    origins = {key: layer.origins[key] for key, layer in setters.items() if key in layer.origins}
    sources = {
        key: layer.source
        for key, layer in setters.items()
        if layer.source and key in operative.lasting_keys()
        # The user has left such a value to us, as if it were a default.
        if not (layer.source == USER and key in keys(Role.DERIVED) and values[key] == "auto")
    }

    automatic = _automatic(values, origins, outside)
    values |= automatic
    _check_against_the_model(values, outside)
    if outside.use in ("weights", "run"):
        values |= _for_using(values, outside)
    elif outside.stored:
        values |= _kept(build(values, origins), sources, outside)
    if brought:
        values |= _absolute_paths(values)

    config = build(values, origins)
    if outside.use == "train" and outside.data is None:
        recipe_checks.check(config, stack, outside.stored)
    if brought:
        layers = [Layer(config.settings())]
    return dataclasses.replace(
        config, layers=tuple(layers), automatic=tuple(automatic), sources=sources
    )


def _stack(layers: Sequence[Layer], brought: Brought) -> list[Layer]:
    """Every layer that counts, the lowest first."""
    stated = _LEFT_OPEN | {
        key: value for one in (*brought.last_launch, *layers) for key, value in one.settings.items()
    }
    has_weights, fine_tunes = bool(stated.get("Model.weights")), stated["Recipe.fine_tuning"]
    fine_tunes = has_weights if fine_tunes == "auto" else fine_tunes
    stack = [
        Layer(dict(brought.weights) | _LEFT_OPEN, None),
        *(_fine_tuning() if fine_tunes and brought.use in ("train", "time") else ()),
        *brought.last_launch,
        Layer({**brought.machine, **(brought.data or {})}, None),
        *layers,
        Layer({} if brought.use in ("train", "time") else defaults(Role.TRAINING), None),
    ]
    scopes = {
        "from_scratch": not has_weights,
        "without_machine": "Runtime.price_per_hour" not in brought.machine,
    }
    return [layer.within([name for name in scopes if scopes[name]]) for layer in stack]


@functools.cache
def _fine_tuning() -> list[Layer]:
    return loader.read([GIN_DIR / "finetune.gin"], ())


def _automatic(
    values: Mapping[str, Any], origins: Mapping[str, str], brought: Brought
) -> dict[str, Any]:
    """What each `auto` becomes, unless it is for the hardware or the pipeline to decide."""
    offered = {**brought.weights, **brought.machine, **(brought.data or {})}
    is_open = [key for key, value in values.items() if value == "auto"]
    found = {key: offered[key] for key in is_open if offered.get(key, "auto") != "auto"}
    rest = [key for key in is_open if key in keys(Role.DERIVED) and key not in found]
    closed = {k: v for k, v in {**values, **found}.items() if k not in rest}
    known = build(closed, origins)
    network, recipe = known.model.network, known.recipe

    family = network.family if known.model.weights else None
    usual = FAMILIES[family].fine_tuning if family else USUAL_FINE_TUNING
    like_sgd = isinstance(recipe.optimizer, str) and not recipe.is_adaptive
    derived = defaults(Role.DERIVED) | {
        "Recipe.fine_tuning": bool(known.model.weights),
        "Recipe.epochs": usual.epochs,
        "Recipe.batch_size": min(
            usual.batch_size, 1 << (brought.train_images or 2**31).bit_length() - 1
        ),
        "Recipe.learning_rate": Recipe.learning_rate if like_sgd else usual.rate,
        "Recipe.scale_learning_rate": like_sgd and "Recipe.learning_rate" in rest,
        "Recipe.weight_decay": Recipe.weight_decay if like_sgd else _ADAMS_DECAY,
        "Recipe.head_rate_factor": round(USUAL_FINE_TUNING.head_rate / USUAL_FINE_TUNING.rate),
        "Input.image_size": network.image_size,
        "Input.crop_sampler": (
            "squeezed" if known.input.eval_transform == "whole" else Input.crop_sampler
        ),
    }
    found |= {key: derived[key] for key in rest}
    if brought.teacher_size:  # Finer pixels would cost time, and not reach the teacher.
        size = max(
            brought.teacher_size // network.patch_size * network.patch_size, network.smallest_size
        )
        if "Input.image_size" in found and values["Recipe.fine_tuning"]:
            found["Input.image_size"] = min(found["Input.image_size"], size)
    if "Recipe.head_rate_factor" in rest and family and not like_sgd:
        of_recipe = {k.removeprefix("Recipe."): v for k, v in found.items() if "Recipe." in k}
        recipe = dataclasses.replace(recipe, **of_recipe)
        # A new head needs its rate whatever the backbone's is.
        rate = recipe.scaled_rate(recipe.learning_rate) or usual.head_rate
        found["Recipe.head_rate_factor"] = round(max(usual.head_rate / rate, 1), 2)
    return found


def _check_against_the_model(values: Mapping[str, Any], brought: Brought) -> None:
    """Some of these settings change no tensor's shape, so nothing else would notice."""
    fixed = {
        "weights": keys(Role.NETWORK),
        "run": [*keys(Role.NETWORK), "Input.multi_label"],
    }.get(brought.use, ["Model.name"])  # Training may go on to change the strides.
    for key in fixed:
        if values.get(key) != (own := brought.weights.get(key, values.get(key))):
            raise UsageError(
                f"{brought.source} was trained with {key} = {own!r}, not {values[key]!r}. Leave "
                f"out that binding or its gin file, or set {key} = {own!r}."
            )


def _for_using(values: Mapping[str, Any], brought: Brought) -> dict[str, Any]:
    if brought.use == "weights":
        return {"Recipe.ema_decay": 0}
    own, size = brought.weights["Input.image_size"], values["Input.image_size"]
    if size == own or not build(brought.weights).model.network.takes_any_size:
        return {}
    # Another size counts as an enhanced evaluation, so the plain figure is given beside it.
    is_bound = values["Input.eval_image_size"] != brought.weights["Input.eval_image_size"]
    return {"Input.image_size": own} | ({} if is_bound else {"Input.eval_image_size": size})


def _kept(today: Config, sources: Mapping[str, str], brought: Brought) -> dict[str, Any]:
    """The values of a stored run that only a new release would change, by a default or a file.

    What the user has changed stays changed, for `check_same_run` to refuse or allow: a binding that
    is new, different or gone, or another shipped file.
    """
    then, values = brought.stored_sources, operative.to_json(today)
    ours = {None, *(set(sources.values()) & set(then.values()) - {USER})}
    kept = {
        key: brought.stored[key]
        for key in operative.lasting_keys()
        if brought.stored[key] != values[key]
        if {sources.get(key), then.get(key)} <= ours
        or (key, values[key]) in brought.ignored.items()
        # A user's code is stored only by its name.
        if not (key in keys(Role.CODE) and str(brought.stored[key]).startswith("@"))
    }
    if brought.data is not None:  # What the data brings now is a change of the data.
        return {key: value for key, value in kept.items() if key not in brought.data}
    # The data brings these again, or a migration has added them.
    if shown := [key for key in kept if key not in keys(Role.HEAD) or key in sources]:
        log.warning(
            "This run keeps the settings that it began with: %s. To change one, bind it.",
            ", ".join(f"{key} = {kept[key]!r}" for key in shown),
        )
    return kept


def _absolute_paths(values: Mapping[str, Any]) -> dict[str, str]:
    """With these, the stored settings work from any folder."""
    paths = {key: storage.absolute(values[key]) for key in keys(Role.PATH) if values.get(key)}
    models = (key for key in ("Model.weights", "Recipe.teacher") if values.get(key))
    return paths | {key: hub.canonical(values[key]) for key in models}
