"""What the files that come with weights say: their network, classes, preprocessing and licence."""

from __future__ import annotations

import dataclasses
import importlib
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol, cast

import numpy as np
import yaml

from trainer import storage
from trainer.config import Model
from trainer.errors import UsageError
from trainer.models import transformers_format
from trainer.models.blueprint import RESNETS
from trainer.registry import FAMILIES
from trainer.storage.text import read_json, read_text

_OF_TRAINING_ALONE = (
    "num_classes",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "pos_drop_rate",
    "patch_drop_rate",
    "proj_drop_rate",
    "attn_drop_rate",
    "zero_init_last",
    "head_init_scale",
)
# Any other value computes something else with the very same tensors.
_TIMMS_RESNET = {"act_layer": "relu", "global_pool": "avg", "output_stride": 32}
_TRANSFORMERS_RESNET = {"hidden_act": "relu", "downsample_in_first_stage": False}


class WeightFormat(Protocol):
    """The functions of a family's file, apart from `build`."""

    def network_in(self, card: Card) -> dict[str, Any] | None:
        """The `Model` settings, or None for another family. It refuses an inexact variant."""

    def read(
        self, stored: Mapping[str, np.ndarray], model: Model, source: str, with_head: bool
    ) -> dict[str, np.ndarray]:
        """The network's variables. It refuses unless every tensor has its place."""

    def for_timm(self, variables: Mapping[str, np.ndarray], model: Model) -> dict[str, np.ndarray]:
        """The tensors that timm's network of the same name loads."""


def weight_format(family: str) -> WeightFormat:
    return cast(WeightFormat, importlib.import_module(f"trainer.models.{FAMILIES[family].module}"))


