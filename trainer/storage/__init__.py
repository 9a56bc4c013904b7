"""Local and remote paths behind one small interface. Paths are strings; failures are OSError."""

from __future__ import annotations

import importlib.util
import os
import posixpath
import re

from trainer.errors import UsageError
from trainer.storage.gin_files import GinFileStore, needs_child_process
from trainer.storage.local import LocalStore
from trainer.storage.store import Entry, Store

__all__ = ["Entry", "Store"]

_SCHEME = re.compile(r"([a-z][a-z0-9]*)://")


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None


def store_for(path: str) -> Store:
    scheme = _SCHEME.match(path)
    if scheme is None:
        return LocalStore()
    if scheme[1] in ("gs", "ram"):
        return GinFileStore(_gfile_store) if needs_child_process(path) else _gfile_store()
    if scheme[1] != "s3":
        raise UsageError(f"{scheme[0]} paths are not supported. Use a local path, gs:// or s3://.")
    if importlib.util.find_spec("boto3") is None:
        raise UsageError("s3:// paths need boto3. Install resnet-trainer with the s3 extra.")
    from trainer.storage.s3 import S3Store

    return S3Store()


def _gfile_store() -> Store:
    from trainer.storage.gfile import GFileStore

    return GFileStore()


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def absolute(path: str) -> str:
    # Paths are logged and saved, so one with a secret in it must get no further.
    if is_remote(path) and re.match(r"\w+://([^/]*@|[^/]*:.*@)", path):
        raise UsageError(
            "A bucket path holds credentials. Remove them, and give the machine a role or set "
            "them in the environment."
        )
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def direct(path: str) -> str:
    """The same file without "..", which climbs from where a link leads and not from the link."""
    way, step, rest = path.rpartition("/../")
    return join(os.path.realpath(f"{way}/.."), rest) if step and not is_remote(path) else path


def read_bytes(path: str) -> bytes:
    with store_for(path).open(path) as file:
        return file.read()


def check_writable(path: str) -> None:
    """Proves before the work that its result could be written to this file."""
    store, probe = store_for(path), join(posixpath.dirname(path), ".writable")
    try:
        if store.is_dir(path):
            raise IsADirectoryError(0, "It is a folder")
        store.write(probe, b"")
        store.remove(probe)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
