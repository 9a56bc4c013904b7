"""The section on cost: a benchmark's speed per dollar, and a projection to full ImageNet."""

from __future__ import annotations

from trainer.config import Config
from trainer.datasets.labels.classes import IMAGENET_IMAGES
from trainer.report.content import Column, Section, Table
from trainer.report.sources import Sweep
from trainer.report.throughput import AXES, RATE, Row, fastest_rows, training_rows

_CELL_KEYS = {"Model.name": "model", "Input.image_size": "image_size"}
PER_DOLLAR = [
    Column("price_per_hour", "$ an hour", "${:,.2f}"),
    Column("per_dollar", "Images/s per $", "{:,.0f}"),
    Column("reserved_price_per_hour", "$ reserved", "${:,.2f}"),
    Column("per_reserved_dollar", "Images/s per $, reserved", "{:,.0f}"),
]


def imagenet_hours(epochs: float, images_per_second: float) -> float:
    """The hours that so many epochs take, without start-up or evaluation."""
    return epochs * IMAGENET_IMAGES["train"] / images_per_second / 3600


def dollars(hours: float, dollars_an_hour: float | None) -> float | None:
    return None if dollars_an_hour is None else hours * dollars_an_hour


def per_dollar_cells(
    rate: float, on_demand: float, reserved: float | None
) -> dict[str, float | None]:
    return {
        "price_per_hour": on_demand,
        "per_dollar": rate / on_demand if on_demand else None,
        "reserved_price_per_hour": reserved,
        "per_reserved_dollar": rate / reserved if reserved else None,
    }


def _rows_to_project(rows: list[Row], config: Config) -> tuple[list[Row], str]:
    """Returns the rows that match the model and size chosen, if any, and why none might."""
    named = {key: config.settings()[key] for key in _CELL_KEYS if key in config.bound}
    matching = [
        row for row in rows if all(row[_CELL_KEYS[key]] == value for key, value in named.items())
    ]
    if not rows:
        return [], "it has timed no training"
    timed = ", ".join(dict.fromkeys(f"{row['model']} at {row['image_size']} px" for row in rows))
    wanted = " and ".join(f"{key} = {value!r}" for key, value in named.items())
    return matching, f"it timed {timed}, and the recipe has {wanted}"


def section(sweeps: list[Sweep], config: Config) -> Section:
    epochs = config.recipe.epochs
    priced, projected, findings = [], [], []
    for sweep in sweeps:
        rows, price = training_rows(sweep), sweep.price
        on_demand, reserved = (price.on_demand, price.reserved) if price else (None, None)
        if price:
            for row in fastest_rows(rows, "model", "data"):
                priced.append(row | per_dollar_cells(row[RATE.key], price.on_demand, reserved))
        matching, why_not = _rows_to_project(rows, config)
        if not matching:
            findings.append(f"{sweep.name}: no cost is projected, since {why_not}.")
        for row in sorted(
            fastest_rows(matching, "model", "image_size", "data"), key=lambda row: row["data"]
        ):
            hours = imagenet_hours(epochs, row[RATE.key])
            costs = {
                "dollars": dollars(hours, on_demand),
                "reserved_dollars": dollars(hours, reserved),
            }
            projected.append(row | {"hours": hours} | costs)
        if first := next((row for row in projected if row["source"] == sweep.name), None):
            amount = f" and ${first['dollars']:,.0f}" if price else " (no price was given)"
            findings.append(
                f"{sweep.name}: by projection from {first['data']} data, {epochs:g} epochs of "
                f"{first['model']} at {first['image_size']} px on full ImageNet would "
                f"take {first['hours']:,.1f} hours{amount}."
            )
    figures = [
        Column("hours", "Projected hours", "{:,.1f}"),
        Column("dollars", "Projected cost", "${:,.0f}"),
        Column("reserved_dollars", "Projected cost, reserved", "${:,.0f}"),
    ]
    tables = [
        Table(
            "projection",
            f"Projection: {epochs:g} epochs on full ImageNet",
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
