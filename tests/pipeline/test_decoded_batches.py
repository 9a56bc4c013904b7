"""Batches from decoded data, against the image files that it was made from."""

import dataclasses
import mmap
import types

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.datasets.test_forms import opened
from tests.datasets.test_prepare import prepared
from tests.pipeline.test_order import operations
from tests.pipeline.test_transforms import augmented, gradient_picture, noise, spans
from tests.support import data
from trainer.config import Input
from trainer.datasets.formats.decoded import DecodedSplit
from trainer.datasets.pixel_files import PixelIndex
from trainer.pipeline import batches, crops, decoded_batches, order, pixel_map
from trainer.pipeline.pixel_map import map_pixels
from trainer.records.manifest import Shard
from trainer.runtime import machine

SIZES = [(1, 1), (3, 90), (20, 25), (40, 54), (54, 64), (70, 50), (150, 120), (200, 9), (33, 97)]
PICTURES = [noise(*size) for size in SIZES]


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """Each picture is a class of its own, and 207 of them make two files of pixels."""
    root = tmp_path_factory.mktemp("sizes")
    samples = [(data.encode(picture, "PNG"), n) for n, picture in enumerate(PICTURES)]
    others = [(data.encode(picture * 7, "PNG"), n) for n, picture in enumerate(PICTURES)]
    data.write_folders(root / "files", {"train": samples * 23, "val": others}, list("abcdefghi"))
    prepared(root / "files", root / "decoded", decoded=True)
    return opened(root / "files").splits, opened(root / "decoded").splits


@settings(max_examples=40)
@given(st.integers(0, 206), st.data())
def test_any_window_holds_the_pictures_own_pixels(forms, number, draws):
    split = forms[1]["train"]
    picture = PICTURES[split.labels[number]]
    top, left = (draws.draw(st.integers(0, side - 1)) for side in picture.shape[:2])
    height = draws.draw(st.integers(1, picture.shape[0] - top))
    width = draws.draw(st.integers(1, picture.shape[1] - left))
    window, expected = (
        tf.constant([top, left, height, width]),
        picture[top:, left:][:height, :width],
    )
    np.testing.assert_array_equal(map_pixels(split).crop(number, lambda _: window), expected)
    [canvas] = map_pixels(split).canvases(tf.constant([number]), window[None], 200, 160)
    np.testing.assert_array_equal(canvas[:height, left % 32 :][:, :width], expected)


@pytest.mark.parametrize("fits_memory", [True, False])
def test_the_device_gives_the_hosts_pixels(forms, monkeypatch, fits_memory):
    options = Input(image_size=32)
    labelled, on_host = augmented(forms[1]["train"], options, 192, batch_size=64)
    monkeypatch.setattr(machine, "can_cache", lambda _: fits_memory)
    split = dataclasses.replace(forms[1]["train"])
    batch, moved = augmented(split, options, 192, "device", batch_size=64)
    assert fits_memory or map_pixels(split).read_ahead
    assert 4 < np.all(batch["extent"] == 32, 1).sum() < 96, "some overflow the canvas"
    np.testing.assert_array_equal(batch["label"], labelled["label"])
    differences = np.abs(moved.pixels - on_host.pixels)
    assert differences.max() <= 1
    assert differences.mean() < 0.002


