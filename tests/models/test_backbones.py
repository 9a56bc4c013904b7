"""ViT, DeiT, DINOv2 and ConvNeXt, shrunk, beside forward passes in NumPy."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import trainer
from tests.support import backbones, runs
from tests.support.backbones import CONVNEXT, DEIT3, DINOV2, DISTILLED, REGISTERS, VIT, Reference
from trainer.config import Config
from trainer.errors import UsageError
from trainer.models import pretrained

SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
LAYERS = {
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "attn.proj": "attention.output.dense",
}
OF_VIT = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
EMBEDDINGS = {
    "cls_token": "cls_token",
    "pos_embed": "position_embeddings",
    "dist_token": "distillation_token",
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    backbones.shrink(monkeypatch)


def image(side):
    return np.random.default_rng(1).normal(size=(side, side, 3)).astype(np.float32)


def logits(weights, side, **settings):
    config = Config().updated({"Model.weights": weights, **settings})
    return trainer.load_model(config)(image(side)[None])[0]


def as_transformers_saves(folder, tensors, model_type, task, processor, **card):
    heads = {"head": "classifier"}
    if "Teacher" in task:
        heads = {"head": "cls_classifier", "head_dist": "distillation_classifier"}
    layers = LAYERS | ({} if model_type == "dinov2" else OF_VIT)
    body = {"embeddings.mask_token": np.ones((1, 12), "f")}
    for key, value in tensors.items():
        layer, _, kind = key.rpartition(".")
        block = f"encoder.layer.{layer[7]}." if layer.startswith("blocks.") else ""
        layer = layer[9:] if block else layer
        if key in EMBEDDINGS:
            body[f"embeddings.{EMBEDDINGS[key]}"] = value
        elif layer == "attn.qkv":
            for part, third in zip(("query", "key", "value"), np.split(value, 3), strict=True):
                body[f"{block}attention.attention.{part}.{kind}"] = third
        elif kind == "gamma":
            body[f"{block}layer_scale{layer[-1]}.lambda1"] = value
        elif not layer.startswith("head"):
            body[f"{block}{layers.get(layer, layer)}.{kind}"] = value
    stored = {f"{model_type}.{key}": value for key, value in body.items()}
    for timms, own in heads.items():
        stored |= {f"{own}.{kind}": tensors[f"{timms}.{kind}"] for kind in ("weight", "bias")}
    save_file(stored, folder / "model.safetensors")
    card = {"model_type": model_type, "architectures": [task]} | SIZES | card
    (folder / "config.json").write_text(json.dumps(card))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


@pytest.mark.parametrize("name", [VIT, DISTILLED, DEIT3, DINOV2, REGISTERS, CONVNEXT])
def test_timms_weights_and_their_export_give_the_same_logits(name, tmp_path):
    tensors, side = backbones.state_dict(name), 2 * backbones.patch_size(name)
    weights, expected = backbones.save(tmp_path, name, tensors), Reference(tensors).logits
    np.testing.assert_allclose(logits(weights, side), expected(image(side)), atol=2e-5)

    config = Config().updated({"Model.weights": weights})
    path = trainer.export(config, tmp_path / "out", "safetensors")["safetensors"]
    exported = load_file(path)
    assert {k: v.shape for k, v in exported.items()} == {k: v.shape for k, v in tensors.items()}
    found = Reference(exported).logits(image(side))
    np.testing.assert_allclose(found, expected(image(side)), atol=2e-5)
    np.testing.assert_equal(pretrained.load(path).variables, pretrained.load(weights).variables)


@pytest.mark.parametrize(
    ("name", "model_type", "task"),
    [
        (VIT, "vit", "ViTForImageClassification"),
        (DISTILLED, "deit", "DeiTForImageClassification"),
        (DISTILLED, "deit", "DeiTForImageClassificationWithTeacher"),
        (DINOV2, "dinov2", "Dinov2ForImageClassification"),
    ],
)
def test_transformers_weights_give_the_same_logits(name, model_type, task, tmp_path):
    tensors, side = backbones.state_dict(name), 2 * backbones.patch_size(name)
    reference = Reference(tensors, epsilon=0.1)
    tokens = reference.tokens(image(side))
    if name == DINOV2:
        tensors["head.weight"] = np.random.default_rng(2).normal(size=(3, 24)).astype("f")
        expected = reference.linear("head", np.concatenate([tokens[0], tokens[1:].mean(0)]))
    elif "Teacher" in task:
        expected = reference.logits(image(side))
    else:
        expected = reference.linear("head", tokens[0])
    processor = {"size": side, "crop_size": side}
    weights = as_transformers_saves(
        tmp_path, tensors, model_type, task, processor, layer_norm_eps=0.1
    )
    np.testing.assert_allclose(logits(weights, side), expected, atol=2e-5)


@pytest.mark.parametrize("after", [3, 7])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_position_embeddings_are_resampled_as_their_library_does(library, after, tmp_path):
    """PyTorch's antialiased bicubic is Pillow's, and its plain one is OpenCV's."""
    tensors, grid = backbones.state_dict(VIT), np.random.default_rng(3).normal(size=(12, 5, 5))

    def with_positions(planes):
        rows = np.reshape(planes, (12, -1)).T[None].astype("f")
        rows = np.concatenate([tensors["pos_embed"][:, :1], rows], 1)
        return tensors | {"pos_embed": np.ascontiguousarray(rows)}

    if library == "timm":
        weights = backbones.save(tmp_path, VIT, with_positions(grid))
        planes = [
            Image.fromarray(p.astype("f")).resize((after, after), Image.BICUBIC) for p in grid
        ]
    else:
        task = "ViTForImageClassification"
        weights = as_transformers_saves(tmp_path, with_positions(grid), "vit", task, {"size": 80})
        planes = [cv2.resize(p, (after, after), interpolation=cv2.INTER_CUBIC) for p in grid]
    expected = Reference(with_positions(np.array(planes))).logits(image(16 * after))
    found = logits(weights, 16 * after, **{"Input.image_size": 16 * after})
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("model_type", "processor", "expected"),
    [
        ("vit", {"size": 32}, (32, "whole", 0.875, "bilinear")),
        (
            "vit",
            {"size": {"height": 48, "width": 48}, "resample": 3},
            (48, "whole", 0.875, "bicubic"),
        ),
        (
            "dinov2",
            {"size": {"shortest_edge": 56}, "crop_size": {"height": 28, "width": 28}},
            (28, "resize_first", 0.5, "bicubic"),
        ),
        ("deit", {"size": 64, "crop_size": 48}, (48, "resize_first", 0.75, "bicubic")),
    ],
)
def test_transformers_processors_are_followed(model_type, processor, expected, tmp_path, caplog):
    name = {"vit": VIT, "deit": DISTILLED, "dinov2": DINOV2}[model_type]
    tensors = backbones.state_dict(name)
    weights = as_transformers_saves(tmp_path, tensors, model_type, "Model", processor)
    own = runs.with_weights(weights).input
    found = own.image_size, own.eval_transform, own.eval_crop_fraction, own.resize_method
    assert found == expected
    assert ("only square pictures" in caplog.text) == (model_type == "deit")


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ({"architecture": "vit_base_patch16_clip_224"}, "is a vit_base_patch16_clip_224, which"),
        ({"architecture": "vit_giant_patch14_dinov2"}, "cannot be computed exactly"),
        ({"architecture": "convnextv2_tiny"}, "cannot be computed exactly"),
        ({"architecture": "resnetaa50"}, "cannot be computed exactly"),
        ({"architecture": VIT, "global_pool": "avg"}, "global_pool = 'avg'"),
        ({"architecture": VIT, "model_args": {"num_heads": 4}}, "num_heads = 4"),
        ({"architecture": CONVNEXT, "model_args": {"act_layer": "silu"}}, "act_layer = 'silu'"),
        ({"architecture": VIT, "pretrained_cfg": {"crop_mode": "border"}}, "can be reproduced"),
        ({"model_type": "swin"}, "is a swin, which"),
        ({"model_type": "vit", "hidden_act": "gelu_new"}, "hidden_act = 'gelu_new'"),
        ({"model_type": "vit", "qkv_bias": False}, "qkv_bias = False"),
        ({"model_type": "vit", "num_attention_heads": 8}, "heads 8, .* none of the usual sizes"),
        ({"model_type": "vit", "architectures": ["ViTForMaskedImageModeling"]}, "neither a back"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn = True"),
        ([], "is damaged"),
    ],
)
def test_an_inexact_variant_is_refused_before_its_weights_are_fetched(card, message, served):
    files = {"config.json": json.dumps(card).encode(), "preprocessor_config.json": b"{}"}
    served.commits[served.main], served.download_fails = files | {"model.safetensors": b""}, True
    with pytest.raises(UsageError, match=message):
        pretrained.load("someone/something", new_head=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (VIT, {"blocks.0.ls1.gamma": np.ones(12, "f")}, "blocks.0.ls1.gamma has no place"),
        (VIT, {"pos_embed": np.ones((1, 7, 12), "f")}, r"pos_embed is \(1, 7, 12\)"),
        (REGISTERS, {"reg_token": None}, "reg_token is missing"),
        (DINOV2, {"head.weight": None, "head.bias": None}, "without a head.*train --weights"),
        (CONVNEXT, {"head.norm.bias": np.full(32, np.inf, "f")}, "does not hold finite"),
    ],
)
def test_tensors_that_do_not_fit_are_named(name, change, message, tmp_path):
    tensors = {k: v for k, v in (backbones.state_dict(name) | change).items() if v is not None}
    with pytest.raises(UsageError, match=message):
        runs.with_weights(backbones.save(tmp_path, name, tensors))


def test_a_transformer_needs_its_description(tmp_path):
    save_file(backbones.state_dict(VIT), tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="put the config.json of a ViT"):
        pretrained.load(str(tmp_path))
    backbones.save(
        tmp_path, VIT, backbones.state_dict(VIT), pretrained_cfg={"input_size": [32, 32]}
    )
    with pytest.raises(UsageError, match="Bind Input.mean and Input.std"):
        runs.with_weights(tmp_path)


def test_settings_without_an_effect_are_refused():
    for key, value in (("Model.pooling", "token_and_mean"), ("Model.layer_norm_epsilon", 1e-5)):
        with pytest.raises(UsageError, match=f"{key} has no effect on resnet50"):
            Config().updated({key: value})
