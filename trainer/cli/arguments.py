"""The commands and their flags."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import trainer
from trainer.errors import UsageError, suggest

SETTING_OF_FLAG = {
    "data_dir": "Input.data_dir",
    "model_dir": "Run.model_dir",
    "weights": "Model.weights",
    "per_class": "Run.per_class_file",
    "predictions": "Run.predictions_file",
    "confusion": "Run.confusion_file",
    "mistakes": "Run.mistakes_file",
    "subset_outputs": "Run.subset_outputs",
    "split": "Run.eval_split",
    "embeddings": "Run.embeddings_file",
    "csv": "Run.csv_file",
    "heat_maps": "Run.heat_maps_dir",
    "keep_head": "Model.keep_head",
    "allow_changes": "Run.allow_changes",
    "trust_code": "Run.trust_code",
    "checkpoint": "Run.checkpoint",
    "holdout_fraction": "Input.holdout_fraction",
    "skip_damaged": "Input.skip_damaged",
}
_HELP = {
    "data_dir": "the data set, in any format that docs/data.md lists",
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


def _holdout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--holdout_fraction",
        type=float,
        metavar="SHARE",
        help="for class folders with no validation split: the share of each class to hold out",
    )


def _switch(parser: argparse.ArgumentParser, name: str, what: str) -> None:
    parser.add_argument(f"--{name}", action="store_const", const=True, help=what)


def _at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not lowest <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"it must be at least {lowest}, and below 2^31")
        return int(text)

    return whole_number


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError("it must be a number from 1 to 65535")
    return int(text)


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _accuracy(text: str) -> float:
    value = _positive(text.removesuffix("%"))
    if value > 100:
        raise argparse.ArgumentTypeError("it cannot be above 100%")
    # Rounded, or 75.7 / 100 would lie a hair above 0.757.
    return round(value / 100, 12) if value > 1 or text.endswith("%") else value


def _weights(parser: argparse.ArgumentParser, purpose: str) -> None:
    kinds = "a run folder, a Hugging Face name or a safetensors file"
    parser.add_argument("--weights", metavar="FILE_OR_NAME", help=f"{purpose}: {kinds}")
    _switch(parser, "trust_code", "let a run folder from someone else run the Python that it names")


def _trained_model(parser: argparse.ArgumentParser) -> None:
    _paths(parser, "model_dir")
    _weights(parser, "in place of a run")
    parser.add_argument(
        "--checkpoint", choices=["latest", "best"], help="which of the run's (default: latest)"
    )


def _machine_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--machine_table", metavar="FILE.csv", help="machines and prices of your own"
    )


def _machine_price(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    amount = amount.strip().removeprefix("$")
    return name.strip(), 0 if re.fullmatch(r"0+(\.0*)?", amount) else _positive(amount)


def _assumption(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        return name.strip(), float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER") from None


def _estimate(parser: argparse.ArgumentParser) -> None:
    """Estimate the hours and dollars of a run on each machine, before renting one."""
    parser.add_argument(
        "--machine",
        action="append",
        default=[],
        metavar="NAME",
        help="such as p4d.24xlarge or tpu-v5e-8, and as many as you like (default: all)",
    )
    parser.add_argument(
        "--target", type=_accuracy, help="rank the shipped recipes that reach this top-1, as 80"
    )
    parser.add_argument(
        "--benchmark",
        action="append",
        default=[],
        metavar="FILE",
        help="what `benchmark --output` wrote, which then is the basis for that hardware",
    )
    parser.add_argument(
        "--price",
        action="append",
        type=_machine_price,
        default=[],
        metavar="[MACHINE=]PRICE",
        help="the dollars an hour that you pay",
    )
    parser.add_argument(
        "--spot", action="store_true", help="use spot prices, and allow for restarts"
    )
    parser.add_argument(
        "--assume",
        action="append",
        type=_assumption,
        default=[],
        metavar="NAME=NUMBER",
        help="change an assumption about the overhead, such as boot_minutes=10",
    )
    _machine_table(parser)
    _gin(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    """Train a model, or with --model_dir alone continue that run under its own settings."""
    _paths(parser, "data_dir", "model_dir")
    _weights(parser, "fine-tune this, with a new head")
    _switch(parser, "keep_head", "keep the head of --weights, whose classes must be the data's")
    _gin(parser)
    _holdout(parser)
    _switch(parser, "skip_damaged", "count and pass over training images that cannot be decoded")
    parser.add_argument("--dry_run", action="store_true", help="print the plan and stop")
    parser.add_argument(
        "--machine",
        metavar="NAME",
        help="bill at the price of this machine of `estimate`; with --dry_run, plan for it",
    )
    parser.add_argument("--spot", action="store_true", help="bill at that machine's spot price")
    _machine_table(parser)
    _switch(parser, "allow_changes", "continue a run although its recipe or data has changed")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a model on every validation image."""
    _paths(parser, "data_dir")
    _trained_model(parser)
    parser.add_argument(
        "--per_class", metavar="FILE.csv", help="write each class's accuracy, precision and F1"
    )
    parser.add_argument("--predictions", metavar="FILE.csv", help="write each image's prediction")
    parser.add_argument(
        "--confusion", metavar="FILE.csv", help="write the confusion matrix, and FILE.png"
    )
    parser.add_argument("--split", choices=["validation", "test"], help="the one to score")
    parser.add_argument("--mistakes", metavar="FILE.png", help="draw the most confident mistakes")
    _switch(
        parser, "subset_outputs", "let only the data's classes compete, as for ImageNet-A and -R"
    )
    _gin(parser)


