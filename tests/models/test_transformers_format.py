"""ResNets as Transformers saves them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import torch_style
from trainer.config import Config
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
    options = found.configure(Config()).input
    assert (options.image_size, options.eval_crop_fraction, options.resize_method) == (
        160,
        0.95,
        "bicubic",
    )
    assert (options.mean, options.std) == ((0.4,) * 3, (0.5,) * 3)
    assert load(folder, {"id2label": {n: f"moth {n}" for n in range(1000)}}).classes[7] == "moth 7"
    assert (
        load(folder, {"downsample_in_bottleneck": True}).configure(Config()).model.version == "v1"
    )


@pytest.mark.parametrize(
    ("card", "processor", "message"),
    [
        ({"hidden_act": "silu"}, {}, "hidden_act = 'silu'"),
        ({"downsample_in_first_stage": True}, {}, "downsample_in_first_stage"),
        ({}, {"size": 384}, "does not describe"),
        ({}, {"do_normalize": False}, "does not describe"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, card, processor, message):
    with pytest.raises(UsageError, match=message):
        load(folder, card, PROCESSOR | processor)
