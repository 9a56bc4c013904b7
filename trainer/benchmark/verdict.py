"""Says whether the input or the devices set the pace, and what to change."""

from __future__ import annotations

import math

from trainer.records.benchmark import Result

_KEEPS_UP = 0.9
_DECODE = "Decode the images once (`prepare --decoded`)"


def verdict(results: list[Result], cpu_cores: int, advice: str = _DECODE) -> str:
    """About the first model's fastest configuration, of those whose input was timed too.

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

    def alike(data: str) -> Result | None:
        same = (best.model, best.devices, data)
        found = [r for r in measured if (r.model, r.devices, r.data) == same]
        if data != "input_only":
            found = [result for result in found if key(result) == key(best)]
        return max(found, key=rate, default=None)

    synthetic, real, alone = alike("synthetic"), alike("real"), alike("input_only")
    facts = (
        [f"{best.model} runs at {rate(synthetic):,.1f} images/s on synthetic data"]
        if synthetic
        else []
    )
    if real:
        facts.append(f"real data gives {rate(real):,.1f}{_waiting(real, synthetic)}")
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
    if best.peak_device_bytes is None and not best.xla:
        change = "Use a GPU or a TPU, or a smaller model"
    elif best.precision == "float32":
        change = "Use mixed precision"
    elif not best.xla:
        change = "Set Runtime.xla = True"
    else:
        change = "Try a larger batch, or more or faster devices"
    return f"Compute-bound: {evidence}. {change}; more input threads would not help."


def _waiting(real: Result, synthetic: Result | None) -> str:
    """Nothing if the rates rule the share out, as in a file that an older release began."""
    share = real.input_wait_share or 0
    if synthetic and real.images_per_second and synthetic.images_per_second:
        lost = max(1 - real.images_per_second / synthetic.images_per_second, 0)
        if share > lost + (1 - _KEEPS_UP):
            return ""
    return f", waiting for input {share:.0%} of the time"
