"""A file means what a viewer shows, in every command and in every export."""

import runpy
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from tests.datasets.test_forms import opened
from tests.support import data, kinds, runs
from tests.support.kinds import COLOUR, IN_TENSORFLOW, KINDS
from trainer.config import Input
from trainer.datasets import pictures
from trainer.errors import UsageError
from trainer.inference import preprocess
from trainer.pipeline import crops, transforms
from trainer.pipeline.decoding import whole
from trainer.pipeline.readers import create_reader


def with_kinds(root, files, classes=data.CLASSES):
    """As validation images of the first class."""
    data.write_folders(root, {"train": data.pictures(24, 0), "val": data.pictures(3, 1)}, classes)
    for name, (content, _) in files.items():
        data.write(root / "val" / classes[0] / name, content)
    return root


def through_the_pipeline(root, **options):
    split = opened(root, **options).splits["validation"]
    reader, names = create_reader(split), [name.rpartition("/")[2] for name in split.file_names()]
    open_image = reader.opener()
    images = reader.in_order(0, split.images).map(lambda item: open_image(item)[0](whole))
    return dict(zip(names, images.as_numpy_iterator(), strict=True))


def assert_shown(found, files, within):
    for name, (_, shown) in files.items():
        assert found[name].shape == shown.shape, name
        assert np.abs(found[name] - np.float32(shown)).mean() < within, name


@pytest.mark.parametrize("form", ["loose", "shards", "decoded"])
def test_every_kind_is_read_as_shown(tmp_path, form):
    root = with_kinds(tmp_path / "loose", KINDS)
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    if form != "loose":
        trainer.prepare(root, tmp_path / form, decoded=form == "decoded")
    assert_shown(through_the_pipeline(tmp_path / form), KINDS, 1.5 if form == "shards" else 0.8)
    assert opened(tmp_path / form).pixel_settings == {"Input.sample_range": kinds.DEEP_RANGE}
    assert (
        trainer.verify(trainer.load_config([], {"Input.data_dir": tmp_path / form}))["problems"]
        == []
    )
    assert {path: path.read_bytes() for path in root.rglob("*.*")} == before


def test_records_that_were_never_prepared_are_read_as_shown_too(tmp_path):
    data.write_shards(tmp_path, "train", data.pictures(6, 0), [6])
    features = (
        {"image/encoded": content, "image/class/label": 1, "image/filename": name}
        for name, (content, _) in IN_TENSORFLOW.items()
    )
    data.write_records(tmp_path / "validation-00000-of-00001", map(data.example, features))
    assert_shown(through_the_pipeline(tmp_path), IN_TENSORFLOW, 0.8)


def test_floats_and_heic(tmp_path, monkeypatch):
    files = {
        "float.tif": kinds.FLOAT,
        "phone.heic": (data.encode(COLOUR, "HEIF", quality=95), COLOUR),
    }
    assert_shown(through_the_pipeline(with_kinds(tmp_path / "a", files)), files, 2)
    with pytest.raises(UsageError, match="both float and integer.*Input.sample_range"):
        opened(with_kinds(tmp_path / "b", KINDS | files))
    monkeypatch.setattr(pictures, "_FORMATS", ["JPEG", "TIFF"])
    with pytest.raises(UsageError, match=r"phone.heic cannot be read.*resnet-trainer\[heic]"):
        opened(with_kinds(tmp_path / "c", files))


def test_imagenet_and_the_old_settings_keep_the_pixels_as_stored(tmp_path):
    files = {name: KINDS[name] for name in ("turned 6.jpg", "alpha.png", "plain.bmp")}
    stored = files | {"turned 6.jpg": (b"", np.rot90(COLOUR)), "alpha.png": (b"", COLOUR)}
    root = with_kinds(tmp_path / "a", files, ["n01440764", "n01443537", "n01484850"])
    assert_shown(through_the_pipeline(root), stored, 0.8)
    old = {"upright": False, "transparency": "drop"}
    assert_shown(through_the_pipeline(with_kinds(tmp_path / "b", files), **old), stored, 0.8)


def test_a_huge_photograph_is_shrunk_once_and_again_when_it_changes(tmp_path, caplog):
    def photograph(pixels):
        return kinds.turned(np.asarray(Image.fromarray(pixels).resize((1600, 1200))), 6, "JPEG")

    root = with_kinds(tmp_path, {"huge.jpg": (photograph(COLOUR), None)})
    for pixels in (COLOUR, COLOUR, kinds.GREY):
        if pixels is not COLOUR:
            data.write(root / "val/blue/huge.jpg", photograph(pixels))
        shown = np.asarray(Image.fromarray(pixels).resize((683, 512)))
        assert_shown(through_the_pipeline(root), {"huge.jpg": (b"", shown)}, 1.5)
    assert caplog.text.count("Converting 1 ") == 2


