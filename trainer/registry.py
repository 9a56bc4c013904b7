"""Every built-in network and optimizer, with what checking and planning need to know of it.

An entry names its code, so that reading this table imports no TensorFlow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class Kept(NamedTuple):
    """A training step's peak memory on a GPU, in multiples of the products' outputs.

    `benchmarks.device_memory` measures it. The defaults suit the hungriest built-in network.
    """

    with_xla: float = 3.4
    without_xla: float = 5.5


@dataclasses.dataclass(frozen=True)
class Network:
    builder: str
    """`module:function` in trainer/models. It takes the config and the number of classes."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Whatever tells this network from the others of its builder."""
    image_size: int = 224
    """The default of `Input.image_size`."""
    smallest_size: int = 8
    patch_size: int = 1
    """The image size must be a multiple of this."""
    takes_any_size: bool = True
    """Whether one built model takes images of several sizes."""
    dropout: float = 0
    """What `Model.dropout = 'auto'` means."""
    stochastic_depth: float | None = 0
    """What `Model.stochastic_depth = 'auto'` means, or None if it has no residual branches."""
    family: str | None = None
    """Its entry in `FAMILIES`."""
    kept: Kept = Kept()


@dataclasses.dataclass(frozen=True)
class FineTuning:
    """What `auto` means in finetune.gin. The rates are AdamW's peak ones."""

    rate: float
    head_rate: float
    epochs: int = 5
    batch_size: int = 16


USUAL_FINE_TUNING = FineTuning(rate=1e-3, head_rate=3e-3, epochs=10, batch_size=32)
"""For a ResNet, and any other network that has no family."""


@dataclasses.dataclass(frozen=True)
class Family:
    """Networks under timm's names, whose pretrained weights are known by their config.json."""

    module: str
    """Its file in trainer/models, which has `build` and the functions of `cards.WeightFormat`."""
    networks: Mapping[str, Mapping[str, Any]]
    """The options of each network."""
    fine_tuning: FineTuning
    kept: Kept = Kept()
    smallest_size: int = 8
    largest_fine_tuning_size: int | None = None
    """Larger weights are fine-tuned at this size, unless another is bound."""


def _resnet(*blocks: int, bottlenecks: bool = True) -> Network:
    options = {"blocks": blocks, "bottlenecks": bottlenecks}
    return Network("resnet:resnet", options, kept=Kept(1.95, 2.1))


def _classic(name: str, **facts: Any) -> Network:
    facts["kept"] = Kept(2.35, 3)
    return Network(f"classics:{name}", takes_any_size=False, stochastic_depth=None, **facts)


def _garden(family: str, variant: str | int, **facts: Any) -> Network:
    return Network(f"garden:{family}", {"variant": variant}, **facts)


def _vit(variant: str, patch: int) -> Network:
    sizes = {"smallest_size": patch, "patch_size": patch, "takes_any_size": False}
    return _garden("vit", variant, kept=Kept(2.2, 4), **sizes)


def _mobilenet(variant: str, **facts: Any) -> Network:
    return _garden("mobilenet", variant, dropout=0.2, kept=Kept(2.4, 4.5), **facts)


def _transformer(size: str, patch: int, tokens: int = 1, scaled: bool = False) -> dict[str, Any]:
    """`tokens` come before the patches. With `scaled`, each branch ends in a layer scale."""
    width, depth, heads = {
        "tiny": (192, 12, 3),
        "small": (384, 12, 6),
        "medium": (512, 12, 8),
        "base": (768, 12, 12),
        "large": (1024, 24, 16),
        "huge": (1280, 32, 16),
    }[size]
    shape = {"width": width, "depth": depth, "heads": heads}
    return shape | {"patch": patch, "tokens": tokens, "scaled": scaled}


