"""A Config written down: as a gin file that reruns the job, and as JSON for comparing runs."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.config.sections import Role, keys
from trainer.config.settings import Config
from trainer.config.user_code import UserCode, described, gin_lines, without_values

_LOCAL = set(keys(Role.LOCAL))


def _without_benchmark(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("Benchmark.")}


def with_code_described(settings: dict[str, Any]) -> tuple[dict[str, Any], list[UserCode]]:
    """The settings as they are stored, and the code that they name."""
    found = {
        key: described(settings[key]) for key in keys(Role.CODE) if callable(settings.get(key))
    }
    # A callback that was made in Python cannot be written down.
    callbacks = [described(one) for one in settings.get("Run.callbacks", ()) if callable(one)]
    callbacks = [without_values(one, list(found.values())) for one in callbacks]
    listed = {"Run.callbacks": callbacks} if "Run.callbacks" in settings else {}
    return settings | found | listed, [*found.values(), *callbacks]


def to_gin(config: Config, with_callbacks: bool = True) -> str:
    left_out = [*keys(Role.CONSENT), *([] if with_callbacks else ["Run.callbacks"])]
    settings = _without_benchmark(config.settings())
    return _as_gin({key: value for key, value in settings.items() if key not in left_out})


def builder_gin(config: Config) -> str | None:
    return _as_gin({"Model.builder": config.model.builder}) if config.model.builder else None


def _as_gin(settings: dict[str, Any]) -> str:
    settings, code = with_code_described(settings)
    blocks = [gin_lines(code)]
    for _, section in itertools.groupby(settings, key=lambda key: key.partition(".")[0]):
        blocks.append([f"{key} = {settings[key]!r}" for key in section])
    text = "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
    return re.sub(r"(?m)^(\S+ = @[\w.]+)<lambda>$", r"\1lambda", text)  # So that it still parses.


def to_json(config: Config) -> dict[str, Any]:
    settings, _ = with_code_described(_without_benchmark(config.settings()))
    as_text = json.dumps(
        settings, default=lambda one: "; ".join([repr(one), *sorted(one.bindings)])
    )
    return json.loads(as_text)


def without_training_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings that make a Config without the user's optimizer, loss or augmentation."""
    named = {key for key in keys(Role.CODE) if str(settings.get(key)).startswith("@")}
    return {k: v for k, v in settings.items() if k not in named or k == "Model.builder"}


@functools.cache
def _result_defaults() -> dict[str, Any]:
    return {
        key: default
        for key, default in to_json(Config()).items()
        if key.partition(".")[0] in ("Model", "Recipe", "Input") and key not in _LOCAL
    }


def result_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that decide what a run computes. A missing one has its default."""
    return {key: settings.get(key, default) for key, default in _result_defaults().items()}


def lasting_keys() -> list[str]:
    """The settings that a run keeps when a release changes their defaults."""
    return [*_result_defaults(), "Run.best_by"]


def prediction_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that decide what given weights say of a picture."""
    every = result_settings(settings)
    averaged = {"Recipe.ema_decay": bool(every["Recipe.ema_decay"])}
    deciding = ["Model.builder", *keys(Role.NETWORK | Role.PREPROCESSING | Role.HEAD)]
    return {key: every[key] for key in deciding} | averaged


def shared_settings(config: Config) -> dict[str, Any]:
    """The settings that all workers of one job must have in common."""
    return {key: value for key, value in to_json(config).items() if key not in _LOCAL}
