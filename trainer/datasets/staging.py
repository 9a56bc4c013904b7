"""Copies a data set from a bucket to a local disk, and at later starts only what has changed."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import cast

from trainer import storage
from trainer.config import Input
from trainer.datasets.cache import cache_folder, private_folder
from trainer.datasets.source import Request
from trainer.datasets.workers import in_threads
from trainer.errors import UsageError
from trainer.storage.store import Bucket

log = logging.getLogger(__name__)


def staging_root(options: Input) -> str:
    return storage.absolute(options.staging_dir or os.path.join(cache_folder(), "staged"))


def stage(url: str, request: Request, is_needed: Callable[[str], bool] = lambda name: True) -> str:
    """Brings the local copy of `url` up to date, and returns its folder."""
    root = staging_root(request.options)
    home = Path(root, hashlib.sha256(url.encode()).hexdigest()[:16])
    storage.check_writable(str(home / ".lock"))
    private_folder(str(home))
    # The copy keeps the last parts of the name, by which Kaggle's layout is recognised.
    key = url.partition("://")[2]
    folder, store = home / key, cast(Bucket, storage.store_for(url))
    wanted = store.files_under(url)
    for name in (key, *wanted):
        if {"", ".", ".."} & set(name.split("/")):
            raise UsageError(f"{url} has the key {name!r}, which is not a plain path. Rename it.")

    with open(home / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Workers on one machine share the copy.
        missing = {name: stat for name, stat in wanted.items() if is_needed(name)}
        for parent, _, names in os.walk(folder, topdown=False):
            for path in (Path(parent, name) for name in names):
                name, stat = str(path.relative_to(folder)), path.stat()
                if wanted.get(name) == (stat.st_size, stat.st_mtime_ns):
                    missing.pop(name, None)
                else:
                    path.unlink()
            if not os.listdir(parent):
                os.rmdir(parent)
        needed, free = sum(stat.size for stat in missing.values()), shutil.disk_usage(home).free
        if needed > free:
            raise UsageError(
                f"Staging {url} needs {needed / 1e9:,.1f} GB in {root}, which has "
                f"{free / 1e9:,.1f} GB free. Set Input.staging_dir to a folder on a larger disk."
            )

        def fetch(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            store.download(storage.join(url, name), str(folder / name))
            os.utime(folder / name, ns=(missing[name].modified_ns,) * 2)

        if missing:
            log.info("Staging %d files (%.2f GB) in %s.", len(missing), needed / 1e9, folder)
            in_threads(request.monitor, "Staging", fetch, list(missing))
    return str(folder)
