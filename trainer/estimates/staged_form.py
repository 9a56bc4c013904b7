"""Decides `Input.staged_form = 'auto'`: the form of the data that is cheapest on this machine."""

from __future__ import annotations

import logging

from trainer import storage
from trainer.config import Config
from trainer.datasets.discovery import discover
from trainer.datasets.prepare.local_copy import jpeg_manifest
from trainer.errors import UsageError
from trainer.estimates import costing
from trainer.estimates.overhead import Terms
from trainer.estimates.workload import Workload, assumed_data
from trainer.machines import Machine
from trainer.records.run import RunFolder
from trainer.runs import migrations
from trainer.runs.starting_point import for_timing

log = logging.getLogger(__name__)


def cheapest_form(given: Config, machine: Machine, spot: bool) -> str | None:
    """A run that has begun keeps its form, since another would be another data set."""
    folder = given.run.model_dir and RunFolder(storage.absolute(given.run.model_dir))
    if folder and (stored := migrations.read_description(folder)):
        return stored.settings["Input.staged_form"]
    manifest = jpeg_manifest(discover(given.input.data_dir, given.input).root)
    if not manifest:
        log.info("The data is read as it is, since it is not JPEG shards from `prepare`.")
        return None
    counts = {f"Input.{name}_images": split.images for name, split in manifest.splits.items()}
    timed = for_timing(given.updated(counts | {"Input.num_classes": len(manifest.classes)}))
    try:
        row = costing.estimate_on(machine, Workload(timed, assumed_data(timed)), Terms(spot=spot))
    except UsageError:
        log.info("The data stays in JPEGs, since there is no estimate for this run.")
        return "jpeg"
    form = (row["data"] or {}).get("staged_form") or "jpeg"
    log.info("By the estimate, Input.staged_form = %r is cheapest here.", form)
    return form
