"""Labels loose images, and refuses a layout in which a table beside them is left unexplained."""

from __future__ import annotations

import collections
import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from typing import cast

from trainer.config import Input
from trainer.datasets import listing
from trainer.datasets.labels import by_position, class_lists
from trainer.datasets.labels.cells import interpret_cells, parse_labels, several_labels_error
from trainer.datasets.labels.classes import are_numbers, class_matcher, fold_case, in_label_order
from trainer.datasets.labels.columns import GROUP, ONE_HOT, Column, Table, ignore_hint
from trainer.datasets.labels.image_names import stem
from trainer.datasets.labels.label_files import LabelFile
from trainer.datasets.labels.label_sets import LabelSet, all_members, members, renamed
from trainer.datasets.labels.listed import Place, SplitRows, locate_pictures
from trainer.datasets.labels.multi_label import read_label_sets
from trainer.datasets.labels.numbering import Numbering
from trainer.datasets.labels.table import read_rows
from trainer.errors import LayoutError, UsageError, abridge, printable

BY_FOLDER = "the class folders"


def label_archive_images(
    names: Sequence[str], folder: str, known: Sequence[str], options: Input, notes: list[str]
) -> list[str]:
    """Labels the validation images of an archive from the files in the archive's folder."""
    split = SplitRows("validation", "", list(names))
    files = [file for file in LabelFile.all_in([folder]) if file.has_label_file_name]
    Labeller([folder], known, options, notes).label([split], files)
    if missing := [name for name, label in zip(names, split.labels, strict=True) if not label]:
        raise LayoutError(
            f"Nothing in {folder} has a label for {abridge(missing)}. Add val_labels.csv there "
            "with a row for each: file name, class name."
        )
    return split.labels


