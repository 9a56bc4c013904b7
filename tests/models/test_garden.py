"""Model Garden's networks, and dropout and stochastic depth in any."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import runs
from tests.training.test_resume import EVERY_STEP
from trainer.config import Config
from trainer.errors import UsageError
from trainer.models.factory import build_model
from trainer.models.footprint import measure
from trainer.models.layers import SeededDropout, dropout_seeded_by
from trainer.models.user_model import random_operation
from trainer.tf_internals import nested_layers

# Parameters as timm counts them, and billions of multiply-adds as the papers give them.
PUBLISHED = {
    "resnet_rs50": (35_691_912, 2.3),
    "efficientnet_b0": (5_288_548, 0.39),
    "mobilenet_v2": (3_504_872, 0.3),
    "mobilenet_v3_large": (5_483_032, 0.219),
    "vit_s16": (22_050_664, 4.6),
}
SIBLINGS = {
    "resnet_rs101": (63_618_696, 4.2),
    "resnet_rs152": (86_621_576, 9),
    "resnet_rs200": (93_209_992, 20),
    "efficientnet_b1": (7_794_184, 0.7),
    "efficientnet_b2": (9_109_994, 1.0),
    "efficientnet_b3": (12_233_232, 1.8),
    "efficientnet_b4": (19_341_616, 4.4),
    "mobilenet_v1": (4_231_976, 0.569),
    "mobilenet_v3_small": (2_542_856, 0.056),
    "vit_ti16": (5_717_416, 1.25),
    "vit_b16": (86_567_656, 17.6),
    "vit_b32": (88_224_232, 4.4),
    "vit_l16": (304_326_632, 61.6),
}


def slow_but(quick, names):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", slow_but(["efficientnet_b0"], PUBLISHED | SIBLINGS))
def test_the_published_size_with_float32_logits_and_no_hidden_state(name):
    depth = {} if name == "mobilenet_v1" else {"Model.stochastic_depth": 0.1}
    config = Config().updated({"Model.name": name, **depth})
    model, size = build_model(config, 1000, "mixed_bfloat16"), config.input.image_size
    parameters, multiply_adds = (PUBLISHED | SIBLINGS)[name]
    footprint = measure(model, size)
    assert footprint.parameters == parameters
    assert footprint.forward_flops / 2e9 == pytest.approx(multiply_adds, rel=0.05)

    @tf.function(autograph=False)
    def training(images, seeds):
        with dropout_seeded_by(None, seeds):
            return model(images, training=True)

    specs = tf.TensorSpec([2, size, size, 3]), tf.TensorSpec([2, 2], tf.int32)
    graph = training.get_concrete_function(*specs).graph
    assert graph.outputs[0].dtype == tf.float32
    assert {op.outputs[0].dtype for op in graph.get_operations() if op.type == "Conv2D"} == {
        tf.bfloat16
    }
    assert random_operation(graph) is None
    assert graph.inputs[1].consumers()


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_trains_evaluates_and_exports(folders, tmp_path, name):
    settings = {
        "Model.name": name,
        "Input.image_size": 32,
        "Recipe.epochs": 0.5,
        "Recipe.learning_rate": 0.1,
    }
    summary = runs.train(folders, tmp_path / "run", settings, network=None)
    config = trainer.load_config([], {"Run.model_dir": tmp_path / "run"})
    assert trainer.evaluate(config)["top_1"] == summary["top_1"]
    trainer.export(config, str(tmp_path / "exported"))
    file = next(folders.glob("val/*/*"))
    served = tf.saved_model.load(tmp_path / "exported")(tf.constant([file.read_bytes()]))
    [predicted] = trainer.predict(config, [str(file)])["predictions"]
    assert predicted["top"][0]["probability"] == pytest.approx(
        float(served["scores"][0, 0]), abs=1e-5
    )


@pytest.mark.slow
def test_it_resumes_to_the_same_bits_on_replicas_in_mixed_precision(folders, tmp_path):
    settings = EVERY_STEP | {
        "Model.name": "mobilenet_v3_small",
        "Model.stochastic_depth": 0.3,
        "Input.image_size": 64,  # Batch norm over four values alone makes the gradients explode.
        "Recipe.epochs": 0.5,
        "Recipe.learning_rate": 0.1,
        "Runtime.num_devices": 2,
        "Runtime.precision": "mixed_bfloat16",
    }
    whole = runs.train(folders, tmp_path / "whole", settings, None)
    runs.interrupted(1, folders, tmp_path / "resumed", settings, None)
    assert (
        runs.train(folders, tmp_path / "resumed", settings, None)["weights_sha256"]
        == whole["weights_sha256"]
    )
    assert trainer.load_model(
        trainer.load_config([], {"Run.model_dir": tmp_path / "whole"})
    ).classes


def test_model_garden_is_imported_only_for_its_own_networks():
    code = (
        "import sys, trainer.training.step, trainer.models.footprint, trainer.inference.network;"
        "sys.exit('official.vision' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_resnets_blocks_drop_at_a_rate_that_rises_in_a_line():
    settings = {"Model.name": "resnet18", "Model.stochastic_depth": 0.7, "Model.dropout": 0.2}
    layers = nested_layers(build_model(Config().updated(settings), 3))
    *branches, head = (layer for layer in layers if isinstance(layer, SeededDropout))
    assert [layer.rate for layer in branches] == pytest.approx(np.arange(1, 8) / 10)
    assert [layer.whole for layer in [*branches, head]] == [True] * 7 + [False]


@pytest.mark.parametrize("whole", [False, True])
def test_what_is_dropped_follows_the_images_own_seed(whole):
    seeds = np.random.default_rng(0).integers(0, 2**30, (4000, 2), np.int32)
    layer = SeededDropout(0.2, whole)

    def twice(seeds):
        with dropout_seeded_by(None, seeds):
            return [layer(tf.ones([len(seeds), 5]), training=True) for _ in range(2)]

    first, second = np.array(twice(seeds))
    assert set(first.ravel()) == {0, 1.25}
    assert np.mean(first == 0) == pytest.approx(0.2, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.04, abs=0.01)
    assert np.mean(first[:, 0] != first[:, 1]) == pytest.approx(0 if whole else 0.32, abs=0.03)
    np.testing.assert_array_equal(tf.function(twice, jit_compile=True)(seeds[7:9])[0], first[7:9])
    np.testing.assert_array_equal(layer(tf.ones([9, 5]), training=False), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Model.name": "vit_s16", "Input.image_size": 100}, "patches of 16"),
        ({"Model.name": "vit_s16", "Input.eval_image_size": 256}, "one size"),
        ({"Model.name": "resnet_rs50", "Model.blur": True}, "built-in ResNets"),
        ({"Model.name": "vgg16", "Model.stochastic_depth": 0.1}, "cannot be added to vgg16"),
    ],
)
def test_what_a_network_cannot_do_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Config().updated(settings)
