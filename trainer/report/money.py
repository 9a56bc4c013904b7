"""The section on cost that a benchmark alone allows: speed per dollar, and a projection."""

from __future__ import annotations

from trainer.config import Config
from trainer.report import cost
from trainer.report.content import Column, Section, Table
from trainer.report.sources import Sweep
from trainer.report.throughput import AXES, RATE, fastest_rows, rows_of

PER_DOLLAR = [
    Column("price_per_hour", "$ an hour", "${:,.2f}"),
    Column("per_dollar", "Images/s per $", "{:,.0f}"),
    Column("reserved_price_per_hour", "$ reserved", "${:,.2f}"),
    Column("per_reserved_dollar", "Images/s per $, reserved", "{:,.0f}"),
]


def per_dollar_cells(
    rate: float, on_demand: float, reserved: float | None
) -> dict[str, float | None]:
    values = (
        on_demand,
        cost.per_dollar(rate, on_demand),
        reserved,
        cost.per_dollar(rate, reserved),
    )
    return {column.key: value for column, value in zip(PER_DOLLAR, values, strict=True)}


def section(sweeps: list[Sweep], config: Config) -> Section:
    model, epochs, size = config.model.name, config.recipe.epochs, config.input.image_size
    priced, projected, findings = [], [], []
    for sweep in sweeps:
        rows = [r for r in rows_of(sweep) if r["images_per_second"] and r["data"] != "input_only"]
        price = sweep.price
        for row in fastest_rows(rows, "model", "data") if price else ():
            assert price
            priced.append(row | per_dollar_cells(row[RATE.key], price.on_demand, price.reserved))
        fitting = [row for row in rows if (row["model"], row["image_size"]) == (model, size)]
        for row in sorted(fastest_rows(fitting, "data"), key=lambda row: row["data"]):
            hours = cost.imagenet_hours(epochs, row[RATE.key])
            dollars = cost.dollars(hours, price.on_demand if price else None)
            reserved = cost.dollars(hours, price.reserved if price else None)
            projected.append(
                row | {"hours": hours, "dollars": dollars, "reserved_dollars": reserved}
            )
        if first := next((row for row in projected if row["source"] == sweep.name), None):
            amount = f" and ${first['dollars']:,.0f}" if price else " (no price was given)"
            findings.append(
                f"{sweep.name}: by projection from {first['data']} data, {epochs:g} epochs of "
                f"{model} on full ImageNet would take {first['hours']:,.1f} hours{amount}."
            )
    figures = [
        Column("hours", "Projected hours", "{:,.1f}"),
        Column("dollars", "Projected cost", "${:,.0f}"),
        Column("reserved_dollars", "Projected cost, reserved", "${:,.0f}"),
    ]
    tables = [
        Table(
            "projection",
            f"Projection: {epochs:g} epochs of {model} at {size} px on full ImageNet",
            [*AXES, RATE, *figures],
            projected,
            "A projection, not a measurement: epochs × 1,281,167 images ÷ the fastest cell's "
            "speed, without start-up or evaluation.",
        ),
        Table(
            "per_dollar",
            "Speed per dollar an hour",
            [*AXES, RATE, *PER_DOLLAR],
            priced,
            "The fastest cell of each model. The whole price counts, however few devices it uses.",
        ),
    ]
    return Section("Cost", findings, list(tables))
