"""Every setting with its type, range, default and role. The defaults are the `tpu_2018` recipe.

docs/configuration.md describes each one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

from trainer.registry import NETWORKS, OPTIMIZERS, USER_NETWORK, Network


class Role(enum.Flag):
    """How a setting is stored, compared and inherited.

    Without a role, a setting of Model, Recipe or Input decides the result, so a resumed run must
    keep it, and all workers must agree on a setting of any section.
    """

    LOCAL = enum.auto()
    """It may differ between workers and between launches."""
    PATH = enum.auto()
    """It is made absolute, so that the stored settings work from any folder."""
    DATA = enum.auto()
    """It says how one data set is read, and does not carry over to other data."""
    CONSENT = enum.auto()
    """It holds for one command, and is never replayed from a run folder."""
    CODE = enum.auto()
    """It may name a user's function or class."""
    NETWORK = enum.auto()
    """It decides what given weights compute."""
    PREPROCESSING = enum.auto()
    """It comes with pretrained weights, also when they get a new head."""
    HEAD = enum.auto()
    """It comes with pretrained weights only when their own head predicts."""
    TRAINING = enum.auto()
    """It goes back to its default when a trained model is used."""
    DERIVED = enum.auto()
    """A layer may leave it at `auto`, and resolving the layers gives it a value."""


_Value = TypeVar("_Value")


def setting(default: _Value, role: Role) -> _Value:
    return dataclasses.field(default=default, metadata={"role": role})


_PLACE, _READING = Role.PATH | Role.LOCAL, Role.DATA | Role.LOCAL
_OF_WEIGHTS = Role.PREPROCESSING | Role.DERIVED
_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Pixels = Annotated[int, Field(ge=8, le=4096)]
Path = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]
Code = Callable[..., Any]

if TYPE_CHECKING:
    ModelName = str
    OptimizerName = str
else:
    ModelName, OptimizerName = Literal[*NETWORKS], Literal[*OPTIMIZERS]
Stage = Literal["backbone", "stem", "layer1", "layer2", "layer3", "layer4"]
Loss = Literal["cross_entropy", "binary_cross_entropy", "summed_binary_cross_entropy"]
Measure = Literal["top_1", "mean_class_top_1", "mean_average_precision", "mean_f1"]
EvalTransform = Literal["crop_first", "resize_first", "whole"]
CropSampler = Literal["tensorflow", "torchvision", "squeezed"]
Policy = Literal["rand_augment", "trivial_augment", "garden_rand_augment", "composer_rand_augment"]
Strategy = Literal["one_device", "mirrored", "multi_worker_mirrored", "central_storage", "tpu"]
Precision = Literal["float32", "mixed_float16", "mixed_bfloat16"]
AllReduce = Literal["nccl", "hierarchical_copy", "reduction_to_one_device", "ring"]
Update = Literal[
    "auto",
    "central_storage_cpu",
    "central_storage_gpu",
    "mirrored_nccl",
    "mirrored_hierarchical_copy",
    "mirrored_one_device",
    "multi_worker",
]

# The keys of a benchmark cell, and the settings that sweep them.
AXES = {
    "model": "models",
    "batch_size": "batch_sizes",
    "precision": "precisions",
    "devices": "devices",
    "update": "updates",
    "data": "data",
    "input_threads": "input_threads",
    "fused_layers": "fused_layers",
}

AS_STORED = {
    "Input.upright": False,
    "Input.transparency": "drop",
    "Input.sample_range": None,
    "Input.shrink_to": None,
}
"""The settings that say what a picture file means, with the values that leave it as stored."""

_FOR_RESNETS = ("blur", "blur_pool", "kernel_init", "uniform_gamma", "cross_replica_batch_norm")


