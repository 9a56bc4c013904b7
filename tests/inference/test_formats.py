"""Each exported format, opened by its own runtime in a process without this package."""

import importlib.util
import sys

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import trainer
from tests.inference.test_inference import read_rows
from tests.support import runs, torch_style
from trainer.errors import UsageError
from trainer.pipeline.transforms import evaluation_image

START = """
import json, sys, numpy as np
sys.modules["trainer"] = sys.modules["official"] = None
path, pixels = sys.argv[1], np.load(sys.argv[2])
"""
RUNTIMES = {
    "saved_model": """
import tensorflow as tf
model = tf.saved_model.load(path)
run = lambda pixels: model.signatures["pixels"](pixels=tf.constant(pixels))["logits"]
""",
    "keras": """
sys.modules["tf_keras"] = None
import keras
run = keras.saving.load_model(path)
further = keras.saving.load_model(path)
further.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
further.train_on_batch(pixels[:4], np.zeros(4))
assert not np.array_equal(further.trainable_weights[-1], run.trainable_weights[-1])
""",
    "tf_keras": """
import tf_keras
run = tf_keras.models.load_model(path)
""",
    "onnx": """
sys.modules["tensorflow"] = None
import onnxruntime
session = onnxruntime.InferenceSession(path)
run = lambda pixels: session.run(None, {"pixels": pixels})[0]
""",
    "tflite": """
sys.modules["tensorflow"] = None
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(path)
runner = interpreter.get_signature_runner()
first = interpreter.get_output_details()[0]
assert first["index"] == runner.get_output_details()["logits"]["index"]
run = lambda pixels: runner(pixels=pixels)["logits"]
""",
}
END = "print(json.dumps(np.vstack([run(pixels[:1]), run(pixels[1:])]).tolist()))"


def check_runtimes(run, folders, tmp_path, processes, paths):
    listing = tmp_path / "each.csv"
    trainer.evaluate(
        trainer.load_config([], {"Run.model_dir": run, "Run.predictions_file": listing})
    )
    rows, options = (
        read_rows(listing)[:6],
        trainer.load_config([run / "operative_config.gin"]).input,
    )
    images = [
        evaluation_image(tf.constant((folders / "val" / r["file"]).read_bytes()), options)
        for r in rows
    ]
    np.save(tmp_path / "pixels.npy", np.array(images, np.float32))
    for kind, path in paths.items():
        words = ("-c", START + RUNTIMES[kind] + END, path, tmp_path / "pixels.npy")
        logits = np.array(processes.program(sys.executable, *words, cwd=tmp_path).result())
        expected = [float(row["top_logit"]) for row in rows]
        np.testing.assert_allclose(logits.max(1), expected, rtol=1e-3, atol=1e-4, err_msg=kind)


def test_every_runtime_gives_the_evaluators_logits(folders, tmp_path, processes):
    run, formats = tmp_path / "run", ["savedmodel", "keras", "onnx", "tflite"]
    runs.train(folders, run, {"Runtime.price_per_hour": 3600, "Recipe.ema_decay": 0.5}, "dropping")
    result = trainer.export(
        trainer.load_config([], {"Run.model_dir": run}), tmp_path / "out", formats
    )
    assert result["keras"].endswith("model.keras") and result["safetensors"] is None
    kinds = ("saved_model", "keras", "onnx", "tflite")
    check_runtimes(run, folders, tmp_path, processes, {kind: result[kind] for kind in kinds})

    card, last = (tmp_path / "out/README.md").read_text(), runs.history(run)[-1]
    low, high = last["validation"]["top_1_interval"]
    score = f"{last['validation']['top_1']:.0%} ({100 * low:.0f}–{high:.0%})"
    for fact in (
        "In output order: blue, green, red.",
        "87.5% of the short side, and resize it to 16 × 16 (bicubic",
        "from scratch on 48 images: 2 epochs",
        f"(averaged weights), with 95% intervals: top-1 {score}, mean per class",
        f"It cost ${runs.read_json(run / 'summary.json')['dollars']:.2f}",
    ):
        assert fact in card
    assert [row["class"] for row in read_rows(tmp_path / "out/classes.csv")] == [
        "blue",
        "green",
        "red",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "keras"),
    [
        ({"Model.name": "resnet18", "Model.blur": True, "Model.stochastic_depth": 0.1}, "keras"),
        ({"Model.name": "mobilenet_v2", "Model.batch_norm_momentum": 0}, "tf_keras"),
        ({"Model.name": "vit_ti16"}, "tf_keras"),
    ],
)
def test_so_do_the_built_in_networks(folders, tmp_path, processes, settings, keras):
    run, short = tmp_path / "run", {"Input.image_size": 32, "Recipe.learning_rate": 0.1}
    runs.train(folders, run, settings | short | {"Recipe.epochs": 1}, network=None)
    config = trainer.load_config([], {"Run.model_dir": run})
    result = trainer.export(config, tmp_path / "out", ["keras", "onnx", "tflite"])
    assert any("tf_keras.models.load_model" in note for note in result["notes"]) == (
        keras != "keras"
    )
    paths = {keras: result["keras"], "onnx": result["onnx"], "tflite": result["tflite"]}
    check_runtimes(run, folders, tmp_path, processes, paths)


