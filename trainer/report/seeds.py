"""The mean and spread of runs that differ only by their seed."""

from __future__ import annotations

import json
import statistics

from trainer.config import operative
from trainer.report.content import Column, Table
from trainer.report.sources import Run

# These change what is computed, beyond rounding, although no recipe states them.
_OF_THE_PLAN = ("precision", "batch_norm_images")


def table(runs: list[Run]) -> Table:
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        if run.summary.status == "completed" and run.summary.top_1 is not None:
            settings = operative.result_settings(run.settings)
            seed, plan = settings.pop("Recipe.seed"), [run.plan.get(key) for key in _OF_THE_PLAN]
            alike = json.dumps([settings, plan, run.description.data.fingerprint], sort_keys=True)
            groups.setdefault(alike, {}).setdefault(seed, run)
    rows = []
    for group in (list(by_seed.values()) for by_seed in groups.values() if len(by_seed) > 1):
        row: dict[str, object] = {"runs": ", ".join(r.name for r in group), "seeds": len(group)}
        for key in ("top_1", "best_top_1"):
            scores = [getattr(run.summary, key) for run in group]
            row |= {
                f"mean_{key}": statistics.mean(scores),
                f"stdev_{key}": statistics.stdev(scores),
            }
        rows.append(row)
    columns = [
        Column("runs", "Runs", "{!s}"),
        Column("seeds", "Seeds", "{:,}"),
        Column("mean_top_1", "Last top-1, mean", "{:.2%}"),
        Column("stdev_top_1", "±", "{:.2%}"),
        Column("mean_best_top_1", "Best top-1, mean", "{:.2%}"),
        Column("stdev_best_top_1", "±", "{:.2%}"),
    ]
    note = "Finished runs that differ only by Recipe.seed. ± is the standard deviation."
    return Table("seeds", "Over seeds", columns, rows, note)


def findings(over_seeds: Table) -> list[str]:
    return [
        f"Over {row['seeds']} seeds ({row['runs']}), the last top-1 is {row['mean_top_1']:.2%} ± "
        f"{100 * row['stdev_top_1']:.2f} points."
        for row in over_seeds.rows
    ]
