"""From gin files and bindings to layers of settings."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainer.config import migrations, user_code, validation
from trainer.config.parsing import (
    MAX_DEPTH,
    Binding,
    Import,
    Macro,
    Reference,
    Statement,
    parse_binding,
    parse_file,
)
from trainer.config.sections import KEYS, Role, keys
from trainer.config.settings import USER, Layer
from trainer.errors import UsageError, suggest
from trainer.storage.shipped import DATA_DIR

_MAX_MACRO_USES = 10_000
_BUILT_IN_MACROS = {"DEMO_DATA": str(DATA_DIR / "fashion_mnist")}


def read(
    files: Iterable[str | os.PathLike[str]], bindings: Iterable[str] | Mapping[str, Any]
) -> list[Layer]:
    statements: list[Statement] = []
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        statements += parse_file(os.fspath(file))
    if isinstance(bindings, Mapping):
        statements += itertools.starmap(_binding, bindings.items())
    else:
        for text in [bindings] if isinstance(bindings, str) else bindings:
            statements += parse_binding(text)
    return layers_of(statements)


def layers_of(statements: list[Statement]) -> list[Layer]:
    """Each file is a layer, and so is each one that it includes. The bindings are one together."""
    ours, imports, theirs = _sorted(statements)
    values = user_code.resolve(ours, imports, theirs)
    bindings = [one for one in statements if isinstance(one, Binding) and not one.is_macro]
    last, layers = {binding.key: binding for binding in bindings}, []
    for (_, shipped_as), group in itertools.groupby(bindings, lambda b: (b.file, b.shipped_as)):
        written = {binding.key: binding for binding in group if binding.key in values}
        own = {key: values[key] for key, binding in written.items() if binding is last[key]}
        if is_stored := migrations.are_stored(written):
            then = {key: binding.value for key, binding in written.items()}
            own |= {k: v for k, v in migrations.upgraded(then).items() if then.get(k, ...) != v}
        origins = {key: binding.origin for key, binding in written.items()}
        layers.append(Layer(own, shipped_as or USER, origins, is_stored))
    return layers


def builder_statements(statements: list[Statement]) -> list[Statement]:
    """The statements that make the model, without the modules that only its training needed."""
    return _keep_code(statements, lambda key: key == "Model.builder")


def without_callbacks(statements: list[Statement]) -> list[Statement]:
    return _keep_code(statements, lambda key: key != "Run.callbacks")


def _keep_code(statements: list[Statement], is_kept: Callable[[str], bool]) -> list[Statement]:
    ours, imports, theirs = _sorted(statements)
    references = [(one.key, r.name) for one in ours for r in user_code.references_in(one)]
    needed: list[Statement] = [binding for binding in ours if is_kept(binding.key)]
    for name in (name for key, name in references if is_kept(key)):
        own = user_code.apart_from({other for _, other in references}, name, imports, theirs)
        needed += itertools.chain(*own)
    return needed


def modules_in(statements: list[Statement]) -> set[str]:
    """Every module that loading the statements may import."""
    ours, imports, _ = _sorted(statements)
    names = (reference.name for one in ours for reference in user_code.references_in(one))
    return {*(one.module for one in imports), *map(user_code.module_name, names)} - {""}


def code_in(statements: list[Statement]) -> set[str]:
    """The functions that the statements name, and their bindings, as a gin file has them."""
    ours, _, theirs = _sorted(statements)
    names = (f"@{reference.name}" for one in ours for reference in user_code.references_in(one))
    return {*names, *map(user_code.gin_line, theirs)}


def away_from_their_folder(statements: list[Statement]) -> list[Statement]:
    """Keeps the statements from importing anything from beside their own file."""
    return [dataclasses.replace(statement, folder=None) for statement in statements]


def _binding(key: str, value: Any) -> Binding:
    def as_in_gin(item: Any) -> Any:
        if key in keys(Role.CODE) and isinstance(item, str) and item.startswith("@"):
            return Reference(item[1:].removesuffix("()"), item.endswith("()"))
        if isinstance(item, list | tuple):
            return type(item)(map(as_in_gin, item))
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    return Binding(key, as_in_gin(value), "bindings", is_macro="." not in key)


def _sorted(statements: list[Statement]) -> tuple[list[Binding], list[Import], list[Binding]]:
    """The bindings of our settings, the imports, and the bindings of the user's code."""
    imports = [statement for statement in statements if isinstance(statement, Import)]
    latest = _expand_macros([item for item in statements if isinstance(item, Binding)]).values()
    ours = [binding for binding in latest if _is_ours(binding.key)]
    return ours, imports, [binding for binding in latest if not _is_ours(binding.key)]


def _is_ours(key: str) -> bool:
    scope, _, name = key.rpartition("/")
    return name in KEYS and scope in ("", "from_scratch", "without_machine")


def _expand_macros(bindings: list[Binding]) -> dict[str, Binding]:
    """The last binding of each key. As in gin, a macro's last definition holds everywhere."""
    definitions = {binding.key: binding for binding in bindings if binding.is_macro}
    macros = _BUILT_IN_MACROS | {name: binding.value for name, binding in definitions.items()}
    used, uses = set[str](), itertools.count()

    def expand(value: Any, origin: str, open_macros: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(expand(item, origin, open_macros) for item in value)
        if isinstance(value, dict):
            return {key: expand(item, origin, open_macros) for key, item in value.items()}
        if not isinstance(value, Macro) or value == user_code.NOT_STORED:
            return value
        if value.name not in macros:
            hint = suggest(f"%{value.name}", (f"%{name}" for name in macros))
            raise UsageError(
                f"{origin}: the macro %{value.name} is not defined."
                + (hint or f" Add a line {value.name} = ...")
            )
        if value.name in open_macros:
            raise UsageError(f"{origin}: %{value.name} is defined by itself. Give it a value.")
        if len(open_macros) > MAX_DEPTH or next(uses) > _MAX_MACRO_USES:
            raise UsageError(
                f"{origin}: macros may be {MAX_DEPTH} deep and used {_MAX_MACRO_USES:,} times. "
                f"Write out %{value.name}."
            )
        used.add(value.name)
        return expand(macros[value.name], origin, (*open_macros, value.name))

    latest = {
        binding.key: dataclasses.replace(binding, value=expand(binding.value, binding.origin))
        for binding in bindings
        if not binding.is_macro
    }
    for name, binding in definitions.items():
        if name not in used:
            hint = suggest(name, used) or validation.suggest_setting(name)
            raise UsageError(
                f"{binding.origin}: nothing uses the macro {name}, so it would have no effect."
                + (hint or f" Use it as %{name}, or remove it.")
            )
    return latest
