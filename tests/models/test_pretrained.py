import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

import trainer
from tests.support import data, runs, torch_style
from trainer import load_config
from trainer.errors import UsageError
from trainer.models import pretrained
from trainer.models.torch_format import to_torch
from trainer.runs.starting_point import for_timing


@pytest.fixture(scope="module")
def tensors():
    return torch_style.state_dict(classes=3)


def load(tmp_path, tensors, card=None):
    save_file(tensors, tmp_path / "model.safetensors")
    if card is not None:
        (tmp_path / "config.json").write_text(card if isinstance(card, str) else json.dumps(card))
    return pretrained.load(str(tmp_path))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_tensor_comes_back(tmp_path, tensors, dtype):
    stored = {f"module._orig_mod.{name}": value.astype(dtype) for name, value in tensors.items()}
    found = load(tmp_path, stored | {"module.bn1.num_batches_tracked": np.array(7)})
    assert (found.name, found.classes) == ("resnet18", ["0", "1", "2"])
    again = to_torch("resnet18", found.variables)
    assert len(again) == len(tensors) + 20, "and a counter for each batch norm"
    for name, value in tensors.items():
        np.testing.assert_array_equal(again[name], value.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.se.fc1.weight": np.ones(3, "f")}, r"layer1.0.se.fc1.weight has no place"),
        ({"layer3.1.bn2.running_var": None}, r"layer3.1.bn2.running_var is missing"),
        ({"fc.weight": None}, r"fc.weight is missing"),
        ({"conv1.weight": np.ones((64, 1, 7, 7), "f")}, r"\(64, 1, 7, 7\), not \(64, 3, 7, 7\)"),
        ({"bn1.bias": np.full(64, np.nan, "f")}, r"bn1.bias does not hold finite"),
        ({"bn1.bias": np.ones(64, np.int8)}, r"as I8"),
    ],
)
def test_a_tensor_without_a_place_is_named(tmp_path, tensors, change, message):
    with pytest.raises(UsageError, match=message):
        load(
            tmp_path, {key: value for key, value in (tensors | change).items() if value is not None}
        )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_files_are_refused_and_a_pickle_is_never_run(tmp_path, tensors):
    trap = pickle.dumps(Trap(tmp_path / "sprung"), protocol=2)
    for name, content, message in [
        ("weights.pth", trap, "is a pickle"),
        ("model.keras", b"PK\x03\x04", "is a Keras file.*--format safetensors"),
        ("weights", b"\x89HDF\r\n", "is a Keras file"),
        ("model.onnx", b"\x08\x08", "is a graph for serving"),
        ("lfs.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("disguised.safetensors", trap, "is a pickle"),
        ("cut.safetensors", save(tensors)[:-9], "not a whole safetensors file"),
        ("empty.safetensors", b"", "not a whole safetensors file"),
        (
            "other.safetensors",
            save({"resnet.embedder.weight": np.ones(1)}),
            "does not hold a ResNet",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            pretrained.load(str(data.write(tmp_path / name, content)))
    assert not (tmp_path / "sprung").exists()


def test_timms_description_is_followed(tmp_path, tensors):
    card = {"architecture": "resnet18", "label_names": list("xyz")}
    found = load(tmp_path, tensors, card | {"pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}})
    assert (found.classes, runs.with_weights(found.source).input.mean) == (
        list("xyz"),
        (0.5, 0.5, 0.5),
    )
    for wrong, message in [
        (
            card | {"architecture": "resnetblur18"},
            "is a resnetblur18, which cannot be computed exactly",
        ),
        (card | {"architecture": "resnet34"}, "holds a resnet18, but is described as a resnet34"),
        (card | {"label_names": ["x"]}, "names 1 classes for 3 outputs"),
        ("{", "is damaged"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(tmp_path, tensors, wrong)


def test_timms_transform_holds_for_evaluating_and_for_fine_tuning(tmp_path, tensors):
    given = {"input_size": [3, 160, 160], "crop_pct": 0.95, "interpolation": "bicubic"}
    found = load(tmp_path, tensors, {"pretrained_cfg": given})
    fine_tuning = {"Model.weights": tmp_path, "Recipe.fine_tuning": False}
    for config in (runs.with_weights(found.source), for_timing(load_config([], fine_tuning))):
        options = config.input
        assert (options.image_size, options.eval_crop_fraction) == (160, 0.95)
        assert (options.resize_method, options.eval_transform) == ("bicubic", "resize_first")
    with pytest.raises(UsageError, match="all that can be reproduced"):
        load(tmp_path, tensors, {"pretrained_cfg": given | {"crop_mode": "border"}})


def test_bindings_beat_the_defaults_but_cannot_change_the_network(tmp_path, tensors):
    found = load(tmp_path, tensors)
    options = runs.with_weights(found.source).input
    assert (options.eval_transform, options.resize_method) == ("resize_first", "bilinear")
    assert (
        runs.with_weights(found.source, {"Input.resize_method": "bicubic"}).input.resize_method
        == "bicubic"
    )
    for binding in ({"Model.name": "resnet50"}, {"Model.version": "v1"}, {"Model.blur": True}):
        with pytest.raises(UsageError, match=f"was trained with {next(iter(binding))}"):
            runs.with_weights(found.source, binding)


@pytest.mark.parametrize(
    "card",
    [
        {"architecture": "resnet18", "mean": [0.5] * 3, "labels": ["z", "y", "x"]},
        {"pretrained_cfg": {"mean": [0.5] * 3, "label_names": ["z", "y", "x"]}},
        {"pretrained_cfg": {"mean": [0.5] * 3}, "label_names": {"2": "x", "0": "z", "1": "y"}},
    ],
)
def test_timms_descriptions_are_read_as_timm_reads_them(tmp_path, tensors, card):
    head = {"fc.weight": tensors["fc.weight"][:3], "fc.bias": tensors["fc.bias"][:3]}
    save_file(tensors | head, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(card | {"model_args": {"drop_rate": 0.1}}))
    found = pretrained.load(str(tmp_path))
    assert (found.classes, found.settings["Input.mean"]) == (["z", "y", "x"], [0.5] * 3)
    (tmp_path / "config.json").write_text(json.dumps(card | {"model_args": {"act_layer": "silu"}}))
    with pytest.raises(UsageError, match="act_layer = 'silu'"):
        pretrained.load(str(tmp_path))


@pytest.mark.parametrize(
    ("mean", "std", "classes", "refused"),
    [
        ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], 1000, False),
        (0.5, 0.5, 1000, True),
        (0, 1, 1000, True),
        (0, 1, 3, False),
        (0, 1 / 255, 3, True),
    ],
)
@pytest.mark.parametrize("card", [None, {"architecture": "resnet18"}])
def test_weights_of_other_pixels_are_refused_unless_they_state_them(
    tmp_path, tensors, mean, std, classes, refused, card
):
    """The first batch norm gets the statistics of patches of ImageNet's average colour."""
    patches = np.random.default_rng(0).normal([0.485, 0.456, 0.406], 0.22, (2000, 7, 7, 3))
    answers = np.einsum("nhwc,ochw->no", (patches - mean) / std, tensors["conv1.weight"])
    own = {"bn1.running_mean": answers.mean(0), "bn1.running_var": answers.var(0)}
    own |= {"fc.weight": np.zeros((classes, 512)), "fc.bias": np.zeros(classes)}
    found = load(tmp_path, tensors | own, card)
    if refused:
        with pytest.raises(UsageError, match="Bind Input.mean and Input.std"):
            runs.with_weights(found.source)
    else:
        assert runs.with_weights(found.source).input.mean == (0.485, 0.456, 0.406)
    assert runs.with_weights(found.source, {"Input.mean": (0, 0, 0)}).input.mean == (0, 0, 0)


def test_a_description_is_of_the_folders_only_weights_whatever_their_name(tmp_path, tensors):
    save_file(tensors, path := tmp_path / "mine.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"label_names": list("xyz")}))
    assert pretrained.load(str(path)).classes == list("xyz")
    (tmp_path / "other.safetensors").touch()
    assert pretrained.load(str(path)).classes == list("012")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["config.json", "optimizer.pt", "pytorch_model.bin"], "Its pytorch_model.bin is a pickle"),
        (["model.safetensors.index.json", "model-1-of-2.safetensors"], "split over several files"),
        (["saved_model.pb"], "is a graph for serving"),
        (["mine.safetensors"], "Name the file itself, such as mine.safetensors"),
    ],
)
def test_a_folder_without_the_usual_file_is_refused_for_what_it_holds(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=message):
        pretrained.load(str(tmp_path))


@pytest.mark.parametrize("prefix", ["model.", "timm_model.", "module.net.backbone."])
def test_what_a_wrapper_puts_before_every_name_is_passed_over(tmp_path, tensors, prefix):
    wrapped = load(tmp_path, {prefix + name: value for name, value in tensors.items()})
    np.testing.assert_equal(wrapped.variables, load(tmp_path, tensors).variables)


def probabilities(weights, picture):
    config = load_config([], {"Model.weights": weights})
    [found] = trainer.predict(config, data.write(weights / "a.png", picture))["predictions"]
    return {one["class"]: one["probability"] for one in found["top"]}


@pytest.mark.parametrize(
    ("logits", "card", "expected"),
    [
        ([4, 3, -4], {"problem_type": "multi_label_classification"}, [0.982, 0.953, 0.018]),
        ([4, 3, -4], {"problem_type": "single_label_classification"}, [0.731, 0.269, 0]),
        ([-3], {}, [0.047]),
    ],
)
def test_a_model_keeps_its_output_function(tmp_path, tensors, logits, card, expected):
    head = {"fc.weight": np.zeros((len(logits), 512), "f"), "fc.bias": np.array(logits, "f")}
    names = list("abc"[: len(logits)])
    wrapper = {"model_type": "timm_wrapper", "architecture": "resnet18", "label_names": names}
    load(tmp_path, tensors | head, wrapper | card)
    found = probabilities(tmp_path, data.solid((9, 9, 9)))
    assert [found[name] for name in names] == pytest.approx(expected, abs=1e-3)


def test_a_regressor_is_only_a_starting_point(tmp_path, tensors):
    with pytest.raises(UsageError, match="trained for regression"):
        load(tmp_path, tensors, {"problem_type": "regression"})
    assert pretrained.load(str(tmp_path), new_head=True).name == "resnet18"
