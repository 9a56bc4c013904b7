"""`predict --csv`, `--heat_maps` and `export --int8`, on a network whose reasons are known."""

import csv
import importlib.util
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import trainer
from tests.support import data, patches, runs
from tests.support.runtimes import EACH_RUNTIME, run_exported
from trainer.cli.main import main
from trainer.errors import UsageError

NAMES = list(patches.COLOURS)
UNCHANGED = {
    "Input.image_size": patches.SIDE,
    "Input.eval_transform": "whole",
    "Recipe.epochs": 1,
    "Recipe.learning_rate": 1e-20,
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = patches.class_folders(tmp_path_factory.mktemp("patches"))
    for number in range(3):  # With these three labelled wrongly, the score is 27 in 30.
        (root / f"val/blue/{number}.png").rename(root / f"val/green/wrong{number}.png")
    return root


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    runs.train(pictures, folder, UNCHANGED, "knowing")
    return folder


def using(run, settings=None):
    return trainer.load_config([], {"Run.model_dir": run} | (settings or {}))


def test_the_table_holds_the_predictions_and_no_formula(
    run, pictures, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(pictures / "val/=red/0.png", "=1+1.png")
    shutil.copy(pictures / "val/green/0.png", 'a, "crème".png')
    data.write(tmp_path / "broken.png", b"no picture")
    files = ["=1+1.png", "broken.png", 'a, "crème".png']
    assert main(["predict", "--model_dir", str(run), "--csv", "p.csv", "--top", "2", *files]) == 2
    printed = capsys.readouterr().out
    assert "Predicted 2 images" in printed and "broken.png" in printed
    titles, *rows = csv.reader((tmp_path / "p.csv").open())
    assert ",".join(titles) == "file,predicted,name,probability,predicted_2,name_2,probability_2"
    assert [row[:3] for row in rows] == [
        ["./=1+1.png", "'=red", "'=red"],
        ['a, "crème".png', "green", "green"],
    ]
    options = using(run).input
    red, green, blue = (np.divide(patches.COLOURS["=red"], 255) - options.mean) / options.std
    odds = np.exp(red - (green + blue) / 2 - 1)
    found = [float(rows[0][3]), float(rows[0][6])]
    assert found == pytest.approx([odds / (odds + 2), 1 / (odds + 2)], abs=1e-5)

    trainer.predict(using(run, {"Run.csv_file": "p.csv"}), files[0], top=1)
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 2


def test_predict_replaces_nothing_of_the_users(run, pictures, tmp_path):
    table = data.write(tmp_path / "labels.csv", b"file,label\n")
    for message, settings in {
        "holds something else": {"Run.csv_file": table},
        "ends in .csv": {"Run.csv_file": tmp_path / "photo.png"},
        "not an empty folder": {"Run.heat_maps_dir": tmp_path},
    }.items():
        with pytest.raises(UsageError, match=message):
            trainer.predict(using(run, settings), pictures / "val")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"file,label\n"]


@pytest.mark.parametrize(
    ("settings", "shape", "inside"),
    [
        ({}, (96, 128), [(0, 96), (0, 128)]),
        (
            {"Input.eval_transform": "crop_first", "Input.eval_crop_fraction": 0.75},
            (128, 200),
            [(16, 112), (52, 148)],
        ),
    ],
)
def test_a_map_is_hottest_on_the_patch_that_decides(run, tmp_path, settings, shape, inside):
    random, known = np.random.default_rng(0), {}
    for number in range(12):
        name, side = NAMES[number % 3], int(random.integers(22, 36))
        corner = [random.integers(first, last - side + 1) for first, last in inside]
        # A patch that the crop leaves out has decided nothing.
        unseen = {NAMES[number % 3 - 1]: (40, 0)} if settings else {}
        content = patches.picture(random, {name: corner} | unseen, shape, side)
        known[data.write(tmp_path / f"in/{number}.png", content)] = name, corner, side
    config = using(run, settings | {"Run.heat_maps_dir": tmp_path / "maps"})
    for found in trainer.predict(config, known)["predictions"]:
        name, corner, side = known[tmp_path / found["file"]]
        assert list(found["heat_maps"]) == [name]
        assert patches.holds(corner, patches.hottest(found["heat_maps"][name], found["file"]), side)


def test_files_of_one_name_keep_their_own_maps_and_a_blank_one_stays_dark(run, tmp_path):
    blank = data.solid((120, 120, 120))
    for name in ("a/x.png", "a/x.jpg", "b/x.png"):
        data.write(tmp_path / "in" / name, blank)
    trainer.predict(using(run, {"Run.heat_maps_dir": tmp_path / "maps"}), tmp_path / "in")
    maps = sorted((tmp_path / "maps").rglob("*.png"))
    assert [str(path.relative_to(tmp_path / "maps")) for path in maps] == [
        "a/x._red.2.png",
        "a/x._red.png",
        "b/x._red.png",
    ]
    assert np.array(Image.open(maps[0])).max() < 60


def score_in_its_runtime(file, pictures):
    paths = sorted(pictures.glob("val/*/*.png"))
    logits = run_exported(file, np.array([Image.open(path) for path in paths], np.float32))
    return np.mean(logits["logits"].argmax(1) == [NAMES.index(p.parent.name) for p in paths])


def int8_values(file):
    if file.endswith(".onnx"):
        stored = map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer)
        return max(one.size for one in stored if one.dtype == np.int8)
    tensors = Interpreter(file).get_tensor_details()
    return max(np.prod(one["shape"]) for one in tensors if one["dtype"] == np.int8)


