"""A whole run, and what it leaves behind."""

import json
import shutil
import sys
import urllib.request

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import data, runs
from tests.support.processes import free_addresses
from trainer.errors import OutOfMemory, UsageError
from trainer.training.step import TrainStep


@pytest.fixture(scope="module")
def finished(folders, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("run")
    settings = {"Runtime.price_per_hour": 36, "Recipe.epochs": 3, "Run.profile_steps": (2, 4)}
    return model_dir, runs.train(folders, model_dir, settings | {"Run.log_images": True})


def test_summary_history_and_description(finished):
    model_dir, summary = finished
    assert summary == runs.read_json(model_dir / "summary.json")
    assert (summary["format_version"], summary["status"], summary["step"]) == (1, "completed", 18)
    assert (summary["top_1"], summary["top_5"], summary["eval_images"]) == (1, 1, 37)
    assert summary["images_per_second"] == pytest.approx(18 * 8 / summary["train_seconds"])
    assert summary["billed_seconds"] > summary["train_seconds"]
    assert summary["dollars"] == pytest.approx(summary["billed_seconds"] / 100)
    epochs = runs.history(model_dir)
    assert [(e["epoch"], e["step"], e["train"]["images"]) for e in epochs] == [
        (1, 6, 48),
        (2, 12, 48),
        (3, 18, 48),
    ]
    [launch] = runs.read_json(model_dir / "run.json")["launches"]
    assert launch["versions"]["tensorflow"] == tf.__version__
    assert launch["hardware"]["devices"]["kind"] == "cpu"
    assert list(model_dir.rglob("*.xplane.pb"))


def test_operative_config_reruns_the_job_and_compiles_once(finished, tmp_path, monkeypatch):
    model_dir, summary = finished
    steps = set()
    run = TrainStep.run
    monkeypatch.setattr(TrainStep, "run", lambda self, *a: steps.add(self) or run(self, *a))
    files, elsewhere = [model_dir / "operative_config.gin"], [f"Run.model_dir = '{tmp_path}'"]
    idle = ["Runtime.steps_per_loop = 5", "Run.log_images = False"]
    again = trainer.train(trainer.load_config(files, [*elsewhere, *idle]))
    assert again["weights_sha256"] == summary["weights_sha256"]
    assert [step.loop.experimental_get_tracing_count() for step in steps] == [1]
    for folder, has_pictures in ((model_dir, True), (tmp_path, False)):
        stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert (b"\x89PNG" in stored) == has_pictures


@pytest.mark.parametrize(("devices", "batch"), [(1, 1), (1, 1000), (4, 36), (3, 8)])
def test_evaluate_counts_every_image_once(finished, shards, devices, batch):
    model_dir, _ = finished
    bindings = [
        f"Run.model_dir = '{model_dir}'",
        f"Input.data_dir = '{shards}'",
        f"Runtime.num_devices = {devices}",
        f"Recipe.batch_size = {batch}",
    ]
    result = trainer.evaluate(trainer.load_config([], bindings))
    during_training = runs.history(model_dir)[-1]["validation"]
    assert (result["eval_images"], result["top_1"]) == (37, during_training["top_1"])
    assert result["loss"] == pytest.approx(during_training["loss"], rel=1e-5)


@pytest.mark.slow
def test_evaluate_on_workers_of_which_one_gets_no_image(finished, tmp_path, processes):
    data.write_folders(tmp_path, {"val": data.pictures(1, seed=9)})
    bindings = [f"Run.model_dir = '{finished[0]}'", f"Input.data_dir = '{tmp_path}'"]
    for worker in processes.workers(bindings, bindings, command="evaluate"):
        assert (worker.result()["eval_images"], worker.result()["top_1"]) == (1, 1)


@pytest.mark.slow
def test_a_real_tensorboard_serves_the_curves(finished, processes):
    model_dir, _ = finished
    [address] = free_addresses(1)
    host, port = address.split(":")
    server = processes.program(
        *(sys.executable, "-m", "tensorboard.main", "--logdir", model_dir / "tensorboard"),
        *("--host", host, "--port", port, "--load_fast=false"),
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        try:
            return json.load(direct.open(f"http://{address}/data/plugin/{path}"))
        except OSError:
            return {}

    server.until(lambda: all(get("scalars/tags").get(run) for run in ("train", "validation")))
    curve = "scalars/scalars?run=validation&tag=by_step/loss"
    server.until(lambda: len(get(curve)) == 3 and "system/dollars" in get("scalars/tags")["train"])
    expected = [
        [e["step"], pytest.approx(e["validation"]["loss"])] for e in runs.history(model_dir)
    ]
    assert [point[1:] for point in get(curve)] == expected
    shared = {
        f"by_{axis}/{name}" for axis in ("step", "epoch") for name in ("loss", "top_1", "top_5")
    }
    server.until(lambda: set(get("scalars/tags")["train"]) > shared)
    by_class = {"by_step/mean_class_top_1", "by_epoch/mean_class_top_1"}
    assert set(get("scalars/tags")["validation"]) == shared | by_class
    assert {tag.partition("/")[2] for tag in set(get("scalars/tags")["train"]) - shared} == {
        "learning_rate",
        "loss_scale",
        "skipped_steps",
        "images_per_second",
        "input_wait_share",
        "host_memory_gib",
        "dollars",
        "hours_left",
        "dollars_left",
    }
    assert "augmented_images" in get("images/tags")["train"]
    assert "Recipe.epochs = 3" in get("text/text?run=train&tag=operative_config")[0]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [{}, {"Runtime.num_devices": 2, "Runtime.xla": True}])
def test_a_users_layer_may_branch_on_a_tensor(folders, tmp_path, runtime):
    settings = runtime | {"Recipe.epochs": 1}
    plain, branching = (
        runs.train(folders, tmp_path / network, settings, network)
        for network in ("tiny", "branching")
    )
    assert branching["top_1"] == plain["top_1"]
    ours, theirs = (runs.tensors(tmp_path / name) for name in ("tiny", "branching"))
    np.testing.assert_allclose(theirs["model/fc/kernel"], ours["model/fc/kernel"], atol=1e-5)


def test_dry_run_writes_nothing(folders, tmp_path, caplog):
    config = runs.config(folders, tmp_path / "run", {"Runtime.num_devices": 2})
    plan = trainer.train(config, dry_run=True)
    assert (plan["strategy"], plan["total_steps"], plan["batch_norm_images"]) == ("mirrored", 12, 4)
    assert "mirrored (auto)" in caplog.text
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_out_of_memory_names_the_remedy_before_anything_is_written(folders, tmp_path):
    with pytest.raises(OutOfMemory, match=r"batch_size = 8.*accumulation_steps = 2"):
        runs.train(folders, tmp_path, network="greedy")
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_damaged_image_is_named(folders, tmp_path, split):
    copy = shutil.copytree(folders, tmp_path / "data")
    victim = sorted((copy / split / "green").iterdir())[3]
    victim.write_bytes(victim.read_bytes()[:300])
    with pytest.raises(UsageError, match=str(victim)):
        runs.train(copy, tmp_path / "run")


def test_a_shard_that_breaks_a_bound_count_is_named(tmp_path):
    counts = [8, 8, 8, 8, 8, 9, 7, 8]
    data.write_shards(tmp_path, "train", data.pictures(64, 0), counts)
    data.write_shards(tmp_path, "validation", data.pictures(6, 0), [6])
    bound = {"Input.train_images": 64, "Input.num_classes": 3}
    with pytest.raises(UsageError, match=r"train-0000[56]-of-00008 holds [97] records.*Input.scan"):
        runs.train(tmp_path, tmp_path / "run", bound)
    rescanned = trainer.train(
        runs.config(tmp_path, tmp_path / "again", bound | {"Input.scan": True})
    )
    assert rescanned["step"] == 16
