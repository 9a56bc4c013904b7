"""The same sections as HTML, Markdown and CSV. Names from users stay text in all three."""

from __future__ import annotations

import jinja2

from trainer.report import plots
from trainer.report.content import Chart, Section, Table
from trainer.storage.text import csv_text, markdown_text

_PAGE_INCHES = 10.5


def html(sections: list[Section], subtitle: str) -> str:
    def pictures(charts: list[Chart]) -> list[tuple[str, str]]:
        # Published points alone make no chart: they are there to compare with.
        drawn = [chart for chart in charts if any(s.points and s.joined for s in chart.series)]
        width = _PAGE_INCHES / max(len(drawn), 1)
        return [(chart.title, plots.data_uri(chart, width)) for chart in drawn]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("page.html")
    return page.render(sections=sections, subtitle=subtitle, pictures=pictures)


def markdown(sections: list[Section], subtitle: str) -> str:
    blocks = ["# Training report", markdown_text(subtitle)]
    for section in sections:
        blocks += [
            f"## {section.title}",
            "\n".join(f"- {markdown_text(f)}" for f in section.findings),
        ]
        for table in section.tables:
            columns, cells, shared = table.shown()
            lines = [[markdown_text(column.title) for column in columns], ["---"] * len(columns)]
            lines += [list(map(markdown_text, row)) for row in cells]
            blocks += [f"### {markdown_text(table.title)}", markdown_text(f"{table.note} {shared}")]
            blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_csv(table: Table) -> str:
    rows = (row.values() for row in table.to_json()["rows"])
    return csv_text((column.key for column in table.columns), rows)
