"""A Keras model of the user's own, bound with `Model.builder = @my_module.build`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import gin

from trainer import storage
from trainer.config.parsing import Binding, Import, Reference
from trainer.config.sections import SECTIONS
from trainer.config.validation import unknown_setting
from trainer.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Builder:
    """A model function with its own gin bindings, which apply whenever it is called."""

    name: str
    modules: tuple[str, ...]
    bindings: tuple[str, ...]
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, **offered: Any) -> Any:
        gin.clear_config()
        gin.parse_config(list(self.bindings))
        return self.function(**offered)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __repr__(self) -> str:
        return f"@{self.name}"


def as_builder(function: Callable[..., Any]) -> Builder:
    """Describes a function that was set from Python in the terms of a gin file."""
    if isinstance(function, Builder):
        return function
    named: Any = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    return Builder(f"{named.__module__}.{name}", (named.__module__,), (), function)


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
            gin.parse_config(line)
        except (ValueError, KeyError) as error:
            reason = str(error).splitlines()[0]
            raise UsageError(f"{binding.origin}: {unknown_setting(binding.key)} {reason}") from None
    return lines


def load_builder(
    reference: Reference, origin: str, imports: list[Import], bindings: list[Binding]
) -> Builder:
    if reference.called:
        raise UsageError(f"{origin}: write Model.builder = @{reference.name}, without the ().")
    module, _, attribute = reference.name.rpartition("/")[2].rpartition(".")
    if module and not imports:
        imports = [Import(module, origin, None)]
    lines = check_bindings(imports, bindings)
    try:
        function = gin.get_configurable(reference.name)
    except (ValueError, KeyError):
        function = getattr(sys.modules.get(module), attribute, None)
    if not callable(function):
        raise UsageError(
            f"{origin}: cannot find @{reference.name}. Add `import my_module` to the gin file "
            "and write Model.builder = @my_module.my_function."
        )
    modules = tuple(dict.fromkeys(statement.module for statement in imports))
    return Builder(reference.name, modules, lines, function)


def _import(statement: Import) -> None:
    for folder in (statement.folder, os.getcwd()):
        if folder and not storage.is_remote(folder) and folder not in sys.path:
            sys.path.append(folder)
    try:
        importlib.import_module(statement.module)
    except Exception as error:
        raise UsageError(
            f"{statement.origin}: cannot import {statement.module} ({type(error).__name__}: "
            f"{error}). It must be beside the gin file, in the working folder or on PYTHONPATH."
        ) from None