def _predict(parser: argparse.ArgumentParser) -> None:
    """Print the likeliest classes of images."""
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file, or a folder of them")
    _trained_model(parser)
    parser.add_argument("--top", type=_at_least(1), default=5, help="how many (default: 5)")
    parser.add_argument(
        "--embeddings", metavar="FILE.npz", help="write what the head takes of each image"
    )
    parser.add_argument("--csv", metavar="FILE.csv", help="write a row for each image")
    parser.add_argument(
        "--heat_maps", metavar="FOLDER", help="draw over each image what decided its class"
    )
    _gin(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    """Write the model for TensorFlow Serving, Keras, ONNX, LiteRT or PyTorch."""
    _trained_model(parser)
    parser.add_argument("--output", metavar="FOLDER", required=True, help="a new or empty folder")
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        help="savedmodel, keras, onnx, tflite or safetensors, and as many as you like "
        "(default: savedmodel and safetensors)",
    )
    parser.add_argument(
        "--int8", action="store_true", help="add a quantised and scored copy of tflite and onnx"
    )
    parser.add_argument(
        "--data_dir", metavar="FOLDER", help="pictures for --int8, in place of the run's own"
    )
    _gin(parser)


def _prepare(parser: argparse.ArgumentParser) -> None:
    """Convert a data set into shuffled TFRecord shards, or into decoded pixels."""
    parser.add_argument("source", metavar="SOURCE", help=_HELP["data_dir"] + ", or `imagenette`")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--seed", type=_at_least(0), default=0, help="of the shuffle (default: 0)")
    parser.add_argument(
        "--short_side", type=_at_least(1), metavar="PIXELS", help="shrink larger images to this"
    )
    parser.add_argument(
        "--decoded",
        action="store_true",
        help="store pixels, not JPEGs: several times the space, and many times as fast to read",
    )
    parser.add_argument("--url", help="a mirror to download imagenette from")
    _holdout(parser)
    _switch(parser, "skip_damaged", "leave out damaged images, and list them")
    _gin(parser)


def _verify(parser: argparse.ArgumentParser) -> None:
    """Read every image of a data set, and report what would make training go wrong."""
    _paths(parser, "data_dir", "model_dir")
    _weights(parser, "split the pictures as training from these would")
    parser.add_argument("--contact_sheet", metavar="FILE.png", help="draw some labelled images")
    parser.add_argument(
        "--list", metavar="FILE.csv", help="write each image's path, label, split and group"
    )
    _holdout(parser)
    _gin(parser)


def _benchmark(parser: argparse.ArgumentParser) -> None:
    """Time the training step and the input, here or over a sweep of Benchmark settings."""
    _paths(parser, "data_dir")
    parser.add_argument(
        "--output", metavar="FILE", help="keep the results; a sweep resumes from it"
    )
    _gin(parser)


def _tune(parser: argparse.ArgumentParser) -> None:
    """Search for faster settings that leave the recipe alone, and write them as a gin file."""
    _paths(parser, "data_dir")
    parser.add_argument("--output", metavar="FILE.gin", required=True)
    parser.add_argument("--minutes", type=_positive, default=20, help="the budget (default: 20)")
    _gin(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    """Make an HTML page, Markdown and CSV from run folders and benchmark files."""
    parser.add_argument("inputs", nargs="*", metavar="RUN_OR_BENCHMARK")
    parser.add_argument("--output", metavar="FOLDER", required=True)
    parser.add_argument(
        "--target",
        type=_accuracy,
        help="top-1, as 0.9 or 90%% (default: 75.7%% for ImageNet, else none)",
    )
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        metavar="[INPUT=]PRICE",
        help="dollars an hour (12.24), with the reserved price (12.24/8.4), or a machine in the "
        "dated table (p3.8xlarge)",
    )
    _machine_table(parser)
    parser.add_argument("--published", action="store_true", help="add three studies' figures")
    _gin(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    """Tell within minutes whether a run will work on this machine."""
    _paths(parser, "data_dir", "model_dir")
    _gin(parser)


def _serve_tpu(parser: argparse.ArgumentParser) -> None:
    """Serve this host's TPU chips to a pod's coordinator. Start it on every host."""
    parser.add_argument("--port", type=_port, default=8470, help="(default: 8470)")


_COMMANDS = [
    _estimate,
    _train,
    _evaluate,
    _predict,
    _export,
    _prepare,
    _verify,
    _benchmark,
    _tune,
    _report,
    _doctor,
    _serve_tpu,
]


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
    commands.add_parser("tensorboard", help="Run TensorBoard with the arguments that follow.")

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
