"""Keeps a frozen backbone's features by picture, so that only new pictures take a pass."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator

import numpy as np

from trainer.datasets.cache import cache_folder, private_folder

log = logging.getLogger(__name__)

_MOST_BYTES = 2 << 30


class FeatureCache:
    def __init__(self, kind: object) -> None:
        """`kind` is all that decides a picture's features, apart from its pixels."""
        self._kind = hashlib.sha256(ascii(kind).encode()).digest()[:16]
        self._folder, self._works = os.path.join(cache_folder(), "features"), True

    def fill(self, digests: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Writes the rows that it has into `features`, and returns which those are."""
        found = np.zeros(len(digests), bool)
        with contextlib.suppress(OSError, sqlite3.Error), self._opened() as database:
            for number, key in enumerate(self._keys(digests)):
                for (row,) in database.execute("SELECT row FROM features WHERE key = ?", [key]):
                    features[number], found[number] = np.frombuffer(row, "<f4"), True
        return found

    def store(self, digests: np.ndarray, features: np.ndarray) -> None:
        rows = zip(
            self._keys(digests), (row.astype("<f4").tobytes() for row in features), strict=True
        )
        try:
            with self._opened() as database:
                database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
                pages = "SELECT page_size * (page_count - freelist_count) FROM pragma_page_size, "
                [(size,)] = database.execute(pages + "pragma_page_count, pragma_freelist_count")
                if size > _MOST_BYTES:
                    database.execute(
                        "DELETE FROM features WHERE rowid < "
                        "(SELECT (3 * min(rowid) + max(rowid)) / 4 FROM features)"
                    )
        except (OSError, sqlite3.Error) as error:
            if self._works:
                log.warning("Cannot cache the features in %s (%s).", self._folder, error)
            self._works = False

    def _keys(self, digests: np.ndarray) -> Iterator[bytes]:
        return (self._kind + digest.to_bytes(8) for digest in digests.tolist())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        private_folder(self._folder)
        path = os.path.join(self._folder, "features-1.sqlite")
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            os.chmod(path, 0o600)
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, row BLOB)")
            yield database
