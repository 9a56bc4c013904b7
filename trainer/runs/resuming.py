"""Makes sure that a command continues the run it thinks it does."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import time
from typing import Any

import numpy as np

from trainer import storage
from trainer.config import Config, operative
from trainer.errors import UsageError, abridge
from trainer.planning.plan import Plan
from trainer.planning.schedule import Schedule
from trainer.records.document import Damaged
from trainer.records.run import (
    DataDescription,
    History,
    Progress,
    Rewarming,
    RunDescription,
    RunFolder,
)
from trainer.runs.bill import limit_reached, stored_summary
from trainer.runs.checkpoints import Checkpoints, Tensors
from trainer.runtime.peers import Peers
from trainer.storage import lock

log = logging.getLogger(__name__)

_SECONDS_FOR_A_FILE_TO_SHOW = 5
# By default NFS remembers for up to a minute that a file is not there.
_SECONDS_OVER_A_NETWORK = 75
_MISREAD = (
    "If the files have not changed, the release that began this run read their labels wrongly, and "
    "its result cannot be trusted. "
)


def settings_changed(stored: RunDescription, config: Config) -> dict[str, tuple[Any, Any]]:
    """The earlier and the present value of each setting that would change the result."""
    before, now = map(operative.result_settings, (stored.settings, operative.to_json(config)))
    return {key: (before[key], now[key]) for key in now if before[key] != now[key]}


def check_same_run(
    folder: RunFolder,
    stored: RunDescription | None,
    config: Config,
    data: DataDescription | None,
    teacher_sha256: str | None,
) -> bool:
    """Whether the folder holds this very run. Refuses another one, unless changes are allowed."""
    if stored is None:
        if storage.store_for(folder.path).entries(folder.checkpoints):
            raise UsageError(
                f"{folder.path} has checkpoints but no run.json to say what they are. "
                "Restore that file, or choose another --model_dir."
            )
        return False
    data = data or stored.data  # A dry run cannot know what the data will be converted to.
    before_data, now_data = _data_facts(stored.data), _data_facts(data)
    of_data = {key: (before_data[key], now_data[key]) for key in now_data}
    was_taught_by, is_taught_by = (h and h[:16] for h in (stored.teacher_sha256, teacher_sha256))
    of_data["the teacher's hash"] = was_taught_by, is_taught_by
    changes = "".join(
        f"\n  {key}: was {was!r}, now {now!r}"
        for key, (was, now) in (settings_changed(stored, config) | of_data).items()
        if was != now
    )
    if changes and not config.run.allow_changes:
        raise UsageError(
            f"{folder.path} holds a run with other settings or data:{changes}\n"
            + (
                _MISREAD
                if stored.data.reading_version < data.reading_version and before_data != now_data
                else ""
            )
            + "Choose another --model_dir, or pass --allow_changes to continue it with these."
        )
    if changes:
        log.warning("Continuing the run with changes:%s", changes)
    return not changes


def _data_facts(data: DataDescription) -> dict[str, Any]:
    return {
        "data set classes": f"{len(data.classes)}: {abridge(data.classes)}",
        "data set training images": data.train_images,
        "data set validation images": data.validation_images,
        "data set fingerprint": data.fingerprint,
    }


def summary_at_limit(
    folder: RunFolder, stored: RunDescription | None, config: Config
) -> dict[str, Any] | None:
    """The summary of a run that has spent all it may, however its last launch ended."""
    summary = stored_summary(folder)
    if not summary or summary.status == "completed":
        return None
    reason = limit_reached(config, summary.billed_seconds, summary.dollars)
    is_whole = not summary.step or summary.step in Checkpoints(folder.checkpoints).steps()
    is_another = stored and settings_changed(stored, config)
    if not (reason and is_whole) or (is_another and not config.run.allow_changes):
        return None
    log.info("The run in %s has already reached its limit.", folder.path)
    if (summary.status, summary.stop_reason) != ("stopped", reason):
        summary.status, summary.stop_reason = "stopped", reason
        summary.write(folder.summary)
    return summary.to_json()


def finished_summary(folder: RunFolder) -> dict[str, Any] | None:
    """The summary of a finished run whose last checkpoint is whole. A lost history is rebuilt."""
    summary = stored_summary(folder)
    if not summary or summary.status != "completed":
        return None
    checkpoints = Checkpoints(folder.checkpoints)
    try:
        history = History(epochs=checkpoints.load(summary.step).progress.history)
    except Damaged as error:
        log.warning("The run had finished, but %s", error)
        return None
    if summary.best_step and summary.best_step not in checkpoints.steps():
        log.warning("The run's best checkpoint, of step %d, is gone.", summary.best_step)
    with contextlib.suppress(Damaged):
        if History.read_if_present(folder.history) == history:
            return summary.to_json()
    log.warning("Rebuilding %s from the last checkpoint.", folder.history)
    history.write(folder.history)
    return summary.to_json()


def continue_schedule(plan: Plan, progress: Progress, stored: RunDescription) -> Schedule:
    """The schedule from the checkpoint's step on, which `progress` then holds too."""
    step, settings = progress.step, operative.without_training_code(stored.settings)
    recipe = Config().updated({k: v for k, v in settings.items() if k.startswith("Recipe.")}).recipe
    before = Schedule(recipe, progress.steps_per_epoch, progress.origin, progress.rewarming)
    now = plan.schedule.continuing(step, progress.origin, progress.steps_per_epoch)
    now = dataclasses.replace(now, rewarming=progress.rewarming)
    if stored.data.classes != plan.data.classes and step >= now.total_steps:
        raise UsageError(
            "The run has no steps left in which to learn the new classes, so its weights would be "
            "scored under names that they never saw. Raise Recipe.epochs, or start a new run."
        )
    was, becomes = (float(one.learning_rate(max(step - 1, 0))) for one in (before, now))
    if step < now.total_steps and not math.isclose(was, becomes, rel_tol=0.01):
        if becomes > was and now.recipe.epochs > recipe.epochs:
            # A jump would throw the weights out of the minimum that they have settled in.
            warm_up = round(max(now.recipe.warmup_epochs, 1) * now.steps_per_epoch)
            steps = max(min(warm_up, (now.total_steps - step) // 2), 1)
            now = dataclasses.replace(now, rewarming=Rewarming(step=step, steps=steps, rate=was))
            log.info("The rate rises from %.3g to the longer schedule's in %d steps.", was, steps)
        else:
            log.warning(
                "With these changes the learning rate goes from %.3g to %.3g.", was, becomes
            )
    progress.origin, progress.steps_per_epoch = now.origin, now.steps_per_epoch
    progress.rewarming = now.rewarming
    return now


def reset_foreign_momentum(tensors: Tensors, progress: Progress, config: Config) -> None:
    """Zeroes the momentum of another optimizer, since LARS's holds the rate and SGD's does not."""
    now = operative.to_json(config)["Recipe.optimizer"]
    was = progress.trained_as.settings["Recipe.optimizer"] if progress.trained_as else now
    # AdamW and LAMB keep the same moments.
    if was != now and not config.recipe.is_adaptive:
        log.info("The momentum starts from zero, since the optimizer has changed.")
        tensors |= {k: np.zeros_like(v) for k, v in tensors.items() if k.startswith("momentum/")}


def check_nothing_was_lost(folder: RunFolder, leftover_steps: list[int]) -> None:
    """Refuses to start afresh in a folder without checkpoints, if its run had begun."""
    summary, history = stored_summary(folder), History.read_if_present(folder.history)
    if any(leftover_steps) or (summary and summary.step) or (history and history.epochs):
        raise UsageError(
            f"{folder.path} holds a run that had begun, but no whole checkpoint of it. Restore "
            f"{folder.checkpoints} from a copy, or start again with another --model_dir."
        )


def check_folder_is_shared(folder: RunFolder, token: str, peers: Peers) -> None:
    """Every worker must see the chief's lock, or it would not see the checkpoints either."""
    if peers.cluster.size == 1:
        return
    chiefs_token = peers.exchange(token)[0]
    is_slow = lock.is_network_mount(folder.path)
    wait = _SECONDS_OVER_A_NETWORK if is_slow else _SECONDS_FOR_A_FILE_TO_SHOW
    deadline = time.monotonic() + wait
    while not (seen := lock.holder(folder.path).get("token") == chiefs_token):
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
        for path in (os.path.dirname(folder.path), folder.path) if is_slow else ():
            with contextlib.suppress(OSError):  # Opening a folder has NFS ask its server anew.
                os.listdir(path)
    sights = zip(peers.cluster.addresses, peers.exchange(seen), strict=True)
    if blind := [address for address, sees in sights if not sees]:
        raise UsageError(
            f"The run folder of {abridge(blind)} is not the chief's, so the workers could not all "
            "resume from it. Give them one --model_dir on shared storage, such as NFS or a bucket."
        )
