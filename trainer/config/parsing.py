"""Reads gin files and bindings into statements, following includes."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util  # noqa: F401  gin 0.5.0 uses it without importing it.
import itertools
import posixpath
import re
import tokenize
from collections.abc import Iterator
from typing import Any

from gin import config_parser

from trainer import storage
from trainer.errors import UsageError, suggest
from trainer.storage.shipped import GIN_DIR
from trainer.storage.text import read_text

_COMMAND_LINE = "--gin_param"
_MAX_BYTES, _MAX_STATEMENTS = 1 << 20, 10_000
MAX_DEPTH = 50
"""Of brackets, of includes and of macros."""


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str
    called: bool

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.called else ''}"


@dataclasses.dataclass(frozen=True)
class Binding:
    key: str
    value: Any
    origin: str
    is_macro: bool
    folder: str | None = None
    """Where the file that holds it lies."""
    file: str | None = None
    shipped_as: str | None = None
    """The name of the shipped file that has the same text as that one."""


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    origin: str
    folder: str | None
    """Where the file that asked for it lies."""


Statement = Binding | Import


class _KeepNames(config_parser.ParserDelegate):
    """Leaves macros and references unresolved until every file has been read."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def parse_file(name: str, including: tuple[str, ...] = ()) -> Iterator[Statement]:
    path = _find(name, including)
    if len(including) > MAX_DEPTH:
        raise UsageError(f"{including[0]} includes files more than {MAX_DEPTH} deep. Join some.")
    try:
        if storage.store_for(path).stat(path).size > _MAX_BYTES:
            raise UsageError(f"{path} is larger than the 1 MiB that a gin file may have.")
        text = read_text(path)
    except OSError as error:
        raise UsageError(f"Cannot read the gin file {path}: {error.strerror}.") from None
    yield from parse_text(text, path, including)


def parse_text(text: str, path: str, including: tuple[str, ...] = ()) -> Iterator[Statement]:
    _check_nesting(text, path)
    for count, statement in enumerate(_parse(text, path, (*including, path))):
        if count > _MAX_STATEMENTS:
            raise UsageError(f"{path} has over {_MAX_STATEMENTS:,} bindings with its includes.")
        yield statement


def _check_nesting(text: str, source: str) -> None:
    code = re.sub(r"'[^'\n]*'|\"[^\"\n]*\"|#.*", "", text)
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", code))
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH:
        raise UsageError(f"{source} nests brackets more than {MAX_DEPTH} deep. Correct it.")


def parse_binding(text: str) -> Iterator[Statement]:
    _check_nesting(text, _COMMAND_LINE)
    # A shell strips quotes, so on the command line the obvious meaning is accepted.
    if not _parses(text):
        text = "\n".join(_respelt(line) or line for line in text.splitlines())
    yield from _parse(text, _COMMAND_LINE, ())


def _find(name: str, including: tuple[str, ...]) -> str:
    candidates = [storage.absolute(name)]
    if not storage.is_remote(name):
        candidates += [str(GIN_DIR / name.removeprefix("gin/")), str(GIN_DIR / "recipes" / name)]
        if including:
            candidates.insert(0, storage.join(posixpath.dirname(including[-1]), name))
    found = [path for path in candidates if storage.store_for(path).exists(path)]
    # Passing over the open files lets a local demo.gin include the shipped one.
    for path in map(storage.absolute, found):
        if path not in including:
            return path
    if found:
        raise UsageError(f"{name} includes itself. Remove the include from {including[-1]}.")
    shipped = sorted(_shipped().values())
    asker = f", which {including[-1]} includes" if including else ""
    hint = suggest(name, shipped) or f" The shipped files are {', '.join(shipped)}."
    raise UsageError(f"Cannot find the gin file {name}{asker}.{hint}")


def _parse(text: str, source: str, including: tuple[str, ...]) -> Iterator[Statement]:
    def origin(line_number: int) -> str:
        return source if source == _COMMAND_LINE else f"{source}, line {line_number}"

    try:
        statements = _statements(text)
    except (
        SyntaxError,
        tokenize.TokenError,
        ValueError,
        TypeError,
        RecursionError,
        MemoryError,
    ) as error:
        lines = text.split("\n")
        number = min(getattr(error, "lineno", None) or len(lines), len(lines))
        line = lines[number - 1].strip()
        if isinstance(error, tokenize.TokenError):
            raise UsageError(f"{source}: a bracket or a quote is never closed. Close it.") from None
        remedy = _respelt(line) or "Section.setting = value, with strings in plain quotes"
        raise UsageError(f"{origin(number)}: cannot read `{line}`. Write: {remedy}") from None

    for statement in statements:
        where = origin(statement.location.line_num)
        if isinstance(statement, config_parser.IncludeStatement):
            yield from parse_file(statement.filename, including)
        elif isinstance(statement, config_parser.ImportStatement):
            if statement.alias or statement.is_from:
                raise UsageError(f"{where}: write `import {statement.module}`, with no alias.")
            yield Import(statement.module, where, posixpath.dirname(source) or None)
        elif isinstance(statement, config_parser.BindingStatement):
            key = ".".join(filter(None, [statement.selector, statement.arg_name]))
            scoped = "/".join(filter(None, [statement.scope, key]))
            place = (posixpath.dirname(source), source, _shipped().get(text)) if including else ()
            yield Binding(scoped, statement.value, where, not statement.arg_name, *place)


@functools.cache
def _shipped() -> dict[str, str]:
    """The name of each shipped file, by its text."""
    return {read_text(str(path)): str(path.relative_to(GIN_DIR)) for path in GIN_DIR.rglob("*.gin")}


def _statements(text: str) -> list[Any]:
    return list(config_parser.ConfigParser(text + "\n", _KeepNames()))


def _parses(text: str) -> bool:
    try:
        _statements(text)
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError, MemoryError):
        return False
    return True


def _respelt(line: str) -> str | None:
    """The line with `true` capitalised and bare words quoted, if that mends it."""
    binding = re.fullmatch(r"\s*([\w./]+)\s*=\s*(.+?)(\s+#.*)?\s*", line)
    if binding is None:
        return None
    key, value = binding[1], binding[2]
    if value[0] in "[(" and value[-1] in "])":
        items = [_respelt_value(item.strip()) for item in value[1:-1].split(",") if item.strip()]
        mended = f"{key} = [{', '.join(items)}]"
    else:
        mended = f"{key} = {_respelt_value(value)}"
    return mended if _parses(mended) else None


def _respelt_value(value: str) -> str:
    constants = {"true": "True", "false": "False", "none": "None", "null": "None"}
    if value.lower() in constants:
        return constants[value.lower()]
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+|\d+,\d+", value):
        return value  # 1,024 or 0,1: a number, but which one is for the user to say.
    if value[0] in "[({" or _parses(f"x = {value}"):
        return value
    return repr(value.strip("'\"\u2018\u2019\u201c\u201d"))
