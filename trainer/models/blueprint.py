"""The shape of each ResNet, under torchvision's names and without TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

BLOCKS_PER_STAGE = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
WITHOUT_BOTTLENECKS = ("resnet18", "resnet34")


class Unit(NamedTuple):
    """A convolution and its batch norm."""

    conv: str
    norm: str
    inputs: int
    filters: int
    size: int
    stride: int


class Block(NamedTuple):
    units: list[Unit]
    shortcut: Unit | None


STEM = Unit("conv1", "bn1", inputs=3, filters=64, size=7, stride=2)


def blocks(name: str, version: str = "v1.5") -> Iterator[Block]:
    inputs = STEM.filters
    for stage, count in enumerate(BLOCKS_PER_STAGE[name]):
        for number in range(count):
            width, stride = 64 << stage, 2 if stage > 0 and number == 0 else 1
            # Each entry is a convolution's filters, kernel size and stride.
            if name in WITHOUT_BOTTLENECKS:
                convs = [(width, 3, stride), (width, 3, 1)]
            elif version == "v1":
                convs = [(width, 1, stride), (width, 3, 1), (4 * width, 1, 1)]
            else:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            prefix, outputs = f"layer{stage + 1}.{number}", convs[-1][0]
            shortcut = None
            if stride > 1 or inputs != outputs:
                names = (f"{prefix}.downsample.0", f"{prefix}.downsample.1")
                shortcut = Unit(*names, inputs, outputs, 1, stride)
            units = []
            for place, conv in enumerate(convs, start=1):
                units.append(Unit(f"{prefix}.conv{place}", f"{prefix}.bn{place}", inputs, *conv))
                inputs = conv[0]
            yield Block(units, shortcut)


def units(name: str) -> list[Unit]:
    rest = (unit for block in blocks(name) for unit in (block.shortcut, *block.units) if unit)
    return [STEM, *rest]


def is_frozen(layer: str, freeze: str | None) -> bool:
    """`freeze` is the last stage that does not train."""
    stages = ["stem", "layer1", "layer2", "layer3", "layer4", "backbone"]
    own = layer.partition(".")[0] if layer.startswith("layer") else "stem"
    return freeze is not None and stages.index(own) <= stages.index(freeze)
