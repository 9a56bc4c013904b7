"""Model Garden's backbones under our float32 head. Importing this takes seconds."""

from __future__ import annotations

import tf_keras as keras
from official.vision.modeling import backbones
from official.vision.modeling.backbones.vit_specs import VIT_SPECS
from official.vision.modeling.layers.nn_layers import StochasticDepth

from trainer.config import Model
from trainer.models.layers import DropByImage, classifier, image_input, with_dropout
from trainer.tf_internals import drop_rate, nested_layers

# The published dropout and stochastic depth, by the start of the name. The first match holds.
_RATES = {
    "resnet_rs200": (0.25, 0.1),
    "resnet_rs": (0.25, 0.0),
    "efficientnet_b0": (0.2, 0.2),
    "efficientnet_b1": (0.2, 0.2),
    "efficientnet_b4": (0.4, 0.2),
    "efficientnet": (0.3, 0.2),
    "mobilenet": (0.2, 0.0),
    "vit": (0.0, 0.0),
}
_MOBILENETS = {"v1": "V1", "v2": "V2", "v3_small": "V3Small", "v3_large": "V3Large"}


def garden_model(config: Model, num_classes: int, image_size: int) -> keras.Model:
    dropout, depth = next(rates for start, rates in _RATES.items() if config.name.startswith(start))
    dropout = dropout if config.dropout == "auto" else config.dropout
    depth = depth if config.stochastic_depth == "auto" else config.stochastic_depth
    images = image_input(None if config.takes_any_size else image_size)
    backbone = _backbone(config, keras.layers.InputSpec(shape=images.shape), depth)
    for layer in nested_layers(backbone):
        if isinstance(layer, StochasticDepth):  # Its own draws are in no checkpoint.
            layer.call = DropByImage(drop_rate(layer) or 0, whole=True).call
    # Saved as one of Model Garden's classes, it would open only where that is imported.
    body = keras.Model(backbone.input, backbone.output[max(backbone.output)], name="backbone")
    features = keras.layers.GlobalAveragePooling2D()(body(images))
    logits = classifier(num_classes)(with_dropout(features, dropout))
    return keras.Model(images, logits, name=config.name)


def _backbone(config: Model, spec: keras.layers.InputSpec, depth: float) -> keras.Model:
    family, variant = config.name.split("_", 1)
    if family == "vit":
        shape = VIT_SPECS[f"vit-{variant}"]
        return backbones.VisionTransformer(
            input_specs=spec,
            patch_size=shape["patch_size"],
            hidden_size=shape["hidden_size"],
            dropout_rate=0.0,
            init_stochastic_depth_rate=depth,
            **shape["transformer"],
        )
    common = {
        "input_specs": spec,
        "norm_momentum": config.batch_norm_momentum,
        "norm_epsilon": config.batch_norm_epsilon,
    }
    if family == "mobilenet":
        name = f"MobileNet{_MOBILENETS[variant]}"
        return backbones.MobileNet(name, stochastic_depth_drop_rate=depth, **common)
    common |= {"se_ratio": 0.25, "activation": "swish"}
    if family == "efficientnet":
        return backbones.EfficientNet(
            variant, stochastic_depth_drop_rate=depth, se_inner_activation="swish", **common
        )
    return backbones.ResNet(
        int(variant.removeprefix("rs")),
        stem_type="v1",
        resnetd_shortcut=True,
        replace_stem_max_pool=True,
        init_stochastic_depth_rate=depth,
        **common,
    )