def test_a_set_of_one_flat_colour_is_refused(tmp_path):
    for number in range(12):
        drawing = np.zeros((9 + number, 9, 4), np.uint8)
        drawing[number % 9, :, 3] = 255
        split, name = "train" if number > 3 else "val", "ab"[number % 2]
        data.write(tmp_path / split / name / f"{number}.png", data.encode(drawing, "PNG"))
    assert opened(tmp_path).problems == []
    with pytest.raises(UsageError, match=r"one flat colour, \(0, 0, 0\).*Input.transparency"):
        opened(tmp_path, transparency="drop")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("as_shown")
    huge = np.asarray(Image.fromarray(COLOUR).resize((1600, 1200)))
    with_kinds(folder / "data", KINDS | {"huge.jpg": (kinds.turned(huge, 8, "JPEG"), None)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESNET_TRAINER_CACHE", str(folder / "cache"))
        runs.train(folder / "data", folder / "run", {"Input.eval_transform": "whole"})
    return folder


def test_predict_the_saved_model_and_the_script_agree_on_every_kind(trained, tmp_path, processes):
    config = trainer.load_config([], {"Run.model_dir": trained / "run"})
    files = {name: trained / "data/val/blue" / name for name in [*KINDS, "huge.jpg"]}
    trainer.export(config, tmp_path / "out", "savedmodel")
    loaded = tf.saved_model.load(tmp_path / "out")
    script = runpy.run_path(tmp_path / "out/preprocess.py")["preprocess"]

    def probabilities(signature, **inputs):
        return tf.nn.softmax(loaded.signatures[signature](**inputs)["logits"])[0].numpy()

    predictions = trainer.predict(config, files.values())["predictions"]
    for (name, path), prediction in zip(files.items(), predictions, strict=True):
        wanted = [g["probability"] for g in sorted(prediction["top"], key=lambda g: g["class"])]
        shown = np.float32(KINDS.get(name, (b"", COLOUR))[1])
        small = tf.image.resize(shown, (16, 16), "bicubic")
        assert np.abs(script(path) - small).mean() < 1.5, name
        found = [probabilities("pixels", pixels=script(path)[None])]
        if name in IN_TENSORFLOW or name == "huge.jpg":
            found.append(
                probabilities("serving_default", image_bytes=tf.constant([path.read_bytes()]))
            )
        np.testing.assert_allclose(found, [wanted] * len(found), atol=2e-3, err_msg=name)

    check = (
        "import sys, preprocess; sys.exit('trainer' in sys.modules or 'tensorflow' in sys.modules)"
    )
    processes.program(sys.executable, "-c", check, cwd=tmp_path / "out").ends_with(0)


def test_a_run_keeps_its_range_and_will_not_change_its_reading_unasked(trained, tmp_path):
    settings = runs.read_json(trained / "run/run.json")["settings"]
    assert (settings["Input.sample_range"], settings["Input.shrink_to"]) == ([7000, 7510], 512)
    run, own = shutil.copytree(trained / "run", tmp_path / "run"), {"Input.eval_transform": "whole"}
    assert runs.train(trained / "data", run, own)["status"] == "completed"
    with pytest.raises(UsageError, match="Input.upright: was 'auto', now False"):
        runs.train(trained / "data", run, own | {"Input.upright": False})


@pytest.mark.parametrize("transform", ["crop_first", "resize_first", "whole"])
def test_the_script_crops_and_resizes_as_the_pipeline_does(transform):
    random = np.random.default_rng(0)
    for method in ("bilinear", "bicubic", "area"):
        for antialias in (False, True):
            image = random.integers(0, 256, (*random.integers(12, 90, 2), 3), np.uint8)
            options = Input(
                image_size=24,
                eval_transform=transform,
                resize_method=method,
                antialias=antialias,
                eval_crop_fraction=0.95,
            )
            wanted = transforms.evaluation_image(data.encode(image, "PNG"), options)
            found = preprocess.cropped(image, 24, transform, 0.95, method, antialias)
            np.testing.assert_allclose(found, wanted, atol=1, err_msg=f"{method} {antialias}")


def test_training_crops_of_a_whole_picture_have_about_its_shape():
    options = Input(crop_sampler="squeezed", crop_area=(0.35, 1))
    one = tf.function(lambda n: crops.random_window(tf.constant([90, 360, 3]), [n, 0], options))
    draws = tf.random.stateless_uniform([200, 10, 4], [0, 0])
    for windows in (
        np.array([one(tf.constant(n)) for n in range(200)]),
        crops.random_windows(tf.constant([[90, 360]] * 200), draws, options).numpy(),
    ):
        _, _, heights, widths = windows.T
        assert 2.9 < (widths / heights).min() < 3.3 and 4.9 < (widths / heights).max() < 5.5
        assert 0.34 < (widths * heights / (90 * 360)).min() < 0.4
