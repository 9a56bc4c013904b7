"""Tensors as PyTorch lays them out, in both directions, and torchvision's names for a ResNet's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trainer.errors import UsageError, abridge
from trainer.models import blueprint

_OF_BATCH_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_COUNTER = "num_batches_tracked"
# For each rank, where our axes lie in theirs.
_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


class Tensor(NamedTuple):
    theirs: str
    ours: str
    shape: tuple[int, ...]
    """The shape in PyTorch's layout."""
    is_depthwise: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return (2, 3, 0, 1) if self.is_depthwise else _AXES[len(self.shape)]


def with_bias(theirs: str, *shape: int, ours: str | None = None) -> list[Tensor]:
    """The tensors of a convolution, a dense layer or, with one size, a layer norm."""
    weight, bias = ("kernel", "bias") if len(shape) > 1 else ("gamma", "beta")
    return [
        Tensor(f"{theirs}.weight", f"{ours or theirs}/{weight}", shape),
        Tensor(f"{theirs}.bias", f"{ours or theirs}/{bias}", shape[:1]),
    ]


def unwrapped(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without what wrappers put before every name, as Lightning and torch.compile do."""
    tensors = {re.sub(r"^((module|_orig_mod)\.)+", "", key): value for key, value in stored.items()}
    while len(tensors) > 1 and len({key.partition(".")[0] for key in tensors}) == 1:
        tensors = {key.partition(".")[2]: value for key, value in tensors.items()}
    return tensors


def misfits(stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    problems = [f"{key} has no place" for key in sorted(stored.keys() - shapes.keys())]
    for key, shape in shapes.items():
        if key not in stored:
            problems.append(f"{key} is missing")
        elif stored[key].shape != shape:
            problems.append(f"{key} is {stored[key].shape}, not {shape}")
        elif stored[key].dtype.kind != "f" or not np.isfinite(stored[key]).all():
            problems.append(f"{key} does not hold finite floating-point numbers")
    return problems


def check_shapes(
    stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], name: str, source: str
) -> None:
    if problems := misfits(stored, shapes):
        raise UsageError(
            f"{source} does not fit {name}, which it is described as: {abridge(problems, 3)}. "
            "Fetch the weights and their config.json again."
        )


def in_our_layout(
    stored: Mapping[str, np.ndarray], tensors: Iterable[Tensor]
) -> dict[str, np.ndarray]:
    return {t.ours: stored[t.theirs].astype(np.float32).transpose(t.axes) for t in tensors}


def in_their_layout(
    variables: Mapping[str, np.ndarray], tensors: Iterable[Tensor]
) -> dict[str, np.ndarray]:
    return {
        t.theirs: np.ascontiguousarray(variables[t.ours].transpose(np.argsort(t.axes)))
        for t in tensors
    }


def _tensors(name: str, num_classes: int) -> Iterator[Tensor]:
    units = blueprint.units(name)
    for unit in units:
        shape = (unit.filters, unit.inputs, unit.size, unit.size)
        yield Tensor(f"{unit.conv}.weight", f"{unit.conv}/kernel", shape)
        for theirs, ours in _OF_BATCH_NORM.items():
            yield Tensor(f"{unit.norm}.{theirs}", f"{unit.norm}/{ours}", (unit.filters,))
    yield Tensor("fc.weight", "fc/kernel", (num_classes, units[-1].filters))
    yield Tensor("fc.bias", "fc/bias", (num_classes,))


def from_torch(
    stored: Mapping[str, np.ndarray], source: str, with_head: bool = True
) -> tuple[str, dict[str, np.ndarray]]:
    """Which ResNet this is, and its variables. Refuses unless every tensor has its place."""
    stored = unwrapped(stored)
    num_classes = np.size(stored.get("fc.bias", 0))
    name = min(
        blueprint.RESNETS,
        key=lambda name: len(stored.keys() ^ {t.theirs for t in _tensors(name, num_classes)}),
    )
    wanted = list(_tensors(name, num_classes))
    if not (with_head and any(key.startswith("fc.") for key in stored)):
        wanted = [tensor for tensor in wanted if not tensor.theirs.startswith("fc.")]
        stored = {key: value for key, value in stored.items() if not key.startswith("fc.")}
    if stored.keys().isdisjoint(tensor.theirs for tensor in wanted):
        raise UsageError(
            f"{source} does not hold a ResNet as torchvision and timm name it: its tensors are "
            f"{abridge(sorted(stored), 2) or 'none'}. Use one such as timm/resnet50.a1_in1k, or "
            "put the config.json of a ViT or a ConvNeXt beside it."
        )
    # The counters matter only to a batch norm without momentum.
    counters = {f"{unit.norm}.{_COUNTER}" for unit in blueprint.units(name)}
    stored = {key: value for key, value in stored.items() if key not in counters}
    problems = misfits(stored, {tensor.theirs: tensor.shape for tensor in wanted})
    if problems:
        raise UsageError(
            f"{source} does not fit {name}, the nearest model: {abridge(problems, 3)}. "
            "Use the whole weights of a plain ResNet-18, 34, 50, 101 or 152."
        )
    return name, in_our_layout(stored, wanted)


def to_torch(name: str, variables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = in_their_layout(variables, _tensors(name, len(variables["fc/bias"])))
    return tensors | {f"{u.norm}.{_COUNTER}": np.zeros((), np.int64) for u in blueprint.units(name)}
