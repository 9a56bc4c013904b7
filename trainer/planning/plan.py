"""How a recipe's batch is laid over the hardware, and all else that a run decides first."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from trainer.config import Config, Recipe, Role, keys
from trainer.config.recipe_checks import HIGH_FOR_ADAM
from trainer.config.user_code import network_name
from trainer.errors import UsageError
from trainer.models.footprint import Footprint, count_footprints
from trainer.monitor import counted
from trainer.planning.memory import count_slots, largest_micro_batch
from trainer.planning.schedule import Schedule, Stage, training_sizes
from trainer.records.run import Credit, DataDescription
from trainer.runtime import machine
from trainer.runtime.choices import Choices, ChosenDevices, Hardware, PlannedDevices

# A batch that has run on a device may exceed the estimate by this much, which is its margin.
_PROVEN_MARGIN = 1.25
# A race takes about a minute, and may save a quarter of the time. So it is repaid by four minutes
# of the slowest GPU's work, which is this many FLOPs.
_FLOPS_TO_REPAY_A_RACE = 2e15
# With fewer images, batch norm's statistics are mostly noise. Pretrained weights have better ones.
_FEWEST_FOR_BATCH_NORM, _FEWEST_TO_FINE_TUNE_IT = 4, 16


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    replicas: int
    accumulation_steps: int
    replica_batch: int
    """The images of one micro-batch, which is what batch norm sees."""

    @property
    def global_batch(self) -> int:
        return self.replicas * self.accumulation_steps * self.replica_batch


def check_divides(batch_size: int, replicas: int, accumulation: int | str) -> None:
    steps = accumulation if isinstance(accumulation, int) else 1
    parts = replicas * steps
    if batch_size % parts:
        lower = batch_size // parts * parts
        among = f"{replicas} replica{'s' if replicas > 1 else ''}"
        raise UsageError(
            f"Recipe.batch_size = {batch_size} does not divide among {among}"
            + (f" × Runtime.accumulation_steps = {steps}" if steps > 1 else "")
            + f". Use a multiple of {parts}, such as {lower or parts}."
        )


def lay_out(config: Config, replicas: int, largest: int) -> BatchLayout:
    """With `auto`, accumulates as little as brings a device's batch down to `largest` images."""
    steps = config.runtime.accumulation_steps
    check_divides(config.recipe.batch_size, replicas, steps)
    per_replica = config.recipe.batch_size // replicas
    if steps == "auto":
        largest = min(largest, config.recipe.max_micro_batch or largest)
        divisors = (n for n in range(1, per_replica + 1) if per_replica % n == 0)
        steps = next(n for n in divisors if per_replica // n <= largest)
    return BatchLayout(replicas, steps, per_replica // steps)


class EarlierLayout(NamedTuple):
    """How a run's last launch split its batch by itself, and for which device."""

    layout: BatchLayout
    device: str


def plan_batch(
    config: Config,
    devices: ChosenDevices,
    footprint: Footprint,
    earlier: EarlierLayout | None = None,
) -> BatchLayout:
    """On the same devices a run keeps its layout if that still fits, as batch norm would notice."""
    largest = largest_micro_batch(footprint, devices, config.input, config.recipe)
    if earlier and earlier.device == devices.hardware.name:
        proven = min(earlier.layout.replica_batch, int(largest * _PROVEN_MARGIN))
        if lay_out(config, devices.choices.replicas, proven) == earlier.layout:
            return earlier.layout
    return lay_out(config, devices.choices.replicas, largest)


def without_needless_race(config: Config, devices: ChosenDevices, flops: float) -> ChosenDevices:
    """Settles on the plain layers if a run of so many FLOPs is too short to repay a race."""
    choices = devices.choices
    if not race_is_due(config, choices) or flops / choices.replicas >= _FLOPS_TO_REPAY_A_RACE:
        return devices
    reason = "the run is too short to repay a race of the fused layers"
    plain = dataclasses.replace(choices, fused_layers=False, race=reason)
    return PlannedDevices(devices.hardware, plain, devices.memory_per_replica)


def batch_norm_images(config: Config, layout: BatchLayout) -> int:
    return layout.replica_batch * (layout.replicas if config.model.cross_replica_batch_norm else 1)


def freezes_statistics(config: Config, layout: BatchLayout) -> bool:
    """Whether batch norm is to normalise by the statistics that it has stored, and keep them."""
    model, is_few = config.model, batch_norm_images(config, layout) < _FEWEST_TO_FINE_TUNE_IT
    if model.batch_norm_statistics == "auto":
        return bool(model.weights) and is_few
    return model.batch_norm_statistics == "frozen"


def race_is_due(config: Config, choices: Choices) -> bool:
    undecided = config.runtime.fused_layers == "auto" and choices.race is None
    return undecided and choices.fused_layers and config.model.can_fuse


def checkpoint_copies(recipe: Recipe) -> int:
    """The tensors that a checkpoint holds for each weight."""
    return count_slots(recipe) + (2 if recipe.ema_decay else 1)


def evaluation_label(config: Config) -> str | None:
    """What sets this evaluation apart from one centre crop at the training size, if anything."""
    options = config.input
    extras = {
        "averaged weights": config.recipe.ema_decay,
        f"at {options.eval_size} px": options.eval_size != options.image_size,
        "averaged with the flipped image": options.eval_flip,
    }
    return ", ".join(words for words, used in extras.items() if used) or None


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    choices: Choices
    layout: BatchLayout
    schedule: Schedule
    data: DataDescription
    footprints: dict[int, Footprint]
    """The network's cost at each image size."""
    has_boxes: bool = True
    decoded_bytes: int = 0
    """The size of the files that are mapped into memory, if the data is decoded."""
    model_notes: tuple[str, ...] = ()
    class_weights: tuple[float, ...] = ()
    host_memory_bytes: int | None = None
    """The memory of another machine that this plan is for, or 0 if that is unknown."""
    is_imbalanced: bool = False
    credits: tuple[Credit, ...] = ()

    @property
    def footprint(self) -> Footprint:
        return self.footprints[self.config.input.image_size]

    @property
    def evaluation(self) -> str | None:
        return evaluation_label(self.config)

    @property
    def batch_norm_images(self) -> int:
        return batch_norm_images(self.config, self.layout)

    @property
    def frozen_statistics(self) -> bool:
        has_any = self.footprint.has_batch_norm
        return has_any and freezes_statistics(self.config, self.layout)

    @property
    def best_by(self) -> str:
        if self.config.run.best_by != "auto":
            return self.config.run.best_by
        if self.config.input.multi_label:
            return "mean_average_precision"
        by_class = self.config.recipe.class_weights == "balanced" or self.is_imbalanced
        return "mean_class_top_1" if by_class else "top_1"

    def check_batch_norm(self) -> None:
        is_left_to_us = self.config.model.batch_norm_statistics == "auto"
        has_any = self.footprint.has_batch_norm
        is_few = self.batch_norm_images < _FEWEST_FOR_BATCH_NORM
        if is_left_to_us and has_any and is_few and not self.frozen_statistics:
            layout = self.layout
            raise UsageError(
                f"Batch norm would see {counted(self.batch_norm_images, 'image')} at a time "
                f"(a batch of {layout.global_batch:,} over {counted(layout.replicas, 'replica')} "
                f"and {counted(layout.accumulation_steps, 'accumulation step')}), and cannot learn "
                f"from fewer than {_FEWEST_FOR_BATCH_NORM}. Give each replica a multiple of 8 with "
                "Recipe.batch_size, or lower Runtime.accumulation_steps or Input.image_size. To go "
                "on all the same, set Model.batch_norm_statistics = 'batch'."
            )

    @property
    def training_flops(self) -> int:
        if self.config.recipe.is_probe:
            return self.footprint.forward_flops * self.data.train_images
        stages = self.schedule.stages(self.config.input)
        per_row = sum(self.footprints[s.image_size].training_flops * len(s.steps) for s in stages)
        return per_row * self.layout.global_batch

    def stages_from(self, step: int) -> list[Stage]:
        return [s for s in self.schedule.stages(self.config.input) if s.steps.stop > step]

    @property
    def model_name(self) -> str:
        model = self.config.model
        return f"{model.name} {model.version}" if model.is_resnet else network_name(model)

    @property
    def notes(self) -> list[str]:
        """What a reader of the result needs to know."""
        recipe = self.config.recipe
        notes = [*self.data.notes, *self.model_notes]
        if self.config.input.crop_boxes and not self.has_boxes:
            notes.append(
                "The recipe crops around annotated boxes, but the training data has none, so "
                "crops are taken from the whole image. `prepare` keeps boxes that a source has."
            )
        options = self.config.input
        if (options.mixup_alpha or options.cutmix_alpha) and self.layout.replica_batch % 2:
            notes.append(
                f"Images are mixed in pairs, so one of each {self.layout.replica_batch} "
                "stays unmixed. Choose a Recipe.batch_size that makes the micro-batches even."
            )
        if self.layout.replica_batch > -(-recipe.batch_size // options.repeats):
            notes.append(
                f"A step has fewer micro-batches than Input.repeats = {options.repeats}, so batch "
                "norm sees copies of an image together."
            )
        if recipe.is_adaptive and self.schedule.peak_rate > HIGH_FOR_ADAM:
            notes.append(
                f"A peak rate of {self.schedule.peak_rate:g} is far above what {recipe.optimizer} "
                "takes. Try Recipe.learning_rate = 1e-3 with Recipe.scale_learning_rate = False."
            )
        if recipe.warmup_epochs > recipe.epochs > 0:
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
            "fused_layers": self.fused_layers,
            "race": self.choices.race,
            "all_reduce": self.choices.all_reduce,
            "half_precision_all_reduce": self.choices.half_precision_all_reduce,
            "workers": self.choices.workers,
            "replicas": self.layout.replicas,
            "batch_size": self.layout.global_batch,
            "accumulation_steps": self.layout.accumulation_steps,
            "batch_norm_images": self.batch_norm_images,
            "frozen_statistics": self.frozen_statistics,
            "best_by": self.best_by,
            "resize_on": self.choices.resize_on,
            "decoded_bytes": self.decoded_bytes or None,
            "fits_memory": self.fits_memory,
            "image_sizes": [stage.image_size for stage in self.schedule.stages(self.config.input)],
            "classes": len(self.data.classes),
            "train_images": self.data.train_images,
            "validation_images": self.data.validation_images,
            "test_images": self.data.test_images,
            "teacher": self.config.recipe.teacher,
            "credits": [credit.to_json() for credit in self.credits],
            "automatic": self.automatic,
            "epochs": self.config.recipe.epochs,
            "steps_per_epoch": self.schedule.steps_per_epoch,
            "total_steps": self.schedule.total_steps,
            "peak_learning_rate": self.schedule.peak_rate,
            "training_flops": self.training_flops,
            "evaluation": self.evaluation,
            "notes": self.notes,
        }

    @property
    def automatic(self) -> dict[str, Any]:
        """What the settings that fine-tuning leaves at `auto` have become."""
        config, values = self.config, self.config.settings()
        shown = (key for key in config.automatic if key in keys(Role.DERIVED))
        fine_tunes = config.model.weights or "Recipe.epochs" in config.automatic
        return {
            key: values[key] for key in sorted(shown) if fine_tunes and key != "Recipe.fine_tuning"
        }

    @property
    def fused_layers(self) -> bool | None:
        """Whether training uses the fused layers, or None until they have raced."""
        if self.frozen_statistics:
            return False
        if race_is_due(self.config, self.choices):
            return None
        return self.choices.fused_layers and self.config.model.can_fuse

    @property
    def fits_memory(self) -> bool | None:
        known = self.decoded_bytes and self.host_memory_bytes != 0
        return machine.can_cache(self.decoded_bytes, self.host_memory_bytes) if known else None


def make_plan(
    config: Config,
    devices: ChosenDevices,
    data: DataDescription,
    earlier_layout: EarlierLayout | None = None,
    teacher: Footprint | None = None,
    **facts: Any,
) -> Plan:
    """`facts` are the optional fields of `Plan`. For a built-in ResNet this needs no TensorFlow."""
    schedule = Schedule.for_data(config.recipe, data.train_images)
    footprints = count_footprints(config, len(data.classes), training_sizes(config.input), teacher)

    def plan_for(devices: ChosenDevices) -> Plan:
        layout = plan_batch(config, devices, footprints[config.input.image_size], earlier_layout)
        return Plan(
            config, devices.hardware, devices.choices, layout, schedule, data, footprints, **facts
        )

    plan = plan_for(devices)
    unraced = plan_for(without_needless_race(config, devices, plan.training_flops))
    # A run that began with a micro-batch which only the fused layers have room for still races.
    if not earlier_layout or unraced.layout == plan.layout:
        plan = unraced
    plan.check_batch_norm()
    return plan
