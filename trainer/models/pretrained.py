"""Finds and reads what `--weights` names. Only safetensors are read, never a pickle."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors

from trainer import storage
from trainer.config import Config, Role, keys
from trainer.datasets.labels.classes import imagenet_classes, labels_in
from trainer.errors import UsageError, abridge
from trainer.models import positions, transformers_format
from trainer.models.cards import PROCESSOR, Card, weight_format
from trainer.models.torch_format import from_torch, unwrapped
from trainer.registry import FAMILIES, NETWORKS

log = logging.getLogger(__name__)

FILE_NAME = "model.safetensors"
_FORMAT_VERSION = 1
_METADATA_KEY = "resnet_trainer"
_PICKLES = (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".tar")
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
}
# Short side to 256 with antialiasing, then the centre 224.
_TORCHVISION = {"Input.eval_transform": "resize_first", "Input.resize_method": "bilinear"}
# Under torchvision's normalisation. Its and timm's ImageNet weights show a mean pixel within 0.06
# of zero, and a mean and deviation of 0.5 would give 0.19.
_WHITE, _IMAGENETS_MEAN_WITHIN = 2.7, 0.12
_SECONDS_BEFORE_RETRIES = (1, 4, 15)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    source: str
    name: str
    variables: Mapping[str, np.ndarray]
    classes: list[str]
    has_names: bool
    """Whether the classes have names. If not, they are numbered."""
    settings: dict[str, Any]
    """How its images are to be prepared, and how its network differs from torchvision's."""
    normalised_otherwise: bool = False
    """Whether it has no description, and its tensors rule out torchvision's mean and deviation."""
    antialiases_positions: bool = True

    def at_image_size(self, config: Config) -> Pretrained:
        variables = positions.resampled(self.variables, config, self.antialiases_positions)
        return dataclasses.replace(self, variables=variables)

    def configure(self, config: Config, new_head: bool = False) -> Config:
        """The settings of these weights' model and preprocessing, under those of the user."""
        chosen = config.chosen()
        if self.normalised_otherwise and not chosen.keys() & {"Input.mean", "Input.std"}:
            raise UsageError(
                f"{self.source} comes without a config.json, and its first batch norm shows that "
                "it was not trained with torchvision's mean and deviation. Bind Input.mean and "
                "Input.std to its own, for pixels from 0 to 1, or put its config.json beside it."
            )
        fixed = {"Model.name": self.name, "Model.version": "v1.5", "Model.blur": False}
        fixed |= {"Model.blur_pool": False, "Model.pooling": "token"}
        fixed |= {key: value for key, value in self.settings.items() if key in keys(Role.NETWORK)}
        for key, value in fixed.items():
            # Training may go on to change the strides; nothing else can.
            if chosen.get(key, value) != value and (key == "Model.name" or not new_head):
                raise UsageError(
                    f"{self.source} holds a {self.name}, but {key} = {chosen[key]!r} is bound. "
                    f"Set {key} = {value!r}, or leave out the gin file that binds it."
                )
        taken = keys(Role.PREPROCESSING if new_head else Role.PREPROCESSING | Role.HEAD)
        # A head that is kept goes on seeing deep samples on its own scale.
        taken += ["Input.sample_range"] if config.model.keep_head else []
        own = {key: value for key, value in self.settings.items() if key in taken}
        return config.updated(fixed | own | chosen)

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


def metadata(config: Config, classes: list[str]) -> dict[str, str]:
    """What `export` stores beside the tensors, for `load` to find."""
    # A ResNet's tensors tell its network.
    roles = Role.PREPROCESSING | Role.HEAD | (Role(0) if config.model.is_resnet else Role.NETWORK)
    settings = {key: config.settings()[key] for key in keys(roles)}
    described = {"format_version": _FORMAT_VERSION, "classes": classes, "settings": settings}
    return {"format": "pt", _METADATA_KEY: json.dumps(described)}


def canonical(source: str) -> str:
    """A Hugging Face name as it is, and a path made absolute."""
    name = re.sub(r"^hf[-_]hub:", "", source)
    return name if _is_hub_name(name) else storage.absolute(source)


def _is_hub_name(source: str) -> bool:
    # A mistyped path must not be sent to Hugging Face.
    owner = source.partition("/")[0]
    like_a_path = source.endswith((".safetensors", *_PICKLES)) or os.path.exists(
        source if owner == "timm" else owner
    )
    return not like_a_path and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", source) is not None


def load(source: str, new_head: bool = False) -> Pretrained:
    """With `new_head`, the weights need no head, and the result has no classes."""
    source = canonical(source)
    path, card_path = _download(source) if _is_hub_name(source) else _files_at(source)
    content = storage.read_bytes(path)
    tensors = unwrapped(_read_tensors(content, source))
    with _reading_the_description(source):
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        if ours := (header.get("__metadata__") or {}).get(_METADATA_KEY):
            card, (classes, settings) = None, _from_export(json.loads(ours), source)
        else:
            card = Card.read(card_path, source) if card_path else _assumed_card(source)
            classes, settings = card.classes(), card.network() | card.preprocessing(not new_head)
        if transformers_format.holds(tensors) and not (card and card.model_type):
            raise transformers_format.undescribed(source)
        name, variables = _variables(tensors, settings, source, not new_head)
        count = len(variables.get("fc/bias", ()))
        classes = [] if new_head else classes or (imagenet_classes() if count == 1000 else [])
        if classes and len(classes) != count:
            raise ValueError(f"it names {len(classes):,} classes for {count:,} outputs")
    family, is_bare = NETWORKS[name].family, not (ours or card_path)
    if is_bare and family:
        raise UsageError(f"{source} has no config.json to give its preprocessing. Use another.")
    if is_bare:
        log.warning(
            "%s comes without a config.json, so it is taken for a plain ResNet with torchvision's "
            "mean and deviation, unless Input.mean and Input.std are bound.",
            source,
        )
    if card and new_head and family and (largest := FAMILIES[family].largest_fine_tuning_size):
        settings["Input.image_size"] = min(settings["Input.image_size"], largest)
    return Pretrained(
        source,
        name,
        variables,
        classes or list(map(str, range(count))),
        bool(classes),
        _TORCHVISION | settings,
        normalised_otherwise=is_bare and _normalised_otherwise(variables, count == 1000),
        antialiases_positions=not card or card.antialiases_positions,
    )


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
        variables = weight_format(family).read(tensors, model, source, with_head)
        if with_head and "fc/bias" not in variables:
            raise UsageError(
                f"{source} is a backbone without a head, so it has no classes. Fine-tune it with "
                "`train --weights`, without --keep_head, and use that run."
            )
        return model.name, variables
    if transformers_format.holds(tensors):
        tensors = transformers_format.renamed(tensors)
    name, variables = from_torch(tensors, source, with_head)
    if (described := settings.get("Model.name", name)) != name:
        raise UsageError(
            f"{source} holds a {name}, but is described as a {described}. Fetch the weights and "
            "their config.json again."
        )
    return name, variables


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


