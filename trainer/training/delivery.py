"""Copies a finished run to `Run.output_dir`, where a managed service collects its result."""

from __future__ import annotations

import re

from trainer import storage
from trainer.records.run import RunFolder, Summary


def deliver(folder: RunFolder, output_dir: str) -> None:
    """The copy is a run folder with the last and the best checkpoint, and no logs."""
    summary, store = Summary.read(folder.summary), storage.store_for(folder.path)
    steps = (summary.step, summary.best_step or summary.step)
    wanted = re.compile(
        rf"checkpoint|ckpt-0*({'|'.join(map(str, steps))})\.(data-\d+-of-\d+|index|json)"
    )
    names = [entry.name for entry in store.entries(folder.checkpoints)]
    # Markers come after their tensors in name order, and the summary comes last of all.
    paths = [storage.join(folder.checkpoints, name) for name in names if wanted.fullmatch(name)]
    for path in [*paths, folder.config, folder.description, folder.history, folder.summary]:
        target = output_dir + path.removeprefix(folder.path)
        storage.store_for(target).write(target, storage.read_bytes(path))
