"""`report`: loads the inputs, builds the sections and writes the files."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Any

from trainer import storage
from trainer.config import Config
from trainer.errors import UsageError
from trainer.report import accuracy, cost, published, sources, throughput, trust, writers
from trainer.report.content import Column, Section, Table
from trainer.report.sources import Run, Sweep
from trainer.storage import outputs
from trainer.version import VERSION


@dataclasses.dataclass(frozen=True)
class Options:
    target: float | None = None
    """The top-1 to reach. By default, runs on ImageNet get the 75.7% of the 2018 study."""
    prices: Sequence[str] = ()
    published: bool = False
    recipe: Config = dataclasses.field(default_factory=Config)
    """The recipe whose cost is projected from the benchmarks."""
    machine_table: str | None = None


def report(paths: Sequence[str], output: str, options: Options) -> dict[str, Any]:
    if not paths and not options.published:
        raise UsageError(
            "Nothing to report on. Name run folders or benchmark files, or --published."
        )
    runs, sweeps = sources.load(paths, options.prices, options.machine_table)
    output = storage.absolute(output)
    storage.check_writable(storage.join(output, "report.html"))
    points = published.accuracy_points() if options.published else []
    sections = [
        accuracy.section(runs, options.target, points),
        trust.section(runs),
        cost.section(sweeps, options.recipe),
        throughput.section(sweeps),
        *([published.section(sweeps)] if options.published else []),
        _provenance(runs, sweeps),
    ]
    sections = [section for section in sections if section.tables or section.findings]
    tables = [table for section in sections for table in section.tables]
    result = {
        "format_version": 1,
        "target": options.target
        or (accuracy.IMAGENET_TARGET if not runs or any(r.is_imagenet for r in runs) else None),
        "findings": [finding for section in sections for finding in section.findings],
        "tables": {table.key: table.to_json() for table in tables},
    }
    subtitle = f"Made on {datetime.date.today()} by resnet-trainer {VERSION}."
    files = {
        "report.html": writers.html(sections, subtitle),
        "report.md": writers.markdown(sections, subtitle),
        **{f"{table.key}.csv": writers.to_csv(table) for table in tables},
    }
    store = storage.store_for(output)
    earlier = [f"{key}.csv" for key in _tables_of_earlier_report(output)]
    present = {entry.name for entry in store.entries(output)}
    ours = {*earlier, "report.html", "report.md", "report.json"} if earlier else set()
    if outputs.FOLDER_MARK not in present and (others := present & {*files, "report.json"} - ours):
        raise UsageError(f"{output} holds another {min(others)}. Choose another --output.")
    if not present:
        outputs.mark_folder(output)
    for name in earlier:
        store.remove(storage.join(output, name))
    for name, text in (files | {"report.json": json.dumps(result, indent=1)}).items():
        store.write(storage.join(output, name), text.encode(errors="replace"))
    return result | {"html": storage.join(output, "report.html")}


def _tables_of_earlier_report(output: str) -> list[str]:
    try:
        tables = json.loads(storage.read_bytes(storage.join(output, "report.json")))["tables"]
        return [key for key in tables if key.isidentifier()]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def _provenance(runs: list[Run], sweeps: list[Sweep]) -> Section:
    def row(source: Run | Sweep, date: str, versions: dict[str, str]) -> dict[str, Any]:
        price = source.price
        return {
            "name": source.name,
            "date": date[:10],
            "machine": source.machine,
            "tensorflow": versions.get("tensorflow") or versions.get("tensorflow-tpu"),
            "price": f"${price.on_demand:,.2f} an hour: {price.source}" if price else "none given",
        }

    rows = [
        row(run, launch.started_at, launch.versions)
        for run in runs
        for launch in run.description.launches[-1:]
    ]
    rows += [row(sweep, sweep.file.started_at, sweep.file.versions) for sweep in sweeps]
    titles = ("Name", "Date", "Machine", "TensorFlow", "Price")
    columns = [Column(title.lower(), title, "{!s}") for title in titles]
    return Section("Sources", [], [Table("sources", "Where the figures come from", columns, rows)])