def test_int8_files_are_small_and_the_card_has_their_scores(run, pictures, tmp_path, capsys):
    words = ["--model_dir", run, "--output", tmp_path, "--format", "onnx", "--format", "tflite"]
    assert main(["export", *map(str, words), "--int8", "--json"]) == 0
    result, card = json.loads(capsys.readouterr().out), (tmp_path / "README.md").read_text()
    for kind, runtime in {"onnx": "ONNX Runtime", "tflite": "LiteRT"}.items():
        int8, file = result["int8"][kind], tmp_path / f"model.int8.{kind}"
        assert (int8["file"], int8["bytes"]) == (str(file), file.stat().st_size)
        assert int8["bytes"] < 0.6 * (tmp_path / f"model.{kind}").stat().st_size
        assert int8_values(str(file)) >= 4 * 4 * 3 * 512
        assert int8["score"] == score_in_its_runtime(str(file), pictures) == 0.9
        assert f"top-1 90% (74–97%) in {runtime}, against 90% (74–97%) in float32, on 30" in card
    assert card.count("int8 weights and activations, calibrated on 12 training images") == 2


@EACH_RUNTIME
def test_bad_calibration_leads_to_a_scheme_that_needs_none(run, pictures, tmp_path, kind):
    data.write(tmp_path / "dark/0.png", data.solid((3, 3, 3)))
    config = using(run, {"Input.data_dir": tmp_path / "dark"})
    int8 = trainer.export(config, tmp_path / "out", kind, int8=True)["int8"][kind]
    assert "calibrated" not in int8["summary"]
    assert re.search("and activations it (scored [23].*%|did not run)", int8["summary"])
    assert int8["score"] == score_in_its_runtime(int8["file"], pictures) == 0.9
    assert int8_values(int8["file"]) >= 4 * 4 * 3 * 512


def test_labelled_pictures_of_ones_own_calibrate_and_score(run, tmp_path):
    other = patches.class_folders(tmp_path / "other", train=1, validation=2)
    (other / "val/blue/0.png").unlink()
    for split in ("train", "val"):  # They must differ from the pictures that the run trained on.
        for path in other.glob(f"{split}/*/*"):
            Image.open(path).rotate(90).save(path)
    result = trainer.export(
        using(run, {"Input.data_dir": other}), tmp_path / "out", "onnx", int8=True
    )
    summary = result["int8"]["onnx"]["summary"]
    assert (
        "100% (57–100%) in float32, on 5 validation" in summary
        and "on 3 training images" in summary
    )


def test_a_file_that_has_lost_much_is_refused(pictures, tmp_path):
    runs.train(pictures, tmp_path / "run", UNCHANGED, "fragile")
    with pytest.raises(UsageError, match=r"top-1 33% \(19–51%\) in ONNX Runtime, against 90% "):
        trainer.export(using(tmp_path / "run"), tmp_path / "out", "onnx", int8=True)
    assert not (tmp_path / "out").exists()


def test_int8_says_what_it_lacks_before_any_work(run, tmp_path, monkeypatch, capsys):
    def refusal(*words):
        output = tmp_path / "out"
        assert main(["export", "--model_dir", str(run), "--output", str(output), *words]) == 2
        assert not output.exists()
        return " ".join(capsys.readouterr().err.split())

    assert "Add --format tflite or --format onnx" in refusal("--int8", "--format", "keras")
    assert "--data_dir gives the pictures for --int8" in refusal("--data_dir", str(tmp_path))
    assert "missing" in refusal("--int8", "--data_dir", str(tmp_path / "missing"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "resnet-trainer[tflite]" in refusal("--int8")
