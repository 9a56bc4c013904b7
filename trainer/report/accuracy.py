"""The section on runs: their accuracy, and what it cost in epochs, hours and dollars."""

from __future__ import annotations

import json
import statistics
from typing import Any

from trainer.config import operative
from trainer.errors import UsageError, abridge
from trainer.monitor import counted, decimals_deserved, format_dollars, format_interval
from trainer.records.run import MEASURES, Epoch, Scores
from trainer.report import cost
from trainer.report.content import Chart, Column, Section, Series, Table, without_backticks
from trainer.report.sources import Run

IMAGENET_TARGET = 0.757
NOT_REACHED = "not reached"
_RUN = Column("run", "Run", "{!s}")
_EVALUATION = Column("evaluation", "Evaluation", "{!s}")
_COSTS = [
    Column("epoch", "Epochs", "{:.4g}"),
    Column("train_hours", "Training hours", "{:,.2f}"),
    Column("billed_hours", "Billed hours", "{:,.2f}"),
    Column("train_dollars", "Training cost", "${:,.2f}"),
    Column("dollars", "Billed cost", "${:,.2f}"),
]
_SCORES = {
    "top_1": {
        "top_1": "Top-1",
        "top_5": "Top-5",
        "mean_class_top_1": "Mean per class",
        "plain_top_1": "Plain top-1",
    },
    "mean_average_precision": {
        "mean_average_precision": "mAP",
        "mean_f1": "Mean F1",
        "plain_mean_average_precision": "Plain mAP",
    },
}
# These differ between any two runs, and say nothing about them.
_FOLDER_SETTINGS = ("Run.model_dir", "Run.output_dir", "Run.tensorboard_dir")
# These change what is computed, beyond rounding, although no recipe states them.
_PLAN_KEYS_THAT_MATTER = ("precision", "batch_norm_images")


def _costs(run: Run, epoch: Epoch) -> dict[str, Any]:
    train_hours, billed_hours = epoch.train_seconds / 3600, epoch.billed_seconds / 3600
    train_dollars, dollars = epoch.train_dollars, epoch.dollars
    if run.price and (run.repriced or dollars is None):
        train_dollars = cost.dollars(train_hours, run.price.on_demand)
        dollars = cost.dollars(billed_hours, run.price.on_demand)
    values = (epoch.epoch, train_hours, billed_hours, train_dollars, dollars)
    return {column.key: value for column, value in zip(_COSTS, values, strict=True)}


def _measure(runs: list[Run]) -> str:
    """The score by which the runs are compared."""
    several = [run.name for run in runs if run.multi_label]
    if 0 < len(several) < len(runs):
        raise UsageError(
            f"Only some of the runs have several labels to a picture ({abridge(several)}), and "
            "their mAP cannot be compared with top-1. Report on each kind apart."
        )
    return "mean_average_precision" if several else "top_1"


def _curve(run: Run, measure: str) -> list[dict[str, Any]]:
    return [
        {"run": run.name, **e.validation.model_dump(include={*MEASURES, "top_5"})}
        | ({} if run.has_top_5 else {"top_5": None})
        | {f"plain_{measure}": e.plain_validation and getattr(e.plain_validation, measure)}
        | {"evaluation": e.evaluation, "shown": e.validation.shown(measure)}
        | {"plain_shown": e.plain_validation and e.plain_validation.shown(measure)}
        | {"interval": _interval(e.validation)}
        | _costs(run, e)
        for e in run.epochs
        if e.validation
    ]


def _interval(scores: Scores | None) -> str | None:
    ends = scores.main_interval if scores else None
    return format_interval(ends) if ends else None


def _curve_label(name: str, curve: list[dict[str, Any]]) -> str:
    return f"{name} (not a plain evaluation)" if any(p["evaluation"] for p in curve) else name