class Labeller:
    """Reconciles class folders, tables and lists into one label for each image.

    `known` holds the training split's classes, if its folders name them.
    """

    def __init__(
        self, places: Sequence[str], known: Sequence[str], options: Input, notes: list[str]
    ) -> None:
        self._places, self._options, self._notes, self.known = places, options, notes, known
        self.numbering = Numbering(places, options, notes)
        self._listed = class_lists.stated_names(options)
        self._folders_are_classes, self._doubts = True, list[str]()
        self._titles: set[str | None] = set()
        self._in_earlier_tables: set[str] = set()
        self.tables: list[str] = []

    def label(self, splits: list[SplitRows], files: Sequence[LabelFile]) -> None:
        """Fills in each split's labels, with "" for an image that has none."""
        lists = [split.list_path for split in splits]
        in_order = sorted(files, key=lambda file: (file.role == "test", file.path not in lists))
        others = [file for file in in_order if not self._read_table(file, splits)]
        if self._doubts and self._folders_are_classes:
            raise UsageError(self._doubts[0])
        self.known = self.known if self._folders_are_classes else []
        for split in splits:
            with _ignore_errors_if_unneeded([split]):
                self._add_other_sources(split, others)
        for split in splits:
            with _ignore_errors_if_unneeded([split]):
                self._choose_labels(split)
            if split is splits[0] and not self.known and not are_numbers(all_members(split.labels)):
                self.known = in_label_order(all_members(split.labels))
        self._check_unread(others, splits)

    def _read_table(self, file: LabelFile, every: list[SplitRows]) -> bool:
        """Applies a file's labels, and returns whether it is a table of these images."""
        splits, labelled = self._splits_for(file, every)
        with contextlib.suppress(UsageError):  # A split with its own labels still has groups.
            if (table := self._table_of(file, labelled)) and table.groups:
                _apply_groups(table, locate_pictures(table, labelled))
        with _ignore_errors_if_unneeded(splits):
            try:
                table = self._table_of(file, splits)
            except UsageError:
                if file.has_label_file_name or listing.names_images(file.path):
                    raise
                return False
            places = locate_pictures(table, splits) if table else []
            found = list(filter(None, places))
            if not (table and found):
                return False
            named = list(dict(found))
            # A few numbers in any file may be images' ids by chance.
            has_ids = not (file.role or named[0].list_path or listing.is_image(table.images[-1]))
            if has_ids and 2 * len(found) < min(len(split.names) for split in named):
                return False
            self.tables.append(file.path)
            with _ignore_errors_if_unneeded(named):
                self._apply_table(table, places)
                self._note_unmatched_rows(file, table, places, named)
        return True

    def _table_of(self, file: LabelFile, splits: list[SplitRows]) -> Table | None:
        def is_known(cell: str) -> bool:
            return any(split.index.with_stem(cell) for split in splits)

        return Table.read(file.path, is_known, self._options) if splits else None

    def _splits_for(
        self, file: LabelFile, splits: list[SplitRows]
    ) -> tuple[list[SplitRows], list[SplitRows]]:
        """The splits that this file may label, and those that a setting has given other labels."""
        if own := [split for split in splits if split.list_path == file.path]:
            return own, []
        inside = [s for s in splits if s.folder == posixpath.dirname(file.path) and not s.list_path]
        role = "train" if file.role == "trainval" else file.role
        served = inside or [s for s in splits if None in (role, s.role) or role == s.role]

        def is_labelled(split: SplitRows) -> bool:
            by_folder = split.folder_labels and not self._options.label_column
            return split.is_stated and bool(split.labels_by_source or by_folder)

        return [s for s in served if not is_labelled(s)], list(filter(is_labelled, served))

    def _apply_table(self, table: Table, places: list[Place | None]) -> None:
        rows = [(row, *place) for row, place in enumerate(places) if place]
        _apply_groups(table, places)
        folders = [place[0].class_folder(place[1]) if place else None for place in places]
        # The folders from which a list gathers its images need not be classes at all.
        firm = [] if rows[0][1].list_path else folders
        # An unlabelled test split's table has the others' columns, all but the label.
        if rows[0][1].role == "test" and self._titles and ONE_HOT not in self._titles:
            titles = {None, *self._titles}
            table.others = [c for c in table.others if c.title in titles or c.is_titled_label]
        if self._options.multi_label:
            self._apply_label_sets(table, rows)
            return
        if (column := table.label_column(self._options.label_column, self.known, firm)) is None:
            return
        self._titles |= {column.title} - {None}
        names = {*self.known, *filter(None, folders), *self._listed}
        labels = parse_labels(column.cells, names, table.path, column.title or "")
        for row, split, number in rows:
            given = split.labels_by_source.setdefault(table.path, {})
            if labels[row] and fold_case(given.get(number) or labels[row]) != fold_case(
                labels[row]
            ):
                both = f"{table.images[row]} as both {given[number]} and {labels[row]}"
                raise several_labels_error(table.path, printable(both))
            given[number] = given.get(number) or labels[row]
        if pairs := {pair for pair in zip(labels, folders, strict=True) if all(pair)}:
            self._compare_with_folders(
                table.path, column, cast(set[tuple[str, str]], pairs), rows[0][1]
            )

    def _apply_label_sets(self, table: Table, rows: list[tuple[int, SplitRows, int]]) -> None:
        """Gives a picture the labels of all its rows. Folders cannot, so the table beats them."""
        names = {*self._listed, *self._in_earlier_tables}
        if not (column := read_label_sets(table, self._options.label_column, names, self._notes)):
            return
        self._titles |= {column.title} - {None}
        self._in_earlier_tables |= all_members(column.cells)
        self._folders_are_classes = False
        for row, split, number in rows:
            given = split.labels_by_source.setdefault(table.path, {})
            both = list(filter(None, (given.get(number), column.cells[row])))
            given[number] = LabelSet.of(m for one in both for m in members(one)) if both else ""

    def _compare_with_folders(
        self, path: str, column: Column, pairs: set[tuple[str, str]], split: SplitRows
    ) -> None:
        """Finds whether a table's labels are the folders' classes, other classes, or mistakes."""
        folders = {folder for _, folder in pairs}
        numeric, match = are_numbers(dict(pairs)), class_matcher({*folders, *self.known})
        pairs = pairs if numeric else {(match(label), folder) for label, folder in pairs}
        labels, firm = set(dict(pairs)), not split.list_path
        one_to_one = len(pairs) == len(labels) == len(folders)
        if numeric:
            counts = collections.Counter(folder for _, folder in pairs)
            wrong = [p for p in pairs if counts[p[1]] > 1 and firm and len(labels) == len(folders)]
        else:
            classes = {*folders, *self.known}
            wrong = [(label, f) for label, f in pairs if label != f and label in classes]
        is_chosen = self._options.label_column is not None or (split.is_stated and not firm)
        some_folders = abridge(sorted(folders), 3)
        is_label_table = (
            (column.is_titled_label or not column.number)
            and LabelFile.at(path).has_label_file_name
            and len(split.labels_by_source[path]) == len(split.names)
        )

        if wrong and not is_chosen:
            raise UsageError(
                f"{path} gives the label {printable(max(wrong)[0])} to an image in the folder "
                f"{printable(max(wrong)[1])}, which is of another class. Correct the one that is "
                f"wrong, or to go by the table name it as --data_dir. {ignore_hint(path)}"
            )
        if numeric and one_to_one and not is_chosen and (firm or len(pairs) > 1):
            self.numbering.learn(path, {int(label): folder for label, folder in pairs})
        elif all(label == folder for label, folder in pairs):
            pass
        elif is_chosen or not firm:
            self._folders_are_classes = False
        elif one_to_one:  # The table has other names for the same classes.
            self._folders_are_classes &= not (is_label_table and split.role is None)
        elif is_label_table and len(pairs) > max(len(labels), len(folders)):
            # Labels that run across the folders show them to be something else, such as cameras.
            if self._folders_are_classes:
                self._notes.append(
                    f"The labels come from {posixpath.basename(path)}, and not from folders such "
                    f"as {some_folders}. {ignore_hint(path)}"
                )
            self._folders_are_classes = False
        else:
            self._doubts.append(
                f"The classes may be the folders, such as {some_folders}, or the labels in {path}, "
                f"such as {abridge(sorted(labels), 3)}. To go by the table, set Input.label_column "
                f"= {column.name!r}. {ignore_hint(path)}"
            )

    def _note_unmatched_rows(
        self, file: LabelFile, table: Table, places: list[Place | None], named: list[SplitRows]
    ) -> None:
        """Notes the rows that name no image, and the images that a split's own list lacks."""
        [split, *_], listed = named, len(set(filter(None, places)))
        absent = [cell for cell, place in zip(table.images, places, strict=True) if not place]
        folder = posixpath.basename(split.folder)
        is_own = file.role == split.role and not table.splits
        if split.list_path or (split.role and not is_own):
            return
        if absent and not (split.folder_labels and self._folders_are_classes):
            self._notes.append(
                f"{file.name} lists {len(absent):,} images that are not in {folder}/: "
                f"{abridge(absent, 3)}."
            )
        elif split.role and split.folder_labels and listed < len(split.names):
            self._notes.append(
                f"{file.name} lists {listed:,} of the {len(split.names):,} images in {folder}/. "
                f"For those alone, name it as {split.path_setting}."
            )

    def _add_other_sources(self, split: SplitRows, files: Sequence[LabelFile]) -> None:
        """Adds the labels of a flat folder that come from a plain list or from ImageNet."""
        split.labels_by_source = {
            path: given for path, given in split.labels_by_source.items() if any(given.values())
        }
        if not (split.folder_labels or split.list_path) and split.names:
            stems, found = list(map(stem, split.names)), {}
            for file in files if not split.labels_by_source and split.role != "test" else ():
                serves = file.has_label_file_name and (
                    None in (file.role, split.role) or file.role == split.role
                )
                if serves and (labels := by_position.read_label_list(file, stems, self.known)):
                    found[file.path] = labels
                    self.tables.append(file.path)
            is_validation, has_table = (
                split.role in (None, "validation"),
                bool(split.labels_by_source or found),
            )
            found |= by_position.find_imagenet_labels(stems, self._places, is_validation, has_table)
            split.labels_by_source |= {
                source: dict(enumerate(labels)) for source, labels in found.items()
            }
        for given in split.labels_by_source.values():
            self.numbering.note_numbers(all_members(given.values()))

    def _choose_labels(self, split: SplitRows) -> None:
        """Sets a split's final labels, and refuses sources that disagree."""
        if split.folder_labels and (self._folders_are_classes or not split.labels_by_source):
            split.labels, split.source = split.folder_labels, BY_FOLDER
            if not (self._listed and are_numbers(split.labels)):
                return
            split.labels_by_source = {BY_FOLDER: dict(enumerate(split.labels))}
            self.numbering.note_numbers({*split.labels, *self.known})
        labels, sources = [""] * len(split.names), list[str]()
        for path, given in split.labels_by_source.items():
            meaning, by = self._resolve_names(path, all_members(given.values()), split)
            own = {number: renamed(label, meaning) for number, label in given.items() if label}
            if differing := [split.names[n] for n in own if labels[n] not in ("", own[n])]:
                raise UsageError(
                    f"{sources[0]} and {path} give different labels to {abridge(differing, 3)}. "
                    f"Correct the one that is wrong. {ignore_hint(path)}"
                )
            labels = [own.get(number, label) for number, label in enumerate(labels)]
            sources.append(path + by)
        split.labels, split.source = labels, next(iter(sources), "")

    def _resolve_names(
        self, path: str, labels: set[str], split: SplitRows
    ) -> tuple[dict[str, str], str]:
        """Returns the class that each label means, and a phrase that says how numbers were read."""
        are_names = labels <= {*self._listed} or (
            labels <= {*self.known} and not are_numbers(self.known)
        )
        if are_names or not are_numbers(labels):
            match = class_matcher(self.known or sorted(labels))
            return {label: match(label) for label in labels}, ""
        known = [] if self._listed and are_numbers(self.known) else self.known
        names, by = self.numbering.resolve(
            path, set(map(int, labels)), split.names, known, self.tables
        )
        return {label: names[int(label)] for label in labels}, by

    def _check_unread(self, files: Sequence[LabelFile], splits: list[SplitRows]) -> None:
        """Refuses an unread file with a row for each image or a label for each folder."""
        counts = {sum(len(split.names) for split in splits) + header for header in (0, 1)}
        unread = [f for f in files if f.has_label_file_name and f.path not in self.tables]
        by_folder = [file.path for file in files if _labels_folders(file, self.known)]
        unread = [file for file in unread if not class_lists.is_one(file.path)]
        keyed = [
            file.path for file in unread if not file.role and len(read_rows(file.path)) in counts
        ]
        if (keyed := list(dict.fromkeys(keyed + by_folder))) and not any(
            split.is_stated for split in splits
        ):
            raise UsageError(
                f"{abridge(keyed)} may hold the images' labels or splits, but no "
                "column names the images. Write one table of path, label and split, and name "
                f"it as --data_dir. {ignore_hint(*keyed)}"
            )
        roles = {None, *(split.role for split in splits if split.is_needed)}
        if unused := [file.name for file in unread if file.role in roles]:
            self._notes.append(
                f"The labels do not come from {abridge(unused)}. To read such a list, name it as "
                "Input.train_path or Input.validation_path."
            )


def _apply_groups(table: Table, places: list[Place | None]) -> None:
    ids = interpret_cells(table.groups)
    for cell, place in zip(table.groups, places, strict=False):
        if place:
            split, number = place
            split.groups[split.names[number]] = ids[cell]


def _labels_folders(file: LabelFile, folders: Sequence[str]) -> bool:
    """Whether the file sorts the folders into fewer classes, as if they were patients."""
    if len(folders) < 3 or file.role or not file.name.lower().endswith((".csv", ".tsv")):
        return False
    columns = []
    with contextlib.suppress(UsageError):
        columns = [Column(0, own[0], own[1:]) for own in zip(*read_rows(file.path), strict=False)]
    keys = [column for column in columns if set(folders) <= set(column.cells)]
    return bool(keys) and any(
        (column.is_titled_label or keys[0].is_titled(GROUP))
        and 1 < len(set(column.cells)) < len(folders)
        for column in columns
    )


@contextlib.contextmanager
def _ignore_errors_if_unneeded(splits: Sequence[SplitRows]) -> Iterator[None]:
    """Lets an error in a split that the command does not need just leave it without labels."""
    try:
        yield
    except UsageError:
        if any(split.is_needed for split in splits):
            raise
