"""Finds the image files in a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from trainer import storage
from trainer.datasets.cache import IndexCache
from trainer.datasets.workers import in_threads
from trainer.errors import LayoutError
from trainer.monitor import Monitor
from trainer.storage import Entry, outputs

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_ANNOTATIONS = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".labels", ".xml"),
    *(".md", ".ini", ".sh", ".py", ".npz"),
)
_CLUTTER = {"__macosx", "thumbs.db", "@eadir", "lost+found", "__pycache__", "$recycle.bin"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_ignored(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the file's name, the end of its path, or a folder above it."""
    endings = (f"*/{pattern.strip('/')}" for pattern in patterns)
    return any(
        fnmatchcase(path, one) or fnmatchcase(path, f"{one}/*") or path.endswith(one[1:])
        for one in endings
    )


def names_images(path: str) -> bool:
    """Whether the start of a text file mentions an image's file name."""
    with storage.store_for(path).open(path) as file:
        head = file.read(1 << 14).replace(b"\0", b"").decode("latin-1")
    return IMAGE_NAME.search(head) is not None


def visible(folder: str, unless_ours: bool = False) -> list[Entry]:
    """Lists a folder without hidden files and the clutter that operating systems leave."""
    entries = storage.store_for(folder).entries(folder)
    if unless_ours and outputs.is_ours(entries):
        return []
    return [entry for entry in entries if not is_clutter(entry.name)]


def holds_only_our_output(folder: str, depth: int = 3) -> bool:
    """Whether it is a run folder or the like, or holds nothing but such folders."""
    if outputs.is_ours(storage.store_for(folder).entries(folder)):
        return True
    inside = visible(folder) if depth else []
    below = (
        e.is_dir and holds_only_our_output(storage.join(folder, e.name), depth - 1) for e in inside
    )
    return bool(inside) and all(below)


def files_in(folders: Iterable[str]) -> list[str]:
    """Returns the paths of the files directly inside these folders, other than images."""
    entries = ((folder, entry) for folder in dict.fromkeys(folders) for entry in visible(folder))
    return [
        storage.join(folder, e.name) for folder, e in entries if not (e.is_dir or is_image(e.name))
    ]


def stated_path(path: str, data_dir: str | None, key: str) -> str:
    """Resolves the path in the setting `key`, trying the data set's folder first."""
    tried = [storage.absolute(path)]
    if data_dir and not storage.is_remote(path):
        root = storage.absolute(data_dir)
        root = root if storage.store_for(root).is_dir(root) else os.path.dirname(root)
        tried.insert(0, root if path == "." else storage.absolute(storage.join(root, path)))
    for found in tried:
        if storage.store_for(found).exists(os.path.dirname(found) if "*" in path else found):
            return found
    raise LayoutError(f"{key} = {path!r}, but there is no {tried[0]}.")


def child(entries: Iterable[Entry], *names: str) -> str | None:
    """Returns the entry that has one of these lower-case names, ignoring its letter case."""
    present = {entry.name.lower(): entry.name for entry in entries}
    return next((present[name] for name in names if name in present), None)


def has_images(folder: str, depth: int) -> bool:
    """Whether there is an image in the folder, or up to `depth` folders below it."""
    entries = visible(folder, unless_ours=True)
    subfolders = (storage.join(folder, entry.name) for entry in entries if entry.is_dir)
    return any(not entry.is_dir and is_image(entry.name) for entry in entries) or (
        depth > 0 and any(has_images(subfolder, depth - 1) for subfolder in subfolders)
    )


def files_under(folder: str, cache: IndexCache, monitor: Monitor) -> list[str]:
    """Lists the relative paths of the files below a folder, without clutter or annotations."""
    key = ["files", folder]
    # An object store has no folder times to tell that a listing is stale.
    cacheable = not storage.is_remote(folder)
    cached = cache.get(key) if cacheable else None
    if cached and all(_change_time(folder, sub) == at for sub, at in cached["folders"].items()):
        # A link to a disk that was not mounted was listed as a file.
        others = (name for name in cached["files"] if not is_image(name))
        if not any(os.path.isdir(os.path.join(folder, name)) for name in others):
            return cached["files"]

    folders = {"": _change_time(folder, "")}
    entries = visible(folder)
    subfolders = [entry.name for entry in entries if entry.is_dir]
    files = [entry.name for entry in entries if _may_hold_images(entry)]
    for found, times in in_threads(monitor, "Listing", lambda sub: _walk(folder, sub), subfolders):
        files += found
        folders |= times
    if cacheable:
        cache.put(key, {"folders": folders, "files": files})
    return files


def walk(folder: str) -> list[str]:
    """Lists the same files as `files_under`, without a cache or a progress display."""
    entries = visible(folder)
    below = (name for entry in entries if entry.is_dir for name in _walk(folder, entry.name)[0])
    return [*(entry.name for entry in entries if _may_hold_images(entry)), *below]


def _may_hold_images(entry: Entry) -> bool:
    return not entry.is_dir and not entry.name.lower().endswith(_ANNOTATIONS)


def _walk(root: str, sub: str, above: tuple[str, ...] = ()) -> tuple[list[str], dict[str, int]]:
    """Returns the files below `sub`, and the change time of each folder that it visits."""
    folder = storage.join(root, sub)
    real = folder if storage.is_remote(folder) else os.path.realpath(folder)
    # A link to a folder above it would make the walk endless.
    if real in above or f"{os.path.realpath(root)}/".startswith(f"{real.rstrip('/')}/"):
        return [], {}
    files, times = [], {sub: _change_time(root, sub)}
    for entry in visible(folder, unless_ours=True):
        if entry.is_dir:
            deeper, deeper_times = _walk(root, f"{sub}/{entry.name}", (*above, real))
            files += deeper
            times |= deeper_times
        elif _may_hold_images(entry):
            files.append(f"{sub}/{entry.name}")
    return files, times


def _change_time(root: str, sub: str) -> int:
    try:
        # Unlike the modification time, tar and rsync cannot set this one back.
        return os.stat(os.path.join(root, sub)).st_ctime_ns
    except OSError:
        return 0