def test_a_resnet_is_plain_keras_at_any_size_and_its_embeddings_feed_its_head(folders, tmp_path):
    import keras  # noqa: TID251

    tensors = torch_style.state_dict()
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"Model.weights": tmp_path, "Run.embeddings_file": tmp_path / "features.npz"}
    config, files = trainer.load_config([], settings), sorted(folders.glob("val/red/*"))[:2]
    model = keras.saving.load_model(trainer.export(config, tmp_path / "out", "keras")["keras"])
    pixels = np.random.default_rng(0).integers(0, 256, (40, 56, 3))
    np.testing.assert_allclose(
        model(pixels[None])[0], torch_style.forward(tensors, pixels), atol=1e-3
    )
    assert {type(layer).__module__.partition(".")[0] for layer in model.layers} == {"keras"}
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        ".resnet-trainer",
        "README.md",
        "classes.csv",
        "classes.json",
        "model.keras",
        "preprocess.py",
    ]

    result, stored = trainer.predict(config, files, 1), np.load(tmp_path / "features.npz")
    assert (stored["embeddings"].shape, list(stored["files"])) == ((2, 512), list(map(str, files)))
    logits = stored["embeddings"] @ tensors["fc.weight"].T + tensors["fc.bias"]
    found = [prediction["top"][0]["probability"] for prediction in result["predictions"]]
    np.testing.assert_allclose(found, np.max(tf.nn.softmax(logits), 1), rtol=1e-3)


def test_a_layer_that_keras_3_lacks_goes_to_tf_keras(folders, tmp_path):
    import tf_keras

    runs.train(folders, tmp_path / "run", {"Recipe.epochs": 0.5}, "poisoned")
    config = trainer.load_config([], {"Run.model_dir": tmp_path / "run"})
    result = trainer.export(config, tmp_path / "out", ["keras"])
    assert "Keras 3 has no Lambda layer" in result["notes"][0]
    pixels = np.full((1, 16, 16, 3), 100, np.float32)
    expected = trainer.load_model(config)((pixels / 255 - config.input.mean) / config.input.std)
    np.testing.assert_allclose(
        tf_keras.models.load_model(result["keras"])(pixels), expected, atol=1e-5
    )

    with pytest.raises(UsageError, match="torchvision has no such model"):
        trainer.export(config, tmp_path / "refused", ["savedmodel", "safetensors"])
    with pytest.raises(UsageError, match="Did you mean onnx"):
        trainer.export(config, tmp_path / "refused", ["onxx"])
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UsageError, match=r"resnet-trainer\[onnx]"),
    ):
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        trainer.export(config, tmp_path / "refused", ["onnx"])
    assert not (tmp_path / "refused").exists()


def test_layers_of_one_name_are_told_apart_in_keras_3():
    import tf_keras

    from trainer.inference.keras_model import in_keras_3
    from trainer.models.resnet import Blur

    def block():
        padding = tf_keras.layers.ZeroPadding2D(name="zero_padding2d")
        return tf_keras.Sequential(
            [padding, tf_keras.layers.Conv2D(3, 1, name="normalise"), Blur(2)]
        )

    images = tf_keras.Input((None, None, 3))
    pooled = tf_keras.layers.GlobalAveragePooling2D(name="pixels")(block()(block()(images)))
    config = trainer.load_config([], {"Input.image_size": 8})
    translated = in_keras_3(tf_keras.Model(images, pooled), config)
    assert [layer.name for layer in translated.layers if "blur" not in layer.name] == [
        *("pixels", "normalise", "zero_padding2d", "normalise_2"),
        *("zero_padding2d_2", "normalise_3", "pixels_2"),
    ]


@pytest.mark.parametrize("network", ["tiny", "poisoned"])
def test_a_keras_export_averages_with_the_flipped_image(folders, tmp_path, network):
    import keras  # noqa: TID251
    import tf_keras

    runs.train(folders, tmp_path / "run", {"Recipe.epochs": 0.5}, network)
    config = trainer.load_config([], {"Run.model_dir": tmp_path / "run", "Input.eval_flip": True})
    path = trainer.export(config, tmp_path / "out", ["keras"])["keras"]
    model = (keras if network == "tiny" else tf_keras).models.load_model(path)
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 16, 16, 3)).astype(np.float32)
    pixels[:, :, :3] = 0
    images = (pixels / 255 - config.input.mean) / config.input.std
    trained = trainer.load_model(config)
    plain, flipped = np.array(trained(images)), np.array(trained(images[:, :, ::-1]))
    assert np.abs(plain - flipped).max() > 1e-3
    np.testing.assert_allclose(model(pixels), (plain + flipped) / 2, atol=1e-5)
    if network == "tiny":
        np.testing.assert_allclose(model.get_layer("one_view")(pixels), plain, atol=1e-5)
