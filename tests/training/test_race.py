"""`auto` takes the fused layers only where they are right and faster. A CPU stands in for a GPU."""

import dataclasses

import pytest
import tensorflow as tf

import trainer
from tests.support import runs
from trainer.config import Runtime
from trainer.datasets.cache import IndexCache
from trainer.errors import UsageError
from trainer.models import fused_resnet
from trainer.models.footprint import count_footprint
from trainer.planning.plan import BatchLayout, EarlierLayout, plan_batch
from trainer.runtime import devices as device_search
from trainer.runtime.choices import Hardware, choose
from trainer.runtime.cluster import Cluster
from trainer.runtime.devices import Devices
from trainer.runtime.peers import Peers
from trainer.training import race

GPU = Hardware("gpu", "Stand-in", 1, 2**34, (8, 0))
# With the earlier stages frozen there is one heat, of the last two blocks.
LAST_STAGE = {"Model.freeze": "layer3", "Input.image_size": 64, "Runtime.precision": "float32"}


@pytest.fixture
def gpu(monkeypatch):
    """Sets how many times as fast the fused layers are on it."""
    monkeypatch.setattr(device_search, "gpus_or_cpu", lambda runtime: GPU)
    monkeypatch.setattr(Devices, "strategy", tf.distribute.OneDeviceStrategy("/CPU:0"))

    def fused_is(speedup):
        plain = []  # In each heat, the plain program is timed first.

        def seconds(program, calls):
            plain[:] = [program] if calls == 1 else plain
            return 1e-3 * (speedup if program in plain else 1)

        monkeypatch.setattr(race, "seconds_per_call", seconds)

    return fused_is


def settled(settings, rows=8, peers=None):
    config = trainer.load_config([], settings)
    devices = Devices.from_config(config, Cluster())
    return race.choose_layers(
        config, devices, peers or Peers(Cluster()), rows, IndexCache()
    ).choices


def test_the_faster_form_wins_and_is_remembered_for_that_shape(gpu, monkeypatch):
    gpu(1.25)
    settings = {"Input.image_size": 32, "Model.stochastic_depth": 0.5}
    won = settled(settings)
    assert (won.precision, won.fused_layers) == ("mixed_bfloat16", True)
    assert won.race == "1.25 and 1.25 times as fast as the plain layers in a race"

    def fail(*arguments):
        lines = [
            "Graph execution error:",
            "",
            "Detected at node x:",
            "  File",
            "No cuDNN",
            "\t [[x]]",
        ]
        raise tf.errors.UnknownError(None, None, "\n".join(lines))

    monkeypatch.setattr(race, "compiled", fail)
    assert settled(settings) == won
    other = settled(settings, rows=4)
    assert (other.fused_layers, other.race) == (
        False,
        "the race failed with UnknownError: No cuDNN",
    )

    class WithAWorkerThatLost:
        def exchange(self, own):
            return [own, [False, "slower there"]]

    lost = settled(settings, peers=WithAWorkerThatLost())
    assert (lost.fused_layers, lost.race) == (False, "slower there")


def test_a_faster_form_with_one_wrong_gradient_loses(gpu, monkeypatch):
    right = fused_resnet.norm_relu

    def miscompiled(x, gamma, beta, epsilon):
        return right(x, gamma, 0.7 * beta + tf.stop_gradient(0.3 * beta), epsilon)

    gpu(2)
    monkeypatch.setattr(fused_resnet, "norm_relu", miscompiled)
    found = settled(LAST_STAGE)
    assert not found.fused_layers and "other gradients" in found.race


def test_a_run_shows_the_race_in_its_plan_and_a_dry_run_leaves_it_open(gpu, folders, tmp_path):
    gpu(0.9)
    settings = {"Model.name": "resnet18", "Recipe.epochs": 0.2, "Runtime.precision": "float32"}
    settings["Input.image_size"] = 32
    short = trainer.train(runs.config(folders, tmp_path, settings, None), dry_run=True)
    assert short["fused_layers"] is False and "too short to repay a race" in short["race"]

    settings |= {"Recipe.epochs": 10**6, "Recipe.warmup_epochs": 0}
    config = runs.config(folders, tmp_path, settings | {"Recipe.learning_rate": 0.1}, None)
    assert trainer.train(config, dry_run=True)["fused_layers"] is None
    trainer.train(config, callbacks=[runs.StopAfterAnEpoch()])
    plan = runs.read_json(tmp_path / "run.json")["launches"][0]["plan"]
    assert (plan["fused_layers"], plan["race"]) == (
        False,
        "the fused layers were 0.90 times as fast in a race",
    )


def test_the_heats_have_the_runs_own_shapes_at_its_smallest_size():
    config = trainer.load_config([], {"Input.start_image_size": 100})
    shapes = [(h.blocks[0].name, h.input_shape) for h in race.comparisons(config, 64)]
    assert shapes == [("layer3.1", (64, 7, 7, 1024)), ("layer1.0", (64, 100, 100, 3))]


@pytest.mark.parametrize(
    ("kind", "asked", "expected"),
    [
        ("gpu", {}, (True, True)),
        ("gpu", {"xla": False}, (False, False)),
        ("gpu", {"fused_layers": False}, (True, False)),
        ("cpu", {"xla": True}, (True, False)),
        ("cpu", {"fused_layers": True}, (True, True)),
    ],
)
def test_where_they_may_be_used(kind, asked, expected):
    choices = choose(Runtime(**asked), dataclasses.replace(GPU, kind=kind), Cluster())
    assert (choices.xla, choices.fused_layers) == expected


def test_batch_norm_across_replicas_keeps_the_plain_layers():
    pair = dataclasses.replace(GPU, count=2)
    assert not choose(Runtime(fused_layers=True), pair, Cluster(), True).fused_layers
    tpu = dataclasses.replace(pair, kind="tpu")
    assert not choose(Runtime(fused_layers=True), tpu, Cluster(), True).fused_layers
    with pytest.raises(UsageError, match="inside XLA, except on a TPU"):
        choose(Runtime(xla=True), pair, Cluster(), cross_replica_batch_norm=True)


@pytest.mark.parametrize("other", [{"Runtime.xla": False}, {"Runtime.strategy": "central_storage"}])
def test_they_are_refused_without_xla(other):
    with pytest.raises(UsageError, match="fused_layers = True needs XLA"):
        trainer.load_config([], {"Runtime.fused_layers": True} | other)


def test_the_freed_memory_is_used_unless_the_run_began_without_it(gpu):
    def layout(fused, earlier=None, on=GPU.name):
        settings = {"Runtime.fused_layers": fused, "Runtime.device_memory_gib": 40}
        config = trainer.load_config([], settings)
        devices = Devices.from_config(config, Cluster())
        before = earlier and EarlierLayout(earlier, on)
        return plan_batch(config, devices, count_footprint(config, 1000), before)

    assert (layout(False), layout(True)) == (BatchLayout(1, 2, 512), BatchLayout(1, 1, 1024))
    assert layout(True, earlier=layout(False)) == layout(False)
    assert layout(False, earlier=layout(True)) == layout(False)
    assert layout(True, earlier=layout(False), on="a smaller GPU") == layout(True)
