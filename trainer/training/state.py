"""Every tensor that a run must keep in order to continue."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.errors import UsageError, some_of
from trainer.models.factory import batch_norm_layers, build_model, named_variables
from trainer.runtime.devices import Devices
from trainer.training import variables
from trainer.training.guard import NumberGuard
from trainer.training.optimizer import Optimizer

Tensors = dict[str, np.ndarray]
MODEL = "model/"
AVERAGE = "average/"


class ModelState:
    """The network on its devices, which is all that evaluation needs."""

    def __init__(self, config: Config, devices: Devices, num_classes: int) -> None:
        self.strategy = devices.strategy
        prefixes = [MODEL, AVERAGE] if config.recipe.ema_decay else [MODEL]
        with self.strategy.scope():
            how = (devices.choices.precision, devices.choices.compiled_for)
            models = [build_model(config, num_classes, *how) for _ in prefixes]
        self.model = models[0]
        self.final_model = models[-1]
        """The one to evaluate and export: the moving average, if there is one."""
        self.variables = {
            prefix + name: variable
            for prefix, model in zip(prefixes, models, strict=True)
            for name, variable in named_variables(model).items()
        }

    def value(self, variable: Any) -> np.ndarray:
        return variables.to_host(self.strategy, variable)

    def read(self) -> Tensors:
        return {name: self.value(variable) for name, variable in self.variables.items()}

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        check_fit(self.variables, tensors)
        for name, variable in self.variables.items():
            variables.from_host(self.strategy, variable, tensors[name])


class TrainState(ModelState):
    def __init__(self, config: Config, devices: Devices, num_classes: int) -> None:
        super().__init__(config, devices, num_classes)
        with self.strategy.scope():
            self.step = variables.new_variable(0, tf.int64)
            self.optimizer = Optimizer(config.recipe, self.model)
            self.guard = NumberGuard(devices.choices.precision, config.runtime.max_skipped_steps)
        self.statistics = [
            statistic
            for layer in batch_norm_layers(self.model)
            if layer.trainable
            for statistic in (layer.moving_mean, layer.moving_variance)
        ]
        names = {
            id(variable): name.removeprefix(MODEL) for name, variable in self.variables.items()
        }
        for weight, velocity in zip(self.optimizer.weights, self.optimizer.velocities, strict=True):
            self.variables[f"momentum/{names[id(weight)]}"] = velocity
        self.variables["step"] = self.step
        for name in ("scale", "good_steps", "skipped_steps", "streak", "failed_at"):
            self.variables[f"guard/{name}"] = getattr(self.guard, name)
        self.averaged = [
            (self.variables[MODEL + name.removeprefix(AVERAGE)], average)
            for name, average in self.variables.items()
            if name.startswith(AVERAGE) and average.dtype.is_floating
        ]
        """Each variable of the model with its moving average."""
        for variable, average in self.averaged:
            variables.from_host(self.strategy, average, self.value(variable))

    def start_from(self, pretrained: Mapping[str, np.ndarray]) -> None:
        """Takes all but the head, which stays new."""
        for key, variable in self.variables.items():
            prefix, _, name = key.partition("/")
            if f"{prefix}/" in (MODEL, AVERAGE) and not name.startswith("fc/"):
                variables.from_host(self.strategy, variable, pretrained[name])


def check_fit(wanted: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    problems = [f"{name} is not in the model" for name in tensors if name not in wanted]
    for name, variable in wanted.items():
        if name not in tensors:
            problems.append(f"{name} is missing")
        elif tensors[name].shape != tuple(variable.shape):
            problems.append(f"{name} is {tensors[name].shape}, not {tuple(variable.shape)}")
    if problems:
        raise UsageError(
            f"The checkpoint does not match the model: {some_of(problems, 3)}. Use the model and "
            "classes that it was trained with, or another --model_dir."
        )


def model_tensors(tensors: Mapping[str, np.ndarray]) -> Tensors:
    return {name: value for name, value in tensors.items() if name.startswith(MODEL)}


def with_average(tensors: Tensors, wanted: bool) -> Tensors:
    """Lets a run that is allowed to change begin or end its moving average."""
    if not wanted:
        return {name: value for name, value in tensors.items() if not name.startswith(AVERAGE)}
    fresh = {AVERAGE + k.removeprefix(MODEL): v for k, v in model_tensors(tensors).items()}
    return fresh | tensors


def weights_sha256(tensors: Mapping[str, np.ndarray]) -> str:
    """Of the weights and batch-norm statistics, as raw bytes in the order of their names."""
    digest = hashlib.sha256()
    for _, value in sorted(model_tensors(tensors).items()):
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()
