"""A run's epochs, image sizes and learning rate, as functions of its step."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from trainer.config import Input, Recipe
from trainer.errors import UsageError
from trainer.records.run import Rewarming

_SIZE_MULTIPLE = 32  # A ResNet's total stride.
_RAMP_MULTIPLE = 16


def training_sizes(options: Input) -> list[int]:
    first, last = options.start_image_size or options.image_size, options.image_size
    between = [size for size in range(first, last) if size % _SIZE_MULTIPLE == 0]
    if options.ramp_sizes:
        even = np.linspace(first, last, options.ramp_sizes)[1:-1]
        between = [round(size / _RAMP_MULTIPLE) * _RAMP_MULTIPLE for size in even]
    return sorted({first, *(size for size in between if first < size < last), last})


def _changeover(small: int, large: int, options: Input) -> float:
    """The size that a steady ramp has reached when the run goes from one size to the next."""
    if not options.ramp_sizes:
        return (small + large) / 2
    # The two sizes then have as many pixels in all as the ramp between them.
    return small + (large - small) * (small + 2 * large) / (3 * (small + large))


@dataclasses.dataclass(frozen=True)
class Stage:
    """Steps that train at one image size."""

    steps: range
    image_size: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    steps_per_epoch: int
    origin: int = 0
    """The step at which epoch 0 begins."""
    rewarming: Rewarming | None = None

    @classmethod
    def for_data(cls, recipe: Recipe, train_images: int) -> Schedule:
        if recipe.batch_size > train_images and not recipe.is_probe:
            raise UsageError(
                f"Recipe.batch_size = {recipe.batch_size} is more than the {train_images:,} "
                "training images. Lower it."
            )
        return cls(recipe, max(train_images // recipe.batch_size, 1))

    @property
    def total_steps(self) -> int:
        """A probe's one step is the fit of its head."""
        return max(self.step_at(self.recipe.epochs), 1)

    @property
    def peak_rate(self) -> float:
        return self.recipe.scaled_rate(self.recipe.learning_rate)

    @property
    def decay_epochs(self) -> list[float]:
        return [self.scaled(epoch) for epoch in self.recipe.decay_epochs]

    def scaled(self, epoch: float) -> float:
        """An epoch of the recipe at its reference length, moved to this run's length."""
        return epoch * self.recipe.epochs / self.recipe.reference_epochs

    def step_at(self, epoch: float) -> int:
        return self.origin + round(epoch * self.steps_per_epoch)

    def epoch_at(self, step: int) -> float:
        return 0 if self.recipe.is_probe else (step - self.origin) / self.steps_per_epoch

    def stages(self, options: Input) -> list[Stage]:
        """The size rises in a line over `resize_epochs`, in the steps of `training_sizes`."""
        sizes = training_sizes(options)
        first, last = sizes[0], sizes[-1]
        start, end = map(self.scaled, self.recipe.resize_epochs)
        changeovers = (_changeover(a, b, options) for a, b in itertools.pairwise(sizes))
        risen = ((size - first) / (last - first) for size in changeovers)
        changes = (min(self.step_at(start + r * (end - start)), self.total_steps) for r in risen)
        spans = itertools.pairwise([self.origin, *changes, self.total_steps])
        return [
            Stage(range(a, b), size) for (a, b), size in zip(spans, sizes, strict=True) if a < b
        ]

    def learning_rate(self, step: Any, ops: Any = np) -> Any:
        """The rate after `step` updates. In a graph, `step` is float32 and `ops` is TensorFlow."""
        recipe, peak, warm = self.recipe, self.peak_rate, self.step_at(self.recipe.warmup_epochs)

        def clipped(share: Any) -> Any:
            return ops.maximum(ops.minimum(share, 1.0), 0.0)

        if recipe.schedule == "step":
            rate = peak * ops.ones_like(step)
            for count, epoch in enumerate(self.decay_epochs, start=1):
                rate = ops.where(
                    step >= self.step_at(epoch), peak * recipe.decay_factor**count, rate
                )
        else:  # These start from the peak where the warm-up ends.
            done = clipped((step - warm) / max(self.total_steps - warm, 1))
            left = {
                "constant": ops.ones_like(done),
                "cosine": (1 + ops.cos(math.pi * done)) / 2,
                "linear": 1 - done,
                "polynomial": (1 - done) ** recipe.polynomial_power,
            }[recipe.schedule]
            final = recipe.scaled_rate(recipe.final_learning_rate)
            rate = final + (peak - final) * left
        if warm > self.origin:
            warm_up = ops.minimum((step - self.origin) / (warm - self.origin), 1.0)
            rate = rate * (warm_up + recipe.warmup_start * (1 - warm_up))
        if ramp := self.rewarming:
            left_of_ramp = clipped(1 - (step - ramp.step) / ramp.steps)
            rate = rate - left_of_ramp * ops.maximum(rate - ramp.rate, 0.0)
        return rate

    def next_epoch_end(self, step: int) -> int:
        return min(self.step_at(int(self.epoch_at(step)) + 1), self.total_steps)

    def ends_epoch(self, step: int) -> bool:
        return step >= self.total_steps or (step > self.origin and self.epoch_at(step).is_integer())

    def continuing(self, step: int, origin: int, steps_per_epoch: int) -> Schedule:
        """Keeps a saved run's step and epoch, even if an epoch now has another length."""
        epoch = (step - origin) / steps_per_epoch
        return dataclasses.replace(self, origin=step - round(epoch * self.steps_per_epoch))
