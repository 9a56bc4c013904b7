"""Several labels to a picture: the loss, the scores, and every command that meets such a run."""

import csv
import json
import shutil

import keras  # noqa: TID251
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import expit, rel_entr
from sklearn import metrics

import trainer
from tests.support import patches, runs
from tests.support.runtimes import EACH_RUNTIME, run_exported
from trainer.cli.main import main
from trainer.errors import UsageError
from trainer.pipeline.on_device import Augmented
from trainer.runs.teacher import find_teacher
from trainer.runtime.cluster import read_cluster
from trainer.runtime.devices import Devices
from trainer.training.distillation import create_objective
from trainer.trust.scores import of_labels

NAMES = list(patches.COLOURS)
SETTINGS = {
    "Input.image_size": patches.SIDE,
    "Input.eval_transform": "whole",
    "Input.crop_area": (0.9, 1.0),
    "Input.mixup_alpha": 0.1,
    "Recipe.optimizer": "adamw",
    "Recipe.learning_rate": 0.05,
    "Recipe.scale_learning_rate": False,
    "Recipe.epochs": 6,
    "Recipe.class_weights": "balanced",
}
SEVERAL = SETTINGS | {"Input.multi_label": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("patches")
    return root, patches.labelled_set(root)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    runs.train(data[0], folder, SEVERAL | {"Run.log_images": True}, "spotting")
    return folder


def using(run, **settings):
    own = {key.replace("__", "."): value for key, value in settings.items()}
    return trainer.load_config([], {"Run.model_dir": run} | own)


def check_against_scikit_learn(scores, probabilities, truth):
    present = truth.any(0)
    columns = metrics.precision_recall_fscore_support(truth, probabilities > 0.5, zero_division=0)
    for key, column in zip(("precision", "recall", "f1", "images"), columns, strict=True):
        assert [own[key] or 0 for own in scores["per_label"].values()] == pytest.approx(column)
    expected = metrics.average_precision_score(truth[:, present], probabilities[:, present])
    assert scores["mean_average_precision"] == pytest.approx(expected)
    assert scores["mean_f1"] == pytest.approx(columns[2][present].mean())


def test_scores_are_scikit_learns_with_ties_and_an_absent_label():
    random = np.random.default_rng(0)
    truth = random.random((200, 5)) < [0.5, 0.1, 0.02, 0, 0.3]
    logits = np.round(random.normal(size=truth.shape) + truth - [0, 0, 0, 0, 9])
    scores = of_labels(logits.astype(np.float32), truth, "abcde").to_json()
    check_against_scikit_learn(scores, expit(logits), truth)
    assert scores["loss"] == pytest.approx(metrics.log_loss(truth.ravel(), expit(logits).ravel()))
    assert scores["per_label"]["d"]["recall"] is scores["per_label"]["e"]["precision"] is None


LOGITS = np.random.default_rng(1).normal(0, 2, (4, 3)).astype(np.float32)
PIXELS = np.random.default_rng(2).uniform(0, 255, (4, patches.SIDE, patches.SIDE, 3)).astype("f")


def losses(config, teacher=None, weights=()):
    """Of three images, the first two of which are mixed, and a row of padding."""
    batch = Augmented(*map(tf.constant, (PIXELS, [2, 0, 1, -1], [0, 2, -1, 1], [0.25, 0.5, 0, 0])))
    devices = Devices.from_config(config, read_cluster())
    objective = create_objective(config, devices, teacher, weights, [[], [1], [0, 2]])
    return objective(lambda _: tf.constant(LOGITS), batch).per_image.numpy()


def test_the_loss_is_binary_cross_entropy_of_the_mixed_and_smoothed_sets():
    config = trainer.load_config([], {"Recipe.label_smoothing": 0.2})
    targets = np.array([[0.75, 0, 0.75], [0.5, 0, 0.5], [0, 1, 0]]) * 0.8 + 0.1
    p = expit(LOGITS[:3])
    each = -targets * np.log(p) * [1, 5, 1] - (1 - targets) * np.log(1 - p)
    np.testing.assert_allclose(losses(config, weights=(1, 5, 1)), [*each.mean(1), 0], rtol=1e-5)
    summed = config.updated({"Recipe.loss": "summed_binary_cross_entropy"})
    np.testing.assert_allclose(losses(summed, weights=(1, 5, 1)), [*each.sum(1), 0], rtol=1e-5)


def test_a_teacher_teaches_each_label_on_its_own(run):
    settings = {"Recipe.teacher": run, "Recipe.teacher_weight": 1, "Recipe.teacher_temperature": 2}
    config = trainer.load_config([], settings)
    images = (PIXELS / 255 - config.input.mean) / config.input.std
    wanted, found = expit(trainer.load_model(using(run))(images) / 2), expit(LOGITS / 2)
    expected = 4 * (rel_entr(wanted, found) + rel_entr(1 - wanted, 1 - found)).mean(1)
    teacher = find_teacher(config).for_classes(NAMES, False)
    np.testing.assert_allclose(losses(config, teacher), [*expected[:3], 0], rtol=1e-3)


def test_it_learns_and_every_command_gives_the_same_probabilities(run, data, tmp_path):
    (root, labels), summary = data, runs.read_json(run / "summary.json")
    assert summary["best_mean_average_precision"] > 0.95
    assert (summary["best_by"], summary["top_1"]) == ("mean_average_precision", None)
    assert len(runs.curves(run, "validation")["by_epoch/mean_average_precision"]) == 6

    guesses = trainer.predict(using(run), [root / file for file in labels])["predictions"]
    found = np.array(
        [
            [{g["class"]: g["probability"] for g in one["top"]}[name] for name in NAMES]
            for one in guesses
        ]
    )
    truth = np.array([[name in own for name in NAMES] for own in labels.values()])
    check_against_scikit_learn(summary, found, truth)
    assert [sorted(one["labels"]) for one in guesses] == [
        [*np.array(NAMES)[p > 0.5]] for p in found
    ]

    files = {"per_class": "labels.csv", "predictions": "each.csv", "mistakes": "wrong.png"}
    bound = {f"Run__{kind}_file": tmp_path / name for kind, name in files.items()}
    scores = trainer.evaluate(using(run, Runtime__num_devices=3, Recipe__batch_size=6, **bound))
    check_against_scikit_learn(scores, found, truth)
    _, *rows = csv.reader((tmp_path / "each.csv").open())
    assert {row[0]: json.loads(row[1]) for row in rows} == labels
    np.testing.assert_allclose(np.array([row[3:] for row in rows], float), found, atol=1e-4)
    per_label = list(csv.DictReader((tmp_path / "labels.csv").open()))
    assert [row["class"] for row in per_label] == ["'=red", "blue", "green"]
    assert [float(row["f1"]) for row in per_label] == [
        s["f1"] for s in scores["per_label"].values()
    ]

    exported = trainer.export(using(run), tmp_path / "out", ["savedmodel", "keras"])
    serve = tf.saved_model.load(exported["saved_model"]).signatures["serving_default"]
    served = serve(tf.constant([(root / file).read_bytes() for file in labels]))
    np.testing.assert_allclose(served["probabilities"], found, atol=1e-4)
    np.testing.assert_allclose(served["scores"], -np.sort(-found), atol=1e-4)
    pixels = np.array([Image.open(root / file) for file in labels], np.float32)
    np.testing.assert_allclose(keras.saving.load_model(exported["keras"])(pixels), found, atol=1e-4)
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"mAP {summary['mean_average_precision']:.0%} (" in card


@EACH_RUNTIME
def test_float32_and_int8_files_give_independent_probabilities(run, data, tmp_path, kind):
    root, labels = data
    pixels = np.array([Image.open(root / file) for file in labels], np.float32)
    truth = np.array([[name in own for name in NAMES] for own in labels.values()])
    options = using(run).input
    expected = expit(trainer.load_model(using(run))((pixels / 255 - options.mean) / options.std))
    result = trainer.export(using(run), tmp_path / "out", kind, int8=True)
    found = run_exported(result[kind], pixels)["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    int8 = result["int8"][kind]
    outputs = run_exported(int8["file"], pixels)
    np.testing.assert_allclose(outputs["probabilities"], expit(outputs["logits"]), atol=0.01)
    score = metrics.average_precision_score(truth, outputs["logits"])
    assert (int8["measure"], int8["score"]) == ("mean_average_precision", pytest.approx(score))


def test_each_label_gets_a_column_and_a_map_of_its_own(run, tmp_path, capsys):
    corners, file = {"=red": (0, 24), "green": (16, 8)}, tmp_path / "two.png"
    file.write_bytes(patches.picture(np.random.default_rng(0), corners))
    config = using(run, Run__csv_file=tmp_path / "p.csv", Run__heat_maps_dir=tmp_path / "maps")
    [found] = trainer.predict(config, file, top=1)["predictions"]
    assert set(found["heat_maps"]) == {guess["class"] for guess in found["top"]} == set(corners)
    for name, corner in corners.items():
        assert patches.holds(corner, patches.hottest(found["heat_maps"][name], file))
    [row] = csv.DictReader((tmp_path / "p.csv").open())
    assert json.loads(row["predicted"]) == ["=red", "green"]
    assert [float(row[f"probability of {name}"]) > 0.5 for name in NAMES] == [True, False, True]
    assert main(["predict", "--model_dir", str(run), str(file)]) == 0
    answers = [line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:]]
    assert sorted(answers) == [["no", "blue"], ["yes", "=red"], ["yes", "green"]]


def test_data_with_fewer_labels_is_scored_by_name(run, data, tmp_path):
    root, labels = data
    kept = {file: own for file, own in labels.items() if len(own) == 1 and own != NAMES[:1]}
    for file, [name] in kept.items():
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copy(root / file, tmp_path / name)
    scores = trainer.evaluate(using(run, Input__data_dir=tmp_path))
    counts = [sum(own == [name] for own in kept.values()) for name in NAMES]
    assert [own["images"] for own in scores["per_label"].values()] == counts
    assert counts[0] == 0 and scores["mean_average_precision"] > 0.95


@pytest.mark.slow
def test_prepared_pixels_train_without_the_setting_and_resume_to_the_same_bits(
    data, tmp_path, caplog
):
    prepared, settings = tmp_path / "prepared", SETTINGS | {"Recipe.epochs": 2}
    trainer.prepare(data[0], prepared, runs.config(data[0], None, SEVERAL), decoded=True)
    whole = runs.train(prepared, tmp_path / "whole", settings, "spotting")
    runs.interrupted(
        9, prepared, tmp_path / "cut", settings | {"Runtime.steps_per_loop": 1}, "spotting"
    )
    resumed = runs.train(prepared, tmp_path / "cut", settings, "spotting")
    assert list(whole["per_label"]) == NAMES and "keeps the settings" not in caplog.text
    for key in ("weights_sha256", "per_label"):
        assert resumed[key] == whole[key]
    with pytest.raises(UsageError, match="has several labels to a picture. Set Input.multi_label"):
        runs.train(prepared, tmp_path / "other", settings | {"Input.multi_label": False})


@pytest.mark.slow
def test_two_workers_train_and_score_as_two_devices_do(data, tmp_path, processes):
    settings = SEVERAL | {"Recipe.epochs": 2}
    bindings = runs.bindings(data[0], tmp_path / "workers", settings, "spotting")
    found, _ = (worker.result() for worker in processes.workers(bindings, bindings))
    alone = runs.train(data[0], tmp_path / "one", settings | {"Runtime.num_devices": 2}, "spotting")
    assert found["eval_images"] == len(data[1])
    for name in NAMES:
        assert found["per_label"][name] == pytest.approx(alone["per_label"][name])


@pytest.mark.slow
def test_exported_weights_remember_that_their_labels_are_independent(data, tmp_path):
    resnet = {"Model.name": "resnet18", "Recipe.epochs": 0.25, "Recipe.learning_rate": 1e-3}
    runs.train(data[0], tmp_path / "run", SEVERAL | resnet, None)
    trainer.export(using(tmp_path / "run"), tmp_path / "out", "safetensors")
    file, weights = data[0] / "img/000.png", {"Model.weights": tmp_path / "out"}
    [found] = trainer.predict(trainer.load_config([], weights), file)["predictions"]
    assert [found] == trainer.predict(using(tmp_path / "run"), file)["predictions"]
    assert "labels" in found and abs(sum(one["probability"] for one in found["top"]) - 1) > 0.01


def test_the_terminal_and_the_report_give_map(run, tmp_path, capsys):
    summary = runs.read_json(run / "summary.json")
    low, high = summary["mean_average_precision_interval"]
    score = f"{summary['mean_average_precision']:.0%} ({100 * low:.0f}–{high:.0%})"
    assert main(["train", "--model_dir", str(run)]) == 0
    printed = capsys.readouterr().out
    assert f"mAP {score}" in printed and "Precision" in printed and "op-1" not in printed
    assert main(["report", str(run), "--output", str(tmp_path)]) == 0
    assert f"ended at {score} mAP" in capsys.readouterr().out
    assert "op-1" not in (tmp_path / "report.md").read_text()


def test_what_needs_competing_classes_is_refused(run, data, folders, tmp_path):
    for message, settings in {
        "--confusion is for classes that compete": {"Run__confusion_file": tmp_path / "c.csv"},
        "--subset_outputs is for classes that compete": {"Run__subset_outputs": True},
        "trained with Input.multi_label = True": {"Input__multi_label": False},
    }.items():
        with pytest.raises(UsageError, match=message):
            trainer.evaluate(using(run, **settings))
    for message, (source, settings) in {
        "'top_1' is not measured with several": (data[0], SEVERAL | {"Run.best_by": "top_1"}),
        "'mean_f1' is not measured with one": (folders, {"Run.best_by": "mean_f1"}),
        "teacher was not trained with one label": (folders, {"Recipe.teacher": str(run)}),
    }.items():
        with pytest.raises(UsageError, match=message):
            trainer.train(runs.config(source, None, settings), dry_run=True)
