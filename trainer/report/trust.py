"""The section on how far to trust each run that began from pretrained weights."""

from __future__ import annotations

from collections.abc import Iterator

from trainer.monitor import counted
from trainer.records.run import MEASURES
from trainer.report.content import Chart, Column, Section, Series, Table
from trainer.report.sources import Run

_FEWEST_IN_A_POINT = 5


def section(runs: list[Run]) -> Section:
    rows = [
        {"run": run.name, **one.to_json()}
        for run in runs
        if run.summary.reliability
        for one in run.summary.reliability.bins
    ]
    drawn = [row for row in rows if row["answers"] >= _FEWEST_IN_A_POINT]
    series = [
        Series(
            name, [(100 * r["probability"], 100 * r["right"]) for r in drawn if r["run"] == name]
        )
        for name in dict.fromkeys(row["run"] for row in drawn)
    ]
    columns = [
        Column("run", "Run", "{!s}"),
        Column("probability", "Mean probability", "{:.0%}"),
        Column("right", "Right", "{:.0%}"),
        Column("answers", "Answers", "{:,}"),
    ]
    note = "On validation pictures, none of which was calibrated on itself."
    series += [Series("perfectly calibrated", [(0, 0), (100, 100)])] if series else []
    chart = Chart("Reliability", "The model's probability, %", "Right, %", series)
    parts: list[Table | list[Chart]] = [
        [chart],
        Table("reliability", "How often it is right when it is so sure", columns, rows, note),
    ]
    return Section("How far to trust it", [text for run in runs for text in _findings(run)], parts)


def _findings(run: Run) -> Iterator[str]:
    summary = run.summary
    if not (summary.reliability and (last := run.last_scores)):
        return
    measure = "mean_average_precision" if run.multi_label else "top_1"
    yield (
        f"{run.name} has {last.shown(measure)} {MEASURES[measure]} on {last.images:,} validation "
        "pictures. The range is its 95% interval: on many more pictures like these, expect a score "
        "within it."
    )
    if folds := summary.cross_validation:
        yield f"Cross-validation on its training pictures gave {folds.shown(measure)}."
    if (doubted := summary.suspect_labels) is not None:
        yield (
            f"A head that had not seen them would label {counted(doubted, 'training picture')} "
            "otherwise. Look through the first rows of suspect_labels.csv."
        )
    gap = counted(round(100 * summary.reliability.error), "point")
    yield (
        f"Its probabilities differ from how often it is right by {gap} on average. They hold only "
        "for pictures like its own, and a prediction marks the others as unfamiliar."
    )
