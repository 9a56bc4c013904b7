"""Small data sets, written with Pillow and TensorFlow's own writer rather than with ours."""

import io

import numpy as np
import tensorflow as tf
from PIL import Image

CLASSES = ["blue", "green", "red"]


def encode(pixels, format="JPEG", **options):
    content = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(content, format, **options)
    return content.getvalue()


def solid(colour, size=(12, 10)):
    return encode(Image.new("RGB", size, tuple(map(int, colour))), "PNG")


def pictures(count, seed):
    """Noise in which one channel, that of the class, is brighter. Classes are mixed."""
    random = np.random.default_rng(seed)
    for label in random.permutation(np.arange(count) % 3).tolist():
        pixels = random.integers(0, 150, (*random.integers(18, 30, 2), 3), np.uint8)
        pixels[..., 2 - label] += 100
        yield encode(pixels), label


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_folders(root, splits, classes=CLASSES):
    for split, samples in splits.items():
        for number, (content, label) in enumerate(samples):
            write(root / split / classes[label] / f"{number:04}.jpg", content)
    return root


def class_folders(root, train=48, validation=37, seed=0):
    return write_folders(
        root, {"train": pictures(train, seed), "val": pictures(validation, seed + 1)}
    )


def example(features):
    def feature(value):
        values = value if isinstance(value, list) else [value]
        if isinstance(values[0], float):
            return tf.train.Feature(float_list=tf.train.FloatList(value=values))
        if isinstance(values[0], int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=values))
        as_bytes = [v.encode() if isinstance(v, str) else v for v in values]
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=as_bytes))

    mapping = {key: feature(value) for key, value in features.items()}
    return tf.train.Example(features=tf.train.Features(feature=mapping)).SerializeToString()


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)


def write_shards(root, split, samples, counts, classes=CLASSES, base=1):
    records = [
        example(
            {"image/encoded": content, "image/class/label": label + base}
            | ({"image/class/synset": classes[label]} if classes else {})
        )
        for content, label in samples
    ]
    assert len(records) == sum(counts)
    for number, end in enumerate(np.cumsum(counts)):
        name = f"{split}-{number:05}-of-{len(counts):05}"
        write_records(root / name, records[end - counts[number] : end])
    return root


def classic_shards(root, **options):
    write_shards(root, "train", pictures(48, 0), [13, 7, 0, 17, 11], **options)
    return write_shards(root, "validation", pictures(37, 1), [20, 3, 14], **options)


def copy_to(source, destination):
    """Copies a local folder to any file system that TensorFlow has."""
    for path in source.rglob("*"):
        if path.is_file():
            target = f"{destination}/{path.relative_to(source)}"
            tf.io.gfile.makedirs(target.rpartition("/")[0])
            tf.io.gfile.copy(str(path), target)
    return destination
