"""The plan in words, as a run prints it first."""

from __future__ import annotations

from trainer.config.user_code import described
from trainer.datasets.labels.classes import readable_name
from trainer.errors import abridge, printable
from trainer.monitor import counted, format_bytes
from trainer.planning.plan import Plan, evaluation_label
from trainer.registry import OPTIMIZERS
from trainer.runtime import machine


def _layers(plan: Plan) -> str:
    if plan.fused_layers is None:
        return "fused, if they win a race at start-up"
    reason = plan.choices.race
    if plan.frozen_statistics:
        reason = "frozen statistics leave nothing to fuse"
    elif plan.config.runtime.fused_layers is True and not plan.fused_layers:
        reason = (
            "fused layers do not share batch norm between replicas"
            if plan.config.model.can_fuse
            else "only the trained blocks of the built-in ResNets can be fused"
        )
    return ("fused" if plan.fused_layers else "plain") + (f": {reason}" if reason else "")


def _decoded_fit(plan: Plan) -> str:
    memory = plan.host_memory_bytes or machine.memory_bytes()
    pixels, host = map(format_bytes, (plan.decoded_bytes, memory))
    if plan.fits_memory is None:
        return f"{pixels} of pixels, and a host whose memory is not known"
    if plan.fits_memory:
        return f"the {pixels} of pixels fit the host's {host}, and are read from disk once"
    return (
        f"the {pixels} of pixels do not fit the host's {host}, so the disk may set the pace; "
        "a smaller `prepare --short_side` takes less"
    )


def _pixels(plan: Plan) -> str:
    """How deep samples and huge photographs are read, whether the data or the user decided."""
    options, parts = plan.config.input, []
    if isinstance(options.sample_range, tuple):
        parts.append("samples from {:g} to {:g} are black to white".format(*options.sample_range))
    if isinstance(options.shrink_to, int):
        parts.append(f"huge photographs are shrunk to a short side of {options.shrink_to} px")
    return "; ".join(parts)


def _augmentation(plan: Plan) -> str:
    options, policy = plan.config.input, plan.config.input.augment
    parts = {
        str(described(policy) if callable(policy) else policy): policy,
        "colour jitter": any(options.color_jitter),
        "dropped rows and columns": options.drop_lines,
        "erasing": options.erase_probability,
        "MixUp": options.mixup_alpha,
        "CutMix": options.cutmix_alpha,
        f"{options.repeats} repeats": options.repeats > 1,
    }
    return ", ".join(words for words, used in parts.items() if used)


