"""From gin files and bindings to a Config."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from trainer.config import user_code, validation
from trainer.config.parsing import (
    Binding,
    Import,
    Macro,
    Reference,
    Statement,
    parse_binding,
    parse_file,
)
from trainer.config.sections import Config
from trainer.errors import UsageError, suggest
from trainer.storage.shipped import DATA_DIR

_BUILT_IN_MACROS = {"DEMO_DATA": str(DATA_DIR / "fashion_mnist")}


def load(files: Iterable[str | os.PathLike[str]], bindings: Iterable[str]) -> Config:
    statements: list[Statement] = []
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        statements += parse_file(os.fspath(file))
    for text in [bindings] if isinstance(bindings, str) else bindings:
        statements += parse_binding(text)

    imports = [statement for statement in statements if isinstance(statement, Import)]
    latest = _expand_macros([item for item in statements if isinstance(item, Binding)])
    ours = {key: binding for key, binding in latest.items() if key in validation.KEYS}
    theirs = [binding for key, binding in latest.items() if key not in ours]

    settings = {key: binding.value for key, binding in ours.items()}
    reference = settings.get("Model.builder")
    if isinstance(reference, Reference):
        origin = ours["Model.builder"].origin
        settings["Model.builder"] = user_code.load_builder(reference, origin, imports, theirs)
    else:
        user_code.check_bindings(imports, theirs)
    return validation.build(settings, {key: binding.origin for key, binding in ours.items()})


def _expand_macros(bindings: list[Binding]) -> dict[str, Binding]:
    """The last binding of each key. As in gin, a macro's last definition holds everywhere."""
    definitions = {binding.key: binding for binding in bindings if binding.is_macro}
    macros = _BUILT_IN_MACROS | {name: binding.value for name, binding in definitions.items()}
    used: set[str] = set()

    def expand(value: Any, origin: str, open_macros: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(expand(item, origin, open_macros) for item in value)
        if isinstance(value, dict):
            return {key: expand(item, origin, open_macros) for key, item in value.items()}
        if not isinstance(value, Macro):
            return value
        if value.name not in macros:
            hint = suggest(f"%{value.name}", (f"%{name}" for name in macros))
            raise UsageError(
                f"{origin}: the macro %{value.name} is not defined."
                + (hint or f" Add a line {value.name} = ...")
            )
        if value.name in open_macros:
            raise UsageError(f"{origin}: %{value.name} is defined by itself. Give it a value.")
        used.add(value.name)
        return expand(macros[value.name], origin, (*open_macros, value.name))

    latest = {
        binding.key: Binding(
            binding.key, expand(binding.value, binding.origin), binding.origin, False
        )
        for binding in bindings
        if not binding.is_macro
    }
    for name, binding in definitions.items():
        if name not in used:
            fields = {key.partition(".")[2]: key for key in validation.KEYS}
            hint = suggest(name, used) or suggest(fields.get(name.lower(), name), validation.KEYS)
            raise UsageError(
                f"{binding.origin}: nothing uses the macro {name}, so it would have no effect."
                + (hint or f" Use it as %{name}, or remove it.")
            )
    return latest
