"""Freezing, class weights, early stopping, and starting from or continuing a run."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import by_hand, data, runs
from tests.support.rig import Rig
from tests.training.test_resume import EVERY_STEP, interrupted
from trainer.cli.main import main
from trainer.config import Config
from trainer.errors import UsageError
from trainer.models.footprint import count_resnet
from trainer.records.run import Epoch, Scores
from trainer.training.epoch_lines import epoch_lines

RESNET = {"Model.name": "resnet18", "Recipe.epochs": 0.4, "Recipe.learning_rate": 0.1}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return by_hand.write_data(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="module")
def earlier(folders, tmp_path_factory):
    run = tmp_path_factory.mktemp("earlier")
    runs.train(folders, run, RESNET | {"Input.mean": (0.3, 0.3, 0.3)}, network=None)
    return run


@pytest.mark.parametrize(
    "arrangement",
    [
        {"Runtime.accumulation_steps": 2},
        pytest.param(
            {"Runtime.num_devices": 2, "Runtime.precision": "mixed_bfloat16"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_frozen_stages_keep_their_weights_and_statistics_and_have_no_backward_pass(arrangement):
    rig = Rig(
        {"Model.name": "resnet18", "Model.freeze": "layer3", "Model.zero_gamma": False}
        | arrangement,
        None,
    )
    before, batches = rig.state.read(), rig.feed(rig.batch())
    rig.step.run(batches, 1)
    changed = {
        k for k, v in rig.state.read().items() if k.startswith("model/") and (v != before[k]).any()
    }
    assert changed == {k for k in before if k.startswith(("model/layer4.", "model/fc/"))}
    kinds = [node.op for node in rig.operations(batches)]
    assert kinds.count("Conv2DBackpropFilter") == 5 * rig.layout.replicas

    frozen, whole = (
        count_resnet(c.model, 1000, 224) for c in (rig.config, Config().updated(RESNET))
    )
    in_layer4 = 2 * 49 * 512 * (9 * 256 + 3 * 9 * 512 + 256) + 2 * 512 * 1000
    assert frozen.training_flops == whole.forward_flops + 2 * in_layer4


def test_a_run_is_a_starting_point_and_can_be_thawed_later(earlier, folders, tmp_path):
    shutil.copytree(folders, renamed := tmp_path / "renamed")
    for split in ("train", "val"):  # The same classes, in another order.
        (renamed / split / "red").rename(renamed / split / "Red")
    settings = {"Model.weights": str(earlier), "Model.keep_head": True, "Model.freeze": "backbone"}
    settings |= {"Recipe.epochs": 0.4, "Recipe.learning_rate": 0.1}
    runs.train(renamed, run := tmp_path / "run", settings, network=None)
    source, start, end = runs.tensors(earlier), runs.tensors(run, 0), runs.tensors(run)
    np.testing.assert_array_equal(start["model/fc/kernel"], source["model/fc/kernel"][:, [2, 0, 1]])
    np.testing.assert_array_equal(end["model/bn1/moving_mean"], source["model/bn1/moving_mean"])
    assert runs.read_json(run / "run.json")["settings"]["Input.mean"] == [0.3] * 3

    thawing = ["--gin_param=Model.freeze=None", "--gin_param=Recipe.epochs=1", "--allow_changes"]
    assert main(["train", "--model_dir", str(run), *thawing]) == 0
    assert (runs.tensors(run)["model/conv1/kernel"] != source["model/conv1/kernel"]).any()


def test_fine_tuning_mistakes_are_named(earlier, folders, tmp_path, caplog):
    shutil.copytree(folders, two := tmp_path / "two", ignore=shutil.ignore_patterns("red"))
    for data_dir, settings, message in (
        (two, {"Model.weights": str(earlier), "Model.keep_head": True}, "is for 3 classes"),
        (folders, {"Model.freeze": "stem"}, "Model.freeze is for fine-tuning"),
        (folders, {"Recipe.class_weights": {"gren": 2}}, "Did you mean green"),
        (
            folders,
            {"Recipe.class_weights": [1, 2, 3]},
            "a dictionary from quoted names to a number",
        ),
    ):
        with pytest.raises(UsageError, match=message):
            runs.train(data_dir, tmp_path / "run", settings, network=None)
    assert "No recipe was given" not in caplog.text
    with pytest.raises(UsageError, match="more than the 48 training images"):
        trainer.train(
            trainer.load_config([], {"Input.data_dir": folders, "Model.weights": earlier}),
            dry_run=True,
        )
    assert "90 epochs at a rate of 0.4" in caplog.text and "finetune.gin" in caplog.text


@pytest.mark.parametrize(
    ("given", "by_class"), [("balanced", [8 / 9, 8 / 9, 8 / 6]), ({"red": 5}, [1, 1, 5])]
)
def test_class_weights_and_the_heads_rate_equal_numpy(colours, tmp_path, given, by_class):
    settings = by_hand.SETTINGS | {
        "Recipe.epochs": 1,
        "Recipe.momentum": 0,
        "Recipe.weight_decay": 0,
        "Recipe.class_weights": given,
        "Recipe.head_rate_factor": 3,
    }
    summary = runs.train(colours, tmp_path, settings, "perceptron")
    weights = by_hand.initial_weights()
    gradients = by_hand.gradients(weights, np.array(by_class)[by_hand.LABELS, None])
    steps = zip(weights, gradients, [1, 1, 3, 3], strict=True)
    expected = [weight - by_hand.RATE * factor * gradient for weight, gradient, factor in steps]
    by_hand.assert_run_matches(tmp_path, [expected])

    right = (
        by_hand.forward(expected, by_hand.VALIDATION_COLOURS)[2].argmax(1)
        == by_hand.VALIDATION_LABELS
    )
    assert summary["mean_class_top_1"] == pytest.approx(
        np.mean([right[c::3].mean() for c in range(3)])
    )


def test_patience_counts_on_after_a_resume_under_the_stored_settings(
    colours, tmp_path, monkeypatch
):
    settings = EVERY_STEP | {"Recipe.learning_rate": 0, "Recipe.epochs": 9, "Run.patience": 3}
    interrupted(monkeypatch, 3, colours, tmp_path, settings, "perceptron")
    for bindings, step in (({}, 4), ({"Run.patience": 5}, 6)):
        summary = trainer.train(trainer.load_config([], {"Run.model_dir": tmp_path} | bindings))
        assert (summary["status"], summary["step"], summary["best_step"]) == ("stopped", step, 1)
    assert summary["stop_reason"] == "no better top-1 in 5 evaluations, which is Run.patience"


def test_the_files_of_evaluate_and_a_subset_of_outputs_equal_numpy(colours, tmp_path, capsys):
    from PIL import Image

    from tests.inference.test_inference import rows_of

    runs.train(
        colours,
        run := tmp_path / "run",
        by_hand.SETTINGS | {"Recipe.learning_rate": 0},
        "perceptron",
    )
    files = {"--confusion": "matrix.csv", "--mistakes": "wrong.png", "--per_class": "classes.csv"}
    words = [
        "evaluate",
        f"--model_dir={run}",
        *(f"{f}={tmp_path / name}" for f, name in files.items()),
    ]
    assert main(words) == 0
    assert "top-5" not in capsys.readouterr().out
    labels = by_hand.VALIDATION_LABELS
    chances = by_hand.forward(by_hand.initial_weights(), by_hand.VALIDATION_COLOURS)[2]
    counts = tf.math.confusion_matrix(labels, chances.argmax(1)).numpy()
    matrix = rows_of(tmp_path / "matrix.csv")
    assert [[int(row[name]) for name in data.CLASSES] for row in matrix] == counts.tolist()
    for label, row in enumerate(rows_of(tmp_path / "classes.csv")):
        hits, guessed, images = counts[label, label], counts[:, label].sum(), counts[label].sum()
        assert row["precision"] == (str(hits / guessed) if guessed else "")
        assert float(row["f1"]) == pytest.approx(2 * hits / (guessed + images))
    worst = np.argmax(chances.max(1) * (chances.argmax(1) != labels))
    assert Image.open(tmp_path / "wrong.png").getpixel((60, 90)) == tuple(
        by_hand.VALIDATION_COLOURS[worst]
    )

    assert main(words) == 0
    (tmp_path / "matrix.png").write_bytes(data.solid((1, 2, 3)))
    assert main(words) == 2
    assert "matrix.png exists and holds something else" in capsys.readouterr().err

    shutil.copytree(
        colours / "val", tmp_path / "subset/val", ignore=shutil.ignore_patterns("green")
    )
    settings = {
        "Run.model_dir": run,
        "Input.data_dir": tmp_path / "subset",
        "Run.subset_outputs": True,
    }
    result, kept = trainer.evaluate(trainer.load_config([], settings)), labels != 1
    assert result["top_1"] == np.mean(2 * chances[kept][:, [0, 2]].argmax(1) == labels[kept])
    assert result["plain_top_1"] == np.mean(chances[kept].argmax(1) == labels[kept])
    assert result["evaluation"] == "over the outputs of its 2 classes alone"


@pytest.mark.parametrize("classes", [5, 1000])
def test_an_epochs_lines_fit_a_hundred_columns(classes):
    scores = Scores(loss=10.5, top_1=1, top_5=1, images=9, mean_class_top_1=0.5)
    epoch = Epoch(
        epoch=100, step=1, learning_rate=1, skipped_steps=0, train=scores, validation=scores,
        plain_validation=scores, skipped_images=12_000, dollars=1234.5,
        evaluation="averaged weights, at 256 px, averaged with the flipped image",
    )  # fmt: skip
    text = epoch_lines(epoch, 600, classes)
    assert max(map(len, text.splitlines())) <= 100
    assert ("top-5" in text) == (classes > 5)
    assert "mean per class 50.0%" in text and "$1,234.50" in text