def section(runs: list[Run], target: float | None, published: list[dict[str, Any]]) -> Section:
    measure = _measure(runs)
    curves = {run.name: _curve(run, measure) for run in runs}
    to_target, findings = [], []
    for run, (name, curve) in zip(runs, curves.items(), strict=True):
        own = target or (IMAGENET_TARGET if run.is_imagenet else None)
        reached = next((point for point in curve if own and point[measure] >= own), None)
        if own:
            to_target.append(reached or {"run": name} | {c.key: NOT_REACHED for c in _COSTS})
        findings.append(_finding(name, curve, reached, own, measure))
    shown_target = target or IMAGENET_TARGET
    level = ("target", 100 * shown_target) if to_target else None
    over_seeds = _seeds_table(runs, measure)

    def chart(key: str, title: str, axis: str) -> Chart:
        def points(rows: list[dict[str, Any]]) -> list[tuple[float, float]]:
            return [(row[key], 100 * row[measure]) for row in rows if row[key] is not None]

        series = [
            Series(_curve_label(name, curve), points(curve)) for name, curve in curves.items()
        ]
        for machine in dict.fromkeys(row["machine"] for row in published if measure in row):
            rows = [row for row in published if row["machine"] == machine]
            series.append(Series(f"{machine}, published", points(rows), joined=False))
        return Chart(title, axis, f"Validation {MEASURES[measure]}, %", series, level=level)

    last = (run.last_scores.main_interval for run in runs if run.last_scores)
    percent = f"{{:.{max(map(decimals_deserved, last), default=1)}%}}"
    top = [Column(key, title, percent) for key, title in _SCORES[measure].items()]
    top.insert(1, Column("interval", "95% interval", "{!s}"))
    charts = [
        [
            chart("epoch", "By epoch", "Epoch"),
            chart("train_hours", "By hour", "Hours of training"),
            chart("train_dollars", "By dollar", "Dollars for training time"),
        ],
        [
            _loss_chart(runs, "train", "Training loss"),
            _loss_chart(runs, "validation", "Validation loss"),
        ],
    ]
    # A probe has one score and no curve.
    has_curves = published or any(epoch.epoch for run in runs for epoch in run.epochs)
    parts: list[Table | list[Chart]] = [
        *(charts if has_curves else []),
        Table(
            "to_target",
            f"To {shown_target:.1%} {MEASURES[measure]}",
            [_RUN, *_COSTS, _EVALUATION],
            to_target,
            "Training time is the steps alone. Billed time adds start-up, compiling, evaluation "
            "and saving.",
        ),
        _overview(runs, top),
        over_seeds,
        _differences(runs),
        Table(
            "by_epoch",
            "Every evaluation",
            [_RUN, *top, *_COSTS, _EVALUATION],
            [p for c in curves.values() for p in c],
        ),
    ]
    return Section("Accuracy", findings + _seeds_findings(over_seeds, measure), parts)


def _loss_chart(runs: list[Run], split: str, title: str) -> Chart:
    def points(run: Run) -> list[tuple[float, float]]:
        scored = ((epoch.epoch, getattr(epoch, split)) for epoch in run.epochs)
        return [
            (epoch, scores.loss) for epoch, scores in scored if scores and scores.loss is not None
        ]

    return Chart(title, "Epoch", "Loss", [Series(run.name, points(run)) for run in runs])


def _finding(
    name: str,
    curve: list[dict[str, Any]],
    reached: dict[str, Any] | None,
    target: float | None,
    measure: str,
) -> str:
    if not curve:
        return f"{name} has not been evaluated yet."
    peak, score = max(curve, key=lambda point: point[measure]), MEASURES[measure]
    best = f"its best was {peak['shown']}"
    if peak["plain_shown"]:
        best += f" ({peak['evaluation']}; plain {peak['plain_shown']})"
    if target is None:
        last = curve[-1]
        return f"{name} ended at {last['shown']} {score} after {_describe_cost(last)}; {best}."
    if reached is None:
        return f"{name} has not reached {target:.1%} {score}; {best}."
    return f"{name} reached {target:.1%} {score} in {_describe_cost(reached)}; {best}."


def _describe_cost(point: dict[str, Any]) -> str:
    hours = point["billed_hours"]
    time = f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
    amount = "" if point["dollars"] is None else f" and {format_dollars(point['dollars'])}"
    work = counted(round(point["epoch"], 2), "epoch") if point["epoch"] else "a fit of its head"
    return f"{work}, {time}{amount}"


