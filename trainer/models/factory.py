"""Builds the network that the configuration names, ours or the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras as keras

from trainer.config import Config, Input
from trainer.errors import TrainerError, UsageError
from trainer.models.classics import alexnet, inception_v3, vgg16
from trainer.models.resnet import resnet

_CLASSICS = {"inception_v3": inception_v3, "vgg16": vgg16, "alexnet": alexnet}


def build_model(
    config: Config, num_classes: int, precision: str = "float32", compiled_for: str | None = None
) -> keras.Model:
    """A network from normalised images to logits, whose first weights depend on the seed alone."""
    # Keras numbers unnamed layers as it goes, and checkpoints find variables by name.
    keras.backend.reset_uids()
    keras.utils.set_random_seed(config.recipe.seed)
    earlier = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(precision)
    try:
        if config.model.builder:
            return _users_model(config.model.builder, num_classes, config.input)
        if classic := _CLASSICS.get(config.model.name):
            return classic(config.model, num_classes, config.input.image_size)
        return resnet(config.model, num_classes, config.runtime.space_to_depth, compiled_for)
    finally:
        keras.mixed_precision.set_global_policy(earlier)


def _users_model(builder: Callable[..., Any], num_classes: int, options: Input) -> keras.Model:
    image_size = options.image_size
    wanted = inspect.signature(builder).parameters
    offered = {"num_classes": num_classes} | (
        {"image_size": image_size} if "image_size" in wanted else {}
    )
    try:
        model = builder(**offered)
        if not isinstance(model, keras.Model):
            raise UsageError(
                f"Model.builder returned a {type(model).__module__}.{type(model).__name__}. It "
                "must return a tf_keras.Model: `import tf_keras`, since Keras 3 cannot be used."
            )
        logits = model(keras.Input((image_size, image_size, 3)), training=False)
    except TrainerError:
        raise
    except Exception as error:
        raise UsageError(
            f"Model.builder failed ({type(error).__name__}: {error}). It is called with "
            f"num_classes={num_classes}, and its model with {image_size} × {image_size} × 3 images."
        ) from None
    shape = getattr(logits, "shape", None)
    if shape is None or shape[1:] != tf.TensorShape([num_classes]):
        raise UsageError(
            f"The model of Model.builder gives outputs of shape {shape}, and the data has "
            f"{num_classes} classes. End it with Dense(num_classes)."
        )
    last = model.layers[-1] if model.layers else None
    activation = getattr(last, "activation", None)
    if isinstance(last, keras.layers.Softmax) or activation is keras.activations.softmax:
        raise UsageError("The model of Model.builder must give logits. Remove its softmax.")
    for name in ("start_image_size", "eval_image_size"):
        if size := getattr(options, name):
            try:
                model(keras.Input((size, size, 3)), training=False)
            except ValueError:
                raise UsageError(
                    f"The model of Model.builder does not take Input.{name} = {size}. Give it an "
                    f"input of shape (None, None, 3), or set Input.{name} = None."
                ) from None
    return model


def batch_norm_layers(model: keras.Model) -> list[Any]:
    return [m for m in model._flatten_layers() if isinstance(m, keras.layers.BatchNormalization)]


def named_variables(model: keras.Model) -> dict[str, Any]:
    """The model's variables under names that are unique, and the same under every strategy."""
    named: dict[str, Any] = {}
    for variable in model.variables:
        name = variable.name.removesuffix(":0")
        named[f"{name}.{len(named)}" if name in named else name] = variable
    return named
