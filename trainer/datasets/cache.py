"""Caches the result of a scan or a speed comparison, so that the next start can reuse it."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import gzip
import hashlib
import json
import logging
import os
import zlib
from pathlib import Path
from typing import Any

from trainer import storage

log = logging.getLogger(__name__)

_VERSION = 3
# What the data in hand does not need is kept up to these sizes, the latest first.
_BYTES_OF_COPIES, _BYTES_OF_INDEXES = 2 << 30, 1 << 30
_LARGE = 1 << 14


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("RESNET_TRAINER_CACHE") or os.path.join(home, "resnet-trainer")


def private_folder(path: str) -> None:
    """Copies of pictures are for their owner alone, whoever may read the rest of the cache."""
    os.makedirs(path, exist_ok=True)
    os.chmod(path, 0o700)


def keep_in_use(folder: str, needed: set[str]) -> None:
    """Keeps these files until this process ends, and makes room among the others if it is alone."""
    private_folder(folder)
    lock = _lock_of(folder)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove_oldest(
            [p for p in Path(folder).glob("[!.]*") if str(p) not in needed], _BYTES_OF_COPIES
        )
    fcntl.flock(lock, fcntl.LOCK_SH)
    for path in filter(os.path.exists, needed):
        os.utime(path)


@functools.cache
def _lock_of(folder: str) -> int:
    return os.open(os.path.join(folder, ".in_use"), os.O_RDWR | os.O_CREAT, 0o600)


def _remove_oldest(paths: list[Path], bound: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another job is making room too.
        for _, size, path in sorted(
            ((s.st_mtime, s.st_size, p) for p in paths for s in [p.stat()]), reverse=True
        ):
            if (bound := bound - size) < 0:
                path.unlink()


@dataclasses.dataclass(frozen=True)
class IndexCache:
    """JSON values by key, kept in the user's cache folder and optionally in the run folder."""

    run_copy: str | None = None
    """A second cache folder, in the run folder, which outlives a container or a spot machine."""
    write_run_copy: bool = True

    def get(self, key: Any) -> Any:
        for path in self._paths(key):
            try:
                return json.loads(gzip.decompress(storage.read_bytes(path)))
            except (OSError, EOFError, ValueError, zlib.error):
                continue  # Absent or damaged: scanning again gives the same answer.
        return None

    def put(self, key: Any, value: Any, what: str = "the data's index") -> None:
        content = gzip.compress(json.dumps(value).encode(), compresslevel=1)
        kept = False
        for path in self._paths(key)[: 2 if self.write_run_copy else 1]:
            try:
                storage.store_for(path).write(path, content)
                kept = True
            except OSError as error:
                reason = error
        with contextlib.suppress(OSError):
            os.chmod(own := self._paths(key)[0], 0o600)  # It may list private files.
            # The small entries include which code is the user's own, which no scan brings back.
            if len(content) > _LARGE:
                large = (p for p in Path(own).parent.glob("*.json.gz") if p.stat().st_size > _LARGE)
                _remove_oldest(list(large), _BYTES_OF_INDEXES)
        if not kept:
            log.warning(
                "Cannot cache %s (%s), so the next start will repeat that work. "
                "Set RESNET_TRAINER_CACHE to a writable folder.",
                what,
                reason,
            )

    def _paths(self, key: Any) -> list[str]:
        name = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()[:24] + ".json.gz"
        return [storage.join(folder, name) for folder in (cache_folder(), self.run_copy) if folder]
