"""How a recipe's batch is laid over the hardware, and the plan that a run prints first."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from trainer.config import Config
from trainer.errors import UsageError
from trainer.records.run import DataDescription
from trainer.runtime.choices import Choices, Hardware
from trainer.training.timeline import Timeline

if TYPE_CHECKING:
    from trainer.models.footprint import Footprint

# Peak memory as a multiple of the convolutions' outputs. With XLA, this admits the batches known
# to fit ResNet-50 on a 16 GB V100: 256 in half precision and 128 in float32.
_MEMORY_PER_ACTIVATION = {True: 2.3, False: 3.2}
_BYTES_PER_PARAMETER = 20  # Weight, momentum, gradient, accumulator and packed copy.
_USABLE_MEMORY = 0.9


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    replicas: int
    accumulation_steps: int
    replica_batch: int
    """Images in one forward pass on one device, which is what batch norm sees."""

    @property
    def global_batch(self) -> int:
        return self.replicas * self.accumulation_steps * self.replica_batch


def check_divides(batch_size: int, replicas: int, accumulation: int | str) -> None:
    steps = accumulation if isinstance(accumulation, int) else 1
    parts = replicas * steps
    if batch_size % parts:
        lower = batch_size // parts * parts
        among = f"{replicas} replica{'s' * (replicas > 1)}"
        raise UsageError(
            f"Recipe.batch_size = {batch_size} does not divide among {among}"
            + (f" × Runtime.accumulation_steps = {steps}" if steps > 1 else "")
            + f". Use a multiple of {parts}, such as {lower or parts}."
        )


def images_that_fit(footprint: Footprint, choices: Choices, memory_bytes: float) -> int:
    value_bytes = 4 if choices.precision == "float32" else 2
    per_image = footprint.activations * value_bytes * _MEMORY_PER_ACTIVATION[choices.xla]
    free = memory_bytes * _USABLE_MEMORY - footprint.parameters * _BYTES_PER_PARAMETER
    return max(int(free / max(per_image, 1)), 1)


def lay_out(config: Config, replicas: int, fitting: int) -> BatchLayout:
    """With `auto`, accumulates as little as brings a device's batch down to `fitting` images."""
    steps = config.runtime.accumulation_steps
    check_divides(config.recipe.batch_size, replicas, steps)
    per_replica = config.recipe.batch_size // replicas
    if steps == "auto":
        divisors = (n for n in range(1, per_replica + 1) if per_replica % n == 0)
        steps = next(n for n in divisors if per_replica // n <= fitting)
    return BatchLayout(replicas, steps, per_replica // steps)


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    choices: Choices
    layout: BatchLayout
    timeline: Timeline
    data: DataDescription
    footprint: Footprint

    @property
    def model_name(self) -> str:
        model = self.config.model
        if model.builder:
            return repr(model.builder)
        return f"{model.name} {model.version}" if model.name.startswith("resnet") else model.name

    @property
    def notes(self) -> list[str]:
        """What a reader of the result needs to know."""
        recipe = self.config.recipe
        notes = list(self.data.notes)
        if recipe.warmup_epochs > recipe.epochs:
            notes.append(
                f"The run ends within its {recipe.warmup_epochs:g} warm-up epochs, before the "
                "peak rate. Lower Recipe.warmup_epochs."
            )
        return notes

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model_name,
            "parameters": self.footprint.parameters,
            "device": self.hardware.name,
            "strategy": self.choices.strategy,
            "precision": self.choices.precision,
            "xla": self.choices.xla,
            "all_reduce": self.choices.all_reduce,
            "workers": self.choices.workers,
            "replicas": self.layout.replicas,
            "batch_size": self.layout.global_batch,
            "accumulation_steps": self.layout.accumulation_steps,
            "batch_norm_images": self.layout.replica_batch,
            "classes": len(self.data.classes),
            "train_images": self.data.train_images,
            "validation_images": self.data.validation_images,
            "epochs": self.config.recipe.epochs,
            "steps_per_epoch": self.timeline.steps_per_epoch,
            "total_steps": self.timeline.total_steps,
            "peak_learning_rate": self.timeline.peak_rate,
            "notes": self.notes,
        }

    def rows(self) -> list[tuple[str, str]]:
        config, choices, layout, data = self.config, self.choices, self.layout, self.data
        recipe, timeline = config.recipe, self.timeline

        def chosen(setting: str, text: str) -> str:
            return f"{text} (auto)" if setting in choices.automatic else text

        devices = f"{choices.replicas} × {self.hardware.name}"
        devices += " (CPU)" * (self.hardware.kind == "cpu")
        devices += f" on {choices.workers} workers" * (choices.workers > 1)
        all_reduce = f", {choices.all_reduce}" if choices.all_reduce else ""
        schedule: str = recipe.schedule
        if schedule == "step":
            epochs = ", ".join(f"{epoch:.3g}" for epoch in timeline.decay_epochs)
            schedule = f"×{recipe.decay_factor:g} at epochs {epochs}"
        rows = {
            "Devices": devices,
            "Strategy": chosen("strategy", choices.strategy) + all_reduce,
            "Precision": chosen("precision", choices.precision)
            + chosen("xla", f", XLA {'on' if choices.xla else 'off'}"),
            "Model": f"{self.model_name}, {self.footprint.parameters:,} parameters, "
            f"{config.input.image_size} px",
            "Data": f"{data.train_images:,} training and {data.validation_images:,} validation "
            f"images in {len(data.classes):,} classes ({data.form})",
            "Batch": f"{layout.global_batch:,} = {layout.replicas} (replicas) × "
            f"{layout.accumulation_steps} (accumulation) × {layout.replica_batch} "
            "(images that batch norm sees)",
            "Steps": f"{timeline.total_steps:,} = {recipe.epochs:g} epochs of "
            f"{timeline.steps_per_epoch:,}",
            "Rate": f"peak {timeline.peak_rate:.4g} at epoch {recipe.warmup_epochs:g}, "
            f"then {schedule}",
        }
        if config.runtime.price_per_hour is not None:
            rows["Price"] = f"${config.runtime.price_per_hour:,.2f} an hour"
        return [*rows.items(), *(("Note", note) for note in self.notes)]
