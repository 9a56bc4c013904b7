"""The page that goes with an exported model: classes, preprocessing, recipe, scores and cost."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import yaml

from trainer.config import Config, Input
from trainer.config.user_code import network_name
from trainer.datasets.labels.classes import readable_name
from trainer.datasets.pictures import resolve_reading
from trainer.errors import printable
from trainer.inference.preprocess import FILE_NAME
from trainer.monitor import counted, format_dollars, format_duration
from trainer.planning.plan import evaluation_label
from trainer.records.run import Credit, Progress, RunDescription, RunFolder, Scores, TrainedAs
from trainer.runs.bill import stored_summary
from trainer.runs.trained_model import TrainedModel
from trainer.storage.text import csv_text, markdown_text
from trainer.version import VERSION

CARD, CLASSES = "README.md", "classes.csv"
_CLASSES_LISTED = 20
_OF_AN_ENHANCED_SCORE = {"Recipe.ema_decay", "Input.eval_image_size", "Input.eval_flip"}
_USES = {
    "savedmodel": "`serving_default` takes image files; `pixels` gives `logits` and `embeddings`",
    "keras": "From pixels to logits, in layers that can be trained further",
    "onnx": "From `pixels` to `logits` and `embeddings`",
    "tflite": "From `pixels` to `logits` and `embeddings`",
    "safetensors": "For timm, or torchvision's ResNet, which take normalised images",
}
_USES_WITH_SEVERAL_LABELS = {
    "savedmodel": "`serving_default` takes image files, and `pixels` pixels; both give "
    "`probabilities`",
    "keras": "From pixels to probabilities, in layers that can be trained further",
    "onnx": "From `pixels` to `labels`, `probabilities`, `logits` and `embeddings`",
    "tflite": "From `pixels` to `labels`, `probabilities`, `logits` and `embeddings`",
}
_USES_WITHOUT_A_HEAD = {
    "savedmodel": "`serving_default` takes image files and `pixels` pixels; both give `embeddings`",
    **dict.fromkeys(("onnx", "tflite"), "From `pixels` to `embeddings`"),
}
# Hugging Face takes these as they are, and any other licence under the name "other".
_LICENCE_ID = re.compile(
    r"apache-2\.0|mit|bsd(-\d-clause)?|cc0-1\.0|cc-by[a-z-]*-\d\.\d|[al]?gpl-\d\.\d"
)
_ROLES = {"weights": "Its first weights", "teacher": "Its teacher's weights"}
_METRICS = {
    "top_1": ("top-1", "accuracy"),
    "top_5": ("top-5", "top_5_accuracy"),
    "mean_class_top_1": ("mean per class", "recall"),
    "mean_average_precision": ("mAP", "mean_average_precision"),
    "mean_f1": ("mean F1", "f1"),
}
_SEVERAL_LABELS = (
    " A picture may have any number of them. Each one's probability is the sigmoid of its logit, "
    "and counts as a yes above that label's `threshold` there."
)


def classes_table(trained: TrainedModel) -> str:
    titles = ["output", "class", "name", "threshold"][: 3 + trained.config.input.multi_label]
    named = enumerate(zip(trained.classes, trained.calibration.thresholds.tolist(), strict=True))
    rows = ([n, name, readable_name(name), cut][: len(titles)] for n, (name, cut) in named)
    return csv_text(titles, rows)


def card(
    trained: TrainedModel,
    progress: Progress | None,
    files: Mapping[str, str],
    notes: Sequence[str],
    int8: Mapping[str, str],
) -> str:
    """`int8` says of each quantised file how it was made, and how it scores."""
    model, classes = trained.config.model, trained.classes
    name = "A custom network" if model.builder else model.name
    listed = ", ".join(_text(readable_name(one)) for one in classes[:_CLASSES_LISTED])
    several = trained.config.input.multi_label
    uses = (
        _USES | (_USES_WITH_SEVERAL_LABELS if several else {}) if classes else _USES_WITHOUT_A_HEAD
    )
    sections = {
        "Files": "\n".join(
            f"- `{file or 'saved_model.pb'}`: {uses[kind]}." for kind, file in files.items()
        ),
        "Classes": f"In output order: {listed}{', …' * (len(classes) > _CLASSES_LISTED)}. "
        f"`{CLASSES}` lists them all.{_SEVERAL_LABELS * several}"
        if classes
        else "",
        "Preprocessing": _preprocessing(trained.config.input),
        **(
            _training(trained, trained.source, cast(Progress, progress))
            if isinstance(trained.source, RunFolder)
            else {"Source": f"Converted from {_origin(trained.source.source)}, without training."}
        ),
        "Licence": _licence(trained.credits),
        "In int8": "\n".join(f"- `{file}`: {summary}" for file, summary in int8.items()),
        "Notes": "\n".join(f"- {_text(note)}" for note in notes),
    }
    purpose = f"for {len(classes):,} classes" if classes else "without a head"
    blocks = [_front_matter(trained, progress), f"# {name} {purpose}"]
    blocks.append(f"Exported by resnet-trainer {VERSION}.")
    blocks += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(blocks) + "\n"


def _front_matter(trained: TrainedModel, progress: Progress | None) -> str:
    """What Hugging Face reads from a model's README.md."""
    licences = sorted({name for credit in trained.credits for name in credit.licences})
    licences += ["unknown"] * (not licences or not all(one.licences for one in trained.credits))
    facts: dict[str, Any] = {"license": licences[0]}
    if licences != ["unknown"] and (len(licences) > 1 or not _LICENCE_ID.fullmatch(licences[0])):
        name = re.sub(r"[^a-z0-9.]+", "-", "-and-".join(licences))
        facts = {"license": "other", "license_name": name}
    bases = [one.name for one in trained.credits if one.role == "weights" and "/" in one.name]
    facts |= {"base_model": bases[0]} if bases else {}
    facts["pipeline_tag"] = f"image-{'classification' if trained.classes else 'feature-extraction'}"
    if progress and not isinstance(scored := _own_scores(trained, progress), str):
        metrics = [
            {"type": _METRICS[key][1], "name": _METRICS[key][0], "value": round(value, 4)}
            for key, value in scored.figures.items()
        ]
        data = {"name": "The run's validation images", "type": "imagefolder", "split": "validation"}
        result = {"task": {"type": "image-classification"}, "dataset": data, "metrics": metrics}
        facts["metrics"] = [metric["type"] for metric in metrics]
        facts["model-index"] = [{"name": network_name(trained.config.model), "results": [result]}]
    return f"---\n{yaml.safe_dump(facts, sort_keys=False)}---"


