"""Transformers' class names and image processors, and its ResNets in torchvision's terms."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.datasets.labels.classes import fold_case, imagenet_names
from trainer.errors import UsageError

log = logging.getLogger(__name__)

_PARTS = {"convolution": ("conv", 0), "normalization": ("bn", 1)}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}
_WARPED_FROM = 384  # From this size on, Transformers squeezes the whole image into the square.
# What each class of processor does where its file is silent.
_CROPS = {"do_center_crop": True, "crop_size": 224, "resample": 3}
_OF_CLIP = {
    "size": {"shortest_edge": 224},
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": _CROPS | {"size": 256},
    "Bit": _CROPS | _OF_CLIP,
    "CLIP": _CROPS | _OF_CLIP,
    "ConvNext": {"size": _WARPED_FROM, "crop_pct": 0.875, "resample": 3},
}
_USUAL_PROCESSOR = {"vit": "ViT", "deit": "DeiT", "resnet": "ConvNext"}


def holds(tensors: Mapping[str, np.ndarray]) -> bool:
    firsts = ("embedder.embedder.convolution.weight", "patch_embeddings.projection.weight")
    return any(key.endswith(firsts) for key in tensors)


def renamed(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {_torchvision_name(key.removeprefix("resnet.")): v for key, v in tensors.items()}


def _torchvision_name(key: str) -> str:
    place = r"(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
    if not (found := re.fullmatch(rf"{place}\.(convolution|normalization)\.(\w+)", key)):
        return key.replace("classifier.1.", "fc.")
    stage, block, unit, part, tensor = found.groups()
    kind, in_shortcut = _PARTS[part]
    if stage is None:
        return f"{kind}1.{tensor}"
    layer = f"downsample.{in_shortcut}" if unit is None else f"{kind}{int(unit) + 1}"
    return f"layer{int(stage) + 1}.{block}.{layer}.{tensor}"


def undescribed(source: str, file: str) -> UsageError:
    return UsageError(
        f"{source} is from Transformers, and has no {file} beside it to say what it computes. Copy "
        "that file from the model that it was trained from, or from where it was saved."
    )


def classes(names: list[str]) -> list[str]:
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return []
    # Its names for ImageNet are lists of synonyms, and not all of them differ.
    known = imagenet_names()
    alike = sum(
        fold_case(a.split(",")[0]) == fold_case(b)
        for a, b in zip(names, known.values(), strict=False)
    )
    return list(known) if len(names) == len(known) and alike > 0.95 * len(known) else names


def preprocessing(
    stated: Mapping[str, Any], model_type: str, source: str, predicts: bool
) -> dict[str, Any]:
    """It goes by the processor's class, since any network may be saved with any processor."""
    named = stated.get("image_processor_type") or stated.get("feature_extractor_type") or ""
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", named)
    kind = kind or _USUAL_PROCESSOR.get(model_type, "Bit")
    if kind not in _PROCESSORS:
        raise UsageError(
            f"{source} prepares its pictures with a {named}, which is not reproduced here. Use "
            f"weights with the processor of {', '.join(_PROCESSORS)}."
        )
    processor = _PROCESSORS[kind] | {k: value for k, value in stated.items() if value is not None}

    def side(size: Any) -> int:
        sides = set(size.values()) - {None} if isinstance(size, dict) else {size}
        if len(sides) != 1:
            raise _irreproducible(source)
        return sides.pop()

    given, settings = processor["size"], _pixels(processor, source)
    resized, crops = side(given), processor.get("do_center_crop")
    if kind == "ConvNext" and resized < _WARPED_FROM:
        crop = {"Input.image_size": resized, "Input.eval_crop_fraction": processor["crop_pct"]}
        return settings | crop
    squeezes = bool(given.get("height")) if isinstance(given, dict) else kind in ("ViT", "DeiT")
    squeezes |= kind == "ConvNext"
    size = side(processor.get("crop_size", 224)) if crops else resized
    if size > resized or not (crops or squeezes):
        raise _irreproducible(source)
    settings["Input.image_size"] = size
    if squeezes and size == resized:
        return settings | {"Input.eval_transform": "whole", "Input.antialias": True}
    if squeezes and predicts:
        log.warning(
            "Transformers squeezes a picture into a square before it crops it for %s. Here it "
            "keeps its shape, so only square pictures get the very same logits.",
            source,
        )
    fraction = size / resized
    if int(size / fraction) < resized:  # Rounding would cost a pixel.
        fraction = math.nextafter(fraction, 0)
    return settings | {"Input.eval_crop_fraction": fraction}


def _pixels(processor: Mapping[str, Any], source: str) -> dict[str, Any]:
    method = _RESAMPLING.get(processor["resample"])
    has_all_steps = all(processor.get(f"do_{s}", True) for s in ("resize", "rescale", "normalize"))
    takes_bytes = math.isclose(processor.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-5)
    if not (method and has_all_steps and takes_bytes):
        raise _irreproducible(source)
    return {
        "Input.resize_method": method,
        "Input.mean": processor.get("image_mean") or [0.5] * 3,
        "Input.std": processor.get("image_std") or [0.5] * 3,
    }


def _irreproducible(source: str) -> UsageError:
    return UsageError(
        f"The preprocessor_config.json of {source} does not describe a bilinear or bicubic resize, "
        "a square crop and normalising, which is all that can be reproduced. Use other weights."
    )
