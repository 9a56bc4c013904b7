"""Claims the folder that `prepare` writes to, checks that it has room, and cleans up."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np

from trainer import storage
from trainer.datasets import listing, pictures, samples
from trainer.datasets.formats import decoded
from trainer.datasets.samples import Item
from trainer.datasets.split import Catalogue, Split
from trainer.datasets.workers import in_threads
from trainer.errors import UsageError, abridge
from trainer.monitor import Monitor
from trainer.records.manifest import MANIFEST_NAME, PREPARING, PrepareJob
from trainer.storage.lock import held

_RECORD_OVERHEAD_BYTES = 400
_HEADERS_READ = 2000


def check_apart(destination: str, source_folders: list[str]) -> None:
    """Refuses a destination that lies inside the source."""

    def real(path: str) -> str:
        return (path if storage.is_remote(path) else os.path.realpath(path)) + "/"

    for folder in source_folders:
        if real(destination).startswith(real(folder)):
            raise UsageError(
                f"{destination} lies within the source, {folder}. Choose another DEST."
            )


@contextlib.contextmanager
def claim(destination: str) -> Iterator[str]:
    """Locks the destination and yields a local scratch folder, where unfinished work stays."""
    store, state = storage.store_for(destination), storage.join(destination, PREPARING)
    if store.exists(destination) and not store.is_dir(destination):
        raise UsageError(f"{destination} is a file. Choose a new folder as DEST.")
    present = [entry.name for entry in listing.visible(destination)]
    if present and MANIFEST_NAME not in present and not store.exists(_job_path(destination)):
        raise UsageError(f"{destination} already holds {abridge(present)}. Choose an empty folder.")
    with held(state), contextlib.ExitStack() as stack:
        try:
            remote = storage.is_remote(destination)
            yield stack.enter_context(tempfile.TemporaryDirectory()) if remote else state
        finally:
            finished = store.exists(storage.join(destination, MANIFEST_NAME))
            if finished or not store.exists(_job_path(destination)):
                for entry in store.entries(state) if remote else ():
                    store.remove(storage.join(state, entry.name))
                shutil.rmtree(state, ignore_errors=True)


def read_job(destination: str) -> PrepareJob | None:
    return PrepareJob.read_if_present(_job_path(destination))


def begin(destination: str, job: PrepareJob) -> None:
    """Records the job, and refuses to continue a different one."""
    earlier = read_job(destination)
    if earlier and job != earlier:
        raise UsageError(
            f"{destination} was begun from another source, with other options, "
            "or by another release. "
            "Remove it to start again, or choose another DEST."
        )
    job.write(_job_path(destination))


def abandon(destination: str) -> None:
    storage.store_for(destination).remove(_job_path(destination))


def check_room(folder: str, needed: float) -> None:
    if storage.is_remote(folder):
        return
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UsageError(
            f"This needs about {needed / 1e9:,.2f} GB in {folder}, which has {free / 1e9:,.2f} GB "
            "free. Free some space, choose another disk, or shrink the images with --short_side."
        )


def _job_path(destination: str) -> str:
    return storage.join(destination, PREPARING, "job.json")


def estimate_record_bytes(split: Split, short_side: int | None, monitor: Monitor) -> float:
    """Scales the source's size by what conversion does to a few of its images."""
    before = after = 1
    first_part = next(split.parts(), samples.Part(0))
    for _, sample in zip(range(16), first_part.samples(), strict=False):
        if isinstance(sample, samples.Sample):
            try:
                after += len(pictures.for_shard(sample.content, short_side)[0])
                before += len(sample.content)
            except pictures.BadImage:
                continue
    converted = 1.05 * _source_bytes(split, monitor) * after / before
    return (
        converted + estimate_unpacked_bytes(split, monitor) + split.images * _RECORD_OVERHEAD_BYTES
    )


def estimate_unpacked_bytes(split: Split, monitor: Monitor) -> float:
    return _source_bytes(split, monitor) if split.needs_unpacking else 0


def estimate_pixel_bytes(listed: Catalogue, short_side: int | None, monitor: Monitor) -> float:
    """Extrapolates from the headers of a random sample, which in a small set is every image."""

    def size(item: Item) -> float:
        sample = samples.read_item(item, listed.records)
        contents = [sample.content] if isinstance(sample, samples.Sample) else []
        return decoded.mean_decoded_bytes(contents, short_side)

    chosen = np.random.RandomState(0).permutation(listed.images)[:_HEADERS_READ]
    sizes = in_threads(monitor, "Measuring", size, listed.items(chosen.tolist()))
    return sum(sizes) * listed.images / max(len(sizes), 1)


def _source_bytes(split: Split, monitor: Monitor) -> float:
    store = storage.store_for(split.folder)

    def size(name: str) -> int:
        try:
            return store.stat(storage.join(split.folder, name)).size
        except FileNotFoundError:
            return 0

    chosen = split.names[:: len(split.names) // 5000 + 1]
    return (
        sum(in_threads(monitor, "Measuring", size, chosen)) * len(split.names) / max(len(chosen), 1)
    )
