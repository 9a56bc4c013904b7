"""Freezing, class weights, early stopping, and starting from or continuing a run."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import by_hand, data, runs
from tests.support.rig import Rig
from tests.training.test_resume import EVERY_STEP
from trainer.cli.main import main
from trainer.config import Config
from trainer.errors import UsageError
from trainer.models.footprint import count_resnet
from trainer.records.run import Epoch, Scores
from trainer.runs.callbacks import epoch_lines

RESNET = {"Model.name": "resnet18", "Recipe.epochs": 0.4, "Recipe.learning_rate": 0.1}
KEEP_HEAD = {"Model.keep_head": True, "Recipe.epochs": 0.4, "Recipe.learning_rate": 1e-3}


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
    settings = KEEP_HEAD | {"Model.weights": str(earlier), "Model.freeze": "backbone"}
    runs.train(renamed, run := tmp_path / "run", settings, network=None)
    source, start, end = runs.tensors(earlier), runs.tensors(run, 0), runs.tensors(run)
    np.testing.assert_array_equal(start["model/fc/kernel"], source["model/fc/kernel"][:, [2, 0, 1]])
    np.testing.assert_array_equal(end["model/bn1/moving_mean"], source["model/bn1/moving_mean"])
    assert runs.read_json(run / "run.json")["settings"]["Input.mean"] == [0.3] * 3

    thawing = {"Model.freeze": None, "Recipe.epochs": 1, "Run.allow_changes": True}
    dying = runs.AtStep(runs.checkpoint_steps(run)[-1] + 1, runs.crash)
    with pytest.raises(runs.Crash):  # It dies before the thawed weights' first checkpoint.
        trainer.train(trainer.load_config([], thawing | {"Run.model_dir": run}), callbacks=[dying])
    assert main(["train", "--model_dir", str(run)]) == 0
    assert (runs.tensors(run)["model/conv1/kernel"] != source["model/conv1/kernel"]).any()


def test_weights_without_a_recipe_are_fine_tuned_at_the_rate_that_is_bound(
    earlier, folders, tmp_path
):
    paths = {"Input.data_dir": folders, "Model.weights": earlier, "Run.model_dir": tmp_path}
    settings = {"Recipe.epochs": 1, "Recipe.batch_size": 8, "Recipe.schedule": "constant"}
    settings |= {"Recipe.learning_rate": 2e-3, "Recipe.warmup_epochs": 0}
    summary = trainer.train(trainer.load_config([], paths | settings))
    assert runs.history(tmp_path)[0]["learning_rate"] == pytest.approx(2e-3)
    assert summary["best_by"] == "mean_class_top_1"
    source, end = runs.tensors(earlier), runs.tensors(tmp_path)
    # AdamW moves a weight by about the rate in each of the six steps.
    assert 2e-3 < np.abs(end["model/conv1/kernel"] - source["model/conv1/kernel"]).max() < 0.014
    # Eight images are too few for batch norm's statistics, but its scales still train.
    for name in (name for name in source if name.startswith("model/") and "/moving_" in name):
        np.testing.assert_array_equal(end[name], source[name])
    assert (end["model/bn1/gamma"] != source["model/bn1/gamma"]).any()
    # The earlier run's training pictures are still known.
    trained = trainer.load_config(
        [], {"Run.model_dir": tmp_path, "Input.data_dir": folders / "train"}
    )
    with pytest.raises(UsageError, match="has trained on all 48"):
        trainer.evaluate(trained)


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        ([], {}, (1e-3, 10, False)),
        ([], {"Recipe.epochs": 3, "Recipe.batch_size": 16}, (1e-3, 3, False)),
        ([], {"Runtime.num_devices": 4}, (1e-3, 10, True)),
        *(
            ([], {"Recipe.optimizer": name}, (0.1 * 32 / 256, 10, False))
            for name in ("sgd", "sgdw", "lars")
        ),
        (
            ["recipes/tpu_2018.gin"],
            {"Recipe.batch_size": 32, "Model.name": "resnet18"},
            (0.1 * 32 / 256, 90, False),
        ),
    ],
)
def test_the_plan_of_fine_tuning(earlier, folders, files, settings, expected):
    paths = {"Input.data_dir": folders, "Model.weights": earlier}
    plan = trainer.train(trainer.load_config(files, paths | settings), dry_run=True)
    keys = ("peak_learning_rate", "epochs", "frozen_statistics")
    assert tuple(plan[key] for key in keys) == expected


def test_going_on_from_a_run_holds_out_nothing_that_it_trained_on(earlier, folders, tmp_path):
    new = list(data.pictures(12, 9))
    root = shutil.copytree(folders / "train", tmp_path / "all")
    for number, (content, label) in enumerate(new):
        data.write(root / data.CLASSES[label] / f"new {number}.jpg", content)
    settings = {"Input.data_dir": root, "Model.weights": earlier, "Input.holdout_fraction": 0.5}
    plan = trainer.train(trainer.load_config([], settings), dry_run=True)
    assert (plan["train_images"], plan["validation_images"]) == (48, 12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Recipe.batch_size": 2}, "Batch norm would see 2 images"),
        ({"Runtime.num_devices": 2, "Recipe.batch_size": 6}, "Batch norm would see 3 images"),
    ],
)
def test_batch_norm_is_not_left_a_few_images_from_scratch(folders, settings, message):
    with pytest.raises(UsageError, match=message):
        trainer.train(runs.config(folders, None, settings), dry_run=True)
    meant = runs.config(folders, None, settings | {"Model.batch_norm_statistics": "batch"})
    assert trainer.train(meant, dry_run=True)["batch_norm_images"] < 4


@pytest.mark.parametrize(("settings", "best"), [({}, 2), ({"Recipe.class_weights": "balanced"}, 3)])
def test_the_best_epoch_goes_by_the_trusted_measure_and_then_by_loss(
    colours, tmp_path, monkeypatch, settings, best
):
    epochs = iter([(0.9, 0.5, 2.0), (0.9, 0.5, 1.0), (0.8, 0.7, 1.5), *[(0.8, 0.6, 0.5)] * 3])

    def scripted(*_):
        top_1, mean, loss = next(epochs)
        return Scores(loss=loss, top_1=top_1, top_5=1, images=10, mean_class_top_1=mean), None

    monkeypatch.setattr("trainer.training.evaluator.Evaluator.run", scripted)
    settings = settings | {"Recipe.epochs": 9, "Run.patience": 2}
    summary = runs.train(colours, tmp_path, settings, "perceptron")
    assert (summary["best_step"], summary["step"]) == (best, best + 2)


def test_fine_tuning_mistakes_are_named(earlier, folders, tmp_path):
    shutil.copytree(folders, two := tmp_path / "two", ignore=shutil.ignore_patterns("red"))
    for data_dir, settings, message in (
        (two, KEEP_HEAD | {"Model.weights": str(earlier)}, "is for 3 classes"),
        (folders, {"Model.freeze": "stem"}, "Model.freeze is for fine-tuning"),
        (folders, {"Model.weights": str(earlier)}, "a rate of 3.2 would wipe out"),
        (folders, {"Recipe.class_weights": {"gren": 2}}, "Did you mean green"),
        (
            folders,
            {"Recipe.class_weights": [1, 2, 3]},
            "a dictionary from quoted names to a number",
        ),
    ):
        with pytest.raises(UsageError, match=message):
            runs.train(data_dir, tmp_path / "run", settings, network=None)
    adamw = {"Input.data_dir": folders, "Recipe.optimizer": "adamw"}
    with pytest.raises(UsageError, match="needs a rate of its own"):
        trainer.train(trainer.load_config([], adamw), dry_run=True)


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


def test_patience_counts_on_after_a_resume_under_the_stored_settings(colours, tmp_path):
    settings = EVERY_STEP | {"Recipe.learning_rate": 0, "Recipe.epochs": 9, "Run.patience": 3}
    runs.interrupted(3, colours, tmp_path, settings, "perceptron")
    for bindings, step in (({}, 4), ({"Run.patience": 5}, 6)):
        summary = trainer.train(trainer.load_config([], {"Run.model_dir": tmp_path} | bindings))
        assert (summary["status"], summary["step"], summary["best_step"]) == ("stopped", step, 1)
    assert summary["stop_reason"] == "no better top-1 in 5 evaluations, which is Run.patience"


def test_the_files_of_evaluate_and_a_subset_of_outputs_equal_numpy(colours, tmp_path, capsys):
    from PIL import Image

    from tests.inference.test_inference import read_rows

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
    matrix = read_rows(tmp_path / "matrix.csv")
    assert [[int(row[name]) for name in data.CLASSES] for row in matrix] == counts.tolist()
    for label, row in enumerate(read_rows(tmp_path / "classes.csv")):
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
