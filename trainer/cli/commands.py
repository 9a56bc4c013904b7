"""Each command: calls the library, and words its result for a person."""

from __future__ import annotations

import dataclasses
import shlex
import shutil
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trainer
from trainer.cli.arguments import SETTING_OF_FLAG
from trainer.cli.display import as_text
from trainer.errors import UsageError, printable
from trainer.monitor import (
    counted,
    current_monitor,
    format_bytes,
    format_dollars,
    format_duration,
    format_score,
)
from trainer.runtime import platforms

if TYPE_CHECKING:
    from trainer.config import Config

_CLASSES_LISTED = 20
_OF_A_LABEL = {"average_precision": "AP", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_EXPORTED = {
    "saved_model": "SavedModel",
    "keras": "Keras",
    "onnx": "ONNX",
    "tflite": "LiteRT",
    "safetensors": "safetensors",
    "preprocess": "From a file to pixels",
    "model_card": "Model card",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]
    """What --json prints."""
    text: str
    exit_code: int = 0


def _config(arguments: Namespace) -> Config:
    """Flags beat bindings, which beat files, which beat a managed service's defaults."""
    managed = arguments.command in ("train", "doctor")
    platform = platforms.conventions() if managed else platforms.Conventions()
    flags = {key: getattr(arguments, flag, None) for flag, key in SETTING_OF_FLAG.items()}
    bindings = [f"{key} = {value!r}" for key, value in flags.items() if value is not None]
    config = trainer.load_config(
        platform.gin_files + arguments.gin_file,
        platform.gin_params + arguments.gin_param + bindings,
    )
    return config.updated({k: v for k, v in platform.defaults.items() if k not in config.bound})


def _accuracy(result: dict[str, Any], when: str = "") -> str:
    def shown(key: str) -> str:
        return format_score(result[key], result[f"{key}_interval"])

    if result["per_label"]:
        text = f"mAP {shown('mean_average_precision')}, mean F1 {shown('mean_f1')}"
    else:
        text = f"Top-1 {shown('top_1')}"
        text += f", top-5 {shown('top_5')}" if (result["classes"] or 1000) > 5 else ""
    if result["mean_class_top_1"] is not None:
        text += f", mean per class {shown('mean_class_top_1')}"
    text += f" on {result['eval_images']:,} {result.get('split', 'validation')} images{when}"
    for key, name in (("plain_top_1", "top-1"), ("plain_mean_average_precision", "mAP")):
        if result[key] is not None:
            plain = format_score(result[key], result["plain_interval"])
            text += f" ({result['evaluation']})\nPlain {name} {plain}"
    return "\n".join([text, *_per_label(result["per_label"] or {})])


def _per_label(per_label: dict[str, dict[str, Any]]) -> list[str]:
    if len(per_label) > _CLASSES_LISTED:
        return ["`evaluate --per_class FILE.csv` lists each label's scores."]
    rows = [
        [printable(name), f"{own['images']:,}"]
        + [
            "-" if own[key] is None else f"{own[key]:.{int(own['images'] > 3000)}%}"
            for key in _OF_A_LABEL
        ]
        for name, own in per_label.items()
    ]
    return [as_text(["Label", "Images", *_OF_A_LABEL.values()], rows)] if rows else []


def _last_and_best(result: dict[str, Any]) -> list[str]:
    from trainer.records.run import MEASURES, Scores

    if not result["eval_images"]:
        return []
    if not result["epoch"]:  # It is a probe.
        folds = result["cross_validation"] and Scores(**result["cross_validation"])
        measure = "mean_average_precision" if result["per_label"] else "top_1"
        return [_accuracy(result)] + (
            [f"Cross-validation on the training images: {MEASURES[measure]} {folds.shown(measure)}"]
            if folds
            else []
        )
    measure = result["best_by"]
    score = format_score(result[f"best_{measure}"], result["best_interval"])
    best = f"Best {MEASURES[measure]} {score}, at step {result['best_step']:,}"
    if result["best_step"] != result["step"]:
        best += "; --checkpoint best evaluates or exports it"
    return [_accuracy(result, " at the last evaluation"), best]


def estimate(arguments: Namespace) -> Outcome:
    own = [f"--gin_file={file}" for file in arguments.gin_file]
    own += [f"--gin_param={binding}" for binding in arguments.gin_param]
    own += [f"--machine_table={arguments.machine_table}"] if arguments.machine_table else []
    result = trainer.estimate(
        _config(arguments),
        arguments.machine,
        target=arguments.target,
        benchmarks=arguments.benchmark,
        prices=dict(arguments.price),
        machine_table=arguments.machine_table,
        spot=arguments.spot,
        assumptions=dict(arguments.assume),
        arguments=own,
    )
    from trainer.cli.estimate_text import estimate_text

    return Outcome(result, estimate_text(result))


def train(arguments: Namespace) -> Outcome:
    launched_at = time.monotonic()  # A user's gin file may import TensorFlow, which takes seconds.
    config = _config(arguments)
    result = trainer.train(
        config,
        dry_run=arguments.dry_run,
        machine=arguments.machine,
        machine_table=arguments.machine_table,
        spot=arguments.spot,
        launched_at=launched_at,
    )
    if arguments.dry_run:
        return Outcome(result, "")
    cost = "" if result["dollars"] is None else f", {format_dollars(result['dollars'])}"
    # In a virtual environment that is not active, the bare name would not be found.
    beside = Path(sys.executable).with_name("tensorboard")
    viewer = str(beside) if beside.exists() and not shutil.which("tensorboard") else "tensorboard"
    logs = config.run.tensorboard_dir or config.run.model_dir or ""
    curves = shlex.join([viewer, "--logdir", logs])
    if logs.startswith("s3://"):  # TensorBoard cannot read it.
        fetch = ["aws", "s3", "sync", logs, "logs", "--exclude", "checkpoints/*"]
        curves = f"{shlex.join(fetch)} && {viewer} --logdir logs"
    speed = f"{result['step']:,} steps at {result['images_per_second'] or 0:,.1f} images/s; "
    lines = [
        *([f"Stopped: {result['stop_reason']}."] if result["stop_reason"] else []),
        *_last_and_best(result),
        f"{'' if config.recipe.is_probe else speed}"
        f"{format_duration(result['train_seconds'])} of training, "
        f"{format_duration(result['billed_seconds'])} in all{cost}",
        *result["notes"],
    ]
    if doubted := result["suspect_labels"]:
        table = f"{config.run.model_dir or '.'}/suspect_labels.csv"
        lines.append(
            f"The labels of {counted(doubted, 'training image')} are in doubt: see {table}"
        )
    lines += [] if config.recipe.is_probe else [f"Curves: {curves}"]
    return Outcome(result, "\n".join(lines))


def evaluate(arguments: Namespace) -> Outcome:
    result = trainer.evaluate(_config(arguments))
    lines = [_accuracy(result), *result["notes"], *(f"Wrote {file}" for file in result["files"])]
    return Outcome(result, "\n".join(lines))


def predict(arguments: Namespace) -> Outcome:
    config = _config(arguments)
    listed = arguments.json or not config.run.csv_file
    result = trainer.predict(config, arguments.images, arguments.top, listed=listed)
    lines = []
    for prediction in [] if result["csv"] else result["predictions"]:
        doubt = "  (unfamiliar: unlike the training pictures)" if prediction["unfamiliar"] else ""
        lines.append(printable(prediction["file"]) + doubt)
        for guess in prediction["top"]:
            answer = "yes  " if guess["class"] in prediction.get("labels", ()) else "no   "
            lines.append(
                f"  {guess['probability']:6.1%}  {answer * ('labels' in prediction)}"
                f"{printable(guess['name'])}"
            )
    lines += [f"Predicted {counted(len(result['predictions']), 'image')}."] if result["csv"] else []
    lines += [f"Wrote {result[key]}" for key in ("embeddings", "csv", "heat_maps") if result[key]]
    lines += [f"Problem: {problem}" for problem in result["problems"]]
    return Outcome(result, "\n".join(lines), 2 if result["problems"] else 0)


def export(arguments: Namespace) -> Outcome:
    if arguments.data_dir and not arguments.int8:
        raise UsageError("--data_dir gives the pictures for --int8. Add that, or leave it out.")
    result = trainer.export(
        _config(arguments), arguments.output, arguments.format, int8=arguments.int8
    )
    lines = [f"{title}: {result[key]}" for key, title in _EXPORTED.items() if result[key]]
    lines += [
        f"{_EXPORTED[kind]} in int8: {one['file']}\n  {one['summary']}"
        for kind, one in result["int8"].items()
    ]
    return Outcome(result, "\n".join([*lines, *result["notes"]]))


def prepare(arguments: Namespace) -> Outcome:
    result = trainer.prepare(
        arguments.source,
        arguments.destination,
        _config(arguments),
        seed=arguments.seed,
        short_side=arguments.short_side,
        decoded=arguments.decoded,
        url=arguments.url,
    )
    lines = [
        f"{name}: {split['images']:,} images in {counted(split['shards'], 'shard')}"
        + (f", {split['skipped']:,} damaged ones left out" if split["skipped"] else "")
        for name, split in result["splits"].items()
    ]
    lines.append(f"{len(result['classes']):,} classes, {format_bytes(result['bytes'])}")
    lines.append(f"Use it with --data_dir {shlex.quote(result['destination'])}")
    return Outcome(result, "\n".join(lines))


def verify(arguments: Namespace) -> Outcome:
    result = trainer.verify(_config(arguments), arguments.contact_sheet, arguments.list)
    lines = [f"{result['form']}, {len(result['classes']):,} classes"] if result["form"] else []
    for name, split in result["splits"].items():
        counts = split["per_class"]
        if len(counts) > _CLASSES_LISTED:
            each = f"{min(counts.values()):,} to {max(counts.values()):,} a class; --json lists all"
        else:
            each = ", ".join(f"{printable(name)} {count:,}" for name, count in counts.items())
        lines += [f"{name}: {split['images']:,} images ({each})"] if counts else []
    lines += [f"Labels from {result['labels_from']}"] if result["labels_from"] else []
    lines += [f"Wrote {result['list']}"] if result["list"] else []
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    lines += [f"Problem: {problem}" for problem in result["problems"]] or ["No problems found."]
    return Outcome(result, "\n".join(lines), 2 if result["problems"] else 0)


def benchmark(arguments: Namespace) -> Outcome:
    config = _config(arguments)
    from trainer.benchmark import sweep
    from trainer.report.sources import Sweep
    from trainer.report.throughput import cells_table, sweep_rows

    file = sweep.benchmark(config, arguments.output, current_monitor())
    columns, cells, shared = cells_table(sweep_rows(Sweep("", file, None))).shown()
    lines = [as_text([column.title for column in columns], cells), shared]
    if any(result.shortened for result in file.results):
        lines.append(
            "The method was shortened to save time. For 5 runs of 100 steps after 10 of warm-up, "
            "set Benchmark.seconds_per_cell = None."
        )
    statuses = {result.status for result in file.results}
    failed = "failed" in statuses and "ok" not in statuses
    return Outcome(file.to_json(), "\n".join(filter(None, [*lines, file.verdict])), int(failed))


def tune(arguments: Namespace) -> Outcome:
    config = _config(arguments)
    from trainer.benchmark import tuning

    result = tuning.tune(config, arguments.output, arguments.minutes, current_monitor())
    usage = f"Use it with --gin_file {shlex.quote(arguments.output)}"
    return Outcome(result, tuning.overlay(result) + usage)


def report(arguments: Namespace) -> Outcome:
    config = _config(arguments)
    from trainer.report import job

    options = job.Options(
        arguments.target, arguments.price, arguments.published, config, arguments.machine_table
    )
    result = job.report(arguments.inputs, arguments.output, options)
    return Outcome(result, "\n".join([*result["findings"], f"Open {result['html']}"]))


def doctor(arguments: Namespace) -> Outcome:
    config = _config(arguments)
    from trainer.doctor.examination import examine

    checks = examine(config, current_monitor())
    failed = [check for check in checks if check.status == "failed"]
    result = {
        "ok": not failed,
        "checks": list(map(dataclasses.asdict, checks)),
        "problems": [check.message for check in failed],
    }
    lines = [f"{check.status:<8} {check.name:<21} {check.message}" for check in checks]
    lines.append("A run would fail." if failed else "Ready to train.")
    return Outcome(result, "\n".join(lines), 2 if failed else 0)


def serve_tpu(arguments: Namespace) -> Outcome:
    from trainer.runtime.tpu_host import serve

    serve(arguments.port)
