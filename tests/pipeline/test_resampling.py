"""Resizing on the host and on the device, against NumPy and Pillow."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.pipeline.test_transforms import noise
from tests.support import data
from trainer.config import Input
from trainer.pipeline import resampling, transforms

SIZE = 24
SHAPES = [(1, 1), (5, 41), (24, 24), (30, 17), (41, 41), (40, 25)]
METHODS = {
    "bilinear": Input(resize_method="bilinear"),
    "bicubic": Input(resize_method="bicubic"),
    "area": Input(resize_method="area"),
    "antialiased bilinear": Input(resize_method="bilinear", antialias=True),
    "antialiased bicubic": Input(resize_method="bicubic", antialias=True),
}


def by_area(image, height, width):
    """Each pixel is cut into as many parts as there are new ones, which are then averaged."""
    for axis, size in enumerate((height, width)):
        parts = np.moveaxis(np.repeat(image.astype(float), size, axis), axis, 0)
        image = np.moveaxis(parts.reshape(size, -1, *parts.shape[1:]).mean(1), 0, axis)
    return image


def by_pillow(image, method):
    """In floating point, where Pillow does not round between its passes."""
    channels = (Image.fromarray(channel.astype(np.float32)) for channel in image.transpose(2, 0, 1))
    resized = [channel.resize((SIZE, SIZE), Image.Resampling[method]) for channel in channels]
    return np.clip(np.stack(resized, -1), 0, 255)


@pytest.mark.parametrize("name", ["area", "antialiased bilinear", "antialiased bicubic"])
def test_the_host_antialiases(name):
    for shape in [*SHAPES, (200, 130)]:
        image, method = noise(*shape), METHODS[name].resize_method.upper()
        expected = by_area(image, SIZE, SIZE) if name == "area" else by_pillow(image, method)
        assert np.abs(transforms.resize(image, SIZE, METHODS[name]).numpy() - expected).max() < 0.51


def test_evaluation_resizes_first_by_area():
    image, options = noise(64, 96), Input(resize_method="area", eval_transform="resize_first")
    options = Input(**vars(options) | {"image_size": 28})
    found = transforms.evaluation_image(data.encode(image, "PNG"), options).numpy()
    assert np.abs(found - by_area(image, 32, 48)[2:30, 10:38]).max() < 0.51


def on_canvases():
    """The crops lie at various places among other pixels, and every other one is flipped."""
    canvases = np.random.default_rng(0).integers(0, 256, (len(SHAPES), 41, 64, 3), np.uint8)
    lefts = np.arange(len(SHAPES)) * 4
    for canvas, left, (height, width) in zip(canvases, lefts, SHAPES, strict=True):
        canvas[:height, left : left + width] = noise(height, width)
    return {
        "image": tf.constant(canvases),
        "left": tf.constant(lefts, tf.float32),
        "extent": tf.constant(SHAPES, tf.float32),
        "flip": tf.range(len(SHAPES)) % 2 == 1,
        "centres": transforms.centres(SIZE, len(SHAPES)),
    }


def on_the_host(options):
    images = [transforms.resize(noise(*shape), SIZE, options).numpy() for shape in SHAPES]
    return np.array([image[:, :: (-1) ** row] for row, image in enumerate(images)], float)


@pytest.mark.parametrize("resize_by", ["gather", "matmul"])
@pytest.mark.parametrize("name", METHODS)
def test_the_device_gives_the_hosts_pixels(name, resize_by):
    pixels = resampling.resized(on_canvases(), METHODS[name], resize_by)
    differences = np.abs(pixels - on_the_host(METHODS[name]))
    assert differences.max() <= 1
    assert differences.mean() < 0.02


@pytest.mark.parametrize("name", METHODS)
def test_matrix_products_in_a_tpus_bfloat16_err_little_and_evenly(name, monkeypatch):
    def rounded(factor):
        return tf.cast(tf.cast(factor, tf.bfloat16), tf.float32)

    einsum = tf.einsum
    monkeypatch.setattr(tf, "einsum", lambda how, *factors: einsum(how, *map(rounded, factors)))
    pixels = resampling.resized(on_canvases(), METHODS[name], "matmul")
    differences = pixels.numpy() - on_the_host(METHODS[name])
    assert 0 < np.abs(differences).max() <= 1
    assert abs(differences.mean()) < 0.05
