"""What `train` refuses in settings that are each valid: those without effect, and ruinous rates."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from trainer.config import operative
from trainer.config.settings import Config, Layer
from trainer.errors import UsageError
from trainer.registry import FAMILIES, OPTIMIZERS

log = logging.getLogger(__name__)

HIGH_FOR_ADAM = 0.02
_TIMES_THE_USUAL_RATE = 10


class _Need(NamedTuple):
    """The settings have an effect only if one of the governing ones has a value that passes."""

    settings: str
    governing: str
    passes: Callable[[Any], object] = bool


def _among(*names: str) -> Callable[[Any], bool]:
    """A user's own code may read any setting."""
    return lambda value: callable(value) or value in names


_ADAPTIVE = [name for name, rule in OPTIMIZERS.items() if rule.adaptive]
_OF_STEPS = (
    "Recipe.optimizer Recipe.learning_rate Recipe.schedule Recipe.warmup_epochs "
    "Recipe.weight_decay Recipe.loss Recipe.label_smoothing Recipe.ema_decay Recipe.sam_rho "
    "Recipe.teacher Input.augment Input.mixup_alpha Input.cutmix_alpha Input.erase_probability "
    "Input.crop_area Input.repeats Input.start_image_size"
)
_NEEDS = (
    _Need(_OF_STEPS, "Recipe.epochs"),
    _Need("Recipe.momentum Recipe.nesterov", "Recipe.optimizer", lambda one: one not in _ADAPTIVE),
    _Need("Recipe.adam_betas Recipe.adam_epsilon", "Recipe.optimizer", _among(*_ADAPTIVE)),
    _Need("Recipe.lars_trust", "Recipe.optimizer", _among("lars")),
    _Need("Recipe.decay_epochs Recipe.decay_factor", "Recipe.schedule", _among("step")),
    _Need("Recipe.polynomial_power", "Recipe.schedule", _among("polynomial")),
    _Need("Recipe.final_learning_rate", "Recipe.schedule", lambda s: s not in ("step", "constant")),
    _Need("Recipe.warmup_start", "Recipe.warmup_epochs"),
    _Need("Recipe.weight_decay_on", "Recipe.weight_decay"),
    _Need("Recipe.sam_every_steps", "Recipe.sam_rho"),
    _Need("Recipe.teacher_weight Recipe.teacher_temperature", "Recipe.teacher"),
    _Need("Recipe.target_threshold", "Recipe.loss", lambda loss: "binary_cross" in str(loss)),
    _Need("Recipe.resize_epochs Input.ramp_sizes", "Input.start_image_size"),
    _Need(
        "Recipe.reference_epochs",
        "Recipe.schedule Input.start_image_size",
        lambda value: value == "step" or isinstance(value, int),
    ),
    _Need(
        "Input.augment_operations Input.augment_magnitude Input.augment_magnitude_std",
        "Input.augment",
        lambda policy: isinstance(policy, str) and "rand_augment" in policy,
    ),
    _Need("Input.crop_min_cover", "Input.crop_sampler", _among("tensorflow")),
    _Need(
        "Input.eval_crop_fraction",
        "Input.eval_transform Input.crop_sampler",
        lambda value: value not in ("whole", "squeezed"),
    ),
    _Need("Input.antialias", "Input.resize_method", lambda method: method != "area"),
    _Need("Input.max_damaged_share", "Input.skip_damaged"),
    _Need("Model.zero_gamma Model.uniform_gamma", "Model.weights", lambda weights: not weights),
    _Need(
        "Model.batch_norm_momentum Model.batch_norm_epsilon Model.batch_norm_statistics",
        "Model.name",
        lambda name: all(name not in family.networks for family in FAMILIES.values()),
    ),
    _Need("Model.version", "Model.name", _among("resnet50", "resnet101", "resnet152")),
    _Need("Runtime.parameter_device", "Runtime.strategy", _among("central_storage")),
    _Need("Runtime.max_skipped_steps", "Runtime.precision", _among("auto", "mixed_float16")),
    _Need("Runtime.resize_by", "Runtime.resize_on", _among("auto", "device")),
)


def check(config: Config, stack: Sequence[Layer], stored: Mapping[str, Any]) -> None:
    """`stored` are the settings of the run that is being resumed, which goes on as it began."""
    heights = {key: height for height, layer in enumerate(stack) for key in layer.settings}
    # What the weights bring is as late as the layer that names them.
    brought = (key for key, height in heights.items() if height == 0)
    heights |= dict.fromkeys(brought, heights.get("Model.weights", 0))
    written = {key: layer for layer in stack for key in layer.settings}
    values, as_json, usual = config.settings(), operative.to_json(config), Config().settings()
    for need in _NEEDS:
        governing = need.governing.split()
        if any(need.passes(values[key]) for key in governing):
            continue
        for key in need.settings.split():
            if values[key] == usual[key] or stored.get(key) == as_json[key]:
                continue
            layer = written[key]
            is_moot = any(heights.get(one, 0) > heights[key] for one in governing)
            if layer.source and not (is_moot or layer.is_stored):
                where = f"{layer.origins[key]}: " if key in layer.origins else ""
                because = " and ".join(f"{one} = {values[one]!r}" for one in governing)
                raise UsageError(
                    f"{where}{key} = {values[key]!r} has no effect with {because}. Remove it, or "
                    f"bind {governing[0]} too."
                )
    model = config.model
    for key in ("Model.freeze", "Model.keep_head", "Recipe.fit_head"):
        if values[key] and not model.weights:
            raise UsageError(f"{key} is for fine-tuning. Pass --weights, or remove it.")
    if config.recipe.is_probe and model.keep_head:
        raise UsageError("A probe fits a new head. Leave out --keep_head, or bind Recipe.epochs.")
    if config.recipe.is_probe and stored.get("Recipe.epochs"):
        raise UsageError("This run has trained for epochs. Give the probe another --model_dir.")
    if not stored:
        _check_rate(config, heights)


def _check_rate(config: Config, heights: Mapping[str, int]) -> None:
    recipe, model = config.recipe, config.model
    peak = recipe.scaled_rate(recipe.learning_rate)
    if not recipe.is_adaptive:
        return
    if "Recipe.learning_rate" not in heights:
        raise UsageError(
            f"Recipe.optimizer = {recipe.optimizer!r} needs a rate of its own, since the default "
            "is SGD's. Try Recipe.learning_rate = 1e-3 with Recipe.scale_learning_rate = False."
        )
    if not model.weights:
        return
    if peak > HIGH_FOR_ADAM and heights["Recipe.learning_rate"] > heights["Recipe.optimizer"]:
        raise UsageError(
            f"This run fine-tunes with {OPTIMIZERS[str(recipe.optimizer)].name}, with which a rate "
            f"of {peak:g} would wipe out what the weights know. Try Recipe.learning_rate = 'auto', "
            "or bind Recipe.optimizer too."
        )
    if (family := model.network.family) and not model.freeze:
        usual = FAMILIES[family].fine_tuning.rate
        if peak > _TIMES_THE_USUAL_RATE * usual:
            log.warning(
                "A rate of %g may wipe out what a %s knows. Its usual Recipe.learning_rate is %g.",
                *(peak, model.name, usual),
            )
