"""--weights, `export`, `predict` and the files of `evaluate`, through the command."""

import csv
import io
import json
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.support import by_hand, data, runs, torch_style
from tests.support.processes import flags
from trainer.cli.main import main

SERVE = """
import json, pathlib, sys
sys.modules["trainer"] = sys.modules["tf_keras"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
images = [pathlib.Path(path).read_bytes() for path in sys.argv[2:]]
outputs = model.signatures["serving_default"](image_bytes=tf.constant(images))
assert {weight.dtype for weight in model.weights} == {tf.float32}
print(json.dumps({k: v.numpy().astype(str if v.dtype == tf.string else float).tolist()
                  for k, v in outputs.items()}))
"""


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("TPU_LOAD_LIBRARY", "0")  # The commands set it; this restores it.

    def run(*words, code=0):
        assert main([*map(str, words), "--json"]) == code, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(torch_style.state_dict(), path)
    return path


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_weights_predict_and_evaluate_as_pytorch_would(weights, tmp_path, command):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    photo = Image.fromarray(pixels).resize((500, 375))
    path = data.write(tmp_path / "val/n01443537/fish.png", data.encode(photo, "PNG"))
    centre = photo.resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
    logits = torch_style.forward(load_file(weights), np.asarray(centre))
    probabilities = np.exp(logits) / np.exp(logits).sum()

    (prediction,) = command("predict", "--weights", weights, "--top", 1000, path)["predictions"]
    found = [guess["probability"] for guess in prediction["top"]]
    np.testing.assert_allclose(found, np.sort(probabilities)[::-1], rtol=2e-3)
    goldfish = prediction["top"][np.sum(logits > logits[1])]
    assert (goldfish["class"], goldfish["name"]) == ("n01443537", "goldfish")

    scores = command("evaluate", "--weights", weights, "--data_dir", tmp_path)
    assert scores["loss"] == pytest.approx(-np.log(probabilities[1]), rel=1e-3)


@pytest.mark.slow
def test_fine_tuning_keeps_the_body_and_the_export_loads_again(weights, folders, tmp_path, command):
    run, exported = tmp_path / "run", tmp_path / "exported"
    short = flags(["Recipe.batch_size=24", "Recipe.epochs=1", "Input.image_size=32"])
    headless = tmp_path / "body.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if not k.startswith("fc.")}, headless)
    train = ["train", "--gin_file", "finetune.gin", "--weights", headless, *short]
    summary = command(*train, "--data_dir", folders, "--model_dir", run)
    start, original = runs.tensors(run, 0), load_file(weights)
    for ours, theirs in (("kernel", "conv2.weight"), ("moving_variance", "bn2.running_var")):
        layer = theirs.partition(".")[0]
        expected = original[f"layer4.1.{theirs}"].T
        expected = expected.swapaxes(0, 1) if expected.ndim == 4 else expected
        np.testing.assert_array_equal(start[f"model/layer4.1.{layer}/{ours}"], expected)
    assert start["model/fc/kernel"].shape == (512, 3)
    headless.unlink()
    assert command(*train, "--data_dir", folders, "--model_dir", run) == summary

    refused = command("evaluate", "--model_dir", run, "--gin_param=Model.blur=True", code=2)
    assert "trained with Model.blur = False" in refused["error"]
    larger = command("evaluate", "--model_dir", run, "--gin_param=Input.image_size=40")
    assert (larger["evaluation"], larger["plain_top_1"]) == ("at 40 px", summary["top_1"])

    result = command("export", "--gin_file", run / "operative_config.gin", "--output", exported)
    in_torch = load_file(result["safetensors"])
    assert {name for name in in_torch if "num_batches" not in name} == original.keys()
    trained = runs.tensors(run)
    [trust] = run.glob("checkpoints/*.trust.json")
    calibrated = trained["model/fc/kernel"].T * json.loads(trust.read_text())["scale"]
    np.testing.assert_allclose(in_torch["fc.weight"], calibrated, rtol=1e-6)
    tables = tmp_path / "own.csv", tmp_path / "again.csv"
    own = command("evaluate", "--model_dir", run, "--predictions", tables[0])
    assert own["loss"] == pytest.approx(runs.history(run)[-1]["validation"]["loss"], rel=1e-4)
    command("evaluate", "--weights", exported, "--data_dir", folders, "--predictions", tables[1])
    columns = {"delimiter": ",", "skiprows": 1, "usecols": (4, 5)}
    np.testing.assert_allclose(*(np.loadtxt(one, **columns) for one in tables), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"Recipe.ema_decay": 0.5, "Input.eval_flip": True, "Input.eval_image_size": 20},
        {"Runtime.precision": "mixed_float16", "Runtime.num_devices": 2},
    ],
)
def test_the_saved_model_stands_alone_and_gives_the_evaluators_logits(
    folders, tmp_path, command, processes, settings
):
    run, exported, listing = tmp_path / "run", tmp_path / "exported", tmp_path / "each.csv"
    runs.train(folders, run, settings)
    result = command("export", "--model_dir", run, "--output", exported)
    assert result["safetensors"] is None and "No safetensors" in result["notes"][-1]
    scores = command("evaluate", "--model_dir", run, "--predictions", listing)
    rows = read_rows(listing)
    files = [folders / "val" / row["file"] for row in rows]
    served = processes.program(sys.executable, "-c", SERVE, exported, *files, cwd=tmp_path).result()

    assert b"DecodeWebP" not in (exported / "saved_model.pb").read_bytes(), "older servers lack it"
    logits = np.array(served["logits"])
    top = [float(row["top_logit"]) for row in rows]
    np.testing.assert_allclose(logits.max(1), top, atol=1e-5)
    labels = [data.CLASSES.index(row["label"]) for row in rows]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(37), labels]
    assert losses.mean() == pytest.approx(scores["loss"], rel=1e-4)
    assert [best[0] for best in served["classes"]] == [row["predicted"] for row in rows]
    np.testing.assert_allclose(np.sum(served["scores"], 1), 1, rtol=1e-5)


