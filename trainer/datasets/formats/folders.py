"""Image files in folders, with or without tables and lists: Kaggle and Tiny ImageNet among them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import posixpath

from trainer import storage
from trainer.config import Input
from trainer.datasets import listing, picture_table
from trainer.datasets.formats import loose_files
from trainer.datasets.formats.loose_files import MASK_FOLDER, MASK_WORD
from trainer.datasets.formats.split_lists import UNSPLIT, ImagePool
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import class_lists, label_files
from trainer.datasets.labels.classes import (
    are_imagenets,
    decode_folder_name,
    in_label_order,
    name_the_classes,
    wordnet_id,
)
from trainer.datasets.labels.columns import ignore_hint
from trainer.datasets.labels.label_files import LabelFile, keep_same_family, with_meta_folders
from trainer.datasets.labels.label_sets import LabelSet, all_members
from trainer.datasets.labels.labelling import BY_FOLDER, Labeller
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.labels.table import SUFFIXES
from trainer.datasets.picture_table import PictureTable
from trainer.datasets.source import Request, Source
from trainer.datasets.split_names import choose_by_role, find_split_folders, split_role
from trainer.errors import LayoutError, UsageError, abridge
from trainer.storage import Entry

_SIBLINGS_TRIED = 50
_IMAGENET_TEST = "ILSVRC2012_test_00000001.JPEG"
_KAGGLE = "/ilsvrc/data/cls-loc"
_NO_SPLIT, _FLAT = "class folders with no split", "flat validation folder"


@dataclasses.dataclass
class ImageFolders(Source):
    """A data set of loose image files, whose splits are folders or lists."""

    root: str
    folders: dict[str, str]
    """Each split's folder or list, the test split's among them."""
    form: str = "class folders"
    stated_paths: frozenset[str] = frozenset()
    is_final: bool = False
    """Whether `folders` is final. If it is not, lists in the root may still decide the splits."""

    def __post_init__(self) -> None:
        if "test" in self.folders and "validation" not in self.folders:
            self.test_split = posixpath.basename(self.folders["test"])

    @classmethod
    def recognise(cls, folder: str, entries: list[Entry]) -> ImageFolders | None:
        if folders := _split_folders(folder, entries):
            return cls(folder, folders, "Kaggle" if folder.lower().endswith(_KAGGLE) else cls.form)
        lists = _find_lists(folder, entries)
        return cls(folder, lists, "lists") if set(lists) - {UNSPLIT} else None

    @classmethod
    def named(cls, path: str, options: Input) -> ImageFolders:
        """Builds a source from the list that `--data_dir` names, and the other splits' lists."""
        root = folder = posixpath.dirname(path)
        if folder in with_meta_folders([above := posixpath.dirname(folder)])[1:]:
            root = folder if listing.has_images(folder, 3) else above
        file, pool = LabelFile.at(path), ImagePool(root, lambda: _images_below(root), options)
        lists = own = pool.find_split_lists([file]) or {UNSPLIT: path}
        if file.role and len(own) == 1:
            beside = _drop_ignored(LabelFile.all_in([folder]), options)
            siblings = pool.find_split_lists(keep_same_family(beside, [path]))
            lists = {role: one for role, one in siblings.items() if role != UNSPLIT} | own
            if file.role == "test":
                lists.pop("validation", None)
        return cls(root, lists, "lists", frozenset(lists.values()), is_final=True)

    @classmethod
    def stated(cls, root: str, paths: dict[str, str], found: Source | None) -> Source | None:
        def is_folder_or_list(path: str) -> bool:
            if storage.store_for(path).is_dir(path):
                return listing.has_images(path, depth=4)
            return path.lower().endswith(SUFFIXES)

        if not all(map(is_folder_or_list, paths.values())):
            return None
        folders = dict(found.folders) if isinstance(found, ImageFolders) else {}
        if whole := folders.pop(UNSPLIT, None):
            folders["train"] = whole
        for role, path in folders.items():
            if (own := LabelFile.at(path)).role and not storage.store_for(path).is_dir(path):
                beside = keep_same_family(
                    LabelFile.all_in([posixpath.dirname(path)]), paths.values()
                )
                siblings = (file.path for file in beside if file.role == own.role)
                folders[role] = path if own in beside else next(siblings)
        return cls(root, folders | paths, stated_paths=frozenset(paths.values()), is_final=True)

    @classmethod
    def unsplit(cls, folder: str) -> ImageFolders | None:
        """Recognises a folder that is a single split: class folders, or labelled flat images."""
        entries = listing.visible(folder)
        subfolders = [storage.join(folder, entry.name) for entry in entries if entry.is_dir]
        if {name.lower() for name in map(posixpath.basename, subfolders)} & {"images", "imgs"}:
            subfolders = [
                f for f in subfolders if not MASK_FOLDER.fullmatch(posixpath.basename(f).lower())
            ]
        filled = list(itertools.islice((f for f in subfolders if listing.has_images(f, 3)), 2))
        if len(filled) > 1 and any(
            _is_class_folder(loose_files.skip_wrapper_folders(f)) for f in subfolders
        ):
            return cls(folder, {UNSPLIT: folder}, _NO_SPLIT)
        if listing.has_images(folder, depth=0) or listing.child(entries, "val_annotations.txt"):
            return cls(folder, {UNSPLIT: folder}, _FLAT)
        if filled and _find_lists(folder, entries):
            return cls(folder, {UNSPLIT: folder}, "lists")
        if len(filled) == 1 and (inner := cls.unsplit(filled[0])):
            return inner if inner.form != _FLAT else cls(folder, {UNSPLIT: filled[0]})
        return None

    @property
    def split_names(self) -> set[str]:
        return {{UNSPLIT: "train", "test": "validation"}.get(name, name) for name in self.folders}

    def with_test_for_validation(self) -> ImageFolders:
        return self  # Lists may name the test split, so `index` finds it.

    @property
    def label_places(self) -> list[str]:
        paths = self.folders.values()
        own = [p if storage.store_for(p).is_dir(p) else posixpath.dirname(p) for p in paths]
        above = [self.root]
        while self.named_folder and above[-1].startswith(f"{self.named_folder}/"):
            above.append(posixpath.dirname(above[-1]))
        if self.root in paths and (self.form == _FLAT or split_role(posixpath.basename(self.root))):
            above.append(posixpath.dirname(self.root))
        above += [path[: -len(_KAGGLE)] for path in above if path.lower().endswith(_KAGGLE)]
        return list(dict.fromkeys([*reversed(own), *with_meta_folders(above)]))

    def index(self, request: Request) -> ImageSet:
        options, images = request.options, ImageSet(self.form, self.root, [], {})
        files, ignored = self._label_files(options)
        list_images = functools.partial(
            loose_files.list_images, request=request, images=images, ignored=ignored
        )
        pool = ImagePool(self.root, functools.partial(list_images, self.root), options)
        paths = self._split_paths(pool, files, request, images)
        stated = [
            LabelFile.at(p) for p in sorted(self.stated_paths) if p.lower().endswith(SUFFIXES)
        ]
        files += [file for file in stated if file not in files]
        wanted = bool(options.holdout_fraction) or "train" in request.splits
        known = self._class_folders(paths["train"][1], options) if "train" in paths else []
        if are_imagenets(known):  # Looking for bare ids among its million names takes seconds.
            files = [f for f in files if f.has_label_file_name or f.path in self.stated_paths]
        # To score, the training split is read only if it may say what the labels mean.
        others = [file for file in files if file.role not in ("validation", "test")]
        if known and not (wanted or others or options.ignore_files):
            del paths["train"]

        def read_split(name: str, role: str | None, path: str) -> SplitRows:
            if not storage.store_for(path).is_dir(path):
                return pool.read_split(path, role, ignored)
            names = list_images(path)
            if name != "train":
                return loose_files.rows_from_folder(role, path, names, known, options)
            for other in (place for split, (_, place) in paths.items() if split != "train"):
                names = loose_files.drop_images_under(other, path, names, images)
            return loose_files.rows_from_folder(role, path, names, [], options)

        table: PictureTable = {}
        for name, (role, path) in paths.items():
            is_needed = name == "validation" or (name == "train" and wanted)
            try:
                table[name] = read_split(name, role, path)
                table[name].is_needed, table[name].is_stated = is_needed, path in self.stated_paths
            except LayoutError:
                if is_needed:
                    raise
        if "train" in table and table["train"].role is None:
            listed = {name for other in table.values() if other.role for name in other.names}
            table["train"] = table["train"].keep([n not in listed for n in table["train"].names])

        labeller = Labeller(self.label_places, known, options, images.notes)
        labeller.label(list(table.values()), files)
        table = self._usable_splits(table, request, images)
        _fill(images, table, known, options)
        _check_settings(options, labeller, table, ignored)
        return images

    def _label_files(self, options: Input) -> tuple[list[LabelFile], list[str]]:
        """The tables that may label the images, and the paths of those that are to be ignored."""
        # Beside the folder that was named, only a file that is named as labels belongs to it.
        inside = f"{min(self.root, self.named_folder or self.root)}/"
        found = LabelFile.all_in(self.label_places)
        every = [file for file in found if file.path.startswith(inside) or file.has_label_file_name]
        ignored = [f.path for f in every if listing.is_ignored(f.path, options.ignore_files)]
        return keep_same_family(_drop_ignored(every, options), self.stated_paths), ignored

    def _usable_splits(
        self, table: PictureTable, request: Request, images: ImageSet
    ) -> PictureTable:
        """Returns the splits that are wanted and have labels, with a label for each image."""
        usable = {}
        for name, split in table.items():
            # A competition's test split has no labels, or one made-up label for all.
            if (
                split.role == "test"
                and len(set(split.labels) - {""}) < 2
                and not request.scores_test
            ):
                use = "serve for validation" if name == "validation" else "be scored"
                place = posixpath.basename(split.list_path or split.folder)
                images.notes.append(f"{place} has no labels, so it cannot {use}.")
            elif split.is_needed:
                usable[name] = picture_table.require_labels(split, name, images)
            elif name == "test":
                usable[name] = split
        return usable

    def _split_paths(
        self, pool: ImagePool, files: list[LabelFile], request: Request, images: ImageSet
    ) -> dict[str, tuple[str | None, str]]:
        """Returns, for each split to be read, its role in the data and its folder or list."""
        found, fraction = dict(self.folders), request.options.holdout_fraction
        if not self.is_final and (
            self.form == "lists" or not {"train", "validation"} <= set(found)
        ):
            places = with_meta_folders([self.root])
            lists = pool.find_split_lists([f for f in files if posixpath.dirname(f.path) in places])
            if set(lists) - {UNSPLIT} and (
                self.form == "lists" or _completeness(lists) > _completeness(found)
            ):
                found, images.form = lists, "lists"
                pool.check_one_list_per_split(lists, files)
                rest = None if "train" in found else self.unsplit(self.root)
                if rest and rest.form == _NO_SPLIT:  # Training gets what the lists leave.
                    found["train"] = self.root
            elif self.form == "lists":
                found = {UNSPLIT: self.root}
        paths: dict[str, tuple[str | None, str]] = {}
        for role in filter(found.__contains__, (UNSPLIT, "train", "validation", "test")):
            paths[role] = role, found[role]
        if "train" in paths and pool.covers_every_split(found["train"], self.stated_paths):
            paths["train"] = None, found["train"]
        for path in dict.fromkeys(found.values()):
            if left := pool.rows_without_split(path):
                images.notes.append(
                    f"{len(left):,} rows of {posixpath.basename(path)} are in none of the splits "
                    f"train, val and test, and are left out: {abridge(left, 3)}."
                )
        if UNSPLIT in paths:
            scoring = request.splits == ("validation",) or request.unsplit_as == "validation"
            whole = paths.pop(UNSPLIT)[1]
            paths["validation" if scoring and not fraction else "train"] = None, whole
        if request.scores_test:
            if "test" not in paths:
                raise UsageError(f"{self.root} has no test split. Leave out --split test.")
            paths["validation"] = paths.pop("test")
        elif fraction and "validation" in paths:
            place = paths["validation"][1]
            hint = "" if storage.store_for(place).is_dir(place) else f" {ignore_hint(place)}"
            raise LayoutError(
                f"{self.root} has its own validation images, in {place}. Remove "
                f"holdout_fraction.{hint}"
            )
        elif not fraction and "validation" not in paths and "test" in paths:
            paths["validation"] = paths.pop("test")
        is_test = paths.get("validation", ("",))[0] == "test"
        self.test_split = posixpath.basename(paths["validation"][1]) if is_test else None
        return paths

    def _class_folders(self, path: str, options: Input) -> list[str]:
        """Returns the classes of a training folder, as far as its subfolders show them."""
        if not storage.store_for(path).is_dir(path) or options.class_depth > 1:
            return []
        inner = loose_files.skip_wrapper_folders(path)
        left_out = (*options.ignore_files, *loose_files.unlabelled_folders(options))
        names = [
            entry.name
            for entry in listing.visible(inner)
            if entry.is_dir and storage.join(inner, entry.name) not in self.folders.values()
            if not listing.is_ignored(f"/{entry.name}/x", left_out)
        ]
        # Listing each of ImageNet's classes would take seconds.
        ours = {
            n
            for n in names
            if not wordnet_id(n) and listing.holds_only_our_output(storage.join(inner, n))
        }
        return in_label_order(decode_folder_name(name) for name in names if name not in ours)

    def boxes(self, split: str) -> dict[str, list[label_files.Box]]:
        folder = self.folders.get(split) or self.folders.get("train") or self.root
        if not storage.store_for(folder).is_dir(folder):
            return {}
        own = {"train": ["loc_train_solution.csv"]}.get(
            split, ["loc_val_solution.csv", "val_annotations.txt"]
        )
        places = dict.fromkeys(self.label_places, own)
        if split == "train":
            subfolders = (entry.name for entry in listing.visible(folder) if entry.is_dir)
            places |= {storage.join(folder, n): [f"{n.lower()}_boxes.txt"] for n in subfolders}
        boxes: dict[str, list[label_files.Box]] = {}
        for place, names in places.items():
            if name := listing.child(listing.visible(place), *names):
                boxes |= label_files.read_boxes(storage.join(place, name))
        return boxes


