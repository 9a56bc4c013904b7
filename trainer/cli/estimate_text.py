"""What `estimate` prints."""

from __future__ import annotations

import collections
import shlex
import textwrap
from typing import Any

from trainer.cli.display import as_text
from trainer.errors import abridge, printable
from trainer.estimates import wording
from trainer.monitor import counted, format_dollars

_MOST_PAIRS, _MOST_IN_FULL, _COLUMNS = 15, 3, 100
_KEY = (
    "Every figure with ~ is an estimate, and its range is in brackets. This program has not been "
    "timed on a machine unless the speed is from your benchmark. Hours include evaluation and the "
    "overhead, from booting to the first step and the export. Batch is devices × accumulation "
    "steps × images at a time. Pace says whether the devices or the input set the speed."
)


def estimate_text(result: dict[str, Any]) -> str:
    rows = [row for row in result["machines"] if row["basis"]]
    shown = rows[:_MOST_PAIRS] if result["target"] else rows
    parts = [
        f"{_title(result)}{' on spot machines' * result['spot']}, the cheapest first:",
        _table(shown),
    ]
    if len(rows) > len(shown):
        parts[-1] += f"\nand {len(rows) - len(shown)} dearer pairs, which --json lists."
    if result["target"]:
        words = ["resnet-trainer", "train", *shown[0]["train_arguments"]]
        parts.append(f"To see the plan of the first: {shlex.join(words)} --dry_run")
    elif len(shown) <= _MOST_IN_FULL:
        for row in shown:
            lines = (f"  {name:<10} {text}" for name, text in wording.facts(row)[2:])
            parts.append("\n".join([printable(row["machine"]), *lines]))
    remarks = [_KEY, *_remarks(shown, result), *result["notes"]]
    wrapped = (textwrap.fill(one, _COLUMNS, break_on_hyphens=False) for one in remarks)
    parts.append("\n".join(wrapped))
    if row := next((row for row in rows if row["launch"]), None):
        which = "the first"
        if row is not rows[0]:
            recipe = f" for {row['recipe']} at {row['epochs']:g} epochs" if "recipe" in row else ""
            which = f"{printable(row['machine'])}{recipe}, the cheapest with a launch command"
        how = f"To rent {which}, fill in your bucket and run this in your clone (docs/imagenet.md):"
        parts.append(f"{how}\n{printable(shlex.join(row['launch']))}")
    return "\n\n".join(parts)


def _title(result: dict[str, Any]) -> str:
    if result["target"]:
        return f"Estimates for the recipes with a published top-1 of {result['target']:.1%} or more"
    length = f"{counted(result['epochs'], 'epoch')} of {result['train_images']:,} images"
    return f"Estimates for {result['model']}, {length}"


def _table(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        recipe = {}
        if "recipe" in row:
            recipe = {
                "Recipe": row["recipe"],
                "Epochs": f"{row['epochs']:g}",
                "Published": f"{row['published_top_1']:.1%}" + " *" * bool(row["evaluation"]),
            }
        return recipe | {
            "Machine": printable(row["machine"]),
            **({} if recipe else {"Devices": printable(row["devices"])}),
            "Batch": wording.layout(row),
            **({} if recipe else {"Precision": row["precision"].removeprefix("mixed_")}),
            "Images/s": wording.figure(row, "images_per_second", with_range=False),
            "Hours": wording.figure(row, "hours"),
            "Overhead": f"~{wording.rounded(row['overhead_hours'])}",
            "Dollars": wording.figure(row, "dollars"),
            "Pace": row["pace"] or "unknown",
            "Data": row["data"]["form"] if row["data"] else "unknown",
            "Speed from": wording.BASES[row["basis"]] + ", weak" * row["weak"],
        }

    return as_text(list(cells(rows[0])), [list(cells(row).values()) for row in rows])


def _remarks(shown: list[dict[str, Any]], result: dict[str, Any]) -> list[str]:
    of_machines = collections.defaultdict[str, dict[str, None]](dict)
    for row in result["machines"]:
        if not row["basis"]:
            of_machines[f"no estimate. {row['detail']}"][row["machine"]] = None
    enhanced = {row["recipe"]: row["evaluation"] for row in shown if "recipe" in row}
    remarks = [
        f"* {name}'s is not a plain evaluation: {how}." for name, how in enhanced.items() if how
    ]
    if result["target"] or len(shown) > _MOST_IN_FULL:
        for row in shown:
            for note in row["notes"]:
                of_machines[note][row["machine"]] = None
        forms = (row["data"] for row in shown if row["data"] and row["data"]["prepare"] is not None)
        if ways := dict.fromkeys(map(wording.preparation, forms)):
            remarks.append(f"Data: {'; '.join(ways)}.")
        remarks.append(
            f"The prices are {'for spot machines' if result['spot'] else 'on demand'}, and may be "
            "out of date. --machine NAME shows one's date and its basis in full, and --price sets "
            "yours."
        )
    assumed = ", ".join(f"{name}={value:g}" for name, value in result["assumptions"].items())
    remarks.append(f"Assumed, unless --assume says otherwise: {assumed}.")
    monthly = format_dollars(result["bucket_dollars_per_month"])
    remarks.append(f"Apart from these, the JPEG shards cost ~{monthly} a month in a bucket.")
    return remarks + [f"{abridge(names, 4)}: {text}" for text, names in of_machines.items()]
