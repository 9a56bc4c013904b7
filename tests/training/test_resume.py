"""Stopping and continuing, with real signals."""

import os
import shutil
import signal

import numpy as np
import pytest

import trainer
from tests.support import data, runs
from trainer.errors import Stopped, TrainerError, UsageError
from trainer.runs.event_log import EventLog

EVERY_STEP = {"Runtime.steps_per_loop": 1}


def scores(model_dir):
    return [(e["step"], e["train"], e["validation"]) for e in runs.history(model_dir)]


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("folders", {}),
        ("shards", {"Runtime.precision": "mixed_float16", "Runtime.num_devices": 2}),
    ],
)
def test_resumes_exactly(request, tmp_path, source, settings):
    images = request.getfixturevalue(source)
    settings = settings | EVERY_STEP | {"Input.shuffle_buffer": 16, "Runtime.price_per_hour": 1}
    straight, broken = tmp_path / "straight", tmp_path / "odd [name]*"
    expected = runs.train(images, straight, settings)

    within_epoch = runs.interrupted(4, images, broken, settings)
    assert (within_epoch["status"], within_epoch["step"]) == ("stopped", 4)
    assert runs.read_json(broken / "summary.json") == within_epoch
    # The signal arrives with the evaluation still to make.
    before_evaluation = runs.interrupted(6, images, broken, settings)
    assert before_evaluation["top_1"] is None
    for clock in ("train_seconds", "billed_seconds", "dollars"):
        assert before_evaluation[clock] > within_epoch[clock]
    # This one loses steps 7 to 9, whose points are already in the logs.
    runs.crashed(10, images, broken, settings)
    assert runs.read_json(broken / "summary.json")["status"] == "failed"
    result = runs.train(images, broken, settings)

    for key in ("weights_sha256", "step", "top_1", "best_step", "skipped_steps"):
        assert result[key] == expected[key]
    np.testing.assert_equal(runs.tensors(broken.rename(tmp_path / "b")), runs.tensors(straight))
    assert scores(tmp_path / "b") == scores(straight)
    for run in ("train", "validation"):
        curves, expected_curves = runs.curves(tmp_path / "b", run), runs.curves(straight, run)
        for tag in (tag for tag in expected_curves if not tag.startswith("system/")):
            assert curves[tag] == expected_curves[tag]


def test_a_signal_during_evaluation_saves(shards, tmp_path):
    class BeforeTheEvaluation(trainer.Callback):
        def on_save(self, step):
            if step == 6 and not self.stop_reason:
                self.request_stop()
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Stopped) as stopped:
        trainer.train(runs.config(shards, tmp_path), callbacks=[BeforeTheEvaluation()])
    assert (stopped.value.exit_code, runs.checkpoint_steps(tmp_path)) == (130, [0, 6])
    assert runs.history(tmp_path) == []


@pytest.mark.slow
def test_continues_on_other_hardware(shards, tmp_path, processes):
    def rates(model_dir):
        return runs.curves(model_dir, "train")["optimizer/learning_rate"]

    anywhere = EVERY_STEP | {"Model.batch_norm_statistics": "batch"}  # Four devices see two each.
    four = anywhere | {"Runtime.num_devices": 4, "Runtime.precision": "mixed_float16"}
    runs.interrupted(3, shards, tmp_path, four)
    runs.interrupted(5, shards, tmp_path, anywhere)
    bfloat16 = {"Runtime.precision": "mixed_bfloat16"}
    bindings = runs.bindings(shards, tmp_path, anywhere | bfloat16)
    for worker in processes.workers(bindings, bindings):
        assert worker.result()["step"] == 12
        assert "Resuming from step 5" in worker.err
    cosine = [0.1 * (1 + np.cos(np.pi * step / 9)) / 2 for step in range(9)]
    steps, values = zip(*rates(tmp_path), strict=True)
    assert steps == tuple(range(1, 13))
    assert values == pytest.approx([0, 0.1 / 3, 0.2 / 3, *cosine], abs=1e-7)


@pytest.fixture(scope="module")
def stopped_run(folders, tmp_path_factory):
    """Has checkpoints at steps 6, 8 and 9 of 12."""
    model_dir = tmp_path_factory.mktemp("stopped")
    runs.interrupted(9, folders, model_dir, EVERY_STEP | {"Run.checkpoint_every_steps": 4})
    assert runs.checkpoint_steps(model_dir) == [6, 8, 9]
    return model_dir


@pytest.fixture
def run(stopped_run, tmp_path):
    return shutil.copytree(stopped_run, tmp_path / "run")


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".lock")
    found = {path: path.read_bytes() for path in files if path.parent.name != "data_index"}
    # A launch that got as far as the devices is billed.
    return found | {
        folder / "summary.json": runs.read_json(folder / "summary.json") | {"billed_seconds": 0}
    }


