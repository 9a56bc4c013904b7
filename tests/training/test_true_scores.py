"""A score is of unseen pictures, and of the very weights and settings that it is given for."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests.support import data, runs
from tests.training.test_resume import EVERY_STEP
from trainer.cli.main import main
from trainer.errors import UsageError

HOLDOUT = {"Input.holdout_fraction": 0.25}
LONGER = {"Recipe.epochs": 3, "Run.allow_changes": True}


def of(run, settings=None):
    return trainer.load_config([], {"Run.model_dir": run} | (settings or {}))


def scored(run, root, table):
    """The result of `evaluate`, and the contents of the files that it scored."""
    result = trainer.evaluate(of(run, {"Input.data_dir": root, "Run.predictions_file": table}))
    with table.open() as file:
        return result, {Path(root, row["file"]).read_bytes() for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """A run with a holdout, its data, its summary and the pictures that it held out."""
    folder = tmp_path_factory.mktemp("held")
    root = data.write_folders(folder / "data", {"": data.pictures(48, 0)})
    summary = runs.train(root, folder / "run", HOLDOUT)
    return folder / "run", root, summary, scored(folder / "run", root, folder / "own.csv")[1]


def test_a_copy_of_the_data_is_scored_on_what_was_held_out(held, tmp_path, capsys):
    run, root, summary, own = held
    copy = shutil.copytree(root, tmp_path / "copy")
    for number, path in enumerate(sorted(copy.glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"renamed {number}.jpg"))
    result, pictures = scored(run, copy, tmp_path / "copy.csv")
    assert (len(own), pictures) == (12, own)
    assert (result["top_1"], result["trained_images_left_out"]) == (summary["top_1"], 36)

    words = ["evaluate", f"--model_dir={run}", f"--data_dir={copy}"]
    assert main(words) == 0
    assert "leaves out 36 of the 48 images" in capsys.readouterr().out
    everything = {"Input.data_dir": copy, "Run.score_training_images": True}
    assert trainer.evaluate(of(run, everything))["eval_images"] == 48
    for path in copy.glob("*/*"):
        if path.read_bytes() in own:
            path.unlink()
    assert main(words) == 2
    assert "has trained on all 36 validation pictures" in capsys.readouterr().err


def test_new_pictures_and_class_names_move_no_picture_across(held, tmp_path):
    run, _, _, own = held
    old, new = list(data.pictures(48, 0)), list(data.pictures(48, 5))
    grown = data.write_folders(tmp_path / "grown", {"": new + old}, ["x", "y", "z"])
    trained = {content for content, _ in old} - own
    run = shutil.copytree(run, tmp_path / "run")
    runs.train(grown, run, HOLDOUT | LONGER)
    _, pictures = scored(run, grown, tmp_path / "grown.csv")
    assert len(pictures) == 24 and own < pictures and not pictures & trained


def test_a_run_without_its_record_is_not_scored(held, tmp_path):
    run = shutil.copytree(held[0], tmp_path / "run", ignore=shutil.ignore_patterns("pictures.json"))
    with pytest.raises(UsageError, match="pictures.json is missing"):
        trainer.evaluate(of(run))


def test_the_card_says_what_was_left_out_and_names_no_file(tmp_path):
    root = data.class_folders(tmp_path / "data", 24, 9)
    shutil.copy(min(root.glob("val/red/*")), root / "train/red/private.jpg")
    summary = runs.train(root, tmp_path / "run", {"Recipe.epochs": 1})
    assert "private.jpg" in " ".join(summary["notes"])
    card = Path(trainer.export(of(tmp_path / "run"), tmp_path / "out")["model_card"]).read_text()
    assert "on 24 images" in card and "copies of validation images" in card
    assert "private" not in card


def test_a_checkpoint_keeps_its_preprocessing_and_its_lack_of_an_average(held, tmp_path):
    run, root, first, _ = held
    run = shutil.copytree(run, tmp_path / "run")
    # With these, no later epoch is as good, so the best checkpoint stays an earlier one.
    changes = {"Input.mean": (1, 0, 1), "Recipe.ema_decay": 0.9, "Recipe.learning_rate": 500}
    last = runs.train(root, run, HOLDOUT | LONGER | changes)
    assert last["best_step"] == first["best_step"]
    epochs = {epoch["step"]: epoch["validation"] for epoch in runs.history(run)}
    for which, step in (("best", first["best_step"]), ("latest", last["step"])):
        result = trainer.evaluate(of(run, {"Run.checkpoint": which}))
        assert result["loss"] == pytest.approx(epochs[step]["loss"], rel=1e-5)
        assert (result["step"], bool(result["evaluation"])) == (step, which == "latest")
    trainer.export(of(run, {"Run.checkpoint": "best"}), tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "subtracts (0.485, 0.456, 0.406)" in card and f"top-1 {first['best_top_1']:.0%}" in card


def test_the_card_gives_the_score_of_what_was_written(folders, tmp_path):
    # So early in training the average scores otherwise.
    settings = {
        "Recipe.ema_decay": 0.99,
        "Recipe.epochs": 1,
        "Recipe.learning_rate": 10,
        "Recipe.schedule": "constant",
    }
    summary = runs.train(folders, run := tmp_path / "run", settings, "perceptron")
    assert f"{summary['top_1']:.0%}" != f"{summary['plain_top_1']:.0%}"
    for name, bound, words in (
        ("plain", {"Recipe.ema_decay": 0}, f"top-1 {summary['plain_top_1']:.0%}"),
        ("other", {"Input.mean": (0, 0, 0)}, "has another Input.mean than it was evaluated with"),
    ):
        trainer.export(of(run, {"Run.checkpoint": "best"} | bound), tmp_path / name)
        card = (tmp_path / name / "README.md").read_text()
        assert words in card and f"top-1 {summary['top_1']:.0%}" not in card


def test_a_change_that_is_killed_before_its_first_checkpoint_resumes(held, tmp_path):
    run, root, first, _ = held
    whole, killed = (shutil.copytree(run, tmp_path / name) for name in ("whole", "killed"))
    changes = HOLDOUT | LONGER | EVERY_STEP | {"Recipe.ema_decay": 0.9}
    runs.crashed(first["step"] + 1, root, killed, changes)
    assert trainer.evaluate(of(killed))["top_1"] == first["top_1"]
    expected = runs.train(root, whole, changes)["weights_sha256"]
    assert trainer.train(of(killed))["weights_sha256"] == expected


def test_a_lengthened_run_warms_up_again(held, tmp_path):
    run, root, first, _ = held
    run, longer = shutil.copytree(run, tmp_path / "run"), {"Recipe.epochs": 6}
    runs.interrupted(first["step"] + 2, root, run, HOLDOUT | LONGER | EVERY_STEP | longer)
    trainer.train(of(run))
    rates = np.array([rate for _, rate in runs.curves(run, "train")["optimizer/learning_rate"]])
    rates = rates[-17:]  # The last of the first eight steps, and the sixteen that were added.
    # The rate is 0.1 at its peak, and the warm-up took two steps.
    cosine = 0.05 * (1 + np.cos(np.pi * (np.arange(7, 24) - 2) / 22))
    assert rates[0] < 0.01 and np.diff(rates).max() < cosine[0] / 3
    np.testing.assert_allclose(rates[5:], cosine[5:], rtol=1e-4)


def test_a_checkpoint_without_settings_is_given_the_runs_before_they_change(held, tmp_path):
    run, root, first, _ = held
    run = shutil.copytree(run, tmp_path / "run")
    runs.edit_checkpoints(run, lambda own: (own.pop("trained_as"), own.pop("best_step")))
    before = trainer.evaluate(of(run, {"Run.checkpoint": "best"}))
    runs.train(root, run, HOLDOUT | LONGER | {"Input.mean": (1, 0, 1), "Recipe.learning_rate": 500})
    assert trainer.evaluate(of(run, {"Run.checkpoint": "best"})) == before
    assert before["top_1"] == first["best_top_1"]
