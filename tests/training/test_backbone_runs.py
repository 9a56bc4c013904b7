"""Fine-tuning, resuming, teaching with and exporting a tiny DINOv2 and a tiny ConvNeXt."""

import dataclasses
import os
import signal

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import trainer
from tests.inference.test_formats import check_runtimes
from tests.support import backbones, runs
from tests.support.backbones import CONVNEXT, DINOV2, VIT, Reference
from tests.support.runtimes import EACH_RUNTIME, run_exported
from trainer.errors import Stopped, UsageError
from trainer.registry import FAMILIES, FineTuning
from trainer.runs.starting_point import StartingPoint

SHORT = {"Recipe.epochs": 2, "Model.stochastic_depth": 0.3, "Runtime.steps_per_loop": 1}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    backbones.shrink(monkeypatch)


def config(folders, tmp_path, name, settings, run="run", **card):
    weights = backbones.save(tmp_path / "weights", name, backbones.state_dict(name, 0), **card)
    paths = {"Input.data_dir": folders, "Model.weights": weights, "Run.model_dir": tmp_path / run}
    return trainer.load_config([], paths | settings)


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits_under_the_rates_that_it_began_with(
    folders, tmp_path, monkeypatch, caplog
):
    settings = SHORT | {"Input.image_size": 42}
    trainer.train(config(folders, tmp_path, DINOV2, settings, "whole"))
    stop = runs.AtStep(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        trainer.train(config(folders, tmp_path, DINOV2, settings), callbacks=[stop])
    start = runs.tensors(tmp_path / "run")
    later = dataclasses.replace(FAMILIES["dinov2"], fine_tuning=FineTuning(3e-4, 9e-4, 7, 8))
    monkeypatch.setitem(FAMILIES, "dinov2", later)
    trainer.train(config(folders, tmp_path, DINOV2, settings))
    assert "keeps the settings that it began with" in caplog.text
    end = runs.tensors(tmp_path / "run")
    np.testing.assert_equal(end, runs.tensors(tmp_path / "whole"))
    assert all((end[k] != start[k]).any() for k in end if k.startswith("model/"))
    caplog.clear()
    monkeypatch.undo()
    backbones.shrink(monkeypatch)
    trainer.train(config(folders, tmp_path, DINOV2, settings))
    assert "already finished" in caplog.text and "keeps the settings" not in caplog.text

    # A run's position embeddings are resampled too.
    smaller = trainer.load_config([], {"Run.model_dir": tmp_path / "run", "Input.image_size": 28})
    assert trainer.load_model(smaller)(np.zeros((1, 28, 28, 3))).shape == (1, 3)


def test_a_frozen_backbone_learns_from_a_teacher_of_another_family(folders, tmp_path):
    tensors = backbones.state_dict(VIT)
    tensors["head.bias"] = np.array([0, 50, 0], "f")
    names = ["red", "blue", "green"]
    teacher = backbones.save(tmp_path / "teacher", VIT, tensors, label_names=names)
    settings = {"Model.freeze": "backbone", "Recipe.teacher": teacher, "Recipe.teacher_weight": 1}
    trainer.train(config(folders, tmp_path, CONVNEXT, settings | {"Recipe.epochs": 1}))
    start, end = runs.tensors(tmp_path / "run", 0), runs.tensors(tmp_path / "run")
    changed = {k for k in end if k.startswith("model/") and (end[k] != start[k]).any()}
    assert changed == {"model/fc/kernel", "model/fc/bias"}
    assert np.sign(end["model/fc/bias"]).tolist() == [1, -1, -1], "the teacher always says blue"


@pytest.mark.parametrize(
    ("name", "settings", "rate", "head_rate"),
    [
        (DINOV2, {}, 1e-5, 1e-3),
        (VIT, {}, 5e-5, 2e-3),
        (CONVNEXT, {}, 1e-4, 2e-3),
        (DINOV2, {"Recipe.learning_rate": 1e-4}, 1e-4, 1e-3),
        (DINOV2, {"Recipe.learning_rate": 2e-3}, 2e-3, 2e-3),
        (DINOV2, {"Recipe.head_rate_factor": 2}, 1e-5, 2e-5),
    ],
)
def test_each_family_has_its_rates(name, settings, rate, head_rate, folders, tmp_path, caplog):
    recipe = (
        StartingPoint.of(config(folders, tmp_path, name, settings)).with_weights().config.recipe
    )
    assert (recipe.learning_rate, recipe.epochs, recipe.batch_size) == (rate, 5, 16)
    assert recipe.learning_rate * recipe.head_rate_factor == pytest.approx(head_rate)
    assert ("may wipe out" in caplog.text) == (rate > 1e-3)


def test_dinov2_is_fine_tuned_at_224_px_or_at_a_multiple_of_its_patch(folders, tmp_path):
    card = {"pretrained_cfg": {"input_size": [3, 518, 518], "mean": [0.5] * 3, "std": [0.5] * 3}}
    start = StartingPoint.of(config(folders, tmp_path, DINOV2, {}, **card)).with_weights()
    assert start.config.input.image_size == 224
    assert start.pretrained.variables["positions/table"].shape == (1 + 16 * 16, 12)
    with pytest.raises(UsageError, match="patches of 14 px"):
        trainer.train(config(folders, tmp_path, DINOV2, {"Input.image_size": 128}))


def test_keras_3_gets_ordinary_layers(tmp_path):
    import keras  # noqa: TID251

    tensors = backbones.state_dict(DINOV2)
    settings = {"Model.weights": backbones.save(tmp_path, DINOV2, tensors)}
    settings["Model.stochastic_depth"] = 0.1
    path = trainer.export(trainer.load_config([], settings), tmp_path / "out", "keras")["keras"]
    card = (tmp_path / "out/README.md").read_text()
    assert "Converted from" in card and tmp_path.parent.name not in card
    model = keras.saving.load_model(path)
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 28, 28, 3))
    expected = Reference(tensors).logits((pixels[0] / 255 - 0.5) / 0.25)
    np.testing.assert_allclose(model(pixels)[0], expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("name", [DINOV2, CONVNEXT])
def test_every_format_gives_a_runs_logits(name, precision, folders, tmp_path, processes):
    settings = SHORT | {"Recipe.learning_rate": 1e-2, "Runtime.precision": precision}
    if precision != "float32":
        settings |= {"Runtime.xla": True, "Runtime.num_devices": 2}
    trainer.train(config(folders, tmp_path, name, settings))
    run = tmp_path / "run"
    first, last = (epoch["train"]["loss"] for epoch in runs.history(run))
    assert last < first
    if precision == "float32":
        formats = ["savedmodel", "keras", "onnx", "tflite", "safetensors"]
        of_run = trainer.load_config([], {"Run.model_dir": run})
        result = trainer.export(of_run, tmp_path / "out", formats)
        assert result["keras"].endswith("model.keras")
        assert load_file(result["safetensors"]).keys() == backbones.state_dict(name).keys()
        paths = {kind: result[kind] for kind in ("saved_model", "keras", "onnx", "tflite")}
        check_runtimes(run, folders, tmp_path, processes, paths)
        assert "Fine-tuned from weights on" in (tmp_path / "out/README.md").read_text()

        small = trainer.export(of_run, tmp_path / "small", ["onnx", "tflite"], int8=True)["int8"]
        top_1 = runs.history(run)[-1]["validation"]["top_1"]
        for one in small.values():
            assert one["float_score"] == pytest.approx(top_1) and one["score"] > top_1 - 0.03
        drawing = of_run.updated({"Run.heat_maps_dir": str(tmp_path / "maps")})
        [found] = trainer.predict(drawing, [min(folders.glob("val/red/*"))])["predictions"]
        assert Image.open(found["heat_maps"][found["top"][0]["class"]]).format == "PNG"


@EACH_RUNTIME
def test_a_backbone_without_a_head_gives_embeddings(tmp_path, kind):
    tensors = backbones.state_dict(DINOV2, classes=0)
    config = trainer.load_config([], {"Model.weights": backbones.save(tmp_path, DINOV2, tensors)})
    pixels = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    expected = Reference(tensors).tokens((pixels / 255 - 0.5) / 0.25)[0]
    Image.fromarray(pixels).save(picture := tmp_path / "a.png")
    with pytest.raises(UsageError, match="backbone without a head"):
        trainer.predict(config, picture)
    trainer.predict(config.updated({"Run.embeddings_file": str(tmp_path / "e.npz")}), picture)
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"][0], expected, atol=2e-5)

    path = trainer.export(config, tmp_path / "out", ["savedmodel", kind])[kind]
    [(name, found)] = run_exported(path, pixels[None].astype(np.float32)).items()
    assert name == "embeddings"
    np.testing.assert_allclose(found[0], expected, atol=2e-5)
