"""Stored runs open, and keep the settings and the reading of their data that they began with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests.support import data, kinds, runs
from trainer.config.sections import AS_STORED
from trainer.errors import UsageError


def as_the_last_release_wrote_it(run):
    description = runs.read_json(run / "run.json")
    for key in ("transparency", "sample_range", "shrink_to", "ignore_files"):
        del description["settings"][f"Input.{key}"]
    for key in ("reading_version", "test_images"):
        del description["data"][key]
    for key in ("Model.batch_norm_statistics", "Input.group_column", "Run.best_by"):
        del description["settings"][key]
    del description["sources"]
    (run / "run.json").write_text(json.dumps(description))
    (run / "pictures.json").unlink()
    runs.edit_checkpoints(run, lambda own: (own.pop("trained_as"), own.pop("best_step")))


def test_pixels_masks_and_folders_stay_as_they_were(tmp_path):
    root = data.class_folders(tmp_path / "data", train=21, validation=6)
    for name in ("turned 6.jpg", "alpha.png", "16-bit grey.png"):
        data.write(root / "train/blue" / name, kinds.KINDS[name][0])
    first = min((root / "train/red").iterdir())
    data.write(first.with_name(f"{first.stem}_mask.png"), kinds.KINDS["plain.png"][0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.datasets.formats.loose_files.masks_among", lambda *_: set())
        whole = runs.train(root, tmp_path / "whole", AS_STORED)
        config = runs.config(root, tmp_path / "run", AS_STORED)
        trainer.train(config, callbacks=[runs.StopAfterAnEpoch()])
    as_the_last_release_wrote_it(tmp_path / "run")
    # That release passed this table over, and today's refuses it.
    rows = (
        f"{path.parent.name}/{path.name},{'ab'[n % 2]}" for n, path in enumerate(root.glob("*/*/*"))
    )
    (root / "defects.csv").write_text("\n".join(["file,label", *rows]))

    scored = trainer.evaluate(trainer.load_config([], {"Run.model_dir": tmp_path / "run"}))
    assert (scored["eval_images"], scored["classes"]) == (6, 3)
    assert runs.train(root, tmp_path / "run")["weights_sha256"] == whole["weights_sha256"]
    with pytest.raises(UsageError, match="defects.csv"):
        runs.train(root, tmp_path / "new")


def test_a_run_on_guessed_names_and_sorted_shards_goes_on(tmp_path):
    root, run, numbers = tmp_path / "data", tmp_path / "run", [0, 65, 970]
    for split, seed in (("train", 0), ("validation", 1)):
        samples = [(x, numbers[n]) for x, n in sorted(data.pictures(24, seed), key=lambda s: s[1])]
        data.write_shards(root, split, samples, [24], classes=None)
    # These give the classes that the last release guessed.
    stated = {"Input.class_list": "imagenet", "Input.label_base": 1}
    trainer.train(runs.config(root, run, stated), callbacks=[runs.StopAfterAnEpoch()])
    as_the_last_release_wrote_it(run)
    description, small = runs.read_json(run / "run.json"), {"Input.shuffle_buffer": 16}
    description["settings"] |= dict.fromkeys(stated) | small
    (run / "run.json").write_text(json.dumps(description))

    assert runs.train(root, run, small)["step"] == 6
    classes = runs.read_json(run / "run.json")["data"]["classes"]
    assert classes == ["n01440764", "n01751748", "n09193705"]
    assert trainer.evaluate(trainer.load_config([], {"Run.model_dir": run}))["eval_images"] == 24
    with pytest.raises(UsageError, match="class order"):
        runs.train(root, tmp_path / "new", small)


def test_a_stored_run_of_format_1_opens(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored_run_v1", tmp_path / "stored")
    expected = runs.read_json(stored / "expected.json")
    config = runs.config(stored / "data", stored / "run")
    scored = trainer.evaluate(config)
    assert (scored["step"], scored["loss"]) == (3, pytest.approx(expected["loss"], rel=1e-4))
    assert trainer.train(config)["status"] == "completed"
    kernel = runs.tensors(stored / "run")["model/fc/kernel"]
    np.testing.assert_allclose(kernel, expected["final_fc_kernel"], atol=1e-4)
    assert [epoch["step"] for epoch in runs.history(stored / "run")] == [2, 4]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Pictures, decoded data and three half-finished runs, as release 3f08b6c wrote them."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "stored_runs_3f08b6c.tar.xz", folder)
    return folder


@pytest.mark.parametrize("name", ["on_decoded", "with_holdout", "fine_tuning"])
def test_runs_of_the_last_release_score_and_finish_as_they_would_have(stored, name):
    case = runs.read_json(stored / "expected.json")[name]
    places = {"Input.data_dir": stored / case["data"], "Run.model_dir": stored / name}
    config = trainer.load_config(case["gin_files"], case["bindings"] | places)
    network = {"Model.name": "resnet18"} if name == "fine_tuning" else {}
    with pytest.raises(UsageError, match="holds a run with other settings"):
        trainer.train(
            trainer.load_config(["recipes/lars.gin"], network | case["bindings"] | places)
        )
    assert trainer.train(config)["status"] == "completed"
    kernel = runs.tensors(stored / name)["model/fc/kernel"]
    np.testing.assert_allclose(kernel[:8], case["final_fc_kernel"], rtol=1e-3, atol=1e-5)
    first, last = (epoch["validation"] for epoch in runs.history(stored / name))
    assert first["images"] == last["images"] == case["eval_images"]
    scored = trainer.evaluate(trainer.load_config([], {"Run.model_dir": stored / name} | places))
    assert scored["loss"] == pytest.approx(last["loss"], rel=1e-4)


@pytest.fixture(scope="module")
def finished(folders, tmp_path_factory):
    """A run of each shipped file, with its bindings."""
    small = {"Model.blur": False, "Input.start_image_size": None, "Input.eval_image_size": None}
    found = {}
    for file in ("recipes/fast.gin", "finetune.gin"):
        settings = small | {"Recipe.epochs": 0.2, "Recipe.learning_rate": 0.01}
        bindings = runs.bindings(folders, run := tmp_path_factory.mktemp("run"), settings)
        trainer.train(trainer.load_config([file], bindings))
        found[file] = run, bindings
    return found


@pytest.mark.parametrize("knows_its_files", [True, False])
@pytest.mark.parametrize(
    ("file", "earlier"),
    [
        ("recipes/fast.gin", {"Input.resize_method": "bilinear", "Recipe.decay_factor": 0.5}),
        (
            "finetune.gin",
            {"Recipe.optimizer": "sgd", "Recipe.weight_decay": 1e-4, "Recipe.head_rate_factor": 1}
            | {"Recipe.class_weights": None, "Recipe.scale_learning_rate": True}
            | {"Input.eval_transform": "resize_first", "Input.antialias": False}
            | {"Input.crop_area": [0.35, 1.0], "Model.weights": None},
        ),
    ],
)
def test_stored_settings_beat_shipped_files_and_defaults(
    finished, tmp_path, file, earlier, knows_its_files
):
    original, bindings = finished[file]
    run = shutil.copytree(original, tmp_path / "run")
    description = runs.read_json(run / "run.json")
    description["settings"] |= earlier
    description["sources"] = description["sources"] if knows_its_files else None
    (run / "run.json").write_text(json.dumps(description))
    today = trainer.load_config([file], [*bindings, f"Run.model_dir = '{run}'"])
    assert trainer.train(today) == runs.read_json(run / "summary.json")

    key = next(iter(earlier))
    other_file = trainer.load_config(
        ["recipes/cosine.gin"], [*bindings, f"Run.model_dir = '{run}'"]
    )
    for changed in (today.updated({key: today.settings()[key]}), other_file):
        with pytest.raises(UsageError, match="holds a run with other settings"):
            trainer.train(changed)


def test_a_binding_that_is_dropped_is_a_change(finished):
    _, bindings = finished["finetune.gin"]
    dropped = [binding for binding in bindings if "Recipe.epochs" not in binding]
    with pytest.raises(UsageError, match=r"Recipe.epochs: was 0.2, now 10"):
        trainer.train(trainer.load_config(["finetune.gin"], dropped))