@dataclass(frozen=True, config=_STRICT)
class Model:
    name: ModelName = setting("resnet50", Role.NETWORK)
    builder: Code | None = setting(None, Role.CODE)
    version: Literal["v1", "v1.5"] = setting("v1.5", Role.NETWORK)
    blur: bool = setting(False, Role.NETWORK)
    blur_pool: bool = setting(False, Role.NETWORK)
    pooling: Literal["token", "token_and_mean"] = setting("token", Role.NETWORK)
    layer_norm_epsilon: Positive = setting(1e-6, Role.NETWORK)

    kernel_init: Literal["fan_out", "fan_in"] = "fan_out"
    zero_gamma: bool = True
    uniform_gamma: bool = False
    head_bias: Literal["zero", "log_prior"] = "zero"
    dropout: BelowOne | Auto = "auto"
    stochastic_depth: BelowOne | Auto = "auto"

    batch_norm_momentum: BelowOne = 0.9
    batch_norm_epsilon: Positive = setting(1e-5, Role.NETWORK)
    batch_norm_statistics: Literal["batch", "frozen"] | Auto = setting("auto", Role.TRAINING)
    cross_replica_batch_norm: bool = setting(False, Role.TRAINING)

    weights: Path | None = setting(None, Role.TRAINING)
    keep_head: bool = setting(False, Role.TRAINING)
    freeze: Stage | None = setting(None, Role.TRAINING)

    @property
    def network(self) -> Network:
        return USER_NETWORK if self.builder else NETWORKS[self.name]

    @property
    def is_resnet(self) -> bool:
        return self.network.builder == NETWORKS["resnet50"].builder

    @property
    def can_fuse(self) -> bool:
        """Whether any part of the network that trains has fused layers."""
        has_statistics = self.batch_norm_statistics != "frozen"
        return self.is_resnet and has_statistics and self.freeze not in ("layer4", "backbone")

    @property
    def dropout_rate(self) -> float:
        return self.network.dropout if self.dropout == "auto" else self.dropout

    @property
    def drop_path_rate(self) -> float:
        """The rate of stochastic depth in the last block."""
        rate = self.stochastic_depth
        return (self.network.stochastic_depth or 0) if rate == "auto" else rate

    @property
    def drops_by_image(self) -> bool:
        """Whether training may need a seed for each image."""
        return bool(self.builder or self.dropout_rate or self.drop_path_rate)

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_branches = self.network.stochastic_depth is not None
        for name, possible in (("stochastic_depth", has_branches), ("dropout", not self.builder)):
            if getattr(self, name) not in ("auto", 0) and not possible:
                network = "the model of Model.builder" if self.builder else self.name
                raise ValueError(f"Model.{name} cannot be added to {network}. Set it to 0.")
        if self.builder and (self.weights or self.freeze):
            raise ValueError(
                f"Model.{'weights' if self.weights else 'freeze'} is for the built-in networks, "
                "not Model.builder. Load weights and freeze layers in the builder itself."
            )
        if self.freeze not in (None, "backbone") and not self.is_resnet:
            raise ValueError(f"{self.name} has no {self.freeze}. Set Model.freeze = 'backbone'.")
        if self.builder and self.head_bias != "zero":
            raise ValueError("Model.head_bias is for the built-in networks. Set it in the builder.")
        for name, possible in (
            ("pooling", "tokens" in self.network.options),
            ("layer_norm_epsilon", bool(self.network.family)),
        ):
            if getattr(self, name) != getattr(Model, name) and not possible:
                network = "the model of Model.builder" if self.builder else self.name
                raise ValueError(f"Model.{name} has no effect on {network}. Remove it.")
        for name in _FOR_RESNETS:
            if getattr(self, name) != getattr(Model, name) and not self.is_resnet:
                other = "Model.builder" if self.builder else f"Model.name = {self.name!r}"
                raise ValueError(
                    f"Model.{name} is for the built-in ResNets, not {other}. Remove one of them."
                )
        return self


