"""What preflight hands to the loop, and the opening of data that other commands share with it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from trainer.config import Config, Input, Role, Runtime, keys
from trainer.datasets.cache import IndexCache
from trainer.datasets.discovery import check_readable_in_place, discover, open_images
from trainer.datasets.image_set import ImageSet
from trainer.datasets.prepare.local_copy import in_staged_form
from trainer.datasets.source import Request, Source
from trainer.datasets.split import FileSplit
from trainer.errors import TrainerError, UsageError
from trainer.extending import Callback
from trainer.models.pretrained import Pretrained
from trainer.monitor import Monitor
from trainer.planning.plan import Plan, make_plan
from trainer.planning.plan_text import plan_rows
from trainer.records.pictures import PictureRecord
from trainer.records.run import Credit
from trainer.runs.teacher import Teacher
from trainer.runtime import process
from trainer.runtime.choices import ChosenDevices
from trainer.runtime.signals import bus_errors_handled


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    images: ImageSet
    pictures: PictureRecord
    cache: IndexCache
    class_weights: tuple[float, ...]
    pretrained: Pretrained | None
    teacher: Teacher | None
    callbacks: Sequence[Callback]
    credits: tuple[Credit, ...]
    resumes: bool
    """Whether the run folder holds this very run already."""
    backbone_has_seen: bool
    """Whether the first weights have trained on these pictures, so that no fold is new to them."""

    @property
    def is_assessed(self) -> bool:
        """Whether the run is calibrated, and looks for suspect labels."""
        return bool(self.config.model.weights) and not self.images.has_imagenets_classes

    def make_plan(self, devices: ChosenDevices, monitor: Monitor, **facts: Any) -> Plan:
        """Makes the plan and prints it. `facts` go to `make_plan`."""
        images = self.images
        plan = make_plan(
            self.config,
            devices,
            images.describe(),
            teacher=self.teacher.footprint if self.teacher else None,
            model_notes=try_user_code(self.config, len(images.outputs), self.resumes),
            has_boxes=images.splits["train"].has_boxes,
            decoded_bytes=images.mapped_bytes,
            class_weights=self.class_weights,
            is_imbalanced=images.is_imbalanced,
            credits=self.credits,
            **facts,
        )
        monitor.facts("Plan", plan_rows(plan))
        return plan


def try_user_code(config: Config, num_classes: int, resumes: bool = False) -> tuple[str, ...]:
    """Returns notes for the plan. It imports TensorFlow only if the user has bound some code."""
    if not any(callable(config.settings()[key]) for key in keys(Role.CODE)):
        return ()
    from trainer.training import extensions

    return tuple(extensions.examine(config, num_classes, resumes))


def find_data(options: Input, runtime: Runtime) -> Source:
    source = discover(options.data_dir, options)
    check_readable_in_place(source.root, source.packed, options)
    pod = process.tpu_name(runtime.tpu) if runtime.device == "auto" else None
    if pod and options.staged_form:
        raise UsageError(
            f"The hosts of the TPU {pod} cannot read a copy on this machine. Set "
            "Input.staged_form = None."
        )
    if pod and source.memory_mapped:
        raise UsageError(
            f"The hosts of the TPU {pod} cannot read {source.root}: decoded data is mapped into "
            "the memory of this process. For a pod, run `prepare` without --decoded, into gs://. "
            "On a single TPU VM, unset TPU_NAME and Runtime.tpu."
        )
    if pod and not source.root.startswith("gs://"):
        raise UsageError(
            f"The hosts of the TPU {pod} cannot read {source.root}. Copy the data to gs://, or on "
            "a single TPU VM unset TPU_NAME and Runtime.tpu."
        )
    return source


def open_data(runtime: Runtime) -> Callable[[Request], ImageSet]:
    """The function that opens a request's data, if the devices of `runtime` can read it."""

    def open_request(request: Request) -> ImageSet:
        request = in_staged_form(request)
        images = open_images(find_data(request.options, runtime), request)
        copied = any(isinstance(one, FileSplit) and one.copies for one in images.splits.values())
        if copied and runtime.device == "auto" and (pod := process.tpu_name(runtime.tpu)):
            raise UsageError(
                f"Some pictures in {images.root} need converting, and the hosts of the TPU {pod} "
                "cannot read this machine's cache. Run `resnet-trainer prepare` into gs://."
            )
        return images

    return open_request


def name_read_faults(
    images: ImageSet, abort: Callable[[TrainerError], None]
) -> contextlib.AbstractContextManager[None]:
    """Ends the process with a message where a mapped file would end it with a bus error."""

    def end_process() -> None:
        error = TrainerError(
            f"The disk failed to read a file in {images.root}. Check it, and resume."
        )
        try:
            with contextlib.suppress(OSError):
                images.check_unchanged()
        except UsageError as change:
            error = change
        abort(error)

    return bus_errors_handled(end_process) if images.mapped_bytes else contextlib.nullcontext()
