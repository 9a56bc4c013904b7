"""What the numbers in a label file mean: by a class list, by the training list, or by position."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Sequence

from trainer.config import Input
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import (
    are_numbers,
    class_matcher,
    imagenet_classes,
    imagenet_names,
    standard_number,
)
from trainer.datasets.labels.image_names import stem
from trainer.errors import LayoutError, UsageError, abridge


class Numbering:
    """Collects what the data says about numeric labels, and turns them into class names."""

    def __init__(self, places: Sequence[str], options: Input, notes: list[str]) -> None:
        self._places, self._options, self._notes = places, options, notes
        self._numberings: list[tuple[str, dict[int, str]]] = []
        """The numberings learnt from lists whose images lie in class folders, with their paths."""
        self._numbers: set[int] = set()
        self.used_a_class_list = False

    def learn(self, path: str, numbering: dict[int, str]) -> None:
        self._numberings.append((path, numbering))

    def note_numbers(self, labels: set[str]) -> None:
        if are_numbers(labels):
            self._numbers |= set(map(int, labels))

    def resolve(
        self,
        path: str,
        numbers: set[int],
        names: Sequence[str],
        known: Sequence[str],
        tables: Sequence[str],
    ) -> tuple[dict[int, str], str]:
        """Returns the class of each number, and a phrase that says how that was decided."""
        base, sources = self._options.label_base, list(self._numberings)
        if listed := class_lists.find(self._places, self._options, tables):
            self.used_a_class_list = True
            match = class_matcher(known)
            seen = self._numbers.union(*(numbering for _, numbering in sources))
            own = {number: match(name) for number, name in listed.for_labels(seen, base).items()}
            if not known or {own[number] for number in numbers} & set(known):
                sources.insert(0, (listed.path, own))
            elif not sources and not set(map(str, numbers)) <= set(known):
                raise LayoutError(
                    f"{listed.path} names the classes {abridge(own.values())}, which are not the "
                    f"training split's: {abridge(known)}. Name them alike."
                )
        for (one, one_names), (other, other_names) in itertools.combinations(sources, 2):
            class_lists.check_agree(one, one_names, other, other_names)
        for source, numbering in sources:
            if numbers <= set(numbering):
                return numbering, f", numbered by {source}" if source != path else ""
        if sources:
            unknown = abridge(sorted(numbers - set(sources[0][1])))
            raise LayoutError(
                f"{path} has the labels {unknown}, which {sources[0][0]} does not use. Correct "
                "one of the two files."
            )
        as_written = {int(name): name for name in known} if are_numbers(known) else {}
        if numbers <= set(as_written):
            return as_written, ""
        standard = all(standard_number(stem(name)) for name in names)
        if not known and not standard:
            return {number: str(number) for number in numbers}, ""
        if base is None and min(numbers) > 0:
            raise LayoutError(
                f"The labels in {path} are numbers from {min(numbers)} to {max(numbers)}, which "
                "may count from 0, count from 1 or be devkit ids. Write class names instead, or "
                "set Input.label_base if they are positions in the sorted list of classes."
            )
        base = base or 0
        exceeds_known = max(numbers) - base >= len(known)
        is_imagenet = exceeds_known and all(name in imagenet_names() for name in known)
        classes = imagenet_classes() if is_imagenet else known
        if min(numbers) < base or max(numbers) - base >= len(classes):
            raise LayoutError(
                f"{path} has labels out of range for {len(classes):,} classes counted from {base}. "
                "Correct Input.label_base, or write class names instead."
            )
        # Only ImageNet has a standard numbering.
        if self._options.label_base is None and list(classes) != imagenet_classes():
            raise UsageError(
                f"Nothing says what the numbers in {path} mean. Set Input.class_list to a file "
                "with a class name a line. Or, if they are positions among the classes sorted by "
                f"name ({abridge(classes, 3)}), set Input.label_base = 0."
            )
        self._notes.append(
            f"The numbers in {posixpath.basename(path)} are read as places among "
            f"{'the 1,000 of ImageNet' if is_imagenet else 'the classes'}, sorted by name."
        )
        return dict(enumerate(classes, base)), ", as places in the sorted classes"