def plan_rows(plan: Plan) -> list[tuple[str, str]]:
    config, choices, layout, data = plan.config, plan.choices, plan.layout, plan.data
    recipe, schedule = config.recipe, plan.schedule

    def chosen(setting: str, text: str) -> str:
        return f"{text} (auto)" if setting in choices.automatic else text

    devices = f"{choices.replicas} × {plan.hardware.name}"
    devices += " (CPU)" if plan.hardware.kind == "cpu" else ""
    devices += f" on {choices.workers} workers" if choices.workers > 1 else ""
    all_reduce = f", {choices.all_reduce}" if choices.all_reduce else ""
    all_reduce += " in half precision" if choices.half_precision_all_reduce else ""
    decay: str = recipe.schedule
    if decay == "step":
        epochs = ", ".join(f"{epoch:.3g}" for epoch in schedule.decay_epochs)
        decay = f"×{recipe.decay_factor:g} at epochs {epochs}"
    first, *later = schedule.stages(config.input)
    sizes = [f"{first.image_size} px"] + [
        f"{stage.image_size} px from epoch {schedule.epoch_at(stage.steps.start):.3g}"
        for stage in later
    ]
    batch_norm = "(micro-batch, which batch norm sees)"
    if not plan.footprint.has_batch_norm:
        batch_norm = "(micro-batch)"
    elif plan.frozen_statistics:
        batch_norm = "(micro-batch); batch norm keeps the statistics that the weights have"
    elif plan.batch_norm_images != layout.replica_batch:
        batch_norm = f"(micro-batch); batch norm sees {plan.batch_norm_images:,}"
    rule = recipe.optimizer
    optimizer = described(rule) if callable(rule) else OPTIMIZERS[rule].name
    head, frozen = "its" if config.model.keep_head else "a new", str(config.model.freeze or "")
    if frozen.startswith("layer"):
        frozen = f"up to and including {frozen}"
    rows = {
        "Devices": devices,
        "Strategy": chosen("strategy", choices.strategy) + all_reduce,
        "Precision": chosen("precision", choices.precision)
        + (f", since {choices.cpu_precision};" if choices.cpu_precision else ",")
        + chosen("xla", f" XLA {'on' if choices.xla else 'off'}"),
        "Model": f"{plan.model_name}, {plan.footprint.parameters:,} parameters"
        + (f", from {config.model.weights} with {head} head" if config.model.weights else "")
        + (f"; frozen: {frozen}" if frozen else ""),
        "Layers": chosen("fused_layers", _layers(plan)),
        "Images": ", ".join(sizes) + chosen("resize_on", f"; resized on the {choices.resize_on}"),
        **({"Pixels": _pixels(plan)} if _pixels(plan) else {}),
        **({"Augmentation": _augmentation(plan)} if _augmentation(plan) else {}),
        "Data": f"{data.train_images:,} training and {data.validation_images:,} validation "
        f"images in {len(data.classes):,} classes ({data.form})"
        + (f"; {data.test_images:,} test images are kept apart" if data.test_images else ""),
        "Classes": abridge(map(readable_name, data.classes), 6)
        + (f"; labels from {printable(data.labels_from)}" if data.labels_from else ""),
        **({"Memory": _decoded_fit(plan)} if plan.decoded_bytes else {}),
        "Batch": f"{layout.global_batch:,} = {layout.replicas} (replicas) × "
        f"{layout.accumulation_steps} (accumulation) × {layout.replica_batch} {batch_norm}",
        "Steps": f"{schedule.total_steps:,} = {recipe.epochs:g} epochs of "
        f"{schedule.steps_per_epoch:,}",
        "Rate": f"peak {schedule.peak_rate:.4g} at epoch {recipe.warmup_epochs:g}, "
        f"then {decay}"
        + ("" if recipe.optimizer == "sgd" else f", with {optimizer}")
        + (f"; ×{recipe.head_rate_factor:g} for the head" if recipe.head_rate_factor != 1 else ""),
        "FLOPs": f"{plan.training_flops:.3g} for all of the training",
    }
    rows |= _rows_that_apply(plan)
    of_steps = ("Layers", "Batch", "Steps", "Rate", "Auto") if recipe.is_probe else ()
    shown = [row for row in rows.items() if row[0] not in of_steps]
    return [*shown, *(("Note", note) for note in plan.notes)]


def _rows_that_apply(plan: Plan) -> dict[str, str]:
    config, recipe, data, rows = plan.config, plan.config.recipe, plan.data, {}
    if recipe.fit_head and not config.model.keep_head:
        rows["Head"] = "fitted on the frozen backbone's features, by cross-validation"
    if plan.automatic:
        rows["Auto"] = ", ".join(f"{k.partition('.')[2]}={v!r}" for k, v in plan.automatic.items())
    if plan.credits:
        terms = (
            f"{one.name}{' (teacher)' * (one.role == 'teacher')}: {one.terms}"
            for one in plan.credits
        )
        rows["Licence"] = printable("; ".join(terms))
    if config.input.multi_label:
        rows["Labels"] = "several to a picture, each with a probability of its own" + (
            "; every label counts alike" if not plan.class_weights else ""
        )
    if recipe.sam_rho:
        every = f"every {counted(recipe.sam_every_steps, 'step')}".replace(" 1 ", " ")
        rows["SAM"] = f"a second pass {every}, at a distance of {recipe.sam_rho:g}"
    if teacher := plan.footprint.teacher:
        rows["Teacher"] = (
            f"{recipe.teacher}, {teacher.parameters:,} parameters; {recipe.teacher_weight:.0%} of "
            f"the loss, at temperature {recipe.teacher_temperature:g}"
        )
    if plan.class_weights:
        named = zip(map(readable_name, data.classes), plan.class_weights, strict=True)
        rows["Class weights"] = abridge((f"{name} {weight:.3g}" for name, weight in named), 6)
    if label := evaluation_label(config):
        rows["Evaluation"] = f"{label}; the plain figure is given beside it"
    if config.runtime.price_per_hour is not None:
        rows["Price"] = f"${config.runtime.price_per_hour:,.2f} an hour"
    return rows
