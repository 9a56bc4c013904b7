"""Every tensor that a run must keep in order to continue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.models.factory import batch_norm_layers, build_model, named_variables
from trainer.models.fused_resnet import FusedResNet
from trainer.runs.checkpoints import AVERAGE, MODEL, Tensors, check_fit
from trainer.runtime.devices import Devices
from trainer.tf_internals import forward
from trainer.training import variables
from trainer.training.loss_scaler import LossScaler
from trainer.training.optimizers import ModelOptimizer


class ModelState:
    """The network on its devices, which is all that evaluation needs."""

    def __init__(self, config: Config, devices: Devices, num_classes: int) -> None:
        self.strategy, self.num_classes = devices.strategy, num_classes
        prefixes = [MODEL, AVERAGE] if config.recipe.ema_decay else [MODEL]
        with self.strategy.scope():
            models = [build_model(config, num_classes, devices.choices.precision) for _ in prefixes]
        self.model = models[0]
        self.final_model = models[-1]
        """The model to evaluate and export: the moving average, if there is one."""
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
    def __init__(
        self, config: Config, devices: Devices, num_classes: int, frozen_statistics: bool = False
    ) -> None:
        super().__init__(config, devices, num_classes)
        self.training_pass: Callable[[tf.Tensor], tf.Tensor] = (
            FusedResNet(self.model, config.model, fuse_pooling=devices.hardware.kind != "tpu")
            if devices.choices.fused_layers and config.model.can_fuse and not frozen_statistics
            else functools.partial(forward, self.model, training=True)
        )
        with self.strategy.scope():
            self.step = variables.new_variable(0, tf.int64)
            self.optimizer = ModelOptimizer(config.recipe, self.model)
            self.loss_scaler = LossScaler(
                devices.choices.precision, config.runtime.max_skipped_steps
            )
        if frozen_statistics or config.model.batch_norm_statistics == "frozen":
            # The optimizer has its weights by now, so their scales and offsets still train.
            for layer in batch_norm_layers(self.model):
                layer.trainable = False
        self.statistics = [
            statistic
            for layer in batch_norm_layers(self.model)
            if layer.trainable
            for statistic in (layer.moving_mean, layer.moving_variance)
        ]
        names = {
            id(variable): name.removeprefix(MODEL) for name, variable in self.variables.items()
        }
        for weight, slots in zip(self.optimizer.weights, self.optimizer.slots, strict=True):
            self.variables |= {f"{name}/{names[id(weight)]}": slot for name, slot in slots.items()}
        self.variables["step"] = self.step
        for name in ("scale", "good_steps", "skipped_steps", "streak", "failed_at"):
            self.variables[f"guard/{name}"] = getattr(self.loss_scaler, name)
        self.averaged = [
            (self.variables[MODEL + name.removeprefix(AVERAGE)], average)
            for name, average in self.variables.items()
            if name.startswith(AVERAGE) and average.dtype.is_floating
        ]
        """This pairs each variable of the model with its moving average."""
        for variable, average in self.averaged:
            variables.from_host(self.strategy, average, self.value(variable))

    def start_from(self, pretrained: Mapping[str, np.ndarray], keep_head: bool = False) -> None:
        def is_taken(name: str) -> bool:
            return keep_head or not name.startswith("fc/")

        taken = {name: value for name, value in pretrained.items() if is_taken(name)}
        for model in dict.fromkeys([self.model, self.final_model]):
            own = {name: v for name, v in named_variables(model).items() if is_taken(name)}
            check_fit(own, taken)
            for name, variable in own.items():
                variables.from_host(self.strategy, variable, taken[name])

    def with_own_slots(self, tensors: Tensors) -> Tensors:
        """Lets a run thaw or freeze layers after a checkpoint. A new slot starts at zero."""
        kinds = tuple(f"{name}/" for slots in self.optimizer.slots[:1] for name in slots)
        if not all(any(name.startswith(kind) for name in tensors) for kind in kinds):
            return tensors  # Another optimizer's, which `write` refuses.
        own = {name: self.value(v) for name, v in self.variables.items() if name.startswith(kinds)}
        return own | {k: v for k, v in tensors.items() if k in own or not k.startswith(kinds)}
