"""Reads a run's gin text, and imports the Python that it names only if that can be trusted."""

from __future__ import annotations

import dataclasses
import json
import logging

from trainer import storage
from trainer.config import Config, Layer, Role, defaults, loader, operative, trust, user_code
from trainer.config.parsing import Statement, parse_file, parse_text
from trainer.config.resolution import resolve
from trainer.datasets.cache import IndexCache
from trainer.errors import UsageError, abridge
from trainer.records.run import RunFolder

log = logging.getLogger(__name__)


def last_launch(given: Config) -> list[Layer]:
    """A command that names no data continues with the settings of the run's last launch."""
    folder = RunFolder(storage.absolute(given.run.model_dir or ""))
    names_a_run = given.run.model_dir and not given.input.data_dir
    if not (names_a_run and storage.store_for(folder.config).exists(folder.config)):
        return []
    log.info("Continuing with the settings in %s.", folder.config)
    statements = list(parse_file(folder.config))
    if "Run.callbacks" in given.bound:
        statements = loader.without_callbacks(statements)
    layers = loader.layers_of(_trusted(statements, folder, given.run.trust_code))
    # Consent is for the user to give, and never for the folder.
    layers.append(Layer(defaults(Role.CONSENT)))
    return [dataclasses.replace(layer, source=None) for layer in layers]


def stored_builder(folder: RunFolder, gin: str | None, trust_code: bool) -> object:
    """The model's builder, from a checkpoint's own lines or else from the operative config."""
    whole = parse_text(gin, folder.config) if gin else parse_file(folder.config)
    statements = loader.builder_statements(list(whole))
    return resolve(loader.layers_of(_trusted(statements, folder, trust_code))).model.builder


def remember_as_own(folder: RunFolder, config: Config) -> None:
    """The user has run this code here, so this run needs no consent for it on this machine."""
    _, code = operative.with_code_described(config.settings())
    if lines := user_code.gin_lines(code):
        modules = {module for one in code for module in one.modules}
        own = [*lines, *map(json.dumps, trust.locate_modules(modules).items()), *map(repr, code)]
        IndexCache().put(["own code", folder.path], own, "which code is your own")


def _trusted(statements: list[Statement], folder: RunFolder, trust_code: bool) -> list[Statement]:
    if trust_code:
        return statements
    local = None if storage.is_remote(folder.path) else folder.path
    places = trust.locate_modules(loader.modules_in(statements), local)
    if not (foreign := trust.foreign(places, folder.path)):
        return loader.away_from_their_folder(statements)
    found = [json.dumps(item) for item in places.items() if item[1]]
    if {*found, *loader.code_in(statements)} <= set(
        IndexCache().get(["own code", folder.path]) or ()
    ):
        is_inside = any(p.startswith(f"{folder.path}/") for own in places.values() for p in own)
        return statements if is_inside else loader.away_from_their_folder(statements)
    raise UsageError(
        f"The run in {folder.path} asks to run the Python of {abridge(foreign)}, which could do "
        "anything on this machine. If you trust whoever made the run, pass --trust_code."
    )