def _fill(images: ImageSet, table: PictureTable, folders: list[str], options: Input) -> None:
    stated = class_lists.stated_names(options)
    by_folder = {name for s in table.values() if s.source == BY_FOLDER for name in set(s.labels)}
    for name in by_folder - set(stated):
        if loose_files.MAYBE_UNLABELLED.fullmatch(name.lower()):
            raise UsageError(
                f"In {images.root}, {name}/ may hold the pictures that have no label yet. To leave "
                f"them out, set Input.ignore_files = {[*options.ignore_files, name]!r}. If it is a "
                f"class, {name_the_classes(by_folder)}."
            )
    # A class folder without images is reported, unless it held only masks.
    has_folders = "train" in table and table["train"].source == BY_FOLDER
    empty = set(folders) - set(table["train"].labels) if has_folders else set()
    empty = {name for name in empty if not MASK_WORD.search(name.lower())}
    picture_table.unify_spellings(table, stated, images)
    if options.multi_label:
        empty = set(map(LabelSet.from_class, empty))
        for split in table.values():
            sets = {name: name and LabelSet.from_class(name) for name in set(split.labels)}
            split.labels = [sets[name] for name in split.labels]
    picture_table.fill(images, table, empty)


def _check_settings(
    options: Input, labeller: Labeller, table: PictureTable, ignored: list[str]
) -> None:
    """Refuses a setting about reading the data that has had no effect."""
    listed = class_lists.stated_names(options)
    classes = {label for split in table.values() for label in all_members(split.labels)}
    has_column = any(
        split.labels_by_source and BY_FOLDER not in split.labels_by_source
        for split in table.values()
    )
    patterns = options.ignore_files
    unmatched = [p for p in patterns if not any(listing.is_ignored(path, [p]) for path in ignored)]
    unused = {
        "label_column": not has_column and "no table that names the images has that column",
        "image_column": not labeller.tables and "no table has the images' names in that column",
        "group_column": options.group_column
        and not any(split.groups for split in table.values())
        and "no table that names the images has that column",
        "class_depth": not any(split.source == BY_FOLDER for split in table.values())
        and "the labels do not come from folders",
        "class_list": not labeller.numbering.used_a_class_list
        and (unlisted := abridge(sorted(classes - set(listed))))
        and f"it does not list the classes {unlisted}",
        "ignore_files": "train" in table and unmatched and f"no file matches {abridge(unmatched)}",
    }
    for name, reason in unused.items():
        if reason and (value := getattr(options, name)) != getattr(Input(), name):
            raise UsageError(
                f"Input.{name} = {value!r} has no effect, since {reason}. Correct it or remove it."
            )