@dataclass(frozen=True, config=_STRICT)
class Recipe:
    fine_tuning: bool = setting(False, Role.DERIVED | Role.LOCAL)
    fit_head: bool = False
    epochs: NotNegative = setting(90, Role.DERIVED)
    batch_size: Count = setting(1024, Role.DERIVED)
    max_micro_batch: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    learning_rate: NotNegative = setting(0.1, Role.DERIVED)
    scale_learning_rate: bool = setting(True, Role.DERIVED)
    head_rate_factor: Positive = setting(1, Role.DERIVED)
    warmup_epochs: NotNegative = 5
    warmup_start: BelowOne = 0
    schedule: Literal["step", "cosine", "linear", "polynomial", "constant"] = "step"
    polynomial_power: Positive = 2
    final_learning_rate: NotNegative = 0
    decay_factor: Share = 0.1
    decay_epochs: tuple[Positive, ...] = (30, 60, 80)
    resize_epochs: tuple[NotNegative, NotNegative] = (65, 76)
    reference_epochs: Positive = 90

    optimizer: OptimizerName | Code = setting("sgd", Role.CODE)
    momentum: BelowOne = 0.9
    nesterov: bool = True
    lars_trust: Positive = 0.001
    adam_betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    adam_epsilon: Positive | Auto = "auto"
    clip_norm: Positive | Auto | None = "auto"
    weight_decay: NotNegative = setting(1e-4, Role.DERIVED)
    weight_decay_on: Literal["kernels", "all_but_batch_norm", "all"] = "all_but_batch_norm"
    ema_decay: BelowOne = 0
    sam_rho: NotNegative = 0
    sam_every_steps: Count = 1

    loss: Loss | Code = setting("cross_entropy", Role.CODE)
    label_smoothing: BelowOne = 0
    target_threshold: BelowOne | None = None
    class_weights: Literal["balanced"] | dict[str, NotNegative] | None = None

    # A run knows its teacher by a hash, so the files may move.
    teacher: Path | None = setting(None, Role.LOCAL | Role.TRAINING)
    teacher_weight: Share = 0.5
    teacher_temperature: Positive = 1

    @property
    def is_probe(self) -> bool:
        """Whether fitting the head is all that the run does."""
        return not self.epochs

    @property
    def passes(self) -> float:
        """The forward and backward passes of an average step."""
        return 1 + 1 / self.sam_every_steps if self.sam_rho else 1

    @property
    def is_adaptive(self) -> bool:
        """Whether the optimizer is a built-in one of Adam's kind."""
        return isinstance(self.optimizer, str) and OPTIMIZERS[self.optimizer].adaptive

    @property
    def threshold(self) -> float | None:
        """`target_threshold`, if the loss is one that takes it."""
        return self.target_threshold if "binary_cross_entropy" in str(self.loss) else None

    def scaled_rate(self, rate: float) -> float:
        return rate * self.batch_size / 256 if self.scale_learning_rate else rate

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.epochs or self.fit_head):
            raise ValueError("Recipe.epochs = 0 trains nothing. Raise it, or set Recipe.fit_head.")
        for name in ("decay_epochs", "resize_epochs"):
            if list(epochs := getattr(self, name)) != sorted(epochs):
                raise ValueError(f"Recipe.{name} = {epochs} must be in rising order.")
        return self