@dataclasses.dataclass(frozen=True)
class Card:
    source: str
    config: Mapping[str, Any]
    processor: Mapping[str, Any] | None = None
    readme: str = ""

    @classmethod
    def read(cls, folder: str | None, source: str) -> Card:
        def path_of(name: str) -> str | None:
            path = storage.join(folder or "", name)
            return path if folder and storage.store_for(path).exists(path) else None

        config, processor = (
            read_json(path) if path else None
            for path in map(path_of, ("config.json", "preprocessor_config.json"))
        )
        # timm names a repository after its architecture.
        if config is None and (of_timm := re.fullmatch(r"timm/(\w+)\.[\w.-]+(@.*)?", source)):
            config = {"architecture": of_timm[1]}
        readme = path_of("README.md")
        config = {} if config is None else config
        return cls(source, config, processor, read_text(readme) if readme else "")

    @property
    def architecture(self) -> str | None:
        """timm's name for the network."""
        return self.config.get("architecture")

    @property
    def model_type(self) -> str | None:
        """Transformers' name for the family, unless it only wraps one of timm's networks."""
        return None if self._wraps_timm else self.config.get("model_type")

    @property
    def _wraps_timm(self) -> bool:
        return self.config.get("model_type") == "timm_wrapper"

    def network(self) -> dict[str, Any]:
        """The `Model` settings. A ResNet's may lack its name, which its tensors tell."""
        for family in FAMILIES:
            if found := weight_format(family).network_in(self):
                return found
        if self.model_type == "resnet":
            self.require(self.config, _TRANSFORMERS_RESNET)
            return {"Model.version": "v1"} if self.config.get("downsample_in_bottleneck") else {}
        # Some variants, such as resnetaa50, compute something else with the very same tensors.
        name = self.model_type or self.architecture
        if name and name.removeprefix("tv_") not in RESNETS:
            raise self.refusal(f"is a {name}, which cannot be computed exactly here")
        self.require_timm_arguments(_TIMMS_RESNET)
        return {"Model.name": name.removeprefix("tv_")} if name else {}

    def classes(self) -> list[str]:
        config, given = self.config, self._pretrained_cfg
        names = config.get("label_names") or given.get("label_names") or config.get("labels")
        names = names or config.get("id2label") or []
        if isinstance(names, dict):
            names = [names[str(number)] for number in range(len(names))]
        names = list(map(str, names))
        return transformers_format.classes(names) if "model_type" in config else names

    def takes_sigmoid(self, outputs: int) -> bool:
        """Whether each output is a probability of its own, as Transformers' pipeline decides it."""
        problem = self.config.get("problem_type")
        if problem == "regression":
            raise UsageError(
                f"{self.source} was trained for regression, so its outputs are no probabilities. "
                "Fine-tune it as a classifier with `train --weights`, without --keep_head."
            )
        return problem == "multi_label_classification" or outputs == 1

    def licences(self) -> list[str]:
        """Those in the front matter of the README, and timm's."""
        front = re.match(r"\s*---\s*\n(.*?)\n---", self.readme, re.DOTALL)
        try:
            stated = dict(yaml.safe_load(front[1])) if front else {}
        except (yaml.YAMLError, TypeError, ValueError):
            stated = {}  # The licence is then shown as not known.
        named = stated.get("license_name") or stated.get("license")
        found = [
            *(named if isinstance(named, list) else [named]),
            self._pretrained_cfg.get("license"),
        ]
        names = (str(name).lower() for name in found if name)
        return [name for name in dict.fromkeys(names) if name != "unknown"]

    def preprocessing(self, predicts: bool) -> dict[str, Any]:
        """With `predicts`, a warning tells of any step that is only approximated."""
        if not self.model_type:
            given = self._pretrained_cfg
            settings = {f"Input.{key}": given[key] for key in ("mean", "std") if key in given}
            return settings | _timm_transform(given, self.source)
        if self.processor is None:
            raise transformers_format.undescribed(self.source, "preprocessor_config.json")
        return transformers_format.preprocessing(
            self.processor, self.model_type, self.source, predicts
        )

    @property
    def antialiases_positions(self) -> bool:
        """Whether the library that these weights come from resamples position embeddings so."""
        return self.model_type in (None, "dinov2_with_registers")

    @property
    def _pretrained_cfg(self) -> Mapping[str, Any]:
        return self.config.get("pretrained_cfg", self.config)  # The older files are flat.

    def require(self, given: Mapping[str, Any], plain: Mapping[str, Any]) -> None:
        for key, value in plain.items():
            if given.get(key, value) != value:
                raise self._built_with(key, given[key])

    def require_timm_arguments(self, plain: Mapping[str, Any], free: Collection[str] = ()) -> None:
        """An argument must be `free`, concern training alone, or have its `plain` value."""
        arguments = {key: self.config[key] for key in ("global_pool",) if key in self.config}
        for key, value in (arguments | (self.config.get("model_args") or {})).items():
            is_plain = {"in_chans": 3, **plain}.get(key, ...) == value
            if not is_plain and key not in (*_OF_TRAINING_ALONE, *free):
                raise self._built_with(key, value)

    def _built_with(self, key: str, value: object) -> UsageError:
        return self.refusal(f"is built with {key} = {value!r}, which changes what it computes")

    def refusal(self, fault: str) -> UsageError:
        return UsageError(
            f"{self.source} {fault}. Use a plain ResNet, ViT, DeiT or DINOv2, or one of timm's "
            "plain ConvNeXts, such as facebook/dinov2-small."
        )


def _timm_transform(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The preprocessing that `timm.data.resolve_data_config` would read from these keys."""
    *_, height, width = given.get("input_size", [224, 224])
    method, fraction = given.get("interpolation", "bilinear"), given.get("crop_pct", 0.875)
    transform = {"center": "resize_first", "squash": "whole" if fraction == 1 else None}.get(
        given.get("crop_mode", "center")
    )
    if height != width or method not in ("bilinear", "bicubic") or not transform or fraction > 1:
        raise UsageError(
            f"The config.json of {source} does not describe a bilinear or bicubic resize to a "
            "square, with a centre crop or none, which is all that can be reproduced. Use other "
            "weights."
        )
    return {
        "Input.image_size": height,
        "Input.resize_method": method,
        "Input.eval_crop_fraction": fraction,
        "Input.eval_transform": transform,
        "Input.antialias": transform == "whole",
    }
