"""One recipe on one machine: its layout, speed, hours and dollars."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from trainer.config import Config
from trainer.datasets.prepare.local_copy import Form
from trainer.errors import UsageError
from trainer.estimates import device_model, host_model, launch
from trainer.estimates.basis import Basis, choose_basis
from trainer.estimates.benchmarks import Benchmark
from trainer.estimates.host_model import Cpu
from trainer.estimates.overhead import Terms, overhead
from trainer.estimates.workload import Workload
from trainer.machines import Machine
from trainer.planning.plan import (
    BatchLayout,
    check_divides,
    evaluation_label,
    plan_batch,
    without_needless_race,
)
from trainer.runs.bill import limit_reached
from trainer.runtime.choices import Choices, PlannedDevices, choose, memory_per_replica
from trainer.runtime.cluster import Cluster

# The input keeps up only if it has this much to spare, as its speed swings.
_HEADROOM = 1.2
# The slow end of a range allows for a host that is slower than any that was timed.
_SLOWER_HOST = 0.7
# Below so many pixels in a micro-batch a device is not kept full, which the model ignores.
_FILLS_A_DEVICE = 64 * 224**2
# The overhead may be this many times what is assumed, or as many times less.
_OVERHEAD_SPREAD = 2
# Shrinking loses detail, so it must save at least this share of the hours.
_WORTH_SHRINKING = 0.1
_FIGURES = ("images_per_second", "hours", "dollars")

_InputLimit = Callable[[int, bool], float]
"""Gives the input's images/s for an image size, in training (True) or in evaluation."""


def devices_of(machine: Machine, config: Config, cluster: Cluster) -> PlannedDevices:
    """What `Devices` would find and choose on that machine."""
    runtime, hardware = config.runtime, machine.hardware
    asked = "tpu" if runtime.strategy == "tpu" else runtime.device
    if asked not in ("auto", hardware.kind):
        raise UsageError(
            f"The settings ask for a {asked.upper()}, and {machine.machine} trains on "
            f"{machine.description}. Leave out the hardware overlay, or "
            f"Runtime.{'strategy' if asked == 'tpu' else 'device'}."
        )
    needs = config.model.cross_replica_batch_norm, config.input.has_operations
    choices = choose(runtime, hardware, cluster, *needs)
    return PlannedDevices(hardware, choices, memory_per_replica(runtime, hardware, choices))


def unknown(machine: Machine, reason: str) -> dict[str, Any]:
    """Returns a row with every key and no figure, and the reason as its detail."""
    return {
        "machine": machine.machine,
        "devices": machine.description,
        **dict.fromkeys((*_FIGURES, "evaluation_hours", "overhead_hours", "overhead", "range")),
        "basis": None,
        "detail": reason,
        **dict.fromkeys(("weak", "layout", "precision", "pace", "data", "evaluation", "launch")),
        "train_arguments": None,
        "price_per_hour": machine.price_per_hour,
        "price_source": None if machine.price_per_hour is None else machine.price_source,
        "notes": list(filter(None, [machine.note, launch.obstacle(machine)])),
    }


def estimate_on(
    machine: Machine, work: Workload, terms: Terms, benchmarks: Sequence[Benchmark] = ()
) -> dict[str, Any]:
    """Returns the machine's row. Raises `UsageError` if it cannot run this or has no figure."""
    config = work.config
    devices = without_needless_race(config, devices_of(machine, config, Cluster()), work.flops)
    choices, footprint = devices.choices, work.footprint(config.input.image_size)
    check_divides(config.recipe.batch_size, choices.replicas, config.runtime.accumulation_steps)
    layout = plan_batch(config, devices, footprint) if footprint else None
    basis = choose_basis(
        machine, work, choices, layout.replica_batch if layout else None, benchmarks
    )
    run = _Run(machine, work, choices, basis, terms)
    slow_cpu, fast_cpu = host_model.slowest_and_fastest_cpu()
    form = run.best_form(slow_cpu)
    likely = run.figures(basis.speed, form, run.limit(form, slow_cpu))
    slower = _SLOWER_HOST if form else basis.slowest / basis.speed
    faster = 1 if form else basis.fastest / basis.speed
    ends = (
        run.figures(basis.slowest, form, run.limit(form, slow_cpu, slower), _OVERHEAD_SPREAD),
        run.figures(basis.fastest, form, run.limit(form, fast_cpu, faster), 1 / _OVERHEAD_SPREAD),
    )
    pace = "input" if run.is_starved(run.limit(form, slow_cpu)) else "devices"
    row = unknown(machine, basis.detail) | likely
    return row | {
        "range": {
            key: None if likely[key] is None else sorted(end[key] for end in ends)
            for key in _FIGURES
        },
        "basis": basis.kind,
        "weak": basis.is_weak,
        "evaluation": evaluation_label(config),
        "layout": layout and dataclasses.asdict(layout) | {"batch_size": layout.global_batch},
        "precision": choices.precision,
        "pace": pace if form or basis.with_own_data else None,
        "data": _describe_data(form, basis, work),
        "notes": row["notes"] + _notes(run, layout, likely, pace, form),
    }


