"""Says whether the input or the devices set the pace, and what to change."""

from __future__ import annotations

import itertools
import math
import shutil

from trainer import storage
from trainer.config import Input
from trainer.datasets import samples
from trainer.datasets.formats.decoded import mean_decoded_bytes
from trainer.datasets.image_set import ImageSet
from trainer.datasets.split import Split
from trainer.monitor import format_bytes
from trainer.records.benchmark import Result
from trainer.runtime import machine, process

_KEEPS_UP = 0.9
_PARTS_SAMPLED, _IMAGES_PER_PART = 8, 8


def verdict(results: list[Result], cpu_cores: int, advice: str) -> str:
    """Judges the first model's fastest configuration, among those whose input was timed too.

    `advice` is what to do about the data if the input sets the pace.
    """
    measured = [result for result in results if result.images_per_second]
    trained = [result for result in measured if result.data != "input_only"]
    if not trained:
        return "No verdict: no training step was measured."

    def rate(result: Result) -> float:
        return result.images_per_second or 0

    def key(result: Result) -> tuple[object, ...]:
        return (result.model, result.devices, result.batch_size, result.precision, result.update)

    with_input = {key(result) for result in measured if result.data != "synthetic"}
    judged = [result for result in trained if key(result) in with_input] or trained
    best = max((result for result in judged if result.model == judged[0].model), key=rate)

    def fastest_on(data: str) -> Result | None:
        same = (best.model, best.devices, data)
        found = [r for r in measured if (r.model, r.devices, r.data) == same]
        if data != "input_only":
            found = [result for result in found if key(result) == key(best)]
        return max(found, key=rate, default=None)

    synthetic, real, alone = fastest_on("synthetic"), fastest_on("real"), fastest_on("input_only")
    facts = []
    if synthetic:
        facts.append(f"{best.model} runs at {rate(synthetic):,.1f} images/s on synthetic data")
    if real:
        facts.append(f"real data gives {rate(real):,.1f}{_waiting_clause(real, synthetic)}")
    if alone:
        source = " (generated JPEGs; pass --data_dir to time your own)" * alone.generated_images
        facts.append(f"the input alone gives {rate(alone):,.1f}{source}")
    evidence = "; ".join(facts)

    # The rates decide. The wait counts only where there is nothing to compare a rate with.
    if real and synthetic:
        starved = rate(real) < _KEEPS_UP * rate(synthetic)
        # At worst the input and the step take turns on the same cores.
        if starved and alone and _KEEPS_UP / rate(real) > 1 / rate(synthetic) + 1 / rate(alone):
            return (
                f"No verdict: {evidence}. The input is too fast to explain that gap. Stop other "
                "work on this machine and time it again, with more Benchmark.steps."
            )
    elif real and alone:
        starved = rate(real) > _KEEPS_UP * rate(alone)
    elif real:
        starved = (real.input_wait_share or 0) > 1 - _KEEPS_UP
    elif alone:
        starved = rate(alone) < rate(best)
    else:
        return f"No verdict: {facts[0]}. To learn if the input keeps up, time real data too."

    if starved:
        supply = alone or real
        needed = math.ceil(cpu_cores * rate(best) / rate(supply)) if supply else 0
        cores = f"about {needed} vCPUs a machine" if needed > cpu_cores else "more vCPUs"
        return f"Input-bound: {evidence}. {advice}, run `tune`, or use {cores}."
    change = _faster_compute(best)
    return f"Compute-bound: {evidence}. {change}; more input threads would not help."


def _faster_compute(best: Result) -> str:
    if best.peak_device_bytes is None and not best.xla:
        return "Use a GPU or a TPU, or a smaller model"
    if best.precision == "float32":
        return "Use mixed precision"
    return "Try a larger batch, or more or faster devices" if best.xla else "Set Runtime.xla = True"


def _waiting_clause(real: Result, synthetic: Result | None) -> str:
    """Words the share of time spent waiting, unless the rates rule it out, as in older files."""
    share = real.input_wait_share or 0
    if synthetic and real.images_per_second and synthetic.images_per_second:
        lost = max(1 - real.images_per_second / synthetic.images_per_second, 0)
        if share > lost + (1 - _KEEPS_UP):
            return ""
    return f", waiting for input {share:.0%} of the time"


def input_advice(images: ImageSet | None, options: Input, tpu: str | None = None) -> str:
    """Says which form of the data would feed this machine faster, as the start of a sentence."""
    # At 224 px these are 320, with room for the random crop, and 256, which evaluation needs.
    usual, least = options.image_size * 10 // 7, options.image_size * 8 // 7
    shrink = f"Shrink the JPEGs (`prepare --short_side {usual}`)"
    if process.tpu_name(tpu):
        return shrink
    if images is None:
        return f"If they fit, decode the images once (`prepare --decoded --short_side {usual}`)"
    if images.mapped_bytes:
        if machine.can_cache(images.mapped_bytes):
            return "Keep Runtime.resize_on = 'device' on an accelerator"
        return (
            f"The {format_bytes(images.mapped_bytes)} of pixels do not fit this machine's memory: "
            "prepare them with a smaller --short_side, put them on a faster disk"
        )

    split = images.splits["train"]
    contents = _sample_images(split)
    sizes = {s: split.images * mean_decoded_bytes(contents, s) for s in (None, usual, least)}

    def decode(short_side: int | None, where: str) -> str:
        flag = f" --short_side {short_side}" if short_side else ""
        size = format_bytes(sizes[short_side])
        return (
            f"Decode the images once (`prepare --decoded{flag}`: about {size}, which fits {where})"
        )

    for short_side, size in sizes.items():
        if machine.can_cache(size):
            return decode(short_side, "this machine's memory")
    disk = options.staging_dir or "." if storage.is_remote(images.root) else images.root
    if storage.store_for(disk).is_dir(disk) and shutil.disk_usage(disk).free > sizes[usual]:
        return decode(usual, "the disk but not the memory, and helps if the disk is a local SSD")
    return shrink


def _sample_images(split: Split) -> list[bytes]:
    parts = list(split.parts())
    return [
        sample.content
        for part in parts[:: len(parts) // _PARTS_SAMPLED + 1]
        for sample in itertools.islice(part.samples(), _IMAGES_PER_PART)
        if isinstance(sample, samples.Sample)
    ]
