"""ConvNeXt as timm builds it, and its weights. Only `build` imports TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.config import Config, Model
from trainer.models import torch_format
from trainer.models.cards import Card
from trainer.models.torch_format import Tensor, with_bias
from trainer.registry import FAMILIES

if TYPE_CHECKING:
    import tf_keras

_PATCH, _KERNEL, _EXPANSION = 4, 7, 4


def _stages(model: Model) -> Iterator[tuple[str, int, list[str]]]:
    """Each stage's name, width and blocks."""
    options = model.network.options
    for stage, count in enumerate(options["blocks"]):
        blocks = [f"stages.{stage}.blocks.{number}" for number in range(count)]
        yield f"stages.{stage}", options["width"] << stage, blocks


def build(config: Config, num_classes: int) -> tf_keras.Model:
    import tf_keras as keras

    from trainer.models import layers

    def conv(name: str, filters: int, size: int = 1) -> Any:
        start = layers.small_normal()
        return layers.Conv2D(filters, size, size, kernel_initializer=start, name=name)

    model, options = config.model, config.model.network.options
    rates = iter(np.linspace(0, model.drop_path_rate, sum(options["blocks"])).tolist())
    images = layers.image_input(None)
    x = layers.layer_norm(model, "stem.1")(conv("stem.0", options["width"], _PATCH)(images))
    for stage, width, blocks in _stages(model):
        if width != x.shape[-1]:
            x = layers.layer_norm(model, f"{stage}.downsample.0")(x)
            x = conv(f"{stage}.downsample.1", width, 2)(x)
        for block in blocks:
            branch = keras.layers.DepthwiseConv2D(
                _KERNEL,
                padding="same",
                depthwise_initializer=layers.small_normal(),
                name=f"{block}.conv_dw",
            )(x)
            branch = layers.layer_norm(model, f"{block}.norm")(branch)
            branch = layers.Gelu()(conv(f"{block}.mlp.fc1", _EXPANSION * width)(branch))
            branch = layers.LayerScale(name=block)(conv(f"{block}.mlp.fc2", width)(branch))
            x = layers.residual(x, branch, next(rates))
    features = layers.layer_norm(model, "head.norm")(keras.layers.GlobalAveragePooling2D()(x))
    return layers.with_head(images, features, model, num_classes)


def network_in(card: Card) -> dict[str, Any] | None:
    if card.architecture not in FAMILIES["convnext"].networks:
        return None
    card.require_timm_arguments({"global_pool": "avg"})
    return {"Model.name": card.architecture}


def _tensors(model: Model, num_classes: int) -> Iterator[Tensor]:
    inputs = model.network.options["width"]
    yield from with_bias("stem.0", inputs, 3, _PATCH, _PATCH) + with_bias("stem.1", inputs)
    for stage, width, blocks in _stages(model):
        if width != inputs:
            yield from with_bias(f"{stage}.downsample.0", inputs)
            yield from with_bias(f"{stage}.downsample.1", width, inputs, 2, 2)
        for block in blocks:
            kernel, bias = with_bias(f"{block}.conv_dw", width, 1, _KERNEL, _KERNEL)
            yield kernel._replace(ours=f"{block}.conv_dw/depthwise_kernel", is_depthwise=True)
            yield bias
            yield from with_bias(f"{block}.norm", width)
            yield from with_bias(f"{block}.mlp.fc1", _EXPANSION * width, width, 1, 1)
            yield from with_bias(f"{block}.mlp.fc2", width, _EXPANSION * width, 1, 1)
            yield Tensor(f"{block}.gamma", f"{block}/gamma", (width,))
        inputs = width
    yield from with_bias("head.norm", inputs)
    if num_classes:
        yield from with_bias("head.fc", num_classes, inputs, ours="fc")


def _is_pointwise(key: str) -> bool:
    """timm's smallest ConvNeXts hold these as 1×1 convolutions, and the others as matrices."""
    return key.endswith((".fc1.weight", ".fc2.weight"))


def read(
    stored: Mapping[str, np.ndarray], model: Model, source: str, with_head: bool
) -> dict[str, np.ndarray]:
    stored = {
        key: value[..., None, None] if _is_pointwise(key) and value.ndim == 2 else value
        for key, value in stored.items()
        if with_head or not key.startswith("head.fc.")
    }
    tensors = list(_tensors(model, np.size(stored.get("head.fc.bias", ()))))
    torch_format.check_shapes(stored, {t.theirs: t.shape for t in tensors}, model.name, source)
    return torch_format.in_our_layout(stored, tensors)


def for_timm(variables: Mapping[str, np.ndarray], model: Model) -> dict[str, np.ndarray]:
    tensors = torch_format.in_their_layout(variables, _tensors(model, len(variables["fc/bias"])))
    if model.network.options["conv_mlp"]:
        return tensors
    return {
        key: value[..., 0, 0] if _is_pointwise(key) else value for key, value in tensors.items()
    }