def _from_export(described: Mapping[str, Any], source: str) -> tuple[list[str], dict[str, Any]]:
    if described["format_version"] > _FORMAT_VERSION:
        raise UsageError(f"{source} was exported by a later release. Upgrade resnet-trainer.")
    return described["classes"], described["settings"]


def _assumed_card(source: str) -> Card:
    # timm names a repository after its architecture.
    of_timm = re.fullmatch(r"timm/(\w+)\.[\w.-]+(@.*)?", source)
    return Card(source, {"architecture": of_timm[1]} if of_timm else {})


def _files_at(source: str) -> tuple[str, str | None]:
    """The tensors, and timm's description of them if there is one."""
    store = storage.store_for(source)
    path = storage.join(source, FILE_NAME) if store.is_dir(source) else source
    if not store.exists(path):
        raise UsageError(
            f"There is no file {path}. --weights takes a safetensors file, a run folder, or a "
            "Hugging Face name such as timm/resnet50.a1_in1k."
        )
    folder, _, file_name = path.rpartition("/")
    card = storage.join(folder, "config.json")
    if not store.exists(card):
        return path, None
    # Among several models, it describes only the one of the usual name.
    is_alone = sum(entry.name.endswith(".safetensors") for entry in store.entries(folder)) == 1
    return path, card if file_name == FILE_NAME or is_alone else None


def _download(name: str) -> tuple[str, str | None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    repository, _, revision = name.partition("@")
    cached = huggingface_hub.try_to_load_from_cache(
        repository, FILE_NAME, revision=revision or None
    )
    log.info(
        "Getting %s from %s.", name, "the cache" if isinstance(cached, str) else "Hugging Face"
    )
    if isinstance(cached, str) or not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    descriptions = ["config.json", PROCESSOR]
    card_path = os.path.join(_snapshot(name, descriptions), "config.json")
    with _reading_the_description(name):  # What this refuses is not worth a long download.
        card = Card.read(card_path, name) if os.path.exists(card_path) else _assumed_card(name)
        card.network()
        card.preprocessing(predicts=False)
    folder = _snapshot(name, [FILE_NAME, *descriptions])
    if not os.path.exists(os.path.join(folder, FILE_NAME)):
        raise UsageError(f"{name} has no {FILE_NAME}, and pickles are never loaded. Use another.")
    return _files_at(folder)


def _snapshot(name: str, files: list[str]) -> str:
    """Fetches those of the files that exist, and returns their folder."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    wanted: dict[str, Any] = {"allow_patterns": files} | (
        {"revision": revision} if revision else {}
    )
    for pause in (*_SECONDS_BEFORE_RETRIES, None):
        try:
            folder = str(huggingface_hub.snapshot_download(repository, **wanted))
            break
        except (
            Exception
        ) as error:  # Its errors share no base class, and vary with its HTTP library.
            if _status(error) != 429 or pause is None:
                raise UsageError(
                    f"Cannot get {name} from Hugging Face: {_why(error, repository)}"
                ) from None
            time.sleep(pause)
    return folder


def _status(error: BaseException | None) -> int | None:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error else None)


def _why(error: Exception, repository: str) -> str:
    from huggingface_hub.errors import GatedRepoError

    if _status(error) == 429:
        return "it limits the rate of requests (429). Wait some minutes, or set HF_TOKEN."
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return (
            f"it is gated. Ask for access at https://huggingface.co/{repository}, and set HF_TOKEN."
        )
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return (
        f"{reason}. Check the name and the network, set HF_TOKEN for a private model, or pass the "
        "path of a safetensors file."
    )


def _read_tensors(content: bytes, source: str) -> dict[str, np.ndarray]:
    try:
        stored = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        if source.endswith(_PICKLES) or content.startswith((b"PK\x03\x04", b"\x80\x02")):
            raise UsageError(
                f"{source} is a pickle, which can run code and is never loaded. If you trust it, "
                "convert it in PyTorch with safetensors.torch.save_file."
            ) from None
        raise UsageError(
            f"{source} is not a whole safetensors file ({error}). Fetch it again."
        ) from None
    tensors = {}
    for key, tensor in stored:
        if tensor["dtype"] not in _DTYPES:
            raise UsageError(f"{source} holds {key} as {tensor['dtype']}. Use unquantised weights.")
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":
            import ml_dtypes  # It takes a second to import, which every command would pay.

            values = values.view(ml_dtypes.bfloat16).astype(np.float32)
        tensors[key] = values.reshape(tensor["shape"])
    return tensors
