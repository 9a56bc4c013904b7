"""A folder knows the run that it belongs to, so that no other overwrites it or mixes with it."""

from __future__ import annotations

import contextlib
import posixpath

from trainer import storage
from trainer.config import Config
from trainer.errors import UsageError
from trainer.records.run import RunDescription, RunFolder

_MARKER = ".run_id"


def _folders(config: Config) -> dict[str, str]:
    run = config.run
    named = {"Run.output_dir": run.output_dir, "Run.tensorboard_dir": run.tensorboard_dir}
    return {key: path for key, path in named.items() if path and path != run.model_dir}


def check(config: Config, stored: RunDescription | None, writes: bool = True) -> None:
    """`stored` describes the run that is in `model_dir` already, if there is one."""
    run, ours = config.run, stored.identity if stored else None
    if run.model_dir and not stored and _owner(run.model_dir):
        raise UsageError(f"{run.model_dir} takes another run's output. Choose another --model_dir.")
    for key, path in _folders(config).items():
        owner = _owner(path)
        if owner is None and key == "Run.tensorboard_dir" and _has_curves(path):
            # Curves from before there were markers.
            owner = ours if stored and stored.settings.get(key) == path else "another"
        if owner not in (None, ours):
            raise UsageError(
                f"{key} = {path!r} belongs to another run, whose files would be overwritten or "
                "mixed with this one's. Bind it to a new folder, or to None."
            )
        if writes:
            storage.check_writable(storage.join(path, "summary.json"))


def claim(config: Config, description: RunDescription) -> None:
    for path in _folders(config).values():
        if _owner(path) is None:
            storage.store_for(path).write(
                storage.join(path, _MARKER), description.identity.encode()
            )


def release(output_dir: str) -> None:
    """Removes the marker from a folder that now holds run.json, which says the same."""
    storage.store_for(output_dir).remove(storage.join(output_dir, _MARKER))


def _owner(path: str) -> str | None:
    parent, name = posixpath.split(path)
    for folder in (path, *([parent] if name == "tensorboard" else [])):
        if description := RunDescription.read_if_present(RunFolder(folder).description):
            return description.identity
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return storage.read_bytes(storage.join(path, _MARKER)).decode(errors="replace")
    return None


def _has_curves(path: str) -> bool:
    store, folder = storage.store_for(path), storage.join(path, "train")
    return store.is_dir(folder) and any("tfevents" in entry.name for entry in store.entries(folder))
