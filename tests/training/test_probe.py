"""A probe is an ordinary run, and a run on weights says how far to trust it."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from safetensors.numpy import save_file
from sklearn.metrics import f1_score

import trainer
from tests.support import data, kinds, photos, runs, torch_style
from tests.support.runtimes import EACH_RUNTIME, run_exported
from tests.training.test_true_scores import of
from trainer.cli.main import main
from trainer.errors import UsageError
from trainer.training import features

WRONG = "train/red/wrong.jpg"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(torch_style.state_dict(), path)
    return str(path)


def config(weights, root, run, settings=None, files=("probe.gin",)):
    named = {"Model.weights": weights, "Input.data_dir": root, "Run.model_dir": run}
    return trainer.load_config(files, named | {"Input.image_size": 24} | (settings or {}))


@pytest.fixture(scope="module")
def probed(weights, tmp_path_factory):
    """One blue picture lies among the red."""
    folder = tmp_path_factory.mktemp("probed")
    root = data.class_folders(folder / "data", 60, 30)
    data.write(root / WRONG, next(one for one, label in data.pictures(9, 7) if label == 0))
    return folder / "run", root, trainer.train(config(weights, root, folder / "run"))


def table(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def test_it_changes_only_the_head_and_scores_as_evaluate_does(probed):
    run, _, summary = probed
    assert (summary["status"], summary["step"], summary["epoch"]) == ("completed", 1, 0)
    stem = runs.tensors(run)["model/conv1/kernel"].transpose(3, 2, 0, 1)
    np.testing.assert_array_equal(stem, torch_style.state_dict()["conv1.weight"])
    scored = trainer.evaluate(run)
    assert (scored["top_1"], scored["top_1_interval"]) == (1, summary["top_1_interval"])
    assert scored["loss"] == pytest.approx(runs.history(run)[0]["validation"]["loss"], rel=1e-3)
    folds = summary["cross_validation"]
    assert folds["top_1_interval"][0] < folds["top_1"] == pytest.approx(60 / 61)
    assert trainer.train(of(run)) == summary


def test_the_wrong_label_comes_first_and_no_export_names_it(probed, tmp_path):
    run, root, summary = probed
    first, *others = table(run / "suspect_labels.csv")
    assert list(first.values())[:3] == [str(root / WRONG), "red", "blue"]
    assert (len(others), summary["suspect_labels"]) == (60, 1)
    assert Image.open(run / "suspect_labels.png").width > 1000

    trainer.export(run, out := tmp_path / "out", "safetensors")
    assert not any(b"wrong" in path.read_bytes()[:20_000] for path in out.iterdir())
    card = (out / "README.md").read_text()
    assert "top-1 100% (89–100%)" in card and "gave top-1 98% (91–100%)" in card
    assert main(["report", str(run), f"--output={tmp_path}/report"]) == 0
    page = (tmp_path / "report/report.html").read_text()
    assert 'alt="Reliability"' in page and "would label 1 training picture otherwise" in page
    assert 'alt="By epoch"' not in page


def test_only_new_pictures_take_a_pass(weights, probed, tmp_path, monkeypatch):
    root, passes = shutil.copytree(probed[1], tmp_path / "data"), []
    rows = features._FeaturePass.rows
    monkeypatch.setattr(
        features._FeaturePass,
        "rows",
        lambda own, *a: passes.append(own._split.images) or rows(own, *a),
    )
    private = {"Run.log_images": False, "Run.allow_changes": True}
    first = trainer.train(config(weights, root, run := tmp_path / "run", private))
    assert first["weights_sha256"] == probed[2]["weights_sha256"]
    shutil.move(root / WRONG, root / "train/blue")
    data.write(
        root / "train/red/new.jpg", next(x for x, label in data.pictures(9, 8) if label == 2)
    )
    assert trainer.train(config(weights, root, run, private))["suspect_labels"] == 0
    assert passes == [61, 30, 1] and not (run / "suspect_labels.png").exists()
    trainer.train(config(weights, root, run, private | {"Input.mean": (0.5, 0.5, 0.5)}))
    assert passes[3:] == [62, 30]


@pytest.fixture(scope="module")
def classifier(probed):
    return trainer.Classifier(probed[0])


def test_every_kind_of_input_gives_what_the_command_gives(probed, classifier, tmp_path):
    pixels = np.asarray(Image.open(probed[1] / WRONG))
    path = data.write(tmp_path / "a.png", data.encode(pixels, "PNG"))
    files = {"Run.embeddings_file": tmp_path / "e.npz", "Run.csv_file": tmp_path / "p.csv"}
    [expected] = trainer.predict(of(probed[0], files), path)["predictions"]
    assert expected["top"][0]["class"] == "blue" and classifier.predict(path) == [expected]
    assert table(tmp_path / "p.csv")[0]["unfamiliar"] == str(expected["unfamiliar"])
    turned = Image.open(io.BytesIO(kinds.turned(pixels, 6, "PNG")))
    given = [
        path.read_bytes(),
        Image.open(path),
        turned,
        pixels,
        np.stack([pixels] * 2),
        pixels / 1,
    ]
    embeddings = np.load(tmp_path / "e.npz")["embeddings"]
    np.testing.assert_allclose(classifier.embed(given), embeddings.repeat(7, 0), atol=1e-5)
    assert [one["file"] for one in classifier.predict(given)] == [None] * 7
    assert classifier._function.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.full((20, 20, 3), 0.5), "what is black and what is white"),
        (np.ones((20, 20, 3), int), "what is black and what is white"),
        (np.full((20, 20, 3), 4000, np.uint16), "what is black and what is white"),
        (np.zeros((3, 20, 20), np.uint8), r"shape \(3, 20, 20\) is not clearly"),
        (np.zeros((3, 20, 3), np.uint8), "is not clearly a picture"),
        (np.zeros((8, 3, 20, 20), np.uint8), "is not clearly a picture"),
        ([data.solid((1, 2, 3)), b"text"], "number 2 cannot be read"),
        (Image.open(io.BytesIO(photos.jpeg(0)[:900])), "cannot be read: image file is truncated"),
        (7, "int is no picture"),
    ],
)
def test_what_is_not_clearly_a_picture_is_refused(classifier, given, message):
    with pytest.raises(UsageError, match=message):
        classifier.predict(given)


@EACH_RUNTIME
def test_unfamiliar_pictures_are_marked_alike_everywhere(probed, classifier, tmp_path, kind):
    own = [content for content, _ in data.pictures(60, 11)]
    other = [data.encode(np.asarray(photos.photo(n).convert("L")) // 8) for n in range(20)]
    marks = [one["unfamiliar"] for one in classifier.predict(own + other)]
    assert sum(marks[:60]) <= 3 and all(marks[60:])

    exported = trainer.export(probed[0], tmp_path / "out", ["savedmodel", kind])
    serve = tf.saved_model.load(exported["saved_model"]).signatures["serving_default"]
    assert serve(image_bytes=tf.constant(own + other))["unfamiliar"].numpy().tolist() == marks
    pixels = np.float32([answer.pixels for answer in classifier.answers(own + other)])
    outputs = run_exported(exported[kind], pixels)
    assert list(outputs)[-1] == "unfamiliar" or kind == "tflite"
    assert outputs["unfamiliar"].tolist() == marks


@pytest.fixture(scope="module")
def tuned(weights, probed, tmp_path_factory):
    settings = {"Recipe.epochs": 1, "Run.keep_checkpoints": 9, "Recipe.batch_size": 15}
    run = tmp_path_factory.mktemp("tuned") / "run"
    return run, trainer.train(config(weights, probed[1], run, settings))


def test_fine_tuning_starts_from_the_fitted_head_and_ends_calibrated(
    weights, probed, tuned, tmp_path
):
    (run, summary), root = tuned, probed[1]
    start, fitted = runs.tensors(run, 0), runs.tensors(probed[0])
    np.testing.assert_allclose(start["model/fc/kernel"], fitted["model/fc/kernel"], atol=1e-2)
    assert (summary["cross_validation"], summary["suspect_labels"]) == (None, 1)

    trainer.evaluate(of(run, {"Run.predictions_file": tmp_path / "scored.csv"}))
    said = [one["top"][0]["probability"] for one in trainer.Classifier(run).predict(root / "val")]
    assert [float(row["probability"]) for row in table(tmp_path / "scored.csv")] == pytest.approx(
        said, abs=1e-4
    )
    assert np.mean(said) == pytest.approx(summary["top_1"], abs=0.12)
    with pytest.raises(UsageError, match="Give the probe another --model_dir"):
        trainer.train(config(weights, root, run, {"Run.allow_changes": True}))


def test_a_backbone_that_trained_on_the_pictures_judges_none_of_them(probed, tuned, tmp_path):
    trainer.export(tuned[0], exported := tmp_path / "exported", "safetensors")
    for seen in (tuned[0], exported):
        run = shutil.copytree(probed[0], tmp_path / f"of-{seen.name}")
        summary = trainer.train(config(str(seen), probed[1], run, {"Run.allow_changes": True}))
        assert (summary["cross_validation"], summary["suspect_labels"]) == (None, None)
        assert not list(run.glob("suspect*"))
        assert runs.read_json(run / "checkpoints/ckpt-00000001.trust.json")["scale"] != 1
    of_a_probe = trainer.train(config(str(probed[0]), probed[1], tmp_path / "again"))
    assert of_a_probe["cross_validation"]["top_1"] == probed[2]["cross_validation"]["top_1"]


def test_new_groups_are_fitted_anew_and_a_class_of_one_group_is_not_doubted(
    weights, probed, tmp_path
):
    def fit(group):
        files = sorted(probed[1].glob("*/*/*"))
        rows = [f"{f},{f.parent.name},{f.parts[-3]},{group(n, f)}" for n, f in enumerate(files)]
        listed = data.write(tmp_path / "d/all.csv", "\n".join([header, *rows]).encode())
        return trainer.train(config(weights, listed, tmp_path / "run"))

    header = "path,label,split,group_id"
    assert fit(lambda n, _: n)["cross_validation"]["images"] == 61
    summary = fit(lambda n, file: "one" if file.match("train/green/*") else n)
    assert (summary["cross_validation"]["images"], summary["suspect_labels"]) == (41, 1)


def test_a_checkpoint_without_its_calibration_says_so(tuned, tmp_path):
    run = shutil.copytree(tuned[0], tmp_path / "run", ignore=shutil.ignore_patterns("*.trust.*"))
    trainer.export(run, tmp_path / "out", "safetensors")
    assert "are not calibrated" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("setting", [{"Recipe.learning_rate": 1e-4}, {"Input.mixup_alpha": 0.2}])
def test_a_setting_of_the_steps_is_refused_for_a_probe(weights, probed, tmp_path, setting):
    with pytest.raises(UsageError, match="has no effect with Recipe.epochs = 0"):
        trainer.train(config(weights, probed[1], tmp_path / "run", setting), dry_run=True)


def test_a_probe_can_go_on_for_epochs_and_the_best_checkpoint_is_calibrated_too(
    weights, probed, tmp_path
):
    run = shutil.copytree(probed[0], tmp_path / "run", ignore=shutil.ignore_patterns("*.trust.*"))
    longer = {"Recipe.epochs": 1, "Run.allow_changes": True, "Recipe.batch_size": 15}
    ruinous = {"Recipe.optimizer": "adamw", "Recipe.learning_rate": 0.1}
    summary = trainer.train(config(weights, probed[1], run, longer | ruinous))
    assert (summary["step"], summary["epoch"], summary["cross_validation"]) == (5, 1, None)
    assert summary["best_step"] == 1 and (run / "checkpoints/ckpt-00000005.trust.json").exists()
    again, first = (
        runs.read_json(one / "checkpoints/ckpt-00000001.trust.json") for one in (run, probed[0])
    )
    assert again["least_cosine"] == pytest.approx(first["least_cosine"], abs=0.01)


@pytest.mark.parametrize("epochs", [0, 1])
def test_several_labels_get_thresholds_that_every_form_uses(weights, tmp_path, epochs):
    rows = ["file,tags"]
    for n, (content, label) in enumerate(data.pictures(120, 0)):
        pixels = np.array(Image.open(io.BytesIO(content)))
        pixels[: 9 * (n % 8 == 0)] = 255
        data.write(tmp_path / f"d/img/{n}.png", data.encode(pixels, "PNG"))
        rows.append(f"img/{n}.png,{data.CLASSES[label]}{';rare' * (n % 8 == 0)}")
    (tmp_path / "d/labels.csv").write_text("\n".join(rows))
    settings = {"Input.multi_label": True, "Input.holdout_fraction": 0.3, "Recipe.epochs": epochs}
    settings |= {"Model.freeze": "backbone"}
    summary = trainer.train(config(weights, tmp_path / "d", run := tmp_path / "run", settings))
    assert summary["per_label"]["rare"]["recall"] > 0.5
    scored = trainer.evaluate(of(run, {"Run.predictions_file": tmp_path / "scored.csv"}))
    marks = [
        [
            [name in json.loads(row[key]) for name in summary["per_label"]]
            for row in table(tmp_path / "scored.csv")
        ]
        for key in ("labels", "predicted")
    ]
    assert (
        scored["mean_f1"] == summary["mean_f1"] == pytest.approx(f1_score(*marks, average="macro"))
    )

    trainer.export(run, out := tmp_path / "out", "safetensors")
    thresholds = {row["class"]: float(row["threshold"]) for row in table(out / "classes.csv")}
    assert set(thresholds.values()) != {0.5}
    ours, theirs = (trainer.Classifier(one).predict(tmp_path / "d/img") for one in (run, out))
    for one, other in zip(ours, theirs, strict=True):
        above = [
            guess["class"]
            for guess in one["top"]
            if guess["probability"] > thresholds[guess["class"]]
        ]
        assert one["labels"] == other["labels"] == above


def test_damaged_pictures_are_named_or_skipped(weights, probed, tmp_path):
    root = shutil.copytree(probed[1], tmp_path / "data")
    data.write(root / "train/red/broken.jpg", b"\xff\xd8 no picture")
    with pytest.raises(UsageError, match="broken.jpg"):
        trainer.train(config(weights, root, tmp_path / "run"))
    summary = trainer.train(config(weights, root, tmp_path / "run", {"Input.skip_damaged": True}))
    assert (summary["top_1"], summary["cross_validation"]["images"]) == (1, 61)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Model.weights": None}, "Recipe.fit_head is for fine-tuning"),
        ({"Model.keep_head": True}, "A probe fits a new head"),
        ({"Recipe.fit_head": False}, "Recipe.epochs = 0 trains nothing"),
    ],
)
def test_a_probe_that_can_fit_nothing_is_refused(weights, probed, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        trainer.train(config(weights, probed[1], tmp_path / "run", settings))


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [0, 1])
def test_two_workers_share_the_passes(weights, probed, tmp_path, processes, epochs):
    named = {"Model.weights": weights, "Input.data_dir": str(probed[1]), "Input.image_size": 24}
    named |= {"Run.model_dir": str(tmp_path), "Recipe.epochs": epochs, "Recipe.fit_head": True}
    bindings = [f"{key} = {value!r}" for key, value in named.items()]
    first, second = (worker.result() for worker in processes.workers(bindings, bindings))
    assert first == second and (first["suspect_labels"], first["eval_images"]) == (1, 30)
    assert first["reliability"]["bins"]
