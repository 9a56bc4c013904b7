"""Reads every image of a data set, and says what would make training go wrong."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from trainer import storage
from trainer.config import Input
from trainer.datasets import contact_sheet, picture_table, pictures, samples
from trainer.datasets.discovery import discover, index_and_check
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import IMAGENET_IMAGES, imagenet_names
from trainer.datasets.labels.label_sets import members
from trainer.datasets.shard_scan import Scan
from trainer.datasets.source import SPLITS, Request
from trainer.datasets.viewer import Reading
from trainer.datasets.workers import in_parallel
from trainer.errors import UsageError
from trainer.monitor import Monitor
from trainer.storage import outputs

_PICTURES_PER_SPLIT = 24


@dataclasses.dataclass
class _Findings:
    labels: list[int] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    pictures: list[tuple[Image.Image, int]] = dataclasses.field(default_factory=list)


def verify(
    options: Input,
    monitor: Monitor,
    sheet_path: str | None = None,
    list_path: str | None = None,
    as_for_a_run: Callable[[Request], Request] = lambda request: request,
) -> dict[str, Any]:
    """`as_for_a_run` adds to the request what a run or its weights know of the pictures."""
    result: dict[str, Any] = {
        "form": None,
        "classes": [],
        "labels_from": None,
        "list": None,
        "splits": {split: {"images": 0, "per_class": {}} for split in SPLITS},
        "problems": [],
        "warnings": [],
    }
    try:
        if sheet_path:
            outputs.check_replaceable(sheet_path, outputs.PICTURE)
        if list_path:
            _check_list_path(list_path := storage.absolute(list_path), options)
        request = as_for_a_run(Request(options, monitor=monitor, unsplit_as="validation"))
        source = discover(options.data_dir, request.options)
        images = index_and_check(source, request)
        if list_path and not images.table:
            raise UsageError(
                f"--list is for loose files, and {images.root} has {images.form}. Leave it out."
            )
    except UsageError as error:
        return result | {"problems": [str(error)]}

    if list_path:
        picture_table.write(images.table, list_path)
    if test := images.table.get("test"):
        per_name = collections.Counter(m for one in test.labels if one for m in members(one))
        result["splits"]["test"] = {
            "images": len(test.names),
            "per_class": dict(sorted(per_name.items())),
        }
    reading = pictures.AS_STORED if images.is_converted else images.reading(options)
    per_class, sheets = {}, []
    for name in filter(images.splits.__contains__, SPLITS):
        scan, shown = _read_split(images, name, reading, bool(sheet_path), monitor)
        per_class[name] = [
            scan.per_label.get(str(label), 0) for label in range(len(images.classes))
        ]
        result["splits"][name] = {
            "images": sum(scan.counts),
            "per_class": images.per_output(per_class[name]),
        }
        images.problems += scan.damage
        if name == "train" and images.splits[name].read_in_sequence:
            images.check_order(scan.in_class_order)
            images.check_mix(scan.few_classes_each)
        if shown:
            sheets.append(contact_sheet.draw(shown, name))
    images.check_classes(per_class)
    counts = {name: result["splits"][name]["images"] for name in SPLITS}
    try:
        # Validation alone serves `evaluate`, so that is no problem.
        dataclasses.replace(images, problems=[]).require("validation")
    except UsageError as error:
        images.problems.append(str(error))
    if sheet_path and sheets:
        _save(sheets, sheet_path)
    return result | {
        "form": images.form,
        "classes": images.outputs,
        "labels_from": images.labels_from,
        "list": list_path,
        "problems": list(dict.fromkeys(images.problems + images.doubts)),
        "warnings": _warnings(images, counts, source.packed or images.cannot_read_in_place),
    }


def _check_list_path(path: str, options: Input) -> None:
    if not path.lower().endswith(".csv") or path == storage.absolute(options.data_dir or "."):
        raise UsageError("--list writes a new table. Give it a name of its own that ends in .csv.")
    if storage.store_for(path).exists(path):
        raise UsageError(f"{path} exists, and may hold your corrections. Choose another name.")
    storage.check_writable(path)


def _read_split(
    images: ImageSet,
    name: str,
    reading: Reading,
    with_pictures: bool,
    monitor: Monitor,
) -> tuple[Scan, list[tuple[Image.Image, str]]]:
    split = images.splits[name]
    stride = math.ceil(split.images / _PICTURES_PER_SPLIT) if with_pictures else 0
    parts, sizes = itertools.tee(split.parts())
    starts = itertools.accumulate((part.images for part in sizes), initial=0)
    tasks = ((part, start, stride, reading) for part, start in zip(parts, starts, strict=False))

    scan, per_label, shown = Scan(), collections.Counter[int](), []
    with monitor.task(f"Reading {name}", split.images) as update:
        for found in in_parallel(_read_part, tasks, split.images, storage.is_remote(images.root)):
            per_label.update(found.labels)
            scan.counts.append(len(found.labels))
            scan.repeats += sum(a == b for a, b in itertools.pairwise(found.labels))
            scan.variety.append([len(found.labels), len(set(found.labels))])
            scan.damage += found.faults
            shown += [(picture, images.classes[label]) for picture, label in found.pictures]
            update(per_label.total(), "")
    scan.per_label = {str(label): count for label, count in per_label.items()}
    return scan, shown


def _read_part(task: tuple[samples.Part, int, int, Reading]) -> _Findings:
    part, start, stride, reading = task
    found = _Findings()
    for index, sample in enumerate(part.samples(), start):
        if isinstance(sample, samples.Fault):
            found.faults.append(str(sample))
            continue
        found.labels.append(sample.label)
        try:
            picture = pictures.decode(sample.content, reading)
        except pictures.BadImage as error:
            found.faults.append(str(samples.unreadable(sample.place, error)))
            continue
        if stride and index % stride == 0:
            found.pictures.append((ImageOps.fit(picture, (128, 128)), sample.label))
    return found


def _warnings(images: ImageSet, counts: dict[str, int], packed: str | None) -> list[str]:
    warnings = list(dict.fromkeys(images.notes))
    if not counts["train"]:
        warnings.append(
            "There is no training split, so this serves `evaluate` only. To train on loose files, "
            "hold some out with --holdout_fraction 0.1."
        )
    if any(name in imagenet_names() for name in images.classes):
        warnings += [
            f"The {name} split has {count:,} of full ImageNet's {IMAGENET_IMAGES[name]:,} images."
            for name, count in counts.items()
            if 0 < count < IMAGENET_IMAGES[name]
        ]
    if packed:
        warnings.append(f"It needs `resnet-trainer prepare` before training, as {packed}.")
    return warnings


def _save(sheets: list[Image.Image], path: str) -> None:
    page = Image.new("RGB", (sheets[0].width, sum(sheet.height for sheet in sheets)))
    for sheet, top in zip(sheets, [0, sheets[0].height], strict=False):
        page.paste(sheet, (0, top))
    outputs.write_picture(path, page)