def _licence(credits: Sequence[Credit]) -> str:
    if not credits:
        return (
            "No licence is known. The model was made from no other weights, so the terms to check "
            "are those of its training pictures."
        )
    lines = (
        f"- {_ROLES[one.role]} are from {_text(one.name)}"
        f"{f' at revision {_text(one.revision)}' if one.revision else ''}: {_text(one.terms)}."
        for one in credits
    )
    return "\n".join([*lines, "", "Their terms may hold for this model too."])


def _text(value: object) -> str:
    return markdown_text(printable(str(value)))


def _origin(source: str) -> str:
    return _text(Credit.of(source).name)


def _preprocessing(options: Input) -> str:
    size, method, reading = options.eval_size, options.resize_method, resolve_reading(options)
    resize = (
        f"resize it to {size} × {size} ({method}, {'' if options.antialias else 'not '}antialiased)"
    )
    steps = {
        "resize_first": f"resize the short side to {int(size / options.eval_crop_fraction)} px "
        f"({method}, antialiased), and take the centre {size} × {size}",
        "crop_first": f"take a centre square of {options.eval_crop_fraction:.1%} of the short "
        f"side, and {resize}",
        "whole": f"take the whole picture, and {resize}",
    }
    done = {
        "turn it as its EXIF says": reading.upright,
        "lay any transparency over mid-grey": reading.over_grey,
        f"scale samples of more than 8 bits from {reading.sample_range}": isinstance(
            reading.sample_range, tuple
        ),
        f"shrink a huge one to a short side of {reading.shrink_to} px": reading.shrink_to,
        steps[options.eval_transform]: True,
    }
    return (
        f"`{FILE_NAME}` turns a file into pixels, with only Pillow and NumPy. Its steps are to "
        f"{'; '.join(words for words, is_done in done.items() if is_done)}. Pixels are RGB from 0 "
        f"to 255 in float32, shaped (images, {size}, {size}, 3). The model itself divides by 255, "
        f"subtracts {options.mean} and divides by {options.std}; only the safetensors leave that "
        "to you."
    )


