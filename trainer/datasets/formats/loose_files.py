"""Lists the images in a split's folder, leaves out masks, and finds the class folders."""

from __future__ import annotations

import collections
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

from trainer import storage
from trainer.config import Input
from trainer.datasets import identities, listing
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import are_imagenets, decode_folder_name
from trainer.datasets.labels.listed import SplitRows
from trainer.datasets.source import Request
from trainer.errors import LayoutError, abridge
from trainer.storage import outputs

UNLABELLED = ("unlabeled", "unlabelled", "Unlabeled", "Unlabelled")
MAYBE_UNLABELLED = re.compile(
    r"_?(no[-_ ]?(label|tag|class)s?|un(tagged|sorted|classified|annotated))"
)
_MAX_WRAPPERS, _MOST_PICTURES_OF_OURS = 4, 20
MASK_WORD = re.compile(
    r"(?<![a-z])(masks?|seg|segmentations?|gt|labels?|trimaps?|truth|groundtruth)(?![a-z])"
)
_MAX_SAMPLED = 12
_MASK_NAME = re.compile(
    r"(?:mask[-_](.+)|(.+?)[-_ .](?:[a-z]+_)?(?:mask|seg|segmentation|gt|label)(?:[-_ ]?\d+)?)\.\w+"
)
MASK_FOLDER = re.compile(r"(.*[-_ ])?(masks?|trimaps?|segmentations?|ground[-_ ]?truth|gt)")
_PICTURE_FOLDER = re.compile(r"(.*[-_ ]|jpeg)?(images?|imgs?|pictures|photos)")


def list_images(folder: str, request: Request, images: ImageSet, ignored: list[str]) -> list[str]:
    """Lists a folder's images.

    Skipped files are reported to `images`, and those that match `Input.ignore_files` are added to
    `ignored`.
    """
    names: list[str] = []
    others: list[str] = []
    patterns = request.options.ignore_files
    for name in listing.files_under(folder, request.cache, request.monitor):
        if patterns and listing.is_ignored(f"/{posixpath.basename(folder)}/{name}", patterns):
            ignored.append(storage.join(folder, name))
        else:
            (names if listing.is_image(name) else others).append(name)
    subfolders = {entry.name for entry in listing.visible(folder) if entry.is_dir}
    packed = [n for n in others if n.endswith(".tar") and n.removesuffix(".tar") not in subfolders]
    # The archive of a flat validation folder is often unpacked right where it lies.
    if packed := [name for name in packed if "/" not in name and "_img_" not in name]:
        images.problems.append(
            f"{folder} has classes that are still packed: {abridge(packed)}. "
            "Unpack each into a folder of its name."
        )
    elif others:
        images.notes.append(
            f"{len(others):,} files in {posixpath.basename(folder)}/ are skipped, as they are "
            f"broken links or have no image extension: {abridge(others, 3)}."
        )
    if are_imagenets(subfolders):
        return names
    beside = [name for name in names if "/" not in name]
    if len(beside) <= _MOST_PICTURES_OF_OURS:
        ours = {n for n in beside if outputs.is_of_kind(storage.join(folder, n), outputs.PICTURE)}
        names = [name for name in names if name not in ours]
    no_classes = unlabelled_folders(request.options)
    unlabelled = {name for name in names if name.partition("/")[0] in no_classes}
    masks = masks_among(folder, names, images, request)
    for kind, found in (("masks", masks), ("unlabelled images", unlabelled)):
        if found:
            images.notes.append(
                f"{len(found):,} {kind} in {posixpath.basename(folder)}/ are left out: "
                f"{abridge(sorted(found), 3)}."
            )
            names = [name for name in names if name not in found]
    return names


def unlabelled_folders(options: Input) -> set[str]:
    return set(UNLABELLED) - set(class_lists.stated_names(options))


def drop_images_under(other: str, folder: str, names: list[str], images: ImageSet) -> list[str]:
    """Drops the training images that lie in another split's folder, directly or through a link."""
    real = (lambda path: path) if storage.is_remote(folder) else os.path.realpath
    within, parents = f"{real(other)}/", _parents(names)
    if f"{real(folder)}/".startswith(within):
        raise LayoutError(f"The training images in {folder} are among those in {other}.")
    leaking = {
        sub for sub in set(parents) if f"{real(storage.join(folder, sub))}/".startswith(within)
    }
    if leaking and not other.startswith(f"{folder}/"):
        images.notes.append(
            f"Training leaves out {abridge(sorted(leaking))}, where links lead to {other}."
        )
    if not leaking:
        return names
    return [name for name, parent in zip(names, parents, strict=True) if parent not in leaking]


