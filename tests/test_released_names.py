"""Programs written against a release keep working. Add to released_names.txt; never remove."""

import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest

from tests.support import runs
from trainer import moved
from trainer.monitor import Monitor

RELEASED = dict(
    line.split(" ", 1)
    for line in Path(__file__).with_name("released_names.txt").read_text().splitlines()
)


def test_every_name_is_there_and_takes_its_arguments():
    broken = []
    for module, names in RELEASED.items():
        for name, arguments in re.findall(r"([\w.]+)(?:\((.*?)\))?", names):
            found = operator.attrgetter(name)(importlib.import_module(module))
            if arguments:
                of_instances = isinstance(getattr(found, "__signature__", None), property)
                found = found.__init__ if of_instances else found
                now = [one for one in inspect.signature(found).parameters if one != "self"]
                if now[: arguments.count(",") + 1] != arguments.split(","):
                    broken.append(f"{module}.{name}({arguments}) takes {now}")
    assert broken == []


def test_the_project_itself_uses_no_old_path():
    old = [f"trainer.{key.partition(':')[0]}" for key in moved.MOVED]
    gone = {name for name in old if not Path(f"{name.replace('.', '/')}.py").exists()}
    sources = "".join(path.read_text() for path in Path("trainer").rglob("*.py"))
    assert "trainer.training.launch" in gone
    assert gone.isdisjoint(re.findall(r"from (\S+) import", sources))
    with pytest.raises(ImportError):
        from trainer.training.launch import nothing  # noqa: F401


def test_a_run_assembled_as_in_the_first_release_gives_the_same_weights(folders, tmp_path):
    from trainer.datasets.discovery import discover, open_images
    from trainer.datasets.source import Request
    from trainer.records.run import Progress, RunFolder
    from trainer.runtime.cluster import Cluster
    from trainer.runtime.peers import Peers
    from trainer.runtime.signals import StopRequest
    from trainer.storage.lock import held
    from trainer.training import assembly, launch
    from trainer.training.checkpoints import Checkpoints
    from trainer.training.evaluation import Evaluator
    from trainer.training.feed import Feed
    from trainer.training.journal import Journal
    from trainer.training.ledger import Ledger
    from trainer.training.loop import TrainingLoop
    from trainer.training.pacing import Pacer
    from trainer.training.plan import Plan
    from trainer.training.profiler import ProfilerWindow
    from trainer.training.state import TrainState
    from trainer.training.step import TrainStep
    from trainer.training.timeline import Timeline

    config, peers = runs.config(folders, tmp_path / "whole"), Peers(Cluster())
    images = open_images(discover(str(folders)), Request(config.input))
    devices, footprints = (
        assembly.open_devices(config, peers),
        assembly.footprints_of(config, 3, [16]),
    )
    layout, timeline = (
        assembly.layout_of(config, devices, footprints[16]),
        Timeline.of(config.recipe, 48),
    )
    plan = Plan(
        config,
        devices.hardware,
        devices.choices,
        layout,
        timeline,
        images.describe(),
        footprints,
        False,
    )
    state, folder = TrainState(config, devices, 3), RunFolder(str(tmp_path / "parts"))
    with held(folder.path) as lock:
        journal = Journal(folder, Checkpoints(folder.checkpoints), lock, plan)
        loop = TrainingLoop(
            plan,
            state,
            TrainStep(config, devices, state, layout, timeline),
            Feed(config, devices, images.in_place("train"), layout),
            Evaluator(config, devices, state, images.in_place("validation"), replica_batch=8),
            Ledger(plan, Progress(steps_per_epoch=6), 0),
            Pacer(config, timeline, peers, StopRequest()),
            ProfilerWindow(None, ""),
            Monitor(),
            journal,
        )
        journal.begin(loop.ledger.progress, loop.summary("running"), {})
        assert loop.run().weights_sha256 == launch.train(config)["weights_sha256"]
    assert (loop.ledger.epoch_is_open, len(state.optimizer.velocities)) == (False, 5)
    assert state.guard is state.loss_scaler
    assert len(runs.curves(tmp_path / "parts", "validation")["by_epoch/top_1"]) == 2
