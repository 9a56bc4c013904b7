"""A whole, checked configuration, and the layers that it is made from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from trainer.config.sections import (
    AXES,
    KEYS,
    SECTIONS,
    Benchmark,
    Input,
    Model,
    Recipe,
    Run,
    Runtime,
)
from trainer.config.validation import frozen, unknown_setting, wrong_value
from trainer.errors import UsageError, suggest

_SMALLEST, _LARGEST, _LARGEST_RATE = 1e-30, 2**31, 1e38
USER = "user"


@dataclasses.dataclass(frozen=True)
class Layer:
    """Settings that were given together: by one gin file, or as bindings."""

    settings: Mapping[str, Any]
    source: str | None = USER
    """It may also name the shipped file that has this very text, or be None if nobody wrote it."""
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where each setting was written, for a message."""
    is_stored: bool = False
    """Whether it is a run's operative config."""

    def within(self, scopes: Sequence[str]) -> Layer:
        """Keeps the settings that have no scope, or one of these."""
        parts = {key: key.rpartition("/") for key in self.settings}
        names = {key: name for key, (scope, _, name) in parts.items() if scope in ("", *scopes)}
        return dataclasses.replace(
            self,
            settings={name: self.settings[key] for key, name in names.items()},
            origins={name: self.origins[key] for key, name in names.items() if key in self.origins},
        )


@dataclasses.dataclass(frozen=True)
class Config:
    model: Model = dataclasses.field(default_factory=Model)
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    input: Input = dataclasses.field(default_factory=Input)
    runtime: Runtime = dataclasses.field(default_factory=Runtime)
    run: Run = dataclasses.field(default_factory=Run)
    benchmark: Benchmark = dataclasses.field(default_factory=Benchmark)
    layers: tuple[Layer, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """What the user gave. Once a command has resolved them, one layer holds every value."""
    automatic: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The settings that were `auto` until they were resolved."""
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """What run.json keeps under this name."""

    def settings(self) -> dict[str, Any]:
        """Every value by its gin name."""
        return {
            f"{name}.{field.name}": getattr(getattr(self, name.lower()), field.name)
            for name, section in SECTIONS.items()
            for field in dataclasses.fields(section)
        }

    @property
    def given(self) -> list[Layer]:
        """The layers, and any values that `dataclasses.replace` has put over them."""
        from trainer.config.resolution import resolve

        made = resolve(self.layers).settings()
        replaced = {key: value for key, value in self.settings().items() if value != made[key]}
        return [*self.layers, Layer(replaced)] if replaced else list(self.layers)

    @property
    def bound(self) -> set[str]:
        """The settings that the user named, for a command to look at before it resolves them."""
        return {key.rpartition("/")[2] for layer in self.given for key in layer.settings}

    def updated(self, settings: Mapping[str, Any]) -> Config:
        """A validated copy with these settings, given by their gin names, as one more layer."""
        from trainer.config.resolution import resolve

        return resolve([*self.given, Layer(settings)])


def build(settings: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Config:
    """`origins` says where each binding was written, for the message."""
    arguments: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in settings.items():
        if key not in KEYS:
            raise UsageError(unknown_setting(key))
        name, field = key.split(".")
        arguments[name][field] = frozen(value)
    sections = {}
    for name, section in SECTIONS.items():
        try:
            sections[name.lower()] = section(**arguments[name])
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            if not first["loc"]:
                raise UsageError(str(first["ctx"]["error"])) from None
            key = f"{name}.{first['loc'][0]}"
            origin = f"{origins[key]}: " if origins and key in origins else ""
            raise UsageError(origin + wrong_value(key, settings[key])) from None
    for key, value in settings.items():
        numbers = [
            n
            for n in (value if isinstance(value, list | tuple) else [value])
            if isinstance(n, int | float)
        ]
        largest = _LARGEST_RATE if key.endswith(("_rate", "weight_decay", "_range")) else _LARGEST
        if any(n and not _SMALLEST <= abs(n) <= largest for n in numbers):
            raise UsageError(
                f"{key} = {value!r} is beyond the limits. It must be 0, or from {_SMALLEST:g} to "
                f"{largest:,}."
            )
    _check_image_sizes(sections["model"], sections["input"])
    for cell in sections["benchmark"].cells:
        _check_cell(cell)
    return Config(**sections)


def _check_image_sizes(model: Model, options: Input) -> None:
    network = model.network
    if options.image_size < network.smallest_size:
        raise UsageError(f"{model.name} needs Input.image_size = {network.smallest_size} or more.")
    if options.image_size % network.patch_size:
        raise UsageError(
            f"{model.name} cuts an image into patches of {network.patch_size} px. Make "
            "Input.image_size a multiple of that."
        )
    for name in ("start_image_size", "eval_image_size"):
        differs = getattr(options, name) not in (None, options.image_size)
        if differs and not (network.takes_any_size or model.builder):
            raise UsageError(f"{model.name} takes images of one size. Set Input.{name} = None.")


def _check_cell(cell: Mapping[str, Any]) -> None:
    for axis, value in cell.items():
        if axis not in AXES:
            hint = suggest(axis, AXES) or f" The keys are {', '.join(AXES)}."
            raise UsageError(f"Benchmark.cells has a cell with the key {axis!r}.{hint}")
        key, values = (
            f"Benchmark.{AXES[axis]}",
            value if isinstance(value, list | tuple) else [value],
        )
        build({key: values}, {key: "In Benchmark.cells"})
