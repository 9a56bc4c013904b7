"""Other people's weights, and our own exports: their network, classes, settings and licence."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.config import Config, Role, keys
from trainer.datasets.labels.classes import imagenet_classes, labels_in
from trainer.errors import UsageError, abridge
from trainer.models import positions, transformers_format, weight_files
from trainer.models.cards import Card, weight_format
from trainer.models.torch_format import from_torch, unwrapped
from trainer.records.run import Credit
from trainer.registry import FAMILIES, NETWORKS
from trainer.storage import hub

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_METADATA_KEY = "resnet_trainer"
# Short side to 256 with antialiasing, then the centre 224.
_TORCHVISION = {"Input.eval_transform": "resize_first", "Input.resize_method": "bilinear"}
# Under torchvision's normalisation. Its and timm's ImageNet weights show a mean pixel within 0.06
# of zero, and a mean and deviation of 0.5 would give 0.19.
_WHITE, _IMAGENETS_MEAN_WITHIN = 2.7, 0.12
_PLAIN = {"Model.version": "v1.5", "Model.blur": False, "Model.blur_pool": False}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    source: str
    name: str
    variables: Mapping[str, np.ndarray]
    classes: list[str]
    """It is empty for a backbone without a head."""
    has_names: bool
    """Whether the classes have names. If not, they are numbered."""
    settings: dict[str, Any]
    """How its images are to be prepared, and how its network differs from torchvision's."""
    credits: tuple[Credit, ...] = ()
    unknown_pixels: str | None = None
    """Why torchvision's mean and deviation cannot be assumed, if the weights state none."""
    antialiases_positions: bool = True
    thresholds: Sequence[float] = ()
    """An export's, for several labels to a picture."""
    trained_for: Sequence[str] = ()
    """The classes that the files name, also where their head is left out."""

    def at_image_size(self, config: Config) -> Pretrained:
        variables = positions.resampled(self.variables, config, self.antialiases_positions)
        return dataclasses.replace(self, variables=variables)

    def brings(self, given: Config, roles: Role) -> dict[str, Any]:
        """The settings of the network, and those of its own that have one of these roles."""
        if self.unknown_pixels and not given.bound & {"Input.mean", "Input.std"}:
            raise UsageError(
                f"No config.json gives the mean and deviation of {self.source}, and "
                f"{self.unknown_pixels}. Bind Input.mean and Input.std to its own, for pixels from "
                "0 to 1: pixels from 0 to 255 have a mean of 0 and a deviation of 0.00392."
            )
        own = {k: v for k, v in self.settings.items() if k in keys(Role.NETWORK | roles)}
        return _PLAIN | {"Model.name": self.name, "Model.pooling": "token"} | own

    def require_head(self) -> None:
        if not self.classes:
            raise UsageError(
                f"{self.source} is a backbone without a head, so it has no classes, and gives only "
                "embeddings, as with `predict --embeddings`. Fine-tune it with `train --weights`, "
                "without --keep_head, and use that run."
            )

    def with_head_for(self, classes: list[str], numbered: bool) -> Pretrained:
        """Puts the outputs in the order of the data's classes, which must be the head's own."""
        if not self.has_names or len(classes) != len(self.classes):
            own = abridge(self.classes) if self.has_names else "unnamed"
            raise UsageError(
                f"The head of {self.source} is for {len(self.classes):,} classes ({own}), and the "
                f"data has {len(classes):,} ({abridge(classes)}). Leave out --keep_head."
            )
        order = labels_in(self.classes, classes, numbered)
        head = {name: self.variables[name][..., order] for name in ("fc/kernel", "fc/bias")}
        return dataclasses.replace(self, variables={**self.variables, **head}, classes=classes)


def metadata(
    config: Config, classes: list[str], credits: Sequence[Credit], thresholds: Sequence[float] = ()
) -> dict[str, str]:
    """What `export` stores beside the tensors, for `load` to find."""
    # A ResNet's tensors tell its network.
    roles = Role.PREPROCESSING | Role.HEAD | (Role(0) if config.model.is_resnet else Role.NETWORK)
    settings = {key: config.settings()[key] for key in keys(roles)}
    described = {"format_version": _FORMAT_VERSION, "classes": classes, "settings": settings}
    described["credits"] = [credit.to_json() for credit in credits]
    described |= {"thresholds": thresholds} if config.input.multi_label else {}
    return {"format": "pt", _METADATA_KEY: json.dumps(described)}


