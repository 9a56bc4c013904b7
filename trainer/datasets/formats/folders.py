"""Image files in folders: class folders, a flat validation folder, Kaggle and Tiny ImageNet."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import posixpath

import numpy as np

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import label_files
from trainer.datasets.labels.classes import in_label_order
from trainer.datasets.source import SPLIT_FOLDERS, Request, Source
from trainer.datasets.split import FileSplit
from trainer.errors import UsageError, some_of
from trainer.storage import Entry

_KAGGLE = "/ilsvrc/data/cls-loc"
_UNSPLIT = "unsplit"


@dataclasses.dataclass
class _Listed:
    folder: str
    names: list[str]
    classes: list[str]
    """Of each image."""


@dataclasses.dataclass
class ImageFolders(Source):
    root: str
    folders: dict[str, str]
    form: str = "class folders"

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ImageFolders | None:
        subfolders = [entry for entry in entries if entry.is_dir]
        found = {split: listing.child(subfolders, *names) for split, names in SPLIT_FOLDERS.items()}
        folders = {split: storage.join(folder, name) for split, name in found.items() if name}
        if not any(listing.has_images(path, depth=3) for path in folders.values()):
            return None
        folders = {split: path for split, path in folders.items() if listing.visible(path)}
        # A channel named "training" may hold a whole data set, splits and all.
        inside = listing.visible(folders["train"]) if "train" in folders else []
        if all(listing.child(inside, *names) for names in SPLIT_FOLDERS.values()):
            return None
        # Alone and full of pictures, train/ is a class beside bus/ and car/.
        if list(folders) == ["train"] and listing.has_images(folders["train"], depth=0):
            return None
        return cls(folder, folders, "Kaggle" if folder.lower().endswith(_KAGGLE) else cls.form)

    @classmethod
    def unsplit(cls, folder: str) -> ImageFolders | None:
        """A folder that is one split by itself: class folders, or flat validation images."""
        entries = listing.visible(folder)
        subfolders = [storage.join(folder, entry.name) for entry in entries if entry.is_dir]
        if len(subfolders) > 1 and any(map(_is_class_folder, subfolders)):
            return cls(folder, {_UNSPLIT: folder}, "class folders with no split")
        if listing.has_images(folder, depth=0) or listing.child(entries, "val_annotations.txt"):
            return cls(folder, {"validation": folder}, "flat validation folder")
        if len(subfolders) == 1 and listing.has_images(subfolders[0], depth=2):
            inner = cls.unsplit(subfolders[0])
            if inner and _UNSPLIT not in inner.folders:
                return cls(folder, {_UNSPLIT: folder})
            return inner
        return None

    @property
    def split_names(self) -> set[str]:
        return {"train" if split == _UNSPLIT else split for split in self.folders}

    @property
    def _label_places(self) -> list[str]:
        places = [self.folders.get("validation", self.root), self.root]
        if places[0] == self.root:
            places.append(posixpath.dirname(self.root))
        if places[-1].lower().endswith(_KAGGLE):
            places.append(places[-1][: -len(_KAGGLE)])
        return places

    def index(self, request: Request) -> ImageSet:
        fraction, folders = request.options.holdout_fraction, dict(self.folders)
        if _UNSPLIT in folders:
            only_scoring = request.splits == ("validation",) and not fraction
            folders["validation" if only_scoring else "train"] = folders.pop(_UNSPLIT)
        if fraction and "validation" in folders:
            raise UsageError(f"{self.root} has its own validation images. Remove holdout_fraction.")

        known: list[str] = []
        listed, images = {}, ImageSet(self.form, self.root, [], {})
        if "train" in folders:
            known = in_label_order(e.name for e in listing.visible(folders["train"]) if e.is_dir)
            if fraction or "train" in request.splits:
                names = _images_in(folders["train"], request, images)
                listed["train"] = _labelled_by_folder(folders["train"], names)
            if fraction:
                listed["train"], listed["validation"] = _hold_out(listed["train"], fraction)
        if "validation" in folders:
            listed["validation"] = self._validation(folders["validation"], known, request, images)

        every = {name for split in listed.values() for name in split.classes}
        images.classes = classes = in_label_order(every | set(known if "train" in listed else ()))
        label_of = {name: label for label, name in enumerate(classes)}
        for name, split in listed.items():
            labels = np.fromiter(map(label_of.__getitem__, split.classes), np.int32)
            images.splits[name] = FileSplit(split.folder, split.names, labels)
            odd = next((n for n in split.names if not n.lower().endswith(listing.DECODABLE)), None)
            if odd:
                images.cannot_read_in_place = f"TensorFlow has no decoder for {odd}"
        images.check_classes()
        return images

    def boxes(self, split: str) -> dict[str, list[label_files.Box]]:
        folder = self.folders.get(split) or self.folders.get("train") or self.root
        own = {"train": ["loc_train_solution.csv"]}.get(
            split, ["loc_val_solution.csv", "val_annotations.txt"]
        )
        places = dict.fromkeys(self._label_places, own)
        if split == "train":
            subfolders = (entry.name for entry in listing.visible(folder) if entry.is_dir)
            places |= {storage.join(folder, n): [f"{n.lower()}_boxes.txt"] for n in subfolders}
        boxes: dict[str, list[label_files.Box]] = {}
        for place, names in places.items():
            if name := listing.child(listing.visible(place), *names):
                boxes |= label_files.boxes_in(storage.join(place, name))
        return boxes

    def _validation(
        self, folder: str, known: list[str], request: Request, images: ImageSet
    ) -> _Listed:
        names = _images_in(folder, request, images)
        parents = {posixpath.dirname(name) for name in names}
        if parents != {""} and (parents != {"images"} or "images" in known):
            return _labelled_by_folder(folder, names)
        base = request.options.label_base
        return _Listed(
            folder,
            names,
            label_files.validation_classes(names, self._label_places, known, base, images.notes),
        )


def _is_class_folder(folder: str) -> bool:
    return listing.has_images(folder, 0) or listing.has_images(storage.join(folder, "images"), 0)


def _images_in(folder: str, request: Request, images: ImageSet) -> list[str]:
    """Tells `images` of the files that are passed over."""
    names: list[str] = []
    others: list[str] = []
    for name in listing.files_under(folder, request):
        (names if listing.is_image(name) else others).append(name)
    subfolders = {entry.name for entry in listing.visible(folder) if entry.is_dir} if others else ()
    packed = [n for n in others if n.endswith(".tar") and n.removesuffix(".tar") not in subfolders]
    # The archive of a flat validation folder is often unpacked right where it lies.
    if packed := [name for name in packed if "/" not in name and "_img_" not in name]:
        images.problems.append(
            f"{folder} has classes that are still packed: {some_of(packed)}. "
            "Unpack each into a folder of its name."
        )
    elif others:
        images.notes.append(
            f"{len(others):,} files in {posixpath.basename(folder)}/ are passed over, as broken "
            f"links or for want of an image extension: {some_of(others, 3)}."
        )
    return names


def _labelled_by_folder(folder: str, names: list[str]) -> _Listed:
    if loose := next((name for name in names if "/" not in name), None):
        raise UsageError(
            f"{storage.join(folder, loose)} has no label. "
            "Move every image into a folder named after its class."
        )
    one_copy: dict[str, str] = {}
    classes = (name.partition("/")[0] for name in names)
    return _Listed(folder, names, [one_copy.setdefault(name, name) for name in classes])


def _hold_out(everything: _Listed, fraction: float) -> tuple[_Listed, _Listed]:
    """That share of each class, chosen by file name alone, so that all runs hold out the same."""
    by_class: dict[str, list[str]] = {}
    for name, class_name in zip(everything.names, everything.classes, strict=True):
        by_class.setdefault(class_name, []).append(name)
    held: set[str] = set()
    for names in by_class.values():
        count = min(max(round(len(names) * fraction), 1), len(names) - 1)
        held.update(sorted(names, key=lambda n: hashlib.sha256(os.fsencode(n)).digest())[:count])
    train, validation = (
        _labelled_by_folder(everything.folder, [n for n in everything.names if (n in held) == side])
        for side in (False, True)
    )
    return train, validation