@dataclass(frozen=True, config=_STRICT)
class Input:
    data_dir: Path | None = setting(None, _PLACE)
    train_path: Path | None = setting(None, _READING)
    validation_path: Path | None = setting(None, _READING)
    holdout_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(None, Role.DATA)
    ignore_files: tuple[Path, ...] = setting((), _READING)
    class_list: Path | tuple[Path, ...] | None = setting(None, _READING)
    class_depth: Count = setting(1, _READING)
    label_base: Literal[0, 1] | None = setting(None, Role.DATA)
    image_column: Path | Count | None = setting(None, _READING)
    label_column: Path | Count | tuple[Path, ...] | None = setting(None, _READING)
    group_column: Path | Count | None = setting("auto", _READING)
    multi_label: bool = setting(False, Role.HEAD)
    train_images: Count | None = setting(None, _READING)
    validation_images: Count | None = setting(None, _READING)
    num_classes: Count | None = setting(None, _READING)
    scan: bool = setting(False, Role.LOCAL)
    skip_damaged: bool = setting(False, Role.LOCAL)
    max_damaged_share: Share = setting(0.1, Role.LOCAL)

    upright: bool | Auto = setting("auto", Role.HEAD)
    transparency: Literal["grey", "drop"] | Auto = setting("auto", Role.HEAD)
    sample_range: tuple[float, float] | Auto | None = setting("auto", Role.HEAD)
    shrink_to: Pixels | Auto | None = setting("auto", Role.HEAD)

    image_size: Pixels = setting(224, _OF_WEIGHTS)
    start_image_size: Pixels | None = setting(None, Role.TRAINING)
    ramp_sizes: Annotated[int, Field(ge=2, le=32)] | None = None
    resize_method: Literal["bilinear", "bicubic", "area"] = setting("bicubic", _OF_WEIGHTS)
    antialias: bool = setting(False, Role.HEAD)
    mean: tuple[float, float, float] = setting((0.485, 0.456, 0.406), _OF_WEIGHTS)
    std: tuple[Positive, Positive, Positive] = setting((0.229, 0.224, 0.225), _OF_WEIGHTS)

    crop_sampler: CropSampler = setting("tensorflow", Role.DERIVED)
    crop_boxes: bool = False
    crop_area: tuple[Share, Share] = (0.08, 1.0)
    crop_aspect_ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    crop_min_cover: Annotated[float, Field(ge=0, le=1)] = 0.1
    crop_attempts: Count = 10
    crop_fallback: Literal["centre", "whole"] = "centre"
    flip: bool = True
    augment: Policy | Code | None = setting(None, Role.CODE)
    augment_magnitude: Annotated[float, Field(ge=0, le=10)] = 9
    augment_magnitude_std: NotNegative = 0.5
    augment_operations: Annotated[int, Field(ge=1, le=4)] = 2
    color_jitter: tuple[NotNegative, NotNegative, NotNegative, NotNegative] = (0, 0, 0, 0)
    drop_lines: Annotated[float, Field(ge=0, le=0.25)] = 0
    erase_probability: Annotated[float, Field(ge=0, le=1)] = 0
    mixup_alpha: NotNegative = 0
    cutmix_alpha: NotNegative = 0
    repeats: Annotated[int, Field(ge=1, le=16)] = 1

    eval_transform: EvalTransform = setting("crop_first", _OF_WEIGHTS)
    eval_crop_fraction: Share = setting(0.875, _OF_WEIGHTS)
    eval_image_size: Pixels | None = setting(None, Role.HEAD)
    eval_flip: bool = setting(False, Role.HEAD)

    shuffle_buffer: Annotated[int, Field(ge=16)] = 8192
    staging_dir: Path | None = setting(None, Role.LOCAL)
    # A run that met another form is refused by the data's fingerprint.
    staged_form: str | None = setting(None, _READING | Role.TRAINING)
    threads: Count | Auto = setting("auto", Role.LOCAL)
    read_parallelism: Count | Auto = setting("auto", Role.LOCAL)
    prefetch: Count | Auto = setting("auto", Role.LOCAL)

    @property
    def has_operations(self) -> bool:
        """Whether a shipped policy or colour jitter changes the pixels."""
        return isinstance(self.augment, str) or any(self.color_jitter)

    def size_before_dropping(self, size: int) -> int:
        """The size of the crops from which `drop_lines` leaves `size` rows and columns."""
        return round(size / (1 - self.drop_lines))

    @property
    def eval_size(self) -> int:
        return self.eval_image_size or self.image_size

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("crop_area", "crop_aspect_ratio"):
            low, high = getattr(self, name)
            if low > high:
                raise ValueError(f"Input.{name} is (lowest, highest): write ({high}, {low}).")
        if (self.start_image_size or 0) > self.image_size:
            raise ValueError(
                f"Input.start_image_size = {self.start_image_size} is above Input.image_size = "
                f"{self.image_size}, which it grows to. Lower it, or set it to None."
            )
        if isinstance(self.sample_range, tuple) and self.sample_range[0] >= self.sample_range[1]:
            raise ValueError("Input.sample_range is (black, white), such as (0, 4095).")
        if not re.fullmatch(r"auto|(jpeg|decoded)(_[1-9]\d{1,3})?", self.staged_form or "auto"):
            raise ValueError(
                f"Input.staged_form = {self.staged_form!r} is no form of data. Use 'auto', 'jpeg' "
                "or 'decoded'. The last two may end in a short side, as in 'decoded_320'."
            )
        if self.color_jitter[3] > 0.5:
            raise ValueError("Input.color_jitter ends with the hue, which may be 0.5 at most.")
        if self.crop_boxes and self.crop_sampler != "tensorflow":
            raise ValueError("Input.crop_boxes needs Input.crop_sampler = 'tensorflow'.")
        return self


@dataclass(frozen=True, config=_STRICT)
class Runtime:
    device: Literal["cpu", "gpu"] | Auto = "auto"
    num_devices: Count | Auto = "auto"
    device_memory_gib: Positive | Auto = "auto"
    tpu: Path | None = None
    tpu_zone: Path | None = None
    tpu_project: Path | None = None
    price_per_hour: NotNegative | None = None

    strategy: Strategy | Auto = "auto"
    parameter_device: Literal["cpu", "gpu"] = "cpu"
    all_reduce: AllReduce | Auto = "auto"
    half_precision_all_reduce: bool | Auto = False

    precision: Precision | Auto = "auto"
    max_skipped_steps: Count = 30
    xla: bool | Auto = "auto"
    fused_layers: bool | Auto = "auto"
    space_to_depth: bool = setting(False, Role.TRAINING)
    resize_on: Literal["host", "device"] | Auto = "auto"
    resize_by: Literal["gather", "matmul"] | Auto = "auto"
    accumulation_steps: Count | Auto = "auto"
    steps_per_loop: Count | Auto = "auto"
    gpu_threads: Count | Auto | None = "auto"

    worker_timeout_seconds: Positive = 300
    stall_timeout_seconds: Positive | None = 1800

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problem := unsupported(self.strategy, self.precision, self.xla, self.all_reduce):
            raise ValueError(problem)
        if self.fused_layers is True and (self.xla is False or self.strategy == "central_storage"):
            obstacle = "xla = False" if self.xla is False else "strategy = 'central_storage'"
            raise ValueError(
                f"Runtime.fused_layers = True needs XLA, which Runtime.{obstacle} rules out. "
                "Remove one of them."
            )
        return self