def _split_folders(folder: str, entries: list[Entry]) -> dict[str, str]:
    """Returns the subfolder of each split, or nothing if the subfolders are not splits."""
    subfolders = [entry.name for entry in entries if entry.is_dir]
    named = {
        name: storage.join(folder, sub) for name, sub in find_split_folders(subfolders).items()
    }
    named = {name: path for name, path in named.items() if listing.has_images(path, depth=3)}
    folders = {role: named[name] for role, name in choose_by_role(named, folder).items()}
    # ImageNet's test split has no labels, and a hundred thousand names to go through.
    if "test" in folders and storage.store_for(folder).exists(
        storage.join(folders["test"], _IMAGENET_TEST)
    ):
        del folders["test"]
    # A channel named "training" may hold a whole data set, splits and all.
    inside = listing.visible(folders["train"]) if "train" in folders else []
    roles_inside = {split_role(entry.name) for entry in inside if entry.is_dir}
    if not folders or ("train" in roles_inside and roles_inside & {"validation", "test"}):
        return {}
    if "validation" not in folders and _are_classes(folder, subfolders, folders):
        return {}
    return folders


def _find_lists(folder: str, entries: list[Entry]) -> dict[str, str]:
    files = LabelFile.all_in(with_meta_folders([folder]))
    if not files or not listing.has_images(folder, depth=3):
        return {}
    pool = ImagePool(folder, lambda: _images_below(folder), Input(group_column=None))
    lists = pool.find_split_lists(files)
    # One list beside the images labels them all, and is read as a flat folder's.
    is_flat = listing.has_images(folder, 0) or listing.child(entries, "val_annotations.txt")
    return {} if len(lists) < 2 and is_flat else lists


