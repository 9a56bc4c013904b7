"""`train --dry_run --machine`: the plan for a machine that this one is not, and its estimate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainer.errors import UsageError
from trainer.estimates import costing, wording
from trainer.estimates.overhead import Terms
from trainer.estimates.workload import Workload, assumed_data
from trainer.machines import GIB, Machine
from trainer.monitor import Monitor
from trainer.planning.plan import make_plan
from trainer.planning.plan_text import plan_rows
from trainer.runs.starting_point import StartingPoint
from trainer.runs.teacher import find_teacher
from trainer.runtime import process
from trainer.runtime.cluster import read_cluster
from trainer.training import preflight
from trainer.training.job import try_user_code


def dry_run(
    start: StartingPoint,
    machine: Machine,
    spot: bool,
    monitor: Monitor,
    callbacks: Sequence[Any] = (),
) -> dict[str, Any]:
    """The data is read if it is named, and otherwise taken to be ImageNet."""
    cluster, config = read_cluster(), start.config
    devices = costing.devices_of(machine, config, cluster)
    host_memory = round((machine.host_gib or 0) * GIB)
    with process.accelerators_left_alone():
        if config.input.data_dir:
            plan = preflight.dry_run(start, monitor, callbacks, devices, host_memory)
        else:
            start, data = start.with_weights(), assumed_data(config)
            config, teacher = start.config, start.teacher or find_teacher(config)
            credits = [c for one in (start.pretrained, teacher) if one for c in one.credits]
            facts = {
                "model_notes": try_user_code(config, len(data.classes)),
                "credits": tuple(credits),
            }
            plan = make_plan(
                config, devices, data, None, teacher.footprint if teacher else None, **facts
            )
            monitor.facts("Plan", plan_rows(plan))

    if (price := plan.config.runtime.price_per_hour) not in (None, machine.price_per_hour):
        machine = machine.priced(price or 0, "Runtime.price_per_hour")
    try:
        if cluster.size > 1:
            raise UsageError("An estimate is for one machine.")
        row = costing.estimate_on(machine, Workload(plan.config, plan.data), Terms(spot=spot))
    except UsageError as error:
        row = costing.unknown(machine, str(error))
    monitor.facts(f"Estimate for {machine.machine}, not measured", wording.facts(row))
    return plan.to_json() | {"machine": machine.machine, "estimate": row}