def test_falls_back_from_a_damaged_checkpoint(folders, run, tmp_path, caplog):
    expected = runs.train(folders, shutil.copytree(run, tmp_path / "sound"))
    (run / "checkpoints/ckpt-00000009.data-00000-of-00001").write_bytes(b"short")
    assert runs.train(folders, run)["weights_sha256"] == expected["weights_sha256"]
    assert "ckpt-00000009 is damaged" in caplog.text
    assert "Falling back to step 8" in caplog.text


@pytest.mark.parametrize("harm", ["damaged", "removed"])
def test_never_starts_again_silently(folders, run, harm):
    for path in (run / "checkpoints").glob("*.index" if harm == "damaged" else "*"):
        path.write_bytes(b"x") if harm == "damaged" else path.unlink()
    before = contents(run)
    with pytest.raises(UsageError, match="another --model_dir"):
        runs.train(folders, run)
    assert contents(run) == before


def test_refuses_another_recipe_model_or_data_set(folders, run, tmp_path):
    before = contents(run)
    with pytest.raises(UsageError) as refusal:
        runs.train(folders, run, {"Recipe.momentum": 0.5, "Input.image_size": 20}, "perceptron")
    for difference in ("momentum: was 0.9, now 0.5", "image_size: was 16, now 20", "perceptron"):
        assert difference in str(refusal.value)
    same_names_other_pictures = shutil.copytree(folders, tmp_path / "other")
    for number, path in enumerate(same_names_other_pictures.rglob("*.jpg")):
        path.write_bytes(data.solid((number, 2, 3)))
    with pytest.raises(UsageError, match="data set fingerprint.*\n.*--allow_changes"):
        runs.train(same_names_other_pictures, run)
    with pytest.raises(UsageError, match="does not match the model: .*conv/kernel"):
        runs.train(folders, run, {"Run.allow_changes": True, "tiny.width": 5})
    assert contents(run) == before


def test_allowed_changes_keep_the_epoch(folders, run, tmp_path):
    moved = shutil.copytree(folders, tmp_path / "moved")
    changes = {"Recipe.batch_size": 4, "Recipe.epochs": 3}
    result = runs.train(moved, run, changes | {"Run.allow_changes": True})
    assert [(e["epoch"], e["step"]) for e in runs.history(run)] == [(1, 6), (2, 15), (3, 27)]
    # The changed recipe is now the run's own, wherever the data lies, and the run is finished.
    assert runs.train(folders, run, changes) == result


def test_another_optimizer_does_not_coast_on_the_last_ones_momentum(folders, run):
    before = runs.tensors(run)
    assert before["momentum/conv/kernel"].any()
    idle = {"Recipe.optimizer": "lars", "Recipe.learning_rate": 0, "Run.allow_changes": True}
    assert runs.train(folders, run, idle)["step"] == 12
    after = runs.tensors(run)
    np.testing.assert_array_equal(after["model/conv/kernel"], before["model/conv/kernel"])


def test_keeps_the_last_few_and_the_best_and_saves_by_time(folders, tmp_path):
    settings = {"Recipe.epochs": 4, "Run.checkpoint_every_minutes": 1e-9, "Run.keep_checkpoints": 2}
    # It learns nothing, so no epoch beats the first.
    settings |= {"Recipe.learning_rate": 0}
    result = runs.train(folders, tmp_path, EVERY_STEP | settings, "perceptron")
    assert result["best_step"] == (best := 6)
    assert runs.checkpoint_steps(tmp_path) == [best, 23, 24]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3 * 3 + 1
    config = trainer.load_config([], [f"Run.model_dir = '{tmp_path}'", "Run.checkpoint = 'best'"])
    assert trainer.evaluate(config)["step"] == best


def test_divergence_ends_the_run_and_spoils_no_checkpoint(folders, tmp_path):
    settings = {"Recipe.learning_rate": 1e20, "Run.checkpoint_every_steps": 1}
    with pytest.raises(TrainerError, match=r"not finite at step \d.*learning rate"):
        runs.train(folders, tmp_path, settings)
    assert runs.read_json(tmp_path / "summary.json")["status"] == "failed"
    assert len(runs.checkpoint_steps(tmp_path)) > 1
    for step in runs.checkpoint_steps(tmp_path):
        assert all(np.isfinite(value).all() for value in runs.tensors(tmp_path, step).values())


def test_unwritable_logs_cost_no_checkpoint(folders, tmp_path, caplog):
    data.write(tmp_path / "tensorboard/train", b"a file in the way")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EventLog, "rewind", lambda *_: None)
        assert runs.train(folders, tmp_path)["status"] == "completed"
    assert caplog.text.count("Cannot write TensorBoard logs") == 1
