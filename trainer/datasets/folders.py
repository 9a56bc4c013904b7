"""Class folders: train/<class>/... and val/<class>/..."""

from __future__ import annotations

import dataclasses

import numpy as np

from trainer import storage
from trainer.datasets import listing
from trainer.datasets.classes import in_label_order
from trainer.datasets.image_set import FileSplit, ImageSet
from trainer.datasets.source import SPLIT_FOLDERS, Request, Source
from trainer.errors import UsageError
from trainer.storage import Entry


@dataclasses.dataclass
class ClassFolders(Source):
    root: str
    folders: dict[str, str]
    form: str = "class folders"

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ClassFolders | None:
        subfolders = [entry for entry in entries if entry.is_dir]
        found = {split: listing.child(subfolders, *names) for split, names in SPLIT_FOLDERS.items()}
        folders = {split: storage.join(folder, name) for split, name in found.items() if name}
        return cls(folder, folders) if folders else None

    def index(self, request: Request) -> ImageSet:
        listed = {
            split: listing.images_under(folder, request)
            for split, folder in self.folders.items()
            if split in request.splits
        }
        classes = in_label_order(name for subfolders, _ in listed.values() for name in subfolders)
        label_of = {name: label for label, name in enumerate(classes)}
        images = ImageSet(self.form, self.root, classes, {})
        per_class = {}
        for split, (_, names) in listed.items():
            if loose := next((name for name in names if "/" not in name), None):
                raise UsageError(
                    f"{storage.join(self.folders[split], loose)} has no label. "
                    "Move every image into a folder named after its class."
                )
            labels = np.array([label_of[name.partition("/")[0]] for name in names], np.int32)
            images.splits[split] = FileSplit(self.folders[split], names, labels)
            per_class[split] = np.bincount(labels, minlength=len(classes)).tolist()
        images.check_classes(per_class)
        return images
