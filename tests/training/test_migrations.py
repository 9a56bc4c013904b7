"""Stored runs open, and keep the settings and the reading of their data that they began with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests.support import data, photos, runs
from trainer.errors import UsageError

HALF_FINISHED = Path(__file__).parent / "half_finished_runs.tar.xz"
"""Each has its data, and what the release that began it got when it went on."""


@pytest.fixture
def begun(request, tmp_path):
    shutil.unpack_archive(HALF_FINISHED, tmp_path)
    for name in ("run.json", "operative_config.gin"):
        path = tmp_path / request.param / "run" / name
        path.write_text(path.read_text().replace("/stored/", f"{tmp_path}/"))
    return tmp_path / request.param, runs.read_json(tmp_path / request.param / "expected.json")


@pytest.mark.parametrize(
    "begun",
    [
        *("a holdout by name", "an unread class list"),  # From d268454.
        *("masks and a table", "sorted shards"),  # From 3f08b6c.
        *("patients", "patients in test", "two groups", "smaller copies", "untagged pictures"),
        *("a photograph named like a mask", "masks of the same stem"),
        *("names like numbers", "a flag titled fold"),
    ],
    indirect=True,
)
def test_a_run_goes_on_with_its_labels_split_and_order_whatever_todays_rules_say(begun):
    folder, expected = begun
    root, run = folder / "data", folder / "run"
    assert runs.train(root, run, expected["bindings"])["eval_images"] == expected["eval_images"]
    bias = runs.tensors(run)["model/fc/bias"][:8]
    np.testing.assert_allclose(bias, expected["fc_bias"], rtol=1e-3, atol=1e-6)
    assert runs.read_json(run / "pictures.json")["format_version"] == 2
    assert runs.history(run)[-1]["validation"]["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    scored = trainer.evaluate(trainer.load_config([], {"Run.model_dir": run}))
    if folder.name == "smaller copies":  # That release held out copies of training pictures.
        assert "look like copies" in scored["caveats"][-1]
    else:
        assert scored["loss"] == pytest.approx(expected["loss"], rel=1e-3)


@pytest.mark.parametrize("begun", ["patients"], indirect=True)
def test_a_column_of_splits_that_its_release_passed_over_changes_no_stored_run(begun):
    folder, expected = begun
    [table] = (folder / "data").rglob("*.csv")
    header, *rows = table.read_text().splitlines()
    marked = (f"{row},{int(number % 3 == 0)}" for number, row in enumerate(rows))
    table.write_text("\n".join([f"{header},is_test", *marked]))
    runs.train(folder / "data", folder / "run", expected["bindings"])
    bias = runs.tensors(folder / "run")["model/fc/bias"][:8]
    np.testing.assert_allclose(bias, expected["fc_bias"], rtol=1e-3, atol=1e-6)


def grown(folder):
    root = shutil.move(folder / "data", folder / "moved")
    for number in range(100, 124):
        data.write(root / ("dent", "rust")[number % 2] / f"{number}.jpg", photos.jpeg(number))
    return root


@pytest.mark.parametrize("begun", ["a holdout by name"], indirect=True)
def test_a_run_that_recorded_no_pictures_is_not_scored_on_data_that_has_moved_and_grown(begun):
    folder, expected = begun
    config = runs.config(root := grown(folder), folder / "run", expected["bindings"])
    with pytest.raises(UsageError, match="cannot tell which it has trained on. Put that data back"):
        trainer.evaluate(config)
    shutil.copytree(root, folder / "data", ignore=shutil.ignore_patterns("1??.jpg"))
    assert trainer.evaluate(runs.config(None, folder / "run"))["eval_images"] == 6
    shutil.rmtree(folder / "data")
    assert trainer.evaluate(config)["eval_images"] == 6


@pytest.mark.parametrize("begun", ["untagged pictures"], indirect=True)
def test_stored_digests_of_bytes_still_exclude_what_was_trained_on(begun):
    folder, _ = begun
    shutil.rmtree((root := grown(folder)) / "no_label")
    scored = trainer.evaluate(runs.config(root, folder / "run"))
    assert (scored["eval_images"], scored["trained_images_left_out"]) == (6 + 24, 18)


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
