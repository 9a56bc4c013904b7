"""Turns bindings into a Config, or into one message that says what to write instead."""

from __future__ import annotations

import ast
import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

import pydantic

from trainer.config.sections import AXES, SECTIONS, Config, image_sizes
from trainer.errors import UsageError, suggest

KEYS = [
    f"{name}.{field.name}"
    for name, section in SECTIONS.items()
    for field in dataclasses.fields(section)
]
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def unknown_setting(key: str) -> str:
    field = key.rpartition(".")[2]
    elsewhere = [known for known in KEYS if known.partition(".")[2] == field.lower()]
    hint = f" Did you mean {elsewhere[0]}?" if elsewhere else suggest(key, KEYS)
    return f"There is no setting {key}.{hint or ' docs/configuration.md lists them all.'}"


def build(settings: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Config:
    """`origins` says where each binding was written, for the message."""
    arguments: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in settings.items():
        if key not in KEYS:
            raise UsageError(unknown_setting(key))
        name, field = key.split(".")
        arguments[name][field] = _frozen(value)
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
            raise UsageError(origin + _wrong_value(key, settings[key])) from None
    usual_size, smallest_size = image_sizes(sections["model"])
    if "Input.image_size" not in settings:
        sections["input"] = dataclasses.replace(sections["input"], image_size=usual_size)
    if sections["input"].image_size < smallest_size:
        raise UsageError(
            f"{sections['model'].name} needs Input.image_size = {smallest_size} or more."
        )
    for name in ("start_image_size", "eval_image_size"):
        size, model = getattr(sections["input"], name), sections["model"]
        if size not in (None, sections["input"].image_size) and not (
            model.is_resnet or model.builder
        ):
            raise UsageError(f"{model.name} takes images of one size. Set Input.{name} = None.")
    for cell in sections["benchmark"].cells:
        _check_cell(cell)
    return Config(**sections, bound=frozenset(settings))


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


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _wrong_value(key: str, value: Any) -> str:
    name, field = key.split(".")
    annotation = typing.get_type_hints(SECTIONS[name], include_extras=True)[field]
    message = f"{key} = {value!r} is not allowed. It must be {_describe(annotation)}."
    adapter = pydantic.TypeAdapter[Any](annotation)
    for guess in _guesses(value):
        try:
            adapter.validate_python(_frozen(guess), strict=True)
        except pydantic.ValidationError:
            continue
        return f"{message} Write {key} = {guess!r}."
    for given in value if isinstance(value, list | tuple) else [value]:
        if isinstance(given, str) and given not in _words(annotation):
            return message + suggest(repr(given), map(repr, _words(annotation)))
    return message


def _guesses(value: Any) -> list[Any]:
    guesses: list[Any] = []
    if isinstance(value, str):
        try:
            guesses.append(ast.literal_eval(value.capitalize()))
        except (ValueError, SyntaxError):
            guesses.append(value.strip().lower())
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        guesses += [int(value), *([bool(value)] if value in (0, 1) else [])]
    return [*guesses, [value]]


def _words(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [word for word in typing.get_args(annotation) if isinstance(word, str)]
    return [word for part in typing.get_args(annotation) for word in _words(part)]


def _describe(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        limits = [
            f"{words} {getattr(limit, bound)}"
            for limit in parts[1].metadata
            for bound, words in _BOUNDS.items()
            if hasattr(limit, bound)
        ]
        return _describe(parts[0]) + (f" ({', '.join(limits)})" if limits else "")
    if origin is typing.Literal:
        return " or ".join(map(repr, parts))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, parts))
    if origin is tuple:
        length = "" if parts[-1] is ... else f" of {len(parts)} values"
        return f"a list{length}, each {_describe(parts[0])}"
    return {
        int: "a whole number",
        float: "a number",
        bool: "True or False",
        str: "a quoted string",
        dict: "a dictionary",
        type(None): "None",
    }.get(origin or annotation, "a reference such as @my_module.build")
