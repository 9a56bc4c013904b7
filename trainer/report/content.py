"""What a report is made of, apart from how it is drawn or written."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

MISSING = "–"


class Column(NamedTuple):
    key: str
    title: str
    format: str = "{}"


@dataclasses.dataclass
class Table:
    key: str
    title: str
    columns: list[Column]
    rows: list[dict[str, Any]]
    note: str = ""

    def shown(self) -> tuple[list[Column], list[list[str]], str]:
        """For a reader: columns, cell texts, and what all rows share, said once instead."""
        columns, shared = [], []
        for column in self.columns:
            texts = {_text(row.get(column.key), column) for row in self.rows}
            if len(texts) > 1 or (
                texts != {MISSING} and (column.format != "{}" or len(self.rows) < 2)
            ):
                columns.append(column)
            elif texts != {MISSING}:
                shared.append(f"{column.title.lower()} {texts.pop()}")
        cells = [[_text(row.get(column.key), column) for column in columns] for row in self.rows]
        return columns, cells, f"In all rows: {'; '.join(shared)}." if shared else ""

    def to_json(self) -> dict[str, Any]:
        rows = [{column.key: row.get(column.key) for column in self.columns} for row in self.rows]
        return {"title": self.title, "note": self.note, "rows": rows}


def _text(value: Any, column: Column) -> str:
    if value is None:
        return MISSING
    if isinstance(value, str):
        return value
    # Rounding must not turn a small cost or time into nothing.
    if column.format.endswith(",.2f}") and 0 < abs(value) < 0.1:
        return column.format.replace(",.2f", ".2g").format(value)
    return column.format.format(value)


@dataclasses.dataclass
class Series:
    label: str
    points: list[tuple[float, float]]
    joined: bool = True
    """False for published points, between which no curve is known."""


@dataclasses.dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    kind: str = "lines"
    """`lines`, `doubling` for an axis of batch sizes or device counts, or `bars`."""
    level: tuple[str, float] | None = None


@dataclasses.dataclass
class Section:
    title: str
    findings: list[str]
    parts: list[Table | list[Chart]]

    @property
    def tables(self) -> list[Table]:
        return [part for part in self.parts if isinstance(part, Table) and part.rows]