def rows_from_folder(
    role: str | None, folder: str, names: list[str], known: Sequence[str], options: Input
) -> SplitRows:
    """Makes a split's rows, with the labels that its subfolders give.

    A lone subfolder is taken for a wrapper, unless it is one of the `known` classes.
    """
    parents = _parents(names)
    paths = {parent: parent.split("/") if parent else [] for parent in set(parents)}
    levels = itertools.islice(zip(*paths.values(), strict=False), _MAX_WRAPPERS)
    shared = [level[0] for level in itertools.takewhile(lambda own: len(set(own)) == 1, levels)]
    wrappers = next(
        (n for n, name in enumerate(shared) if decode_folder_name(name) in known), len(shared)
    )
    below = {parent: parts[wrappers:] for parent, parts in paths.items()}
    listed, depth = SplitRows(role, folder, names), options.class_depth
    if not any(below.values()):
        return listed
    classes = {
        p: decode_folder_name("/".join(parts[:depth])) * (len(parts) >= depth)
        for p, parts in below.items()
    }
    listed.folder_labels = [classes[parent] for parent in parents]
    deeper = sorted({"/".join(parts[: depth + 1]) for parts in below.values()})
    if all(len(parts) > depth for parts in below.values()) and len(deeper) > len(
        set(classes.values())
    ):
        listed.folder_note = (
            f"The classes in {posixpath.basename(folder)}/ have folders of their own, such as "
            f"{abridge(deeper, 3)}, which are merged. If those are the classes, set "
            f"Input.class_depth = {depth + 1}."
        )
    return listed


def skip_wrapper_folders(folder: str) -> str:
    """Descends through folders that only wrap another, as unpacking an archive leaves them."""
    for _ in range(_MAX_WRAPPERS):
        entries = [e for e in listing.visible(folder) if e.is_dir or listing.is_image(e.name)]
        if len(entries) != 1 or not entries[0].is_dir:
            break
        folder = storage.join(folder, entries[0].name)
    return folder


def _parents(names: list[str]) -> list[str]:
    # On ImageNet's 1.28 million names, `posixpath.dirname` takes a second longer.
    return [name.rpartition("/")[0] for name in names]


def masks_among(folder: str, names: list[str], images: ImageSet, request: Request) -> set[str]:
    """Returns the files that both their names and their pixels show to be segmentation masks."""

    def flat(some: Iterable[str]) -> set[str]:
        own = sorted(some)
        if own:
            identities.inspect_files(images, folder, own, request)
        return {name for name in own if images.inspected[storage.join(folder, name)].is_flat}

    by_stem = collections.defaultdict(list)
    for name in names:
        by_stem[name.rpartition(".")[0]].append(name)
    after = {
        name: originals
        for name in names
        if (originals := {n for s in _stems_behind(name) for n in by_stem.get(s, ())} - {name})
    }
    found = flat(after)
    plain = flat(set().union(*map(after.__getitem__, found)))
    found = {name for name in found if after[name] - plain}
    if not MASK_WORD.search("/".join(names).lower()):
        return found
    found |= flat(_named_after_a_picture(names))
    stated = set(class_lists.stated_names(request.options))
    doubtful = {name for name in names if name not in found and _has_a_masks_name(name, stated)}
    others = sorted(set(names) - found - doubtful)
    # A class may be named `mask` too, but its pictures are then like the other classes'.
    sampled = (sorted(some)[:: len(some) // _MAX_SAMPLED + 1] for some in (doubtful, others))
    of_doubtful, of_others = sampled
    if others and len(flat(of_doubtful)) == len(of_doubtful) and not flat(of_others):
        found |= flat(doubtful)
    return found


def _stems_behind(name: str) -> list[str]:
    """The pictures that a/x_lesion.png could be named after: a/x_lesion, a/x, x_lesion and x."""
    folder, _, file = name.rpartition("/")
    stem = file.rpartition(".")[0]
    stems = [stem, *(stem[: word.start()] for word in re.finditer(r"[-_ .][^\W\d_]", stem))]
    return [posixpath.join(f, one) for f in (folder, folder.rpartition("/")[0]) for one in stems]


def _has_a_masks_name(name: str, classes: set[str]) -> bool:
    """A folder such as shipping_label/ is a class, and masks/ is none."""
    top, _, rest = name.partition("/")
    is_of_masks = MASK_WORD.fullmatch(top.lower()) or MASK_FOLDER.fullmatch(top.lower())
    return bool((is_of_masks and top not in classes) or MASK_WORD.search((rest or top).lower()))


def _named_after_a_picture(names: list[str]) -> set[str]:
    """Returns the masks that are named after a picture, such as a_mask.png or masks/a.png."""
    paths = {name: name.lower().split("/") for name in names}
    stems = {(*path[:-1], path[-1].rpartition(".")[0]) for path in paths.values()}
    # These are the same paths without any folder named like `images`.
    unwrapped = {
        tuple(f for f in stem[:-1] if not _PICTURE_FOLDER.fullmatch(f)) + stem[-1:]
        for stem in stems
    }
    found = set()
    for name, (*folders, file) in paths.items():
        outside = [f for f in folders if not (MASK_FOLDER.fullmatch(f) or f == "annotations")]
        by_name = _MASK_NAME.fullmatch(file)
        own = by_name[1] or by_name[2] if by_name else file.rpartition(".")[0]
        in_a_mask_folder = len(outside) < len(folders)
        if (by_name and (*folders, own) in stems) or (
            in_a_mask_folder and (*outside, own) in unwrapped
        ):
            found.add(name)
    return found
