"""Keeps a second job out of a folder, without letting a dead job keep anyone out."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from trainer import storage
from trainer.errors import TrainerError, UsageError

log = logging.getLogger(__name__)

LEASE_SECONDS = 45.0


def _path(folder: str) -> str:
    return storage.join(folder, ".lock")


def holder(folder: str) -> dict[str, Any]:
    """Who took the folder last; empty if nobody did."""
    try:
        found = json.loads(storage.read_bytes(_path(folder)))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


class FolderLock:
    """The kernel's lock on a local folder, which dies with its process."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.token = uuid.uuid4().hex
        self._descriptor: int | None = None

    def acquire(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        descriptor = os.open(_path(self.folder), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise self._in_use() from None
        self._descriptor = descriptor
        os.ftruncate(descriptor, 0)
        os.write(descriptor, self._claim())
        os.fsync(descriptor)

    def check(self) -> None:
        """Raises if the folder has passed to another job. A kernel lock never does."""

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _claim(self, **more: Any) -> bytes:
        claim = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid(), **more}
        return json.dumps(claim).encode()

    def _in_use(self) -> UsageError:
        other = holder(self.folder)
        return UsageError(
            f"Another job is using {self.folder} (process {other.get('pid', '?')} on "
            f"{other.get('host', '?')}). Stop that job, or choose another folder."
        )


class Lease(FolderLock):
    """A claim on an object store that expires unless its holder keeps renewing it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._store = storage.store_for(folder)
        self._released = threading.Event()
        self._lost = False
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        earlier = holder(self.folder)
        # Capped, since the other machine's clock may be ahead of ours.
        wait = min(earlier.get("expires", 0) - time.time(), LEASE_SECONDS)
        if wait > 0:
            log.info("Waiting up to %.0f s for the last job's lease on the folder to end.", wait)
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 45)
            now = holder(self.folder)
            if not now:
                break
            if now != earlier:
                raise self._in_use()
        self._renew()
        # Of two jobs that claim together, the later write wins.
        time.sleep(LEASE_SECONDS / 45)
        if holder(self.folder).get("token") != self.token:
            raise self._in_use()
        self._renewer.start()

    def check(self) -> None:
        if self._lost:
            raise TrainerError(
                f"Another job took over {self.folder} after this one's lease expired. "
                "This job has stopped so that the two do not mix their checkpoints."
            )

    def release(self) -> None:
        if not self._renewer.is_alive():
            return
        self._released.set()
        self._renewer.join()
        if not self._lost:
            self._store.remove(_path(self.folder))

    def _renew(self) -> None:
        self._store.write(_path(self.folder), self._claim(expires=time.time() + LEASE_SECONDS))

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4):
            try:
                if holder(self.folder).get("token", self.token) != self.token:
                    self._lost = True
                    return
                self._renew()
            except OSError as error:
                log.warning("Could not renew the lease on %s: %s", self.folder, error)


def lock_for(folder: str) -> FolderLock:
    return Lease(folder) if storage.is_remote(folder) else FolderLock(folder)


@contextlib.contextmanager
def held(folder: str) -> Iterator[FolderLock]:
    lock, probe = lock_for(folder), storage.join(folder, ".writable")
    try:
        try:
            lock.acquire()
            # The lock file may be writable in a folder that is not.
            storage.store_for(probe).write(probe, b"")
            storage.store_for(probe).remove(probe)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. "
                "Choose another folder, or make this one writable."
            ) from None
        yield lock
    finally:
        with contextlib.suppress(OSError):  # A lease that stays behind expires.
            lock.release()
