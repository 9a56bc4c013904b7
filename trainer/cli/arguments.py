"""The commands and their flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import trainer
from trainer.errors import UsageError, suggest

SETTING_OF_FLAG = {
    "data_dir": "Input.data_dir",
    "model_dir": "Run.model_dir",
    "allow_changes": "Run.allow_changes",
    "checkpoint": "Run.checkpoint",
}
_HELP = {
    "data_dir": "the data set, in any form that docs/data.md lists",
    "model_dir": "the run folder: checkpoints, TensorBoard logs and results",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _paths(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", metavar="FOLDER", help=_HELP[name])


def _gin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin_file",
        action="append",
        default=[],
        metavar="FILE",
        help="a gin file of your own, or a shipped one such as demo.gin; later ones win",
    )
    parser.add_argument(
        "--gin_param",
        "--gin_params",
        "--gin_bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="such as Recipe.epochs=50; these win over files, and later ones win",
    )


def _trained_model(parser: argparse.ArgumentParser) -> None:
    _paths(parser, "model_dir")
    parser.add_argument(
        "--checkpoint", choices=["latest", "best"], help="which of the run's (default: latest)"
    )


def _train(parser: argparse.ArgumentParser) -> None:
    """Train a model, or continue the run in --model_dir."""
    _paths(parser, "data_dir", "model_dir")
    _gin(parser)
    parser.add_argument("--dry_run", action="store_true", help="print the plan and stop")
    parser.add_argument(
        "--allow_changes",
        action="store_const",
        const=True,
        help="continue a run although its recipe or data has changed",
    )


def _evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a model on every validation image."""
    _paths(parser, "data_dir")
    _trained_model(parser)
    _gin(parser)


_COMMANDS = [_train, _evaluate]


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="resnet-trainer",
        description="Train ResNet-50 on ImageNet on GPUs, clusters and TPUs.",
        epilog="Exit codes: 0 done, 1 failed while running, 2 bad arguments, configuration or "
        "data, 128 + N stopped by signal N after saving.",
    )
    parser.add_argument("--version", action="version", version=trainer.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for declare in _COMMANDS:
        about = declare.__doc__
        command = commands.add_parser(declare.__name__[1:], help=about, description=about)
        declare(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.add_argument(
            "--verbose", action="store_true", help="show TensorFlow's logs, and tracebacks"
        )

    arguments, unknown = parser.parse_known_args(list(map(_with_underscores, words)))
    if unknown:
        command = commands.choices[arguments.command]
        word = unknown[0].partition("=")[0]
        hint = suggest(word, command._option_string_actions) if word.startswith("-") else ""
        if not hint and "=" in unknown[0] and hasattr(arguments, "gin_param"):
            hint = f" Each binding needs a flag of its own: --gin_param {unknown[0]}"
        raise UsageError(
            f"Unknown argument {unknown[0]}.{hint or f' See `{command.prog} --help`.'}"
        )
    return arguments


def _with_underscores(word: str) -> str:
    return re.sub(r"^--([\w-]+)", lambda flag: "--" + flag[1].replace("-", "_"), word)
