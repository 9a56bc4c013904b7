"""The training and validation pipelines, from a split to batches of uint8 images and labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer import storage
from trainer.config import Input
from trainer.datasets.image_set import FileSplit, Split
from trainer.pipeline import order, reading, transforms
from trainer.pipeline.reading import Sample
from trainer.runtime import machine

Batch = dict[str, tf.Tensor]
"""`image` and `label`."""

PADDING = -1
"""The label of a row that only fills a batch."""


def share(total: int, part: int, parts: int) -> range:
    return range(total * part // parts, total * (part + 1) // parts)


def training_batches(
    split: Split, stream: order.Stream, options: Input, image_size: int, replica_batch: int
) -> tf.data.Dataset:
    rows = stream.rows
    first_position = stream.first_step * stream.batch_size + rows.start

    def augment(count: tf.Tensor, sample: Sample) -> Batch:
        position = first_position + count // len(rows) * stream.batch_size + count % len(rows)
        image = transforms.training_image(sample, position, stream.seed, image_size, options)
        return {"image": image, "label": sample["label"]}

    if isinstance(split, FileSplit):
        items = order.file_order(split, stream)
    else:
        items = order.record_order(split, stream)
    if options.skip_damaged:
        images = _decoded_or_blank(items, split, options, augment, image_size)
    else:
        images = _decoded(items, split, options, augment)
    return _batched(images, options, replica_batch)


def validation_batches(
    split: Split, part: range, options: Input, replica_batch: int
) -> tf.data.Dataset:
    """The images of `part`, once each, and then padding without end."""

    def centre(_: tf.Tensor, sample: Sample) -> Batch:
        image = transforms.evaluation_image(sample["encoded"], options)
        return {"image": image, "label": sample["label"]}

    items = reading.in_order(split, part.start, part.stop, min(_readers(split, options), 8))
    images = _decoded(items, split, options, centre)
    padded = images.concatenate(_blank(images.element_spec["image"].shape[0]).repeat())
    return _batched(padded, options, replica_batch)


def distribute(strategy: Any, build: Callable[[int, int], tf.data.Dataset]) -> Any:
    """`build` takes the number of this host among those that read input, and their count."""
    return strategy.distribute_datasets_from_function(
        lambda host: build(host.input_pipeline_id, host.num_input_pipelines),
        tf.distribute.InputOptions(experimental_per_replica_buffer_size=2),
    )


def _readers(split: Split, options: Input) -> int:
    if options.read_parallelism != "auto":
        return options.read_parallelism
    return 64 if storage.is_remote(split.folder) else max(machine.cpu_count(), 4)


def _decoded(
    items: tf.data.Dataset,
    split: Split,
    options: Input,
    transform: Callable[[tf.Tensor, Sample], Batch],
) -> tf.data.Dataset:
    load = reading.loader(split)
    threads = _threads(options)
    if isinstance(split, FileSplit):
        # Waiting for files takes more threads than decoding them does.
        samples = items.map(load, _readers(split, options))
        return samples.enumerate().map(transform, threads)
    return items.enumerate().map(lambda count, record: transform(count, load(record)), threads)


def _decoded_or_blank(
    items: tf.data.Dataset,
    split: Split,
    options: Input,
    transform: Callable[[tf.Tensor, Sample], Batch],
    image_size: int,
) -> tf.data.Dataset:
    """A damaged image becomes padding, so that all the others keep their places in the stream."""
    load = reading.loader(split)

    def attempt(count: tf.Tensor, item: tf.Tensor) -> Batch:
        one = tf.data.Dataset.from_tensors((count, item))
        decoded = one.map(lambda count, item: transform(count, load(item))).ignore_errors()
        return decoded.concatenate(_blank(image_size)).take(1).get_single_element()

    return items.enumerate().map(attempt, _threads(options))


def _blank(size: int) -> tf.data.Dataset:
    image = tf.fill([size, size, 3], tf.constant(128, tf.uint8))
    return tf.data.Dataset.from_tensors({"image": image, "label": PADDING})


def _threads(options: Input) -> int:
    return tf.data.AUTOTUNE if options.threads == "auto" else options.threads


def _batched(images: tf.data.Dataset, options: Input, replica_batch: int) -> tf.data.Dataset:
    # The data never ends, but only `repeat` lets a strategy see that. Otherwise workers would
    # ask each other at every step whether they have run out.
    batches = images.batch(replica_batch, drop_remainder=True).repeat()
    settings = tf.data.Options()
    settings.deterministic = True
    settings.threading.max_intra_op_parallelism = 1
    if options.threads != "auto":
        settings.threading.private_threadpool_size = options.threads
    prefetch = tf.data.AUTOTUNE if options.prefetch == "auto" else options.prefetch
    return batches.prefetch(prefetch).with_options(settings)
