"""Our training input against Model Garden's, on the same shards, and against torchvision's.

python -m benchmarks.input_speed FOLDER_OF_IMAGENET_JPEGS
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.interleave import compare, peer
from benchmarks.shards import read_jpegs, write_shards
from trainer.config import Input
from trainer.datasets.image_set import RecordSplit
from trainer.datasets.pictures import for_shard
from trainer.runtime.process import prepare_process

prepare_process()

import tensorflow as tf  # noqa: E402
from official.legacy.image_classification.resnet import imagenet_preprocessing  # noqa: E402

from trainer.pipeline import on_device  # noqa: E402
from trainer.pipeline.batches import training_batches  # noqa: E402
from trainer.pipeline.crops import random_window  # noqa: E402
from trainer.pipeline.order import Draw, Stream, seed_for  # noqa: E402

# Our reading comes in a cycle of one shuffle buffer, so the timing covers exactly one.
BATCH, WARM_UP_BATCHES, TIMED_BATCHES = 64, 16, 128


def rate(dataset: tf.data.Dataset, finish: Callable[[Any], object] = len) -> dict[str, float]:
    batches = iter(dataset)
    for _ in range(WARM_UP_BATCHES):
        finish(next(batches))
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(TIMED_BATCHES):
        finish(next(batches))
    images, specs = BATCH * TIMED_BATCHES, tf.nest.flatten(dataset.element_spec)
    return {
        "images/CPU-s": images / (time.process_time() - cpu),
        "images/s": images / (time.perf_counter() - wall),
        "kB an image": sum(s.shape.num_elements() * s.dtype.size for s in specs) / BATCH / 1000,
    }


def garden(split: RecordSplit) -> dict[str, float]:
    paths = [f"{split.folder}/{name}" for name in split.names]
    read = imagenet_preprocessing.input_fn
    return rate(read(True, None, BATCH, drop_remainder=True, filenames=paths))


def ours(
    split: RecordSplit, method: str, resize_on: str, moved_work: bool = False
) -> dict[str, float]:
    options = Input(resize_method=method)
    stream = Stream(0, BATCH, range(BATCH), 0, options.shuffle_buffer)
    batches = training_batches(split, stream, options, 224, BATCH, resize_on)

    @tf.function(jit_compile=True)
    def finish(batch: on_device.Batch) -> tf.Tensor:
        return on_device.normalise(on_device.augment(batch, options).pixels, options)

    return rate(batches, finish if moved_work else len)


def decoding_alone(jpegs: list[bytes]) -> dict[str, float]:
    """The same crops from memory, with no reading or resizing: no pipeline can be faster."""

    def crop_size(position: tf.Tensor, jpeg: tf.Tensor) -> tf.Tensor:
        seed, options = seed_for(0, Draw.CROP, position), Input(crop_fallback="whole")
        window = random_window(tf.image.extract_jpeg_shape(jpeg), seed, options)
        return tf.size(tf.image.decode_and_crop_jpeg(jpeg, window, 3))

    stream = tf.data.Dataset.from_tensor_slices(jpegs).repeat().enumerate()
    return rate(stream.map(crop_size, tf.data.AUTOTUNE).batch(BATCH, drop_remainder=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    jpegs = read_jpegs(arguments.jpegs)
    small_jpegs = [for_shard(jpeg, 320)[0] for jpeg in jpegs]
    with tempfile.TemporaryDirectory() as scratch:
        full = write_shards(jpegs, Path(scratch, "full"))
        small = write_shards(small_jpegs, Path(scratch, "small"))
        sides = {
            "Model Garden, bilinear": lambda: garden(full),
            "torchvision, bilinear": lambda: peer(
                "torch_speed.py", "input", arguments.jpegs.resolve()
            ),
            "ours, bilinear on the device": lambda: ours(full, "bilinear", "device"),
            "  with the device's work on this CPU": lambda: ours(full, "bilinear", "device", True),
            "ours, bicubic on the device": lambda: ours(full, "bicubic", "device"),
            "ours, bilinear on the host": lambda: ours(full, "bilinear", "host"),
            "ours, bicubic on the host": lambda: ours(full, "bicubic", "host"),
            "decoding alone": lambda: decoding_alone(jpegs),
            "shrunk: ours, bilinear on the device": lambda: ours(small, "bilinear", "device"),
            "shrunk:   with the device's work on this CPU": lambda: ours(
                small, "bilinear", "device", True
            ),
            "shrunk: ours, bilinear on the host": lambda: ours(small, "bilinear", "host"),
            "shrunk: decoding alone": lambda: decoding_alone(small_jpegs),
        }
        compare(sides, arguments.rounds)
