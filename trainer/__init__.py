"""Train ResNet-50 on ImageNet. Importing this package does not import TensorFlow.

Each function returns what the command of its name prints with `--json`, and raises
`trainer.errors.TrainerError`. docs/python.md says what they change in the process.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from trainer.extending import Callback, Optimizer
from trainer.monitor import current_monitor
from trainer.notebook import Result, progress_shown
from trainer.runtime.imports import failed_import_explained
from trainer.runtime.process import callers_random_state_kept, leave_process_alone, prepare_process
from trainer.version import VERSION

if TYPE_CHECKING:
    from trainer.config import Config
    from trainer.inference.classifier import Classifier

    _Model = Config | str | os.PathLike[str]
    """A config, or the folder of a run."""

__version__ = VERSION
__all__ = [
    "Callback",
    "Classifier",
    "Optimizer",
    "estimate",
    "evaluate",
    "export",
    "leave_process_alone",
    "load_config",
    "load_model",
    "predict",
    "prepare",
    "train",
    "verify",
]

_Path = str | os.PathLike[str]


@failed_import_explained()
def load_config(
    files: Iterable[_Path] | None = (), bindings: Iterable[str] | Mapping[str, Any] | None = ()
) -> Config:
    """Reads gin files, then bindings, as lines or as a dictionary; later ones win."""
    from trainer.config.resolution import load

    # A gin file may import a module that imports TensorFlow.
    prepare_process()
    return load(files or (), bindings or ())


@failed_import_explained()
@progress_shown()
def estimate(
    config: Config | None = None,
    machines: str | Iterable[str] = (),
    *,
    target: float | None = None,
    benchmarks: Iterable[_Path] = (),
    prices: Mapping[str, float] | None = None,
    machine_table: _Path | None = None,
    spot: bool = False,
    assumptions: Mapping[str, float] | None = None,
    arguments: Iterable[str] = (),
) -> dict[str, Any]:
    """The hours and dollars of a run on each machine. `target` is a top-1 such as 0.8.

    `arguments` are the flags that give `train` this config, for each row's launch command.
    """
    from trainer.estimates.estimate import Options, estimate

    names = [machines] if isinstance(machines, str) else list(machines)
    files = [os.fspath(path) for path in benchmarks]
    table = os.fspath(machine_table) if machine_table else None
    options = Options(
        names, target, files, prices or {}, table, spot, assumptions or {}, list(arguments)
    )
    return Result(estimate(config or load_config(), options))


@failed_import_explained()
@progress_shown()
def train(
    config: Config,
    *,
    dry_run: bool = False,
    callbacks: Iterable[Callback] | None = (),
    machine: str | None = None,
    machine_table: _Path | None = None,
    spot: bool = False,
    launched_at: float | None = None,
) -> dict[str, Any]:
    """Trains or continues a run. After SIGTERM or Ctrl-C it saves and raises `errors.Stopped`.

    `launched_at` is the `time.monotonic` from which the run is billed, if not from now.
    """
    from trainer.machines import chosen_machine
    from trainer.records.run import RunFolder, Summary
    from trainer.runs.starting_point import StartingPoint
    from trainer.runtime.cluster import read_cluster
    from trainer.training import preflight

    monitor, callbacks = current_monitor(), list(callbacks or ())
    rented = chosen_machine(machine, os.fspath(machine_table) if machine_table else None, spot)
    of_machine: dict[str, Any] = rented.brings(read_cluster().machines) if rented else {}
    with callers_random_state_kept():
        if rented and not dry_run and config.input.staged_form == "auto":
            from trainer.estimates.staged_form import cheapest_form

            of_machine["Input.staged_form"] = cheapest_form(config, rented, spot)
        start = StartingPoint.of(config, of_machine)
        if not dry_run:
            summary = preflight.train(start, monitor, callbacks, rented, launched_at)
            return Result(summary).showing([RunFolder(config.run.model_dir or "").suspects_sheet])
        if rented:
            from trainer.estimates.dry_run import dry_run as dry_run_elsewhere

            plan = dry_run_elsewhere(start, rented, spot, monitor, callbacks)
        else:
            plan = preflight.dry_run(start, monitor, callbacks).to_json()
    return Result(format_version=Summary.VERSION, status="dry_run", **plan)


@failed_import_explained()
@progress_shown()
def evaluate(config: _Model) -> dict[str, Any]:
    """Scores a run, or `Model.weights`, on every validation image."""
    from trainer.inference.evaluate import evaluate

    with callers_random_state_kept():
        result = evaluate(_config_of(config), current_monitor())
    return Result(result).showing(result["files"])


@failed_import_explained()
@progress_shown()
def predict(
    config: _Model, files: _Path | Iterable[_Path], top: int = 5, *, listed: bool = True
) -> dict[str, Any]:
    """The likeliest classes of image files, and of those in folders.

    `listed=False` leaves the classes out of the result, for a table too large for memory.
    """
    from trainer.inference.predict import predict

    paths = [files] if isinstance(files, str | os.PathLike) else files
    with callers_random_state_kept():
        result = predict(
            _config_of(config), [os.fspath(path) for path in paths], top, current_monitor(), listed
        )
    maps = (path for one in result["predictions"] for path in one.get("heat_maps", ()))
    return Result(result).showing(maps)


@failed_import_explained()
@progress_shown()
def export(
    config: _Model, output: _Path, formats: str | Iterable[str] = (), *, int8: bool = False
) -> dict[str, Any]:
    """Writes the trained model to a new folder, in the formats that `--format` takes."""
    from trainer.inference.export import export

    kinds = [formats] if isinstance(formats, str) else list(formats)
    with callers_random_state_kept():
        return Result(export(_config_of(config), os.fspath(output), kinds, int8, current_monitor()))


@failed_import_explained()
def load_model(config: _Model) -> Any:
    """A float32 `tf_keras` model from normalised images to logits, with its trained weights.

    Its `classes` are the names in output order.
    """
    from trainer.runs.trained_model import locate

    trained = locate(_config_of(config))
    from trainer.inference.network import Network

    with callers_random_state_kept():
        model = Network(trained).model
    model.classes = tuple(trained.classes)
    return model


@failed_import_explained()
@progress_shown()
def prepare(
    source: _Path,
    destination: _Path,
    config: Config | None = None,
    *,
    seed: int = 0,
    short_side: int | None = None,
    decoded: bool = False,
    url: str | None = None,
) -> dict[str, Any]:
    """Converts a data set. `config` gives the `Input` settings that say how to read it."""
    from trainer.datasets.prepare.convert import Options, prepare

    options = Options(seed, short_side, url, (config or load_config()).input, decoded)
    return Result(prepare(os.fspath(source), os.fspath(destination), options, current_monitor()))


@failed_import_explained()
@progress_shown()
def verify(
    config: Config, contact_sheet: _Path | None = None, list_file: _Path | None = None
) -> dict[str, Any]:
    """Reads every image of `Input.data_dir`. What it finds is in `problems`, and is not raised."""
    from trainer.datasets.verify import verify
    from trainer.runs.known_pictures import request_of_training
    from trainer.runs.starting_point import StartingPoint

    config = StartingPoint.of(config).config
    sheet, table = (os.fspath(path) if path else None for path in (contact_sheet, list_file))
    as_for_a_run = functools.partial(request_of_training, config)
    result = verify(config.input, current_monitor(), sheet, table, as_for_a_run)
    return Result(result).showing([sheet])


def _config_of(model: _Model) -> Config:
    from trainer.runs.trained_model import config_of

    return config_of(model)


def __getattr__(name: str) -> Any:
    if name != "Classifier":
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    from trainer.inference.classifier import Classifier

    return Classifier
