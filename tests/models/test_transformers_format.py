"""ResNets as Transformers saves them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import runs, torch_style
from trainer.datasets.labels.classes import imagenet_names
from trainer.errors import UsageError
from trainer.models import pretrained

PROCESSOR = {
    "size": {"shortest_edge": 160},
    "crop_pct": 0.95,
    "resample": 3,
    "image_mean": [0.4] * 3,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage in range(4):
        for block in range(2):
            ours, theirs = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            for place, (short, long) in enumerate(
                [("conv", "convolution"), ("bn", "normalization")]
            ):
                layers[f"{ours}.downsample.{place}"] = f"{theirs}.shortcut.{long}"
                layers |= {f"{ours}.{short}{n + 1}": f"{theirs}.layer.{n}.{long}" for n in (0, 1)}
    layers = {ours: f"resnet.{theirs}" for ours, theirs in layers.items()} | {"fc": "classifier.1"}
    root, tensors = tmp_path_factory.mktemp("transformers"), torch_style.state_dict()
    save_file(tensors, root / "torchvision.safetensors")
    parts = ((key.rsplit(".", 1), value) for key, value in tensors.items())
    save_file(
        {f"{layers[layer]}.{kind}": v for (layer, kind), v in parts}, root / "model.safetensors"
    )
    return root


def load(folder, card=None, processor=PROCESSOR):
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet"} | (card or {})))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return pretrained.load(str(folder))


def test_the_tensors_classes_and_preprocessing_are_taken(folder):
    synonyms = {n: f"{name}, something else" for n, name in enumerate(imagenet_names().values())}
    found = load(folder, {"id2label": synonyms})
    np.testing.assert_equal(
        found.variables, pretrained.load(str(folder / "torchvision.safetensors")).variables
    )
    assert found.classes[1] == "n01443537"
    options = runs.with_weights(found.source).input
    assert (options.image_size, options.eval_crop_fraction, options.resize_method) == (
        160,
        0.95,
        "bicubic",
    )
    assert (options.mean, options.std) == ((0.4,) * 3, (0.5,) * 3)
    assert load(folder, {"id2label": {n: f"moth {n}" for n in range(1000)}}).classes[7] == "moth 7"
    assert (
        runs.with_weights(load(folder, {"downsample_in_bottleneck": True}).source).model.version
        == "v1"
    )


@pytest.mark.parametrize(
    ("card", "processor", "message"),
    [
        ({"hidden_act": "silu"}, {}, "hidden_act = 'silu'"),
        ({"downsample_in_first_stage": True}, {}, "downsample_in_first_stage"),
        ({}, {"image_processor_type": "MobileViTImageProcessor"}, "which is not reproduced"),
        ({}, {"do_normalize": False}, "does not describe"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, card, processor, message):
    with pytest.raises(UsageError, match=message):
        load(folder, card, PROCESSOR | processor)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"image_processor_type": "ViTImageProcessorFast"}, (224, "whole", "bilinear", 0.5)),
        ({"image_processor_type": "BitImageProcessor"}, (224, "resize_first", "bicubic", 0.48)),
        ({"feature_extractor_type": "ConvNextFeatureExtractor"}, (384, "whole", "bicubic", 0.5)),
    ],
)
def test_a_processor_is_read_with_the_defaults_of_its_own_class(folder, processor, expected):
    own = runs.with_weights(load(folder, processor=processor).source).input
    assert (
        own.image_size,
        own.eval_transform,
        own.resize_method,
        round(own.mean[0], 2),
    ) == expected


def test_a_checkpoint_without_its_processor_is_told_which_file_it_lacks(folder):
    load(folder)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(UsageError, match="has no preprocessor_config.json beside it.*Copy"):
        pretrained.load(str(folder))
