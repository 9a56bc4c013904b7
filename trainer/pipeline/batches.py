"""The training and validation pipelines, from a split to batches of uint8 images and labels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from trainer import storage
from trainer.config import Input
from trainer.datasets.image_set import DecodedSplit, FileSplit, RecordSplit, Split
from trainer.pipeline import decoded_batches, mixing, order, reading, transforms
from trainer.pipeline.decoding import decode
from trainer.pipeline.on_device import Batch
from trainer.pipeline.parallel import for_each_image, thread_count
from trainer.pipeline.pixel_map import map_of
from trainer.runtime import machine

PADDING = -1
"""The label of a row that only fills a batch."""


def share(total: int, part: int, parts: int) -> range:
    return range(total * part // parts, total * (part + 1) // parts)


# The pipelines hold no Python control flow on tensors, and converting them takes seconds.
@tf.autograph.experimental.do_not_convert
def training_batches(
    split: Split,
    stream: order.Stream,
    options: Input,
    image_size: int,
    replica_batch: int,
    resize_on: str = "host",
) -> tf.data.Dataset:
    """Batches for `on_device.augment` to finish."""
    arguments = (stream, options, image_size, replica_batch, resize_on)
    if isinstance(split, DecodedSplit):
        batches = decoded_batches.training_batches(split, *arguments)
    else:
        batches = _from_encoded(split, *arguments)
    return _ready(mixing.added_to(batches, stream, options, image_size), split, options)


def _from_encoded(
    split: FileSplit | RecordSplit,
    stream: order.Stream,
    options: Input,
    image_size: int,
    replica_batch: int,
    resize_on: str,
) -> tf.data.Dataset:
    rows = stream.rows
    first_position = stream.first_step * stream.batch_size + rows.start
    shape = transforms.training_crop if resize_on == "device" else transforms.training_image
    load = reading.loader(split, options.crop_boxes)

    def placed(number: tf.Tensor, items: tf.Tensor) -> Batch:
        count = number * replica_batch + tf.range(replica_batch, dtype=tf.int64)
        position = first_position + count // len(rows) * stream.batch_size + count % len(rows)
        return {"item": items, "position": position}

    def crop(one: Batch) -> Batch:
        sample = load(one["item"])
        image = shape(sample, one["position"], stream.seed, image_size, options)
        return image | {"label": sample["label"]}

    def crop_or_blank(one: Batch) -> Batch:
        """A damaged image becomes padding, so that all the others keep their places."""
        cropped = tf.data.Dataset.from_tensors(one).map(crop).ignore_errors()
        return cropped.concatenate(_blank(cropped.element_spec)).take(1).get_single_element()

    if isinstance(split, FileSplit):
        items = order.file_steps(split, stream).rebatch(replica_batch, drop_remainder=True)
    else:
        items = order.record_batches(split, stream, replica_batch)
    transform = crop_or_blank if options.skip_damaged else crop
    return for_each_image(items.enumerate().map(placed), transform, _threads(split, options))


@tf.autograph.experimental.do_not_convert
def noise_batches(
    options: Input, image_size: int, replica_batch: int, resize_on: str, decoded: bool = False
) -> tf.data.Dataset:
    """One batch of random pixels without end, shaped as `training_batches` are."""
    batch = {"label": tf.zeros(replica_batch, tf.int32)}
    sides = (image_size, image_size)
    if resize_on == "device":
        sides = transforms.canvas_shape(options, decoded)
        batch["extent"] = tf.fill([replica_batch, 2], float(sides[0]))
        batch["centres"] = transforms.centres(image_size, replica_batch)
        batch["flip"] = tf.range(replica_batch) % 2 == 0
        if decoded:
            batch["left"] = tf.zeros(replica_batch)
    pixels = tf.random.stateless_uniform((replica_batch, *sides, 3), (0, 0), 0, 256, tf.int32)
    one = tf.data.Dataset.from_tensors(batch | {"image": tf.cast(pixels, tf.uint8)})
    stream = order.Stream(0, replica_batch, range(replica_batch), 0, options.shuffle_buffer)
    return mixing.added_to(one, stream, options, image_size).repeat()


@tf.autograph.experimental.do_not_convert
def validation_batches(
    split: Split, part: range, options: Input, replica_batch: int, numbered: bool = False
) -> tf.data.Dataset:
    """The images of `part`, once each, and then padding without end.

    If `numbered`, each has its place in the split as its `number`.
    """
    open_image = _opener(split)

    def placed(number: tf.Tensor, items: tf.Tensor) -> Batch:
        first = part.start + tf.cast(number, tf.int32) * replica_batch
        return {"item": items, "number": first + tf.range(tf.size(items))}

    def centre(one: Batch) -> Batch:
        read, label = open_image(one["item"])
        number = {"number": one["number"]} if numbered else {}
        return {"image": transforms.evaluation_crop(read, options), "label": label, **number}

    def filled(batch: Batch) -> Batch:
        count = tf.size(batch["label"])
        return tf.cond(
            count == replica_batch,
            lambda: batch,
            lambda: {key: tf.concat([batch[key], blank[key][count:]], 0) for key in batch},
        )

    shards_at_once = 1 if numbered else min(_readers(split, options), 8)
    items = reading.in_order(split, part.start, part.stop, shards_at_once).batch(replica_batch)
    batches = for_each_image(items.enumerate().map(placed), centre, _threads(split, options))
    whole = {
        key: tf.TensorSpec([replica_batch, *spec.shape[1:]], spec.dtype)
        for key, spec in batches.element_spec.items()
    }
    blank = _blank_rows(whole)
    batches = batches.map(filled).concatenate(tf.data.Dataset.from_tensors(blank).repeat())
    static = batches.map(
        lambda batch: {k: tf.ensure_shape(batch[k], whole[k].shape) for k in whole}
    )
    return _ready(static, split, options)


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


def _threads(split: Split, options: Input) -> int:
    """Waiting for files takes more threads than decoding them does."""
    waits = isinstance(split, FileSplit) and (
        storage.is_remote(split.folder) or options.read_parallelism != "auto"
    )
    return max(thread_count(options), _readers(split, options) if waits else 1)


def _opener(split: Split) -> Callable[[tf.Tensor], tuple[transforms.ReadWindow, tf.Tensor]]:
    """From an item of `reading.in_order` to its pixels and its label."""
    if isinstance(split, DecodedSplit):
        pixels = map_of(split)
        return lambda number: (partial(pixels.crop, number), tf.gather(pixels.labels, number))
    load = reading.loader(split)

    def open_image(item: tf.Tensor) -> tuple[transforms.ReadWindow, tf.Tensor]:
        sample = load(item)
        return partial(decode, sample["encoded"]), sample["label"]

    return open_image


def _blank_rows(like: dict[str, tf.TensorSpec]) -> Batch:
    values = {"image": 128, "label": PADDING}
    return {
        key: tf.fill(spec.shape, tf.cast(values.get(key, 1), spec.dtype))
        for key, spec in like.items()
    }


def _blank(like: dict[str, tf.TensorSpec]) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(_blank_rows(like))


def _ready(batches: tf.data.Dataset, split: Split, options: Input) -> tf.data.Dataset:
    # The data never ends, but only `repeat` lets a strategy see that. Otherwise workers would
    # ask each other at every step whether they have run out.
    batches = batches.repeat()
    settings = tf.data.Options()
    settings.deterministic = True
    settings.threading.max_intra_op_parallelism = 1
    if (threads := _threads(split, options)) != machine.cpu_count() or options.threads != "auto":
        settings.threading.private_threadpool_size = threads
    prefetch = tf.data.AUTOTUNE if options.prefetch == "auto" else options.prefetch
    return batches.prefetch(prefetch).with_options(settings)
