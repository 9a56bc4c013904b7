"""Lists whose rows decide which images belong to a split."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Collection, Sequence

from trainer import storage
from trainer.config import Input
from trainer.datasets import listing
from trainer.datasets.labels.classes import decode_folder_name
from trainer.datasets.labels.columns import Table, ignore_hint
from trainer.datasets.labels.image_names import ImageNames, stem
from trainer.datasets.labels.label_files import LabelFile
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.split_names import split_role
from trainer.errors import LayoutError, UsageError, abridge, printable

UNSPLIT = "unsplit"
_ROLES = ("train", "validation", "test")


class ImagePool:
    """The images below a folder, which is walked only if a list's own paths do not find them."""

    def __init__(self, root: str, walk: Callable[[], list[str]], options: Input) -> None:
        self._root, self._walk, self._options = root, walk, options
        self.table = functools.cache(self._read_table)

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._walk()

    @functools.cached_property
    def _index(self) -> ImageNames:
        return ImageNames(self._names)

    def _read_table(self, path: str) -> Table | None:
        def is_known(cell: str) -> bool:
            return not has_suffixes and bool(self._index.with_stem(cell))

        has_suffixes = listing.names_images(path)
        return Table.read(path, is_known, self._options)

    def find_split_lists(self, files: Sequence[LabelFile]) -> dict[str, str]:
        """Returns the list of each split, or under `UNSPLIT` a list of all the images."""
        found: dict[str, str] = {}
        by_column: dict[str, str] = {}
        # train.csv is preferred to train.txt.
        for file in sorted(files, key=lambda file: not file.path.lower().endswith(".csv")):
            if not (
                file.has_label_file_name
                or file.path.lower().endswith((".csv", ".tsv", ".jsonl"))
                or listing.names_images(file.path)
            ):
                continue
            try:
                table = self.table(file.path)
            except UsageError:  # The error is reported when the file's labels are read.
                table = Table(file.path, (), (), (), []) if file.role else None
            if table and (roles := set(table.splits) & set(_ROLES)):
                by_column = dict.fromkeys(roles, file.path) | by_column
            elif table:
                found.setdefault(file.role or UNSPLIT, file.path)
        if both := found.pop("trainval", None):
            found.setdefault("train", both)
        found |= by_column
        if len(found) > 1 and (whole := found.pop(UNSPLIT, None)):
            found.setdefault("train", whole)
        return found

    def check_one_list_per_split(self, lists: dict[str, str], files: Sequence[LabelFile]) -> None:
        """Refuses a second, different list for a split, such as that of another fold."""

        def stems(path: str) -> set[str]:
            table = self.table(path)
            return set(map(stem, table.images)) if table and not table.splits else set()

        for file in (f for f in files if lists.get(f.role or "", f.path) != f.path):
            chosen = lists[file.role or ""]
            if stems(file.path) and stems(chosen) and stems(file.path) != stems(chosen):
                raise UsageError(
                    f"{chosen} and {file.path} list different images for one split. Name the "
                    f"right training list as Input.train_path. {ignore_hint(file.path)}"
                )

    def rows_without_split(self, path: str) -> list[str]:
        table = None if storage.store_for(path).is_dir(path) else self.table(path)
        rows = zip(table.images, table.splits, strict=False) if table else ()
        return [image for image, split in rows if split not in _ROLES]

    def covers_every_split(self, path: str, stated: Collection[str]) -> bool:
        """Whether `path` has all the images, and stands in for a missing training list."""
        if storage.store_for(path).is_dir(path):
            return path == self._root and path not in stated
        if path in stated or LabelFile.at(path).role == "train":
            return False
        return not ((table := self.table(path)) and table.splits)

    def read_split(self, path: str, role: str | None, ignored: list[str]) -> SplitRows:
        """Makes a split's rows from a list, and refuses a list that names missing images."""
        table = self.table(path)
        cells = list(table.images) if table else []
        if table and role and set(table.splits) & set(_ROLES):
            cells = [c for c, split in zip(cells, table.splits, strict=True) if split == role]
        if not cells:
            raise LayoutError(
                f"{path} names no {role or 'such'} image. Give each a row: path, class name."
            )
        left_out = {c for c in cells if listing.is_ignored(f"/{c}", self._options.ignore_files)}
        ignored += [f"/{cell}" for cell in left_out]
        found = {cell: self._find_image(path, cell, role) for cell in cells if cell not in left_out}
        if missing := [cell or "a row without a name" for cell, name in found.items() if not name]:
            raise LayoutError(
                f"{path} lists {len(missing):,} images that are not in {self._root}: "
                f"{abridge(missing, 3)}. Restore them or remove their rows, or pass the folder "
                "that holds them as --data_dir."
            )
        names = sorted(set(found.values()))
        folders = [
            decode_folder_name(posixpath.basename(posixpath.dirname(name))) for name in names
        ]
        are_classes = len(set(folders)) > 1 and not all(map(split_role, set(folders)))
        by_folder = folders if are_classes else []
        return SplitRows(role, self._root, names, by_folder, path, found=found)

    def _find_image(self, path: str, cell: str, role: str | None) -> str:
        """Returns the relative path of the image that a cell names, or "" if there is none."""
        written = storage.join(posixpath.dirname(path), cell.replace("\\", "/"))
        if not storage.is_remote(self._root) and os.path.isfile(written):
            name = os.path.relpath(written, self._root)
            reached = storage.join(self._root, name)
            if name.startswith("..") and os.path.realpath(reached) != os.path.realpath(written):
                return os.path.relpath(storage.direct(written), os.path.realpath(self._root))
            return name
        found = [self._names[number] for number in self._index.find(cell)]
        if len(found) > 1:
            found = [
                name for name in found if role in map(split_role, name.split("/")[:-1])
            ] or found
        if len(found) > 1:
            raise LayoutError(
                f"{printable(cell)} in {path} may be any of {abridge(found)}. Write its path."
            )
        return found[0] if found else ""