@dataclass(frozen=True, config=_STRICT)
class Run:
    model_dir: Path | None = setting(None, _PLACE)
    output_dir: Path | None = setting(None, _PLACE)
    tensorboard_dir: Path | None = setting(None, _PLACE)
    shared_folder: bool = True
    allow_changes: bool = setting(False, Role.CONSENT)
    trust_code: bool = setting(False, Role.CONSENT)

    checkpoint_every_steps: Count | None = None
    checkpoint_every_minutes: Positive | None = 10
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    eval_every_epochs: Count = 1
    best_by: Measure | Auto = "auto"

    patience: Count | None = None
    max_dollars: Positive | None = None
    max_hours: Positive | None = None
    log_images: bool = True
    profile_steps: tuple[Annotated[int, Field(ge=0)], Count] | None = None
    callbacks: tuple[Any, ...] = setting((), Role.CODE | Role.LOCAL)

    checkpoint: Literal["latest", "best"] = "latest"
    eval_split: Literal["validation", "test"] = "validation"
    subset_outputs: bool = False
    score_training_images: bool = False
    per_class_file: Path | None = setting(None, _PLACE)
    predictions_file: Path | None = setting(None, _PLACE)
    confusion_file: Path | None = setting(None, _PLACE)
    mistakes_file: Path | None = setting(None, _PLACE)
    embeddings_file: Path | None = setting(None, _PLACE)
    csv_file: Path | None = setting(None, _PLACE)
    heat_maps_dir: Path | None = setting(None, _PLACE)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.profile_steps and self.profile_steps[0] >= self.profile_steps[1]:
            raise ValueError("Run.profile_steps is (first step, last step), such as (100, 110).")
        return self


@dataclass(frozen=True, config=_STRICT)
class Benchmark:
    models: tuple[ModelName, ...] = ()
    batch_sizes: tuple[Count, ...] = ()
    precisions: tuple[Precision | Auto, ...] = ()
    devices: tuple[Count, ...] = ()
    updates: tuple[Update, ...] = ()
    data: tuple[Literal["synthetic", "real", "input_only"], ...] = ()
    input_threads: tuple[Count | Auto, ...] = ()
    fused_layers: tuple[bool | Auto, ...] = ()
    cells: tuple[dict[str, Any], ...] = ()

    runs: Count = 5
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    steps: Count = 100
    seconds_per_cell: Positive | Auto | None = "auto"


def unsupported(strategy: str, precision: str, xla: bool | str, all_reduce: str) -> str | None:
    """Why TensorFlow cannot run this pairing, and what to use instead."""
    if precision == "mixed_float16" and strategy in ("central_storage", "tpu"):
        remedy = (
            "Runtime.precision = 'mixed_bfloat16'"
            if strategy == "tpu"
            else "Runtime.strategy = 'mirrored' with Runtime.all_reduce = 'reduction_to_one_device'"
        )
        return f"TensorFlow cannot run mixed_float16 under the {strategy} strategy. Use {remedy}."
    if xla is True and strategy == "central_storage":
        return (
            "TensorFlow cannot run XLA under the central_storage strategy. "
            "Set Runtime.xla = False, or use Runtime.strategy = 'mirrored'."
        )
    if xla is False and strategy == "tpu":
        return "A TPU runs only through XLA. Remove Runtime.xla = False."
    choices = {
        "mirrored": ("nccl", "hierarchical_copy", "reduction_to_one_device"),
        "multi_worker_mirrored": ("nccl", "ring"),
    }.get(strategy)
    if choices and all_reduce not in ("auto", *choices):
        return (
            f"The {strategy} strategy has no all-reduce {all_reduce!r}. "
            f"Set Runtime.all_reduce to one of {', '.join(map(repr, choices))}."
        )
    return None


SECTIONS: dict[str, type] = {
    section.__name__: section for section in (Model, Recipe, Input, Runtime, Run, Benchmark)
}
_FIELDS = {
    f"{name}.{field.name}": field
    for name, section in SECTIONS.items()
    for field in dataclasses.fields(section)
}
KEYS = list(_FIELDS)
"""The gin name of every setting."""


@functools.cache
def keys(role: Role) -> tuple[str, ...]:
    """The gin names of the settings that have any of these roles."""
    return tuple(key for key, one in _FIELDS.items() if one.metadata.get("role", Role(0)) & role)


def defaults(role: Role) -> dict[str, Any]:
    return {key: _FIELDS[key].default for key in keys(role)}