def _training(trained: TrainedModel, folder: RunFolder, progress: Progress) -> dict[str, str]:
    saved, launches = (
        cast(TrainedAs, progress.trained_as),
        RunDescription.read(folder.description).launches,
    )
    settings, start = saved.settings, saved.settings["Model.weights"]
    of_the_rate = ("Recipe.batch_size", "Recipe.scale_learning_rate")
    peak = (
        Config()
        .updated({key: settings[key] for key in of_the_rate})
        .recipe.scaled_rate(settings["Recipe.learning_rate"])
    )
    recipe = (
        f"{f'Fine-tuned from {_origin(start)}' if start else 'Trained from scratch'} on "
        f"{saved.data.train_images:,} images: {counted(settings['Recipe.epochs'], 'epoch')} "
        f"planned, of {_text(settings['Recipe.optimizer'])} at batch "
        f"{settings['Recipe.batch_size']:,}, with a {settings['Recipe.schedule']} schedule from a "
        f"peak rate of {peak:.3g}. These weights are those of step {progress.step:,}."
    )
    if not settings["Recipe.epochs"]:
        recipe = (
            f"A linear head, fitted on {saved.data.train_images:,} images to the frozen features "
            f"of {_origin(start)}."
        )
    if teacher := next((one.plan["teacher"] for one in launches if one.plan.get("teacher")), None):
        recipe += f" They were distilled from {_origin(teacher)}."
    total, plan = stored_summary(folder) or progress.clock, launches[-1].plan if launches else {}
    devices = f"{plan.get('replicas')} × {_text(plan.get('device'))}"
    price = (
        "No price was given."
        if total.dollars is None
        else f"It cost {format_dollars(total.dollars)}."
    )
    took = f"The run took {format_duration(total.billed_seconds)} (h:mm:ss) on {devices}."
    return {
        "Recipe": recipe,
        "Scores": " ".join([_scores(trained, progress), *map(_text, saved.data.caveats)]),
        "How far to trust it": _trust(trained, progress),
        "Cost": f"{took} {price}",
    }


def _awaits_calibration(trained: TrainedModel, progress: Progress) -> bool:
    """A run of an earlier release, whose scores have no intervals, was never to be calibrated."""
    scores = [epoch.validation for epoch in progress.history if epoch.validation]
    is_assessed = progress.trained_as and progress.trained_as.settings["Model.weights"]
    is_new = any(one.main_interval for one in scores) and len(trained.classes) != 1000
    return bool(is_assessed and is_new and not trained.trust)


def _trust(trained: TrainedModel, progress: Progress) -> str:
    if _awaits_calibration(trained, progress):
        return (
            "The run did not end at this checkpoint, so its probabilities are not calibrated, any "
            "thresholds are 0.5, and it marks no picture as unfamiliar."
        )
    if not trained.trust or trained.overridden:
        return ""
    lines = []
    if folds := progress.cross_validation:
        measure = "top_1" if folds.top_1 is not None else "mean_average_precision"
        lines.append(
            f"Cross-validation on the training pictures gave {_METRICS[measure][0]} "
            f"{folds.shown(measure)}."
        )
    if progress.suspect_labels is not None:
        lines.append(f"The labels of {progress.suspect_labels:,} training pictures were in doubt.")
    if trained.config.recipe.class_weights == "balanced" and not trained.config.input.multi_label:
        lines.append("The probabilities take all classes to be equally common.")
    lines += [
        "The probabilities are calibrated. On the validation pictures they differed from how often "
        f"the model was right by {100 * trained.trust.reliability.error:.0f} points on average.",
        "The SavedModel, ONNX and LiteRT also give `unfamiliar`, for a picture unlike those that "
        "it trained on. Do not trust its class. About 3% of its own kind are marked too.",
    ]
    return "\n".join(f"- {line}" for line in lines)


class _Scored(NamedTuple):
    figures: dict[str, float]
    when: str
    scores: Scores


def _scores(trained: TrainedModel, progress: Progress) -> str:
    if isinstance(scored := _own_scores(trained, progress), str):
        return scored
    shown = (f"{_METRICS[key][0]} {scored.scores.shown(key)}" for key in scored.figures)
    return f"{scored.when}: {', '.join(shown)}."


def _own_scores(trained: TrainedModel, progress: Progress) -> _Scored | str:
    """The scores that these very weights got under these very settings, or why there are none."""
    own = next((epoch for epoch in progress.history if epoch.step == progress.step), None)
    if not (own and own.validation):
        return "This checkpoint was not evaluated in training. `resnet-trainer evaluate` scores it."
    found, label = own.validation, own.evaluation
    if trained.overridden:
        is_plain = trained.overridden <= _OF_AN_ENHANCED_SCORE and not evaluation_label(
            trained.config
        )
        if not (is_plain and own.plain_validation):
            return (
                f"This model has another {', '.join(sorted(trained.overridden))} than it was "
                "evaluated with. `resnet-trainer evaluate` with the same bindings scores it."
            )
        found, label = own.plain_validation, None
    left_out = {"top_5"} if len(trained.classes) <= 5 else set()
    if _awaits_calibration(trained, progress):  # Training scored it with fitted thresholds.
        left_out.add("mean_f1")
    figures = found.model_dump(include=_METRICS.keys() - left_out, exclude_none=True)
    enhanced = f" ({label})" if label else ""
    when = f" after epoch {own.epoch:.4g}" if own.epoch else ""
    ranges = ", with 95% intervals" if found.main_interval else ""
    return _Scored(figures, f"On {found.images:,} validation images{when}{enhanced}{ranges}", found)
