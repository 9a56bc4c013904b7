"""A user's own functions and classes, bound as in `Model.builder = @my_module.build`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin

from trainer import storage
from trainer.config.parsing import Binding, Import, Reference
from trainer.config.sections import SECTIONS
from trainer.config.validation import unknown_setting
from trainer.errors import UsageError, users_code

KEYS = ("Model.builder", "Recipe.optimizer", "Recipe.loss", "Input.augment", "Run.callbacks")
"""The settings that take code."""


@dataclasses.dataclass(frozen=True)
class UserCode:
    """A function or class with its own gin bindings, which apply whenever it is called."""

    name: str
    modules: tuple[str, ...]
    bindings: tuple[str, ...]
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with _bound(self.bindings):
            return self.function(*arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __repr__(self) -> str:
        return f"@{self.name}"


@contextlib.contextmanager
def _bound(lines: Sequence[str]) -> Iterator[None]:
    """gin has one global table, and no public way to set the caller's bindings aside."""
    table = gin.config._CONFIG
    callers = dict(table)
    table.clear()
    try:
        with gin.unlock_config():
            gin.parse_config(list(lines))
        yield
    finally:
        table.clear()
        table.update(callers)


def described(function: Callable[..., Any]) -> UserCode:
    """A function that was set from Python, in the terms of a gin file."""
    if isinstance(function, UserCode):
        return function
    named: Any = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    return UserCode(f"{named.__module__}.{name}", (named.__module__,), (), function)


def check_bindings(imports: list[Import], bindings: list[Binding]) -> tuple[str, ...]:
    """Imports the user's modules and has gin check the bindings that are not ours."""
    for binding in bindings:
        if binding.key.rpartition("/")[2].partition(".")[0] in SECTIONS or not imports:
            raise UsageError(f"{binding.origin}: {unknown_setting(binding.key)}")
    for statement in imports:
        _import(statement)
    lines = tuple(f"{binding.key} = {binding.value!r}" for binding in bindings)
    for binding, line in zip(bindings, lines, strict=True):
        try:
            with _bound([line]):
                pass
        except (ValueError, KeyError) as error:
            reason = str(error).splitlines()[0]
            raise UsageError(f"{binding.origin}: {unknown_setting(binding.key)} {reason}") from None
    return lines


def resolve(ours: list[Binding], imports: list[Import], theirs: list[Binding]) -> dict[str, Any]:
    """The values of our settings, with code in place of each reference."""
    references = [(binding, one) for binding in ours for one in references_in(binding)]
    for binding, reference in references:
        if reference.called and binding.key != "Run.callbacks":
            raise UsageError(
                f"{binding.origin}: write {binding.key} = @{reference.name}, without the ()."
            )
    for statement in imports:
        _import(statement)
    # gin.configurable(module=...) can give a name that is no module's.
    imports = imports + [
        Import(module, binding.origin, os.path.dirname(binding.origin) or None)
        for binding, reference in references
        if (module := _module_of(reference.name))
        and (not imports or module in sys.modules or not _configurable(reference))
    ]
    line_of = dict(zip((b.key for b in theirs), check_bindings(imports, theirs), strict=True))
    functions = {reference: _find(reference, binding) for binding, reference in references}
    names = {reference: described(function).name for reference, function in functions.items()}

    def code(binding: Binding, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(code(binding, item) for item in value)
        if value not in references_in(binding):
            return value
        own_imports, own = apart_from(set(names.values()), names[value], imports, theirs)
        modules = tuple(dict.fromkeys(statement.module for statement in own_imports))
        # A stored run knows its model by the name as it was typed.
        name = value.name if binding.key == "Model.builder" or "/" in value.name else names[value]
        return UserCode(name, modules, tuple(line_of[b.key] for b in own), functions[value])

    return {binding.key: code(binding, binding.value) for binding in ours}


def references_in(binding: Binding) -> list[Reference]:
    values = binding.value if isinstance(binding.value, list | tuple) else [binding.value]
    return [value for value in values if isinstance(value, Reference) and binding.key in KEYS]


def apart_from(
    others: set[str], own: str, imports: list[Import], bindings: list[Binding]
) -> tuple[list[Import], list[Binding]]:
    """Without what belongs to other code, so that a change to a callback is none to the model."""
    others = others - {own}
    foreign = set(map(_module_of, others)) - {_module_of(own)}

    def is_foreign(binding: Binding) -> bool:
        target = "." + binding.key.rpartition("/")[2].rpartition(".")[0]
        return any(f".{name}".endswith(target) for name in others)

    kept = [binding for binding in bindings if not is_foreign(binding)]
    return [statement for statement in imports if statement.module not in foreign], kept


def _module_of(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _configurable(reference: Reference) -> Callable[..., Any] | None:
    try:
        return gin.get_configurable(reference.name)
    except (ValueError, KeyError):
        return None


def _find(reference: Reference, binding: Binding) -> Callable[..., Any]:
    module = sys.modules.get(_module_of(reference.name))
    function = _configurable(reference) or getattr(module, reference.name.rpartition(".")[2], None)
    if not callable(function):
        raise UsageError(
            f"{binding.origin}: cannot find @{reference.name}. Add `import my_module` to the gin "
            f"file and write {binding.key} = @my_module.my_function."
        )
    return function


def _import(statement: Import) -> None:
    for folder in (statement.folder, os.getcwd()):
        if folder and not storage.is_remote(folder) and folder not in sys.path:
            sys.path.append(folder)
    hint = "It must be beside the gin file, in the working folder or on PYTHONPATH."
    with users_code(f"{statement.origin}: cannot import {statement.module}", hint):
        importlib.import_module(statement.module)
