"""What a table's cells mean: a label, a missing value, a yes or a no, or several labels."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection, Iterable, Sequence

from trainer.datasets.labels.classes import name_the_classes
from trainer.errors import UsageError, printable

TRUE, FALSE = {"1", "+1", "true", "yes", "y", "x"}, {"", "0", "false", "no", "n"}
SEVERAL_LABELS = "it gives several labels to a picture, which needs Input.multi_label = True"
# As pandas, R, SQL and spreadsheets write a missing value. "none" and "unknown" are often classes.
_MISSING = re.compile(
    r"(?i:nan|#?n[/.]a\.?|<na>|null|unlabell?ed|\\N)|NA|NaT|None|[?.]|-+|\[]|#[A-Z/0]+[!?]|-99+(\.0+)?"
)
# Kaggle's ImageNet tables follow each label with a box.
_WITH_BOXES = re.compile(r"(n\d{8})( \d+){4}( .*)?", re.IGNORECASE)
# As programs print a number. A code such as 10E1 is a name.
_NUMBER = re.compile(r"-?\d{1,18}(\.\d*|\.\d+[eE][-+]\d\d)?")
_LIST = re.compile(r"""\[(['"]?)(?P<only>[^,'"]*)\1]|\[.*]|\{.*,.*}|\(['"].*,.*\)""")


def interpret_cells(cells: Iterable[str], known: Collection[str] = ()) -> dict[str, str]:
    """Returns the label of each distinct cell, which is "" where it marks a missing value."""
    found, distinct = {}, set(cells)
    for cell in distinct:
        label = re.sub(r"^(-?\d+),0$", r"\1", cell)  # Some locales write a decimal comma.
        one, with_boxes = _LIST.fullmatch(cell), _WITH_BOXES.fullmatch(cell)
        label = with_boxes[1] if with_boxes else (one and one["only"]) or label
        if cell in known or distinct == {"+", "-"}:
            found[cell] = cell
        else:
            found[cell] = "" if _MISSING.fullmatch(label) else label
    numbers = {label for label in found.values() if _NUMBER.fullmatch(label) and label not in known}
    if all(float(number).is_integer() for number in numbers):
        whole = {n: n if n.isdigit() else str(int(float(n))) for n in numbers}
        found = {cell: whole.get(label, label) for cell, label in found.items()}
    # Beside 1 alone, -1 is the other class.
    if "-1" not in known and not set(found.values()) <= {"", "-1", "1", "+1"}:
        found = {cell: "" if label == "-1" else label for cell, label in found.items()}
    return found


def distinct_labels(cells: Iterable[str]) -> set[str]:
    return set(interpret_cells(cells).values())


def are_flags(cells: Iterable[str]) -> bool:
    return {value.lower() for value in distinct_labels(cells)} <= {"", "0", "1", "true", "false"}


@functools.cache
def is_true(flag: str) -> bool:
    return interpret_cells([flag])[flag].lower() in ("1", "true")


def parse_labels(cells: Sequence[str], known: Collection[str], path: str, title: str) -> list[str]:
    """Returns each cell's label, and refuses cells that hold several.

    The `known` names are classes whatever they look like.
    """
    meaning = interpret_cells(cells, known)
    if several := _find_multi_label(set(meaning.values()) - {""}, known, title):
        setting = name_the_classes(filter(None, meaning.values()))
        remedy = f" If that is the name of one class, {setting}."
        raise several_labels_error(path, f"such as {printable(several)}", remedy)
    return [meaning[cell] for cell in cells]


def several_labels_error(path: str, example: str, other_remedy: str = "") -> UsageError:
    return UsageError(
        f"{path} cannot be used, as {SEVERAL_LABELS} ({example}). Set that, or keep one label "
        f"for each picture.{other_remedy}"
    )


def _find_multi_label(labels: set[str], known: Collection[str], title: str) -> str | None:
    """Returns a label that is really a list of labels, if there is one.

    Class names hold spaces and commas too, but seldom share their parts.
    """
    doubtful = sorted(labels - set(known))
    if listed := next(filter(_LIST.fullmatch, doubtful), None):
        return listed
    is_plural = title.lower().endswith(("tags", "labels", "classes", "categories", "genres"))
    for separator in ";|,+ ":
        parts = {label: [part.strip() for part in label.split(separator)] for label in labels}
        uses = collections.Counter(part for own in parts.values() for part in set(own))
        combined = len(labels) > len(uses) and len(set(map(len, parts.values()))) > 1
        is_likely = is_plural or combined or separator in ";|"
        for label in (label for label in doubtful if len(parts[label]) > 1):
            alone = [part in labels for part in parts[label]]
            shared = any(alone) or all(uses[part] > 1 for part in parts[label])
            if all(alone) or (is_likely and shared) or all(map(str.isdigit, parts[label])):
                return label
    return None
