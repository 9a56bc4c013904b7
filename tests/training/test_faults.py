"""Under faults and changes, a run keeps its weights and gives no wrong result."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import trainer
from tests.support import data, runs
from tests.support.processes import ROOT, flags
from trainer.cli.main import main
from trainer.errors import UsageError

ONE_EPOCH = {"Recipe.epochs": 1}
ENDLESS = {"Recipe.epochs": 10_000, "Recipe.learning_rate": 0.1}


@pytest.fixture(scope="module")
def finished(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    others = {"Run.output_dir": str(root / "out"), "Run.tensorboard_dir": str(root / "logs")}
    runs.train(folders, root / "run", others | {"Recipe.schedule": "step"})
    return root


def again(finished, tmp_path, settings=None):
    run = (
        shutil.copytree(finished / "run", tmp_path / "run", dirs_exist_ok=True)
        if not (tmp_path / "run").exists()
        else tmp_path / "run"
    )
    own = {"Run.model_dir": run, "Run.output_dir": None, "Run.tensorboard_dir": None}
    return trainer.load_config([run / "operative_config.gin"], own | (settings or {}))


@pytest.mark.parametrize("key", ["Run.output_dir", "Run.tensorboard_dir"])
def test_another_runs_folder_is_refused(finished, tmp_path, key):
    operative = finished / "run/operative_config.gin"
    with pytest.raises(UsageError, match=f"{key} = .* belongs to another run"):
        unbound = {"Run.output_dir", "Run.tensorboard_dir"} - {key}
        trainer.train(
            trainer.load_config([operative], {"Run.model_dir": tmp_path} | dict.fromkeys(unbound))
        )
    assert trainer.train(trainer.load_config([operative]))["status"] == "completed"


def test_other_classes_reset_the_best_and_outdate_the_checkpoints(finished, folders, tmp_path):
    renamed = shutil.copytree(folders, tmp_path / "data")
    for split in ("train", "val"):
        (renamed / split / "blue").rename(renamed / split / "teal")
    changes = {"Input.data_dir": renamed, "Run.allow_changes": True}
    with pytest.raises(UsageError, match="no steps left"):
        trainer.train(again(finished, tmp_path, changes))

    class AtOnce(trainer.Callback):
        def on_start(self, plan):
            self.request_stop()

    config = again(finished, tmp_path, changes | {"Recipe.epochs": 3, "Recipe.learning_rate": 0})
    assert trainer.train(config, callbacks=[AtOnce()])["best_step"] is None
    with pytest.raises(UsageError, match="the model does not know: teal"):
        trainer.evaluate(config)
    as_it_was = trainer.evaluate(config.updated({"Input.data_dir": str(folders)}))
    assert as_it_was["top_1"] == runs.history(finished / "run")[-1]["validation"]["top_1"]
    summary = trainer.train(config)
    assert (summary["best_step"], summary["best_top_1"]) == (18, summary["top_1"])
    assert summary["top_1"] < runs.history(tmp_path / "run")[1]["validation"]["top_1"]


def test_a_finished_run_is_checked_and_rebuilt(finished, tmp_path):
    config, history = again(finished, tmp_path), runs.history(finished / "run")
    (tmp_path / "run/history.json").write_text("[" * 5000)
    assert trainer.train(config)["status"] == "completed"
    assert runs.history(tmp_path / "run") == history
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(UsageError, match="no whole checkpoint"):
        trainer.train(config)


class AfterAnEpoch(trainer.Callback):
    def __init__(self, action):
        self.on_epoch = lambda epoch: epoch["epoch"] == 1 and action()


@pytest.mark.parametrize(
    ("harm", "message"), [("unlink", "no such file"), ("zero", "max_damaged_share")]
)
def test_skipping_never_trains_on_grey(folders, tmp_path, harm, message):
    root = shutil.copytree(folders, tmp_path / "data")

    def ruin():
        for path in (root / "train").rglob("*.jpg"):
            path.unlink() if harm == "unlink" else path.write_bytes(bytes(99))

    settings = {"Input.skip_damaged": True, "Recipe.epochs": 30, "Input.prefetch": 1}
    with pytest.raises(UsageError, match=message):
        trainer.train(runs.config(root, tmp_path / "run", settings), callbacks=[AfterAnEpoch(ruin)])
    assert runs.read_json(tmp_path / "run/summary.json")["skipped_images"] <= 4


def test_a_shard_replaced_in_mid_run_is_noticed(shards, tmp_path):
    root = shutil.copytree(shards, tmp_path / "data")
    others = AfterAnEpoch(
        lambda: data.write_shards(root, "train", data.pictures(48, 5), [13, 7, 0, 17, 11])
    )
    with pytest.raises(UsageError, match="train-00000-of-00005 was cut, changed"):
        trainer.train(runs.config(root, tmp_path / "run"), callbacks=[others])
    assert runs.checkpoint_steps(tmp_path / "run") == [0, 6]


def test_a_full_disk_is_named_and_fails_the_run(folders, tmp_path, monkeypatch, capsys):
    fsync = os.fsync

    def full_after_the_first_save(descriptor):
        if (tmp_path / "checkpoints/checkpoint").exists() and '"weights_sha256": "' in (
            tmp_path / "summary.json"
        ).read_text():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_after_the_first_save)
    assert main(["train", *flags(runs.bindings(folders, tmp_path))]) == 1
    assert f"{tmp_path}/checkpoints: No space left" in capsys.readouterr().err
    assert runs.read_json(tmp_path / "summary.json")["status"] == "failed"


def test_names_stay_text_in_the_terminal(tmp_path, capsys):
    names = ["a\nb", "\x1b[2Jc", "d\u202e"]
    root = data.write_folders(
        tmp_path / "data", {"train": data.pictures(9, 0), "val": data.pictures(3, 1)}, names
    )
    run = flags(runs.bindings(root, tmp_path / "run", ONE_EPOCH))
    assert main(["verify", "--contact_sheet", str(tmp_path / "sheet.png"), *run]) == 0
    assert main(["train", *run]) == main(["predict", str(root / "val"), *run]) == 0
    shown = "".join(capsys.readouterr())
    assert r"\x1b[2Jc, a\nb, d\u202e" in shown
    assert not any(name in shown for name in names)


@pytest.mark.slow
def test_lost_output_stops_nothing_and_a_hangup_saves(folders, tmp_path):
    # The tests themselves may be running under nohup.
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "trainer", "train", "--json"]
    command += flags(runs.bindings(folders, tmp_path, ENDLESS))
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT)
    try:
        next(line for line in job.stdout if line.startswith(b"Epoch 1/"))
        job.stdout.close()
        enough = len(runs.history(tmp_path)) + 3
        while len(runs.history(tmp_path)) < enough:
            assert job.poll() is None
        job.send_signal(signal.SIGHUP)
        assert job.wait(60) == 129
    finally:
        job.kill()
    assert runs.read_json(tmp_path / "summary.json")["status"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "said"),
    [
        pytest.param(
            {"Runtime.stall_timeout_seconds": 40}, 1, "a read, a device", marks=pytest.mark.slow
        ),
        ({}, 143, "nothing more is saved"),
    ],
)
def test_a_read_that_blocks_for_ever_ends_the_job(
    folders, tmp_path, processes, settings, code, said
):
    root = shutil.copytree(folders, tmp_path / "data")
    os.mkfifo(tmp_path / "never")
    job = processes.train(runs.bindings(root, tmp_path / "run", ENDLESS | settings)).until_logged(
        "Epoch 2/"
    )
    os.replace(tmp_path / "never", min((root / "train/red").iterdir()))
    if code == 143:
        epochs = None
        while epochs != (epochs := job.err.count("Epoch")):
            time.sleep(3)
        job.popen.terminate()
    assert said in job.ends_with(code).err
    assert runs.read_json(tmp_path / "run/summary.json")["status"] != "running"