def _images_below(folder: str) -> list[str]:
    return list(filter(listing.is_image, listing.walk(folder)))


def _drop_ignored(files: list[LabelFile], options: Input) -> list[LabelFile]:
    return [file for file in files if not listing.is_ignored(file.path, options.ignore_files)]


def _completeness(splits: dict[str, str]) -> tuple[int, int]:
    """Ranks a set of splits. A validation split counts for more than a test split."""
    return len(set(splits) & {"train", "validation"}), len(set(splits) - {UNSPLIT})


def _are_classes(folder: str, subfolders: list[str], splits: dict[str, str]) -> bool:
    """Whether train/ and test/ are classes, beside others such as bus/ and car/."""
    paths = (storage.join(folder, name) for name in subfolders if not split_role(name))
    others = [path for path in paths if path not in splits.values()][:_SIBLINGS_TRIED]
    if "train" not in splits or listing.has_images(splits["train"], depth=0):
        return any(map(_is_class_folder, others)) and not any(
            f.has_label_file_name for f in LabelFile.all_in([folder])
        )
    alike = [path for path in others if not _is_class_folder(path) and listing.has_images(path, 1)]
    if alike and "test" not in splits:
        raise LayoutError(
            f"In {folder}, {posixpath.basename(splits['train'])}/ may be the training split or a "
            f"class beside {abridge(map(posixpath.basename, alike))}. If it is a class, set "
            f"Input.train_path = '.', and otherwise to {posixpath.basename(splits['train'])!r}."
        )
    return False


def _is_class_folder(folder: str) -> bool:
    return listing.has_images(folder, 0) or listing.has_images(storage.join(folder, "images"), 0)