def test_flip_averaging_makes_an_image_and_its_mirror_alike(folders, tmp_path, command):
    runs.train(folders, tmp_path / "run", {"Input.eval_crop_fraction": 1.0})
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    for name, picture in (("a", pixels), ("b", pixels[:, ::-1])):
        data.write(tmp_path / f"in/{name}.png", data.encode(picture, "PNG"))

    def odds(flip):
        words = ["--model_dir", tmp_path / "run", f"--gin_param=Input.eval_flip={flip}"]
        predictions = command("predict", *words, tmp_path / "in")["predictions"]
        found = [{g["class"]: g["probability"] for g in p["top"]} for p in predictions]
        return [np.log(one["red"] / one["blue"]) for one in found]

    plain = odds(False)
    assert abs(plain[0] - plain[1]) > 1e-3
    np.testing.assert_allclose(odds(True), [np.mean(plain)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    "arrangement", ["replicas", pytest.param("workers", marks=pytest.mark.slow)]
)
def test_each_image_and_class_is_listed_once(tmp_path, command, processes, arrangement):
    runs.train(
        by_hand.write_data(tmp_path / "data"), tmp_path / "run", by_hand.SETTINGS, "perceptron"
    )
    labels = by_hand.VALIDATION_LABELS
    samples = zip(map(data.solid, by_hand.VALIDATION_COLOURS), labels.tolist(), strict=True)
    shards = data.write_shards(tmp_path / "shards", "validation", samples, [20, 3, 14])
    bindings = [
        f"Run.{name}_file = '{tmp_path / name}.csv'" for name in ("per_class", "predictions")
    ]
    bindings += [f"Run.model_dir = '{tmp_path / 'run'}'", f"Input.data_dir = '{shards}'"]
    if arrangement == "workers":
        for worker in processes.workers(bindings, bindings, command="evaluate"):
            assert worker.result()["eval_images"] == 37
    else:
        command("evaluate", *flags([*bindings, "Runtime.num_devices = 4", "Runtime.xla = True"]))

    probabilities = by_hand.forward(list(by_hand.sgd())[-1], by_hand.VALIDATION_COLOURS)[2]
    rows, hits = read_rows(tmp_path / "predictions.csv"), probabilities.argmax(1) == labels
    assert rows[20]["file"] == "validation-00001-of-00003_1"
    assert [row["predicted"] for row in rows] == [data.CLASSES[i] for i in probabilities.argmax(1)]
    assert [row["rank_of_label"] == "1" for row in rows] == hits.tolist()
    found = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(found, probabilities.max(1), atol=1e-5)
    assert [
        (r["class"], int(r["images"]), float(r["top_1"]))
        for r in read_rows(tmp_path / "per_class.csv")
    ] == [
        (name, np.sum(labels == i), hits[labels == i].mean()) for i, name in enumerate(data.CLASSES)
    ]


def test_predict_names_a_damaged_file_goes_on_and_follows_exif(folders, tmp_path, command):
    runs.train(folders, tmp_path / "run")
    content = next((folders / "val/red").iterdir()).read_bytes()
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = Image.open(io.BytesIO(content))
    for name, written in {
        "a.JPG": data.encode(picture, "PNG"),
        "deeper/turned é.jpg": data.encode(picture.rotate(90, expand=True), "PNG", exif=exif),
        "cut.jpg": content[:200],
        "._a.JPG": b"clutter",
        "notes.txt": b"clutter",
    }.items():
        data.write(tmp_path / "in" / name, written)
    result = command("predict", "--model_dir", tmp_path / "run", tmp_path / "in", code=2)
    upright, turned = result["predictions"]
    assert turned["file"] == str(tmp_path / "in/deeper/turned é.jpg")
    assert upright["top"] == turned["top"] and upright["top"][0]["class"] == "red"
    (problem,) = result["problems"]
    assert "cut.jpg cannot be read" in problem


def test_mistakes_are_refused_before_any_work(weights, folders, tmp_path, command):
    kept = data.write(tmp_path / "full/kept.txt", b"mine")
    for words, message in [
        (["export", "--weights", weights, "--output", kept.parent], "is not an empty folder"),
        (["export", "--weights", weights, "--output", kept], "is not an empty folder"),
        (["evaluate", "--weights", weights, "--predictions", kept], "holds something else"),
        (["evaluate", "--weights", weights, "--predictions=x", "--per_class=x"], "the same file"),
        (["export", "--output", tmp_path / "new"], "No model was named"),
        (["predict", "--weights", weights, "--model_dir", tmp_path, folders], "only one of them"),
        (["predict", "--weights", weights, tmp_path / "absent.jpg"], "no file or folder"),
        (["predict", "--weights", weights, kept.parent], "no image in or below"),
        (["evaluate", "--weights", weights, "--data_dir", folders], "does not know: blue"),
        (["evaluate", "--weights", weights, "--per_class", kept.parent], "It is a folder"),
    ]:
        assert message in command(*words, code=2)["error"]
    assert kept.read_bytes() == b"mine"
    assert not (tmp_path / "new").exists()


def test_weights_without_names_take_the_datas_only_if_the_order_is_sure(tmp_path, command):
    tensors = torch_style.state_dict(classes=3)
    tensors["fc.bias"][2] = 1000
    save_file(tensors, tmp_path / "own.safetensors")
    words = [
        "evaluate",
        "--weights",
        tmp_path / "own.safetensors",
        "--gin_param=Input.image_size=32",
    ]
    samples = {"val": [(data.solid([0, 0, 0]), label) for label in (0, 1, 2, 2)]}
    sure = data.write_folders(tmp_path / "sure", samples, ["ant", "bee", "cat"])
    assert command(*words, "--data_dir", sure)["top_1"] == 0.5
    unsure = data.write_folders(tmp_path / "unsure", samples, ["1", "2", "10"])
    assert "label_names" in command(*words, "--data_dir", unsure, code=2)["error"]


@pytest.mark.slow
def test_workers_with_different_weights_are_refused(folders, tmp_path, processes):
    bindings = []
    for seed in range(2):
        save_file(torch_style.state_dict(3, seed), tmp_path / f"{seed}.safetensors")
        bindings.append(
            [f"Model.weights = '{tmp_path}/{seed}.safetensors'", f"Input.data_dir = '{folders}'"]
        )
    for worker in processes.workers(*bindings, command="evaluate"):
        assert "the weights is" in worker.result(2)["error"]