def test_data_that_does_not_fit_is_read_ahead_a_crop_at_a_time(forms, monkeypatch):
    libc, asked = pixel_map._libc, []
    spy = types.SimpleNamespace(mmap=libc.mmap, madvise=lambda *request: asked.append(request))
    monkeypatch.setattr(pixel_map, "_libc", spy)
    monkeypatch.setattr(machine, "can_cache", lambda _: False)
    split, options = dataclasses.replace(forms[1]["train"]), Input(image_size=32)
    augmented(split, options, 64, "device", batch_size=64)
    start = map_pixels(split)._files.address
    map_pixels(split).read_ahead.stop()

    stream = order.Stream(0, 64, range(64), 0, 16)
    step = next(decoded_batches.crops_by_step(split, stream, options).as_numpy_iterator())
    in_first_file = step["number"] < split.files[0].images
    assert in_first_file.sum() > 20
    for number, window in zip(*(step[k][in_first_file] for k in ("number", "window")), strict=True):
        (top, left, height, width), item = window.tolist(), split.item(number)
        row = item.size // item.shape[0]
        first = item.offset + top * row + left // 32 * 96
        end = item.offset + (top + height - 1) * row + -(-(left + width) // 32) * 96
        page = first - first % mmap.PAGESIZE
        assert (start + page, end - page, mmap.MADV_WILLNEED) in asked


@pytest.mark.parametrize("resize_on", ["host", "device"])
def test_a_row_is_the_same_on_any_worker_and_after_a_resume(forms, resize_on):
    split, options = forms[1]["train"], Input(image_size=32, mixup_alpha=1, cutmix_alpha=1)
    _, whole = augmented(split, options, 300, resize_on, batch_size=100)
    _, part = augmented(split, options, 4, resize_on, batch_size=100, rows=range(60, 64), step=2)
    for everything, some in zip(whole, part, strict=True):
        np.testing.assert_array_equal(everything[260:264], some)


@pytest.mark.parametrize("transform", ["crop_first", "resize_first"])
def test_evaluation_sees_exactly_what_it_sees_in_the_files(forms, transform):
    options = Input(image_size=24, eval_transform=transform)

    def by_label(splits):
        dataset = batches.validation_batches(splits["validation"], range(9), options, 12)
        batch = next(dataset.as_numpy_iterator())
        return np.sort(batch["label"]), batch["image"][np.argsort(batch["label"])]

    np.testing.assert_equal(by_label(forms[1]), by_label(forms[0]))
    assert by_label(forms[1])[0].tolist() == [-1] * 3 + list(range(9))


SAMPLERS = {
    "tpu_2018": Input(),
    "gpu_2018": Input(crop_area=(0.05, 1), crop_attempts=100, crop_fallback="whole"),
    "often giving up": Input(crop_area=(0.3, 0.9), crop_attempts=1, crop_min_cover=0.5),
    "torchvision": Input(crop_sampler="torchvision", crop_fallback="whole"),
    "torchvision giving up": Input(crop_sampler="torchvision", crop_attempts=1),
}
BOXES = [[0.1, 0.7, 0.3, 0.95], [0.5, 0.5, 0.5, 0.5], [0.8, 0.0, 1.0, 0.15]]


@pytest.mark.parametrize(
    ("sampler", "boxes"), [*((name, []) for name in SAMPLERS), ("gpu_2018", BOXES)]
)
def test_windows_have_the_distribution_of_those_from_jpegs(sampler, boxes):
    options, shapes, count = SAMPLERS[sampler], [(375, 500), (500, 190), (7, 9)], 4000
    numbers = tf.repeat(tf.range(3, dtype=tf.int64), count)
    sides = tf.gather(shapes, numbers)

    def one_window(seed, shape):
        given = tf.constant(boxes) if boxes else None
        return crops.random_window(tf.concat([shape, [3]], 0), [0, seed], options, given)

    singly = tf.data.Dataset.from_tensor_slices(sides).enumerate().map(one_window)
    expected = singly.batch(3 * count).get_single_element().numpy()
    index = PixelIndex.joined([PixelIndex.for_image(shape, 0, boxes, b"") for shape in shapes])
    draws = order.uniform_by_position(0, order.Draw.CROP, 0, 3 * count, (options.crop_attempts, 4))
    of_each = crops.Boxes(index).gather(numbers) if boxes else None
    found = crops.random_windows(sides, draws, options, of_each).numpy()

    def measures(windows):
        top, left, height, width = windows.T
        return [
            top,
            left,
            height,
            width,
            height * width,
            width / height,
            top + height,
            left + width,
        ]

    for ours, theirs in zip(np.split(found, 3), np.split(expected, 3), strict=True):
        for a, b in zip(measures(ours), measures(theirs), strict=True):
            assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@settings(max_examples=40)
@given(st.integers(1, 30_000), st.integers(1, 3000), st.sampled_from(list(SAMPLERS.values())))
def test_windows_lie_within_their_image(height, width, options):
    draws = tf.random.stateless_uniform([50, options.crop_attempts, 4], [height, width])
    draws = tf.concat([draws, 0 * draws[:1], 0 * draws[:1] + (1 - 2**-23)], 0)
    windows = crops.random_windows(tf.constant([[height, width]] * 52), draws, options).numpy()
    assert (windows[:, :2] >= 0).all() and (windows[:, 2:] > 0).all()
    assert (windows[:, :2] + windows[:, 2:] <= [height, width]).all()


def test_crops_cover_their_own_images_box_and_half_are_flipped(tmp_path):
    box = {"ymin": 0.0, "ymax": 0.2, "xmin": 0.8, "xmax": 1.01}
    plain = {"image/encoded": data.encode(gradient_picture(100, 100)), "image/class/label": 2}
    boxed = plain | {f"image/object/bbox/{side}": value for side, value in box.items()}
    records = [data.example(boxed | {"image/class/label": 1}), data.example(plain)]
    data.write_records(tmp_path / "source/train-00000-of-00001", records)
    others = [(data.solid((label, 2, 3)), label) for label in (0, 1)]
    data.write_shards(tmp_path / "source", "validation", others, [2], classes=None)
    prepared(tmp_path / "source", tmp_path / "decoded", decoded=True)
    options = Input(crop_boxes=True, crop_attempts=100, crop_fallback="whole")
    batch, result = augmented(opened(tmp_path / "decoded").splits["train"], options, 600, "host", 2)
    left, right, top, _ = spans(result.pixels)
    touches, has_box = (np.maximum(left, right) > 0.78) & (top < 0.22), batch["label"].numpy() == 0
    assert touches[has_box].all()
    assert touches[~has_box].mean() < 0.8
    assert 0.44 < np.mean(left > right) < 0.56


@pytest.mark.parametrize("resize_on", ["host", "device"])
def test_it_holds_no_python_and_has_the_shapes_of_the_trial_step(forms, resize_on):
    stream, options = order.Stream(0, 8, range(8), 0, 16), Input(image_size=32)
    dataset = batches.training_batches(forms[1]["train"], stream, options, 32, 4, resize_on)
    assert (
        dataset.element_spec == batches.noise_batches(options, 32, 4, resize_on, True).element_spec
    )
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert not [op for op in operations(dataset) if "PyFunc" in op or "Generator" in op]


def test_300_gigabytes_are_neither_copied_nor_out_of_reach(tmp_path):
    """The files are holes, apart from the last pixels of the last image."""
    side, images = 10_000, 1000
    size = images // 2 * side * 10_016 * 3
    files = [Shard(name=name, images=images // 2, bytes=size, sha256="") for name in "ab"]
    for file in files:
        with open(tmp_path / file.name, "wb") as out:
            out.seek(size - 17 * 3)
            out.write(b"RGB" + bytes(16 * 3))
    index = PixelIndex.joined([PixelIndex.for_image((side, side), 0, [], b"")] * images)
    split = DecodedSplit(str(tmp_path), files, index, index.labels, [])
    corner = map_pixels(split).crop(images - 1, lambda _: tf.constant([side - 1, side - 1, 1, 1]))
    assert corner.numpy().tobytes() == b"RGB"

    before = machine.memory_in_use()
    options = Input(image_size=32, crop_area=(1e-5, 2e-5), crop_min_cover=0)
    batch, _ = augmented(split, options, 4, "device", batch_size=4)
    assert batch["image"].shape == (4, 54, 96, 3)
    assert machine.memory_in_use() - before < machine.GIB