def _describe_data(form: Form | None, basis: Basis, work: Workload) -> dict[str, Any] | None:
    if form:
        return {
            "form": form.name,
            "prepare": form.flags,
            "staged_form": form.setting,
            "decoded_bytes": round(host_model.stored_bytes(form, work.data) * form.decoded) or None,
        }
    unknown = dict.fromkeys(("prepare", "staged_form", "decoded_bytes"))
    return {"form": "as benchmarked", **unknown} if basis.with_own_data else None


def _notes(
    run: _Run, layout: BatchLayout | None, figures: dict[str, Any], pace: str, form: Form | None
) -> list[str]:
    config, basis, notes = run.work.config, run.basis, []
    pixels = layout.replica_batch * config.input.image_size**2 if layout else math.inf
    if basis.kind != "benchmark" and pixels < _FILLS_A_DEVICE:
        notes.append("So small a batch leaves a device part idle: expect the slow end, or worse.")
    if basis.is_weak:
        notes.append(
            "This is a weak estimate, with neither a compiler's nor a published figure for this "
            "device, so it is ranked after the others."
        )
    if form and form.short_side:
        notes.append("Shrinking the pictures may cost a little accuracy.")
    if run.terms.spot and run.machine.price_per_hour is None:
        notes.append("The table has no spot price for it. --price gives one.")
    if basis.with_own_data and pace == "input":
        fastest = host_model.forms_for(run.machine, config.input, run.work.data)[-1]
        notes.append(
            "The benchmark's data holds the devices back. The fastest form that fits this host is "
            f"`prepare {' '.join(fastest.flags)}`."
        )
    if limit_reached(config, figures["hours"] * 3600, figures["dollars"]):
        notes.append("Run.max_hours or Run.max_dollars would stop this run before its end.")
    return notes


@dataclasses.dataclass(frozen=True)
class _Run:
    """The arithmetic of one workload on one machine."""

    machine: Machine
    work: Workload
    choices: Choices
    basis: Basis
    terms: Terms

    def limit(self, form: Form | None, cpu: Cpu, allowance: float = 1) -> _InputLimit:
        """Returns the input's limit times `allowance`. Without a form it is the benchmark's."""
        if form is None:
            return lambda size, training: (self.basis.input_limit or math.inf) * allowance
        options, on_host = self.work.config.input, self.choices.resize_on == "host"
        vcpus = (self.machine.vcpus or 0) * allowance

        def images_per_second(size: int, training: bool) -> float:
            seconds = (
                cpu.training_seconds(form, options, size, on_host)
                if training
                else cpu.evaluation_seconds(form, size)
            )
            if self.machine.kind == "gpu":
                seconds += cpu.pinning_seconds(form, options, size, on_host or not training)
            return vcpus / seconds

        return images_per_second

    def best_form(self, cpu: Cpu) -> Form | None:
        """Returns the form of the data that is cheapest in all, with the time to make it."""
        if self.basis.with_own_data or not self.machine.vcpus or self.machine.kind == "cpu":
            return None
        forms = host_model.forms_for(self.machine, self.work.config.input, self.work.data)

        def hours(form: Form) -> float:
            limit = self.limit(form, cpu, 1 / _HEADROOM)
            total = self.figures(self.basis.speed, form, limit)["hours"]
            return total / (1 - _WORTH_SHRINKING * bool(form.short_side))

        return min(forms, key=hours)

    def is_starved(self, limit: _InputLimit) -> bool:
        unlimited = self._seconds(self.basis.speed, lambda *_: math.inf, True)
        return self._seconds(self.basis.speed, limit, True) > 1.01 * unlimited

    def figures(
        self, speed: float, form: Form | None, limit: _InputLimit, overhead_factor: float = 1
    ) -> dict[str, Any]:
        training, evaluation = (self._seconds(speed, limit, mode) for mode in (True, False))
        working, price = (training + evaluation) / 3600, self.machine.price_per_hour
        parts = overhead(self.machine, self.work, self.choices, form or Form(), working, self.terms)
        hours = working + sum(parts.values()) * overhead_factor
        return {
            "images_per_second": sum(self.work.trained.values()) / training,
            "hours": hours,
            "dollars": None if price is None else hours * price,
            "evaluation_hours": evaluation / 3600,
            "overhead_hours": hours - working,
            "overhead": parts,
        }

    def _seconds(self, speed: float, limit: _InputLimit, training: bool) -> float:
        """The devices and the input work at once, so each size takes as long as the slower."""
        work = self.work
        augmented = (
            training and work.config.input.has_operations and self.choices.resize_on == "device"
        )
        return sum(
            images
            * max(
                device_model.relative_cost(self.machine, work, size, augmented, training) / speed,
                1 / limit(size, training),
            )
            for size, images in (work.trained if training else work.evaluated).items()
        )