def _overview(runs: list[Run], top: list[Column]) -> Table:
    columns = [
        _RUN,
        Column("status", "Status"),
        Column("model", "Model"),
        Column("precision", "Precision"),
        Column("strategy", "Strategy"),
        Column("replicas", "Replicas"),
        Column("data", "Data"),
        Column(f"best_{top[0].key}", f"Best {MEASURES[top[0].key]}", top[0].format),
        *(
            column._replace(title=f"Last {column.title[0].lower()}{column.title[1:]}")
            for column in top
        ),
        _EVALUATION,
        Column("eval_images", "Images scored", "{:,}"),
        Column("images_per_second", "Images/s", "{:,.1f}"),
        Column("notes", "Notes"),
    ]
    rows = [
        run.plan
        | run.summary.to_json()
        | {
            "run": run.name,
            "interval": _interval(run.last_scores),
            "top_5": run.summary.top_5 if run.has_top_5 else None,
            "data": f"{run.description.data.train_images:,} images in "
            f"{len(run.description.data.classes):,} classes",
            "notes": without_backticks(" ".join(run.summary.notes)) or None,
        }
        for run in runs
    ]
    return Table("runs", "The runs", columns, rows)


def _differences(runs: list[Run]) -> Table:
    settings = [run.settings for run in runs]
    rows = [
        {"setting": key}
        | {f"run:{r.name}": repr(s.get(key)) for r, s in zip(runs, settings, strict=True)}
        for key in dict.fromkeys(key for one in settings for key in one)
        if key not in _FOLDER_SETTINGS
        and any(one.get(key) != settings[0].get(key) for one in settings)
    ]
    columns = [
        Column("setting", "Setting"),
        *(Column(f"run:{r.name}", r.name, "{!s}") for r in runs),
    ]
    return Table("differences", "Settings that differ", columns, rows)


def _seeds_table(runs: list[Run], measure: str) -> Table:
    """Tabulates the mean and spread of the runs that differ only by their seed."""
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        if run.summary.status == "completed" and getattr(run.summary, measure) is not None:
            settings = operative.result_settings(run.settings)
            seed, plan = (
                settings.pop("Recipe.seed"),
                [run.plan.get(key) for key in _PLAN_KEYS_THAT_MATTER],
            )
            alike = json.dumps([settings, plan, run.description.data.fingerprint], sort_keys=True)
            groups.setdefault(alike, {}).setdefault(seed, run)
    rows = []
    for group in (list(by_seed.values()) for by_seed in groups.values() if len(by_seed) > 1):
        row: dict[str, object] = {"runs": ", ".join(r.name for r in group), "seeds": len(group)}
        for key in (measure, f"best_{measure}"):
            scores = [getattr(run.summary, key) for run in group]
            row |= {
                f"mean_{key}": statistics.mean(scores),
                f"stdev_{key}": statistics.stdev(scores),
            }
        rows.append(row)
    columns = [
        Column("runs", "Runs", "{!s}"),
        Column("seeds", "Seeds", "{:,}"),
        Column(f"mean_{measure}", f"Last {MEASURES[measure]}, mean", "{:.2%}"),
        Column(f"stdev_{measure}", "±", "{:.2%}"),
        Column(f"mean_best_{measure}", f"Best {MEASURES[measure]}, mean", "{:.2%}"),
        Column(f"stdev_best_{measure}", "±", "{:.2%}"),
    ]
    note = "Finished runs that differ only by Recipe.seed. ± is the standard deviation."
    return Table("seeds", "Over seeds", columns, rows, note)


def _seeds_findings(over_seeds: Table, measure: str) -> list[str]:
    return [
        f"Over {row['seeds']} seeds ({row['runs']}), the last {MEASURES[measure]} is "
        f"{row[f'mean_{measure}']:.2%} ± {100 * row[f'stdev_{measure}']:.2f} points."
        for row in over_seeds.rows
    ]
