"""Our training input against Model Garden's, on the same shards.

python -m benchmarks.input_speed FOLDER_OF_IMAGENET_JPEGS
"""

import argparse
import functools
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.interleave import compare
from trainer.config import Input
from trainer.datasets.image_set import CLASSIC_KEYS, RecordSplit
from trainer.datasets.tfrecord import frame, serialise_example
from trainer.runtime.process import prepare_process

prepare_process()

import tensorflow as tf  # noqa: E402
from official.legacy.image_classification.resnet import imagenet_preprocessing  # noqa: E402

from trainer.pipeline.batches import training_batches  # noqa: E402
from trainer.pipeline.decoding import decode  # noqa: E402
from trainer.pipeline.order import Draw, Stream, seed_for  # noqa: E402
from trainer.pipeline.transforms import random_window  # noqa: E402

BATCH, SHARDS, RECORDS_PER_SHARD = 64, 16, 800
# Our reading comes in a cycle of one shuffle buffer, so the timing covers exactly one.
WARM_UP_BATCHES, TIMED_BATCHES = 24, 128


def write_shards(jpegs: list[bytes], folder: Path) -> RecordSplit:
    """More records than either side's shuffle buffer holds, so that both keep reading."""
    records = [
        frame(serialise_example({CLASSIC_KEYS.image: [jpeg], CLASSIC_KEYS.label: [1]}))
        for jpeg in jpegs
    ]
    names = [f"train-{shard:05}-of-{SHARDS:05}" for shard in range(SHARDS)]
    for name in names:
        chosen = random.Random(name).choices(records, k=RECORDS_PER_SHARD)
        (folder / name).write_bytes(b"".join(chosen))
    return RecordSplit(str(folder), names, [RECORDS_PER_SHARD] * SHARDS, CLASSIC_KEYS, [-1, 0])


def garden(split: RecordSplit) -> tf.data.Dataset:
    paths = [f"{split.folder}/{name}" for name in split.names]
    return imagenet_preprocessing.input_fn(True, None, BATCH, drop_remainder=True, filenames=paths)


def ours(split: RecordSplit, method: str) -> tf.data.Dataset:
    options = Input(resize_method=method)
    stream = Stream(0, BATCH, range(BATCH), 0, options.shuffle_buffer)
    return training_batches(split, stream, options, 224, BATCH)


def decoding_alone(jpegs: list[bytes]) -> tf.data.Dataset:
    """The same crops from memory, with no reading or resizing: no pipeline can be faster."""

    def crop_size(position: tf.Tensor, jpeg: tf.Tensor) -> tf.Tensor:
        seed = seed_for(0, Draw.CROP, position)
        return tf.size(decode(jpeg, lambda shape: random_window(shape, seed, Input())))

    stream = tf.data.Dataset.from_tensor_slices(jpegs).repeat().enumerate()
    return stream.map(crop_size, tf.data.AUTOTUNE).batch(BATCH)


def rate(build: Callable[[], tf.data.Dataset]) -> dict[str, float]:
    batches = iter(build())
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(TIMED_BATCHES):
        next(batches)
    images = BATCH * TIMED_BATCHES
    return {
        "images/CPU-s": images / (time.process_time() - cpu),
        "images/s": images / (time.perf_counter() - wall),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = sorted(arguments.jpegs.rglob("*.JPEG"))[:2000]
        jpegs = [path.read_bytes() for path in files]
        shards = write_shards(jpegs, Path(scratch))
        builders = {
            "Model Garden, bilinear": lambda: garden(shards),
            "ours, bilinear": lambda: ours(shards, "bilinear"),
            "ours, bicubic": lambda: ours(shards, "bicubic"),
            "decoding alone": lambda: decoding_alone(jpegs),
        }
        sides = {name: functools.partial(rate, build) for name, build in builders.items()}
        compare(sides, arguments.rounds)
