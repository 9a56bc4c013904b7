"""CSV or text lists of paths and labels. The rows decide which images belong to a split."""

from __future__ import annotations

import dataclasses
import os
import posixpath

from trainer import storage
from trainer.config import Input
from trainer.datasets import listing
from trainer.datasets.formats.folders import UNSPLIT, ImageFolders, Listed
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels.classes import as_text
from trainer.datasets.labels.label_files import Answer, LabelFile, Labeller, with_meta_folders
from trainer.datasets.labels.rows import ImageNames, Row, labelled_rows
from trainer.datasets.labels.table import rows_of
from trainer.datasets.source import Request
from trainer.datasets.split_names import parsed, role_of
from trainer.errors import LayoutError, UsageError, printable, some_of
from trainer.storage import Entry

_OF_OTHER_LAYOUTS = ("val_annotations.txt", "loc_val_solution.csv")
_ROWS_TRIED = 50


@dataclasses.dataclass
class ImageLists(ImageFolders):
    """A split's path is a list, or else a folder as in `ImageFolders`."""

    form: str = "lists"

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ImageLists | None:
        files = [file for file in LabelFile.all_in(with_meta_folders([folder])) if file.is_usual]
        files = [f for f in files if posixpath.basename(f.path).lower() not in _OF_OTHER_LAYOUTS]
        if not files or not listing.has_images(folder, depth=3):
            return None
        paths: dict[str, str] = {}
        # Of train.txt and train.csv, the CSV.
        for file in sorted(files, key=lambda file: not file.path.lower().endswith(".csv")):
            for role in _roles_in(file.path, folder, file.role):
                paths.setdefault(role, file.path)
        # One list beside the images labels them all, and is read as a flat folder's.
        if len(paths) < 2 and any(listing.is_image(entry.name) for entry in entries):
            return None
        return cls._of(folder, paths)

    @classmethod
    def named(cls, path: str) -> ImageLists:
        """From the one list that `--data_dir` names, and its fellow of the other split."""
        folder = posixpath.dirname(path)
        above = posixpath.dirname(folder)
        root = (
            above
            if not listing.has_images(folder, 3) and folder in with_meta_folders([above])
            else folder
        )
        name = parsed(posixpath.basename(path).rpartition(".")[0])
        paths = dict.fromkeys(
            _roles_in(path, root, name and name.role) or [name.role if name else UNSPLIT], path
        )
        if name and len(paths) == 1 and (found := cls.recognise(root, [])):
            paths = {"validation" if name.role == "test" else name.role: path}
            source = cls(root, {k: v for k, v in found.folders.items() if k != UNSPLIT} | paths)
            source.test_split = found.test_split if name.role == "train" else None
            return source
        return cls._of(root, paths) or cls(root, paths)

    @classmethod
    def _of(cls, root: str, paths: dict[str, str]) -> ImageLists | None:
        test, whole = paths.pop("test", None), paths.pop(UNSPLIT, None)
        source = cls(root, paths)
        if test and "validation" not in paths:
            paths["validation"], source.test_split = test, posixpath.basename(test)
        if whole and "train" not in paths:
            paths["train" if paths else UNSPLIT] = whole
        return source if paths else None

    @property
    def label_places(self) -> list[str]:
        lists = (path for path in self.folders.values() if not storage.store_for(path).is_dir(path))
        return list(dict.fromkeys([*map(posixpath.dirname, lists), *super().label_places]))

    def _list(
        self,
        split: str,
        paths: dict[str, str],
        labeller: Labeller,
        request: Request,
        images: ImageSet,
    ) -> Listed:
        path = paths[split]
        if storage.store_for(path).is_dir(path):
            return super()._list(split, paths, labeller, request, images)
        files = ImageNames(
            [n for n in listing.files_under(self.root, request) if listing.is_image(n)]
        )
        is_test = split == "validation" and self.test_split
        rows = labeller.rows(path, files, None)
        if {"train", "validation", "test"} & (
            roles := {row.role for row in rows}
        ) and UNSPLIT not in self.folders:
            role = split if split == "train" or split in roles else "test"
            rows = [row for row in rows if row.role == role]
        if not rows:
            raise LayoutError(f"{path} names no {split} image. Give each a row: path, class name.")
        labels = self._labels(path, rows, files, "test" if is_test else split)
        names = sorted(labels)
        folders = [as_text(posixpath.basename(posixpath.dirname(name))) for name in names]
        labeller.used.add(path)
        if not any(labels.values()):
            if len(set(folders)) > 1:
                return Listed(self.root, names, [Answer(f"the folders in {path}", folders)])
            if not is_test:
                raise LayoutError(
                    f"{path} has no labels. Give each row a class name after its path."
                )
        elif unlabelled := [name for name in names if not labels[name]]:
            raise LayoutError(f"{path} has no label for {some_of(unlabelled)}. Give each one.")
        answer = Answer(path, [labels[name] or "" for name in names])
        if is_test and len(set(answer.labels)) < 2:
            return Listed(self.root, names, [])
        if split not in self.stated_splits and not any(map(role_of, set(folders))):
            labeller.numbering.learn(
                path, set(zip(answer.labels, folders, strict=True)), strict=False
            )
        labeller.numbering.note_numbers(answer.labels)
        return Listed(self.root, names, [answer])

    def _labels(
        self, path: str, rows: list[Row], files: ImageNames, role: str
    ) -> dict[str, str | None]:
        """By each image's name below the root."""
        labels: dict[str, str | None] = {}
        missing = []
        for row in rows:
            name = self._image(path, row.image, files, role)
            if name is None:
                missing.append(row.image or "a row without a name")
            elif labels.setdefault(name, row.label) != row.label:
                both = some_of([labels[name], row.label])
                raise UsageError(
                    f"{path} gives {printable(row.image)} two labels: {both}. Keep one."
                )
        if missing:
            raise LayoutError(
                f"{path} lists {len(missing):,} images that are not in {self.root}: "
                f"{some_of(missing, 3)}. Restore them or remove their rows, or pass the folder "
                "that holds them as --data_dir."
            )
        return labels

    def _image(self, path: str, cell: str, files: ImageNames, role: str) -> str | None:
        found = [files.paths[number] for number in files.find(cell)]
        written = posixpath.normpath(storage.join(posixpath.dirname(path), cell.replace("\\", "/")))
        may_lie_elsewhere = len(found) != 1 or cell.startswith(("/", ".."))
        if may_lie_elsewhere and not storage.is_remote(self.root) and os.path.isfile(written):
            return os.path.relpath(written, self.root)
        if len(found) > 1:
            found = [name for name in found if role in map(role_of, name.split("/")[:-1])] or found
        if len(found) > 1:
            raise LayoutError(
                f"{printable(cell)} in {path} may be any of {some_of(found)}. Write its path."
            )
        return found[0] if found else None


def _roles_in(path: str, root: str, named: str | None) -> list[str]:
    """The splits that a table lists; none if it names no image."""
    table = rows_of(path)
    cells = [cell for row in table[:_ROWS_TRIED] for cell in row]
    names = [cell for cell in cells if listing.is_image(cell)]
    if not names and (named or not path.lower().endswith(".txt")):
        names = list(filter(listing.is_image, listing.walk(root)))  # The rows may hold bare ids.
    try:
        rows = labelled_rows(path, table, ImageNames(names), Input(), ())
    except LayoutError:  # Reading it says what is wrong, unless a setting mends that.
        return [named or UNSPLIT]
    roles = {row.role for row in rows} & {"train", "validation", "test"}
    return sorted(map(str, roles)) or ([named or UNSPLIT] if rows else [])