def load(source: str, new_head: bool = False) -> Pretrained:
    """With `new_head`, any head is left out, and the result has no classes."""
    source = hub.canonical(source)
    path, folder = weight_files.files_at(_fetched(source) if hub.is_name(source) else source)
    tensors, metadata = weight_files.read(path, source)
    tensors = unwrapped(tensors)
    with _reading_the_description(source):
        card = Card.read(folder, source)
        credits = [_credit(source, folder, card)]
        if ours := metadata.get(_METADATA_KEY):
            classes, settings, credits = _from_export(json.loads(ours), source, credits)
        else:
            if transformers_format.holds(tensors) and not card.model_type:
                raise transformers_format.undescribed(source, "config.json")
            classes, settings = card.classes(), card.network() | card.preprocessing(not new_head)
        name, variables = _variables(tensors, settings, source, not new_head)
        count, trained_for = len(variables.get("fc/bias", ())), classes or ()
        classes = (classes or (imagenet_classes() if count == 1000 else [])) if count else []
        if classes and len(classes) != count:
            raise ValueError(f"it names {len(classes):,} classes for {count:,} outputs")
    family = NETWORKS[name].family
    if count and not ours:
        settings["Input.multi_label"] = card.takes_sigmoid(count)
    if new_head and not ours and family and (largest := FAMILIES[family].largest_fine_tuning_size):
        settings["Input.image_size"] = min(settings["Input.image_size"], largest)
    states_pixels = {"Input.mean", "Input.std"} <= settings.keys()
    return Pretrained(
        source,
        name,
        variables,
        classes or list(map(str, range(count))),
        bool(classes),
        _TORCHVISION | settings,
        tuple(credits),
        unknown_pixels=None if states_pixels else _against_torchvision(source, name, variables),
        antialiases_positions=bool(ours) or card.antialiases_positions,
        thresholds=json.loads(ours).get("thresholds", ()) if ours and count else (),
        trained_for=trained_for,
    )


def _fetched(name: str) -> str:
    def check(folder: str, files: list[str]) -> None:
        """What this refuses is not worth a long download."""
        with _reading_the_description(name):
            card = Card.read(folder, name)
            card.network()
            weight_files.require_tensors(name, files)
            card.preprocessing(predicts=False)

    return hub.fetch(name, check)


def _credit(source: str, folder: str | None, card: Card) -> Credit:
    revision = posixpath.basename(folder or "") if hub.is_name(source) else None
    return Credit.of(source, revision=revision, licences=card.licences())


@contextlib.contextmanager
def _reading_the_description(source: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"The description that comes with {source} is damaged ({error}). Fetch it again."
        ) from None


def _variables(
    tensors: Mapping[str, np.ndarray], settings: Mapping[str, Any], source: str, with_head: bool
) -> tuple[str, dict[str, np.ndarray]]:
    """The network's name, and its variables."""
    model = Config().updated({k: v for k, v in settings.items() if k in keys(Role.NETWORK)}).model
    if family := model.network.family:
        return model.name, weight_format(family).read(tensors, model, source, with_head)
    if transformers_format.holds(tensors):
        tensors = transformers_format.renamed(tensors)
    name, variables = from_torch(tensors, source, with_head)
    if (described := settings.get("Model.name", name)) != name:
        raise UsageError(
            f"{source} holds a {name}, but is described as a {described}. Fetch the weights and "
            "their config.json again."
        )
    return name, variables


def _against_torchvision(source: str, name: str, variables: Mapping[str, np.ndarray]) -> str | None:
    """Why weights that state no mean and deviation cannot be given torchvision's."""
    if NETWORKS[name].family:
        return f"those of a {name} differ from model to model"
    if _normalised_otherwise(variables, len(variables.get("fc/bias", ())) == 1000):
        return "its first batch norm shows that it was not trained with torchvision's"
    log.warning(
        "No config.json gives the mean and deviation of %s, so it is taken for a plain ResNet with "
        "torchvision's, unless Input.mean and Input.std are bound.",
        source,
    )
    return None


def _normalised_otherwise(variables: Mapping[str, np.ndarray], of_imagenet: bool) -> bool:
    """The first convolution is linear, so its batch norm remembers the training pixels."""
    kernel, means = variables["conv1/kernel"], variables["bn1/moving_mean"]
    gains = kernel.sum((0, 1)).T
    mean_pixel = np.linalg.lstsq(gains, means, rcond=None)[0]
    is_explained = np.sum((gains @ mean_pixel - means) ** 2) < 0.1 * np.sum(means**2)
    farthest = _IMAGENETS_MEAN_WITHIN if of_imagenet else _WHITE
    # No filter can answer more strongly than to white and black in its own pattern.
    strongest = np.sum((_WHITE * np.abs(kernel).sum((0, 1, 2))) ** 2 + 1)
    return bool(
        (is_explained and np.abs(mean_pixel).max() > farthest)
        or variables["bn1/moving_variance"].sum() > strongest
    )


def _from_export(
    described: Mapping[str, Any], source: str, of_the_file: list[Credit]
) -> tuple[list[str], dict[str, Any], list[Credit]]:
    """An export names what it was made from, unless an earlier release wrote it."""
    if described["format_version"] > _FORMAT_VERSION:
        raise UsageError(f"{source} was exported by a later release. Upgrade resnet-trainer.")
    credits = [Credit(**one) for one in described.get("credits", ())]
    is_known = "credits" in described and not hub.is_name(source)
    return (
        described["classes"],
        described["settings"],
        credits if is_known else of_the_file + credits,
    )
