"""Loads an image's bytes and label from a file or a record."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import tensorflow as tf

from trainer import storage
from trainer.datasets import pictures
from trainer.datasets.formats.tfrecords import RecordSplit
from trainer.datasets.split import FileSplit
from trainer.datasets.tfrecord import BOX_KEYS
from trainer.pipeline.as_shown import to_plain_encoding

Sample = dict[str, tf.Tensor]
"""An image's `encoded` bytes and `label`, and optionally `boxes` as ymin, xmin, ymax and xmax."""

_READ_BUFFER_BYTES = 16 << 20  # Each is one request to a bucket.
_SHARD_KEY = 1 << 32


class ShardLine:
    """Shards laid end to end, of which any stretch can be read."""

    def __init__(self, split: RecordSplit) -> None:
        self.split = split
        paths = [os.fsencode(storage.join(split.folder, name)) for name in split.names]
        self._paths = tf.constant(paths)
        self._counts = tf.constant(split.counts, tf.int64)
        # A record's key is its shard's number above its own. The last key is beyond any.
        keys = (
            shard * _SHARD_KEY + record
            for shard, name in enumerate(split.names)
            for record in sorted(split.left_out.get(name, ()))
        )
        self._left_out = tf.constant([*keys, len(split.names) * _SHARD_KEY], tf.int64)

    def pieces(
        self, order: tf.Tensor, start: tf.Tensor | int, stop: tf.Tensor | int
    ) -> tuple[tf.Tensor, ...]:
        """Returns the shard, first record and end record of each piece from `start` to `stop`."""
        counts = tf.gather(self._counts, order)
        offsets = tf.cumsum(counts, exclusive=True)
        first = tf.maximum(start - offsets, 0)
        end = tf.minimum(stop - offsets, counts)
        return tuple(tf.boolean_mask(column, first < end) for column in (order, first, end))

    def read(self, pieces: tuple[tf.Tensor, ...], parallel: int = 1) -> tf.data.Dataset:
        """Reads the records of these pieces. With `parallel` above 1, the pieces take turns."""
        # The kernel reads ahead in a local file, and a buffer would only add a copy.
        buffer_size = _READ_BUFFER_BYTES if storage.is_remote(self.split.folder) else 0

        def read_piece(shard: tf.Tensor, first: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
            path = tf.gather(self._paths, shard)
            records = tf.data.TFRecordDataset(path, buffer_size=buffer_size)
            records = (
                self._skip_left_out(records, shard) if self.split.left_out else records
            ).skip(first)
            # Reading to the real end catches a shard that is longer than it should be.
            to_end = end == tf.gather(self._counts, shard)
            records = records.take(tf.where(to_end, tf.constant(-1, tf.int64), end - first))
            return records.apply(tf.data.experimental.assert_cardinality(end - first))

        pieces_in_order = tf.data.Dataset.from_tensor_slices(pieces)
        if parallel == 1:
            return pieces_in_order.flat_map(read_piece)
        return pieces_in_order.interleave(read_piece, parallel, num_parallel_calls=parallel)

    def _skip_left_out(self, records: tf.data.Dataset, shard: tf.Tensor) -> tf.data.Dataset:
        def is_kept(key: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return tf.gather(self._left_out, tf.searchsorted(self._left_out, [key])[0]) != key

        return records.enumerate(shard * _SHARD_KEY).filter(is_kept).map(lambda _, record: record)


def file_loader(split: FileSplit) -> Callable[[tf.Tensor], Sample]:
    # Whole paths would double the memory that ImageNet's names take.
    prefix = b"" if split.copies else os.fsencode(storage.join(split.folder, ""))
    paths = map(split.path_to_read, split.names) if split.copies else split.names
    with tf.device("CPU:0"):
        names = tf.constant(list(map(os.fsencode, paths)), tf.string)
        labels = tf.constant(split.labels, tf.int32)
    unconverted = [bool(split.reading_of(name)) for name in split.names] if split.copies else []

    def converted(encoded: tf.Tensor) -> tf.Tensor:
        convert = functools.partial(pictures.converted_if_whole, reading=split.reading)
        return tf.ensure_shape(tf.numpy_function(convert, [encoded], tf.string, stateful=False), [])

    def load(index: tf.Tensor) -> Sample:
        encoded = tf.io.read_file(tf.strings.join([prefix, tf.gather(names, index)]))
        if any(unconverted):
            stored = encoded
            encoded = tf.cond(
                tf.gather(unconverted, index), lambda: converted(stored), lambda: stored
            )
        return {"encoded": encoded, "label": tf.gather(labels, index)}

    return load


def record_loader(split: RecordSplit, boxes: bool) -> Callable[[tf.Tensor], Sample]:
    features = {
        split.keys.image: tf.io.FixedLenFeature([], tf.string),
        split.keys.label: tf.io.FixedLenFeature([], tf.int64),
    }
    if boxes:
        features |= dict.fromkeys(BOX_KEYS, tf.io.FixedLenSequenceFeature([], tf.float32, True))
    # On the CPU a lookup out of range is an error, so the second one refuses the map's -1.
    every_class = range(max(split.label_map) + 1)

    def load(record: tf.Tensor) -> Sample:
        parsed = tf.io.parse_example(record, features)
        label = tf.gather(split.label_map, parsed[split.keys.label])
        sample = {"encoded": parsed[split.keys.image], "label": tf.gather(list(every_class), label)}
        if split.reading:
            sample["encoded"] = to_plain_encoding(sample["encoded"], split.reading)
        if boxes:
            # Some annotations reach past the edge, which the crop sampler refuses.
            sample["boxes"] = tf.clip_by_value(tf.stack([parsed[k] for k in BOX_KEYS], -1), 0, 1)
        return sample

    return load