FAMILIES = {
    "vit": Family(
        "vit",
        {
            **{
                f"vit_{size}_patch{patch}_224": _transformer(size, patch)
                for size, patches in (
                    ("tiny", [16]),
                    ("small", [8, 16, 32]),
                    ("base", [8, 16, 32]),
                    ("large", [16, 32]),
                    ("huge", [14]),
                )
                for patch in patches
            },
            **{
                f"deit_{size}_distilled_patch16_224": _transformer(size, 16, tokens=2)
                for size in ("tiny", "small", "base")
            },
            **{
                f"deit3_{size}_patch16_224": _transformer(size, 16, scaled=True)
                for size in ("small", "medium", "base", "large")
            },
        },
        FineTuning(rate=5e-5, head_rate=2e-3),
        Kept(2, 3.35),
    ),
    "dinov2": Family(
        "vit",
        {
            f"vit_{size}_patch14{kind}_dinov2": _transformer(size, 14, tokens, scaled=True)
            for size in ("small", "base", "large")
            for kind, tokens in (("", 1), ("_reg4", 5))
        },
        FineTuning(rate=1e-5, head_rate=1e-3),
        Kept(2, 3.35),
        largest_fine_tuning_size=224,  # timm's 518 px take eight times the arithmetic.
    ),
    "convnext": Family(
        "convnext",
        {
            f"convnext_{size}": {"width": width, "blocks": blocks, "conv_mlp": width < 96}
            for size, width, blocks in (
                ("atto", 40, (2, 2, 6, 2)),
                ("femto", 48, (2, 2, 6, 2)),
                ("pico", 64, (2, 2, 6, 2)),
                ("nano", 80, (2, 2, 8, 2)),
                ("tiny", 96, (3, 3, 9, 3)),
                ("small", 96, (3, 3, 27, 3)),
                ("base", 128, (3, 3, 27, 3)),
                ("large", 192, (3, 3, 27, 3)),
                ("xlarge", 256, (3, 3, 27, 3)),
            )
        },
        FineTuning(rate=1e-4, head_rate=2e-3),
        Kept(2.15, 4.15),
        smallest_size=32,
    ),
}


def _member(family: str, options: Mapping[str, Any]) -> Network:
    patch = options.get("patch", 1)
    return Network(
        f"{FAMILIES[family].module}:build",
        options,
        smallest_size=max(patch, FAMILIES[family].smallest_size),
        patch_size=patch,
        takes_any_size=patch == 1,
        family=family,
        kept=FAMILIES[family].kept,
    )


NETWORKS = {
    "resnet18": _resnet(2, 2, 2, 2, bottlenecks=False),
    "resnet34": _resnet(3, 4, 6, 3, bottlenecks=False),
    "resnet50": _resnet(3, 4, 6, 3),
    "resnet101": _resnet(3, 4, 23, 3),
    "resnet152": _resnet(3, 8, 36, 3),
    "inception_v3": _classic("inception_v3", image_size=299, smallest_size=75),
    "vgg16": _classic("vgg16", smallest_size=32, dropout=0.5),
    "alexnet": _classic("alexnet", image_size=227, smallest_size=67, dropout=0.5),
    "resnet_rs50": _garden("resnet_rs", 50, image_size=160, dropout=0.25),
    "resnet_rs101": _garden("resnet_rs", 101, image_size=160, dropout=0.25),
    "resnet_rs152": _garden("resnet_rs", 152, image_size=192, dropout=0.25),
    "resnet_rs200": _garden("resnet_rs", 200, image_size=256, dropout=0.25, stochastic_depth=0.1),
    **{
        f"efficientnet_b{number}": _garden(
            "efficientnet", f"b{number}", image_size=size, dropout=dropout, stochastic_depth=0.2
        )
        for number, (size, dropout) in enumerate(
            [(224, 0.2), (240, 0.2), (260, 0.3), (300, 0.3), (380, 0.4)]
        )
    },
    "mobilenet_v1": _mobilenet("V1", stochastic_depth=None),
    "mobilenet_v2": _mobilenet("V2"),
    "mobilenet_v3_small": _mobilenet("V3Small"),
    "mobilenet_v3_large": _mobilenet("V3Large"),
    "vit_ti16": _vit("ti16", 16),
    "vit_s16": _vit("s16", 16),
    "vit_b16": _vit("b16", 16),
    "vit_b32": _vit("b32", 32),
    "vit_l16": _vit("l16", 16),
    **{
        name: _member(key, options)
        for key, family in FAMILIES.items()
        for name, options in family.networks.items()
    },
}
USER_NETWORK = Network("user_model:build", takes_any_size=False, stochastic_depth=None)
"""The entry for a model of `Model.builder`."""


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    name: str
    """Its class in trainer/training/optimizers.py, and its name in a run's plan."""
    slots: tuple[str, ...]
    """The tensors that it keeps for each weight, which plans for memory and disk space count."""
    adaptive: bool
    """Whether it sets the size of its own steps, as Adam does, and so needs a far lower rate."""


OPTIMIZERS = {
    "sgd": UpdateRule("SGD", ("momentum",), adaptive=False),
    "sgdw": UpdateRule("SGDW", ("momentum",), adaptive=False),
    "lars": UpdateRule("LARS", ("momentum",), adaptive=False),
    "adamw": UpdateRule("AdamW", ("momentum", "second_moment"), adaptive=True),
    "lamb": UpdateRule("LAMB", ("momentum", "second_moment"), adaptive=True),
}
